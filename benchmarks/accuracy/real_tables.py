"""Test loss of the default boosting fit over each peer default's, on real tables."""

import fnmatch
import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import runner
from benchmarks.accuracy.libraries import DEFAULT_PEERS, REGULARIZED_LIGHTGBM
from benchmarks.accuracy.problem import Problem

MAX_ROW_COUNT = 50_000
SMALL_TABLE_ROW_COUNT = 10_000
SMALL_TABLE_SPLIT_COUNT = 5
TEST_FRACTION = 0.2
# These are never held out, and are also compared with regularized LightGBM.
HIGH_CARDINALITY_TABLES = ("amazon_access", "brazil_motor")
# Tables in the subdirectory `large` that are fitted as Poisson rates, with their exposure columns.
EXPOSURE_COLUMNS = {"brazil_motor": "ExposTotal"}
# Nearly separable, so its loss ratio depends on a few rows.
EXCLUDED_FROM_SUMMARY = ("shuttle",)


def load_index(data_directory):
    return json.loads((data_directory / "index.json").read_text("utf-8"))


def get_split_count(row_count):
    return SMALL_TABLE_SPLIT_COUNT if row_count < SMALL_TABLE_ROW_COUNT else 1


def load_problem(data_directory, table, seed=0, max_row_count=None):
    """Split `<table>.parquet` at random; `index.json` names its target and task."""
    metadata = load_index(data_directory)[table]
    X = pd.read_parquet(data_directory / f"{table}.parquet")
    if table in EXPOSURE_COLUMNS:
        X = X[X[EXPOSURE_COLUMNS[table]] > 0]
    row_indices = np.random.default_rng(seed).permutation(len(X))[:max_row_count]
    X = X.iloc[row_indices].reset_index(drop=True)
    y = X.pop(metadata["target"]).to_numpy()
    train_count = round(len(y) * (1 - TEST_FRACTION))
    if table in EXPOSURE_COLUMNS:
        exposure = X.pop(EXPOSURE_COLUMNS[table]).to_numpy()
        return Problem(X, y / exposure, train_count, objective="poisson", sample_weight=exposure)
    if metadata["task"] == "regression":
        return Problem(X, y, train_count)
    _, class_indices = np.unique(y, return_inverse=True)
    return Problem(X, class_indices, train_count, objective="log_loss")


def select_held_out_tables(tables):
    """Return every third table in sorted order. No default may be tuned on these."""
    return [table for table in sorted(tables)[2::3] if table not in HIGH_CARDINALITY_TABLES]


def get_peers(table):
    if table in HIGH_CARDINALITY_TABLES:
        return (*DEFAULT_PEERS, REGULARIZED_LIGHTGBM)
    return DEFAULT_PEERS


def print_summary(title, losses_by_table):
    for peer in DEFAULT_PEERS:
        ratios = {
            table: runner.compute_loss_ratio(split_losses, peer)
            for table, split_losses in losses_by_table.items()
            # Tables outside the main index are reported, but not summarized.
            if table not in EXCLUDED_FROM_SUMMARY and table not in EXPOSURE_COLUMNS
        }
        ratios = {table: ratio for table, ratio in ratios.items() if ratio is not None}
        print(f"- {title}, over {peer}: {runner.format_summary(ratios)}")
    print()


def print_report(title, losses_by_table):
    peers = (*DEFAULT_PEERS, REGULARIZED_LIGHTGBM)
    rows = [
        [
            table,
            runner.format_fasttrees_loss(split_losses),
            *(runner.format_ratio(split_losses, peer) for peer in peers),
        ]
        for table, split_losses in losses_by_table.items()
    ]
    runner.print_markdown_table([title, "Loss", *(f"Over {peer}" for peer in peers)], rows)
    print_summary(title, losses_by_table)


def main():
    parser = runner.create_parser("real_tables", __doc__)
    parser.add_argument("data_directory", type=Path, help="Parquet tables and their index.json")
    parser.add_argument("--subset", choices=["tuning", "held-out", "all"], default="all")
    parser.add_argument("--max-rows", type=int, default=MAX_ROW_COUNT)
    arguments = parser.parse_args()

    directories = dict.fromkeys(load_index(arguments.data_directory), arguments.data_directory)
    held_out_tables = select_held_out_tables(directories)
    if (arguments.data_directory / "large").is_dir():
        directories |= dict.fromkeys(EXPOSURE_COLUMNS, arguments.data_directory / "large")
    subsets = {table: "held-out" if table in held_out_tables else "tuning" for table in directories}
    split_counts = {
        table: get_split_count(load_index(directories[table])[table]["rows"])
        for table in sorted(directories)
        if arguments.subset in ("all", subsets[table])
        and any(fnmatch.fnmatch(table, pattern) for pattern in arguments.tables)
    }
    if not split_counts:
        parser.error(f"no table of --subset {arguments.subset} matches --tables {arguments.tables}")

    def create_problem(table, seed):
        return load_problem(directories[table], table, seed, arguments.max_rows)

    losses_by_table = runner.collect_losses(split_counts, create_problem, get_peers, arguments)
    for subset in ("tuning", "held-out"):
        selected = {
            table: losses for table, losses in losses_by_table.items() if subsets[table] == subset
        }
        if selected:
            print_report(f"{subset.capitalize()} tables", selected)
    if arguments.subset == "all":
        print_summary("All tables", losses_by_table)


if __name__ == "__main__":
    main()
