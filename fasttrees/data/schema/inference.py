"""Infer the kind and the categories of each feature from the training data."""

import graphlib
from collections import Counter
from typing import Any, TypeAlias

import numpy as np

from fasttrees.data.input.column import Column, make_ignored_column
from fasttrees.data.input.frame import ColumnName, Frame, add_column_context, get_column_names
from fasttrees.data.input.scalars import (
    Category,
    FeatureKind,
    has_time_zone,
    infer_scalar_kind,
    parse_date,
    to_category,
)
from fasttrees.data.schema.category_index import CategoryIndex
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.data.schema.string_checks import check_string_column
from fasttrees.kernels.binning.layout import CATEGORIES_PER_COLUMN
from fasttrees.utils.limits import MAX_CATEGORIES, check_limit
from fasttrees.utils.typing import Int64Array


def _is_date_or_null(value: object) -> bool:
    if isinstance(value, str):
        return parse_date(value) is not None
    return infer_scalar_kind(value) in (FeatureKind.DATETIME, FeatureKind.EMPTY)


def _infer_object_kind(values: list[Any]) -> FeatureKind:
    """Return the kind of a string or object column with the unique `values`."""
    kinds = set(map(infer_scalar_kind, values)) - {FeatureKind.EMPTY}
    if FeatureKind.CATEGORY not in kinds and len(kinds) <= 1:
        return kinds.pop() if kinds else FeatureKind.EMPTY
    return FeatureKind.DATETIME if all(map(_is_date_or_null, values)) else FeatureKind.CATEGORY


class ColumnStats:
    """The kind and category counts of one column. Statistics of batches can be merged."""

    def __init__(self, name: ColumnName, column: Column, is_declared_categorical: bool) -> None:
        self.name = name
        # False once categorical_features or a categorical dtype declares the kind.
        self._is_kind_inferred = not is_declared_categorical
        self._counts: Counter[Category] = Counter()
        self._orderings: dict[tuple[Category, ...], None] = {}  # an insertion-ordered set
        self._time_zone_flags: set[bool] = set()  # has_time_zone of the non-null datetimes
        if column.unique_values is not None:
            self._kind = self._count_categories(column, column.unique_values)
        elif column.kind is None or (
            column.kind is not FeatureKind.IGNORED and column.is_all_nan()
        ):
            self._kind = FeatureKind.EMPTY
        else:
            self._kind = column.kind
            if column.kind is FeatureKind.DATETIME:
                self._time_zone_flags.add(column.has_time_zone)

    def _count_categories(self, column: Column, unique_values: list[Any]) -> FeatureKind:
        """Count the categories of a dictionary-encoded column, and return its kind."""
        dtype_kind = column.kind
        codes = column.values
        check_limit(len(unique_values), MAX_CATEGORIES, "distinct values")
        code_counts = np.bincount(codes.astype(np.int64) + 1, minlength=len(unique_values) + 1)
        value_counts = [
            (value, count)
            for value, count in zip(unique_values, code_counts[1:].tolist(), strict=True)
            if count
        ]
        if dtype_kind is not None:
            kind = dtype_kind
        elif self._is_kind_inferred:
            kind = _infer_object_kind([value for value, _ in value_counts])
        else:
            kind = FeatureKind.CATEGORY
        if kind is FeatureKind.DATETIME:
            self._time_zone_flags = {
                has_time_zone(value)
                for value, _ in value_counts
                if infer_scalar_kind(value) is not FeatureKind.EMPTY
            }
        if kind not in (FeatureKind.CATEGORY, FeatureKind.ORDERED):
            return kind
        if dtype_kind is not None:
            self._is_kind_inferred = False
        for ordered_values in column.orderings:
            categories = dict.fromkeys(map(to_category, ordered_values))
            ordering = tuple(category for category in categories if category is not None)
            self._orderings[ordering] = None
        for value, count in value_counts:
            if (category := to_category(value)) is not None:
                self._counts[category] += count
        return kind if self._counts else FeatureKind.EMPTY

    def merge(self, other: "ColumnStats") -> None:
        """Add the statistics of a later batch."""
        if FeatureKind.IGNORED in (self._kind, other._kind):
            self._kind = FeatureKind.IGNORED
        elif self._kind is FeatureKind.EMPTY:
            self._kind = other._kind
        elif other._kind not in (FeatureKind.EMPTY, self._kind):
            raise ValueError(
                f"its kind is {self._kind} in one batch, but {other._kind} in a later one; "
                "use one dtype in all batches, or list it in categorical_features"
            )
        self._is_kind_inferred &= other._is_kind_inferred
        self._counts.update(other._counts)
        check_limit(len(self._counts), MAX_CATEGORIES, "distinct values")
        self._orderings |= other._orderings
        self._time_zone_flags |= other._time_zone_flags

    def _sort_ordered_categories(self) -> list[Category]:
        """Return the declared categories in an order that is consistent with every batch.

        Those that no row has are included, so that they keep their rank at prediction.
        """
        sorter: graphlib.TopologicalSorter[Category] = graphlib.TopologicalSorter()
        for ordering in self._orderings:
            for index, category in enumerate(ordering):
                sorter.add(category, *ordering[max(0, index - 1) : index])
        try:
            return list(sorter.static_order())
        except graphlib.CycleError:
            raise ValueError("its batches or chunks order its categories inconsistently") from None

    def to_feature(self) -> Feature:
        if self._kind is FeatureKind.CATEGORY:
            return self._build_categorical_feature()
        if self._kind is FeatureKind.ORDERED:
            return Feature(self.name, self._kind, tuple(self._sort_ordered_categories()))
        if self._kind is not FeatureKind.DATETIME:
            return Feature(self.name, self._kind)
        if len(self._time_zone_flags) > 1:
            raise ValueError(
                "it contains times both with and without a time zone; add the missing time zones"
            )
        return Feature(self.name, self._kind, has_time_zone=True in self._time_zone_flags)

    def _build_categorical_feature(self) -> Feature:
        counts = self._counts
        strings = tuple(category for category in counts if isinstance(category, str))
        if 0 < len(strings) < len(counts):
            # pandas infers a dtype for each chunk of a large CSV file, which mixes "1" and 1.
            CategoryIndex(strings).merge_numeric_counts(counts)
        if self._is_kind_inferred:
            check_string_column(str(self.name), counts)
        counts = counts.copy()
        padded_categories = sorted(text for text in strings if text != text.strip())
        for text in padded_categories:
            counts[text.strip()] += counts.pop(text)
        # Sorting makes the model independent of the input library and of the row order.
        categories: list[Category] = sorted(key for key in counts if not isinstance(key, str))
        categories += sorted(key for key in counts if isinstance(key, str))
        if len(categories) > CATEGORIES_PER_COLUMN:  # only the most frequent ones get a bin
            categories.sort(key=counts.__getitem__, reverse=True)
        return Feature(self.name, self._kind, tuple(categories), tuple(padded_categories))


