"""Matching of the columns of new rows to the training schema."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fasttrees import DecisionTreeRegressor
from fasttrees.data.schema.encoding import encode_input
from fasttrees.data.schema.schema import Feature, Schema
from tests.helpers import make_mixed_frame, make_regression_data


@pytest.fixture
def frame():
    return make_mixed_frame()[0]


@pytest.fixture
def reader(fit_reader):
    return fit_reader(*make_mixed_frame())


def test_row_result_is_independent_of_its_batch(reader, frame):
    expected = reader.transform(frame)
    single_rows = [reader.transform(frame[row : row + 1])[0] for row in range(30)]
    assert_array_equal(single_rows, expected[:30])
    is_oslo = frame.city == "Oslo"
    assert_array_equal(reader.transform(frame[is_oslo]), expected[is_oslo])


@pytest.mark.signature_checked
def test_unnamed_columns_are_matched_by_index(reader, frame):
    expected = reader.transform(frame)
    for X in (frame.to_numpy(), frame.to_numpy().tolist()):
        with pytest.warns(UserWarning, match="does not have valid feature names"):
            assert_array_equal(reader.transform(X), expected)
    with pytest.raises(ValueError, match=r"4 features.*expecting 5"):
        reader.transform(frame.to_numpy()[:, :4])


@pytest.mark.signature_checked
def test_records_parsed_from_json(reader, frame):
    expected = reader.transform(frame)
    records = json.loads(frame.to_json(orient="records", date_format="iso"))
    assert any(None in record.values() for record in records)
    assert_array_equal(reader.transform(records), expected)
    assert_array_equal(reader.transform(records[7]), expected[7:8])
    assert_array_equal(reader.transform(frame.iloc[7]), expected[7:8])


def test_named_columns_are_matched_by_name(reader, frame):
    expected = reader.transform(frame)
    reordered = frame[frame.columns[::-1]].assign(extra=[[1]] * len(frame))
    assert_array_equal(reader.transform(reordered), expected)
    assert_array_equal(reader.transform(reordered.to_dict("records")), expected)


def test_absent_duplicate_and_retyped_columns_raise(reader, frame):
    record = frame.to_dict("records")[0]
    invalid_inputs = [
        frame.drop(columns="price"),
        {name: value for name, value in record.items() if name != "price"},
        pd.concat([frame, frame.price], axis=1),
        frame.astype({"price": str}),
        frame.assign(price=frame.day),
        record | {"price": "1.5"},
    ]
    for X in invalid_inputs:
        with pytest.raises(ValueError, match="'price'"):
            reader.transform(X)
    for day in (20240130, "30/01/2024"):
        with pytest.raises(ValueError, match="'day'"):
            reader.transform(record | {"day": day})


@pytest.mark.parametrize("name", ["city", "price", "day"])
def test_all_missing_column_may_have_any_dtype(reader, frame, name):
    frame = frame[:20]
    expected = reader.transform([record | {name: None} for record in frame.to_dict("records")])
    variants = [frame.assign(**{name: null}) for null in (np.nan, None, pd.NaT, pd.NA)]
    for dtype in (pl.Null, pl.String, pl.Int64, pl.Boolean, pl.Categorical):
        polars_frame = pl.from_pandas(frame).with_columns(pl.lit(None, dtype).alias(name))
        variants += [polars_frame, polars_frame.to_arrow()]
    variants.append(pa.table(frame).drop([name]).append_column(name, pa.nulls(20)))
    for X in variants:
        assert_array_equal(reader.transform(X), expected)


def test_column_that_was_all_missing_in_training_is_ignored(fit_reader):
    frame, signal = make_mixed_frame()
    training_frame = frame.assign(city=np.nan)
    reader = fit_reader(training_frame, signal)
    assert_array_equal(reader.transform(frame), reader.transform(training_frame))


def test_error_names_a_column_that_differs_in_case_or_spaces(reader, frame):
    renamed = frame.rename(columns={"price": " Price"})
    for X in (renamed, renamed.to_dict("records")[0]):
        with pytest.raises(ValueError, match="similar column ' Price'; rename it to 'price'"):
            reader.transform(X)


@pytest.mark.filterwarnings("error")
def test_single_unnamed_row_warns_only_after_string_names():
    X, y = make_regression_data(50)
    DecisionTreeRegressor().fit(pd.DataFrame(X), y).predict(X[:1])
    model = DecisionTreeRegressor().fit(pd.DataFrame(X, columns=list("abcd")), y)
    with pytest.warns(UserWarning, match="DecisionTreeRegressor was fitted with feature names"):
        model.predict(X[:1])


def test_dict_of_columns_after_a_fit_on_an_array():
    X, y = make_regression_data(50)
    model = DecisionTreeRegressor().fit(X, y)
    assert_array_equal(model.predict(dict(zip("abcd", X.T, strict=True))), model.predict(X))


def test_records_with_tuple_keys(fit_reader):
    X, signal = make_regression_data(100, 2)
    frame = pd.DataFrame(X, columns=pd.MultiIndex.from_product([["price"], ["min", "max"]]))
    reader = fit_reader(frame, signal)
    expected = reader.transform(frame)
    assert_array_equal(reader.transform(frame.to_dict("list")), expected)
    assert_array_equal(reader.transform(frame.to_dict("records")), expected)
    for row in (frame.iloc[0], frame.iloc[0].to_dict()):
        assert_array_equal(reader.transform(row), expected[:1])


def test_space_matches_an_underscore_unless_it_names_another_feature():
    schema = Schema((Feature("unit_price"),), is_named=True)
    for X in ({"unit price": 2}, {"unit price": [1], "unit_price": [2]}):
        assert encode_input(schema, X, allow_unknown=True).get_column(0).tolist() == [2]
    schema = Schema((Feature("unit_price"), Feature("unit price")), is_named=True)
    with pytest.raises(ValueError, match=r"lacks.*'unit_price'"):
        encode_input(schema, {"unit price": 2}, allow_unknown=True)
