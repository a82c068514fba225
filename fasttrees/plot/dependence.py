"""Plots of partial dependence: curves for one feature, and a heatmap for two."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fasttrees import explain
from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.explain.dependence import CustomValues, Dependence, FeatureSelection
from fasttrees.explain.model_metadata import FittedModel, get_classes, get_ensemble
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.plot.axes import (
    LITERAL_TEXT,
    POSITIVE_COLOR,
    add_legend,
    ensure_axes,
    ensure_bar_axes,
    format_label,
    set_axis_labels,
    set_tick_labels,
)
from fasttrees.plot.outputs import format_response_label, resolve_output_index
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.optional_imports import import_optional
from fasttrees.utils.typing import Float64Array, Int64Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

MAX_INDIVIDUAL_CURVES = 100
MAX_OUTPUT_CURVES = 10
MAX_X_AXIS_CHARACTERS = 60  # total width of the category labels that fit side by side
MAX_LABEL_POINTS = 10.0
POINTS_PER_INCH = 72
# An axis is logarithmic if the central 80% of the rows span less than this fraction of it.
MIN_LINEAR_FRACTION = 0.1


class GridAxis(NamedTuple):
    """One feature's grid, in the order in which it is drawn."""

    label: str
    kind: FeatureKind
    order: Int64Array  # indices into the grid of the Dependence
    values: Array
    data_percentiles: Array
    n_omitted_categories: int

    @property
    def has_categories(self) -> bool:
        return self.kind in (FeatureKind.CATEGORY, FeatureKind.ORDERED)

    @property
    def coordinates(self) -> Array:
        return np.arange(len(self.values)) if self.has_categories else self.values

    @property
    def tick_labels(self) -> list[str]:
        return ["missing" if value is None else format_label(value) for value in self.values]

    @property
    def has_wide_labels(self) -> bool:
        """Whether the category labels would overlap on an x axis."""
        if not self.has_categories:
            return False
        return len(self.values) * (1 + max(map(len, self.tick_labels))) > MAX_X_AXIS_CHARACTERS


def _build_grid_axis(
    model: FittedModel, dependence: Dependence, index: int, output_index: int
) -> GridAxis:
    """Sort numbers and datetimes by value, and unordered categories by mean response."""
    name = dependence.feature_names[index]
    kind = next(feature.kind for feature in get_ensemble(model).schema if str(feature.name) == name)
    grid = dependence.grid_values[index]
    if kind is FeatureKind.CATEGORY:
        responses = np.moveaxis(dependence.average[output_index], index, 0)
        order = responses.reshape(len(grid), -1).mean(axis=1).argsort(kind="stable")
    elif kind is FeatureKind.ORDERED:
        order = np.arange(len(grid))
    elif np.isfinite(grid).all():
        order = grid.argsort()
    else:
        raise ValueError(
            f"custom_values[{name!r}] has a missing or infinite value, which cannot be plotted. "
            "Use explain.partial_dependence for it."
        )
    return GridAxis(
        label=format_label(name) + (" (s)" if kind is FeatureKind.DURATION else ""),
        kind=kind,
        order=order,
        values=grid[order],
        data_percentiles=dependence.data_percentiles[index],
        n_omitted_categories=dependence.n_omitted_categories[index],
    )


def _select_scale(grid: GridAxis) -> dict[str, Any]:
    """Return the arguments of `set_xscale`, which spread the rows of a long-tailed feature."""
    percentiles = grid.data_percentiles
    lower, upper = grid.values[[0, -1]]
    is_whole_range = len(percentiles) and lower == percentiles[0] and upper == percentiles[-1]
    if not is_whole_range or percentiles[90] - percentiles[10] >= MIN_LINEAR_FRACTION * (
        upper - lower
    ):
        return {"value": "linear"}
    if lower > 0:
        return {"value": "log" if upper > 100 * lower else "linear"}
    # The scale is linear up to a power of ten near the typical magnitude.
    typical_magnitude = np.median(np.abs(percentiles[percentiles != 0]))
    linear_limit = 10 ** np.floor(np.log10(typical_magnitude))
    if max(upper, -lower) < 10 * linear_limit:
        return {"value": "linear"}
    return {"value": "symlog", "linthresh": linear_limit}


