"""Substitution of shared numpydoc text."""

import inspect

import pytest

from fasttrees.utils.docstrings import fill_docstring


def test_replacement_is_indented_like_its_placeholder():
    text = """
        x : int
            A number.
        """

    @fill_docstring(x=text, unused="")
    def function(x):
        """Summary.

        $x
        y : int
        """

    assert inspect.getdoc(function) == "Summary.\n\nx : int\n    A number.\ny : int"


def test_unknown_placeholder_raises():
    def function():
        """$missing"""

    with pytest.raises(KeyError, match="missing"):
        fill_docstring()(function)
