"""The base class of all estimators: common parameters, fitted attributes, summary and save."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state

from fasttrees.data.binning.fit_bin_mapper import DEFAULT_MAX_BINS
from fasttrees.data.feature_matrix import Array, FeatureMatrix
from fasttrees.data.schema.schema import Schema
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.estimators.param_serialization import serialize_params
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.estimators.summary import (
    Summary,
    SummaryRows,
    describe_features,
    describe_params,
    describe_task,
)
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.serialization import write_model
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import (
    HANDLE_UNKNOWN_CONSTRAINT,
    MAX_BINS_CONSTRAINT,
    ParamConstraint,
    check_n_jobs,
)
from fasttrees.utils.typing import Float64Array

NON_NEGATIVE = ParamConstraint(real_interval=(0, math.inf), brackets="[)")
MAX_FEATURES = ParamConstraint(
    choices=(None, "sqrt", "log2"), min_integer=1, real_interval=(0, 1), brackets="(]"
)
# These do not describe the fitted trees, so `save` writes their current values.
_RUNTIME_PARAMS = ("handle_unknown", "n_jobs", "verbose", "warm_start")


def resolve_max_features(
    max_features: float | str | None, n_features: int, rounding: Callable[[float], int]
) -> int:
    """Return the number of features per split. `rounding` applies to a fractional value."""
    if max_features is None:
        return n_features
    if isinstance(max_features, str):
        function = {"sqrt": math.sqrt, "log2": math.log2}[max_features]
        return max(1, int(function(n_features)))
    if isinstance(max_features, Integral):
        return min(int(max_features), n_features)
    # Rounding to 6 decimals first keeps a product such as 0.7 * 10 at an exact integer.
    return max(1, rounding(round(max_features * n_features, 6)))


@dataclass(kw_only=True, eq=False, repr=False)
class BaseTreeEstimator(BaseEstimator):
    """Base class of all estimators.

    Parameters are dataclass fields. Each subclass lists the constraints of the parameters that it
    adds in `_param_constraints`; they are merged along the method resolution order.
    """

    categorical_features: Any = "from_dtype"
    handle_unknown: str = "missing"
    max_bins: int | str = "auto"
    n_jobs: int | None = None
    random_state: int | np.random.Generator | np.random.RandomState | None = 0
    verbose: bool | str = "auto"

    ensemble_: Ensemble = field(init=False)
    _seed: int = field(init=False)
    _fit_params: dict[str, Any] = field(init=False)  # get_params() at the time of the fit
    _supports_multi_output: ClassVar[bool] = False
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "handle_unknown": HANDLE_UNKNOWN_CONSTRAINT,
        "max_bins": MAX_BINS_CONSTRAINT,
        "verbose": ParamConstraint(("auto", True, False), min_integer=0),
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        tags.target_tags.multi_output = self._supports_multi_output
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "ensemble_" in vars(self)

    @property
    def schema_(self) -> Schema:
        """The `names`, `kinds` and `levels` (categories) of the features."""
        return self._fitted_ensemble.schema

    @property
    def n_features_in_(self) -> int:
        """Number of features seen during `fit`."""
        return len(self.schema_)

    @property
    def feature_names_in_(self) -> Array:
        """Feature names seen during `fit`. Defined only if all column names are strings."""
        names = self.schema_.names
        if not self.schema_.is_named or not all(isinstance(name, str) for name in names):
            raise AttributeError(
                "feature_names_in_ is defined only if all column names of the training data are "
                "strings."
            )
        return np.array(names, object)

    @property
    def feature_importances_(self) -> Float64Array:
        """Each feature's fraction of the total gain of all splits."""
        return self._fitted_ensemble._compute_feature_importances()

    def summary(self) -> Summary:
        """Describe the fitted model.

        Returns
        -------
        Summary
            The task, the model's size and scores, the inferred kind and the importance of each
            feature, and those of `resolved_params_` that apply to this fit. It prints as text, and
            renders as HTML in a notebook.
        """
        ensemble = self._fitted_ensemble
        schema = ensemble.schema
        task_rows = describe_task(schema, getattr(self, "classes_", None), len(ensemble.base))
        sections: dict[str, SummaryRows] = {
            "Model": [*task_rows, *self._describe_size(), *self._describe_fit()],
            "Features": describe_features(schema, self.feature_importances_),
            "Parameters": describe_params(type(self), self.resolved_params_, schema),
        }
        return Summary(type(self).__name__, sections)

    @dispatch_dask
    @fill_docstring(**SHARED_DOCS)
    def encode_features(self, X: Any) -> Float64Array:
        """Convert input rows to the matrix that the trees read.

        It is the input of the models from `export.to_lightgbm` and `export.to_treelite`, and of
        `Ensemble.compile_predictor`.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        ndarray of shape (n_samples, n_inputs)
            The number or category code of each feature, or NaN if it is missing, followed by the
            derived features. For a numeric table it equals `X`.
        """
        return self._fitted_ensemble._build_input_matrix(self._encode_input(X))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a file that `fasttrees.load` reads.

        The file contains no pickle, and every later release can read it. It stores the parameters
        that the trees were fitted with, and the current `handle_unknown`, `n_jobs`, `verbose` and
        `warm_start`.

        Parameters
        ----------
        path : str or os.PathLike
            Path of the model file. An existing regular file is replaced atomically.
        """
        ensemble = self._fitted_ensemble
        # A user's subclass is saved as the fasttrees class that it derives from.
        saved_class = next(
            cls for cls in type(self).__mro__ if cls.__module__.startswith("fasttrees.")
        )
        params = {
            name: getattr(self, name) if name in _RUNTIME_PARAMS else self._fit_params[name]
            for name in saved_class().get_params()
        }
        saved_class(**params)._check_params()  # load would reject an invalid runtime parameter
        if isinstance(params["random_state"], np.random.Generator | np.random.RandomState):
            params["random_state"] = self._seed
        metadata = {
            "class": saved_class.__name__,
            "settings": serialize_params(self._get_serializable_params(params)),
            "resolved": serialize_params(self._get_serializable_params(self.resolved_params_)),
            "seed": self._seed,
        }
        write_model(path, ensemble, metadata, self._export_fitted_state())

    # Helpers for fit.

    def _collect_param_constraints(self) -> dict[str, ParamConstraint]:
        constraints: dict[str, ParamConstraint] = {}
        for cls in reversed(type(self).__mro__):
            constraints |= vars(cls).get("_param_constraints", {})
        return constraints

    def _check_params(self) -> None:
        for name, constraint in self._collect_param_constraints().items():
            constraint.check(name, getattr(self, name))
        check_n_jobs(self.n_jobs)

    def _resolve_seed(self) -> int:
        """Return the integer seed of one fit. This advances `random_state` if it is a generator."""
        random_state: object = self.random_state
        if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32:
            return int(random_state)
        if isinstance(random_state, np.random.Generator):
            return int(random_state.integers(2**32))
        if random_state is None or isinstance(random_state, np.random.RandomState):
            return int(check_random_state(random_state).randint(2**32, dtype=np.int64))
        raise ValueError(
            "random_state must be None, a NumPy generator or an integer in [0, 2**32 - 1]; "
            f"got {random_state!r}."
        )

    def _get_init_model(self) -> Ensemble | None:
        """Return the ensemble that a warm start continues, or None."""
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return None
        n_fitted = self.ensemble_._n_groups
        if self.n_estimators != "auto" and self.n_estimators < n_fitted:
            raise ValueError(
                f"n_estimators={self.n_estimators} is below the {n_fitted} already fitted. "
                "Increase n_estimators, or set warm_start=False."
            )
        return self.ensemble_

    def _set_fitted_state(
        self, ensemble: Ensemble, seed: int, attributes: dict[str, Any], **selected_params: Any
    ) -> None:
        """Set all fitted attributes in one update, so that a failed fit changes none.

        `selected_params` holds the parameter values that were selected from the data.
        """
        params = self.get_params(deep=False)
        self.__dict__.update(
            attributes,
            ensemble_=ensemble,
            resolved_params_=params | selected_params | {"random_state": seed},
            _fit_params=params,
            _seed=seed,
        )

    # Helpers for prediction.

    def _check_fitted(self) -> None:
        if "ensemble_" not in self.__dict__:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    @property
    def _fitted_ensemble(self) -> Ensemble:
        """`ensemble_`, or a NotFittedError."""
        self._check_fitted()
        return self.ensemble_

    def _encode_input(self, X: Any) -> FeatureMatrix:
        self._check_fitted()
        return self.ensemble_._encode_input(X, self.handle_unknown, type(self).__name__)

    def _predict_raw(self, X: Any) -> Float64Array:
        """Return raw predictions of shape (n_rows, n_outputs)."""
        matrix = self._encode_input(X)
        return self.ensemble_._compute_raw_predictions(matrix, self.n_jobs)

    # Hooks for subclasses.

    def _get_auto_max_bins(self, n_rows: int) -> int:
        """Return the initial value for max_bins="auto"."""
        return DEFAULT_MAX_BINS

    def _refine_auto_max_bins(
        self, schema: Schema, bin_mapper: BinMapper, n_rows: int
    ) -> int | None:
        """Return a higher value for max_bins="auto" if `bin_mapper` is too coarse, else None."""
        return None

    def _describe_size(self) -> SummaryRows:
        """Return the rows of the "Model" section of `summary` that precede the scores."""
        return [("trees", f"{len(self.ensemble_):,}"), ("leaves", f"{self.ensemble_._n_leaves:,}")]

    def _describe_fit(self) -> SummaryRows:
        """Return the estimator's additional rows for the "Model" section of `summary`."""
        raise NotImplementedError

    def _get_serializable_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return `params` with callables and other objects replaced by plain data."""
        return params

    def _export_fitted_state(self) -> dict[str, Any]:
        """Return the fitted state other than the ensemble, as arrays and JSON values."""
        return {}

    def _import_fitted_state(self, fitted_state: dict[str, Any]) -> None:
        """Validate and restore the result of `_export_fitted_state`."""
        raise NotImplementedError
