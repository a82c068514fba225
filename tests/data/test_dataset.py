"""Dataset: row selection, references, and use in place of X."""

import gc
import pickle

import joblib
import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.model_selection import KFold, cross_val_score

from fasttrees import Dataset, GradientBoostingRegressor
from tests.data.readers import assert_same_dataset
from tests.helpers import (
    assert_same_model,
    fit_estimator,
    get_family,
    get_supported_weights,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    make_target,
    predict_scores,
)

pytestmark = pytest.mark.signature_checked


@pytest.mark.parametrize("max_bins", ["auto", 16, 600])
def test_dataset_gives_the_model_and_predictions_of_its_frame(representative_estimator, max_bins):
    estimator = representative_estimator
    frame, signal = make_mixed_frame()
    weights = get_supported_weights(estimator, np.arange(600) % 3)
    dataset = Dataset(
        frame, make_target(estimator, signal), sample_weight=weights, max_bins=max_bins
    )
    model = make_estimator(estimator).fit(pickle.loads(pickle.dumps(dataset)))
    expected = fit_estimator(estimator, frame, signal, weights, max_bins=dataset.max_bins)
    # A single tree fitted on unbinned values moves each threshold to the midpoint within its node.
    ignored_array = "threshold" if get_family(estimator) == "DecisionTree" else ""
    assert_same_model(model, expected, ignored_array)
    weighted_rows = frame[np.arange(600) % 3 > 0]
    assert_array_equal(
        predict_scores(model, weighted_rows), predict_scores(expected, weighted_rows)
    )
    assert_array_equal(predict_scores(model, dataset), predict_scores(model, frame))


def test_row_selection_keeps_the_bins():
    frame, y = make_mixed_frame()
    dataset = Dataset(frame, y)
    assert dataset.shape == (600, 5)
    assert len(dataset) == 600
    assert dataset[5:15].shape == (10, 5)
    mask = np.arange(600) % 3 > 0
    expected = Dataset(frame[mask], y[mask], reference=dataset)
    assert_same_dataset(dataset[mask], expected)
    assert_same_dataset(dataset[np.flatnonzero(mask)], expected)


def test_fit_on_selected_rows(representative_estimator):
    frame, signal = make_mixed_frame()
    y = make_target(representative_estimator, signal)
    dataset = Dataset(frame, y)
    mask = np.arange(600) % 3 > 0
    subset = Dataset(frame[mask], y[mask], reference=dataset)
    expected = make_estimator(representative_estimator).fit(subset)
    model = make_estimator(representative_estimator)
    assert_same_model(model.fit(dataset[mask]), expected)
    assert_same_model(model.fit(dataset[np.flatnonzero(mask)]), expected)
    if get_supported_weights(representative_estimator, mask) is not None:
        assert_same_model(model.fit(dataset, sample_weight=mask), expected)
    assert cross_val_score(model, dataset, cv=KFold(3)).min() > 0.7


def test_bins_are_independent_of_y():
    X, y = make_regression_data()
    assert_array_equal(Dataset(X, y).bins, Dataset(X).bins)


def test_dataset_copies_its_arguments():
    X, y = make_regression_data()
    dataset = Dataset(X, y)
    expected = GradientBoostingRegressor().fit(X, y)
    X[:] = 0
    y[:] = 0
    assert_same_model(GradientBoostingRegressor().fit(dataset), expected)


CONFLICTING_PARAMS = {"max_bins": 64, "categorical_features": [0]}


def test_params_that_conflict_with_the_reference_raise():
    X, _ = make_regression_data()
    reference = Dataset(X, max_bins=32)
    for name, value in CONFLICTING_PARAMS.items():
        with pytest.raises(ValueError, match=name):
            Dataset(X, reference=reference, **{name: value})


def test_estimator_params_that_conflict_with_the_dataset_raise(estimator):
    X, signal = make_regression_data()
    dataset = Dataset(X, make_target(estimator, signal), max_bins=32)
    assert make_estimator(estimator, max_bins=32).fit(dataset).resolved_params_["max_bins"] == 32
    for name, value in CONFLICTING_PARAMS.items():
        with pytest.raises(ValueError, match=name):
            make_estimator(estimator, **{name: value}).fit(dataset)


def test_prediction_and_validation_require_the_training_bins():
    X, y = make_regression_data()
    training = Dataset(X[:300], y[:300])
    validation = Dataset(X[300:], y[300:], reference=training)
    model = GradientBoostingRegressor().fit(training, X_val=validation)
    expected = GradientBoostingRegressor().fit(training, X_val=X[300:], y_val=y[300:])
    assert_same_model(model, expected)
    without_reference = Dataset(X[300:], y[300:])
    with pytest.raises(ValueError, match="reference="):
        model.predict(without_reference)
    with pytest.raises(ValueError, match="reference="):
        model.fit(training, X_val=without_reference)


def count_kernel_signatures():
    dispatchers = [item for item in gc.get_objects() if issubclass(type(item), Dispatcher)]
    return sum(len(dispatcher.signatures) for dispatcher in dispatchers)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_read_only_dataset_compiles_nothing(representative_estimator, is_sparse, tmp_path):
    X, signal = make_mixed_frame()
    if is_sparse:
        X = sparse.random_array((600, 300), density=0.005, random_state=0)
    weights = get_supported_weights(representative_estimator, 1.0 + np.arange(600) % 3)
    dataset = Dataset(X, make_target(representative_estimator, signal), sample_weight=weights)
    expected = make_estimator(representative_estimator).fit(dataset)
    expected_scores = predict_scores(expected, dataset)
    joblib.dump(dataset, tmp_path / "dataset")
    read_only = joblib.load(tmp_path / "dataset", mmap_mode="r")

    n_signatures = count_kernel_signatures()
    model = make_estimator(representative_estimator).fit(read_only)
    assert_same_model(model, expected)
    for other in (read_only, read_only[:], Dataset(X, reference=read_only)):
        assert_array_equal(predict_scores(model, other), expected_scores)
    assert count_kernel_signatures() == n_signatures
