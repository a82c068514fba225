"""Lazy prediction on Dask collections."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.frame import is_dask_collection
from fasttrees.distributed.alignment import call_with_aligned_rows, make_alignment_error
from fasttrees.distributed.client import DaskCollection
from fasttrees.distributed.lineage import (
    are_co_aligned,
    find_shuffles,
    freeze_frame,
    have_same_row_order,
    is_dask_array,
    is_dask_frame,
    unwrap_xarray,
)
from fasttrees.utils.optional_imports import import_optional

Method = TypeVar("Method", bound=Callable[..., Any])


def dispatch_dask(method: Method) -> Method:
    """Decorate an estimator method so that it maps a Dask collection `X` to a Dask collection.

    The first axis of the method's result must have one entry per row of `X`. A `sample_weight`
    argument is partitioned like `X`.
    """
    signature = inspect.signature(method)

    @functools.wraps(method)
    def dispatch(estimator: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_dask_collection, (X, *args, *kwargs.values()))):
            return method(estimator, X, *args, **kwargs)
        _, *items = signature.bind(estimator, X, *args, **kwargs).arguments.items()
        arguments = dict(items)
        X = unwrap_xarray(X)
        if is_dask_frame(X) or is_dask_array(X):
            del arguments["X"]
            return _map_partitions(estimator, method.__name__, X, arguments)
        return call_with_aligned_rows(lambda values: method(estimator, **values), arguments)

    return cast(Method, dispatch)


@dataclass(frozen=True, eq=False)
class _PartitionPredictor:
    predict: Callable[..., Array]
    empty_result: Array  # for a partition without rows, which `predict` rejects


def _predict_partition(partition: Any, predictor: _PartitionPredictor, weights: Any = None) -> Any:
    """Predict one partition. A pandas partition gives a pandas result with the same index."""
    kwargs = {} if weights is None else {"sample_weight": weights}
    result = predictor.empty_result
    if partition.shape[0]:
        result = predictor.predict(partition, **kwargs)
    if not hasattr(partition, "iloc") or result.ndim > 2:
        return result
    pandas = import_optional("pandas")
    container = pandas.Series if result.ndim == 1 else pandas.DataFrame
    return container(result, index=partition.index)


def _make_predictor(
    estimator: Any, method_name: str, kwargs: dict[str, Any]
) -> _PartitionPredictor:
    # The prediction for one row of missing values gives the dtype and shape of the result.
    # Offset and exposure columns cannot be missing.
    offset_features = estimator._fitted_ensemble._feature_transform.offset_features
    example_row = {
        feature.name: 1 if index in offset_features else None
        for index, feature in enumerate(estimator.schema_)
    }
    example_result = getattr(estimator, method_name)(example_row, **kwargs)
    if isinstance(example_result, list):
        raise ValueError(
            f"X cannot be a Dask collection, because {method_name} returns a list of "
            f"{len(example_result)} arrays for a multi-output model. Pass X.compute()."
        )
    # The result is computed later, and the copy keeps it independent of any later fit.
    method = getattr(copy.copy(estimator), method_name)
    return _PartitionPredictor(
        predict=lambda partition, **weights: method(partition, **kwargs, **weights),
        empty_result=example_result[:0],
    )


def _to_sized_array(values: Any) -> DaskCollection:
    """Return `values` as a Dask array with known chunk sizes, which may require a computation."""
    if is_dask_frame(values):
        values = freeze_frame(values).to_dask_array()
    if not is_dask_array(values):
        return import_optional("dask.array").from_array(np.asarray(values))
    return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values


def _partition_weights(X: DaskCollection, weights: Any) -> tuple[DaskCollection, DaskCollection]:
    """Return `X` and `weights` with equal row counts in each partition."""
    if is_dask_frame(X) and is_dask_frame(weights) and are_co_aligned(X, weights):
        return X, weights
    X = freeze_frame(X) if is_dask_frame(X) else _to_sized_array(X)
    weights = _to_sized_array(weights)
    if not have_same_row_order(find_shuffles(X.dask), find_shuffles(weights.dask)):
        raise make_alignment_error("X", "sample_weight")
    row_counts = X.chunks[0] if is_dask_array(X) else tuple(X.map_partitions(len).compute())
    if weights.shape not in [(sum(row_counts),), (sum(row_counts), 1)]:
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but X has {sum(row_counts)} rows."
        )
    weights = weights.ravel().rechunk((row_counts,))
    if is_dask_array(X):
        return X, weights
    meta = import_optional("pandas").Series(dtype=float)
    from_graph = import_optional("dask.dataframe").from_graph
    return X, from_graph(dict(weights.dask), meta, X.divisions, weights.__dask_keys__(), "weights")


def _map_partitions(
    estimator: Any, method_name: str, X: DaskCollection, kwargs: dict[str, Any]
) -> DaskCollection:
    weights = None
    if kwargs.get("sample_weight") is not None and not np.isscalar(kwargs["sample_weight"]):
        X, weights = _partition_weights(X, unwrap_xarray(kwargs.pop("sample_weight")))
    predictor = _make_predictor(estimator, method_name, kwargs)
    delayed_predictor = import_optional("dask").delayed(predictor, traverse=False)
    if is_dask_frame(X):
        meta = _predict_partition(X._meta, predictor)
        return X.map_partitions(
            _predict_partition, delayed_predictor, weights, meta=meta, enforce_metadata=False
        )
    # Axis labels: "r" for rows, "c" for the columns of X, "k" and "l" for the result's other axes.
    meta = predictor.empty_result
    result_axes = "rkl"[: meta.ndim]
    return import_optional("dask.array").blockwise(
        _predict_partition,
        result_axes,
        X.rechunk({1: -1}),
        "rc",
        delayed_predictor,
        None,
        weights,
        None if weights is None else "r",
        new_axes=dict(zip(result_axes[1:], meta.shape[1:], strict=True)),
        concatenate=True,
        meta=meta,
    )
