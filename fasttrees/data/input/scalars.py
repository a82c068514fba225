"""Convert Python scalars and datetime arrays to numbers and categories."""

import datetime
import enum
import re
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.utils.typing import Float64Array

Category: TypeAlias = str | int | float | bool

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_NANOSECOND_PATTERN = re.compile(r":\d\d[.,](\d{7,9})")
_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class FeatureKind(enum.StrEnum):
    """The type of a feature, which determines how its values are encoded."""

    NUMBER = "number"
    DATETIME = "datetime"  # seconds since the Unix epoch, in UTC
    DURATION = "duration"  # seconds; a time of day is the duration since midnight
    CATEGORY = "category"
    ORDERED = "ordered"
    EMPTY = "empty"  # missing in every training row, so no split uses it
    IGNORED = "ignored"  # a saved row index: always encoded as missing, and optional at prediction


def is_pandas_scalar(value: object, type_name: str) -> bool:
    """Return whether `value` is a pandas scalar such as "Period", without importing pandas."""
    return type(value).__name__ == type_name and type(value).__module__.startswith("pandas")


def infer_scalar_kind(value: object) -> FeatureKind:
    """Return the feature kind that `value` implies, or EMPTY for a null, NaN or NaT."""
    if isinstance(value, str):
        return FeatureKind.CATEGORY
    if value is None or is_pandas_scalar(value, "NAType"):
        return FeatureKind.EMPTY
    if isinstance(value, datetime.date | np.datetime64):
        kind = FeatureKind.DATETIME
    elif isinstance(value, datetime.timedelta | np.timedelta64 | datetime.time):
        kind = FeatureKind.DURATION
    elif isinstance(value, Real | Decimal | np.bool_):
        kind = FeatureKind.NUMBER
    elif is_pandas_scalar(value, "Period"):
        kind = FeatureKind.DATETIME
    else:
        return FeatureKind.CATEGORY
    return kind if value == value else FeatureKind.EMPTY


def to_seconds(times: Array) -> Float64Array:
    """Convert a datetime64 or timedelta64 array to seconds. Rounding is the same for every unit."""
    unit, step = np.datetime_data(times.dtype)
    if unit not in _UNITS_PER_SECOND or step != 1:
        unit = "s" if unit in "YMWDhms" else "ns"
        times = times.astype(f"{times.dtype.kind}8[{unit}]")
    seconds, remainder = np.divmod(times.astype(np.int64), _UNITS_PER_SECOND[unit])
    return np.where(np.isnat(times), np.nan, seconds + remainder / _UNITS_PER_SECOND[unit])


def to_number(value: Any) -> float:
    """Convert a non-null number, datetime or duration to a float. A period is its start time."""
    if is_pandas_scalar(value, "Period"):
        value = value.start_time
    if hasattr(value, "to_numpy"):  # keeps the nanoseconds of a pandas Timestamp or Timedelta
        value = value.to_numpy()
    if isinstance(value, np.datetime64 | np.timedelta64):
        return float(to_seconds(np.array([value]))[0])
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    if isinstance(value, datetime.date):
        if not isinstance(value, datetime.datetime):
            value = datetime.datetime(value.year, value.month, value.day)
        value = value.replace(tzinfo=value.tzinfo or datetime.UTC) - _EPOCH
    if isinstance(value, datetime.timedelta):
        return float(value.days * 86_400 + value.seconds + value.microseconds / 10**6)
    return float(value)


def parse_date(text: str) -> float | None:
    """Return an ISO 8601 date as seconds since the Unix epoch, or None for any other string."""
    text = text.strip()
    if not _ISO_DATE_PATTERN.match(text):
        return None
    try:
        timestamp = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    if fraction := _NANOSECOND_PATTERN.search(text):  # datetime truncates to microseconds
        return to_number(timestamp.replace(microsecond=0)) + float(f"0.{fraction[1]}")
    return to_number(timestamp)


def has_time_zone(value: object) -> bool:
    """Return whether a datetime scalar or an ISO 8601 string has a time zone or UTC offset."""
    if isinstance(value, str):
        value = datetime.datetime.fromisoformat(value.strip())
    return getattr(value, "tzinfo", None) is not None


def to_category(value: object) -> Category | None:
    """Convert `value` to a built-in type that is equal across libraries, or to None if null."""
    if type(value) is str:
        return value
    if isinstance(value, enum.Enum):
        return to_category(value.value)
    kind = infer_scalar_kind(value)
    if kind is FeatureKind.EMPTY:
        return None
    if kind is FeatureKind.CATEGORY or is_pandas_scalar(value, "Period"):
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if kind is FeatureKind.NUMBER and isinstance(value, Integral):
        return int(value)
    number = to_number(value)
    return int(number) if number.is_integer() else number
