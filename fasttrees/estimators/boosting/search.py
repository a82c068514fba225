"""Selection of "auto" parameters by short fits at a high learning rate on the validation rows."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fasttrees.data.binning.binned_matrix import fetch_bins
from fasttrees.estimators.boosting.auto_params import round_significant
from fasttrees.kernels.boosting.gradients import VALIDATION
from fasttrees.train.boosting.derived_features import DerivedFeatures
from fasttrees.train.boosting.early_stopping import SELECTION_SCORE
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.training_loop import evaluate_on_folds

MAX_TRAINING_ROWS = 100_000
MAX_VALIDATION_ROWS = 25_000
RATE_FACTOR = 5.0  # a trial takes about this many times fewer rounds than the fit
MAX_TRIAL_RATE = 0.35
MAX_MULTICLASS_TRIAL_RATE = 0.2  # all scores step at once, so higher rates overshoot
MAX_TRIAL_ROUNDS = 250
TRIAL_N_ITER_NO_CHANGE = 12
TRIAL_TOLERANCE = 2e-3
# The fraction of the loss that a change must save. A high learning rate favours small trees and
# little randomness more than the fit's own rate does, and larger trees and pairs cost time.
MIN_PAIR_GAIN = 0.005
MIN_SMALL_TREE_GAIN = 0.02
MIN_LARGE_TREE_GAIN = 0.01
MIN_ALL_FEATURES_GAIN = 0.03
MIN_ALL_ROWS_GAIN = 0.1
MAX_SEARCHED_SCORES = 8  # with more trees in a round, the fit itself has a trial's learning rate
SMALL_TREE_LEAVES = 6
LEAF_FACTOR = 4
MAX_LEAVES = 1023
MIN_ROWS_PER_LEAF = 40  # on average
LEAF_GROWTH_EXPONENT = 0.35  # of the best leaf count in the number of rows
TARGET_ROUNDS = 400.0  # the learning rate is raised for a fit that would need more
MAX_LEARNING_RATE = 0.15

Values = dict[str, Any]  # of estimator parameters
ParamsFactory = Callable[[Mapping[str, Any]], BoostingParams]


class _Trial(NamedTuple):
    values: Values
    loss: float
    n_rounds: int


class _Change(NamedTuple):
    name: str
    value: object
    min_gain: float


def _limit_rows(features: DerivedFeatures, params: BoostingParams) -> DerivedFeatures:
    """Return `features`, or those of a random subset of a large table, in this process."""
    data = features.data
    assert data.validation_mask is not None
    random_state = np.random.RandomState(params.seed)
    subsets = []
    for mask, limit in (
        (~data.validation_mask, MAX_TRAINING_ROWS),
        (data.validation_mask, MAX_VALIDATION_ROWS),
    ):
        rows = np.flatnonzero(mask)
        subsets.append(rows[random_state.random_sample(len(rows)) < limit / len(rows)])
    rows = np.concatenate(subsets)
    if len(rows) == len(data.y) and isinstance(data.bins, np.ndarray):
        return features
    if len(rows) < len(data.y):
        data = data.select_fold((subsets[0], subsets[1]))
        loss = features.loss.select_rows(rows)
    else:
        loss = features.loss
    return DerivedFeatures(data._replace(bins=fetch_bins(data.bins)), loss, params)


class _Search:
    """A greedy search. `best` holds the accepted values, and the best trial among them."""

    def __init__(
        self, folds: Sequence[DerivedFeatures], make_params: ParamsFactory, start: Values
    ) -> None:
        self._folds = folds
        self._make_params = make_params
        self._params = make_params({})
        loss = folds[0].loss
        has_coupled_scores = loss.link.is_multiclass and len(loss.outputs) > 1
        max_rate = MAX_MULTICLASS_TRIAL_RATE if has_coupled_scores else MAX_TRIAL_RATE
        learning_rate = self._params.learning_rate
        self.trial_rate = max(learning_rate, min(RATE_FACTOR * learning_rate, max_rate))
        self.best = _Trial(start, math.nan, 0)

    def _run_trials(self, candidates: Sequence[Values]) -> list[_Trial]:
        trial_params = [
            self._make_params(values)._replace(
                learning_rate=self.trial_rate,
                max_rounds=min(MAX_TRIAL_ROUNDS, self._params.max_rounds),
                n_iter_no_change=TRIAL_N_ITER_NO_CHANGE,
                tolerance=TRIAL_TOLERANCE,
                scorer=None,
                extra_scorers=(),
            )
            for values in candidates
        ]
        histories = evaluate_on_folds(self._folds, trial_params)
        return [
            _Trial(values, -history[-1, SELECTION_SCORE, VALIDATION], len(history) - 1)
            for values, history in zip(candidates, histories, strict=True)
        ]

    def try_changes(self, changes: Sequence[_Change]) -> list[float]:
        """Try each change on its own, and accept all that gain enough. Return their gains."""
        values = self.best.values
        candidates = [values | {change.name: change.value} for change in changes]
        if self.best.n_rounds:
            trials = self._run_trials(candidates)
        else:
            self.best, *trials = self._run_trials([values, *candidates])
        baseline_loss = self.best.loss
        _, max_magnitude = self._params.loss_magnitude_range
        magnitude = min(abs(baseline_loss), max_magnitude) or abs(baseline_loss) or 1.0
        gains = [(baseline_loss - trial.loss) / magnitude for trial in trials]
        for change, trial, gain in zip(changes, trials, gains, strict=True):
            if gain > change.min_gain:
                values = values | {change.name: change.value}
                self.best = min(self.best, trial, key=lambda item: item.loss)
        self.best = self.best._replace(values=values)
        return gains


def _list_feature_changes(
    fold: DerivedFeatures, params: BoostingParams, auto_names: Collection[str]
) -> list[_Change]:
    changes = []
    if "category_pairs" in auto_names and params.use_target_encoding and fold.pair_columns:
        changes.append(_Change("category_pairs", True, MIN_PAIR_GAIN))
    if "calendar_features" in auto_names and fold.calendar_columns:
        changes.append(_Change("calendar_features", False, 0.0))
    return changes


def search_params(
    folds: Sequence[DerivedFeatures], auto_names: Collection[str], make_params: ParamsFactory
) -> Values:
    """Return the values that validation selects for some of the parameters in `auto_names`.

    Each of `folds` has validation rows. `make_params` resolves the other parameters.
    """
    params = make_params({})
    n_rows = len(folds[0].data.get_training_rows())
    folds = [_limit_rows(fold, params) for fold in folds]
    n_trial_rows = len(folds[0].data.get_training_rows())
    changes = _list_feature_changes(folds[0], params, auto_names)
    if "n_estimators" not in auto_names or len(folds[0].loss.outputs) > MAX_SEARCHED_SCORES:
        search = _Search(folds, make_params, {})
        if changes:
            search.try_changes(changes)
        return search.best.values

    leaf_scale = (n_rows / n_trial_rows) ** LEAF_GROWTH_EXPONENT
    initial_leaves = round((params.max_leaves or 0) / leaf_scale)
    searches_leaves = "max_leaf_nodes" in auto_names
    search = _Search(
        folds, make_params, {"max_leaf_nodes": initial_leaves} if searches_leaves else {}
    )
    # Pairs come first, because their many weak columns change which tree size is best.
    if changes:
        search.try_changes(changes)
    tries_larger_trees = False
    if searches_leaves:
        small_trees = _Change("max_leaf_nodes", SMALL_TREE_LEAVES, MIN_SMALL_TREE_GAIN)
        (gain,) = search.try_changes([small_trees])
        tries_larger_trees = gain < -MIN_LARGE_TREE_GAIN

    changes = []
    if "max_features" in auto_names and params.n_sampled_features < len(folds[0].data.schema):
        changes.append(_Change("max_features", 1.0, MIN_ALL_FEATURES_GAIN))
    max_leaves = min(MAX_LEAVES / leaf_scale, n_trial_rows / MIN_ROWS_PER_LEAF)
    while True:
        n_leaves = search.best.values.get("max_leaf_nodes", 0)
        if tries_larger_trees and 2 * n_leaves <= max_leaves:
            n_leaves = round(min(LEAF_FACTOR * n_leaves, max_leaves))
            changes.append(_Change("max_leaf_nodes", n_leaves, MIN_LARGE_TREE_GAIN))
        if not changes and search.best.n_rounds:
            break
        gains = search.try_changes(changes)
        tries_larger_trees = tries_larger_trees and gains[-1] > MIN_LARGE_TREE_GAIN
        changes = []

    # Sampling misplaces thresholds, which matters only if there is almost no noise.
    if "subsample" in auto_names and "max_features" in search.best.values:
        search.try_changes([_Change("subsample", 1.0, MIN_ALL_ROWS_GAIN)])

    values = dict(search.best.values)
    target_rounds = TARGET_ROUNDS
    if searches_leaves:
        target_rounds /= math.sqrt(values["max_leaf_nodes"] / initial_leaves)
        values["max_leaf_nodes"] = round(values["max_leaf_nodes"] * leaf_scale)
    if "learning_rate" in auto_names:
        rate = min(search.trial_rate * search.best.n_rounds / target_rounds, MAX_LEARNING_RATE)
        values["learning_rate"] = max(params.learning_rate, round_significant(rate))
    return values
