"""Inference of categories, and matching of new values to them."""

import datetime
import unicodedata
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fasttrees import Dataset, DecisionTreeRegressor
from tests.data.readers import assert_same_dataset
from tests.helpers import make_category_frame, make_regression_data

pytestmark = pytest.mark.bounds_checked


def transform_values(reader, *values):
    """Transform `values` of column "c", and assert that a frame and records give equal results."""
    result = reader.transform([{"c": value} for value in values])
    assert_array_equal(reader.transform(pd.DataFrame({"c": list(values)})), result)
    return result.tolist()


def test_null_like_strings_are_categories(fit_reader):
    categories = ["NA", "None", "", "nan"]
    reader = fit_reader(*make_category_frame(categories))
    assert set(reader.schema.levels["c"]) == set(categories)
    assert len(np.unique(transform_values(reader, *categories, None), axis=0)) == 5


def test_unknown_category_is_missing_unless_only_case_or_whitespace_differs(fit_reader):
    reader = fit_reader(*make_category_frame(["Oslo", "ab", "AB"]))
    expected = transform_values(reader, None, "Oslo", None, "AB")
    assert transform_values(reader, "Bonn", " oSLO ", "Ab", "AB") == expected


def test_surrounding_whitespace_is_stripped(fit_reader):
    towns = np.array(["Lima", " Lima", "Oslo ", "oslo"] * 50, object)
    reader = fit_reader({"c": towns}, [0, 0, 1, 0] * 50)
    assert reader.schema[0].levels == ("Lima", "Oslo", "oslo")
    expected = reader.transform({"c": ["Lima", "Lima", "Oslo", "oslo"]})
    assert_array_equal(reader.transform({"c": towns[:4]}), expected)


def test_handle_unknown_error(fit_reader):
    reader = fit_reader(*make_category_frame(["a", "b"]), handle_unknown="error")
    with_unused_category = pd.DataFrame({"c": pd.Categorical(["a", None], ["z", "a"])})
    assert reader.transform(with_unused_category).tolist() == transform_values(reader, "a", None)
    for X in ({"c": "z"}, pd.DataFrame({"c": ["a", "z"]})):
        with pytest.raises(ValueError, match=r"'c'.*'z'.*handle_unknown"):
            reader.transform(X)


def test_numbers_match_digit_strings(fit_reader):
    reader = fit_reader(*make_category_frame(["1", "02", "x"]))
    expected = transform_values(reader, "1", "02", None)
    assert transform_values(reader, 1, 2, 7) == expected
    assert transform_values(reader, 1.0, 2.0, np.nan) == expected


def test_booleans_match_boolean_strings(fit_reader):
    reader = fit_reader(*make_category_frame(["true", "false"]))
    assert transform_values(reader, True, False) == transform_values(reader, "true", "false")
    columns = {"c": [True, False, None]}
    for X in (pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns)):
        assert reader.transform(X).tolist() == transform_values(reader, "true", "false", None)


@pytest.mark.parametrize(
    ("categories", "message"), [(["1", "01"], "could be"), (["a", "b"], "such as")]
)
def test_number_without_a_unique_matching_category_raises(fit_reader, categories, message):
    reader = fit_reader(*make_category_frame(categories))
    with pytest.raises(ValueError, match=f"'c'.*{message}"):
        reader.transform(pd.DataFrame({"c": [1]}))


def test_floats_and_digit_strings_match_integer_categories(fit_reader):
    reader = fit_reader(*make_category_frame([30, 10, 20]), categorical_features=["c"])
    assert reader.schema.levels["c"] == (10, 20, 30)
    expected = transform_values(reader, 10, 99, 30)
    assert transform_values(reader, 10.0, np.nan, 30.0) == expected
    assert transform_values(reader, "10", None, "30") == expected
    with pytest.raises(ValueError, match=r"'c'.*'ten'"):
        reader.transform({"c": "ten"})


