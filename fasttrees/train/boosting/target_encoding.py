"""Cross-fitted target encodings of categorical features, their pairs and their slopes.

A category is encoded as its Newton step from a pilot model of the other features, shrunk towards
zero. A training row gets the step of the other folds' rows, so that its own target does not leak.
An encoding is created only if the categories differ by more than noise explains.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from fasttrees.data.binning.binned_matrix import decode_feature_bins
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.kernels.binning.layout import LOW_CARDINALITY_THRESHOLD
from fasttrees.kernels.runtime import SINGLE_THREAD
from fasttrees.model.derived_inputs import (
    CategoryPairTable,
    CategoryTable,
    DerivedInput,
    compute_pair_keys,
)
from fasttrees.model.links import EXP
from fasttrees.train.boosting.category_effects import CategoryRows, CrossFit, Signal
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.score_tracker import ScoreTracker
from fasttrees.train.boosting.training_columns import DerivedColumn
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float64Array

MAX_SIGNALS = 10  # more raw scores are replaced by this many random projections
LARGE_COUNT_QUANTILE = 0.9
MIN_Z_SCORE = 3.0
MIN_SLOPE_Z_SCORE = 5.0  # higher, because it is the maximum over several features
MAX_SLOPES = 2  # for each feature and signal
MAX_SLOPE_FEATURES = 64
SLOPE_SEARCH_ROWS = 20_000
MAX_PAIRED_FEATURES = 10
MAX_PAIRS = 24


def find_categorical_features(schema: Schema, min_categories: int) -> list[int]:
    return [
        index
        for index, feature in enumerate(schema)
        if feature.kind is FeatureKind.CATEGORY and len(feature.levels) >= min_categories
    ]


def find_encoded_features(schema: Schema) -> list[int]:
    """Return the categorical features with too many categories for splits alone."""
    return find_categorical_features(schema, LOW_CARDINALITY_THRESHOLD + 1)


def _compute_centered_ranks(values: Float64Array) -> Float64Array:
    """Map `values` monotonically to (-1, 1), and missing values to 0."""
    ranks = stats.rankdata(values, nan_policy="omit")
    return np.nan_to_num(2 * ranks / (np.count_nonzero(ranks == ranks) + 1) - 1)


def compute_signals(data: TrainingData, loss: Loss, raw: Float64Array, seed: int) -> list[Signal]:
    """Return the signals of the training rows at the raw predictions `raw` of all rows."""
    tracker = ScoreTracker(data._replace(init_raw_predictions=raw), loss, raw[0])
    loss.compute_gradients(SINGLE_THREAD, tracker.buffers, tracker.y)
    rows = data.get_training_rows()
    grad_hess = tracker.buffers.grad_hess.reshape(len(loss.outputs), -1, 2)[:, rows]
    gradients = grad_hess[..., 0].astype(np.float64)
    hessians = grad_hess[..., 1].astype(np.float64)
    if loss.scalings[0].quantile is not None:
        # These gradients are only signs. Ranks of the residuals also show a category's scale.
        ranks = [_compute_centered_ranks(row) for row in (data.y[rows].T - raw[rows].T)]
        if data.y.ndim == 1:
            ranks = [ranks[len(ranks) // 2]]
        spreads = [_compute_centered_ranks(np.abs(row)) for row in ranks]
        gradients = -np.array(ranks + spreads) * hessians[0]
        hessians = np.broadcast_to(hessians[0], gradients.shape)
    if loss.link is EXP:
        # Large counts are overdispersed: a row with 100 times the exposure has less than 100 times
        # the information. These are the quasi-likelihood weights of a negative binomial.
        typical_hessians = np.quantile(hessians, LARGE_COUNT_QUANTILE, axis=1, keepdims=True)
        row_weights = typical_hessians / np.maximum(typical_hessians + hessians, 1e-300)
        gradients *= row_weights
        hessians *= row_weights
    if len(gradients) > MAX_SIGNALS:
        projections = np.random.RandomState(seed).normal(size=(MAX_SIGNALS, len(gradients)))
        gradients = np.einsum("ps,sr->pr", projections, gradients)
        hessians = np.einsum("ps,sr->pr", projections**2, hessians)
    return [_center_signal(Signal(*pair)) for pair in zip(gradients, hessians, strict=True)]


def _center_signal(signal: Signal) -> Signal:
    """Remove the step that all rows share, which is no effect of any category."""
    return signal.subtract_steps(-signal.gradients.sum() / max(signal.hessians.sum(), 1e-300))


class _Effect(NamedTuple):
    feature: int
    signal: Signal
    prior_hessian: float


class TargetEncoder:
    """Creates the encodings of one set of training rows.

    `design_effects` has the result of `estimate_design_effect` for each encoded feature.
    """

    def __init__(self, data: TrainingData, signals: list[Signal], seed: int) -> None:
        self._data = data
        self._signals = signals
        self._rows = data.get_training_rows()
        self._partner_ranks: dict[int, Float64Array] = {}
        random_state = np.random.RandomState(seed)
        self._groups = None if data.groups is None else data.groups[self._rows]
        if self._groups is None:
            self._ranks = random_state.permutation(len(self._rows))
        else:
            self._ranks = random_state.permutation(self._groups.max() + 1)[self._groups]
        self._categories = {
            feature: self._index_feature(feature) for feature in find_encoded_features(data.schema)
        }
        self._effects: list[_Effect] = []
        self._z_scores = dict.fromkeys(self._categories, 0.0)
        self._residuals = [self._find_main_effects(signal) for signal in signals]
        for feature, residual in itertools.product(self._categories, self._residuals):
            self._find_slopes(feature, residual)
        self.design_effects = {
            feature: max(map(categories.estimate_design_effect, self._residuals))
            for feature, categories in self._categories.items()
        }

    def _index_feature(self, feature: int) -> CategoryRows:
        codes = np.fmax(self._data.get_column(feature)[self._rows], -1).astype(np.int64) + 1
        n_codes = len(self._data.schema[feature].levels) + 1
        return CategoryRows(codes, n_codes, self._groups, self._ranks)

    def _make_column(self, derived: DerivedInput, fit: CrossFit) -> DerivedColumn:
        if len(self._rows) == len(self._data.y):
            return DerivedColumn(derived, fit.row_values)
        row_values = derived.compute(self._data)
        row_values[self._rows] = fit.row_values
        return DerivedColumn(derived, row_values)

    def _find_main_effects(self, signal: Signal) -> Signal:
        """Record the features' effects in order of strength, and return the remaining signal."""
        tests = {feature: rows.test_effect(signal) for feature, rows in self._categories.items()}
        residual = signal
        for feature in sorted(tests, key=lambda feature: -tests[feature].z_score):
            categories = self._categories[feature]
            test = tests[feature]
            self._z_scores[feature] = max(self._z_scores[feature], test.z_score)
            residual_test = test if residual is signal else categories.test_effect(residual)
            if test.z_score > MIN_Z_SCORE:
                self._effects.append(_Effect(feature, signal, test.prior_hessian))
            elif residual_test.z_score > MIN_Z_SCORE:  # it was masked by the stronger features
                self._effects.append(_Effect(feature, residual, residual_test.prior_hessian))
            if residual_test.z_score > MIN_Z_SCORE:
                fit = categories.fit_steps(residual, residual_test.prior_hessian)
                residual = _center_signal(residual.subtract_steps(fit.row_values))
        return residual

    @functools.cached_property
    def _slope_search(self) -> tuple[slice, list[int], Float64Array]:
        """The rows on which slopes are searched, the candidate features, and their half signs."""
        subset = slice(0, None, 1 + len(self._rows) // SLOPE_SEARCH_ROWS)
        features = [
            index for index in range(len(self._data.schema)) if index not in self._categories
        ]
        features = features[:MAX_SLOPE_FEATURES]
        # Decoded bins, unlike the raw values, are the same for a table and for its Dataset.
        matrix = self._data.dataset._take_features(self._rows[subset]).to_feature_matrix()
        signs = np.empty((matrix.n_rows, len(features)))
        for index, feature in enumerate(features):
            signs[:, index] = np.sign(_compute_centered_ranks(matrix.get_column(feature)))
        return subset, features, signs

    def _find_slopes(self, feature: int, residual: Signal) -> None:
        """Record each category's slope along the features to which categories respond most."""
        subset, partners, signs = self._slope_search
        if not partners:
            return
        categories = self._categories[feature]
        codes = categories.codes[subset]
        gradients = residual.gradients[subset]
        # The statistic of `test_effect` for all partners at once, with each category's sum of
        # squares in place of its hessian.
        indptr = np.arange(len(codes) + 1)
        by_category = sparse.csc_array((gradients, codes, indptr), (categories.n_codes, len(codes)))
        square_sums = np.bincount(codes, gradients**2, categories.n_codes)
        is_used = square_sums > 0
        statistics = ((by_category @ signs)[is_used] ** 2 / square_sums[is_used, None]).sum(axis=0)
        for index in np.argsort(-statistics, kind="stable")[:MAX_SLOPES]:
            ranks = self._get_partner_ranks(partners[index])
            slope = _center_signal(Signal(residual.gradients * ranks, residual.hessians * ranks**2))
            test = categories.test_effect(slope)
            if test.z_score <= MIN_SLOPE_Z_SCORE:
                return
            self._effects.append(_Effect(feature, slope, test.prior_hessian))

    def _get_partner_ranks(self, feature: int) -> Float64Array:
        if feature not in self._partner_ranks:
            data = self._data
            values = decode_feature_bins(data.bins, len(data.y), data.bin_mapper, feature)
            self._partner_ranks[feature] = _compute_centered_ranks(values[self._rows])
        return self._partner_ranks[feature]

    def encode_features(self, is_ordered: bool) -> list[DerivedColumn]:
        """Return the encodings of single features.

        Ordered ones use half as many rows as folds do, but leak nothing beside those of pairs.
        """
        columns = []
        for feature, signal, prior_hessian in self._effects:
            categories = self._categories[feature]
            fit_steps = categories.fit_ordered_steps if is_ordered else categories.fit_steps
            fit = fit_steps(signal, prior_hessian)
            columns.append(self._make_column(CategoryTable(feature, fit.category_values), fit))
        return columns

    def encode_counts(self) -> list[DerivedColumn]:
        """Return the row count of each encoded feature's categories."""
        columns = []
        for feature, categories in self._categories.items():
            fit = categories.count_rows()
            columns.append(self._make_column(CategoryTable(feature, fit.category_values), fit))
        return columns

    def encode_pairs(self, is_allowed: Callable[[int, int], bool]) -> list[DerivedColumn]:
        """Encode the pairs of categorical features that explain most beyond their main effects."""
        features = find_categorical_features(self._data.schema, 2)
        features.sort(key=lambda feature: -self._z_scores.get(feature, MIN_Z_SCORE))
        columns = {
            feature: self._data.get_column(feature)[self._rows]
            for feature in sorted(features[:MAX_PAIRED_FEATURES])
        }
        candidates = []
        for first, second in itertools.combinations(columns, 2):
            if not is_allowed(first, second):
                continue
            row_keys = compute_pair_keys(columns[first], columns[second])
            keys, codes = np.unique(row_keys, return_inverse=True)
            categories = CategoryRows(codes, len(keys), self._groups, self._ranks)
            for signal, residual in zip(self._signals, self._residuals, strict=True):
                z_score = categories.test_effect(residual).z_score
                if z_score > MIN_Z_SCORE:
                    candidates.append(
                        (
                            z_score,
                            first,
                            second,
                            keys,
                            categories,
                            signal,
                        )
                    )
            candidates.sort(key=lambda candidate: -candidate[0])
            del candidates[MAX_PAIRS:]
        pair_columns = []
        for _, first, second, keys, categories, signal in candidates:
            prior_hessian = categories.test_effect(signal).prior_hessian
            if prior_hessian == np.inf:
                continue
            for fit in (
                categories.fit_ordered_steps(signal, prior_hessian),
                categories.count_rows(),
            ):
                table = CategoryPairTable(first, second, keys, fit.category_values, 0.0)
                pair_columns.append(self._make_column(table, fit))
        return pair_columns
