"""Run the comparisons and write their tables into docs/benchmarks.md."""

import argparse
import re
from pathlib import Path

from benchmarks.compare import (
    accuracy,
    api_timing,
    bart,
    dask_training,
    defaults,
    imported_models,
    prediction,
    resources,
    shap_values,
    sparse_training,
    streaming,
    training,
)

# Each function takes (data_directory, row_filter) and yields a table's header and then its rows.
COMPARISONS = {
    "training": training.compare_boosting,
    "sampling": training.compare_row_sampling,
    "defaults": defaults.compare_defaults,
    "losses": training.compare_losses,
    "prediction": prediction.compare_boosting,
    "accuracy": accuracy.compare_boosting,
    "resources": resources.measure_resources,
    "streaming": streaming.measure_streaming,
    "sparse": sparse_training.compare_sparse_training,
    "dask": dask_training.compare_dask_training,
    "forest-training": training.compare_forests,
    "forest-prediction": prediction.compare_forests,
    "forest-accuracy": accuracy.compare_forests,
    "bart-speed": bart.compare_speed,
    "bart-accuracy": bart.compare_accuracy,
    "shap": shap_values.compare_shap,
    "imported": imported_models.compare_imported_model,
    "api-calls": api_timing.compare_api_calls,
}
DOCS_PATH = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def render_table(rows):
    """Return `rows` as a Markdown table, and print each row as soon as it is measured."""
    lines = []
    for row in rows:
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
        if len(lines) == 1:
            lines.append("|---" * len(row) + "|")
    return "\n".join(lines)


def replace_docs_table(name, table):
    section = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    DOCS_PATH.write_text(section.sub(f"\n{table}\n\n", DOCS_PATH.read_text("utf-8"), 1), "utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("data_directory", type=Path, help="Parquet tables and their index.json")
    parser.add_argument("--comparisons", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument(
        "--only", default="", help="run the rows whose label contains this text, and write no file"
    )
    arguments = parser.parse_args()
    for name in arguments.comparisons:
        table = render_table(COMPARISONS[name](arguments.data_directory, arguments.only))
        if not arguments.only:
            replace_docs_table(name, table)


if __name__ == "__main__":
    main()