def _configure_axis(ax: Axes, grid: GridAxis, *, is_x: bool, rug_color: str = "black") -> None:
    """Set the scale and ticks of one axis, and draw a rug of the data's percentiles along it."""
    axis = ax.xaxis if is_x else ax.yaxis
    if grid.has_categories:
        set_tick_labels(axis, grid.tick_labels, rotate=is_x and grid.has_wide_labels)
        # Shrink the font until the labels do not overlap. Rotated labels need more space.
        length_pixels = 0.5 * ax.bbox.width if is_x else 0.9 * ax.bbox.height
        label_points = POINTS_PER_INCH * length_pixels / ax.figure.dpi / len(grid.values)
        if label_points < MAX_LABEL_POINTS:
            axis.set_tick_params(labelsize=label_points)
        return
    if grid.values.dtype.kind == "M":
        dates = import_optional("matplotlib.dates")
        locator = dates.AutoDateLocator()
        axis.set_major_locator(locator)
        axis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif (scale := _select_scale(grid))["value"] != "linear":
        (ax.set_xscale if is_x else ax.set_yscale)(**scale)
        axis.set_major_formatter("{x:,.10g}")
        if "linthresh" in scale:  # a tick inside the linear part would overlap that of 0
            ticks = axis.get_majorticklocs()
            is_apart = (ticks == 0) | (np.abs(ticks) > scale["linthresh"] / 2)
            ticker = import_optional("matplotlib.ticker")
            axis.set_major_locator(ticker.FixedLocator(ticks[is_apart]))
    percentiles = grid.data_percentiles
    if percentiles.dtype.kind != grid.values.dtype.kind:  # X has no value, or an extreme datetime
        return
    rug = percentiles[(percentiles >= grid.values[0]) & (percentiles <= grid.values[-1])]
    style: dict[str, Any] = {"color": rug_color, "linewidth": 0.6, "alpha": 0.7, "label": "_rug"}
    if is_x:
        ax.vlines(rug, 0, 0.03, transform=ax.get_xaxis_transform(), **style)
    else:
        ax.hlines(rug, 0, 0.02, transform=ax.get_yaxis_transform(), **style)


def _add_omission_title(ax: Axes, grids: list[GridAxis]) -> None:
    lines = [
        f"{grid.label}: {grid.n_omitted_categories:,} of "
        f"{grid.n_omitted_categories + len(grid.values):,} categories left out"
        for grid in grids
        if grid.n_omitted_categories
    ]
    if lines:
        ax.set_title("\n".join(lines), size="medium", **LITERAL_TEXT)


def _draw_heatmap(
    ax: Axes | None, grids: list[GridAxis], average: Float64Array, response_label: str
) -> Axes:
    x_grid, y_grid = grids
    y_height = 0.2 * len(y_grid.values) if y_grid.has_categories else 0
    ax = ensure_axes(ax, height=max(4, 1 + y_height) + 1.2 * x_grid.has_wide_labels)
    cells = average[np.ix_(x_grid.order, y_grid.order)].T
    mesh = ax.pcolormesh(_compute_cell_bounds(x_grid), _compute_cell_bounds(y_grid), cells)
    for grid in grids:
        _configure_axis(ax, grid, is_x=grid is x_grid, rug_color=POSITIVE_COLOR)
    ax.figure.colorbar(mesh, ax=ax).set_label(response_label, **LITERAL_TEXT)
    set_axis_labels(ax, x_grid.label, y_grid.label)
    return ax


def _compute_cell_bounds(grid: GridAxis) -> Array:
    """Return the bounds of the heatmap cells, which stay positive for a logarithmic axis."""
    points = grid.coordinates
    if grid.has_categories:
        return np.arange(len(points) + 1) - 0.5
    if len(points) == 1:
        half_width = np.timedelta64(12, "h") if points.dtype.kind == "M" else 0.5
        return np.concatenate([points - half_width, points + half_width])
    return np.concatenate([points[:1], points[:-1] + np.diff(points) / 2, points[-1:]])


