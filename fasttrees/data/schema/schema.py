"""The name, kind and categories of each feature."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from fasttrees.data.input.frame import ColumnName
from fasttrees.data.input.scalars import (
    Category,
    FeatureKind,
    has_time_zone,
    infer_scalar_kind,
    parse_date,
    to_category,
    to_number,
)
from fasttrees.data.schema.category_index import CategoryIndex


@dataclass(frozen=True)
class Feature:
    """The encoding of one input column.

    Parameters
    ----------
    name : str or int
        The column name.
    kind : FeatureKind, default="number"
        One of "number", "datetime", "duration", "category", "ordered", "empty" (missing in every
        training row) and "ignored" (a saved row index).
    levels : tuple, default=()
        The categories. The code of a category is its index.
    padded_categories : tuple of str, default=()
        Training values that equal a category after stripping whitespace. An exported model
        must list them explicitly.
    has_time_zone : bool or None, default=None
        Whether the training values of a datetime feature had a time zone, which later values must
        then match. None, for other kinds or if it was not recorded, accepts both.
    """

    name: ColumnName
    kind: FeatureKind = FeatureKind.NUMBER
    levels: tuple[Category, ...] = ()
    padded_categories: tuple[str, ...] = field(default=(), compare=False, repr=False)
    has_time_zone: bool | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # This omits the cached CategoryIndex.
        return Feature, tuple(getattr(self, entry.name) for entry in fields(self))

    @property
    def is_always_missing(self) -> bool:
        """Whether every value is encoded as missing, so that no split uses the feature."""
        return self.kind in (FeatureKind.EMPTY, FeatureKind.IGNORED)

    @functools.cached_property
    def _category_index(self) -> CategoryIndex:
        return CategoryIndex(self.levels, self.padded_categories)

    def _check_time_zone(self, has_time_zone: bool) -> None:
        if self.has_time_zone in (None, has_time_zone):
            return
        if has_time_zone:
            raise ValueError(
                "its times have a time zone, but those of the training data had none; convert "
                "them to the local time that the training data used, and remove the time zone"
            )
        raise ValueError(
            "its times have no time zone, but those of the training data had one; add the time "
            "zone that they were recorded in"
        )

    def encode_value(self, value: Any, allow_unknown: bool) -> float:
        """Encode one value of this feature.

        Parameters
        ----------
        value : object
            A scalar of any supported type.
        allow_unknown : bool
            Whether to encode an unknown category as missing instead of raising ValueError.
            If False, a string must also have exactly the spelling of a training value.

        Returns
        -------
        float
            The number or category code, or NaN if the value is missing.
        """
        if self.levels:
            category = to_category(value)
            if category is None:
                return math.nan
            code = self._category_index.find_code(category, ignore_spelling=allow_unknown)
            if code is None and not allow_unknown:
                raise ValueError(
                    f"the category {category!r} was not seen in training; "
                    "set handle_unknown='missing' to treat it as missing"
                )
            return math.nan if code is None else code
        if self.kind is FeatureKind.NUMBER and type(value) in (float, int):
            return float(value)
        kind = infer_scalar_kind(value)
        if kind is FeatureKind.EMPTY or self.is_always_missing:
            return math.nan
        number = to_number(value) if kind is self.kind else None
        if self.kind is FeatureKind.DATETIME and isinstance(value, str):
            number = parse_date(value)
        if number is None:
            raise make_kind_error(self.kind, repr(value))
        self._check_time_zone(has_time_zone(value))
        return number


def make_kind_error(expected_kind: FeatureKind, actual: str) -> ValueError:
    return ValueError(
        f"it contains {actual}, but the training data had {expected_kind}s; "
        f"convert it to {expected_kind}s, with nulls for missing values"
    )


@dataclass(frozen=True)
class Schema:
    """A sequence of `Feature`, in the column order of the training data.

    Parameters
    ----------
    features : tuple of Feature
        The features.
    is_named : bool
        Whether input columns are matched by name. If False, the names are x0, x1, ... and
        columns are matched by index.
    features_with_missing : frozenset of int or None, default=None
        The indices of the features that had a missing value in training; None if not recorded.
    """

    features: tuple[Feature, ...]
    is_named: bool
    features_with_missing: frozenset[int] | None = field(default=None, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.features)

    def __iter__(self) -> Iterator[Feature]:
        return iter(self.features)

    def __getitem__(self, index: int) -> Feature:
        return self.features[index]

    @property
    def names(self) -> list[ColumnName]:
        """The name of each feature."""
        return [feature.name for feature in self.features]

    @property
    def kinds(self) -> list[FeatureKind]:
        """The kind of each feature."""
        return [feature.kind for feature in self.features]

    @property
    def levels(self) -> dict[ColumnName, tuple[Category, ...]]:
        """The categories of each categorical or ordered feature, by name."""
        return {feature.name: feature.levels for feature in self.features if feature.levels}

    @functools.cached_property
    def has_string_names(self) -> bool:
        """Whether the training data had column names, and all of them were strings."""
        return self.is_named and all(isinstance(name, str) for name in self.names)

    @functools.cached_property
    def required_indices(self) -> list[int]:
        """The indices of the features that input must contain: all but the ignored ones."""
        return [index for index, kind in enumerate(self.kinds) if kind is not FeatureKind.IGNORED]

    @functools.cached_property
    def required_names(self) -> frozenset[ColumnName]:
        """The names of the features in `required_indices`."""
        return frozenset(self.features[index].name for index in self.required_indices)

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether every feature is a number, so that a numeric matrix needs no encoding."""
        return all(feature.kind is FeatureKind.NUMBER for feature in self.features)
