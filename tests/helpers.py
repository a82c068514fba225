"""Estimator lists, data generators and assertions shared by all tests.

A family added to `FAMILIES` is included in every test that uses the fixtures in conftest.py.
"""

import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal
from sklearn.base import is_classifier
from sklearn.metrics import log_loss, mean_squared_error

import fasttrees

REPOSITORY_ROOT = Path(__file__).parent.parent
SUBPROCESS_TIMEOUT_SECONDS = 1500

FAMILIES = ["GradientBoosting", "DecisionTree", "Bagging", "RandomForest", "ExtraTrees", "BART"]
REGRESSORS = [getattr(fasttrees, f"{family}Regressor") for family in FAMILIES]
CLASSIFIERS = [getattr(fasttrees, f"{family}Classifier") for family in FAMILIES]
ESTIMATORS = REGRESSORS + CLASSIFIERS

BOOSTING_ONLY_PARAMS = {"learning_rate", "subsample", "early_stopping", "l2_regularization"}
TREE_GROWTH_PARAMS = {"max_depth", "max_leaf_nodes", "min_samples_leaf", "max_features"}
# The only parameters that make_estimator omits for each family. Any other unknown parameter raises
# TypeError, and test_common.py checks that no family accepts a parameter listed for it here.
UNSUPPORTED_PARAMS = {
    "GradientBoosting": {"bootstrap", "init"},
    "DecisionTree": BOOSTING_ONLY_PARAMS | {"bootstrap", "init", "n_estimators"},
    "Bagging": BOOSTING_ONLY_PARAMS | {"init"},
    "RandomForest": BOOSTING_ONLY_PARAMS | {"init"},
    "ExtraTrees": BOOSTING_ONLY_PARAMS | {"init"},
    "BART": BOOSTING_ONLY_PARAMS | TREE_GROWTH_PARAMS | {"bootstrap"},
}

SMALL_BART_PARAMS = {"n_estimators": 20, "n_burn": 100, "n_draws": 15, "thin": 2, "n_chains": 2}
# Overrides that shorten a fit. test_common.py also runs every estimator without them.
FAST_PARAMS = {
    "GradientBoosting": {"learning_rate": 0.2},
    "DecisionTree": {},
    "Bagging": {"n_estimators": 10},
    "RandomForest": {"n_estimators": 10},
    "ExtraTrees": {"n_estimators": 10},
    "BART": SMALL_BART_PARAMS,
}

# Disables random sampling, target encoding and the data-dependent size parameters.
DETERMINISTIC_BOOSTER_PARAMS = {
    "n_estimators": 100,
    "max_leaf_nodes": 31,
    "min_samples_leaf": 20,
    "l2_regularization": 0,
    "subsample": 1.0,
    "max_features": 1.0,
    "sampling": "uniform",
    "level_statistics": False,
    "calendar_features": False,
}


def get_family(estimator):
    """Return the entry of `FAMILIES` for an estimator class."""
    return estimator.__name__.removesuffix("Regressor").removesuffix("Classifier")


def is_bart(estimator):
    """Return whether the estimator class samples trees from a posterior distribution."""
    return get_family(estimator) == "BART"


def get_supported_weights(estimator, weights):
    """Return `weights`, or None if the estimator class has no sample_weight argument."""
    return None if estimator is fasttrees.BARTClassifier else weights


def make_estimator(estimator, **params):
    """Instantiate `estimator` with `FAST_PARAMS` and `params`, less its `UNSUPPORTED_PARAMS`."""
    family = get_family(estimator)
    supported_params = {
        name: value for name, value in params.items() if name not in UNSUPPORTED_PARAMS[family]
    }
    return estimator(**FAST_PARAMS[family] | supported_params)


def make_deterministic_booster(booster, **params):
    return booster(**DETERMINISTIC_BOOSTER_PARAMS | params)


