"""The methods and fitted attributes that both boosting estimators share."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.frame import is_dask_collection
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.boosting.docstrings import BOOSTING_DOCS
from fasttrees.estimators.boosting.fit_task import FitTask
from fasttrees.estimators.boosting.foreign_params import reject_foreign_params
from fasttrees.estimators.boosting.outcome import FitOutcome
from fasttrees.estimators.boosting.params import BoostingParamsMixin
from fasttrees.estimators.boosting.progress import (
    TRAINING_SET,
    VALIDATION_SET,
    EvalsResult,
    extend_evals_result,
)
from fasttrees.estimators.boosting.scoring import get_scorer_name
from fasttrees.estimators.fit_input import FitInput, distribute_dask_arguments, validate_fit_input
from fasttrees.estimators.param_serialization import CUSTOM
from fasttrees.estimators.summary import SummaryRows
from fasttrees.kernels.boosting.gradients import TRAINING, VALIDATION
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.validation import check_invariant
from fasttrees.train.boosting.early_stopping import SCORE
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array, Int64Array


class EncodedTargets(NamedTuple):
    """The arguments of `fit`, with targets in the form that the loss takes."""

    training: FitInput
    validation: FitInput | None
    classes: Array | None = None  # None for regression
    present_classes: Int64Array | None = None  # indices of the classes with nonzero weight


class ResolvedLoss(NamedTuple):
    loss: Loss
    params: Mapping[str, object]  # the values of the loss's own "auto" parameters


@dataclass(kw_only=True, eq=False, repr=False)
class BaseGradientBoosting(BoostingParamsMixin):
    """Subclasses encode the targets and create the loss."""

    train_score_: Float64Array = field(init=False)
    validation_score_: Float64Array = field(init=False)
    evals_result_: EvalsResult = field(init=False)
    _round_selection: str = field(init=False)

    def _encode_targets(
        self, training: FitInput, validation: FitInput | None, init_model: Ensemble | None
    ) -> EncodedTargets:
        raise NotImplementedError

    def _make_loss(
        self,
        data: TrainingData,
        targets: EncodedTargets,
        params: Mapping[str, Any],
        pilot_params: BoostingParams,
    ) -> ResolvedLoss:
        """Return the built-in loss, or for a user-defined one the built-in loss with its link."""
        raise NotImplementedError

    @distribute_dask_arguments
    @fill_docstring(**BOOSTING_DOCS)
    def fit(
        self,
        X: Any,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Any = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        eval_sets: Mapping[str, Sequence[Any]] | None = None,
        **unknown_params: object,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        $X_fit
        $y
        $sample_weight
        $X_val
        $y_val
        $sample_weight_val
        $groups
        eval_sets : dict or None, default=None
            Maps a name to ``(X, y)`` or ``(X, y, sample_weight)``. These rows are scored after each
            round in `evals_result_`, and have no effect on the model.
        **unknown_params : dict
            Always an error, which gives the equivalent of a LightGBM or XGBoost argument.

        Returns
        -------
        $returns_self
        """
        reject_foreign_params(unknown_params, TypeError)
        for name in unknown_params:
            raise TypeError(f"fit() got an unexpected keyword argument {name!r}.")
        self._check_params()
        self._check_fit_arguments(
            has_x_val=X_val is not None,
            has_val_targets=y_val is not None or sample_weight_val is not None,
            is_warm_start=self._get_init_model() is not None,
        )
        if self.cv is not None and is_dask_collection(X):
            raise ValueError(
                f"cv does not run on Dask collections; got cv={self.cv!r}. Pass X_val or set "
                "validation_fraction."
            )
        training = validate_fit_input(X, y, sample_weight, multi_output=True)
        validation = None
        if X_val is not None:
            validation = _validate_rows((X_val, y_val, sample_weight_val), "_val", training)
        eval_inputs = _validate_eval_sets(eval_sets, training)
        self._store_outcome(FitTask(self, training, validation, groups).run(eval_inputs))
        return self

    def _store_outcome(self, outcome: FitOutcome) -> None:
        """Set the fitted attributes."""
        context = outcome.context
        ensemble, history, _ = outcome.result
        train_scores = history[:, SCORE, TRAINING]
        validation_scores = history[:, SCORE, VALIDATION]
        if np.isnan(validation_scores).all():
            validation_scores = np.zeros(0)
        evals_result = outcome.evals_result
        if context.init_model is not None:
            n_rounds = context.init_model._n_groups
            train_scores = _extend_scores(self.train_score_, n_rounds, train_scores)
            validation_scores = _extend_scores(self.validation_score_, n_rounds, validation_scores)
            evals_result = extend_evals_result(self.evals_result_, n_rounds, evals_result)
        attributes = {
            "train_score_": train_scores,
            "validation_score_": validation_scores,
            "evals_result_": evals_result,
            "_round_selection": context.round_selection,
        }
        if context.classes is not None:
            attributes["classes_"] = context.classes
        params = context.params | {"n_estimators": ensemble._n_groups}
        self._set_fitted_state(ensemble, context.seed, attributes, **params)

    def truncate(self, n_estimators: int) -> Self:
        """Return a copy of the fitted model with only its first rounds.

        Parameters
        ----------
        n_estimators : int
            Number of rounds to keep, from 1 to `n_estimators_`.

        Returns
        -------
        estimator : object
            The new estimator. This one is unchanged.
        """
        ensemble = self._fitted_ensemble
        ParamConstraint(min_integer=1).check("n_estimators", n_estimators)
        if n_estimators > self.n_estimators_:
            raise ValueError(
                f"n_estimators must be at most the {self.n_estimators_} fitted rounds; got "
                f"{n_estimators}."
            )
        n_trees = len(ensemble) // self.n_estimators_ * n_estimators
        attributes = {
            "train_score_": self.train_score_[: n_estimators + 1],
            "validation_score_": self.validation_score_[: n_estimators + 1],
            "_round_selection": "truncated",
        }
        truncated = copy.copy(self).set_params(n_estimators=n_estimators)
        truncated._set_fitted_state(
            ensemble._replace_trees(ensemble._trees.slice_trees(0, n_trees)),
            self._seed,
            attributes,
            **self.resolved_params_ | {"n_estimators": n_estimators},
        )
        return truncated

    @property
    def n_estimators_(self) -> int:
        """The number of rounds in the model."""
        return self._fitted_ensemble._n_groups

    @dispatch_dask
    @fill_docstring(**BOOSTING_DOCS)
    def apply(self, X: Any) -> Array:
        """Return the index of the leaf that each row reaches in each tree.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        leaves : ndarray of shape (n_samples, n_estimators_, n_trees_per_round)
            Node indices. A regressor with one output omits the last axis.
        """
        leaves = self._fitted_ensemble._find_leaves(self._encode_input(X), self.n_jobs)
        if not is_classifier(self) and len(self.ensemble_.base) == 1:
            return leaves
        return leaves.reshape(len(leaves), self.n_estimators_, -1)

    def _iter_staged_raw(self, X: Any) -> Iterator[Float64Array]:
        """Yield the raw predictions after each round. The same array is reused."""
        return self._fitted_ensemble._iter_staged_predictions(self._encode_input(X), self.n_jobs)

    def _get_metric_name(self) -> str:
        """Return the key in `evals_result_` of the score that selects the rounds."""
        if self.scoring is not None:
            return get_scorer_name(self.scoring)
        description = self._loss_descriptions[self.loss] if isinstance(self.loss, str) else "loss"
        return "neg_" + description.lower().replace(" ", "_")

    def _describe_score(self) -> tuple[str, int]:
        """Return the name of the recorded metric, and the sign that converts a score to it."""
        scoring = self.resolved_params_["scoring"]
        if isinstance(scoring, str) and scoring != CUSTOM:
            return scoring, 1
        if scoring is not None:
            return "score", 1
        loss = self.resolved_params_["loss"]
        if isinstance(loss, str):
            return self._loss_descriptions.get(loss, "loss"), -1
        return "loss", -1

    def _describe_fit(self) -> SummaryRows:
        metric, sign = self._describe_score()
        rows: SummaryRows = []
        subsets = {"validation": self.validation_score_, "training": self.train_score_}
        for subset, scores in subsets.items():
            if len(scores) and not np.isnan(scores[-1]):  # an imported model has no scores
                rows.append((f"{subset} {metric}", f"{sign * scores[-1]:.6g}"))
        rows.append(("rounds", f"{self.n_estimators_:,}"))
        rows.append(("round selection", self._round_selection))
        return rows

    def _export_fitted_state(self) -> dict[str, Any]:
        return {
            "train_score": self.train_score_,
            "validation_score": self.validation_score_,
            "evals_result": self.evals_result_,
            "round_selection": self._round_selection,
        }

    def _import_fitted_state(self, fitted: dict[str, Any]) -> None:
        self.train_score_ = fitted["train_score"]
        self.validation_score_ = fitted["validation_score"]
        # Format version 1 has neither of these.
        self._round_selection = str(fitted.get("round_selection", "not recorded"))
        self.evals_result_ = {
            set_name: {metric: list(map(float, scores)) for metric, scores in metrics.items()}
            for set_name, metrics in fitted.get("evals_result", {}).items()
        }
        ensemble = self.ensemble_
        is_boosted = len(ensemble) > 0 and not ensemble.is_average and ensemble._draws is None
        check_invariant(is_boosted, "kind of model")
        check_invariant(len(ensemble) % self.n_estimators_ == 0, "rounds")
        expected_shape = (self.n_estimators_ + 1,)
        check_invariant(self.train_score_.shape == expected_shape, "scores")
        check_invariant(self.validation_score_.shape in (expected_shape, (0,)), "scores")
        self._describe_fit()  # raises if the saved parameters are malformed


