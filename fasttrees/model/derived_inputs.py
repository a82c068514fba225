"""Numeric tree inputs that a model computes from one or two features."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.predict.derived_inputs import (
    CATEGORY_LOOKUP,
    LOOKUP_DTYPE,
    PAIR_KEY_SHIFT,
    PAIR_LOOKUP,
    PERIODIC_LOOKUP,
    fill_derived_inputs,
)
from fasttrees.utils.typing import Float64Array, Int64Array

CALENDAR_FIELDS = ("hour", "weekday", "day", "day_of_year")
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
DAYS_PER_GREGORIAN_CYCLE = 146_097  # the calendar repeats after 400 years
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday


class ColumnSource(Protocol):
    """Any container that returns the encoded values of one feature."""

    def get_column(self, feature: int) -> Array: ...


class Lookup(NamedTuple):
    """The table of one derived input, as `fill_derived_inputs` reads it."""

    kind: int
    values: Float64Array
    keys: Int64Array = np.zeros(0, np.int64)
    step: float = 0.0


class PackedLookups:
    """Several lookups in the layout of `fill_derived_inputs`.

    `source_columns` holds the indices of the one or two columns that each lookup reads.
    """

    def __init__(self, lookups: Sequence[Lookup], source_columns: Sequence[Sequence[int]]) -> None:
        self._records = np.zeros(len(lookups), LOOKUP_DTYPE)
        self._keys = np.concatenate([lookup.keys for lookup in lookups], dtype=np.int64)
        self._values = np.concatenate([lookup.values for lookup in lookups], dtype=np.float64)
        value_start = key_start = 0
        for index, (lookup, columns) in enumerate(zip(lookups, source_columns, strict=True)):
            n_values = len(lookup.values)
            offsets = (value_start, n_values, key_start)
            self._records[index] = (lookup.kind, columns[0], columns[-1], *offsets, lookup.step)
            value_start += n_values
            key_start += len(lookup.keys)

    def fill_values(self, sources: Float64Array, out: Float64Array) -> None:
        """Fill `out`, of shape (n_lookups, n_rows), from C-ordered (n_columns, n_rows) values."""
        fill_derived_inputs(self._records, self._keys, self._values, sources, out)


class _BaseDerivedInput(abc.ABC):
    """Computation and equality by content, for dataclasses whose fields may be arrays."""

    @property
    @abc.abstractmethod
    def features(self) -> tuple[int, ...]:
        """The indices of the source features."""

    @abc.abstractmethod
    def build_lookup(self) -> Lookup:
        """Return the table that defines this input."""

    def compute(self, columns: ColumnSource) -> Float64Array:
        """Return the value of this input for each row of `columns`."""
        sources = np.array([columns.get_column(feature) for feature in self.features], np.float64)
        out = np.empty((1, sources.shape[1]))
        PackedLookups([self.build_lookup()], [range(len(sources))]).fill_values(sources, out)
        return out[0]

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(np.array_equal(value, vars(other)[name]) for name, value in vars(self).items())

    def __hash__(self) -> int:
        return hash((type(self), self.features))


@dataclass(frozen=True, eq=False)
class CategoryTable(_BaseDerivedInput):
    """A number for each category of one feature, such as a target encoding or a count."""

    feature: int
    values: Float64Array  # entry 0 is for a missing value, and entry code + 1 for each category

    @property
    def features(self) -> tuple[int, ...]:
        return (self.feature,)

    def build_lookup(self) -> Lookup:
        return Lookup(CATEGORY_LOOKUP, self.values)


@dataclass(frozen=True, eq=False)
class CategoryPairTable(_BaseDerivedInput):
    """A number for each combination of the categories of two features."""

    first: int
    second: int
    keys: Int64Array  # sorted and distinct results of `compute_pair_keys`
    values: Float64Array  # one per key
    default: float  # for a pair that is not in `keys`

    @property
    def features(self) -> tuple[int, ...]:
        return (self.first, self.second)

    def build_lookup(self) -> Lookup:
        return Lookup(PAIR_LOOKUP, np.append(self.values, self.default), self.keys)


@dataclass(frozen=True, eq=False)
class CalendarField(_BaseDerivedInput):
    """One field of a datetime feature in UTC, or NaN if the datetime is missing or infinite.

    The fields are "hour" (0-23), "weekday" (0 for Monday to 6), "day" (1-31) and "day_of_year"
    (1-366).
    """

    feature: int
    field: str

    def __post_init__(self) -> None:
        if self.field not in CALENDAR_FIELDS:
            raise ValueError(f"field must be one of {CALENDAR_FIELDS}; got {self.field!r}.")

    @property
    def features(self) -> tuple[int, ...]:
        return (self.feature,)

    def build_lookup(self) -> Lookup:
        step = SECONDS_PER_HOUR if self.field == "hour" else SECONDS_PER_DAY
        return Lookup(PERIODIC_LOOKUP, _compute_calendar_cycle(self.field), step=step)


DerivedInput: TypeAlias = CategoryTable | CategoryPairTable | CalendarField


@functools.cache
def _compute_calendar_cycle(field: str) -> Float64Array:
    """Return one period of the values of `field`, for each hour or day from the Unix epoch."""
    if field == "hour":
        return np.arange(24.0)
    if field == "weekday":
        return (np.arange(7.0) + EPOCH_WEEKDAY) % 7
    dates = np.arange(DAYS_PER_GREGORIAN_CYCLE).astype("M8[D]")
    period_starts = dates.astype("M8[M]" if field == "day" else "M8[Y]")
    return (dates - period_starts).astype(np.float64) + 1


def compute_pair_keys(first_column: Array, second_column: Array) -> Int64Array:
    """Return `(code1 + 1) << 32 | (code2 + 1)` for each row, with code -1 for a missing value."""
    first_indices = np.fmax(first_column, -1.0, dtype=np.float64).astype(np.int64) + 1
    second_indices = np.fmax(second_column, -1.0, dtype=np.float64).astype(np.int64) + 1
    return first_indices << PAIR_KEY_SHIFT | second_indices


def split_pair_keys(keys: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return `code1 + 1` and `code2 + 1` of each key."""
    return np.divmod(keys, 1 << PAIR_KEY_SHIFT)
