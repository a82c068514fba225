"""Random inputs, parameters and corrupted files give a valid model or an explicit error.

The environment variable FUZZ_CASES sets the number of fits, and of corrupted files.
"""

import os
import random
import re
import traceback
import zlib

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import is_classifier

import fasttrees
from fasttrees import explain
from tests.helpers import (
    ESTIMATORS,
    REPOSITORY_ROOT,
    fit_estimator,
    get_supported_weights,
    make_mixed_frame,
)
from tests.integration.model_files import SAVED_MODEL_DIRECTORY, join_model_file, split_model_file

pytestmark = pytest.mark.bounds_checked

N_CASES = int(os.environ.get("FUZZ_CASES", 240))
N_SHARDS = 4
# Without these minimums, the tests would pass if fit or load rejected every input.
# With 240 cases, the shards fit 67% to 75% of the inputs, and load 33% to 58% of the files.
MIN_FITTED_FRACTION = 0.5
MIN_LOADED_FRACTION = 0.2

EXTREME_FLOATS = [0.0, -0.0, 1.0, 5e-324, 1e308, -1e308, np.inf, -np.inf, np.nan]
EXTREME_INTEGERS = [-2, -1, 0, 1, 2, 255, 2**31 - 1]
HEADER_SCALARS = [None, True, -1, 0, 1, 3, 2**31, 2**70, 0.5, np.nan, "", "x"]
HEADER_VALUES = [*HEADER_SCALARS, [], [0], [[]], {}, {"items": 1}]
PARAM_CANDIDATES = {
    "max_bins": [2, 3, 255, 256, 700],
    "max_depth": [1, 3, 10**12],
    "max_leaf_nodes": [2, 5, 70, 300, None, 10**12],
    "min_samples_leaf": [1, 2, 30, 10**12],
    "min_samples_split": [2, 0.5, 1.0],
    "min_weight_fraction_leaf": [0.1, 0.5],
    "min_impurity_decrease": [1e-3, 1e300],
    "max_features": [1, 0.3, "sqrt", "log2", None, 10**12],
    "criterion": ["entropy", "gain_ratio", "misclassification", "poisson"],
    "splitter": ["random"],
    "ccp_alpha": [1e-3, 1e300],
    "pruning": [
        "cost_complexity",
        "error_complexity",
        "reduced_error",
        "error_based",
        "minimum_error",
    ],
    "cv": [2, 50],
    "one_se": [True],
    "class_weight": ["balanced", "balanced_subsample"],
    "bootstrap": [True, False],
    "max_samples": [1, 0.5],
    "oob_score": [True],
    "keep_quantiles": [True],
    "voting": ["hard"],
    "loss": ["absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie"],
    "quantile": [1e-9, [0.1, 0.9]],
    "learning_rate": [1e-300, 1.0],
    "subsample": [1e-9, 0.3, 1.0],
    "sampling": ["uniform"],
    "split_noise": [0, 10],
    "l2_regularization": [0, 1e300],
    "min_split_gain": [1e300],
    "early_stopping": [True],
    "validation_fraction": [1e-9, 0.99],
    "interaction_cst": ["pairwise", [[0]]],
    "monotonic_cst": [{0: 1}, {0: -1}],
    "categorical_features": [[0]],
    "init": ["greedy"],
    "sparse": [True],
    "alpha": [1e-9, 1 - 1e-9],
    "beta": [0, 1e9],
    "k": [1e-9, 1e9],
    "sigma_df": [1e-9, 1e9],
    "n_jobs": [1, -1],
}
SIZE_PARAMS = {"n_estimators": 3, "n_burn": 4, "n_draws": 4, "n_chains": 2, "thin": 1}


def run_cases(check_case, shard, *arguments):
    """Call `check_case` for each seed of `shard`, and return the fraction that returned True."""
    results = []
    for seed in range(shard, N_CASES, N_SHARDS):
        try:
            results.append(check_case(seed, *arguments))
        except Exception as error:
            error.add_note(f"seed={seed}")
            raise
    return np.mean(results)