def _validate_rows(arguments: Sequence[Any], suffix: str, training: FitInput) -> FitInput:
    """Validate the (X, y, sample_weight) of validation or evaluation rows."""
    X, y, sample_weight = arguments
    rows = validate_fit_input(X, y, sample_weight, suffix, True)
    if rows.y.shape[1:] != training.y.shape[1:]:
        raise ValueError(
            f"y{suffix} must have as many columns as y; got shapes {rows.y.shape} and "
            f"{training.y.shape}."
        )
    return rows


def _validate_eval_sets(eval_sets: Any, training: FitInput) -> dict[str, FitInput]:
    if eval_sets is None:
        return {}
    usage = "eval_sets must be a dict of {name: (X, y)} or {name: (X, y, sample_weight)}"
    if not isinstance(eval_sets, Mapping):
        raise TypeError(f"{usage}; got a {type(eval_sets).__name__}.")
    eval_inputs = {}
    for name, arguments in eval_sets.items():
        if not isinstance(name, str) or name in (TRAINING_SET, VALIDATION_SET):
            raise ValueError(
                f"The names of eval_sets must be strings other than {TRAINING_SET!r} and "
                f"{VALIDATION_SET!r}, which the fit's own rows have; got {name!r}."
            )
        if not isinstance(arguments, tuple | list) or len(arguments) not in (2, 3):
            raise TypeError(f"{usage}; the entry {name!r} is a {type(arguments).__name__}.")
        suffix = f" of eval_sets[{name!r}]"
        eval_inputs[name] = _validate_rows([*arguments, None][:3], suffix, training)
    return eval_inputs


def _extend_scores(old: Float64Array, n_old_rounds: int, new: Float64Array) -> Float64Array:
    """Append the scores of a warm start. Old rounds that were not scored get NaN."""
    if not len(new):
        return new
    kept = old[:-1]  # the new fit scored the last old round again
    return np.concatenate([kept, np.full(n_old_rounds - len(kept), np.nan), new])
