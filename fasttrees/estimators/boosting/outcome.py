"""The result of a boosting fit, and checkpoints of one that is unfinished."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fasttrees.data.feature_matrix import Array
from fasttrees.estimators.boosting.progress import EvalsResult
from fasttrees.model.ensemble import Ensemble
from fasttrees.train.boosting.training_loop import BoostingResult, FitState

if TYPE_CHECKING:
    from fasttrees.estimators.boosting.base import BaseGradientBoosting


class FitContext(NamedTuple):
    """The fitted state that is known before the first round."""

    seed: int
    classes: Array | None
    params: dict[str, Any]  # passed to the constructor, they reproduce the model
    round_selection: str  # how the number of rounds is chosen, in words
    init_model: Ensemble | None


class FitOutcome(NamedTuple):
    """Everything from which an estimator sets its fitted attributes."""

    context: FitContext
    result: BoostingResult
    evals_result: EvalsResult


class CheckpointFactory(NamedTuple):
    """Makes fitted copies of `estimator` whose `fit` finishes the current fit."""

    estimator: "BaseGradientBoosting"
    context: FitContext
    # Empty if the fit has folds. They are not part of a model, so such a fit starts again.
    resume_params: Mapping[str, object]

    def from_result(
        self, result: BoostingResult, evals_result: EvalsResult
    ) -> "BaseGradientBoosting":
        checkpoint = copy.copy(self.estimator).set_params(**self.resume_params)
        checkpoint._store_outcome(FitOutcome(self.context, result, evals_result))
        return checkpoint

    def from_state(self, state: FitState, evals_result: EvalsResult) -> "BaseGradientBoosting":
        stopping = state.stopping
        history = stopping.get_resumable_history() if self.resume_params else stopping.get_history()
        return self.from_result(state.build_result(history), evals_result)
