"""Substitution of shared text into docstrings."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

Documented = TypeVar("Documented")

_PLACEHOLDER = re.compile(r"\$([A-Za-z_]\w*)")


def fill_docstring(**texts: str) -> Callable[[Documented], Documented]:
    """Return a decorator that replaces each ``$name`` in a docstring with ``texts[name]``.

    Each text is dedented, and its continuation lines are indented like the line that contains
    the placeholder. Substituted text is not scanned for further placeholders.

    Parameters
    ----------
    **texts : str
        Replacement text by placeholder name. Unused entries are ignored.

    Returns
    -------
    callable
        A decorator that modifies ``__doc__`` of a class or function in place. It raises
        ``KeyError`` if a placeholder has no entry in `texts`.
    """

    def decorate(documented: Documented) -> Documented:
        if documented.__doc__ is not None:  # python -OO removes docstrings
            lines = documented.__doc__.split("\n")
            documented.__doc__ = "\n".join(_substitute_line(line, texts) for line in lines)
        return documented

    return decorate


def _substitute_line(line: str, texts: dict[str, str]) -> str:
    indentation = line[: len(line) - len(line.lstrip())]

    def format_replacement(match: re.Match[str]) -> str:
        name = match[1]
        if name not in texts:
            raise KeyError(f"fill_docstring received no text for the placeholder ${name}.")
        # The leading newline makes cleandoc measure the first line's indentation too.
        text = inspect.cleandoc("\n" + texts[name])
        return re.sub(r"\n(?=.)", "\n" + indentation, text)

    return _PLACEHOLDER.sub(format_replacement, line)
