"""The `exposure` and `offset` columns of a boosting fit."""

import numpy as np

from fasttrees.data.dataset import Dataset
from fasttrees.estimators.fit_input import FitInput
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.train.training_data import TrainingData


def add_offsets(
    data: TrainingData, fit_input: FitInput, transform: FeatureTransform
) -> TrainingData:
    """Return `data` with each row's offset to the raw score, if `transform` defines one."""
    if not transform.offset_features:
        return data
    if isinstance(fit_input.X, Dataset):
        fit_input.X.check_exact_columns(transform.offset_features)
    offsets = transform.compute_offsets(data, data.schema)
    if offsets is not None and transform.exposure is not None and offsets.min() == -np.inf:
        raise ValueError(
            f"The exposure is zero in {np.count_nonzero(offsets == -np.inf):,} of {len(offsets):,} "
            f"rows of column {data.schema[transform.exposure].name!r}. Drop those rows, or give "
            "them a sample_weight of 0."
        )
    return data._replace(offsets=offsets)
