"""Time zones, periods, and the unbinned values of datetime features."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fasttrees import Dataset
from fasttrees.data.schema.encoding import encode_input
from fasttrees.data.schema.schema import Schema

HOURS = np.arange(100)
NAIVE = pd.DataFrame({"time": pd.to_datetime(HOURS, unit="h")})
ZONED = NAIVE.assign(time=NAIVE.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))


def convert_to_all_formats(frame):
    iso_strings = {"time": [time.isoformat() for time in frame.time]}
    arrow_backed = pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)
    return [
        frame,
        pl.from_pandas(frame),
        pa.table(frame),
        arrow_backed,
        frame.astype(object),
        iso_strings,
    ]


@pytest.mark.parametrize(("training", "other"), [(NAIVE, ZONED), (ZONED, NAIVE)])
def test_time_zone_must_be_present_in_both_or_neither(fit_reader, training, other):
    reader = fit_reader(training, HOURS)
    for X in convert_to_all_formats(training):
        assert_array_equal(reader.transform(X), reader.transform(training))
    for X in [*convert_to_all_formats(other), other.to_dict("records")[0]]:
        with pytest.raises(ValueError, match=r"'time'.*time zone"):
            reader.transform(X)
    assert_array_equal(reader.transform(other[:1].shift()), reader.transform({"time": None}))


@pytest.mark.parametrize(("frame", "expected"), [(NAIVE, False), (ZONED, True)])
def test_every_format_records_the_time_zone(frame, expected):
    for X in convert_to_all_formats(frame):
        assert pickle.loads(pickle.dumps(Dataset(X).schema))[0].has_time_zone is expected


def test_training_times_with_and_without_a_zone_raise():
    with pytest.raises(ValueError, match=r"'time'.*both with and without"):
        Dataset.from_batches(lambda: [NAIVE, ZONED])
    with pytest.raises(ValueError, match=r"'time'.*both with and without"):
        Dataset({"time": ["2024-01-01T10:00", "2024-01-01T10:00Z"]})


def test_feature_that_did_not_record_its_time_zone_reads_naive_times_as_utc():
    feature = dataclasses.replace(Dataset(ZONED).schema[0], has_time_zone=None)
    for frame in (NAIVE, ZONED):
        matrix = encode_input(Schema((feature,), is_named=True), frame, allow_unknown=True)
        assert_array_equal(matrix.get_column(0), 3600 * HOURS)


def test_period_is_its_start_time_unless_declared_categorical():
    frame = pd.DataFrame({"quarter": pd.period_range("1970Q1", periods=2, freq="Q")})
    for X in (frame, pa.table(frame), pl.from_pandas(frame)):
        assert Dataset(X).exact_values[0].tolist() == [0, 90 * 86_400]
        assert Dataset(X, categorical_features=[0]).schema[0].levels == ("1970Q1", "1970Q2")


def test_every_source_keeps_unbinned_datetimes(tmp_path):
    NAIVE.to_parquet(tmp_path / "data.parquet")
    dataset = Dataset(NAIVE, max_bins=4)
    for other in (
        dataset,
        Dataset(NAIVE, reference=dataset),
        Dataset.from_batches(lambda: [NAIVE[:30], NAIVE[30:]], max_bins=4),
        Dataset.from_parquet(tmp_path, max_bins=4),
    ):
        assert_array_equal(other[::2].exact_values[0], 3600 * HOURS[::2])
