"""Inspection of rendered figures."""

from matplotlib.text import Text


def render_text(ax):
    """Render the figure of `ax` and return its visible text, asserting that none is mathtext."""
    ax.figure.canvas.draw()
    texts = [text for text in ax.figure.findobj(Text) if text.get_visible()]
    assert not any("$" in text.get_text() and text.get_parse_math() for text in texts)
    return " ".join(text.get_text().replace("\n", " ") for text in texts)
