"""A saved row index is an ignored feature that keeps its position."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fasttrees import Dataset, DecisionTreeRegressor
from fasttrees.data.schema.encoding import encode_input
from fasttrees.data.schema.schema import Feature, Schema
from tests.data.readers import assert_same_dataset
from tests.helpers import fit_estimator, predict_scores

N_ROWS = 200
SIGNAL = np.arange(N_ROWS, dtype=float)  # the row index would predict it perfectly


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"size": SIGNAL + rng.integers(40, size=N_ROWS), "shop": SIGNAL % 3})


@pytest.fixture
def indexed_frame(frame):
    return pd.read_csv(io.StringIO(frame.to_csv()))


def test_index_has_zero_importance_and_is_optional(representative_estimator, frame, indexed_frame):
    model = fit_estimator(representative_estimator, indexed_frame, SIGNAL)
    assert list(model.feature_names_in_) == ["Unnamed: 0", "size", "shop"]
    assert model.feature_importances_[0] == 0
    assert model.feature_importances_.argmax() == 1
    assert_array_equal(predict_scores(model, frame), predict_scores(model, indexed_frame))


FIRST, LAST = ["ignored", "number", "number"], ["number", "number", "ignored"]
INDEX_WRITERS = {
    "polars CSV": (lambda frame: pl.read_csv(frame.to_csv().encode()), FIRST),
    "dict": (lambda frame: {"Unnamed: 0": frame.index, **frame}, FIRST),
    "strings": (lambda frame: {"Unnamed: 0": frame.index.astype(str), **frame}, FIRST),
    "dask": (lambda frame: frame.assign(__null_dask_index__=frame.index), LAST),
    "arrow": (lambda frame: pa.Table.from_pandas(frame, preserve_index=True), LAST),
    "named index": (lambda frame: pa.table(frame.set_index(pd.Index(SIGNAL, name="id"))), LAST),
}


@pytest.mark.parametrize("writer", INDEX_WRITERS)
def test_index_is_ignored_in_tables_and_batches(frame, writer):
    write_index, expected_kinds = INDEX_WRITERS[writer]
    X = write_index(frame)
    dataset = Dataset(X)
    assert dataset.schema.kinds == expected_kinds
    assert_same_dataset(Dataset.from_batches(lambda: [X]), dataset)
    assert_same_dataset(Dataset(frame, reference=dataset), dataset)
    assert_same_dataset(Dataset.from_batches(lambda: [frame], reference=dataset), dataset)


def test_only_some_batches_have_an_index(frame, indexed_frame):
    dataset = Dataset.from_batches(lambda: [indexed_frame[:50], frame[50:]])
    assert_same_dataset(dataset, Dataset(indexed_frame))
    dataset = Dataset.from_batches(lambda: [frame[:50], indexed_frame[50:]])
    assert_same_dataset(dataset, Dataset(frame))


def test_positional_parameters_count_the_index(indexed_frame):
    params = {"categorical_features": [0, 2], "exact_columns": [1]}
    for dataset in (
        Dataset(indexed_frame, **params),
        Dataset.from_batches(lambda: [indexed_frame], **params),
    ):
        assert dataset.schema.kinds == ["ignored", "number", "category"]
        assert_array_equal(dataset.exact_values[1], indexed_frame["size"])
    model = DecisionTreeRegressor(monotonic_cst=[0, -1, 0]).fit(indexed_frame, SIGNAL)
    assert np.ptp(model.predict(indexed_frame.assign(shop=0))) == 0


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_records_and_arrays_may_omit_the_index(frame, indexed_frame):
    schema = Dataset(indexed_frame).schema
    expected = np.column_stack([np.full(N_ROWS, np.nan), frame])
    for table in (frame, indexed_frame):
        for X in (table.to_numpy(), table.to_dict("list"), table.to_dict("records")):
            assert_array_equal(encode_input(schema, X, True).to_float64(), expected)
        for X in (table.iloc[0], table.iloc[0].to_dict()):
            assert_array_equal(encode_input(schema, X, True).to_float64(), expected[:1])


@pytest.mark.parametrize("is_named", [True, False])
def test_schema_without_the_index_accepts_a_table_with_it(frame, indexed_frame, is_named):
    schema = Schema((Feature("size"), Feature("shop")), is_named)
    assert_array_equal(encode_input(schema, indexed_frame, True).to_float64(), frame)


def test_feature_may_be_the_index_of_an_arrow_table_at_prediction(frame):
    dataset = Dataset(frame)
    table = pa.table(frame.set_index("size"))
    assert_same_dataset(Dataset(table, reference=dataset), dataset)
    assert_same_dataset(Dataset.from_batches(lambda: [table], reference=dataset), dataset)
