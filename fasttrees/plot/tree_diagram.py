"""Diagram of one tree."""

from __future__ import annotations

import itertools
import textwrap
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from fasttrees.explain.model_metadata import FittedModel, get_classes, get_ensemble
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.explain.tree_text import (
    ConditionFormat,
    format_prediction,
    get_node_prediction,
    get_tree,
    iter_paths,
)
from fasttrees.model.tree_view import Tree
from fasttrees.plot.axes import (
    LITERAL_TEXT,
    NEGATIVE_COLOR,
    POSITIVE_COLOR,
    Color,
    ensure_axes,
    get_distinct_colors,
)
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.formatting import format_count
from fasttrees.utils.optional_imports import import_optional
from fasttrees.utils.param_validation import ParamConstraint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

MAX_LINE_LENGTH = 28
MAX_TEXT_LINES = 5
CONDITION_FORMAT = ConditionFormat(max_categories=3, n_digits=6, omit_unseen_missing=True)
# max_depth="auto" draws a tree with up to MAX_AUTO_LEAVES whole, and any other to AUTO_DEPTH.
MAX_AUTO_LEAVES = 24
AUTO_DEPTH = 3
MAX_BOXES = 1000
FONT_SIZE = 9.0
HORIZONTAL_GAP_INCHES = 0.25  # between boxes, at FONT_SIZE
VERTICAL_GAP_INCHES = 0.4
SPLIT_COLOR = "white"
LEAF_COLOR = "#dbe9f6"
OPACITY_RANGE = (0.15, 0.6)  # of a leaf's color over white; black text stays legible


class Position(NamedTuple):
    """The center of a node's box, in data coordinates."""

    x: float
    depth: int


def _compute_positions(tree: Tree, paths: dict[int, list[str]]) -> dict[int, Position]:
    """Return the position of each node in `paths`, which is in pre-order. The smallest x is 0.

    As in Reingold and Tilford's layout, sibling subtrees are as close as possible with nodes of
    equal depth at least 1 apart, and a parent is centered above its children.
    """
    # A contour has the smallest and largest x at each depth of a subtree, relative to its root.
    contours: dict[int, list[tuple[float, float]]] = {}
    offsets = {0: 0.0}  # relative to the parent
    for node in reversed(paths):
        contours[node] = [(0.0, 0.0)]
        left, right = int(tree.left[node]), int(tree.right[node])
        if left not in paths:
            continue
        overlaps = (a[1] - b[0] for a, b in zip(contours[left], contours[right], strict=False))
        offsets[right] = (1 + max(overlaps)) / 2
        offsets[left] = -offsets[right]
        for depth in range(max(len(contours[left]), len(contours[right]))):
            bounds = [
                bound + offsets[child]
                for child in (left, right)
                if depth < len(contours[child])
                for bound in contours[child][depth]
            ]
            contours[node].append((min(bounds), max(bounds)))
    positions = {0: Position(-min(lower for lower, _ in contours[0]), 0)}
    for node in paths:
        x, depth = positions[node]
        if tree.left[node] in paths:
            for child in (int(tree.left[node]), int(tree.right[node])):
                positions[child] = Position(x + offsets[child], depth + 1)
    return positions


def _blend_with_white(color: Color, intensity: float) -> Color:
    """Return an opaque tint of `color`. `intensity`, in [0, 1], is mapped to OPACITY_RANGE."""
    rgb = np.array(import_optional("matplotlib.colors").to_rgb(color))
    return tuple(1 - np.interp(intensity, (0, 1), OPACITY_RANGE) * (1 - rgb))


def _select_leaf_colors(model: FittedModel, tree: Tree, leaves: list[int]) -> list[Color]:
    """Color `leaves` by class and probability, or else by value."""
    predictions = [get_node_prediction(model, tree, leaf) for leaf in leaves]
    if "probability" in predictions[0]:
        classes = np.asarray(get_classes(model)).tolist()
        colors = dict(zip(classes, get_distinct_colors(len(classes)), strict=True))
        min_probability = 1 / max(2, len(classes))
        return [
            _blend_with_white(
                colors[fields["prediction"]],
                (fields["probability"] - min_probability) / (1 - min_probability),
            )
            for fields in predictions
        ]
    values = tree.value[leaves].reshape(len(leaves), -1)
    if values.shape[1] > 1:
        return [LEAF_COLOR] * len(leaves)
    # A leaf of a forest holds a prediction. Any other holds a positive or negative contribution.
    deviations = values[:, 0] - (tree.value[0] if get_ensemble(model).is_average else 0)
    intensities = np.abs(deviations) / (np.abs(deviations).max() or 1)
    return [
        _blend_with_white(POSITIVE_COLOR if deviation > 0 else NEGATIVE_COLOR, intensity)
        for deviation, intensity in zip(deviations, intensities, strict=True)
    ]


