"""Constraints on parameter values."""

import math
from numbers import Integral, Real
from typing import NamedTuple


class ParamConstraint(NamedTuple):
    """The valid values of a parameter: the union of choices, integers and a real interval.

    Attributes
    ----------
    choices : tuple
        Individually valid values. None, strings and booleans are valid only if listed here.
    min_integer : int or None
        If set, an integer is valid exactly if it is at least this value.
    real_interval : (float, float) or None
        If set, finite numbers between these bounds are valid.
    brackets : {"[]", "[)", "(]", "()"}
        Which ends of `real_interval` are closed, in interval notation.
    """

    choices: tuple[object, ...] = ()
    min_integer: int | None = None
    real_interval: tuple[float, float] | None = None
    brackets: str = "[]"

    def is_satisfied_by(self, value: object) -> bool:
        """Return whether `value` is valid."""
        is_boolean = type(value).__name__ == "bool"  # matches both bool and numpy.bool
        if value is None or isinstance(value, str) or is_boolean:
            return value in self.choices
        if isinstance(value, Integral) and self.min_integer is not None:
            return int(value) >= self.min_integer
        if not isinstance(value, Real) or self.real_interval is None:
            return isinstance(value, Integral) and value in self.choices
        lower, upper = self.real_interval
        number = float(value)
        satisfies_lower = number > lower if "(" in self.brackets else number >= lower
        satisfies_upper = number < upper if ")" in self.brackets else number <= upper
        return satisfies_lower and satisfies_upper and math.isfinite(number)

    def check(self, name: str, value: object) -> None:
        """Raise ValueError if `value` is invalid for the parameter called `name`."""
        if self.is_satisfied_by(value):
            return
        options = [repr(choice) for choice in self.choices]
        if self.min_integer is not None:
            options.append(f"an integer >= {self.min_integer}")
        if self.real_interval is not None:
            lower, upper = self.real_interval
            options.append(f"a number in {self.brackets[0]}{lower:g}, {upper:g}{self.brackets[1]}")
        raise ValueError(f"{name} must be {' or '.join(options)}, but is {value!r}.")


MAX_BINS_CONSTRAINT = ParamConstraint(("auto",), min_integer=2)
HANDLE_UNKNOWN_CONSTRAINT = ParamConstraint(("missing", "error"))


def check_n_jobs(n_jobs: object) -> None:
    """Raise ValueError unless `n_jobs` is None or a nonzero integer."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a nonzero integer, but is {n_jobs!r}.")
