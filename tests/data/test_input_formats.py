"""The container, memory layout and dtype of X do not affect the result."""

import datetime
import decimal
import tracemalloc
import uuid

import dask  # noqa: F401  (is_dask_collection consults it only once it is imported)
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from fasttrees import Dataset
from tests.data.readers import assert_same_dataset
from tests.helpers import make_mixed_frame, make_regression_data

DIGITS = np.arange(200) % 10
IS_HIGH = DIGITS > 4


def to_chunked_arrow(frame):
    """Return an Arrow table of two chunks, each with a separate dictionary for "city"."""
    chunks = [pa.Table.from_pandas(rows) for rows in (frame[:250], frame[250:])]
    return pa.concat_tables(
        [chunk.set_column(0, "city", chunk["city"].dictionary_encode()) for chunk in chunks]
    )


FRAME_CONVERTERS = {
    "object": lambda frame: frame.astype(object),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary dtype": lambda frame: to_chunked_arrow(frame).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "reordered and unused categories": lambda frame: frame.astype(
        {"city": pd.CategoricalDtype(["東京", "Bonn", "Zürich", "Lima", "Oslo"])}
    ),
    "non-unique index": lambda frame: frame.set_axis(np.arange(len(frame))[::-1] // 2),
    "dates as strings": lambda frame: frame.assign(day=frame.day.dt.strftime("%Y-%m-%d")),
    "polars": pl.from_pandas,
    "polars categorical": lambda frame: pl.from_pandas(frame).cast({"city": pl.Categorical}),
    "polars dates": lambda frame: pl.from_pandas(frame).cast({"day": pl.Date}),
    "arrow": pa.Table.from_pandas,
    "arrow chunks": to_chunked_arrow,
    "arrow batch": pa.RecordBatch.from_pandas,
    "dict of series": lambda frame: dict(frame.astype({"city": "category"})),
    "dict of arrow columns": lambda frame: {name: to_chunked_arrow(frame)[name] for name in frame},
    "dict of lists": lambda frame: frame.to_dict("list"),
}


@pytest.mark.parametrize("frame_format", FRAME_CONVERTERS)
def test_frame_formats_match_pandas(fit_reader, frame_format):
    frame, signal = make_mixed_frame()
    converted = FRAME_CONVERTERS[frame_format](frame)
    expected = fit_reader(frame, signal)
    fit_reader(converted, signal).assert_equals(expected)
    assert_array_equal(expected.transform(converted), expected.transform(frame))


@pytest.mark.signature_checked
def test_array_layouts_and_dtypes_match_float64(fit_reader, tmp_path):
    X, signal = make_regression_data()
    X = np.clip(np.round(X * 20) + 60, 0, 127)
    np.save(tmp_path / "X.npy", X)
    dtypes = ["f2", "f4", ">f8", "g", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "O"]
    variants = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1, ::-1].copy()[::-1, ::-1],
        np.broadcast_to(X, X.shape),
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        X.tolist(),
        *(X.astype(dtype) for dtype in dtypes),
    ]
    expected = fit_reader(X, signal)
    for variant in variants:
        fit_reader(variant, signal).assert_equals(expected)
        assert_array_equal(expected.transform(variant), expected.transform(X))


def test_masked_entries_are_missing(fit_reader):
    X, signal = make_regression_data()
    masked = np.ma.masked_greater(X, 1)
    fit_reader(masked, signal).assert_equals(fit_reader(masked.filled(np.nan), signal))


def to_csr_with_explicit_zeros(X):
    matrix = sparse.csr_array(X + 10)
    matrix.data = X.ravel().copy()
    return matrix


def to_csr_with_duplicate_entries(X):
    half = sparse.csr_array(X / 2)
    return sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr), X.shape)


SPARSE_CONVERTERS = [
    sparse.csr_matrix,
    sparse.csc_array,
    sparse.coo_array,
    to_csr_with_explicit_zeros,
    to_csr_with_duplicate_entries,
]


@pytest.mark.parametrize(("n_rows", "density"), [(500, 0.5), (500, 0.08), (70_000, 0.02)])
def test_sparse_formats_match_dense(fit_reader, n_rows, density):
    X, _ = make_regression_data(n_rows, 24)
    X[np.random.default_rng(1).random(X.shape) > density] = 0
    signal = X.sum(axis=1)
    X[::97, 3] = np.nan
    estimator_params = {"n_estimators": 5, "max_depth": 12}
    expected = fit_reader(X, signal, estimator_params=estimator_params)
    for convert in SPARSE_CONVERTERS:
        matrix = convert(X)
        original_nnz = matrix.nnz
        fit_reader(matrix, signal, estimator_params=estimator_params).assert_equals(expected)
        assert_array_equal(expected.transform(matrix), expected.transform(X))
        assert_array_equal(expected.transform(convert(X[:3])), expected.transform(X[:3]))
        assert matrix.nnz == original_nnz


def test_sparse_input_is_not_copied_to_dense_floats(fit_reader):
    X = sparse.random_array((20_000, 1_000), density=0.002, random_state=0, format="csr")
    estimator_params = {"n_estimators": 2, "max_depth": 30}
    # Load the kernels first, so that compilation is not traced.
    fit_reader(X[:2000], X[:2000].sum(axis=1), estimator_params=estimator_params).transform(X)
    tracemalloc.start()
    fit_reader(X, X.sum(axis=1), estimator_params=estimator_params).transform(X)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * X.shape[0] * X.shape[1]


