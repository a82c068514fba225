"""Matplotlib helpers that render user-supplied text literally."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fasttrees.utils.formatting import escape_text
from fasttrees.utils.optional_imports import import_optional

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.container import Container

# Text properties that disable mathtext and TeX, which would interpret "$" in a name.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_LABEL_LENGTH = 40
POSITIVE_COLOR = "#d1495b"
NEGATIVE_COLOR = "#2e6f9e"

Color = str | tuple[float, ...]


def ensure_axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """Return `ax`, or if it is None the axes of a new figure that is `height` inches high."""
    if ax is not None:
        return ax
    pyplot = import_optional("matplotlib.pyplot")
    _, new_ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")
    return new_ax


def ensure_bar_axes(ax: Axes | None, n_bars: int) -> Axes:
    """Return `ax`, or new axes that are high enough for `n_bars` labels on the y axis."""
    return ensure_axes(ax, height=1.2 + 0.28 * n_bars)


def get_distinct_colors(n_colors: int) -> list[Color]:
    """Return `n_colors` different colors."""
    colormaps = import_optional("matplotlib").colormaps
    for name in ("tab10", "tab20"):
        if n_colors <= colormaps[name].N:
            return list(colormaps[name].colors[:n_colors])
    return [colormaps["hsv"](index / n_colors) for index in range(n_colors)]


def format_label(value: object) -> str:
    """Return `value` as escaped text of at most MAX_LABEL_LENGTH characters."""
    text = escape_text(str(value))
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"


def set_axis_labels(ax: Axes, x_label: str, y_label: str) -> None:
    """Label both axes, and hide the top and right spines."""
    ax.set_xlabel(escape_text(x_label), **LITERAL_TEXT)
    ax.set_ylabel(escape_text(y_label), **LITERAL_TEXT)
    ax.spines[["top", "right"]].set_visible(False)


def set_tick_labels(axis: Axis, labels: Sequence[str], *, rotate: bool = False) -> None:
    """Put `labels` at the positions 0, 1, ... of `axis`."""
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right"} if rotate else {}
    axis.set_ticks(range(len(labels)), labels, **(LITERAL_TEXT | rotation))


def add_legend(
    ax: Axes,
    handles: Sequence[Artist | Container],
    labels: Iterable[object],
    *,
    outside: bool = False,
) -> None:
    """Add a legend with one label per handle, on the right of `ax` if `outside`."""
    location: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {}
    # Labels are set afterwards, because Axes.legend skips those that start with an underscore.
    legend = ax.legend(handles, [""] * len(handles), frameon=False, **location)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=format_label(label), **LITERAL_TEXT)
