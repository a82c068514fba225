"""Containers and dtypes of `y` and `sample_weight`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from fasttrees import Dataset, DecisionTreeClassifier

X = np.arange(60.0).reshape(-1, 1)


@pytest.mark.parametrize("argument", ["y", "sample_weight"])
@pytest.mark.parametrize("encode", [pa.array, lambda values: pa.array(values).dictionary_encode()])
def test_arrow_nulls_raise(argument, encode):
    column = encode([1, 2, None] * 20)
    for values in (
        column,
        pa.chunked_array([column]),
        pa.table({"a": column}),
        pa.record_batch({"a": column}),
    ):
        with pytest.raises(ValueError, match=f"{argument} contains.*null"):
            Dataset(X, **{argument: values})


@pytest.mark.parametrize("labels", [["b", "a", "c"], [7, 3, 5], [True, False, True]])
def test_arrow_dictionary_targets_keep_their_values(labels):
    chunks = [pa.array(values * 10).dictionary_encode() for values in (labels, labels[::-1])]
    y = Dataset(X, pa.chunked_array(chunks)).y
    assert y.tolist() == labels * 10 + labels[::-1] * 10
    assert type(y.item(0)) is type(labels[0])


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_targets(convert):
    y = np.column_stack([X > 10, X > 40]).astype(int)
    assert_array_equal(DecisionTreeClassifier().fit(X, convert(y)).predict(X), y)
    assert_array_equal(Dataset(X, convert(y[:, :1])).y, y[:, 0])


def test_intervals_are_string_labels():
    y = pd.Series(pd.cut(X[:, 0], [-1, 20, 60]))
    class_weight = dict.fromkeys(y.cat.categories, 2.0)
    for labels in (y, pa.array(y), pa.table({"y": y})["y"], pl.from_pandas(y)):
        model = DecisionTreeClassifier(class_weight=class_weight).fit(X, labels)
        assert model.classes_.tolist() == ["(-1, 20]", "(20, 60]"]
        assert model.score(X, labels) == 1


def test_pandas_index_of_an_arrow_table_is_not_a_target():
    y = pd.DataFrame({"y": X[:, 0]}, index=np.arange(60) ** 2)
    assert_array_equal(Dataset(X, pa.table(y)).y, X[:, 0])
