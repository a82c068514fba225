"""One interface to the two consumers of user input: `Dataset` and the estimators.

The tests of input handling are written against this interface. They run through `Dataset` in the
quick suite, and through every estimator in the slow suite. Both readers pass `params` to their
consumer; `estimator_params` applies only to estimators.
"""

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal

from fasttrees import Dataset
from fasttrees.data.binning.binned_matrix import build_binned_matrix, to_dense_bins
from fasttrees.data.schema.encoding import encode_input
from tests.helpers import assert_same_model, assert_separates, fit_estimator, predict_scores


def get_row_bins(dataset):
    """Return the bin indices, with shape (n_rows, n_bin_columns)."""
    return to_dense_bins(dataset.bins)[:, : len(dataset)].T


def assert_same_dataset(first, second):
    assert first.is_binned_with(second.schema, second.bin_mapper)
    assert_array_equal(get_row_bins(first), get_row_bins(second))
    assert_array_equal(first.y, second.y)
    assert_array_equal(first.sample_weight, second.sample_weight)
    assert first.exact_values.keys() == second.exact_values.keys()
    for feature_index, values in first.exact_values.items():
        assert_array_equal(values, second.exact_values[feature_index])


def is_record_input(X):
    """Return whether X is a list of dicts, or one row as a dict of scalars or a Series."""
    if isinstance(X, list):
        return isinstance(X[0], dict)
    if isinstance(X, dict):
        return all(map(pd.api.types.is_scalar, X.values()))
    return isinstance(X, pd.Series)


class DatasetReader:
    """Builds a `Dataset` from X, and transforms new rows to their bin indices."""

    def __init__(self, X, signal, *, handle_unknown="missing", estimator_params=None, **params):
        self.dataset = Dataset(X, np.asarray(signal, float), **params)
        self.schema = self.dataset.schema
        self.handle_unknown = handle_unknown

    def transform(self, X):
        if not is_record_input(X):
            dataset = Dataset(X, reference=self.dataset, handle_unknown=self.handle_unknown)
            return get_row_bins(dataset)
        # Dataset does not accept records, so encode them as predict does.
        matrix = encode_input(self.schema, X, allow_unknown=self.handle_unknown == "missing")
        bins = build_binned_matrix(matrix, self.dataset.bin_mapper, n_threads=1)
        return to_dense_bins(bins)[:, : matrix.n_rows].T

    def assert_equals(self, other):
        assert_same_dataset(self.dataset, other.dataset)

    def assert_separates(self, X, is_high):
        """Assert that no row in the mask `is_high` has the same bins as a row outside it."""
        bins = self.transform(X)
        is_high = np.asarray(is_high, bool)
        assert set(map(bytes, bins[is_high])).isdisjoint(map(bytes, bins[~is_high]))


class EstimatorReader:
    """Fits an estimator to X, and transforms new rows to their predictions."""

    def __init__(self, estimator, X, signal, *, estimator_params=None, **params):
        self.model = fit_estimator(estimator, X, signal, **params, **estimator_params or {})
        self.schema = self.model.schema_

    def transform(self, X):
        return predict_scores(self.model, X)

    def assert_equals(self, other):
        assert self.schema == other.schema
        assert_same_model(self.model, other.model)

    def assert_separates(self, X, is_high):
        assert_separates(self.model, X, is_high)
