"""Tests that a fit on a Dask cluster of local processes equals the in-memory fit."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import is_classifier

import fasttrees
from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.distributed.helpers import SHUFFLING_OPERATIONS, partition_frame
from tests.helpers import (
    assert_same_model,
    get_supported_weights,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    make_target,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]
N_ROWS = 13_000  # four row blocks, so that every worker gets a shard


def make_training_frame():
    """Return a mixed frame with a high-cardinality column and one with rare missing values."""
    X, signal = make_mixed_frame(N_ROWS)
    rng = np.random.default_rng(1)
    codes = rng.integers(400, size=N_ROWS)
    X["category"] = [f"s{code}" for code in codes]
    X["rarely_missing"] = np.where(np.arange(N_ROWS) % 997 == 0, np.nan, rng.normal(size=N_ROWS))
    return X, signal + codes % 2 + X["rarely_missing"].fillna(0).values + rng.normal(size=N_ROWS)


def make_small_booster(**params):
    """Return a regressor that fits one smooth feature in few round trips."""
    return GradientBoostingRegressor(
        n_estimators=2, learning_rate=1.0, max_depth=3, max_features=1.0, subsample=1.0, **params
    )


def list_score_attributes(model):
    """Return the names of the fitted attributes that `model` must have besides its trees."""
    params = model.get_params()
    if isinstance(model, GradientBoostingRegressor | GradientBoostingClassifier):
        return ["train_score_", "validation_score_"]
    if "n_burn" in params:
        return ["sigma_"]
    return ["oob_score_"] if params.get("oob_score") else []


def assert_same_fit(model, X, y, weights=None, dask_X=None, **fit_params):
    """Fit `model` on the cluster, and compare it with a copy that is fitted in memory."""
    if weights is not None:
        fit_params["sample_weight"] = weights
    expected = type(model)(**model.get_params()).fit(X, y, **fit_params)
    dask_fit_params = {
        name: partition_frame(value, (0, 99)) if isinstance(value, pd.DataFrame) else value
        for name, value in fit_params.items()
    }
    if dask_X is None:
        dask_X = partition_frame(X)
    model.fit(dask_X, da.from_array(y, 5000), **dask_fit_params)
    assert_same_model(model, expected)
    assert model.schema_ == expected.schema_
    for name in list_score_attributes(model):
        assert_array_equal(getattr(model, name), getattr(expected, name), err_msg=name)


def test_every_estimator_fits_and_predicts(client, estimator):
    X, signal = make_training_frame()
    rows = np.arange(N_ROWS)
    weights = get_supported_weights(estimator, np.where(rows >= 700, rows % 3, 0))
    size_limits = {"n_estimators": 3, "max_depth": 5}
    params = {name: size_limits[name] for name in size_limits.keys() & estimator().get_params()}
    model = make_estimator(estimator, **params)
    assert_same_fit(model, X, make_target(estimator, signal), weights)
    methods = [model.predict, model.predict_proba] if is_classifier(model) else [model.predict]
    for method in methods:
        lazy_result = method(partition_frame(X))
        assert isinstance(lazy_result, dd.Series | dd.DataFrame)
        assert_array_equal(lazy_result.compute(), method(X))


class AbsoluteErrorLoss:
    def loss(self, y, raw):
        return np.abs(raw - y)

    def gradients(self, y, raw):
        return np.sign(raw - y), np.ones_like(raw)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "params",
    [
        {"subsample": 1.0, "max_features": 1.0, "max_leaf_nodes": 300},
        {"subsample": 0.1, "sampling": "uniform", "loss": "huber", "monotonic_cst": {"price": 1}},
        {"subsample": 0.1, "loss": "quantile", "quantile": [0.2, 0.7]},
        {"loss": "tweedie", "exposure": "items", "early_stopping": True, "scoring": "r2"},
        {"loss": AbsoluteErrorLoss(), "interaction_cst": "pairwise"},
    ],
)
def test_losses_and_row_sampling(client, params, is_weighted):
    X, signal = make_training_frame()
    weights = np.random.default_rng(0).lognormal(0, 9, N_ROWS) if is_weighted else None
    model = GradientBoostingRegressor(n_estimators=3, **params)
    assert_same_fit(model, X, np.exp(signal / 3), weights)


def test_single_class_shards_with_validation_data(client):
    X, signal = make_training_frame()
    order = np.argsort(signal)
    X = X.iloc[order]
    y = np.digitize(signal[order], [3, 4.5])
    model = GradientBoostingClassifier(n_estimators=4, class_weight="balanced")
    assert_same_fit(model, X, y, X_val=X[::20], y_val=y[::20])


def test_default_params_on_a_dask_array(client):
    X, signal = make_regression_data(900)
    y = signal > 0
    dask_X = da.from_array(X, (250, 3))
    model = GradientBoostingClassifier()
    assert_same_fit(model, X, y, dask_X=dask_X)
    assert_array_equal(model.predict_proba(dask_X).compute(), model.predict_proba(X))
    assert model.score(dask_X, da.from_array(y)) == model.score(X, y)


def test_forest_with_over_255_bins_oob_score_and_quantiles(client):
    X, y = make_regression_data(70_000, 2)
    dask_X = da.from_array(X, 30_000)
    forest = fasttrees.RandomForestRegressor(4, max_depth=7, oob_score=True, keep_quantiles=True)
    assert_same_fit(forest, X, y, dask_X=dask_X)
    assert forest.resolved_params_["max_bins"] > 255
    intervals = forest.predict_interval(dask_X[:99]).compute()
    assert_array_equal(intervals, forest.predict_interval(X[:99]))


def test_unsupported_requests_raise_before_training(client, monkeypatch):
    X, y = make_regression_data()
    dask_X = da.from_array(X)
    with pytest.raises(ValueError, match="cv does not run on Dask"):
        GradientBoostingRegressor(cv=3).fit(dask_X, y)
    with pytest.raises(TypeError, match="Dask collection"):
        fasttrees.Dataset(dask_X)
    monkeypatch.setattr("fasttrees.distributed.task_runner.N_BIN_COPIES", 10**12)
    with pytest.raises(MemoryError, match="all binned rows of X on each worker"):
        fasttrees.RandomForestRegressor().fit(dask_X, y)


@pytest.mark.parametrize("operation", ["merge", "sort_values", "set_index", "groupby"])
def test_fit_and_score_align_rows_after_a_shuffle(client, parquet_tables, operation):
    table = SHUFFLING_OPERATIONS[operation](*parquet_tables)
    X = table.drop(columns=["target", "weight"])
    model = make_small_booster(early_stopping=True)
    model.fit(
        X,
        table["target"],
        table["weight"],
        X_val=table[list(X.columns)],
        y_val=table["target"],
        sample_weight_val=table["weight"],
    )
    local = table.compute()
    expected = model.score(local, local["target"], local["weight"])
    assert expected > 0.95
    assert model.validation_score_[-1] == pytest.approx(model.train_score_[-1])
    assert model.score(X, table["target"], table["weight"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "estimator",
    [
        GradientBoostingClassifier,
        fasttrees.DecisionTreeClassifier,
        fasttrees.RandomForestRegressor,
        fasttrees.BARTRegressor,
        fasttrees.BARTClassifier,
    ],
)
def test_every_fit_method_aligns_rows(client, parquet_tables, estimator):
    table = SHUFFLING_OPERATIONS["merge"](*parquet_tables)
    y = table["target"] > 0 if is_classifier(estimator()) else table["target"]
    model = make_estimator(estimator, n_estimators=4, learning_rate=0.8, max_depth=4)
    model.fit(table[["signal", "discount"]], y)
    assert model.score(table[["signal", "discount"]], y) > 0.9


def test_groups_follow_their_rows(client, parquet_tables):
    table = SHUFFLING_OPERATIONS["merge"](*parquet_tables)
    # The target is noise per customer, so only a split that ignores the groups can predict it.
    model = GradientBoostingRegressor(n_estimators=2, learning_rate=1.0, early_stopping=True)
    model.fit(table[["customer"]], table["discount"], groups=table["customer"])
    assert model.validation_score_[-1] < 0.8 * model.validation_score_[0]


def test_separately_persisted_columns_raise(client, parquet_tables):
    table = SHUFFLING_OPERATIONS["merge"](*parquet_tables)
    model = make_small_booster()
    with pytest.raises(ValueError, match="X and y cannot be aligned"):
        model.fit(table[["signal"]].persist(), table["target"].persist())

    table = table.persist()
    X = table[["signal"]]
    for y in [
        table["target"].persist(),
        table["target"].to_dask_array(),
        table["target"].compute(),
    ]:
        assert model.fit(X, y).score(X, y) > 0.95


def test_fit_matches_separately_indexed_tables(client, parquet_tables):
    orders, _ = parquet_tables
    X = orders[["order", "signal"]].set_index("order")
    y = orders[["order", "target"]].set_index("order")["target"]
    model = make_small_booster()
    assert model.fit(X, y).score(X, y) > 0.95


def test_predictions_can_be_assigned_to_a_shuffled_table(client, parquet_tables):
    table = SHUFFLING_OPERATIONS["merge"](*parquet_tables)
    local = table.compute()
    model = make_estimator(fasttrees.BARTRegressor).fit(local[["signal"]], local["target"])
    X = table[["signal"]]
    intervals = model.predict_interval(X, sample_weight=table["weight"] + 1)
    result = table.assign(prediction=model.predict(X), lower=intervals[0]).compute()
    assert_array_equal(result["prediction"], model.predict(result))
    expected = model.predict_interval(result, sample_weight=result["weight"] + 1)
    assert_array_equal(result["lower"], expected[:, 0])
