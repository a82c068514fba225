"""Reporting each boosting round: recorded metrics, log lines and callbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from fasttrees.kernels.boosting.gradients import TRAINING, VALIDATION
from fasttrees.train.boosting.early_stopping import FIRST_EXTRA_SCORE, SCORE
from fasttrees.train.boosting.eval_set import EvalSet
from fasttrees.train.boosting.training_loop import FitState
from fasttrees.utils.progress_bar import ProgressCallback

TRAINING_SET = "train"
VALIDATION_SET = "validation"

EvalsResult: TypeAlias = dict[str, dict[str, list[float]]]  # by set, metric and round


@dataclass(frozen=True)
class Progress:
    """The argument that each of `callbacks` receives after a boosting round.

    Parameters
    ----------
    round : int
        Number of finished rounds, starting at 1.
    train_score : float
        Score on the training rows: the negated mean loss, or `scoring`. Higher is better.
    validation_score : float
        The same score on the validation rows, or NaN if there are none.
    metrics : dict of dict of float
        This round's entries of ``evals_result_``, as ``metrics[set][metric]``.
    _build_model : callable
        Private: the implementation of `get_model`.
    """

    round: int
    train_score: float
    validation_score: float
    metrics: dict[str, dict[str, float]]
    _build_model: Callable[[], Any] = field(repr=False, compare=False)

    def get_model(self) -> Any:
        """Return a fitted estimator of the rounds so far. Call it during the callback.

        Save it as a checkpoint: its `fit`, with the same arguments, finishes the interrupted fit.
        With early stopping on `X_val` or on a hold-out set, it ends at the last round that
        improved the validation score.

        Returns
        -------
        estimator : GradientBoostingClassifier or GradientBoostingRegressor
            A new estimator. The one that is being fitted is unchanged.
        """
        return self._build_model()


def extend_evals_result(old: EvalsResult, n_old_rounds: int, new: EvalsResult) -> EvalsResult:
    """Append the scores of a warm start. Old rounds that were not scored get NaN."""
    extended: EvalsResult = {} if new else old
    for set_name, metrics in new.items():
        extended[set_name] = {}
        for metric, scores in metrics.items():
            old_scores = old.get(set_name, {}).get(metric, [])[:n_old_rounds]
            padding = [np.nan] * (n_old_rounds - len(old_scores))
            extended[set_name][metric] = old_scores + padding + scores
    return extended


class RoundMonitor:
    """The callback of the training loop. `evals_result` holds the scores of every round."""

    def __init__(
        self,
        *,
        metric_names: Sequence[str],
        eval_sets: Mapping[str, EvalSet],
        callbacks: Sequence[Callable[[Progress], object]],
        log_period: int | None,
        update_progress: ProgressCallback,
        build_checkpoint: Callable[[FitState, EvalsResult], Any],
    ) -> None:
        self._metric_names = metric_names
        self._score_rows = [SCORE, *range(FIRST_EXTRA_SCORE, len(metric_names) + 1)]
        self._eval_sets = eval_sets
        self._callbacks = callbacks
        self._log_period = log_period
        self._update_progress = update_progress
        self._build_checkpoint = build_checkpoint
        self._scores: dict[str, list[Sequence[float]]] = {}

    @property
    def evals_result(self) -> EvalsResult:
        return {
            set_name: dict(zip(self._metric_names, np.transpose(scores).tolist(), strict=True))
            for set_name, scores in self._scores.items()
        }

    def _record_scores(self, state: FitState) -> None:
        scores = state.scores.tolist()
        round_scores: dict[str, Sequence[float]] = {}
        for set_name, subset in ((TRAINING_SET, TRAINING), (VALIDATION_SET, VALIDATION)):
            if subset == TRAINING or state.has_validation_rows:
                round_scores[set_name] = [scores[row][subset] for row in self._score_rows]
        if self._eval_sets:
            n_new_rounds = state.stopping.n_rounds - state.booster.first_round
            trees = state.booster.build_rounds(n_new_rounds - 1, n_new_rounds)
            for set_name, eval_set in self._eval_sets.items():
                round_scores[set_name] = eval_set.add_round(trees)
        for set_name, set_scores in round_scores.items():
            self._scores.setdefault(set_name, []).append(set_scores)

    def __call__(self, state: FitState) -> bool:
        self._update_progress()
        self._record_scores(state)
        n_rounds = state.stopping.n_rounds
        is_logged = self._log_period is not None and n_rounds % self._log_period == 0
        if not (is_logged or self._callbacks):
            return False
        metrics = {
            set_name: dict(zip(self._metric_names, scores[-1], strict=True))
            for set_name, scores in self._scores.items()
        }
        if is_logged:
            entries = [
                f"{set_name} {metric}: {score:.6g}"
                for set_name, scores in metrics.items()
                for metric, score in scores.items()
            ]
            print(f"[{n_rounds}]", *entries, sep="  ", flush=True)
        progress = Progress(
            round=n_rounds,
            train_score=float(state.scores[SCORE, TRAINING]),
            validation_score=float(state.scores[SCORE, VALIDATION]),
            metrics=metrics,
            _build_model=lambda: self._build_checkpoint(state, self.evals_result),
        )
        results = [callback(progress) for callback in self._callbacks]
        return any(isinstance(result, bool | np.bool_) and result for result in results)
