"""Partial dependence: the mean prediction with some features set to each point of a grid."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.data.feature_matrix import Array, FeatureMatrix, replace_columns
from fasttrees.data.input.frame import add_column_context
from fasttrees.data.input.scalars import to_category
from fasttrees.data.input.targets import validate_weights
from fasttrees.data.schema.feature_selection import resolve_feature_indices
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.explain.model_metadata import (
    FittedModel,
    decode_values,
    encode_input,
    get_ensemble,
    get_output_names,
)
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.model.ensemble import Ensemble
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array, Int64Array

ENTRY_BATCH_SIZE = 2**20  # matrix entries per prediction call
MIN_BATCH_ROWS = 1024

FeatureSelection = str | int | Iterable[str | int]
CustomValues = Mapping[Any, Iterable[Any]]


@dataclass(frozen=True, eq=False)
class Dependence:
    """The result of `partial_dependence`.

    As in scikit-learn, arrays have the output axis first and one grid axis per feature last.

    Parameters
    ----------
    feature_names : list of str
        The names of the one or two features.
    output_names : list of str
        One name per output.
    grid_values : list of ndarray
        The grid of each feature, with its original categories or datetimes.
    average : ndarray of shape (n_outputs, *grid_shape)
        The mean prediction or probability at each grid point.
    individual : ndarray of shape (n_outputs, n_samples, *grid_shape) or None
        The prediction of each row at each grid point, if requested.
    band : ndarray of shape (n_outputs, 2, *grid_shape) or None
        For BART, the lower and upper bounds of the credible interval of `average`.
    data_percentiles : list of ndarray
        The percentiles 0, 1, ..., 100 of each feature in `X`. Empty for a feature with categories.
    n_omitted_categories : list of int
        For each feature, the number of categories that occur in `X` but not in its grid.
    """

    feature_names: list[str]
    output_names: list[str]
    grid_values: list[Array]
    average: Float64Array
    individual: Float64Array | None
    band: Float64Array | None
    data_percentiles: list[Array]
    n_omitted_categories: list[int]


def _resolve_features(features: FeatureSelection, schema: Schema) -> list[int]:
    selection = features if np.iterable(features) and not isinstance(features, str) else [features]
    indices = resolve_feature_indices(selection, schema.names, "features")
    if len(indices) not in (1, 2) or len(set(indices)) < len(indices):
        raise ValueError(
            f"features must select one feature or two distinct features; got {features!r}."
        )
    return indices


def _encode_custom_values(
    custom_values: CustomValues | None, schema: Schema, feature_indices: list[int]
) -> dict[int, Float64Array]:
    """Return the encoded grid of each feature in `custom_values`, by feature index."""
    if custom_values is None:
        return {}
    if not isinstance(custom_values, Mapping):
        raise ValueError(
            "custom_values must be a dict that maps features to their grid values; got a "
            f"{type(custom_values).__name__}."
        )
    indices = resolve_feature_indices(custom_values, schema.names, "custom_values")
    grids = {}
    for index, values in zip(indices, custom_values.values(), strict=True):
        feature = schema[index]
        if index not in feature_indices:
            raise ValueError(f"custom_values lists {feature.name!r}, which is not in features.")
        entries = list(values) if np.iterable(values) and not isinstance(values, str) else []
        if not entries:
            raise ValueError(
                f"custom_values[{feature.name!r}] must be a non-empty sequence; got {values!r}."
            )
        with add_column_context(feature.name):
            grids[index] = np.array([_encode_grid_value(feature, entry) for entry in entries])
    return grids


def _encode_grid_value(feature: Feature, value: object) -> float:
    code = feature.encode_value(value, allow_unknown=True)
    if feature.levels and np.isnan(code) and to_category(value) is not None:
        raise ValueError(f"custom_values has the category {value!r}, which was not in training")
    return float(code)


def _check_percentiles(percentiles: tuple[float, float]) -> None:
    if np.shape(percentiles) != (2,) or not 0 <= percentiles[0] < percentiles[1] <= 1:
        raise ValueError(
            f"percentiles must be (lower, upper) with 0 <= lower < upper <= 1; got {percentiles!r}."
        )


def _build_grid(
    feature: Feature, values: Float64Array, resolution: int, percentiles: tuple[float, float]
) -> Float64Array:
    """Return at most `resolution` points, in increasing order, from the finite `values`."""
    if not len(values):
        raise ValueError(f"Cannot build a grid: feature {feature.name!r} has no finite value in X.")
    if not feature.levels:
        values = values.clip(*np.quantile(values, percentiles))
    distinct_values, counts = np.unique(values, return_counts=True)
    if feature.levels or len(distinct_values) <= resolution:
        most_frequent = np.argsort(-counts, kind="stable")[:resolution]
        return np.sort(distinct_values[most_frequent])
    # Equal steps in value would skip most rows of a skewed feature, and equal steps in rank would
    # skip its tails, so the steps are equal in the sum of both.
    scaled_ranks = np.linspace(0, 1, len(distinct_values))
    scaled_values = (distinct_values - distinct_values[0]) / np.ptp(distinct_values)
    return np.interp(np.linspace(0, 2, resolution), scaled_ranks + scaled_values, distinct_values)


def _compute_data_percentiles(feature: Feature, values: Float64Array) -> Array:
    if feature.levels or not len(values):
        return np.zeros(0)
    return decode_values(feature, np.percentile(values, np.arange(101), method="nearest"))


def _count_responses(ensemble: Ensemble) -> int:
    """Return the number of responses per row: one per output, or for BART one per draw."""
    return len(ensemble.base) if ensemble._draws is None else len(ensemble._draws)


def _predict_responses(
    ensemble: Ensemble, matrix: FeatureMatrix, n_jobs: int | None
) -> Float64Array:
    """Return predictions on the scale of the target, of shape (n_rows, n_responses)."""
    if ensemble._draws is None:
        return ensemble.link(ensemble._compute_raw_predictions(matrix, n_jobs))
    batches = list(ensemble._iter_draw_predictions(matrix, n_jobs))
    return ensemble.link(np.concatenate(batches, axis=1)).T


def _iter_grid_responses(
    ensemble: Ensemble,
    matrix: FeatureMatrix,
    feature_indices: list[int],
    points: Float64Array,
    n_jobs: int | None,
) -> Iterator[tuple[slice, Int64Array, Float64Array]]:
    """Yield (point slice, row indices, responses of shape (points, rows, n_responses)).

    `points` has shape (len(feature_indices), n_points). Each prediction call covers a batch of
    rows at several grid points, so that a small `matrix` needs few calls.
    """
    n_points = points.shape[1]
    n_responses = _count_responses(ensemble)
    batch_size = max(MIN_BATCH_ROWS, ENTRY_BATCH_SIZE // max(len(ensemble.schema), n_responses))
    for row_start in range(0, matrix.n_rows, batch_size):
        rows = np.arange(row_start, min(row_start + batch_size, matrix.n_rows))
        points_per_call = min(n_points, batch_size // len(rows))
        tiled_rows = matrix.take_rows(np.tile(rows, points_per_call))
        for point_start in range(0, n_points, points_per_call):
            point_stop = point_start + points_per_call
            # The last batch is padded with the last point, so that tiled_rows can be reused.
            point_indices = np.minimum(np.arange(point_start, point_stop), n_points - 1)
            columns = points[:, point_indices].repeat(len(rows), axis=1)
            batch = replace_columns(tiled_rows, dict(zip(feature_indices, columns, strict=True)))
            responses = _predict_responses(ensemble, batch, n_jobs)
            responses = responses.reshape(points_per_call, len(rows), n_responses)
            yield slice(point_start, point_stop), rows, responses[: n_points - point_start]


@fill_docstring(**INSPECTION_DOCS)
def partial_dependence(
    model: FittedModel,
    X: object,
    features: FeatureSelection,
    *,
    grid_resolution: int = 100,
    percentiles: tuple[float, float] = (0, 1),
    custom_values: CustomValues | None = None,
    individual: bool = False,
    level: float = 0.9,
    sample_weight: ArrayLike | None = None,
) -> Dependence:
    """Compute the partial dependence of predictions or probabilities on one or two features.

    Parameters
    ----------
    $model
    $X
    $features
    grid_resolution : int, default=100
        Maximum number of grid points per feature, at least 2. The grid holds the most frequent
        categories in `X`, every distinct value if there are few enough, or else values that
        span the range of the feature and are closer together where `X` has more values.
    $grid_params
    individual : bool, default=False
        Whether to also return the individual conditional expectation of each row.
    level : float, default=0.9
        Probability of BART's credible band, in (0, 1).
    sample_weight : array-like of shape (n_samples,) or None, default=None
        Weights of the rows in the average. None weights them equally.

    Returns
    -------
    Dependence
        The grid and the mean prediction at each of its points.
    """
    ParamConstraint(min_integer=2).check("grid_resolution", grid_resolution)
    ParamConstraint(real_interval=(0, 1), brackets="()").check("level", level)
    _check_percentiles(percentiles)
    ensemble = get_ensemble(model)
    schema = ensemble.schema
    matrix = encode_input(model, X)
    n_rows = matrix.n_rows
    feature_indices = _resolve_features(features, schema)
    weights = validate_weights(sample_weight, "sample_weight", n_rows)
    row_fractions = np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()

    custom_grids = _encode_custom_values(custom_values, schema, feature_indices)
    grids = []
    data_percentiles = []
    n_omitted_categories = []
    for index in feature_indices:
        feature = schema[index]
        column = matrix.get_column(index)
        values = column[np.isfinite(column)].astype(np.float64)
        if index in custom_grids:
            grids.append(custom_grids[index])
        else:
            grids.append(_build_grid(feature, values, grid_resolution, percentiles))
        data_percentiles.append(_compute_data_percentiles(feature, values))
        n_omitted_categories.append(len(np.setdiff1d(values, grids[-1])) if feature.levels else 0)
    grid_shape = tuple(len(grid) for grid in grids)
    points = np.stack(np.meshgrid(*grids, indexing="ij")).reshape(len(grids), -1)
    n_points = points.shape[1]
    n_outputs = len(ensemble.base)
    has_draws = ensemble._draws is not None

    means = np.zeros((n_points, _count_responses(ensemble)))
    curves = np.empty((n_points, n_rows, n_outputs)) if individual else None
    n_jobs = getattr(model, "n_jobs", None)
    batches = _iter_grid_responses(ensemble, matrix, feature_indices, points, n_jobs)
    for point_slice, rows, responses in batches:
        means[point_slice] += np.einsum("prs,r->ps", responses, row_fractions[rows])
        if curves is not None:
            curves[point_slice, rows] = responses.mean(2, keepdims=True) if has_draws else responses

    band = None
    if has_draws:
        bounds = np.quantile(means, [(1 - level) / 2, (1 + level) / 2], axis=1)
        band = bounds.reshape(1, 2, *grid_shape)
        means = means.mean(axis=1, keepdims=True)
    return Dependence(
        feature_names=[str(schema[index].name) for index in feature_indices],
        output_names=get_output_names(model),
        grid_values=[
            decode_values(schema[index], grid)
            for index, grid in zip(feature_indices, grids, strict=True)
        ],
        average=means.T.reshape(n_outputs, *grid_shape),
        individual=None if curves is None else curves.T.reshape(n_outputs, n_rows, *grid_shape),
        band=band,
        data_percentiles=data_percentiles,
        n_omitted_categories=n_omitted_categories,
    )
