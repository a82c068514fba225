"""The parameters that `save` writes."""

import pytest
from sklearn.model_selection import TimeSeriesSplit

import fasttrees
from fasttrees import DecisionTreeRegressor, GradientBoostingRegressor
from tests.helpers import assert_same_model, fit_estimator, make_regression_data


def save_and_load(model, directory):
    model.save(directory / "model")
    return fasttrees.load(directory / "model")


@pytest.mark.parametrize("as_index_pairs", [False, True])
@pytest.mark.parametrize(
    ("estimator_class", "params"),
    [
        (GradientBoostingRegressor, {"n_estimators": 20}),
        (DecisionTreeRegressor, {"pruning": "cost_complexity"}),
    ],
)
def test_loaded_model_requires_its_splitter_for_a_refit(
    estimator_class, params, as_index_pairs, tmp_path
):
    X, y = make_regression_data()
    cv = tuple(TimeSeriesSplit(3).split(X)) if as_index_pairs else TimeSeriesSplit(3)
    model = estimator_class(cv=cv, **params).fit(X, y)
    loaded = save_and_load(save_and_load(model, tmp_path), tmp_path)
    with pytest.raises(ValueError, match="cv='custom' is a placeholder"):
        loaded.fit(X, y)
    assert_same_model(loaded, model)
    assert_same_model(loaded.set_params(cv=cv).fit(X, y), model)


def test_loaded_tree_refits_without_an_unused_splitter(tmp_path):
    X, y = make_regression_data()
    model = DecisionTreeRegressor(cv=TimeSeriesSplit(3)).fit(X, y)
    assert_same_model(save_and_load(model, tmp_path).fit(X, y), model)


def test_save_in_a_callback_writes_the_previous_fit(tmp_path):
    X, y = make_regression_data()
    model = GradientBoostingRegressor(n_estimators=3).fit(X, y)
    expected = save_and_load(model, tmp_path)
    checkpoints = []
    callbacks = [lambda progress: checkpoints.append(save_and_load(model, tmp_path))]
    model.set_params(n_estimators=2, loss="huber", callbacks=callbacks).fit(X, -y)
    assert checkpoints[-1].get_params() == expected.get_params()
    assert_same_model(checkpoints[-1], expected)
    assert save_and_load(model, tmp_path).loss == "huber"


def test_set_params_after_fit_changes_only_saved_runtime_params(representative_estimator, tmp_path):
    model = fit_estimator(representative_estimator, *make_regression_data())
    runtime_params = {"handle_unknown": "error", "n_jobs": 1, "verbose": False}
    expected = model.get_params() | runtime_params
    for _ in range(2):  # the fitted model, then the loaded one
        model.set_params(max_bins=5, random_state=7, **runtime_params)
        model = save_and_load(model, tmp_path)
        assert model.get_params() == expected


def test_save_rejects_an_invalid_runtime_param(tmp_path):
    model = DecisionTreeRegressor().fit(*make_regression_data())
    with pytest.raises(ValueError, match="n_jobs must be"):
        model.set_params(n_jobs=0).save(tmp_path / "model")
