"""GradientBoostingRegressor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from fasttrees.data.input.targets import validate_numeric
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.boosting.auto_params import is_auto
from fasttrees.estimators.boosting.base import BaseGradientBoosting, EncodedTargets, ResolvedLoss
from fasttrees.estimators.boosting.docstrings import BOOSTING_DOCS
from fasttrees.estimators.boosting.outputs import convert_to_targets
from fasttrees.estimators.boosting.params import (
    AUTO,
    check_per_output_param,
    expand_per_output_param,
)
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.mixins import TreeRegressorMixin
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import EXP, IDENTITY, SORTED
from fasttrees.model.validation import check_invariant
from fasttrees.train.boosting.custom_loss import CustomLoss
from fasttrees.train.boosting.losses import (
    MIN_TARGET_SCALE,
    Huber,
    Loss,
    MultiOutputLoss,
    Pinball,
    SquaredError,
    Tweedie,
    combine_losses,
)
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.pilot import estimate_huber_delta
from fasttrees.train.training_data import Targets, TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array

_QUANTILE_CONSTRAINT = ParamConstraint(real_interval=(0, 1), brackets="()")
_DELTA_CONSTRAINT = ParamConstraint(AUTO, real_interval=(MIN_TARGET_SCALE, math.inf), brackets="[)")
_LINK_CONSTRAINT = ParamConstraint(("identity", "log"))


@fill_docstring(**BOOSTING_DOCS)
@dataclass(kw_only=True, eq=False, repr=False)
class GradientBoostingRegressor(TreeRegressorMixin, BaseGradientBoosting):
    """Gradient-boosted trees for one or several numeric targets.

    Parameters
    ----------
    loss : str or CustomLoss, default="squared_error"
        "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie", or
        a user-defined loss. The last three names use a log link.
    quantile : float or increasing list of float, default=0.5
        The quantiles that ``loss="quantile"`` predicts, each in (0, 1).
    huber_delta : "auto", float or list of float, default="auto"
        The absolute error beyond which the Huber loss is linear, for all targets or for each.
        "auto" is two median absolute deviations of the target's residuals from a pilot fit.
    tweedie_power : float, default=1.5
        The variance power of ``loss="tweedie"``, from 1 (Poisson) to 2 (gamma).
    exposure : str, int or None, default=None
        Name or index of a column of `X` that multiplies the prediction and is not a feature. It
        requires a log link.
    $boosting_parameters

    Attributes
    ----------
    $boosting_attributes

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from fasttrees import GradientBoostingRegressor
    >>> X, y = make_friedman1(1000, random_state=0)
    >>> model = GradientBoostingRegressor().fit(X[:800], y[:800])
    >>> model.score(X[800:], y[800:]) > 0.9
    True
    """

    loss: str | CustomLoss = "squared_error"
    quantile: float | Sequence[float] = 0.5
    huber_delta: float | Sequence[float] | str = "auto"
    tweedie_power: float = 1.5
    exposure: str | int | None = None

    _loss_descriptions: ClassVar[dict[str, str]] = {
        "squared_error": "mean squared error",
        "absolute_error": "mean absolute error",
        "huber": "mean Huber loss",
        "quantile": "mean pinball loss",
        "poisson": "mean Poisson deviance",
        "gamma": "mean gamma deviance",
        "tweedie": "mean Tweedie deviance",
    }
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "tweedie_power": ParamConstraint(real_interval=(1, 2)),
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._variance_power is not None
        return tags

    def _check_params(self) -> None:
        super()._check_params()
        check_per_output_param("huber_delta", self.huber_delta, _DELTA_CONSTRAINT)
        for quantile in self._quantiles or [self.quantile]:
            _QUANTILE_CONSTRAINT.check("quantile", quantile)
        if not (np.diff(self._quantiles) > 0).all():
            raise ValueError(f"quantile must be in increasing order; got {self.quantile!r}.")
        _LINK_CONSTRAINT.check("loss.link", getattr(self.loss, "link", "identity"))

    @property
    def _quantiles(self) -> list[Any]:
        quantile: Any = self.quantile
        return list(quantile) if np.ndim(quantile) else [quantile]

    @property
    def _variance_power(self) -> float | None:
        """The Tweedie power of the loss, or None if it has no log link."""
        if not isinstance(self.loss, str):
            return 1.0 if getattr(self.loss, "link", None) == "log" else None
        return {"poisson": 1.0, "gamma": 2.0, "tweedie": self.tweedie_power}.get(self.loss)

    def _validate_targets(self, fit_input: FitInput, name: str) -> FitInput:
        y = validate_numeric(fit_input.y.ravel(), name).reshape(fit_input.y.shape)
        if self._variance_power is not None:
            weighted_y = y if fit_input.weights is None else y[fit_input.weights > 0]
            minimum = weighted_y.min()
            allows_zero = self._variance_power < 2
            if minimum < 0 or (minimum == 0 and not allows_zero):
                bound = "at or above 0" if allows_zero else "above 0"
                raise ValueError(
                    f"loss={self.loss!r} requires every {name} {bound}; got {minimum}."
                )
            if name == "y" and not weighted_y.any(axis=0).all():
                raise ValueError(f"loss={self.loss!r} requires some y above 0; got only zeros.")
        return fit_input._replace(y=y)

    def _encode_targets(
        self, training: FitInput, validation: FitInput | None, init_model: Ensemble | None
    ) -> EncodedTargets:
        if self.exposure is not None and self._variance_power is None:
            raise ValueError(
                "exposure requires a log link (loss='poisson', 'gamma' or 'tweedie'); got "
                f"loss={self.loss!r}."
            )
        training = self._validate_targets(training, "y")
        if validation is not None:
            validation = self._validate_targets(validation, "y_val")
        return EncodedTargets(training, validation)

    def _make_loss(
        self,
        data: TrainingData,
        targets: EncodedTargets,
        params: Mapping[str, Any],
        pilot_params: BoostingParams,
    ) -> ResolvedLoss:
        training = data.get_training_targets()
        n_targets = training.y.size // len(training.y)
        columns = [training.select_output(index) for index in range(n_targets)]
        name = self.loss if isinstance(self.loss, str) else None
        if name == "quantile" and len(self._quantiles) > 1:
            if n_targets > 1:
                raise ValueError(
                    f"A list of quantiles requires a single target; y has {n_targets} columns. Fit "
                    "one model for each."
                )
            losses: list[Loss] = [Pinball(float(quantile)) for quantile in self._quantiles]
            return ResolvedLoss(MultiOutputLoss(losses, SORTED), {})
        if name == "huber":
            delta = params["huber_delta"]
            if is_auto(delta):
                delta = [
                    estimate_huber_delta(data._replace(y=column.y), pilot_params)
                    for column in columns
                ]
            deltas = expand_per_output_param("huber_delta", delta, n_targets)
            loss = combine_losses(list(map(Huber, deltas, columns)))
            return ResolvedLoss(loss, {"huber_delta": deltas[0] if n_targets == 1 else deltas})

        def make_column_loss(column: Targets) -> Loss:
            if self._variance_power is not None:
                return Tweedie(float(self._variance_power), column)
            if name == "quantile":
                return Pinball(float(self._quantiles[0]))
            if name == "absolute_error":
                return Pinball(0.5, loss_scale=2.0)
            return SquaredError(column)

        return ResolvedLoss(combine_losses([make_column_loss(column) for column in columns]), {})

    @dispatch_dask
    @fill_docstring(**BOOSTING_DOCS)
    def predict(self, X: Any) -> Float64Array:
        """Predict the targets. Several targets or quantiles have one column each.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        $returns_predictions
        """
        raw = self._predict_raw(X)
        return convert_to_targets(self.ensemble_.link, raw)

    @fill_docstring(**BOOSTING_DOCS)
    def score(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the coefficient of determination of the predictions.

        Parameters
        ----------
        $X_predict
        $y
        $sample_weight

        Returns
        -------
        score : float
            R squared, or with several quantiles the mean fraction of pinball loss explained.
        """
        if not self._fitted_ensemble.link.is_quantile:
            return super().score(X, y, sample_weight)
        return self._score_quantiles(X, y, sample_weight, self.resolved_params_["quantile"])

    @fill_docstring(**BOOSTING_DOCS)
    def staged_predict(self, X: Any) -> Iterator[Float64Array]:
        """Yield the result of `predict` after each round.

        Parameters
        ----------
        $X_predict

        Yields
        ------
        $returns_predictions
        """
        link = self._fitted_ensemble.link
        return (convert_to_targets(link, raw.copy()) for raw in self._iter_staged_raw(X))

    def _import_fitted_state(self, fitted: dict[str, Any]) -> None:
        super()._import_fitted_state(fitted)
        check_invariant(self.ensemble_.link in (IDENTITY, EXP, SORTED), "transform")