def make_target(estimator, signal):
    """Return `signal` for a regressor, and the labels `signal > mean` for a classifier."""
    signal = np.asarray(signal, float)
    if is_classifier(estimator()):
        return (signal > signal.mean()).astype(int)
    return signal


def make_class_labels(signal, n_classes):
    """Divide the rows into `n_classes` equal classes by the rank of `signal` in each column."""
    ranks = np.argsort(np.argsort(signal, axis=0), axis=0)
    return ranks * n_classes // len(signal)


def fit_estimator(estimator, X, signal, sample_weight=None, **params):
    """Fit `make_estimator(estimator, **params)` to `make_target(estimator, signal)`."""
    model = make_estimator(estimator, **params)
    y = make_target(estimator, signal)
    if sample_weight is None:
        return model.fit(X, y)
    return model.fit(X, y, sample_weight)


def predict_scores(model, X):
    """Return a regressor's predictions, or a classifier's probabilities of the last class."""
    return model.predict_proba(X)[:, -1] if is_classifier(model) else model.predict(X)


def compute_model_loss(model, X, y, weights=None):
    """Return a classifier's log loss, or a regressor's mean squared error."""
    if is_classifier(model):
        return log_loss(y, model.predict_proba(X), sample_weight=weights)
    return mean_squared_error(y, model.predict(X), sample_weight=weights)


def assert_same_model(first, second, ignored_array=""):
    """Assert that the base scores and all tree arrays except `ignored_array` are equal."""
    assert_array_equal(first.ensemble_.base, second.ensemble_.base)
    for name, array in first.ensemble_._trees.to_dict().items():
        if name != ignored_array:
            assert_array_equal(array, getattr(second.ensemble_._trees, name), err_msg=name)


def assert_separates(model, X, is_high):
    """Assert that every row in the mask `is_high` scores over 0.5 more than every other row."""
    scores = predict_scores(model, X)
    is_high = np.asarray(is_high, bool)
    assert scores[is_high].min() > scores[~is_high].max() + 0.5


def make_regression_data(n_rows=400, n_columns=4, seed=0):
    """Return a standard normal matrix, and a noisy target that depends on its first two columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    return X, X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * rng.normal(size=n_rows)


def make_mixed_frame(n_rows=600):
    """Return a frame with strings, dates and missing values, and a signal of all its columns."""
    rng = np.random.default_rng(0)
    city = rng.choice(np.array(["Zürich", "Oslo", "Lima", "東京", None], object), n_rows)
    price = rng.lognormal(size=n_rows)
    days = rng.integers(0, 90, n_rows)
    frame = pd.DataFrame(
        {
            "city": city,
            "price": np.where(rng.random(n_rows) < 0.1, np.nan, price),
            "items": rng.integers(1, 9, n_rows),
            "member": rng.random(n_rows) < 0.4,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
        }
    )
    city_effect = 2.0 * (city == "Oslo") - (city == "Lima")
    signal = city_effect + np.log(price) + frame["items"] / 4 + frame.member + days / 40
    return frame, signal.values


def make_category_frame(categories):
    """Return a frame with column "c", and a boolean signal whose mean rises with the category.

    Each of `categories`, and then the missing value, has 100 rows.
    """
    values = np.array([*categories, None], object)
    codes = np.repeat(np.arange(len(values)), 100)
    positive_fraction = (codes + 1) / (len(values) + 1)
    signal = np.tile(np.arange(100), len(values)) < 100 * positive_fraction
    return pd.DataFrame({"c": values[codes]}), signal


def append_checksum(content):
    """Append the SHA-256 digest that ends a model file."""
    return bytes(content) + hashlib.sha256(content).digest()


def run_python(code, *arguments, **environment_variables):
    """Run `code` in a subprocess, assert that it exits with status 0, and return its stdout."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    overrides = {name: str(value) for name, value in environment_variables.items()}
    process = subprocess.run(
        command,
        env=os.environ | overrides,
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        encoding="utf-8",
        timeout=SUBPROCESS_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout.strip()
