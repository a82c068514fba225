"""BARTRegressor and BARTClassifier."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.targets import encode_labels, validate_numeric, validate_weights
from fasttrees.distributed.predict import dispatch_dask
from fasttrees.distributed.task_runner import run_tasks
from fasttrees.estimators.bart_diagnostics import (
    Diagnostics,
    compute_diagnostics,
    format_convergence_warning,
    format_diagnostics,
    get_max_r_hat,
)
from fasttrees.estimators.base import NON_NEGATIVE, BaseTreeEstimator
from fasttrees.estimators.class_labels import export_classes, import_classes
from fasttrees.estimators.fit_input import FitInput, distribute_dask_arguments, validate_fit_input
from fasttrees.estimators.mixins import TreeClassifierMixin, TreeRegressorMixin
from fasttrees.estimators.shared_docs import SHARED_DOCS
from fasttrees.estimators.summary import SummaryRows
from fasttrees.estimators.training_data import build_training_data
from fasttrees.model.links import IDENTITY, PROBIT, Link
from fasttrees.model.validation import check_invariant
from fasttrees.train.bart.chain_length import compute_sweep_budget, plan_longer_run
from fasttrees.train.bart.chains import (
    CHAIN_BYTES_PER_ROW,
    McmcParams,
    Posterior,
    merge_chains,
    run_chains,
)
from fasttrees.train.bart.diagnostics import MAX_R_HAT
from fasttrees.train.bart.likelihoods import GaussianLikelihood, Likelihood, ProbitLikelihood
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.progress_bar import open_progress_bar
from fasttrees.utils.typing import Float64Array

# init="auto" is "greedy" from this value of n_samples * n_features. On smaller data, random
# proposals find the splits equally fast.
GREEDY_INIT_THRESHOLD = 500_000
AUTO_N_BURN = 500  # in the first run
# thin="auto" starts at AUTO_THIN_ROW_BUDGET // n_samples, clipped. Sweeps over few rows are cheap,
# so more of them are run to improve mixing.
AUTO_THIN_ROW_BUDGET = 10_000
MIN_AUTO_THIN = 2
MAX_AUTO_THIN = 10
# A prediction interval is estimated from 10 / (1 - level) noise samples, clipped to this range.
MIN_NOISE_SAMPLES = 1000
MAX_NOISE_SAMPLES = 10**6

POSITIVE = ParamConstraint(real_interval=(0, math.inf), brackets="()")
OPEN_UNIT_INTERVAL = ParamConstraint(real_interval=(0, 1), brackets="()")

_fill_bart_docstring = fill_docstring(
    **SHARED_DOCS,
    bart_parameters="""
        n_estimators : int, default=200
            Number of trees in each posterior draw.
        n_burn : "auto" or int, default="auto"
            Number of initial sweeps that each chain discards. A sweep updates every tree once.
            "auto" starts at 500. If `n_burn` and `thin` are both "auto" and the chains have not
            mixed, they run again with both values increased, within a bounded budget.
        n_draws : int, default=250
            Number of draws that each chain records after the burn-in.
        thin : "auto" or int, default="auto"
            Number of sweeps per recorded draw. "auto" starts at 10 up to 1,000 rows, and at
            lower values, down to 2, for larger data.
        n_chains : int, default=4
            Number of independent MCMC chains. They run in parallel.
        init : {"auto", "root", "greedy"}, default="auto"
            Initial trees of each chain: single leaves ("root"), or the result of gradient
            boosting with early stopping ("greedy"). "auto" is "greedy" if
            ``n_samples * n_features >= 500_000``.
        alpha : float, default=0.95
            Prior probability that the root is split, in (0, 1). A node at depth d is split with
            prior probability ``alpha / (1 + d) ** beta``.
        beta : float, default=2.0
            Non-negative depth exponent of that prior. Larger values favor shallower trees.
        k : float, default=2.0
            Number of prior standard deviations of the sum of trees that equal half the range of
            `y`, or 3 on the probit scale. Larger values shrink the leaf values more.
        sparse : bool, default=False
            Whether to learn each feature's split probability under a sparse Dirichlet prior.
            Use it if few of the features are informative.
        """,
    diagnostics_="""
        diagnostics_ : dict
            Convergence diagnostics. "r_hat" and "ess" hold the rank-normalized and folded split
            R-hat and the bulk effective sample size of "prediction" (the worst of 32 training
            rows) and, in a regressor, of "sigma". "acceptance" holds the acceptance rates of
            "grow", "prune" and "change" moves. "mixed" is True if every R-hat is at most 1.1.
            `fit` emits a ``ConvergenceWarning`` if one is larger.
        """,
    level="""
        level : float, default=0.9
            Posterior probability of the central interval, in (0, 1).
        """,
    returns_intervals="""
        intervals : ndarray of shape (n_samples, 2)
            The lower and upper bound for each row.
        """,
)


def _compute_central_intervals(samples: Float64Array, level: float) -> Float64Array:
    """Return the bounds, of shape (n_columns, 2), of the central interval of each column."""
    quantiles = [(1 - level) / 2, (1 + level) / 2]
    return np.quantile(np.ascontiguousarray(samples.T), quantiles, axis=1, method="hazen").T


@dataclass(kw_only=True, eq=False, repr=False)
class BaseBART(BaseTreeEstimator):
    """Base class of the BART estimators."""

    n_estimators: int = 200
    n_burn: int | str = "auto"
    n_draws: int = 250
    thin: int | str = "auto"
    n_chains: int = 4
    init: str = "auto"
    alpha: float = 0.95
    beta: float = 2.0
    k: float = 2.0
    sparse: bool = False

    sigma_: Float64Array = field(init=False)
    diagnostics_: Diagnostics = field(init=False)
    _link: ClassVar[Link]
    _requires_dense_bins: ClassVar[bool] = True
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "n_estimators": ParamConstraint(min_integer=1),
        "n_draws": ParamConstraint(min_integer=1),
        "n_chains": ParamConstraint(min_integer=1),
        "thin": ParamConstraint(("auto",), min_integer=1),
        "n_burn": ParamConstraint(("auto",), min_integer=0),
        "init": ParamConstraint(("auto", "root", "greedy")),
        "alpha": OPEN_UNIT_INTERVAL,
        "beta": NON_NEGATIVE,
        "k": POSITIVE,
        "sparse": ParamConstraint((True, False)),
    }

    def _make_likelihood(self, data: TrainingData) -> Likelihood:
        raise NotImplementedError

    def _resolve_thin(self, data: TrainingData) -> int:
        if self.thin != "auto":
            return int(self.thin)
        return min(max(AUTO_THIN_ROW_BUDGET // len(data.y), MIN_AUTO_THIN), MAX_AUTO_THIN)

    def _resolve_init(self, data: TrainingData) -> str:
        if self.init != "auto":
            return self.init
        return "greedy" if len(data.y) * len(data.schema) >= GREEDY_INIT_THRESHOLD else "root"

    def _sample_posterior(self, data: TrainingData, params: McmcParams) -> Posterior:
        task = functools.partial(run_chains, self._make_likelihood, params)
        bytes_per_row = CHAIN_BYTES_PER_ROW + params.n_trees
        total_sweeps = params.n_chains * params.n_sweeps
        with open_progress_bar(self.verbose, total_sweeps, "sweep") as update_progress:
            results = run_tasks(
                task, data, range(params.n_chains), self.n_jobs, bytes_per_row, update_progress
            )
            return merge_chains(data, params, list(results))

    def _sample_until_mixed(
        self, data: TrainingData, params: McmcParams
    ) -> tuple[McmcParams, Posterior, Diagnostics]:
        """Run longer chains until they mix or exhaust the budget, and return the last run.

        Each run starts from the initial trees. The result then depends only on the last `params`,
        and no chain state outlives a task on a Dask worker.
        """
        remaining_sweeps = 0
        if self.n_burn == "auto" and self.thin == "auto":
            remaining_sweeps = compute_sweep_budget(params, len(data.y))
        while True:
            posterior = self._sample_posterior(data, params)
            diagnostics = compute_diagnostics(posterior, data)
            remaining_sweeps -= params.n_sweeps
            next_params = plan_longer_run(params, get_max_r_hat(diagnostics), remaining_sweeps)
            if next_params is None:
                return params, posterior, diagnostics
            params = next_params

    def _fit_posterior(self, fit_input: FitInput, **extra_attributes: object) -> Self:
        """Run the chains, and set the fitted attributes, including `extra_attributes`."""
        seed = self._resolve_seed()
        data = build_training_data(self, fit_input, None)
        init = self._resolve_init(data)
        params = McmcParams(
            n_trees=int(self.n_estimators),
            n_burn=AUTO_N_BURN if self.n_burn == "auto" else int(self.n_burn),
            n_draws=int(self.n_draws),
            thin=self._resolve_thin(data),
            n_chains=int(self.n_chains),
            is_greedy=init == "greedy" and bool(np.ptp(data.y)),
            is_sparse=self.sparse,
            alpha=float(self.alpha),
            beta=float(self.beta),
            k=float(self.k),
            seed=seed,
        )
        params, posterior, diagnostics = self._sample_until_mixed(data, params)
        attributes = extra_attributes | {"sigma_": posterior.sigmas, "diagnostics_": diagnostics}
        self._set_fitted_state(
            posterior.ensemble,
            seed,
            attributes,
            max_bins=data.max_bins,
            init=init,
            n_burn=params.n_burn,
            thin=params.thin,
        )
        r_hat = get_max_r_hat(diagnostics)
        if r_hat > MAX_R_HAT:
            message = format_convergence_warning(r_hat, params)
            # The frames above this one are fit, its decorator and the caller.
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return self

    def _map_draw_batches(
        self, X: Any, function: Callable[[Float64Array], Float64Array], axis: int = 0
    ) -> Float64Array:
        """Apply `function` to batches of raw predictions, and concatenate along `axis`.

        Each batch has shape (n_chains * n_draws, n_batch_rows).
        """
        batches = self._fitted_ensemble._iter_draw_predictions(self._encode_input(X), self.n_jobs)
        return np.concatenate([function(batch) for batch in batches], axis)

    @dispatch_dask
    @_fill_bart_docstring
    def apply(self, X: Any) -> Array:
        """Return the leaf that contains each row, in each distinct tree of `ensemble_`.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        leaves : ndarray of shape (n_samples, len(ensemble_))
            Node indices. Consecutive draws share a tree until its structure changes.
        """
        return self._fitted_ensemble._find_leaves(self._encode_input(X), self.n_jobs)

    def _describe_size(self) -> SummaryRows:
        draws = self.ensemble_._draws
        assert draws is not None
        return [
            ("trees per draw", f"{draws.tree_indices.shape[1]:,}"),
            ("leaves per draw", f"{len(draws.leaf_values) / len(draws):,.0f}"),
            ("draws", f"{len(draws):,}"),
        ]

    def _describe_fit(self) -> SummaryRows:
        rows = format_diagnostics(self.diagnostics_)
        if not self._link.is_identity:  # a probit model has a constant sigma
            return rows
        [[lower, upper]] = _compute_central_intervals(self.sigma_.reshape(-1, 1), 0.9)
        sigma = f"{self.sigma_.mean():.4g} (90% interval: {lower:.4g} to {upper:.4g})"
        return [("sigma", sigma), *rows]

    def _export_fitted_state(self) -> dict[str, Any]:
        return {"sigma": self.sigma_, "diagnostics": self.diagnostics_}

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        self.sigma_ = state["sigma"]
        self.diagnostics_ = state["diagnostics"]
        draws = self.ensemble_._draws
        check_invariant(draws is not None and len(draws) == self.sigma_.size, "draws")
        check_invariant(self.sigma_.ndim == 2 and np.isfinite(self.sigma_), "sigma")
        check_invariant(self.ensemble_.transform == self._link.name, "transform")
        format_diagnostics(self.diagnostics_)  # raises if the saved diagnostics are malformed


@_fill_bart_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class BARTRegressor(TreeRegressorMixin, BaseBART):
    """Bayesian additive regression trees (BART) with normal noise.

    The model is a sum of small trees, sampled from its posterior by Markov chain Monte Carlo
    (Chipman, George and McCulloch, 2010). It predicts intervals as well as means.

    Parameters
    ----------
    $common_parameters
    $bart_parameters
    sigma_df : float, default=3.0
        Degrees of freedom of the scaled inverse chi-squared prior on the noise variance.
    sigma_quantile : float, default=0.9
        Prior probability, in (0, 1), that the noise standard deviation is below the residual
        standard deviation of a linear fit to the binned features.

    Attributes
    ----------
    sigma_ : ndarray of shape (n_chains, n_draws)
        The noise standard deviation of a row with weight 1, in each draw.
    $diagnostics_
    $common_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fasttrees import BARTRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = BARTRegressor(n_estimators=50, n_draws=100).fit(X, y)
    >>> model.predict_interval(X[:3], level=0.9).shape
    (3, 2)
    """

    sigma_df: float = 3.0
    sigma_quantile: float = 0.9

    _link: ClassVar[Link] = IDENTITY
    _param_constraints: ClassVar[dict[str, ParamConstraint]] = {
        "sigma_df": POSITIVE,
        "sigma_quantile": OPEN_UNIT_INTERVAL,
    }

    @distribute_dask_arguments
    @_fill_bart_docstring
    def fit(
        self, X: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Sample the posterior distribution.

        Parameters
        ----------
        $X_fit
        $y_single_output
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative inverse variances: a row's noise variance is
            ``sigma_ ** 2 / sample_weight``. None uses the weights stored in `X` if it is a
            `Dataset` that has them, and 1 otherwise.

        Returns
        -------
        $returns_self
        """
        self._check_params()
        fit_input = validate_fit_input(X, y, sample_weight)
        return self._fit_posterior(fit_input._replace(y=validate_numeric(fit_input.y, "y")))

    def _make_likelihood(self, data: TrainingData) -> Likelihood:
        return GaussianLikelihood(data, float(self.sigma_df), float(self.sigma_quantile))

    @dispatch_dask
    @_fill_bart_docstring
    def predict(self, X: Any) -> Float64Array:
        """Predict the posterior mean.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        y : ndarray of shape (n_samples,)
            The mean over all draws.
        """
        return self._predict_raw(X).ravel()

    @_fill_bart_docstring
    def predict_draws(self, X: Any) -> Float64Array:
        """Predict the mean function, without noise, in each posterior draw.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        draws : ndarray of shape (n_chains * n_draws, n_samples)
            The predictions of each draw, in the order of ``sigma_.ravel()``.
        """
        return self._map_draw_batches(X, np.asarray, axis=1)

    @dispatch_dask
    @_fill_bart_docstring
    def predict_interval(
        self,
        X: Any,
        level: float = 0.9,
        kind: str = "prediction",
        sample_weight: ArrayLike | None = None,
    ) -> Float64Array:
        """Predict a central posterior interval for each row.

        Parameters
        ----------
        $X_predict
        $level
        kind : {"prediction", "mean"}, default="prediction"
            "prediction" bounds a new target value, including its noise. "mean" bounds the mean
            function.
        sample_weight : array-like of shape (n_samples,), default=None
            Positive inverse variances of the new targets, as in `fit`. None means 1. Ignored if
            ``kind="mean"``.

        Returns
        -------
        $returns_intervals
        """
        OPEN_UNIT_INTERVAL.check("level", level)
        ParamConstraint(("prediction", "mean")).check("kind", kind)
        if kind == "mean":
            return self._map_draw_batches(X, lambda raw: _compute_central_intervals(raw, level))
        matrix = self._encode_input(X)
        weights = validate_weights(sample_weight, "sample_weight", matrix.n_rows)
        if weights is not None and not weights.all():
            raise ValueError(
                "sample_weight must be positive in predict_interval, because a weight of 0 gives "
                f"an unbounded interval; got 0 at index {np.argmin(weights)}."
            )
        noise_scales = np.ones(matrix.n_rows) if weights is None else weights**-0.5
        noise = self._make_noise_samples(level)
        intervals = []
        start = 0
        for batch in self.ensemble_._iter_draw_predictions(matrix, self.n_jobs):
            # Adding the noise multiplies the size by len(noise), so the batch is divided by it.
            for means in np.array_split(batch, min(len(noise), batch.shape[1]), axis=1):
                stop = start + means.shape[1]
                samples = means + noise * noise_scales[start:stop]
                intervals.append(_compute_central_intervals(samples.reshape(noise.size, -1), level))
                start = stop
        return np.concatenate(intervals)

    def _make_noise_samples(self, level: float) -> Float64Array:
        """Return stratified noise of shape (n_samples_per_draw, n_chains * n_draws, 1).

        All rows use the same noise, so a row's interval does not depend on its batch.
        """
        min_samples = min(max(10 / (1 - level), MIN_NOISE_SAMPLES), MAX_NOISE_SAMPLES)
        n_samples_per_draw = math.ceil(min_samples / self.sigma_.size)
        n_samples = n_samples_per_draw * self.sigma_.size
        quantiles = (np.random.RandomState(0).permutation(n_samples) + 0.5) / n_samples
        standard_noise = special.ndtri(quantiles).reshape(n_samples_per_draw, -1, 1)
        return standard_noise * self.sigma_.reshape(-1, 1)