def _wrap_text(text: str) -> str:
    lines = textwrap.wrap(
        text, MAX_LINE_LENGTH, max_lines=MAX_TEXT_LINES, placeholder=" …", break_on_hyphens=False
    )
    return "\n".join(lines)


def _draw_nodes(
    ax: Axes,
    model: FittedModel,
    tree: Tree,
    paths: dict[int, list[str]],
    positions: dict[int, Position],
) -> list[Text]:
    """Draw the edges and a text box for each node in `paths`, and return the boxes."""
    leaves = [node for node in paths if tree.left[node] not in paths]
    leaf_colors = dict(zip(leaves, _select_leaf_colors(model, tree, leaves), strict=True))
    boxes = []
    for node, (x, depth) in positions.items():
        color = leaf_colors.get(node, SPLIT_COLOR)
        bbox = {"boxstyle": "round,pad=0.35", "facecolor": color, "edgecolor": "grey"}
        if tree.left[node] in paths:
            condition = paths[tree.left[node]][-1]
            lines = [_wrap_text(condition), format_count(tree.count[node], "row")]
            for child in (tree.left[node], tree.right[node]):
                ax.plot([x, positions[child].x], [depth, depth + 1], color="grey", linewidth=0.8)
        else:
            prediction_text, count_text = format_prediction(model, tree, node)
            lines = [_wrap_text(prediction_text), count_text]
            if tree.left[node] >= 0:
                lines.append("… more splits")
                bbox["linestyle"] = "--"
        text = "\n".join(lines)
        boxes.append(
            ax.text(
                x, depth, text, ha="center", va="center", size=FONT_SIZE, bbox=bbox, **LITERAL_TEXT
            )
        )
    return boxes


def _fit_boxes(
    ax: Axes, boxes: list[Text], positions: dict[int, Position], resize_figure: bool
) -> float:
    """Enlarge the figure or shrink the font until no boxes overlap, and return the font size."""
    n_columns = 1 + max(position.x for position in positions.values())
    n_rows = 1 + max(position.depth for position in positions.values())
    ax.set(xlim=(-0.5, n_columns - 0.5), ylim=(n_rows - 0.5, -0.5))
    ax.set_axis_off()
    figure = cast("Figure", ax.figure)
    dpi = figure.dpi
    extents = [box.get_window_extent() for box in boxes]
    width = n_columns * (max(extent.width for extent in extents) / dpi + HORIZONTAL_GAP_INCHES)
    height = n_rows * (max(extent.height for extent in extents) / dpi + VERTICAL_GAP_INCHES)
    if resize_figure:
        figure.set_layout_engine("none")
        figure.set_size_inches(width, height)
        ax.set_position((0, 0, 1, 1))
    font_size = FONT_SIZE * min(1.0, ax.bbox.width / dpi / width, ax.bbox.height / dpi / height)
    for box in boxes:
        box.set_fontsize(font_size)
    return font_size


@fill_docstring(**INSPECTION_DOCS)
def tree(
    model: FittedModel,
    tree: int = 0,
    *,
    max_depth: int | str | None = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Draw one tree of any model. Rows that satisfy a node's condition go left.

    A leaf of a classification tree has the color of its class, darker for a higher probability.
    Any other leaf is red if it raises the prediction, and blue if it lowers it.

    Parameters
    ----------
    $model
    $tree
    max_depth : "auto", int or None, default="auto"
        Maximum depth to draw, at least 1. A subtree that continues below it is a dashed box.
        None draws the whole tree. "auto" is None for up to 24 leaves, and otherwise 3.
    $ax

    Returns
    -------
    $returned_axes
    """
    ParamConstraint(("auto", None), min_integer=1).check("max_depth", max_depth)
    selected_tree = get_tree(model, tree)
    if isinstance(max_depth, str):
        is_small = np.count_nonzero(selected_tree.left < 0) <= MAX_AUTO_LEAVES
        max_depth = None if is_small else AUTO_DEPTH
    all_paths = iter_paths(model, selected_tree, CONDITION_FORMAT, max_depth)
    paths = dict(itertools.islice(all_paths, MAX_BOXES + 1))
    if len(paths) > MAX_BOXES:
        raise ValueError(
            f"max_depth={max_depth} would draw more than {MAX_BOXES:,} nodes. Decrease max_depth."
        )
    positions = _compute_positions(selected_tree, paths)
    is_new_figure = ax is None
    ax = ensure_axes(ax)
    boxes = _draw_nodes(ax, model, selected_tree, paths, positions)
    font_size = _fit_boxes(ax, boxes, positions, resize_figure=is_new_figure)
    if len(positions) > 1:
        root_edges = [
            (selected_tree.left[0], "yes  ", "right"),
            (selected_tree.right[0], "  no", "left"),
        ]
        for child, edge_label, alignment in root_edges:
            x = (positions[0].x + positions[child].x) / 2
            ax.text(x, 0.5, edge_label, ha=alignment, va="bottom", size=font_size, color="grey")
    return ax
