"""The choice of the rows on which a boosting fit is validated."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.estimators.boosting import auto_params
from fasttrees.estimators.boosting.auto_params import is_auto
from fasttrees.estimators.boosting.params import BoostingParamsMixin
from fasttrees.estimators.cross_validation import encode_groups, make_folds
from fasttrees.estimators.fit_input import FitInput
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.duplicate_rows import group_duplicate_rows
from fasttrees.train.time_order import group_time_blocks
from fasttrees.train.training_data import TrainingData
from fasttrees.train.validation_split import Fold, make_group_folds
from fasttrees.utils.typing import Int64Array

N_FOLDS = 4
NO_VALIDATION = "fixed"


class InputRows(NamedTuple):
    """The arguments of `fit` that a split depends on."""

    fit_input: FitInput
    groups: ArrayLike | None
    is_classification: bool


class ValidationSplit(NamedTuple):
    data: TrainingData  # with its groups, and with a validation mask for a hold-out set
    folds: list[Fold]
    description: str


class _Units(NamedTuple):
    """The sets of rows that a split keeps together."""

    groups: Int64Array | None  # None for single rows
    description: str
    is_time_order: bool = False


def group_rows(data: TrainingData, rows: InputRows) -> TrainingData:
    """Return `data` with groups that combine the user's groups and the duplicated rows."""
    if rows.groups is not None:
        data = data._replace(groups=encode_groups(rows.groups, rows.fit_input, data))
    merged_groups = group_duplicate_rows(data)
    return data if merged_groups is None else data._replace(groups=merged_groups)


def _find_units(data: TrainingData, rows: InputRows) -> _Units:
    if rows.groups is not None:
        return _Units(data.groups, "groups")
    blocks = group_time_blocks(data, rows.is_classification)
    if blocks is not None and data.groups is not None:  # every copy joins the block of the first
        _, first_rows = np.unique(data.groups, return_index=True)
        _, blocks = np.unique(blocks[first_rows][data.groups], return_inverse=True)
    if blocks is not None and blocks.any():
        return _Units(blocks, "separate stretches of rows, which are in time order", True)
    if data.groups is not None:
        return _Units(data.groups, "random rows with their duplicates")
    return _Units(None, "random rows")


def _split_folds(
    cv: Any, data: TrainingData, units: _Units, rows: InputRows, seed: int
) -> list[Fold]:
    """Return the folds of `cv` that have both training and test rows."""
    if not isinstance(cv, Integral) or units.groups is None:
        folds = make_folds(cv, rows.fit_input, data, rows.groups, rows.is_classification, seed)
    elif units.is_time_order:
        # Blocks go to the folds in turn, so that each fold covers the whole period.
        folds = make_group_folds(units.groups, np.argsort(units.groups, kind="stable"), int(cv))
    else:
        order = data.shuffle_row_indices(rows.is_classification, seed)
        folds = make_group_folds(units.groups, order, int(cv))
    return [(train, test) for train, test in folds if len(train) and len(test)]


def split_rows(
    estimator: BoostingParamsMixin,
    data: TrainingData,
    rows: InputRows,
    loss: Loss,
    fraction: float,
    seed: int,
) -> ValidationSplit:
    """Return folds, or else a hold-out set that covers `fraction` of the rows."""
    data = group_rows(data, rows)
    units = _find_units(data, rows)
    cv = estimator.cv
    is_default = is_auto(estimator.n_estimators) and is_auto(estimator.validation_fraction)
    if cv is None and not (is_default and len(data.y) < auto_params.HOLDOUT_ROW_THRESHOLD):
        if units.groups is None:
            data = data.split_validation_rows(fraction, rows.is_classification, seed)
        else:
            data = data.split_validation_groups(units.groups, fraction, seed)
        if data.validation_mask is None:
            return ValidationSplit(data, [], NO_VALIDATION)
        return ValidationSplit(data, [], f"best on a hold-out set of {units.description}")

    folds = _split_folds(N_FOLDS if cv is None else cv, data, units, rows, seed)
    if cv is None:
        folds = folds[: auto_params.count_folds_to_run(data, loss)]
    elif not folds:
        raise ValueError(f"No fold of cv={cv!r} has both training and test rows.")
    if not folds:
        return ValidationSplit(data, [], NO_VALIDATION)
    source = units.description if cv is None or isinstance(cv, Integral) else "cv"
    noun = "fold" if len(folds) == 1 else "folds"
    return ValidationSplit(data, folds, f"best on {len(folds)} validation {noun} of {source}")