@_fill_bart_docstring
@dataclass(kw_only=True, eq=False, repr=False)
class BARTClassifier(TreeClassifierMixin, BaseBART):
    """Bayesian additive regression trees (BART) for binary classification, with a probit link.

    The model is a sum of small trees, sampled from its posterior by Markov chain Monte Carlo
    (Chipman, George and McCulloch, 2010). It predicts intervals for the class probability.

    Parameters
    ----------
    $common_parameters
    $bart_parameters

    Attributes
    ----------
    $classes_
    sigma_ : ndarray of shape (n_chains, n_draws)
        The standard deviation of the latent noise, which is 1 in every draw.
    $diagnostics_
    $common_attributes

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> from fasttrees import BARTClassifier
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = BARTClassifier(n_estimators=50, n_draws=100).fit(X, y)
    >>> model.predict_proba(X[:3]).shape
    (3, 2)
    """

    classes_: Array = field(init=False)
    _link: ClassVar[Link] = PROBIT

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    @distribute_dask_arguments
    @_fill_bart_docstring
    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Sample the posterior distribution.

        Sample weights are not supported: they scale the noise variance, which a probit model
        fixes at 1.

        Parameters
        ----------
        $X_fit
        $y_single_output

        Returns
        -------
        $returns_self
        """
        self._check_params()
        fit_input = validate_fit_input(X, y, None)
        if fit_input.weights is not None:
            raise ValueError(
                "BARTClassifier does not support sample weights, but X is a Dataset that has them. "
                "Build the Dataset with sample_weight=None."
            )
        classes, class_indices = encode_labels(fit_input.y, "y")
        if len(classes) > 2:
            raise ValueError(
                "Only binary classification is supported by BARTClassifier, but y has "
                f"{len(classes)} classes. Use sklearn.multiclass.OneVsRestClassifier, or another "
                "estimator."
            )
        return self._fit_posterior(fit_input._replace(y=class_indices), classes_=classes)

    def _make_likelihood(self, data: TrainingData) -> Likelihood:
        return ProbitLikelihood(data.y)

    @dispatch_dask
    @_fill_bart_docstring
    def predict_proba(self, X: Any) -> Float64Array:
        """Predict the posterior mean probability of each class.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        $returns_probabilities
        """
        probabilities = self._map_draw_batches(
            X, lambda raw: special.ndtr(raw.T, order="C").mean(axis=1)
        )
        if len(self.classes_) == 1:
            return np.ones((len(probabilities), 1))
        return np.column_stack([1 - probabilities, probabilities])

    @dispatch_dask
    @_fill_bart_docstring
    def predict(self, X: Any) -> Array:
        """Predict the class with the higher posterior mean probability.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        y : ndarray of shape (n_samples,)
            The predicted class labels.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_.take(class_indices)

    @_fill_bart_docstring
    def predict_draws(self, X: Any) -> Float64Array:
        """Predict the probability of ``classes_[1]`` in each posterior draw.

        Parameters
        ----------
        $X_predict

        Returns
        -------
        draws : ndarray of shape (n_chains * n_draws, n_samples)
            The probabilities of each draw, ordered by chain.
        """
        return self._map_draw_batches(X, special.ndtr, axis=1)

    @dispatch_dask
    @_fill_bart_docstring
    def predict_interval(self, X: Any, level: float = 0.9, kind: str = "mean") -> Float64Array:
        """Predict a central posterior interval for the probability of ``classes_[1]``.

        Parameters
        ----------
        $X_predict
        $level
        kind : {"mean"}, default="mean"
            A classifier supports only "mean", which bounds the probability.

        Returns
        -------
        $returns_intervals
        """
        OPEN_UNIT_INTERVAL.check("level", level)
        ParamConstraint(("mean",)).check("For a classifier, kind", kind)
        return self._map_draw_batches(
            X, lambda raw: special.ndtr(_compute_central_intervals(raw, level))
        )

    def _export_fitted_state(self) -> dict[str, Any]:
        return super()._export_fitted_state() | {"classes": export_classes(self.classes_)}

    def _import_fitted_state(self, state: dict[str, Any]) -> None:
        super()._import_fitted_state(state)
        n_classes = 1 if len(state["classes"]["labels"]) == 1 else 2
        self.classes_ = import_classes(state["classes"], n_classes)
