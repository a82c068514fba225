"""Convert the validated arguments of `fit` to `TrainingData`."""

from typing import cast

from fasttrees.data.binning.fit_bin_mapper import resolve_max_bins
from fasttrees.data.dataset import Dataset
from fasttrees.data.dataset_builder import DatasetParams, build_dataset_contents
from fasttrees.data.feature_matrix import FeatureMatrix
from fasttrees.data.input.frame import Frame
from fasttrees.data.input.targets import find_nonzero_weight_rows
from fasttrees.data.schema.schema import Schema
from fasttrees.data.sources import FrameSource
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.fit_input import FitInput
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.model.ensemble import Ensemble
from fasttrees.train.training_data import TrainingData


def _build_dataset(
    estimator: BaseTreeEstimator,
    fit_input: FitInput,
    n_weighted_rows: int,
    init_model: Ensemble | None,
    reference: TrainingData | None,
) -> tuple[Dataset, FeatureMatrix]:
    """Bin the rows with nonzero weight, and also return their unbinned values."""
    X = fit_input.X
    schema_owner = reference if reference is not None else init_model

    def refine_max_bins(schema: Schema, bin_mapper: BinMapper) -> int | None:
        return estimator._refine_auto_max_bins(schema, bin_mapper, n_weighted_rows)

    auto_max_bins = estimator._get_auto_max_bins(n_weighted_rows)
    params = DatasetParams(
        categorical_features=estimator.categorical_features,
        max_bins=resolve_max_bins(estimator.max_bins, auto_max_bins),
        handle_unknown=estimator.handle_unknown,
        n_threads=resolve_n_threads(estimator.n_jobs),
        owner_name=type(estimator).__name__,
        schema=None if schema_owner is None else schema_owner.schema,
        bin_mapper=None if reference is None else reference.bin_mapper,
        drop_zero_weight_rows=True,
        requires_dense_bins=getattr(estimator, "_requires_dense_bins", False),
        refine_max_bins=refine_max_bins if estimator.max_bins == "auto" else None,
    )
    source = FrameSource(X) if isinstance(X, Frame) else X
    contents, matrix = build_dataset_contents(source, fit_input.weights, params)
    # The matrix of a distributed source implements the methods of FeatureMatrix that trainers use.
    return Dataset._from_contents(contents), cast(FeatureMatrix, matrix)


def build_training_data(
    estimator: BaseTreeEstimator,
    fit_input: FitInput,
    init_model: Ensemble | None,
    reference: TrainingData | None = None,
) -> TrainingData:
    """Return the binned rows that have nonzero weight, with their targets and weights.

    A warm start reuses the schema of `init_model`. Validation data reuses the schema and the bin
    mapper of `reference`, the training data.
    """
    y = fit_input.y
    weights = fit_input.weights
    rows = find_nonzero_weight_rows(weights)
    if weights is not None and rows is not None:
        y = y[rows]
        weights = weights[rows]
        if (weights == 1).all():
            weights = None

    if isinstance(fit_input.X, Dataset):
        dataset = fit_input.X._ensure_writable()
        dataset._check_params(estimator.categorical_features, estimator.max_bins)
        if reference is not None and not dataset.is_binned_with(
            reference.schema, reference.bin_mapper
        ):
            raise ValueError(
                "X_val is a Dataset whose schema or bins differ from those of X. Pass the unbinned "
                "table, or pass X as a Dataset and build X_val with reference=X."
            )
        if rows is not None:
            dataset = dataset._take_features(rows)
        matrix = None if init_model is None else init_model._encode_input(dataset)
    else:
        dataset, matrix = _build_dataset(estimator, fit_input, len(y), init_model, reference)
    return TrainingData(
        dataset=dataset, y=y, weights=weights, feature_matrix=matrix, input_rows=rows
    )
