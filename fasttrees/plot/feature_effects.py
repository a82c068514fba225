"""Plots of feature effects: importances and SHAP values."""

from __future__ import annotations

import datetime
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.explain.model_metadata import (
    FittedModel,
    encode_input,
    get_ensemble,
)
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.explain.tree_shap import compute_explanation
from fasttrees.plot.axes import (
    NEGATIVE_COLOR,
    POSITIVE_COLOR,
    ensure_bar_axes,
    format_label,
    set_axis_labels,
    set_tick_labels,
)
from fasttrees.plot.fitted_models import FittedForest, check_attribute
from fasttrees.plot.outputs import format_raw_scale_label, get_error_name, resolve_output_index
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.optional_imports import import_optional
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PathCollection


def _select_top_features(scores: Float64Array, max_features: int) -> Array:
    """Return the indices of the largest `scores` in ascending order, as bars are drawn upwards."""
    ParamConstraint(min_integer=1).check("max_features", max_features)
    return np.argsort(-scores, kind="stable")[:max_features][::-1]


def _draw_bars(
    ax: Axes | None,
    model: FittedModel,
    scores: Float64Array,
    errors: Float64Array | None,
    max_features: int,
    x_label: str,
) -> Axes:
    """Draw a horizontal bar, with an optional error bar, for each of the largest `scores`."""
    schema = get_ensemble(model).schema
    top_features = _select_top_features(scores, max_features)
    n_bars = len(top_features)
    ax = ensure_bar_axes(ax, n_bars)
    top_errors = None if errors is None else errors[top_features]
    ax.barh(range(n_bars), scores[top_features], xerr=top_errors, color=NEGATIVE_COLOR)
    ax.set_ylim(-0.7, n_bars - 0.3)
    set_tick_labels(ax.yaxis, [format_label(schema[index].name) for index in top_features])
    if n_bars < len(schema):
        ax.set_title(f"top {n_bars:,} of {len(schema):,} features", size="medium")
    set_axis_labels(ax, x_label, "")
    return ax


@fill_docstring(**INSPECTION_DOCS)
def importances(model: FittedModel, *, max_features: int = 20, ax: Axes | None = None) -> Axes:
    """Plot the largest `feature_importances_` as horizontal bars.

    Parameters
    ----------
    $model
    max_features : int, default=20
        Maximum number of features to show.
    $ax

    Returns
    -------
    $returned_axes
    """
    ensemble = get_ensemble(model)
    fractions = ensemble._compute_feature_importances()
    x_label = "fraction of total gain" if ensemble._draws is None else "fraction of splits"
    return _draw_bars(ax, model, fractions, None, max_features, x_label)


