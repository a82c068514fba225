"""When to stop boosting, and which rounds to keep."""

import math

import numpy as np

from fasttrees.kernels.boosting.gradients import VALIDATION
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.utils.typing import Float64Array

# The rows of a round's scores, whose columns are TRAINING and VALIDATION. Higher is better.
SCORE = 0  # `scoring`, or else the negated loss
SELECTION_SCORE = 1  # the negated loss; for several targets their geometric mean, which has no unit
FIRST_EXTRA_SCORE = 2  # one row for each of `BoostingParams.extra_scorers`


class _ImprovementTracker:
    """Detects improvements of one score that exceed a relative tolerance."""

    def __init__(
        self, score: float, tolerance: float, magnitude_range: tuple[float, float]
    ) -> None:
        self.reference = score
        self._tolerance = tolerance
        self._min_magnitude, self._max_magnitude = magnitude_range

    def update(self, score: float) -> bool:
        """Return whether `score` is an improvement on the last one."""
        magnitude = min(max(abs(self.reference), self._min_magnitude), self._max_magnitude)
        margin = self._tolerance * magnitude if math.isfinite(magnitude) else 0.0
        is_improvement = score > self.reference + margin
        if is_improvement:
            self.reference = score
        return is_improvement


class EarlyStopping:
    """Records the scores of each round.

    A metric such as F1 can be flat for many rounds while the model improves. So training continues
    while either the metric or the loss improves, and the loss breaks ties of the metric.
    """

    def __init__(self, params: BoostingParams, first_round: int, scores: Float64Array) -> None:
        self._params = params
        self._first_round = first_round
        self._is_enabled = params.n_iter_no_change is not None
        self._history = [scores]
        self._rounds_without_improvement = 0
        self._best_score = scores[SCORE, VALIDATION]
        self._resumable_index = 0
        self._trackers = {
            SELECTION_SCORE: _ImprovementTracker(
                scores[SELECTION_SCORE, VALIDATION], params.tolerance, params.loss_magnitude_range
            )
        }
        if params.scorer is not None:
            self._trackers[SCORE] = _ImprovementTracker(
                scores[SCORE, VALIDATION], params.tolerance, (0.0, math.inf)
            )

    @property
    def n_rounds(self) -> int:
        """The number of recorded rounds, including those before `first_round`."""
        return self._first_round + len(self._history) - 1

    @property
    def has_converged(self) -> bool:
        limit = self._params.n_iter_no_change
        return limit is not None and self._rounds_without_improvement >= limit

    @property
    def is_finished(self) -> bool:
        return self.has_converged or self.n_rounds >= self._params.max_rounds

    def record_round(self, scores: Float64Array) -> None:
        self._history.append(scores)
        if not self._is_enabled:
            return
        validation_scores = scores[:, VALIDATION].tolist()
        if math.isnan(validation_scores[SCORE]):
            raise ValueError(
                f"The validation score is NaN in round {self.n_rounds}. Use another scoring, or "
                "more validation rows."
            )
        self._rounds_without_improvement += 1
        for row, tracker in self._trackers.items():
            if tracker.update(validation_scores[row]):
                self._rounds_without_improvement = 0
        # A warm start begins with its first scores as the best ones and as the references.
        is_best = self._params.scorer is None or validation_scores[SCORE] >= self._best_score
        self._best_score = max(self._best_score, validation_scores[SCORE])
        trackers = self._trackers.items()
        is_reference = all(tracker.reference == validation_scores[row] for row, tracker in trackers)
        if is_best and is_reference and not self._rounds_without_improvement:
            self._resumable_index = len(self._history) - 1

    def get_history(self) -> Float64Array:
        """Return the scores before the first round and after each round."""
        return np.array(self._history)

    def get_best_history(self) -> Float64Array:
        """Return the scores up to the best round."""
        history = self.get_history()
        if not self._is_enabled:
            return history
        scores = history[:, :, VALIDATION]
        first = 1 if self._first_round == 0 else 0  # a new model keeps at least one round
        candidates = np.arange(first, len(history))
        best_score = scores[first:, SCORE].max()
        # A metric that never beat the constant model says nothing about the rounds.
        is_flat = self._first_round == 0 and best_score <= scores[0, SCORE]
        if self._params.scorer is not None and not is_flat:
            candidates = candidates[scores[first:, SCORE] == best_score]
        return history[: candidates[scores[candidates, SELECTION_SCORE].argmax()] + 1]

    def get_resumable_history(self) -> Float64Array:
        """Return the scores up to the last round from which a warm start stops like this fit."""
        if not self._is_enabled:
            return self.get_history()
        min_index = 1 if self._first_round == 0 else 0
        return self.get_history()[: max(self._resumable_index, min_index) + 1]
