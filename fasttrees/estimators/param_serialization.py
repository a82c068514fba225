"""Converts estimator parameters to and from the JSON values of a model file."""

from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

CUSTOM = "custom"  # replaces a user-defined loss, scorer or splitter in a model file


def serialize_params(params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` with every value converted to JSON types."""
    return {name: _serialize_value(value) for name, value in params.items()}


def deserialize_params(params: dict[str, Any]) -> dict[str, Any]:
    """Invert `serialize_params`. Tuples and arrays are restored as lists."""
    return {name: _deserialize_value(value) for name, value in params.items()}


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        # A list of pairs preserves keys that are not strings, such as integer class labels.
        return {"items": [[_serialize_value(key), _serialize_value(value[key])] for key in value]}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Decimal | Fraction):
        return float(value)
    if np.iterable(value) and not isinstance(value, str):
        return [_serialize_value(item) for item in value]
    return value


def _deserialize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value["items"])
    if isinstance(value, list):
        return [_deserialize_value(item) for item in value]
    return value