def is_validation_error(error):
    """Return whether `error` is a TypeError or ValueError from a raise statement in fasttrees."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_in_package = frame.filename.startswith(str(REPOSITORY_ROOT / "fasttrees"))
    return isinstance(error, TypeError | ValueError) and is_in_package and "raise" in frame.line


def predict_all_outputs(model, X):
    return np.hstack(model.predict_proba(X)) if is_classifier(model) else model.predict(X)


def generate_column(rng, n_rows, numeric_only):
    n_values = rng.choice([1, 2, 9, 40, 300, 10**6])
    codes = rng.integers(n_values, size=n_rows)
    generators = [
        lambda: codes.astype(float),
        lambda: rng.normal(size=n_rows) * 10.0 ** rng.integers(-300, 300),
        lambda: rng.choice(EXTREME_FLOATS, n_rows),
        lambda: np.where(rng.random(n_rows) < 0.05, codes, 0.0),
    ]
    if not numeric_only:
        generators += [
            lambda: np.array([f"category {code}" for code in codes], object),
            lambda: pd.Categorical(codes, ordered=rng.random() < 0.5),
            lambda: pd.to_datetime(codes, unit="h"),
            lambda: codes % 2 == 0,
        ]
    column = pd.Series(rng.choice(generators)())
    return column.mask(rng.random(n_rows) < rng.choice([0, 0, 0.2, 1]))


def generate_features(rng):
    n_rows = rng.choice([1, 2, 3, 17, 64, 257, 600, 5000], p=[0.14] * 7 + [0.02])
    container = rng.choice(["array", "sparse", "very sparse", "pandas", "pandas", "Polars"])
    if container == "very sparse":
        return sparse.random_array((n_rows, 210), density=0.008, format="csr", random_state=rng)
    n_columns = rng.choice([1, 2, 5, 35])
    numeric_only = container in ("array", "sparse")
    frame = pd.DataFrame(
        {f"c{index}": generate_column(rng, n_rows, numeric_only) for index in range(n_columns)}
    )
    converters = {"array": np.asarray, "sparse": sparse.csr_array, "Polars": pl.from_pandas}
    return converters.get(container, pd.DataFrame)(frame)


def generate_params(rng, estimator):
    defaults = estimator().get_params()
    params = {name: value for name, value in SIZE_PARAMS.items() if name in defaults}
    for name, candidates in PARAM_CANDIDATES.items():
        if name in defaults and rng.random() < 0.2:
            params[name] = candidates[rng.integers(len(candidates))]
    return params


def generate_targets(rng, estimator, n_rows):
    """Return y, and sometimes sample_weight, as keyword arguments of fit."""
    shape = (n_rows, 2) if rng.random() < 0.1 else n_rows
    y = rng.integers(rng.choice([1, 2, 2, 3, 30]), size=shape)
    if not is_classifier(estimator()):
        y = y * rng.choice([1, 1e-90, 1e90]) + rng.choice([0, 1, 1e9]) * rng.random(shape)
    weights = get_supported_weights(estimator, rng.choice([0, 1e-6, 1, 1e6], n_rows))
    if rng.random() < 0.3 and weights is not None:
        return {"y": y, "sample_weight": weights}
    return {"y": y}


def check_random_fit(seed, path):
    """Fit and check a random model. Return False if fit rejected the input."""
    rng = np.random.default_rng(seed)
    estimator = rng.choice(ESTIMATORS)
    X = generate_features(rng)
    model = estimator(**generate_params(rng, estimator))
    targets = generate_targets(rng, estimator, X.shape[0])
    try:
        model.fit(X, **targets)
    except Exception as error:
        if not is_validation_error(error):
            raise
        return False

    predictions = predict_all_outputs(model, X)
    raw_predictions = model.ensemble_.predict_raw(X)
    assert np.isfinite(predictions).all()
    assert_array_equal(model.ensemble_.predict_raw(X[:1]), raw_predictions[:1])
    assert_array_equal(model.apply(X[:1]), model.apply(X)[:1])
    explanation = explain.shap_values(model, X[:5])
    shap_totals = explanation.values.sum(axis=1) + explanation.base_values
    scale = np.abs(model.ensemble_._trees.value).max() + np.abs(raw_predictions).max()
    assert_allclose(shap_totals, raw_predictions[:5], atol=1e-9 * scale)
    assert explain.export_text(model)
    assert not np.isnan(model.feature_importances_).any()
    model.save(path)
    assert_array_equal(predict_all_outputs(fasttrees.load(path), X), predictions)
    return True


def test_every_candidate_param_exists():
    param_names = {name for estimator in ESTIMATORS for name in estimator().get_params()}
    assert PARAM_CANDIDATES.keys() | SIZE_PARAMS.keys() <= param_names


@pytest.mark.parametrize("shard", range(N_SHARDS))
def test_random_inputs_and_params(shard, tmp_path):
    assert run_cases(check_random_fit, shard, tmp_path / "model") >= MIN_FITTED_FRACTION


def iter_json_entries(container):
    """Yield (container, key) for every value nested in a JSON object or array."""
    keys = container if isinstance(container, dict) else range(len(container))
    for key in keys:
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iter_json_entries(container[key])


def corrupt_model_file(content, rng):
    """Replace one value of the header or of an array, and recompute the checksum."""
    prefix, header, blocks = split_model_file(content)
    if rng.random() < 0.5:
        descriptors = header["arrays"]
        index = rng.choice([i for i, (_, _, shape, _) in enumerate(descriptors) if all(shape)])
        name, dtype, shape, _ = descriptors[index]
        array = np.frombuffer(zlib.decompress(blocks[index]), dtype).copy()
        candidates = EXTREME_FLOATS if array.dtype == float else EXTREME_INTEGERS
        value = np.array(rng.choice(candidates)).astype(dtype)
        array[rng.randrange(len(array))] = value
        blocks[index] = zlib.compress(array.tobytes())
        descriptors[index] = [name, dtype, shape, len(blocks[index])]
    else:
        section = rng.choice([header, {"fitted": header["fitted"]}])
        container, key = rng.choice(list(iter_json_entries(section)))
        container[key] = rng.choice(HEADER_VALUES)
        if rng.random() < 0.1:
            del container[key]
    return join_model_file(prefix, header, blocks)


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    """The contents of model files that together have every optional section."""
    path = tmp_path_factory.mktemp("valid_files") / "model"
    frame, signal = make_mixed_frame(80)
    configurations = [
        (fasttrees.RandomForestRegressor, {"keep_quantiles": True, "oob_score": True}),
        (fasttrees.DecisionTreeRegressor, {"pruning": "cost_complexity"}),
        (fasttrees.GradientBoostingRegressor, {"loss": "quantile", "quantile": [0.1, 0.9]}),
        (fasttrees.BARTClassifier, {"n_burn": 10, "n_draws": 4}),
    ]
    contents = []
    for estimator, params in configurations:
        weights = get_supported_weights(estimator, np.arange(80) % 9)
        fit_estimator(estimator, frame, signal, weights, n_estimators=3, **params).save(path)
        contents.append(path.read_bytes())
    saved_paths = sorted(SAVED_MODEL_DIRECTORY.glob("*.fasttrees"))
    return contents + [saved_path.read_bytes() for saved_path in saved_paths]


def make_prediction_input(schema, n_rows):
    columns = {}
    for feature in schema:
        if feature.levels:
            columns[feature.name] = [feature.levels[0]] * n_rows
        else:
            columns[feature.name] = [1.0 if feature.kind == "number" else None] * n_rows
    return columns


@np.errstate(over="ignore")  # A corrupted leaf value may overflow to infinity, which is valid.
def check_loaded_model(model, path):
    """Check the model's methods, and return the names of the optional ones that it supports."""
    X = make_prediction_input(model.schema_, 20)
    assert not np.isnan(predict_all_outputs(model, X)).any()
    assert len(model.predict(X)) == len(model.apply(X)) == 20
    assert not np.isnan(explain.shap_values(model, X).values).any()
    assert explain.export_text(model)
    assert str(model.summary())
    model.save(path)

    checked_names = set()
    for name in ("oob_prediction_", "oob_decision_function_"):
        if hasattr(model, name):
            assert len(getattr(model, name))
            checked_names.add(name)
    if hasattr(model, "predict_quantiles"):
        try:
            quantiles = model.predict_quantiles(X, [0.5])
        except ValueError as error:
            if "keep_quantiles" not in str(error):
                raise
        else:
            assert not np.isnan(quantiles).any()
            assert not np.isnan(model.predict_interval(X)).any()
            checked_names.add("predict_quantiles")
    return checked_names


def check_corrupted_file(seed, valid_files, path):
    """Load and check a corrupted file. Return False if load rejected it."""
    rng = random.Random(seed)
    path.write_bytes(corrupt_model_file(rng.choice(valid_files), rng))
    try:
        model = fasttrees.load(path)
    except ValueError as error:
        if not re.search("is damaged|limit is", str(error)):
            raise
        return False
    check_loaded_model(model, path)
    return True


def test_valid_files_reach_the_optional_checks(valid_files, tmp_path):
    path = tmp_path / "model"
    checked_names = set()
    for content in valid_files:
        path.write_bytes(content)
        checked_names |= check_loaded_model(fasttrees.load(path), path)
    assert checked_names >= {"oob_prediction_", "predict_quantiles"}


@pytest.mark.parametrize("shard", range(N_SHARDS))
def test_corrupted_files(shard, valid_files, tmp_path):
    loaded_fraction = run_cases(check_corrupted_file, shard, valid_files, tmp_path / "model")
    assert loaded_fraction >= MIN_LOADED_FRACTION