@pytest.mark.parametrize("selection", [["b"], [1], [False, True], np.array([False, True])])
def test_categorical_features_by_name_index_or_mask(fit_reader, selection):
    frame = pd.DataFrame({"a": np.zeros(600), "b": np.arange(600) % 6})
    reader = fit_reader(frame, frame.b % 2, categorical_features=selection)
    assert reader.schema.kinds == ["number", "category"]
    reader.assert_separates(frame, frame.b % 2)


@pytest.mark.parametrize("selection", [["z"], [9], [True], "x0", 1, [1.5], iter([0])])
def test_invalid_categorical_features_raises(fit_reader, selection):
    with pytest.raises(ValueError, match="categorical_features"):
        fit_reader(*make_regression_data(), categorical_features=selection)


@pytest.mark.parametrize(
    ("categories", "converted"),
    [
        (np.float32([0.1, 0.2]).tolist(), [0.1, 0.2]),
        ([1, 2, "X"], ["1.0", "2.0", "X"]),
        ([datetime.date(2024, 1, 1), datetime.date(2024, 5, 1)], ["2024-01-01", "2024-05-01"]),
        (["2024-01-01", "2024-05-01"], [datetime.date(2024, 1, 1), datetime.date(2024, 5, 1)]),
        ([2**60 + 1, 2**61 + 1], [float(2**60 + 1), float(2**61 + 1)]),
    ],
)
def test_categories_match_after_a_text_round_trip(fit_reader, categories, converted):
    frame, signal = make_category_frame(categories)
    reader = fit_reader(frame, signal, categorical_features=["c"], handle_unknown="error")
    assert transform_values(reader, *converted) == transform_values(reader, *categories)


def test_time_values_for_string_categories_raise(fit_reader):
    reader = fit_reader(*make_category_frame(["08:30", "09:00"]))
    with pytest.raises(ValueError, match="'c'"):
        reader.transform(pl.DataFrame({"c": [datetime.time(9)]}))


def test_large_integer_categories_with_nulls_are_not_rounded_to_float(fit_reader):
    columns = {"c": [2**60 + 1, 2**60 + 2, 2**60 + 3, None] * 50}
    is_high = [0, 1, 0, 0] * 50
    nullable_frame = pd.DataFrame(columns, dtype="Int64")
    for X in (columns, pl.DataFrame(columns), pa.table(columns), nullable_frame):
        reader = fit_reader(X, is_high, categorical_features=["c"], handle_unknown="error")
        reader.assert_separates(X, is_high)
        with pytest.raises(ValueError, match="not seen"):
            reader.transform({"c": 2**60 + 4})


def test_numbers_and_equal_digit_strings_are_one_category(fit_reader):
    frame = pd.DataFrame({"c": [1, 2] * 50 + ["01", "02", "X"] * 50})
    assert fit_reader(frame, np.arange(250)).schema.levels["c"] == ("01", "02", "X")


def test_ordered_categories_keep_their_order(fit_reader):
    order = ["low", "mid", "high"]
    frame = pd.DataFrame({"c": pd.Categorical(order * 100, order, ordered=True)})
    enum_frame = pl.DataFrame({"c": pl.Series(order * 100, dtype=pl.Enum(order))})
    expected = fit_reader(frame, frame.c == "mid")
    assert expected.schema.kinds == ["ordered"]
    assert expected.schema.levels["c"] == tuple(order)
    expected.assert_separates({"c": order}, [0, 1, 0])
    for X in (enum_frame, pa.table(frame), {"c": frame.c.array}, {"c": pd.Index(frame.c)}):
        fit_reader(X, frame.c == "mid").assert_equals(expected)


