"""Validation of the X, y and sample_weight arguments of `fit` and `score`."""

import functools
import inspect
import warnings
from typing import Any, NamedTuple, cast

from numpy.typing import ArrayLike
from sklearn.exceptions import DataConversionWarning

from fasttrees.data.dataset import Dataset
from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.frame import is_dask_collection, open_frame
from fasttrees.data.input.targets import validate_vector, validate_weights
from fasttrees.distributed.alignment import call_with_aligned_rows
from fasttrees.distributed.partitioned_matrix import DaskSource
from fasttrees.distributed.predict import Method
from fasttrees.utils.typing import Float64Array


class FitInput(NamedTuple):
    """Opened input data with its validated targets and sample weights."""

    X: Any  # a Dataset, a DaskSource, or the result of open_frame
    y: Array
    weights: Float64Array | None


def _align_dask_arguments(method: Method, keep_tables_distributed: bool) -> Method:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call_method(estimator: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_collections = any(map(is_dask_collection, (*args, *kwargs.values())))
        if not has_collections and "eval_sets" not in kwargs:
            return method(estimator, *args, **kwargs)
        estimator._check_params()  # before the computation, which can take minutes
        bound = signature.bind(estimator, *args, **kwargs)

        def call_with_values(values: dict[str, Any]) -> Any:
            call = signature.bind(estimator, *args, **kwargs)
            call.arguments.update(values)
            return method(*call.args, **call.kwargs)

        return call_with_aligned_rows(call_with_values, bound.arguments, keep_tables_distributed)

    return cast(Method, call_method)


def distribute_dask_arguments(method: Method) -> Method:
    """Decorate a `fit` that trains on a cluster.

    It receives a Dask `X` or `X_val` as a `DaskSource`, and the targets, weights and groups in
    memory, in the same row order.
    """
    return _align_dask_arguments(method, keep_tables_distributed=True)


def compute_dask_arguments(method: Method) -> Method:
    """Decorate a method that needs `X` and its targets, weights and groups in memory."""
    return _align_dask_arguments(method, keep_tables_distributed=False)


def validate_targets(
    X: object,
    n_rows: int,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    suffix: str = "",
    multi_output: bool = False,
) -> tuple[Array, Float64Array | None]:
    """Return the validated `y` and `weights`. If `X` is a Dataset, it supplies their defaults.

    `suffix`, such as "_val", is appended to the argument names in error messages.
    """
    if isinstance(X, Dataset):
        if y is None:
            y = X.y
        if weights is None:
            weights = X.sample_weight
    if y is None:
        # scikit-learn's estimator checks match this wording.
        raise ValueError(f"This requires y{suffix} to be passed, but the target y{suffix} is None.")
    targets = validate_vector(y, f"y{suffix}", n_rows, multi_output)
    return targets, validate_weights(weights, f"sample_weight{suffix}", n_rows)


def validate_fit_input(
    X: Any,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    suffix: str = "",
    multi_output: bool = False,
) -> FitInput:
    """Open `X`, and validate `y` and `weights` as `validate_targets` does."""
    if not isinstance(X, Dataset | DaskSource):
        X = open_frame(X)
    targets, sample_weight = validate_targets(X, X.n_rows, y, weights, suffix, multi_output)
    if len(getattr(y, "shape", ())) == 2 and not multi_output:
        message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    return FitInput(X=X, y=targets, weights=sample_weight)
