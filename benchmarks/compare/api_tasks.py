"""Synthetic retail orders in every supported table format, for timing the public API."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse

from benchmarks.compare.tasks import Task

CATEGORY_COUNTS = (3, 12, 50, 200)


@functools.cache
def _generate_numeric_data(row_count):
    """Return 16 float64 columns of flags, counts, amounts and fractions, and a noisy target."""
    rng = np.random.default_rng(11)
    column_samplers = (
        lambda: rng.random(row_count) < 0.2,
        lambda: rng.poisson(4, row_count),
        lambda: np.round(rng.lognormal(3, 1, row_count), 2),
        lambda: rng.random(row_count),
    )
    X = np.column_stack([sample_column() for sample_column in column_samplers * 4])
    y = X[:, 0] * np.log1p(X[:, 2]) + np.sqrt(X[:, 1]) * X[:, 3] + np.cos(6 * X[:, 7] * X[:, 11])
    return X, y + 0.2 * X[:, 5] + rng.normal(size=row_count)


def _build_task(X, y, class_count):
    if class_count:
        y = np.digitize(y, np.quantile(y[:1000], np.arange(1, class_count) / class_count))
    return Task(X=X, y=y, X_test=X, y_test=y, class_count=class_count)


@functools.cache
def make_array_task(row_count, class_count=2):
    return _build_task(*_generate_numeric_data(row_count), class_count)


def make_regression_task(row_count):
    return make_array_task(row_count, class_count=0)


def make_weighted_task(row_count):
    sample_weight = np.random.default_rng(12).gamma(2, size=row_count)
    return make_array_task(row_count)._replace(sample_weight=sample_weight)


def make_wide_task(row_count, column_count=1000):
    X, y = _generate_numeric_data(row_count)
    noise = np.random.default_rng(13).random((row_count, column_count - X.shape[1]))
    return _build_task(np.hstack([X, noise]), y, 2)


def make_sparse_task(row_count, column_count=2000, nonzeros_per_row=8):
    """The nonzero values are continuous, so all of them are distinct."""
    rng = np.random.default_rng(14)
    columns = (column_count * rng.random(row_count * nonzeros_per_row) ** 2).astype(np.int32)
    values = rng.random(len(columns)) + 0.5
    row_offsets = np.arange(row_count + 1) * nonzeros_per_row
    X = sparse.csr_matrix((values, columns, row_offsets), (row_count, column_count))
    X.sum_duplicates()
    return _build_task(X, X @ rng.normal(size=column_count) + rng.normal(size=row_count), 2)


def make_frame_task(row_count, table_format="pandas"):
    """Twelve of the numeric columns, and four string columns."""
    X, y = _generate_numeric_data(row_count)
    rng = np.random.default_rng(15)
    columns = {f"x{index}": X[:, index] for index in range(12)}
    for category_count in CATEGORY_COUNTS:
        codes = rng.integers(0, category_count, row_count)
        labels = pa.array([f"level {index}" for index in range(category_count)])
        columns[f"t{category_count}"] = labels.take(codes)
        y = y + np.sin(codes)
    table = pa.table(columns)
    converters = {
        "pandas": lambda: pd.DataFrame(table.to_pandas()),
        "polars": lambda: pl.from_arrow(table),
        "arrow": lambda: table,
        "records": table.to_pylist,
    }
    return _build_task(converters[table_format](), y, 2)
