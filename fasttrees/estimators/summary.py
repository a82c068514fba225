"""The result of an estimator's `summary` method, formatted as text or HTML."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.utils.formatting import escape_text, format_count, quote_value
from fasttrees.utils.typing import Float64Array

MAX_LISTED_FEATURES = 200
MAX_LISTED_CATEGORIES = 4
# These control how a fit runs or what it records, and have no effect on the trees.
EXECUTION_PARAMS = ("callbacks", "eval_metrics", "n_jobs", "oob_score", "verbose", "warm_start")

SummaryRows = list[tuple[str, ...]]


@dataclass(frozen=True, repr=False)
class Summary:
    """A description of a fitted model that prints as text and renders as HTML in a notebook.

    Attributes
    ----------
    title : str
        The class name of the estimator.
    sections : dict
        Maps each heading to the rows of its table, as tuples of strings.
    """

    title: str
    sections: dict[str, SummaryRows]

    def __repr__(self) -> str:
        lines = [self.title]
        for heading, rows in self.sections.items():
            escaped_rows = [[escape_text(text) for text in row] for row in rows]
            widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
            lines += ["", heading]
            for row in escaped_rows:
                line = "  ".join(map(str.ljust, row, widths))
                lines.append(f"  {line}".rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        # These CSS classes stop MathJax from typesetting text between dollar signs.
        parts = [f'<div class="tex2jax_ignore mathjax_ignore"><h3>{html.escape(self.title)}</h3>']
        for heading, rows in self.sections.items():
            parts.append(f"<h4>{html.escape(heading)}</h4><table>")
            for row in rows:
                columns = (f'<td style="text-align:left">{html.escape(text)}</td>' for text in row)
                parts.append(f"<tr>{''.join(columns)}</tr>")
            parts.append("</table>")
        return "".join(parts) + "</div>"


def _format_first_values(values: Sequence[object]) -> str:
    listed = [quote_value(value) for value in values[:MAX_LISTED_CATEGORIES]]
    if len(values) > MAX_LISTED_CATEGORIES:
        listed.append("...")
    return ", ".join(listed)


def _format_categories(feature: Feature) -> str:
    categories = feature.levels
    return f"{len(categories):,}: {_format_first_values(categories)}" if categories else ""


def describe_task(
    schema: Schema, classes: Array | list[Array] | None, n_outputs: int
) -> SummaryRows:
    """Return the rows that say what the model predicts, and from which features."""
    if isinstance(classes, list):
        task = f"classification of {len(classes):,} targets"
    elif classes is not None:
        n_classes = format_count(len(classes), "class", "classes")
        task = f"classification, {n_classes}: {_format_first_values(classes.tolist())}"
    else:
        task = "regression" if n_outputs == 1 else f"regression, {n_outputs:,} outputs"
    kinds = ", ".join(f"{kind}: {count:,}" for kind, count in Counter(schema.kinds).most_common())
    return [("task", task), ("features", f"{len(schema):,} ({kinds})")]


def describe_features(schema: Schema, importances: Float64Array) -> SummaryRows:
    """Return a row per feature by decreasing importance. Beyond MAX_LISTED_FEATURES, count them."""
    order = np.argsort(-importances, kind="stable").tolist()
    rows: SummaryRows = [("name", "kind", "importance", "categories")]
    for index in order[:MAX_LISTED_FEATURES]:
        feature = schema[index]
        importance = f"{importances[index]:.3f}"
        rows.append((str(feature.name), str(feature.kind), importance, _format_categories(feature)))
    for kind, count in Counter(schema[index].kind for index in order[MAX_LISTED_FEATURES:]).items():
        rows.append((f"{count:,} more", str(kind), "", ""))
    return rows if schema.levels else [row[:-1] for row in rows]


def _find_inapplicable_params(params: dict[str, Any], schema: Schema) -> set[str]:
    """Return the parameters that have no effect, given the other `params` and the features."""
    loss = params.get("loss")
    pruning = params.get("pruning")
    early_stopping = bool(params.get("early_stopping"))
    is_cross_validated = pruning in ("cost_complexity", "error_complexity")
    n_categorical_features = schema.kinds.count(FeatureKind.CATEGORY)
    is_applicable = {
        "calendar_features": FeatureKind.DATETIME in schema.kinds,
        "categorical_features": bool(schema.levels),
        "category_pairs": n_categorical_features > 1,
        "confidence": pruning == "error_based",
        "cv": is_cross_validated,
        "handle_unknown": bool(schema.levels),
        "huber_delta": loss == "huber",
        "level_statistics": n_categorical_features > 0,
        "m": pruning == "minimum_error",
        "n_iter_no_change": early_stopping,
        "one_se": is_cross_validated,
        "quantile": loss == "quantile",
        "sampling": params.get("subsample") != 1,
        "tol": early_stopping,
        "tweedie_power": loss == "tweedie",
        "validation_fraction": early_stopping or pruning == "reduced_error",
    }
    return {name for name, applies in is_applicable.items() if not applies}


def _format_param(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) and not value.is_integer() else repr(value)


def describe_params(estimator_class: type, params: dict[str, Any], schema: Schema) -> SummaryRows:
    """Return a row for each of `params` that applies, unless it has its default value of None."""
    omitted = {*EXECUTION_PARAMS, *_find_inapplicable_params(params, schema)}
    return [
        (name, _format_param(value))
        for name, value in params.items()
        if name not in omitted
        and not (value is None and getattr(estimator_class, name, None) is None)
    ]
