"""The parameters of the boosting estimators, and the checks of their combinations."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import get_scorer_names

from fasttrees.estimators.base import MAX_FEATURES, NON_NEGATIVE, BaseTreeEstimator
from fasttrees.estimators.boosting.auto_params import MIN_ROWS_FOR_VALIDATION, is_auto
from fasttrees.estimators.boosting.foreign_params import reject_foreign_params
from fasttrees.estimators.boosting.progress import Progress
from fasttrees.estimators.boosting.scoring import get_scorer_name
from fasttrees.estimators.cross_validation import check_cv_param, serialize_cv_param
from fasttrees.estimators.param_serialization import CUSTOM
from fasttrees.train.boosting.custom_loss import CustomLoss
from fasttrees.utils.param_validation import ParamConstraint

AUTO = ("auto",)
Scoring: TypeAlias = str | Callable[..., float]


def check_per_output_param(name: str, value: Any, constraint: ParamConstraint) -> None:
    """Check a parameter that is one value, or a sequence with a number for each output."""
    if isinstance(value, list | tuple | np.ndarray) and len(value):
        for item in value:
            constraint._replace(choices=()).check(name, item)
    else:
        constraint.check(name, value)


def expand_per_output_param(name: str, value: Any, n_outputs: int) -> list[float]:
    """Return a number for each output."""
    if np.ndim(value) and len(value) != n_outputs:
        raise ValueError(f"{name} has {len(value)} values, but the model has {n_outputs} outputs.")
    return np.broadcast_to(np.asarray(value, np.float64), n_outputs).tolist()


def _name_metrics(metrics: Any) -> dict[str, Scoring]:
    """Return the value of `eval_metrics` as a dict with distinct names."""
    if isinstance(metrics, Mapping):
        return dict(metrics)
    if metrics is None:
        return {}
    by_name: dict[str, Any] = {}
    for index, metric in enumerate(metrics if isinstance(metrics, list | tuple) else [metrics]):
        name = get_scorer_name(metric)
        by_name[f"{name}_{index}" if name in by_name else name] = metric
    return by_name


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingParamsMixin(BaseTreeEstimator):
    """Declares and validates the parameters that both boosting estimators have."""

    loss: str | CustomLoss = ""
    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    max_leaf_nodes: int | str | None = "auto"
    max_depth: int | None = None
    min_samples_leaf: int | str = "auto"
    l1_regularization: float = 0.0
    l2_regularization: float | Sequence[float] | str = "auto"
    min_split_gain: float = 0.0
    max_features: float | str | None = "auto"
    subsample: float | str = "auto"
    sampling: str = "auto"
    split_noise: float | str = "auto"
    level_statistics: bool = True
    category_pairs: bool | str = "auto"
    calendar_features: bool | str = "auto"
    monotonic_cst: ArrayLike | Mapping[str | int, int] | None = None
    interaction_cst: str | Sequence[Iterable[str | int]] | None = None
    offset: str | int | None = None
    early_stopping: bool | str = "auto"
    validation_fraction: float | str = "auto"
    cv: Any = None
    scoring: Scoring | None = None
    eval_metrics: Sequence[Scoring] | Mapping[str, Scoring] | Scoring | None = None
    n_iter_no_change: int | str = "auto"
    tol: float = 5e-4
    callbacks: Sequence[Callable[[Progress], object]] | None = None
    warm_start: bool = False

    _loss_descriptions: ClassVar[dict[str, str]]  # by the name of each built-in loss
    _supports_multi_output: ClassVar[bool] = True
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "n_estimators": ParamConstraint(AUTO, min_integer=1),
        "learning_rate": ParamConstraint(AUTO, real_interval=(0, math.inf), brackets="()"),
        "max_leaf_nodes": ParamConstraint(("auto", None), min_integer=2),
        "max_depth": ParamConstraint((None,), min_integer=1),
        "min_samples_leaf": ParamConstraint(AUTO, min_integer=1),
        "l1_regularization": NON_NEGATIVE,
        "min_split_gain": NON_NEGATIVE,
        "max_features": MAX_FEATURES._replace(choices=AUTO + MAX_FEATURES.choices),
        "subsample": ParamConstraint(AUTO, real_interval=(0, 1), brackets="(]"),
        "sampling": ParamConstraint(("auto", "uniform", "gradient")),
        "split_noise": ParamConstraint(AUTO, real_interval=(0, 10)),
        "level_statistics": ParamConstraint((True, False)),
        "category_pairs": ParamConstraint(("auto", True, False)),
        "calendar_features": ParamConstraint(("auto", True, False)),
        "early_stopping": ParamConstraint(("auto", True, False)),
        "validation_fraction": ParamConstraint(AUTO, real_interval=(0, 1), brackets="()"),
        "n_iter_no_change": ParamConstraint(AUTO, min_integer=1),
        "tol": ParamConstraint(real_interval=(0, 1), brackets="[)"),
        "warm_start": ParamConstraint((True, False)),
    }

    def __new__(cls, *args: Any, **params: Any) -> Self:
        reject_foreign_params(params, TypeError)
        return super().__new__(cls)

    def set_params(self, **params: Any) -> Self:
        """Set the parameters of this estimator.

        Parameters
        ----------
        **params : dict
            New values by parameter name.

        Returns
        -------
        self : object
            This estimator.
        """
        reject_foreign_params(params, ValueError)
        return super().set_params(**params)

    def _get_eval_metrics(self) -> dict[str, Scoring]:
        return _name_metrics(self.eval_metrics)

    def _check_params(self) -> None:
        super()._check_params()
        l2_constraint = NON_NEGATIVE._replace(choices=AUTO)
        check_per_output_param("l2_regularization", self.l2_regularization, l2_constraint)
        for name, metric in self._get_eval_metrics().items():
            is_scorer = (
                metric in get_scorer_names() if isinstance(metric, str) else callable(metric)
            )
            if not (isinstance(name, str) and is_scorer):
                raise ValueError(
                    "eval_metrics must be a list of scorers or scorer names, or a dict of them "
                    f"with string keys; got {self.eval_metrics!r}."
                )
        if isinstance(self.loss, str):
            is_valid_loss = self.loss in (*self._loss_descriptions, CUSTOM)
        else:
            is_valid_loss = isinstance(self.loss, CustomLoss) and not isinstance(self.loss, type)
        if not is_valid_loss:
            names = " or ".join(map(repr, self._loss_descriptions))
            raise ValueError(
                f"loss must be {names} or an object with the methods loss(y, raw) and "
                f"gradients(y, raw); got {self.loss!r}."
            )
        if self.cv is not None:
            check_cv_param(self.cv)
        if not (isinstance(self.scoring, str | None) or callable(self.scoring)):
            raise ValueError(f"scoring must be one scorer or its name; got {self.scoring!r}.")
        callbacks = self.callbacks or []
        if not (isinstance(callbacks, list | tuple) and all(map(callable, callbacks))):
            raise ValueError(f"callbacks must be a list of functions; got {callbacks!r}.")

    def _check_fit_arguments(
        self, *, has_x_val: bool, has_val_targets: bool, is_warm_start: bool
    ) -> None:
        """Raise ValueError if the arguments of `fit` conflict with the parameters."""
        has_cv = self.cv is not None
        if isinstance(self.loss, str) and self.loss == CUSTOM:
            raise ValueError(
                f"loss={CUSTOM!r} is a placeholder, because a model file holds no code. Set loss "
                "to your loss object before calling fit."
            )
        if has_val_targets and not has_x_val:
            raise ValueError("y_val and sample_weight_val require X_val; got X_val=None.")
        if has_cv and (has_x_val or not self.early_stopping):
            raise ValueError(
                f"cv={self.cv!r} selects the number of rounds, so it can be combined with neither "
                "X_val nor early_stopping=False."
            )
        if is_warm_start and (has_cv or (is_auto(self.n_estimators) and not has_x_val)):
            raise ValueError(
                "A warm start cannot validate on folds of X, because the fitted model has seen the "
                "rows. Pass X_val, or set an integer n_estimators and cv=None."
            )

    def _get_warm_start_params(self) -> dict[str, Any]:
        """Return the parameters, with the first fit's value for each "auto" but n_estimators."""
        params = self.get_params(deep=False)
        for name, value in params.items():
            if is_auto(value) and name != "n_estimators":
                params[name] = self.resolved_params_.get(name, value)
        return params

    def _uses_early_stopping(self, has_x_val: bool, n_rows: float) -> bool:
        if not is_auto(self.early_stopping):
            return bool(self.early_stopping)
        if has_x_val or self.cv is not None:
            return True
        return is_auto(self.n_estimators) and n_rows >= MIN_ROWS_FOR_VALIDATION

    def _get_serializable_params(self, params: dict[str, Any]) -> dict[str, Any]:
        serializable = params | {"cv": serialize_cv_param(params["cv"]), "callbacks": None}
        # A model file holds no code, and a metric that is only recorded is not worth an error.
        metrics = _name_metrics(params["eval_metrics"])
        if not all(isinstance(metric, str) for metric in metrics.values()):
            serializable["eval_metrics"] = {
                name: metric for name, metric in metrics.items() if isinstance(metric, str)
            }
        for name in ("loss", "scoring"):
            if not isinstance(params[name], str | None):
                serializable[name] = CUSTOM
        return serializable