def test_ordered_category_without_training_rows_keeps_its_rank():
    sizes = pd.Series(["XS", "S", "M", "L", "XL"])
    frame = pd.DataFrame({"size": sizes.astype(pd.CategoricalDtype(sizes, ordered=True))})
    training_frame = frame.iloc[[1] * 30 + [2] * 50 + [3] * 20]
    y = training_frame["size"].cat.codes
    model = DecisionTreeRegressor(handle_unknown="error").fit(training_frame, y)
    assert model.predict({"size": list(sizes)}).tolist() == [1, 1, 2, 3, 3]


def make_dictionary_table(*dictionaries, ordered):
    """Return a table with one chunk for each dictionary, which has each of its values once."""
    chunks = [
        pa.DictionaryArray.from_arrays(np.int8(range(len(values))), values, ordered=ordered)
        for values in dictionaries
    ]
    return pa.table({"c": pa.chunked_array(chunks)})


def test_ordered_dictionaries_are_merged_across_chunks():
    table = make_dictionary_table(["S", "L"], ["S", "M", "L"], ordered=True)
    expected = Dataset.from_batches(table.to_batches)
    assert expected.schema.levels["c"] == ("S", "M", "L")
    for X in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_same_dataset(Dataset(X), expected)
    with pytest.raises(ValueError, match=r"'c'.*order.*inconsistently"):
        Dataset(make_dictionary_table(["S", "L"], ["L", "S"], ordered=True))


def test_union_of_dictionaries_exceeds_the_index_type():
    values = [f"shop {index}" for index in range(199)] + [None]
    table = make_dictionary_table(values[:100], values[100:], ordered=False)
    assert_same_dataset(Dataset(table), Dataset({"c": values}))


def test_intervals_match_across_libraries(fit_reader):
    values = np.where(np.arange(200) % 10, np.arange(200) % 30, np.nan)
    frame = pd.DataFrame({"c": pd.cut(values, [0, 5, 10, 30])})
    table = pa.concat_tables([pa.table(frame[:50]), pa.table(frame[50:])])
    reader = fit_reader(table, values > 5, handle_unknown="error")
    reader.assert_equals(fit_reader(frame, values > 5))
    assert reader.schema.levels["c"] == ("(0, 5]", "(5, 10]", "(10, 30]")
    for X in (frame, frame.astype(object), frame.to_dict("records"), pl.from_pandas(frame)):
        assert_array_equal(reader.transform(X), reader.transform(table))


@pytest.mark.parametrize(("training_form", "prediction_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_categories_match_after_unicode_normalization(fit_reader, training_form, prediction_form):
    towns = ["Zürich", "évry", "Évry"]
    categories = [unicodedata.normalize(training_form, town) for town in towns]
    converted = [unicodedata.normalize(prediction_form, town) for town in [*towns, "ZÜRICH"]]
    reader = fit_reader(*make_category_frame(categories))
    expected = transform_values(reader, *categories, categories[0])
    assert transform_values(reader, *converted) == expected


def test_handle_unknown_error_accepts_only_training_spellings(fit_reader):
    reader = fit_reader(*make_category_frame(["Oslo ", "Zürich"]), handle_unknown="error")
    assert transform_values(reader, "Oslo ") == transform_values(reader, "Oslo")
    for spelling in ("OSLO", " Oslo", unicodedata.normalize("NFD", "Zürich")):
        with pytest.raises(ValueError, match=r"'c'.*not seen"):
            reader.transform({"c": spelling})


def test_mostly_unknown_batch_warns_once(fit_reader):
    reader = fit_reader(*make_category_frame(["Oslo", "Lima"]))
    with pytest.warns(UserWarning, match="column 'c', such as 'OSL'") as records:
        reader.transform({"c": ["Oslo"] * 11 + ["OSL", "LIM"] * 6 + [None] * 50})
    assert len(records) == 1
    with warnings.catch_warnings(action="error"):
        reader.transform({"c": ["Oslo"] * 12 + ["OSL", "LIM"] * 6 + [None] * 50})
        reader.transform({"c": ["OSL"]})
