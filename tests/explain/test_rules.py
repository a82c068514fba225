"""explain.rules and explain.export_text."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fasttrees
from fasttrees import DecisionTreeClassifier, DecisionTreeRegressor, explain
from tests.helpers import fit_estimator, make_mixed_frame, make_regression_data


def test_text_and_rules_show_original_names_and_values():
    days = pd.to_datetime(["2024-01-01", "2024-01-03"] * 3 + ["2024-01-03"])
    X = pd.DataFrame({"city <b>": ["Oslo"] * 2 + ["Lima"] * 5, "day": days})
    y = ["a", "a", "b", "c", "b", "c", "c"]
    model = DecisionTreeClassifier().fit(X, y, sample_weight=[3, 3] + [1] * 5)
    assert explain.export_text(model).splitlines() == [
        "city <b> in {'Lima'}",
        "|   day <= 2024-01-02: 'b' (100.0% of 2 rows)",
        "|   day > 2024-01-02: 'c' (100.0% of 3 rows)",
        "city <b> not in {'Lima'}: 'a' (100.0% of 2 rows)",
    ]
    assert explain.rules(model)[0]["rule"] == "city <b> in {'Lima'} and day <= 2024-01-02"


def test_every_estimator_has_one_rule_per_leaf(estimator):
    model = fit_estimator(estimator, *make_mixed_frame(), n_estimators=3)
    tree = model.ensemble_[-1]
    rules = explain.rules(model, tree=-1)
    assert sorted(rule["node"] for rule in rules) == np.flatnonzero(tree.left < 0).tolist()
    assert len(explain.export_text(model, tree=-1).splitlines()) == len(tree.left) - 1
    with pytest.raises(ValueError, match="tree=1000"):
        explain.rules(model, tree=1000)


def test_missing_values_are_mentioned_only_where_they_can_occur(tmp_path):
    X = np.append(np.arange(30.0), [np.nan] * 10)[:, None]
    y = np.repeat([0, 1, 9, 9], 10)
    DecisionTreeRegressor().fit(X, y).save(tmp_path / "model")
    assert explain.export_text(fasttrees.load(tmp_path / "model")).splitlines() == [
        "x0 <= 19.5",
        "|   x0 <= 9.5: 0 (10 rows)",
        "|   x0 > 9.5: 1 (10 rows)",
        "x0 > 19.5 or missing: 9 (20 rows)",
    ]
    DecisionTreeRegressor().fit(X[:30], y[:30]).save(tmp_path / "model")
    model = fasttrees.load(tmp_path / "model")
    assert "missing" not in explain.export_text(model)
    assert any("or missing" in leaf["rule"] for leaf in explain.rules(model))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_features_with_missing_values_are_recorded(representative_estimator, convert):
    X, y = make_regression_data()
    X[-1, 2] = np.nan
    model = fit_estimator(representative_estimator, convert(X), y, n_estimators=2)
    assert model.schema_.features_with_missing == {2}


@pytest.mark.parametrize(
    "estimator_class", [fasttrees.RandomForestRegressor, fasttrees.GradientBoostingRegressor]
)
def test_warm_start_adds_to_the_features_with_missing_values(estimator_class):
    X, y = make_regression_data()
    model = estimator_class(warm_start=True)
    for feature in (0, 1):
        incomplete = X.copy()
        incomplete[0, feature] = np.nan
        model.set_params(n_estimators=feature + 1).fit(incomplete, y)
    assert model.schema_.features_with_missing == {0, 1}


@pytest.mark.parametrize(
    ("n_left", "is_ordered", "expected"),
    [
        (12, False, ["code in {0, 1, 2, 9 more}", "code not in {0, 1, 2, 9 more}"]),
        (12, True, ["code <= 11", "code > 11"]),
    ],
)
def test_long_category_sets_are_abbreviated_in_text(n_left, is_ordered, expected):
    codes = np.arange(300) % 30
    X = pd.DataFrame({"code": pd.Categorical(codes, ordered=is_ordered)})
    model = DecisionTreeRegressor().fit(X, (codes >= n_left).astype(float))
    lines = explain.export_text(model, max_categories=3).splitlines()
    assert [line.split(":")[0] for line in lines] == expected
    full_set = "{" + ", ".join(map(str, range(n_left))) + "}"
    assert full_set in explain.export_text(model, max_categories=None)
    assert full_set in explain.rules(model)[0]["rule"]


def test_long_category_set_is_replaced_by_a_shorter_complement():
    stump = {
        "feature": [0, -1, -1],
        "left": [1, -1, -1],
        "right": [2, -1, -1],
        "threshold": [np.nan] * 3,
        "levels": [tuple(range(28)), (), ()],
        "value": [0, -1.0, 1.0],
    }
    ensemble = fasttrees.Ensemble.from_trees([stump], ["code"], levels={"code": range(30)})
    conditions = [line.split(":")[0] for line in explain.export_text(ensemble).splitlines()]
    assert conditions == ["code not in {28, 29}", "code in {28, 29} or missing"]
