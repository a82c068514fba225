"""One random table gives the same schema, rows, targets and weights through every input route."""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fasttrees import Dataset, GradientBoostingRegressor
from tests.data.readers import assert_same_dataset
from tests.distributed.helpers import start_cluster
from tests.helpers import assert_same_model

PARTITION_COLUMNS = ["dose", "zip", "is_member"]
SIZES = ["XS", "S", "M", "L", "XL"]


def make_random_table(rng):
    """Return a table whose column "row" identifies each row, with the columns "y" and "weight"."""
    n_rows = rng.integers(100, 300)

    def sample_with_nulls(values, dtype):
        column = pd.Series(values, dtype=dtype).sample(n_rows, replace=True, random_state=rng)
        return column.reset_index(drop=True).mask(rng.random(n_rows) < rng.choice([0, 0.1, 0.9]))

    times = pd.to_datetime(rng.integers(0, 2 * 10**12, 50), unit="ms", utc=True)
    columns = {
        "amount": sample_with_nulls([*rng.lognormal(size=80), np.inf, -0.0], "float64"),
        "count": sample_with_nulls(rng.integers(-(2**40), 2**40, 30), "Int64"),
        "flag": sample_with_nulls([False, True], "boolean"),
        "town": sample_with_nulls(["Zürich", "東京", "NA", "", "Oslo ", "oslo"], "string"),
        "shop": sample_with_nulls([f"shop {index}" for index in range(150)], "category"),
        "size": sample_with_nulls(SIZES[1:], pd.CategoricalDtype(SIZES, ordered=True)),
        "time": sample_with_nulls(times.tz_convert("America/Lima"), None),
        "day": sample_with_nulls(times.tz_localize(None).normalize(), None),
        "month": sample_with_nulls(times.tz_localize(None).to_period("M"), None),
        "delay": sample_with_nulls(times - times[0], None),
        "row": np.arange(n_rows),
        "y": rng.normal(size=n_rows),
        "weight": rng.choice([0.0, 1.0, 2.5], n_rows),
    }
    table = pd.DataFrame(columns)[rng.permutation(list(columns))]
    return table.assign(
        dose=rng.choice([0.5, 2.0], n_rows),
        zip=rng.choice(["01234", "56789"], n_rows),
        is_member=rng.random(n_rows) < 0.5,
    )


def split_randomly(table, rng):
    """Return 12 consecutive parts, each with only its own unordered categories."""
    bounds = np.r_[0, np.sort(rng.integers(0, len(table), 11)), len(table)]
    parts = [table[start:stop] for start, stop in itertools.pairwise(bounds)]
    return [part.assign(shop=part.shop.cat.remove_unused_categories()) for part in parts]


def to_arrow_parts(table, rng):
    schema = pa.Schema.from_pandas(table, preserve_index=False)
    return [pa.Table.from_pandas(part, schema) for part in split_randomly(table, rng)]


def read_pandas(table, rng=None, directory=None):
    X = table.drop(columns=["y", "weight"])
    return Dataset(X, table.y, sample_weight=table.weight, exact_columns="row")


def read_polars(table, rng, directory):
    frame = pl.from_pandas(table.astype({"size": object})).cast({"size": pl.Enum(SIZES)})
    X = frame.drop("y", "weight")
    return Dataset(X, frame["y"], sample_weight=frame["weight"], exact_columns="row")


def read_arrow_chunks(table, rng, directory):
    chunked = pa.concat_tables(to_arrow_parts(table, rng))
    X = chunked.drop_columns(["y", "weight"])
    return Dataset(X, chunked["y"], sample_weight=chunked["weight"], exact_columns="row")


def read_batches(table, rng, directory):
    parts = split_randomly(table, rng)
    return Dataset.from_batches(lambda: parts, target="y", weight="weight", exact_columns="row")


def read_parquet_files(table, rng, directory):
    for index, part in enumerate(to_arrow_parts(table, rng)):
        pq.write_table(part, directory / f"part.{index}.parquet", row_group_size=20)
    return Dataset.from_parquet(directory, target="y", weight="weight", exact_columns="row")


def read_partitioned_directory(table, rng, directory):
    table.sample(frac=1, random_state=rng).to_parquet(directory, partition_cols=PARTITION_COLUMNS)
    dataset = Dataset.from_parquet(directory, target="y", weight="weight", exact_columns="row")
    return dataset[np.argsort(dataset.exact_values[dataset.schema.names.index("row")])]


def get_time_zone_flags(schema):
    return [feature.has_time_zone for feature in schema]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)
@pytest.mark.parametrize(
    "read",
    [read_polars, read_arrow_chunks, read_batches, read_parquet_files, read_partitioned_directory],
)
def test_route_gives_the_dataset_of_pandas(read, seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = make_random_table(rng)
    expected = read_pandas(table)
    dataset = read(table, rng, tmp_path)
    assert dataset.schema == expected.schema
    assert get_time_zone_flags(dataset.schema) == get_time_zone_flags(expected.schema)
    assert_same_dataset(dataset, expected)


def fit_booster(table):
    X = table.drop(columns=["y", "weight"])
    return GradientBoostingRegressor(n_estimators=10).fit(X, table.y, sample_weight=table.weight)


@pytest.mark.slow
@pytest.mark.xdist_group("cluster")
def test_dask_after_a_shuffle_gives_the_model_of_pandas():
    with start_cluster(2):
        for seed in range(2):
            table = make_random_table(np.random.default_rng(seed))
            # Sorting shuffles the rows between partitions, into an order that pandas can reproduce.
            model = fit_booster(dd.from_pandas(table, 4).sort_values("y"))
            expected = fit_booster(table.sort_values("y"))
            assert model.schema_ == expected.schema_
            assert get_time_zone_flags(model.schema_) == get_time_zone_flags(expected.schema_)
            assert_same_model(model, expected)
