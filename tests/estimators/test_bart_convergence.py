"""Tests of BART's automatic chain length, its ConvergenceWarning and its summary."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from fasttrees import BARTClassifier, BARTRegressor
from fasttrees.estimators import bart
from tests.helpers import make_estimator, make_regression_data

SMALL_MODEL_PARAMS = {"n_estimators": 5, "n_draws": 10, "n_chains": 2, "n_jobs": 1}


def patch_r_hats(monkeypatch, *r_hats):
    """Make consecutive runs report `r_hats`. Return the list of values that remain unused."""
    remaining = list(r_hats)
    compute_diagnostics = bart.compute_diagnostics

    def replace_r_hat(posterior, data):
        return compute_diagnostics(posterior, data) | {"r_hat": {"prediction": remaining.pop(0)}}

    monkeypatch.setattr(bart, "compute_diagnostics", replace_r_hat)
    return remaining


@pytest.mark.parametrize("estimator_class", [BARTRegressor, BARTClassifier])
def test_unmixed_chains_warn_with_the_parameters_to_change(estimator_class):
    X, signal = make_regression_data()
    model = estimator_class(n_burn=0, n_draws=10, thin=1)
    with pytest.warns(ConvergenceWarning, match="n_burn=0, thin=1.*Increase n_burn") as records:
        model.fit(X, signal > 0)
    assert [record.filename for record in records] == [__file__]
    assert not model.diagnostics_["mixed"]


@pytest.mark.filterwarnings("error")
def test_constant_target_and_single_draw_do_not_warn():
    X, y = make_regression_data()
    assert make_estimator(BARTRegressor).fit(X, np.ones(len(y))).diagnostics_["mixed"]
    single_draw = make_estimator(BARTRegressor, n_draws=1).fit(X, y)
    assert np.isnan(single_draw.diagnostics_["r_hat"]["sigma"])


def test_one_unmixed_row_determines_the_r_hat_of_predictions(monkeypatch):
    draws = np.random.default_rng(0).normal(size=(2 * 200, 32))
    draws[:200, 7] += 3
    monkeypatch.setattr("fasttrees.Ensemble._iter_draw_predictions", lambda *args: [draws])
    X, signal = make_regression_data()
    with pytest.warns(ConvergenceWarning):
        model = make_estimator(BARTClassifier, n_chains=2, n_draws=200).fit(X, signal > 0)
    assert model.diagnostics_["r_hat"]["prediction"] > 1.5
    assert model.diagnostics_["ess"]["prediction"] < 10


@pytest.mark.filterwarnings("error")
def test_auto_lengthens_unmixed_chains_and_resolved_params_reproduce_them(monkeypatch):
    X, y = make_regression_data(100)
    patch_r_hats(monkeypatch, 1.11, 1.05, 1.05)
    model = BARTRegressor(sparse=True, **SMALL_MODEL_PARAMS).fit(X, y)
    assert (model.resolved_params_["n_burn"], model.resolved_params_["thin"]) == (2000, 40)
    refitted = BARTRegressor(**model.resolved_params_).fit(X, y)
    assert_array_equal(refitted.predict_draws(X), model.predict_draws(X))


def test_auto_warns_after_the_budget_is_exhausted(monkeypatch):
    monkeypatch.setattr("fasttrees.train.bart.chain_length.MAX_RELATIVE_SWEEPS", 4)
    remaining = patch_r_hats(monkeypatch, 1.11, 1.11)
    with pytest.warns(ConvergenceWarning, match="n_burn=1500, thin=30"):
        BARTRegressor(**SMALL_MODEL_PARAMS).fit(*make_regression_data(100))
    assert not remaining


@pytest.mark.parametrize("params", [{"n_burn": 500}, {"thin": 10}])
def test_explicit_burn_in_or_thinning_runs_the_chains_once(monkeypatch, params):
    patch_r_hats(monkeypatch, 1.11)
    with pytest.warns(ConvergenceWarning, match="n_burn=500, thin=10"):
        BARTRegressor(**SMALL_MODEL_PARAMS, **params).fit(*make_regression_data(100))


def test_summary_describes_one_draw_and_sigma():
    X, signal = make_regression_data()
    model = make_estimator(BARTRegressor, n_estimators=7).fit(X, signal)
    rows = dict(model.summary().sections["Model"])
    leaf_counts = [model.ensemble_.draw(index)._n_leaves for index in range(model.sigma_.size)]
    assert "trees" not in rows
    assert rows["trees per draw"] == "7"
    assert int(rows["leaves per draw"]) == round(np.mean(leaf_counts))
    assert float(rows["sigma"].split()[0]) == pytest.approx(model.sigma_.mean(), rel=1e-3)
    classifier = make_estimator(BARTClassifier).fit(X, signal > 0)
    assert "sigma" not in dict(classifier.summary().sections["Model"])