# Keyed by feature index. Of a numeric matrix, it has only the columns declared as categorical.
FrameStats: TypeAlias = dict[int, ColumnStats]


def scan_columns(
    frame: Frame, categorical_indices: set[int], rows: Int64Array | None
) -> tuple[FrameStats, dict[int, Column]]:
    """Return the statistics of `rows` (None for all), and the columns read to compute them."""
    stats: FrameStats = {}
    columns: dict[int, Column] = {}
    if rows is not None and not len(rows):
        return stats, columns
    names = get_column_names(frame.names, frame.n_columns)
    indices = range(len(names)) if frame.numeric_matrix is None else sorted(categorical_indices)
    for index in indices:
        is_categorical = index in categorical_indices
        with add_column_context(names[index]):
            if index in frame.index_columns:
                column = make_ignored_column(frame.n_rows)
            else:
                column = frame.read_column(index, is_categorical)
            if rows is not None:
                column = column._replace(values=column.values[rows])
            is_numeric = column.unique_values is None and column.kind is not FeatureKind.IGNORED
            if is_categorical and is_numeric:
                column = Column(FeatureKind.CATEGORY, *column.factorize())
            stats[index] = ColumnStats(names[index], column, is_categorical)
        columns[index] = column
    return stats, columns


def merge_frame_stats(total: FrameStats, batch_stats: FrameStats) -> None:
    """Add the statistics of a later batch to `total`, in place."""
    for index, column_stats in batch_stats.items():
        if index in total:
            with add_column_context(column_stats.name):
                total[index].merge(column_stats)
        else:
            total[index] = column_stats


def build_schema(stats: FrameStats, names: list[ColumnName] | None, n_columns: int) -> Schema:
    """Return the schema. A column that is absent from `stats` is numeric."""
    features = list(map(Feature, get_column_names(names, n_columns)))
    for index, column_stats in stats.items():
        with add_column_context(column_stats.name):
            features[index] = column_stats.to_feature()
    return Schema(tuple(features), is_named=names is not None)
