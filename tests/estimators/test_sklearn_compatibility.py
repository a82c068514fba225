"""scikit-learn's estimator checks, meta-estimators and inspection tools."""

import pandas as pd
import polars as pl
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fasttrees import DecisionTreeClassifier, RandomForestRegressor
from tests.helpers import (
    ESTIMATORS,
    is_bart,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    make_target,
)

# The estimators for which integer weights are not equivalent to repeated rows, with the reason.
# test_sample_weights.py tests boosting and forests with these causes disabled.
BOOTSTRAP_REASON = "the bootstrap samples rows uniformly, regardless of their weights"
WEIGHT_EQUIVALENCE_FAILURES = {
    "GradientBoostingClassifier": "leaf sizes and sampling count rows, and gradients are float32",
    "BaggingRegressor": BOOTSTRAP_REASON,
    "BaggingClassifier": BOOTSTRAP_REASON,
    "RandomForestRegressor": BOOTSTRAP_REASON,
    "RandomForestClassifier": BOOTSTRAP_REASON,
    "BARTRegressor": "weights are inverse variances, not frequencies",
}


def get_expected_failed_checks(model):
    reason = WEIGHT_EQUIVALENCE_FAILURES.get(type(model).__name__)
    if reason is None:
        return {}
    return {
        "check_sample_weight_equivalence_on_dense_data": reason,
        "check_sample_weight_equivalence_on_sparse_data": reason,
    }


QUICKLY_CHECKED = [DecisionTreeClassifier, RandomForestRegressor]


@parametrize_with_checks(
    [make_estimator(cls) for cls in QUICKLY_CHECKED],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [make_estimator(cls) for cls in ESTIMATORS if cls not in QUICKLY_CHECKED],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_checks_of_the_other_estimators(estimator, check):
    check(estimator)


# BART is excluded because its default of 12,000 sweeps is too slow for about 100 fits.
@pytest.mark.slow
@parametrize_with_checks(
    [cls() for cls in ESTIMATORS if not is_bart(cls)],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_checks_with_default_params(estimator, check):
    check(estimator)


def test_pipeline(estimator):
    X, signal = make_regression_data()
    y = make_target(estimator, signal)
    pipeline = make_pipeline(StandardScaler(), make_estimator(estimator))
    assert pipeline.fit(X, y).score(X, y) >= 0.9


@pytest.mark.slow
def test_cross_validation_and_grid_search(representative_estimator):
    frame, signal = make_mixed_frame()
    y = make_target(representative_estimator, signal)
    model = make_estimator(representative_estimator)
    assert cross_val_score(model, frame, y, cv=3).min() > 0.7
    name = "k" if is_bart(representative_estimator) else "min_samples_leaf"
    search = GridSearchCV(model, {name: [500, 2]}, cv=3).fit(frame, y)
    assert search.best_params_ == {name: 2}


def test_calibration(classifier):
    frame, signal = make_mixed_frame()
    y = make_target(classifier, signal)
    calibrated = CalibratedClassifierCV(make_estimator(classifier), cv=3).fit(frame, y)
    assert calibrated.score(frame, y) > 0.85


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_permutation_importance(representative_estimator, convert):
    frame, signal = make_mixed_frame()
    X = convert(frame.drop(columns="day"))
    y = make_target(representative_estimator, signal)
    model = make_estimator(representative_estimator).fit(X, y)
    result = permutation_importance(model, X, y, n_repeats=1, random_state=0)
    assert result.importances_mean.min() > 0