@pytest.mark.parametrize("index", [-1, 10**6])
@pytest.mark.parametrize(
    ("sparse_format", "attribute"),
    [("csr", "indices"), ("csc", "indices"), ("csc", "indptr"), ("bsr", "indices"), ("coo", "row")],
)
def test_out_of_range_sparse_index_raises(sparse_format, attribute, index):
    X, _ = make_regression_data(20)
    matrix = sparse.csr_array(X).asformat(sparse_format)
    getattr(matrix, attribute)[1] = index
    for arguments in ((matrix,), (X, matrix)):
        with pytest.raises(ValueError, match="invalid indices"):
            Dataset(*arguments)


def test_numpy_backed_xarray_is_an_array():
    X, _ = make_regression_data(20)

    class DataArray:
        """The protocols of an xarray.DataArray that wraps a NumPy array."""

        def __dask_graph__(self):
            return None

        def __array__(self, dtype=None, copy=None):
            return X

    assert_same_dataset(Dataset(DataArray()), Dataset(X))


def test_sparse_columns_can_be_categorical(fit_reader):
    X = np.column_stack([np.arange(200) % 3, DIGITS - 2, np.zeros(200)])
    reader = fit_reader(sparse.csr_array(X), DIGITS % 2, categorical_features=[1])
    reader.assert_equals(fit_reader(X, DIGITS % 2, categorical_features=[1]))
    reader.assert_separates(sparse.csc_array(X), DIGITS % 2)


NUMERIC_LIKE_COLUMNS = {
    "boolean": pd.array([None if digit == 0 else digit > 4 for digit in DIGITS], "boolean"),
    "decimal": [decimal.Decimal(int(digit)) / 10 for digit in DIGITS],
    "date": [datetime.date(2024, 1, 1 + digit) for digit in DIGITS],
    "date outside datetime64[ns]": [datetime.date(1000 * digit + 1, 1, 1) for digit in DIGITS],
    "datetime": pd.to_datetime(1_700_000_000 + DIGITS, unit="s", utc=True),
    "period": pd.PeriodIndex(
        [f"2024-{1 + digit}" if digit else None for digit in DIGITS], freq="M"
    ),
    "time of day": [datetime.time(digit, 30) for digit in DIGITS],
    "duration": pd.to_timedelta(DIGITS, "ms"),
}


@pytest.mark.signature_checked
@pytest.mark.parametrize("column_type", NUMERIC_LIKE_COLUMNS)
def test_numeric_like_columns_are_not_categorical(fit_reader, column_type):
    frame = pd.DataFrame({"x": NUMERIC_LIKE_COLUMNS[column_type]})
    reader = fit_reader(frame, IS_HIGH)
    assert not reader.schema[0].levels
    reader.assert_separates(frame, IS_HIGH)
    table = pa.Table.from_pandas(frame)
    for variant in (table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        fit_reader(variant, IS_HIGH).assert_equals(reader)
    assert_array_equal(reader.transform(frame.to_dict("records")), reader.transform(frame))


def test_time_unit_and_zone_do_not_affect_timestamps(fit_reader):
    timestamps = pd.Series(pd.to_datetime(1_700_000_000_123 + DIGITS, unit="ms", utc=True))
    expected = fit_reader(pd.DataFrame({"t": timestamps}), IS_HIGH)
    for unit, zone in [("ms", "Asia/Tokyo"), ("us", "America/Lima"), ("ns", "UTC")]:
        frame = pd.DataFrame({"t": timestamps.dt.as_unit(unit).dt.tz_convert(zone)})
        iso_strings = {"t": [timestamp.isoformat() for timestamp in frame.t]}
        for X in (frame, pl.from_pandas(frame), pa.table(frame), frame.astype(object), iso_strings):
            fit_reader(X, IS_HIGH).assert_equals(expected)


@pytest.mark.parametrize("frame_class", [pl.DataFrame, pd.DataFrame], ids=["polars", "pandas"])
def test_nested_column_raises(fit_reader, frame_class):
    with pytest.raises(TypeError, match=r"'tags'.*unpack"):
        fit_reader(frame_class({"tags": [[1], [2, 3]]}), [0, 1])


def test_int128_column(fit_reader):
    hashes = pl.Series([2**64 + 2**20 * int(digit) for digit in DIGITS], dtype=pl.Int128)
    frame = pl.DataFrame({"hash": hashes})
    fit_reader(frame, IS_HIGH).assert_separates(frame, IS_HIGH)


def test_uuid_column(fit_reader):
    uuids = pa.array([uuid.UUID(int=int(digit)).bytes for digit in DIGITS], pa.uuid())
    table = pa.table({"id": uuids})
    fit_reader(table, IS_HIGH).assert_separates(table.to_pylist(), IS_HIGH)


def test_pandas_column_named_like_an_arrow_attribute(fit_reader):
    frame = pd.DataFrame({"column_names": DIGITS})
    fit_reader(frame, IS_HIGH).assert_separates(frame, IS_HIGH)
