"""SHAP values, partial dependence and rules of models with derived inputs."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fasttrees import explain
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.model.derived_inputs import CalendarField, CategoryPairTable
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.tree_arrays import LEAF, make_tree_arrays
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


def make_stump(derived, threshold):
    """Return an ensemble whose only split is on `derived`, with missing values going right."""
    model, _ = make_derived_model(n_rounds=1)
    tree = make_tree_arrays(
        size=[3],
        output=[0],
        group=[0],
        feature=[N_FEATURES, LEAF, LEAF],
        left=[1, LEAF, LEAF],
        threshold=[threshold, np.nan, np.nan],
        n_levels=[0, 0, 0],
        missing_left=[False] * 3,
        value=[0, -1, 1],
        count=[2, 1, 1],
        weight=[2, 1, 1],
        gain=[1, 0, 0],
    )
    transform = FeatureTransform(derived_inputs=(derived,))
    return dataclasses.replace(model.ensemble_, _trees=tree, _feature_transform=transform)


@pytest.mark.bounds_checked
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_shap_values_and_interactions_are_additive(n_outputs):
    model, frame = make_derived_model(n_outputs)
    explanation = explain.shap_values(model, frame)
    assert explanation.feature_names == list(frame)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    assert_allclose(totals, model.predict(frame), atol=1e-12)
    interactions = explain.shap_interactions(model, frame).values
    assert_allclose(interactions, interactions.swapaxes(1, 2), atol=1e-12)
    assert_allclose(interactions.sum(axis=2), explanation.values, atol=1e-12)


def test_calendar_fields_and_category_tables_belong_to_their_source_feature():
    model, frame = make_derived_model(candidates=[PRICE, TIME, *range(8, 13)])
    values = explain.shap_values(model, frame).values
    interactions = explain.shap_interactions(model, frame).values
    for index, row in enumerate(to_oracle_rows(frame[:4])):
        _, expected_values, expected_interactions = oracles.compute_shap_values(
            model.ensemble_, row
        )
        assert_allclose(values[index], expected_values[:, 0], atol=1e-12)
        assert_allclose(interactions[index], expected_interactions[..., 0], atol=1e-12)


def test_shap_value_of_a_pair_is_divided_equally():
    model, frame = make_derived_model(candidates=[PRICE, 5, 7])
    ensemble = model.ensemble_
    inputs = ensemble._feature_transform.append_encoded_columns(ensemble._encode_input(frame))
    schema = Schema(tuple(map(Feature, range(inputs.n_features))), is_named=False)
    numeric = dataclasses.replace(ensemble, schema=schema, _feature_transform=FeatureTransform())
    input_values = explain.shap_values(numeric, inputs.to_float64()).values
    expected = np.zeros((len(frame), N_FEATURES))
    expected[:, PRICE] = input_values[:, PRICE]
    expected[:, [CITY, SHOP]] += input_values[:, [5]] / 2
    expected[:, [CITY, COLOR]] += input_values[:, [7]] / 2
    assert_allclose(explain.shap_values(model, frame).values, expected, atol=1e-12)


@pytest.mark.parametrize("name", ["shop", "time"])
def test_partial_dependence_recomputes_derived_inputs(name):
    model, frame = make_derived_model()
    dependence = explain.partial_dependence(model, frame, name, grid_resolution=4)
    expected = [
        model.predict(frame.assign(**{name: value})).mean() for value in dependence.grid_values[0]
    ]
    assert_allclose(dependence.average[0], expected)


def test_calendar_split_as_text():
    assert explain.export_text(make_stump(CalendarField(TIME, "hour"), 6.5)).splitlines() == [
        "hour(time) <= 6: -1 (1 row)",
        "hour(time) > 6 or missing: 1 (1 row)",
    ]


@pytest.mark.parametrize(
    ("default", "expected"),
    [
        (1.0, ["in {(missing, 'a'), ('Oslo', 'b')}", "not in {(missing, 'a'), ('Oslo', 'b')}"]),
        (-1.0, ["not in {('Lima', 'a')}", "in {('Lima', 'a')}"]),
    ],
)
def test_pair_split_lists_the_pairs_that_do_not_follow_unseen_pairs(default, expected):
    keys = np.array([1, 1 << 32 | 1, 2 << 32 | 2])
    table = CategoryPairTable(CITY, SHOP, keys, np.array([-1.0, 1.0, 0.0]), default)
    rules = [leaf["rule"] for leaf in explain.rules(make_stump(table, 0.0))]
    assert rules == [f"(city, shop) {condition}" for condition in expected]
