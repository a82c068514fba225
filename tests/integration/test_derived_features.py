"""A fitted model with category pairs and calendar fields, through each consumer of a model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fasttrees
from fasttrees import explain
from fasttrees.model.derived_inputs import CalendarField, CategoryPairTable
from tests import oracles
from tests.derived_models import fit_derived_model, make_derived_problem, to_oracle_rows
from tests.export.test_onnx_model import assert_onnx_matches
from tests.helpers import assert_same_model


@pytest.fixture(scope="module")
def fitted():
    frame, y = make_derived_problem()
    return fit_derived_model(frame, y), frame


def test_trees_split_on_pairs_and_calendar_fields(fitted):
    model, frame = fitted
    input_types = set(map(type, model.ensemble_._feature_transform.derived_inputs))
    assert {CalendarField, CategoryPairTable} <= input_types
    nodes = model.ensemble_.to_frame()
    assert nodes["second_feature"].notna().any()
    assert "hour" in set(nodes["calendar_field"])
    expected = oracles.predict_raw(model.ensemble_, to_oracle_rows(frame[:100]))
    assert_allclose(model.predict(frame[:100]), expected[:, 0], atol=1e-12)


def test_saved_and_exported_models_agree(fitted, tmp_path):
    model, frame = fitted
    model.save(tmp_path / "model")
    assert_array_equal(fasttrees.load(tmp_path / "model").predict(frame), model.predict(frame))
    assert_onnx_matches(model, frame.assign(shop=frame["shop"].replace("a", "unseen")))


def test_shap_values_are_additive_and_find_the_relevant_columns(fitted):
    model, frame = fitted
    explanation = explain.shap_values(model, frame)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    assert_allclose(totals, model.predict(frame), atol=1e-12)
    ranking = np.argsort(-np.abs(explanation.values).mean(axis=0))
    assert set(frame.columns[ranking[:3]]) == {"city", "shop", "time"}


def test_parquet_dataset_gives_the_model_of_the_frame(tmp_path):
    frame, y = make_derived_problem()
    frame.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    dataset = fasttrees.Dataset.from_parquet(tmp_path / "rows.parquet", target="y")
    model = fit_derived_model(dataset, None)
    assert_same_model(model, fit_derived_model(frame, y))
    assert_array_equal(model.predict(dataset), model.predict(frame))
