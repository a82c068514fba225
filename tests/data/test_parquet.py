"""Dataset.from_parquet gives the Dataset of the concatenated files."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from fasttrees import Dataset
from tests.data.readers import assert_same_dataset
from tests.helpers import (
    assert_same_model,
    make_estimator,
    make_mixed_frame,
    make_target,
    run_python,
)


def write_heterogeneous_files(directory, frame, y):
    """Write files that differ in column order and dtypes, and return the equivalent Dataset."""
    frame = frame.assign(y=y)
    frame.loc[:199, "city"] = None
    frame[:200].astype({"items": np.int8}).to_parquet(directory / "0.parquet")
    frame[:0].to_parquet(directory / "1.parquet")
    (directory / "2.parquet").touch()
    frame[200:][frame.columns[::-1]].astype({"items": float}).to_parquet(directory / "3.parquet")
    (directory / "_SUCCESS").write_text("done")
    return Dataset(frame.drop(columns="y"), frame.y)


def test_files_with_different_column_orders_and_dtypes(tmp_path):
    expected = write_heterogeneous_files(tmp_path, *make_mixed_frame())
    for path in (tmp_path, sorted(tmp_path.glob("*.parquet"))):
        assert_same_dataset(Dataset.from_parquet(path, target="y"), expected)


@pytest.mark.slow
def test_parquet_dataset_gives_the_in_memory_model(estimator, tmp_path):
    frame, signal = make_mixed_frame()
    in_memory = write_heterogeneous_files(tmp_path, frame, make_target(estimator, signal))
    model = make_estimator(estimator, max_bins=255).fit(Dataset.from_parquet(tmp_path, target="y"))
    assert_same_model(model, make_estimator(estimator).fit(in_memory))


def test_hive_partitions_with_columns_or_reference(tmp_path):
    frame, signal = make_mixed_frame()
    frame = frame.assign(y=np.where(signal > 3, "high", "low"), w=np.arange(600) % 3)
    frame.to_parquet(tmp_path, partition_cols=["items", "city"])
    stored = pl.read_parquet(tmp_path, hive_partitioning=True)
    columns = ["city", "price", "items"]
    expected = Dataset(stored[columns], stored["y"], sample_weight=stored["w"])
    for params in ({"columns": columns}, {"reference": expected}):
        dataset = Dataset.from_parquet(tmp_path, target="y", weight="w", **params)
        assert_same_dataset(dataset, expected)


@pytest.mark.parametrize("truncated_name", ["0.parquet", "1.parquet"])
def test_error_names_the_truncated_file(truncated_name, tmp_path):
    frame, _ = make_mixed_frame()
    frame.to_parquet(tmp_path / "0.parquet")
    frame.to_parquet(tmp_path / "1.parquet")
    path = tmp_path / truncated_name
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"{truncated_name}' is damaged"):
        Dataset.from_parquet(tmp_path)


def test_nonexistent_path_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        Dataset.from_parquet(tmp_path / "nonexistent")


@pytest.mark.parametrize(
    "values",
    [
        [0.25, 1.0, 1e30],
        [-3, 1_700_000_000_000, None],
        [False, True],
        ["00501", "10001"],
        ["a=b", "x/y z", None],
        [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1)],
    ],
)
def test_partition_column_has_the_type_that_was_written(values, tmp_path):
    table = pa.table({"row": range(len(values)), "key": values})
    pq.write_to_dataset(table, tmp_path, partition_cols=["key"])
    dataset = Dataset.from_parquet(tmp_path, target="row")
    expected = Dataset(table.select(["key"]), table["row"])
    assert_same_dataset(dataset[np.argsort(dataset.y)], expected)


def test_boolean_partition_column_as_target(tmp_path):
    table = pa.table({"x": [1, 2], "y": [False, True]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["y"])
    y = Dataset.from_parquet(tmp_path, target="y").y
    assert y.dtype == bool
    assert y.tolist() == [False, True]


def test_list_of_paths_keeps_the_partition_columns(tmp_path):
    root = tmp_path / "run=7" / "sales"
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024], "shop": ["a", "a", "b"]})
    pq.write_to_dataset(table, root, partition_cols=["year", "shop"])
    files = sorted(root.rglob("*.parquet"))
    assert_same_dataset(Dataset.from_parquet(files), Dataset(table))
    assert_same_dataset(Dataset.from_parquet(sorted(root.iterdir())), Dataset(table))
    assert_same_dataset(Dataset.from_parquet(files[1:]), Dataset(table[1:]))
    assert_same_dataset(Dataset.from_parquet(files[2:]), Dataset(table[2:]))
    assert Dataset.from_parquet(files[0]).schema.names == ["x"]


def test_files_are_read_in_natural_order(tmp_path):
    for number in (1, 2, 10):
        pq.write_table(pa.table({"x": [0], "y": [number]}), tmp_path / f"part.{number}.parquet")
    assert Dataset.from_parquet(tmp_path, target="y").y.tolist() == [1, 2, 10]


def test_home_directory_uri_and_file_object(tmp_path, monkeypatch):
    frame, _ = make_mixed_frame(50)
    path = tmp_path / "shop data.parquet"
    frame.to_parquet(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    with path.open("rb") as file:
        for source in (f"~/{path.name}", path.as_uri(), file, [io.BytesIO(path.read_bytes())]):
            assert_same_dataset(Dataset.from_parquet(source), Dataset(frame))
        assert not file.closed


def test_integer_column_names(tmp_path):
    frame = pd.DataFrame({2: [1.0, 2.0], 0: [5.0, 7.0], 1: [3.0, 4.0], 3: [9.0, 8.0]})
    table = pa.table(frame.rename(columns=str))
    pq.write_table(table, tmp_path / "data.parquet")
    reference = Dataset(frame[[2]], frame[0], sample_weight=frame[1])
    params = {"target": 0, "weight": 1}
    assert_same_dataset(Dataset.from_parquet(tmp_path, columns=[2], **params), reference)
    assert_same_dataset(Dataset.from_parquet(tmp_path, reference=reference, **params), reference)
    assert_same_dataset(Dataset.from_batches(lambda: [table], columns=[2], **params), reference)


def test_pandas_index_is_read_only_on_request(tmp_path):
    frame = pd.DataFrame({"id": [7, 3, 5], "x": [1.0, 2.0, 3.0]})
    frame.set_index("id").to_parquet(tmp_path / "data.parquet")
    assert Dataset.from_parquet(tmp_path).schema.names == ["x"]
    assert Dataset.from_parquet(tmp_path, target="id").y.tolist() == [7, 3, 5]
    assert_same_dataset(Dataset.from_parquet(tmp_path, columns=["id", "x"]), Dataset(frame))


def test_int96_timestamps_outside_the_nanosecond_range(tmp_path):
    times = np.array(["1500-01-01", "2024-06-01T12:00:00.5", "9999-12-31"], "datetime64[us]")
    table = pa.table({"time": times})
    pq.write_table(table, tmp_path / "data.parquet", use_deprecated_int96_timestamps=True)
    assert_array_equal(Dataset.from_parquet(tmp_path).exact_values[0], times.astype(int) / 1e6)


@pytest.mark.slow
def test_periods_in_a_process_that_has_not_imported_pandas(tmp_path):
    months = pd.period_range("2024-01", periods=3, freq="M")
    pd.DataFrame({"month": months}).to_parquet(tmp_path / "data.parquet")
    code = "import sys, fasttrees; print(*fasttrees.Dataset.from_parquet(sys.argv[1]).schema.kinds)"
    assert run_python(code, tmp_path) == "datetime"
