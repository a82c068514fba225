"""The loop over boosting rounds, on one set of rows or in lockstep with cross-validation folds."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fasttrees.exceptions import WorkerLostError
from fasttrees.kernels.boosting.gradients import VALIDATION
from fasttrees.kernels.runtime import ThreadContext, acquire_threads
from fasttrees.model.ensemble import Ensemble
from fasttrees.train.boosting.booster import Booster
from fasttrees.train.boosting.derived_features import DerivedFeatures
from fasttrees.train.boosting.early_stopping import SELECTION_SCORE, EarlyStopping
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.tree_learner import should_parallelize_by_tree
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.parallel import MapFunction, open_parallel_map
from fasttrees.utils.typing import Float64Array

MIN_ENTRIES_PER_THREAD = 4096
ROUND_BATCH_SIZE = 8  # rounds that concurrent boosters run between two synchronizations


class BoostingResult(NamedTuple):
    ensemble: Ensemble
    history: Float64Array  # (1 + n_new_rounds, n_scores, 2), see `early_stopping`
    error: WorkerLostError | None = None  # set if the fit ended early; it can be resumed


class FitState(NamedTuple):
    """What a callback can read after a round."""

    booster: Booster  # of the model; it may be some rounds ahead
    stopping: EarlyStopping
    scores: Float64Array  # of this round

    @property
    def has_validation_rows(self) -> bool:
        return not math.isnan(self.scores[SELECTION_SCORE, VALIDATION])

    def build_result(self, history: Float64Array) -> BoostingResult:
        """Return the model with the rounds that `history` covers."""
        return BoostingResult(self.booster.build_ensemble(len(history) - 1), history)


RoundCallback = Callable[[FitState], bool]  # returns True to stop training


@contextlib.contextmanager
def allocate_threads(
    data: TrainingData, n_boosters: int, n_threads: int
) -> Iterator[tuple[ThreadContext, MapFunction]]:
    """Yield the threads within each booster, and a map that runs the boosters."""
    n_concurrent = min(n_threads, n_boosters) if should_parallelize_by_tree(data.bins) else 1
    if n_concurrent > 1:
        n_threads = 1
    n_threads = max(1, min(n_threads, data.bins.size // MIN_ENTRIES_PER_THREAD))
    with acquire_threads(n_threads) as threads, open_parallel_map(n_concurrent) as parallel_map:
        yield threads, parallel_map


def create_booster(
    threads: ThreadContext,
    features: DerivedFeatures,
    params: BoostingParams,
    init_model: Ensemble | None = None,
) -> Booster:
    columns = features.build_training_columns(params)
    return Booster(threads, features.data, columns, features.loss, params, init_model)


def train_on_features(
    features: DerivedFeatures,
    params: BoostingParams,
    init_model: Ensemble | None,
    callback: RoundCallback,
) -> BoostingResult:
    """Fit up to `params.max_rounds` rounds, including those of `init_model`."""
    if features.data.validation_mask is None:
        params = params._replace(n_iter_no_change=None)
    with allocate_threads(features.data, 1, params.n_threads) as (threads, _):
        booster = create_booster(threads, features, params, init_model)
        stopping = EarlyStopping(params, booster.first_round, booster.history[0])
        state = FitState(booster, stopping, booster.history[0])
        with open_parallel_map(booster.n_shards) as parallel_map:
            while not stopping.is_finished:
                try:
                    booster.run_rounds(1, parallel_map)
                except WorkerLostError as error:
                    return state.build_result(stopping.get_resumable_history())._replace(
                        error=error
                    )
                stopping.record_round(booster.history[-1])
                if callback(FitState(booster, stopping, booster.history[-1])):
                    break
    return state.build_result(stopping.get_best_history())


def train_booster(
    data: TrainingData,
    loss: Loss,
    params: BoostingParams,
    init_model: Ensemble | None,
    callback: RoundCallback,
) -> BoostingResult:
    """Run `train_on_features` on `data`."""
    return train_on_features(DerivedFeatures(data, loss, params), params, init_model, callback)


def _iter_fold_scores(
    boosters: Sequence[Booster], parallel_map: MapFunction
) -> Iterator[Float64Array]:
    """Run `boosters` in lockstep, and yield their scores before the first round and after each.

    The training scores are those of the first booster. The validation scores are the weighted mean
    over the boosters that have validation rows.
    """
    trackers = [booster.tracker for booster in boosters]
    weights = np.array(
        [item.total_weights[VALIDATION] * (item.weight_scale or 1) for item in trackers]
    )
    has_validation_rows = weights > 0
    fractions = (weights / weights.sum())[has_validation_rows, None, None]
    n_reported = 0
    while True:
        scores = np.array([booster.history[n_reported:] for booster in boosters])
        validation_scores = scores[has_validation_rows, ..., VALIDATION]
        scores[0, ..., VALIDATION] = (validation_scores * fractions).sum(axis=0)
        yield from scores[0]
        n_reported = len(boosters[0].history)
        list(parallel_map(lambda booster: booster.run_rounds(ROUND_BATCH_SIZE), boosters))


def train_with_folds(
    features: DerivedFeatures,
    folds: Sequence[DerivedFeatures],
    params: BoostingParams,
    callback: RoundCallback,
) -> BoostingResult:
    """Fit all rows in lockstep with `folds`, whose mean validation score selects the rounds."""
    all_features = [features, *folds]
    with allocate_threads(features.data, len(all_features), params.n_threads) as allocation:
        threads, parallel_map = allocation
        boosters = list(
            parallel_map(lambda item: create_booster(threads, item, params), all_features)
        )
        round_scores = _iter_fold_scores(boosters, parallel_map)
        stopping = EarlyStopping(params, 0, next(round_scores))
        while not stopping.is_finished:
            state = FitState(boosters[0], stopping, next(round_scores))
            stopping.record_round(state.scores)
            if callback(state):
                break
    return state.build_result(stopping.get_best_history())


def evaluate_on_folds(
    folds: Sequence[DerivedFeatures], candidates: Sequence[BoostingParams]
) -> list[Float64Array]:
    """Return each candidate's scores on `folds`, up to its best round."""
    with allocate_threads(folds[0].data, len(candidates), candidates[0].n_threads) as allocation:
        threads, parallel_map = allocation
        # Derived features are computed on first use, which the candidates must not race for.
        for params in candidates:
            list(parallel_map(lambda fold, params=params: fold.select_columns(params), folds))

        def evaluate(params: BoostingParams) -> Float64Array:
            boosters = [create_booster(threads, fold, params) for fold in folds]
            round_scores = _iter_fold_scores(boosters, map)
            stopping = EarlyStopping(params, 0, next(round_scores))
            while not stopping.is_finished:
                stopping.record_round(next(round_scores))
            return stopping.get_best_history()

        return list(parallel_map(evaluate, candidates))