@fill_docstring(**INSPECTION_DOCS)
def permutation_importances(
    model: FittedForest,
    X: object,
    y: ArrayLike | None = None,
    *,
    max_features: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot the largest `oob_importances` of a forest, with their standard errors over the trees.

    Parameters
    ----------
    $forest
    max_features : int, default=20
        Maximum number of features to show.
    $ax

    Returns
    -------
    $returned_axes
    """
    check_attribute(model, "oob_importances", "a forest or bagging estimator")
    result = model.oob_importances(X, y)
    standard_errors = result.importances_std / np.sqrt(len(model.ensemble_))
    x_label = f"increase in out-of-bag {get_error_name(model)} when permuted"
    return _draw_bars(ax, model, result.importances_mean, standard_errors, max_features, x_label)


def _format_feature_value(value: object) -> str:
    if value is None or value != value:
        return "missing"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return f"{value:.6g}" if isinstance(value, float) else format_label(value)


def _draw_waterfall(ax: Axes, labels: list[str], values: Float64Array, base_value: float) -> None:
    """Draw one bar per SHAP value, each starting where the previous one ends."""
    prediction = base_value + values.sum()
    starts = base_value + np.cumsum(values) - values
    colors = np.where(values > 0, POSITIVE_COLOR, NEGATIVE_COLOR)
    bars = ax.barh(range(len(values)), values, left=starts, color=colors)
    ax.bar_label(bars, [f"{value:+.3g}" for value in values], padding=3, size="small")
    set_tick_labels(ax.yaxis, labels)
    ax.axvline(base_value, color="grey", linestyle=":", linewidth=1)
    ax.axvline(prediction, color="black", linewidth=1)
    ax.set_title(f"from the mean {base_value:.4g} to {prediction:.4g}", size="medium")
    ax.use_sticky_edges = False
    ax.margins(x=0.15)


def _compute_percentile_ranks(values: Array) -> Float64Array:
    """Return the mid-rank of each value, scaled to [0, 1], and NaN for NaN."""
    is_present = ~np.isnan(values)
    present_values = values[is_present]
    sorted_values = np.sort(present_values)
    n_smaller = sorted_values.searchsorted(present_values, "left")
    n_not_larger = sorted_values.searchsorted(present_values, "right")
    ranks = np.full(len(values), np.nan)
    ranks[is_present] = (n_smaller + n_not_larger) / (2 * len(sorted_values))
    return ranks


def _draw_beeswarm_row(
    ax: Axes, y: int, values: Float64Array, color_values: Float64Array
) -> PathCollection:
    """Draw one point per value, with vertical jitter proportional to the local density."""
    bins = np.digitize(values, np.linspace(values.min(), values.max(), 30))
    densities = np.bincount(bins)[bins]
    jitter = np.random.RandomState(0).uniform(-0.38, 0.38, len(values))
    colormap = import_optional("matplotlib").colormaps["coolwarm"].with_extremes(bad="dimgrey")
    return ax.scatter(
        values,
        y + jitter * densities / densities.max(),
        c=color_values,
        cmap=colormap,
        vmin=0,
        vmax=1,
        s=7,
        linewidths=0,
        plotnonfinite=True,
        rasterized=True,
    )


@fill_docstring(**INSPECTION_DOCS)
def shap(
    model: FittedModel,
    X: object,
    *,
    row: int | None = None,
    output: str | float | None = None,
    max_features: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """Plot SHAP values, as a beeswarm plot of all rows or a waterfall plot of one row.

    An offset or a log exposure is shown as the value of its column.

    Parameters
    ----------
    $model
    $X
    row : int or None, default=None
        Index of the row of `X` for a waterfall plot. None draws a beeswarm plot, unless `X` has
        only one row.
    $output
    max_features : int, default=12
        Maximum number of features to show, selected by mean absolute SHAP value.
    $ax

    Returns
    -------
    $returned_axes
    """
    schema = get_ensemble(model).schema
    output_index = resolve_output_index(model, output)
    matrix = encode_input(model, X)
    if row is not None:
        if not -matrix.n_rows <= row < matrix.n_rows:
            raise ValueError(f"row={row} is out of range for X with {matrix.n_rows} rows.")
        matrix = matrix.take_rows(np.array([row]))
    explanation = compute_explanation(model, matrix, with_interactions=False)
    values, base_values = explanation._attribute_offsets()
    values = values.reshape(matrix.n_rows, len(schema), -1)[..., output_index]
    scores = np.abs(values).mean(axis=0)
    if matrix.n_rows == 1:
        if np.isinf(base_values).any():
            raise ValueError(
                "A waterfall plot requires a finite raw prediction, but the exposure of the row is "
                "0. Select a row with a positive exposure."
            )
        scores[list(explanation._offset_terms)] = np.inf  # never merged into the remainder's bar
    top_features = _select_top_features(scores, max_features)
    labels = [format_label(explanation.feature_names[index]) for index in top_features]
    scale_label = format_raw_scale_label(model, explanation.output_names[output_index])
    ax = ensure_bar_axes(ax, len(top_features) + 2)

    if matrix.n_rows == 1:
        labels = [
            f"{label} = {_format_feature_value(explanation.data[0, index])}"
            for label, index in zip(labels, top_features, strict=True)
        ]
        bar_values = values[0, top_features]
        remaining_values = np.delete(values[0], top_features)
        if len(remaining_values):
            labels.insert(0, f"{len(remaining_values):,} more")
            bar_values = np.append(remaining_values.sum(), bar_values)
        _draw_waterfall(ax, labels, bar_values, base_values.ravel()[output_index])
        set_axis_labels(ax, scale_label, "")
        return ax

    for y, index in enumerate(top_features):
        if schema[index].kind is FeatureKind.CATEGORY:
            color_values = np.full(matrix.n_rows, np.nan)
        else:
            color_values = _compute_percentile_ranks(matrix.get_column(index))
        points = _draw_beeswarm_row(ax, y, values[:, index], color_values)
    ax.axvline(0, color="grey", linewidth=0.8, zorder=0)
    colorbar = ax.figure.colorbar(
        points, ax=ax, aspect=40, label="value (grey: category or missing)"
    )
    colorbar.set_ticks([0, 1], labels=["low", "high"])
    set_tick_labels(ax.yaxis, labels)
    set_axis_labels(ax, f"effect on the {scale_label}", "")
    return ax