def _draw_curves(
    ax: Axes | None, grid: GridAxis, dependence: Dependence, outputs: list[int], response_label: str
) -> Axes:
    """Draw the average of each of `outputs`. Wide category labels go on the y axis."""
    is_x = not grid.has_wide_labels
    axes = ensure_axes(ax) if is_x else ensure_bar_axes(ax, len(grid.values))
    is_connected = grid.kind is not FeatureKind.CATEGORY and len(grid.values) > 1

    def draw(responses: Float64Array, **style: Any) -> list[Line2D]:
        arguments = (grid.coordinates, responses[:, grid.order].T)
        return axes.plot(*(arguments if is_x else arguments[::-1]), **style)

    if dependence.individual is not None:
        curves = dependence.individual[outputs[0]]
        stride = math.ceil(len(curves) / MAX_INDIVIDUAL_CURVES)
        draw(curves[::stride], color="grey", linewidth=0.4, alpha=0.4)
    if dependence.band is not None:
        if is_connected:
            draw_band: Any = axes.fill_between if is_x else axes.fill_betweenx
        else:
            draw_band = axes.vlines if is_x else axes.hlines
        draw_band(grid.coordinates, *dependence.band[outputs[0]][:, grid.order], alpha=0.3)
    lines = draw(
        dependence.average[outputs],
        linewidth=2,
        linestyle="-" if is_connected else "none",
        marker="o" if grid.has_categories or not is_connected else "",
    )
    if len(outputs) > 1:
        add_legend(axes, lines, dependence.output_names, outside=True)
    axes.margins(y=0.08)  # keeps the curves above the rug
    _configure_axis(axes, grid, is_x=is_x)
    if is_x:
        set_axis_labels(axes, grid.label, response_label)
    else:
        axes.set_ylim(-0.7, len(grid.values) - 0.3)
        axes.grid(axis="y", color="0.9")
        set_axis_labels(axes, response_label, grid.label)
    return axes


@fill_docstring(**INSPECTION_DOCS)
def partial_dependence(
    model: FittedModel,
    X: object,
    features: FeatureSelection,
    *,
    individual: bool = False,
    output: str | float | None = None,
    grid_resolution: int = 30,
    percentiles: tuple[float, float] = (0, 1),
    custom_values: CustomValues | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot partial dependence, as a curve for one feature or a heatmap for two.

    A rug marks each percentile of a feature in `X`, and a long-tailed feature gets a logarithmic
    axis. Unordered categories are sorted by their response, and the title counts any that are left
    out. With one feature, ``output=None`` and ``individual=False``, a model with up to 10 outputs
    gets one curve per output. A BART curve includes its 90% credible band.

    Parameters
    ----------
    $model
    $X
    $features
    individual : bool, default=False
        Whether to add the individual conditional expectation curves of up to 100 rows.
    $output
    grid_resolution : int, default=30
        Maximum number of grid points per feature, at least 2. Of more categories than this, the
        most frequent are shown.
    $grid_params
    $ax

    Returns
    -------
    $returned_axes
    """
    output_index = resolve_output_index(model, output)
    dependence = explain.partial_dependence(
        model,
        X,
        features,
        grid_resolution=grid_resolution,
        percentiles=percentiles,
        custom_values=custom_values,
        individual=individual,
    )
    n_outputs = len(dependence.output_names)
    response_label = format_response_label(model, dependence.output_names[output_index])
    grids = [
        _build_grid_axis(model, dependence, index, output_index)
        for index in range(len(dependence.feature_names))
    ]
    if len(grids) == 2:
        ax = _draw_heatmap(ax, grids, dependence.average[output_index], response_label)
    elif output is None and not individual and 1 < n_outputs <= MAX_OUTPUT_CURVES:
        response_label = "prediction" if get_classes(model) is None else "probability"
        ax = _draw_curves(ax, grids[0], dependence, list(range(n_outputs)), response_label)
    else:
        ax = _draw_curves(ax, grids[0], dependence, [output_index], response_label)
    _add_omission_title(ax, grids)
    return ax
