"""Category tables, pair tables and calendar fields, alone and in a model."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fasttrees
from fasttrees.data.feature_matrix import ColumnarFeatureMatrix
from fasttrees.model.derived_inputs import (
    CALENDAR_FIELDS,
    CalendarField,
    CategoryPairTable,
    CategoryTable,
    compute_pair_keys,
)
from fasttrees.model.feature_transform import FeatureTransform
from tests import oracles
from tests.derived_models import (
    CITY,
    COLOR,
    N_FEATURES,
    PRICE,
    SHOP,
    TIME,
    make_derived_model,
    to_oracle_rows,
)


def make_columns(*columns):
    return ColumnarFeatureMatrix([np.asarray(column) for column in columns])


def make_single_pair_table(keys, values=(1.0,), default=0.0, features=(CITY, SHOP)):
    return CategoryPairTable(*features, np.array(keys), np.array(values), default)


def test_category_table_has_the_missing_value_first():
    table = CategoryTable(1, np.array([9.0, 1.0, 2.0]))
    assert table.compute(make_columns([0, 0, 0], [1, np.nan, 0])).tolist() == [2, 9, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pair_keys_do_not_overflow_the_column_dtype(dtype):
    keys = compute_pair_keys(np.array([255, 0], dtype), np.array([np.nan, 2]))
    assert keys.tolist() == [256 << 32, 1 << 32 | 3]


@pytest.mark.bounds_checked
@pytest.mark.parametrize("n_keys", [0, 1, 2, 7, 36])
def test_pair_table_equals_a_dict_lookup(n_keys):
    rng = np.random.default_rng(0)
    first, second = np.reshape(np.meshgrid(*[[np.nan, 0, 1, 2, 3, 70_000]] * 2), (2, -1))
    row_keys = compute_pair_keys(first, second)
    keys = np.sort(rng.choice(row_keys, n_keys, replace=False))
    values = rng.normal(size=n_keys)
    value_by_key = dict(zip(keys, values, strict=True))
    actual = CategoryPairTable(1, 0, keys, values, -5.0).compute(make_columns(second, first))
    assert actual.tolist() == [value_by_key.get(key, -5.0) for key in row_keys]


@pytest.mark.bounds_checked
@pytest.mark.parametrize("field", CALENDAR_FIELDS)
def test_calendar_field_equals_the_standard_library(field):
    dates = ["0002-01-01", "1600-03-01", "1900-03-01", "2000-03-01", "2025-01-01", "2370-01-01"]
    midnights = np.array(dates, "M8[s]").astype(float)
    seconds = [
        *np.random.default_rng(0).uniform(-6e10, 2.5e11, 500),
        *midnights,
        *np.nextafter(midnights, -np.inf),
        *(0.0, -1e-9, np.nan, np.inf, -np.inf),
    ]
    expected = [oracles.compute_calendar_field(value, field) for value in seconds]
    assert_array_equal(CalendarField(0, field).compute(make_columns(seconds)), expected)


def test_calendar_fields_of_far_dates():
    dates = np.array(["-1000000-12-31T23", "2000400-02-29T05"], "M8[s]")
    columns = make_columns([*dates.astype(float), 1e308])
    actual = [CalendarField(0, field).compute(columns) for field in CALENDAR_FIELDS]
    # The weekdays are those of 2000-12-31 and 2000-02-29, as the calendar repeats.
    assert_array_equal(np.transpose(actual), [[23, 6, 31, 366], [5, 1, 29, 60], [np.nan] * 4])


def test_unknown_calendar_field_is_rejected():
    with pytest.raises(ValueError, match=r"field must be one of .* got 'month'"):
        CalendarField(0, "month")


def test_add_input_reuses_only_equal_inputs():
    distinct_inputs = [
        CategoryTable(0, np.array([1.0, 2.0])),
        CategoryTable(0, np.array([1.0, 3.0])),
        CategoryTable(1, np.array([1.0, 2.0])),
        make_single_pair_table([1]),
        make_single_pair_table([2]),
        make_single_pair_table([1], default=1.0),
        CalendarField(0, "day"),
        CalendarField(0, "hour"),
    ]
    transform = FeatureTransform()
    for expected_index, derived in [*enumerate(distinct_inputs)] * 2:
        transform, index = transform.add_input(copy.deepcopy(derived))
        assert index == expected_index
    assert list(transform.derived_inputs) == distinct_inputs


def test_predictions_equal_a_traversal_of_the_public_trees_at_any_batch_size():
    model, frame = make_derived_model(n_outputs=2)
    predictions = model.predict(frame)
    assert_allclose(predictions, oracles.predict_raw(model.ensemble_, to_oracle_rows(frame)))
    for n_rows in (1, 16):
        assert_array_equal(model.predict(frame[:n_rows]), predictions[:n_rows])


def test_dataset_and_parquet_give_the_predictions_of_the_frame(tmp_path):
    model, frame = make_derived_model(candidates=range(N_FEATURES, N_FEATURES + 8))
    frame.to_parquet(tmp_path / "rows.parquet")
    from_parquet = fasttrees.Dataset.from_parquet(tmp_path / "rows.parquet", max_bins=4)
    for dataset in (fasttrees.Dataset(frame, max_bins=4), from_parquet):
        assert_array_equal(model.predict(dataset), model.predict(frame))


def test_dataset_with_a_time_zone_is_rejected_after_a_fit_without_one():
    model, frame = make_derived_model(candidates=range(N_FEATURES, N_FEATURES + 8))
    dataset = fasttrees.Dataset(frame.assign(time=frame["time"].dt.tz_localize("UTC")))
    with pytest.raises(ValueError, match=r"'time'.*time zone"):
        model.predict(dataset)


def test_importances_halve_the_gain_of_a_pair():
    model, _ = make_derived_model()
    expected = np.zeros(N_FEATURES)
    for tree in model.ensemble_:
        for node in np.flatnonzero(tree.feature >= 0):
            features = list({tree.feature[node], tree.second_feature[node]} - {-1})
            expected[features] += tree.gain[node] / len(features)
    assert_allclose(model.feature_importances_, expected / expected.sum())


@pytest.mark.parametrize("backend", ["pandas", "polars", "pyarrow"])
def test_node_frame_names_the_source_columns(backend):
    model, _ = make_derived_model()
    nodes = model.ensemble_.to_frame(backend)
    nodes = nodes if backend == "pandas" else nodes.to_pandas()
    pair_nodes = nodes.dropna(subset="second_feature")
    pairs = set(zip(pair_nodes.feature, pair_nodes.second_feature, strict=True))
    assert pairs == {("city", "shop"), ("shop", "city"), ("color", "city")}
    assert {"('Lima', 'b')", "('Oslo', None)"} <= set(pair_nodes.levels.explode())
    calendar_nodes = nodes.dropna(subset="calendar_field")
    assert set(calendar_nodes.feature) == {"time"}
    assert set(calendar_nodes.calendar_field) == set(CALENDAR_FIELDS)


def test_derived_inputs_survive_saving_and_pickling(tmp_path):
    model, frame = make_derived_model()
    pickle_size = len(pickle.dumps(model))
    model.predict(frame[:1])
    assert len(pickle.dumps(model)) == pickle_size
    model.save(tmp_path / "model")
    derived_inputs = model.ensemble_._feature_transform.derived_inputs
    for loaded in (fasttrees.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert loaded.ensemble_._feature_transform.derived_inputs == derived_inputs
        assert_array_equal(loaded.predict(frame), model.predict(frame))


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        (CalendarField(PRICE, "hour"), "feature kind"),
        (CalendarField(N_FEATURES, "hour"), "feature index"),
        (CategoryTable(TIME, np.zeros(1)), "feature kind"),
        (CategoryTable(COLOR, np.zeros(2)), "shape of a category table"),
        (CategoryTable(COLOR, np.full(3, np.nan)), "values of a category table"),
        (make_single_pair_table([1], features=(CITY, CITY)), "features of a category pair"),
        (make_single_pair_table([1], features=(CITY, PRICE)), "feature kind"),
        (make_single_pair_table([1, 1], [0.0, 0.0]), "order of pair keys"),
        (make_single_pair_table([[1]]), "dtype or shape of pair keys"),
        (make_single_pair_table([1, 2]), "shape of a category table"),
        (make_single_pair_table([-1]), "category codes"),
        (make_single_pair_table([5]), "category codes"),
        (make_single_pair_table([4 << 32]), "category codes"),
        (make_single_pair_table([1], default=np.inf), "default"),
    ],
)
def test_invalid_derived_input_is_rejected_on_load(derived, message, tmp_path):
    model, _ = make_derived_model(n_rounds=1)
    transform, _ = model.ensemble_._feature_transform.add_input(derived)
    model.ensemble_ = dataclasses.replace(model.ensemble_, _feature_transform=transform)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"damaged.*invalid {message}"):
        fasttrees.load(tmp_path / "model")
