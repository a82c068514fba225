"""Cross-validation folds from the `cv` parameter and the `groups` argument of `fit`."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import GroupKFold, check_cv

from fasttrees.data.input.column import read_array_column
from fasttrees.data.input.targets import validate_vector
from fasttrees.estimators.fit_input import FitInput
from fasttrees.estimators.param_serialization import CUSTOM
from fasttrees.train.training_data import TrainingData
from fasttrees.train.validation_split import Fold, make_round_robin_folds
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Int64Array


def _is_placeholder(cv: object) -> bool:
    return isinstance(cv, str) and cv == CUSTOM


def check_cv_param(cv: object) -> None:
    """Raise a ValueError unless `cv` is an integer >= 2, a splitter or an iterable of folds."""
    if _is_placeholder(cv):  # valid in a loaded model, until make_folds needs the folds
        return
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        ParamConstraint(min_integer=2).check("cv", cv)


def serialize_cv_param(cv: object) -> int | str | None:
    """Return `cv` for a model file, which stores a placeholder for a splitter or index pairs."""
    if cv is None:
        return None
    return int(cv) if isinstance(cv, Integral) else CUSTOM


def encode_groups(groups: ArrayLike, fit_input: FitInput, data: TrainingData) -> Int64Array:
    """Return a zero-based group index for each row of `data`. Missing values form one group."""
    group_labels = validate_vector(groups, "groups", len(fit_input.y))
    codes, _ = read_array_column(group_labels, as_categorical=True).factorize()
    if data.input_rows is not None:
        codes = codes[data.input_rows]
    _, group_indices = np.unique(codes, return_inverse=True)
    if not group_indices.any():
        raise ValueError("groups assigns all rows to one group; validation requires at least 2.")
    return group_indices


def make_folds(
    cv: Any,
    fit_input: FitInput,
    data: TrainingData,
    groups: ArrayLike | None,
    stratify: bool,
    seed: int,
) -> list[Fold]:
    """Return the folds as row indices into `data`, which omits input rows of zero weight."""
    if _is_placeholder(cv):
        raise ValueError(
            f"cv={CUSTOM!r} is a placeholder, because a model file stores no splitter or index "
            "pairs. Set cv to your splitter or to a number of folds before calling fit."
        )
    if not isinstance(cv, Integral):
        return _make_splitter_folds(cv, fit_input, data, groups)
    if groups is None:
        n_splits = min(int(cv), len(data.y))
        return make_round_robin_folds(data.shuffle_row_indices(stratify, seed), n_splits)
    group_indices = encode_groups(groups, fit_input, data)
    n_splits = min(int(cv), int(group_indices.max()) + 1)
    return list(GroupKFold(n_splits).split(group_indices, groups=group_indices))


def _make_splitter_folds(
    cv: Any, fit_input: FitInput, data: TrainingData, groups: ArrayLike | None
) -> list[Fold]:
    """Split the input rows with a splitter or index pairs, and map them to rows of `data`."""
    n_rows = len(fit_input.y)
    y = fit_input.y.ravel() if fit_input.y.size == n_rows else fit_input.y
    input_rows = np.arange(n_rows) if data.input_rows is None else data.input_rows
    input_to_data_row = np.full(n_rows, -1)
    input_to_data_row[input_rows] = np.arange(len(input_rows))
    folds = []
    for training_indices, test_indices in check_cv(cv).split(np.empty((n_rows, 0)), y, groups):
        training_rows = input_to_data_row[training_indices]
        test_rows = input_to_data_row[test_indices]
        folds.append((training_rows[training_rows >= 0], test_rows[test_rows >= 0]))
    if not folds:
        raise ValueError(
            "cv yields no folds. Pass a list of index pairs; a generator is exhausted by one fit."
        )
    return folds
