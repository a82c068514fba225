"""Low-density input is binned to a sparse matrix, and gives the model of its dense equivalent."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasttrees
from fasttrees import Dataset, GradientBoostingRegressor
from fasttrees.data.binning import binned_matrix
from fasttrees.data.binning.binned_matrix import SparseBinnedMatrix
from tests.data.readers import get_row_bins
from tests.helpers import assert_same_model, fit_estimator, make_class_labels, predict_scores

RANDOM_GENERATORS = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def make_word_counts(rng, n_rows=1500, n_columns=400):
    """Return a dense matrix with Zipf column densities and some negative or NaN entries, and y."""
    densities = 0.35 / np.arange(1, n_columns + 1)
    is_nonzero = rng.random((n_rows, n_columns)) < densities
    X = is_nonzero * rng.choice([1, 1, 2, 3, -1, np.nan], (n_rows, 1))
    X[np.isnan(X) & (rng.random(X.shape) > densities)] = 0
    signal = np.nan_to_num(X, nan=2) @ rng.normal(size=n_columns) + rng.normal(size=n_rows) / 9
    return X, signal


@pytest.mark.bounds_checked
def test_sparse_input_gives_the_dense_model(representative_estimator):
    X, signal = make_word_counts(np.random.default_rng(0))
    dense_model = fit_estimator(representative_estimator, X, signal)
    sparse_model = fit_estimator(representative_estimator, sparse.csc_array(X), signal)
    assert_same_model(sparse_model, dense_model)
    expected = predict_scores(dense_model, X)
    assert_array_equal(predict_scores(sparse_model, sparse.csr_array(X)), expected)

    dataset = Dataset(sparse.csr_array(X))
    assert isinstance(dataset.bins, SparseBinnedMatrix)
    model = fit_estimator(representative_estimator, dataset, signal)
    assert_array_equal(predict_scores(model, dataset[::3]), predict_scores(model, X[::3]))


@pytest.mark.bounds_checked
@settings(max_examples=25)
@given(RANDOM_GENERATORS, st.sampled_from([None, 2, 5]), st.sampled_from([1, 2]))
def test_sparse_and_dense_histograms_give_the_same_forest(rng, n_classes, n_outputs):
    X, signal = make_word_counts(rng, 600)
    y = np.c_[signal, signal**2][:, :n_outputs]
    family = rng.choice(["RandomForest", "ExtraTrees"])
    if n_classes is None:
        estimator = getattr(fasttrees, f"{family}Regressor")
    else:
        estimator = getattr(fasttrees, f"{family}Classifier")
        y = make_class_labels(y, n_classes)
    model = estimator(n_estimators=2, max_features=rng.choice([0.05, 1.0]))
    weights = rng.integers(1, 4, 600)
    sparse_trees = model.fit(sparse.csr_array(X), y, weights).ensemble_._trees
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binned_matrix, "MAX_SPARSE_DENSITY", 0)
        assert not isinstance(Dataset(sparse.csr_array(X)).bins, SparseBinnedMatrix)
        dense_trees = model.fit(X, y, weights).ensemble_._trees
    for name, expected in dense_trees.to_dict().items():
        assert_allclose(getattr(sparse_trees, name), expected, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.bounds_checked
@pytest.mark.signature_checked
@settings(max_examples=15)
@given(RANDOM_GENERATORS, st.booleans())
def test_boosting_with_validation_offset_and_warm_start(rng, is_validation_sparse):
    X, y = make_word_counts(rng)
    X[:, 5] = np.nan_to_num(X[:, 5])
    weights = rng.integers(0, 3, 1200)

    def fit_booster(convert):
        X_val = convert(X[1200:]) if is_validation_sparse else X[1200:]
        model = GradientBoostingRegressor(offset=5, warm_start=True, early_stopping=False)
        for n_estimators in (3, 6):
            model.set_params(n_estimators=n_estimators)
            model.fit(convert(X[:1200]), y[:1200], weights, X_val=X_val, y_val=y[1200:])
        return model

    dense_model = fit_booster(np.asarray)
    sparse_model = fit_booster(sparse.csr_array)
    assert_same_model(sparse_model, dense_model)
    assert_array_equal(sparse_model.validation_score_, dense_model.validation_score_)


@pytest.mark.bounds_checked
def test_sparse_batches_give_sparse_bins():
    X, _ = make_word_counts(np.random.default_rng(0))
    matrix = sparse.csr_array(X)
    dataset = Dataset.from_batches(lambda: (matrix[:900], X[900:901], matrix[901:]))
    assert isinstance(dataset.bins, SparseBinnedMatrix)
    assert_array_equal(get_row_bins(dataset), get_row_bins(Dataset(X)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator", [fasttrees.GradientBoostingClassifier, fasttrees.RandomForestClassifier]
)
def test_matrix_too_large_to_densify(estimator):
    n_rows = 2_000_000
    rows = np.arange(0, n_rows, 50)
    X = sparse.csr_array((np.ones(len(rows)), (rows, rows % 3)), (n_rows, 5000))
    y = X.sum(axis=1) > 0
    model = estimator(n_estimators=2, max_features=1.0).fit(X, y)
    probabilities = model.predict_proba(X[:100])[:, 1]
    assert probabilities[y[:100]].min() > 2 * probabilities[~y[:100]].max()


def make_sparse_matrix(n_columns, density):
    return sparse.random_array((1000, n_columns), density=density, random_state=0, format="csr")


@pytest.fixture
def low_size_limit(monkeypatch):
    """Lower the limit on densified entries, and fail the test if thresholds are fitted."""
    for module in ("dataset_builder", "binning.binned_matrix"):
        monkeypatch.setattr(f"fasttrees.data.{module}.MAX_DENSIFIED_ENTRIES", 5000)
    monkeypatch.setattr(
        "fasttrees.data.dataset_builder.fit_bin_mapper",
        lambda *_: pytest.fail("the bin mapper was fitted"),
    )


@pytest.mark.usefixtures("low_size_limit")
@pytest.mark.parametrize(
    ("n_columns", "density", "params"),
    [(100, 0.001, {}), (300, 0.02, {}), (300, 0.001, {"categorical_features": [0]})],
)
def test_size_limit_is_checked_before_binning(n_columns, density, params):
    X = make_sparse_matrix(n_columns, density)
    with pytest.raises(ValueError, match="limit is 5,000"):
        Dataset(X, **params)
    with pytest.raises(ValueError, match=r"Batch 1.*limit is 5,000"):
        Dataset.from_batches(lambda: [X, X], **params)


@pytest.mark.usefixtures("low_size_limit")
def test_size_limit_is_checked_before_binning_with_over_255_bins():
    X = sparse.hstack([make_sparse_matrix(1, 1), make_sparse_matrix(300, 0.001)])
    with pytest.raises(ValueError, match="limit is 5,000"):
        Dataset(X, max_bins=300)


@pytest.mark.usefixtures("low_size_limit")
def test_size_limit_is_checked_before_binning_for_bart():
    with pytest.raises(ValueError, match="limit is 5,000"):
        fasttrees.BARTRegressor().fit(make_sparse_matrix(300, 0.001), np.arange(1000.0))
