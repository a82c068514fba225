"""The values of boosting parameters that are "auto"."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fasttrees.estimators.base import resolve_max_features
from fasttrees.train.boosting.losses import LogLoss, Loss, MultiOutputLoss
from fasttrees.train.training_data import TrainingData

MIN_ROWS_FOR_VALIDATION = 20  # fewer rows cannot select the number of rounds
HOLDOUT_ROW_THRESHOLD = 200_000  # from this size, one hold-out set replaces cross-validation
SINGLE_FOLD_THRESHOLD = 15_000  # from this n_rows * n_scores, one fold is enough
N_SMALL_TABLE_FOLDS = 3  # with the fit on all rows, that keeps two or four threads busy
MAX_VALIDATION_ROWS = 50_000
FIXED_LEARNING_RATE = 0.1  # used if the number of rounds is not selected by validation
FIXED_ROUNDS = 100
MAX_ROUNDS = 10_000
L2_PRIOR_ROWS = 2.0


class ResolvedParams(NamedTuple):
    """The estimator parameters that can be "auto", under the same names, with concrete values."""

    n_estimators: int
    learning_rate: float
    n_iter_no_change: int
    validation_fraction: float
    max_leaf_nodes: int | None
    min_samples_leaf: int
    max_features: float | str | None
    subsample: float
    sampling: str
    split_noise: float
    l2_regularization: float | list[float]
    category_pairs: bool
    calendar_features: bool


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def round_significant(value: float) -> float:
    """Round to two significant digits, which keeps `resolved_params_` readable."""
    return float(f"{value:.2g}")


def _interpolate_log_log(n_rows: int, *points: tuple[float, float]) -> float:
    """Interpolate between (n_rows, value) points on logarithmic axes."""
    log_rows, log_values = np.log(points).T
    return round_significant(math.exp(np.interp(math.log(n_rows), log_rows, log_values)))


def count_folds_to_run(data: TrainingData, loss: Loss) -> int:
    return N_SMALL_TABLE_FOLDS if len(data.y) * len(loss.outputs) < SINGLE_FOLD_THRESHOLD else 1


def compute_loss_magnitude_range(data: TrainingData, loss: Loss) -> tuple[float, float]:
    """Return the bounds on the loss to which `tol` is relative.

    On separable classes the log loss keeps falling by a constant fraction in each round, long
    after the validation rows can measure a real improvement. Under a robust loss, a few
    outliers can make up most of the loss, and no round reduces their part.
    """
    if not (
        isinstance(loss, LogLoss) or (isinstance(loss, MultiOutputLoss) and loss.link.is_binary)
    ):
        return 0.0, loss.estimate_inlier_loss(data.get_training_targets())
    return _interpolate_log_log(len(data.y), (1e3, 1), (3e4, 1e-4)), math.inf


def _choose_learning_rate(n_rows: int, n_scores: int) -> float:
    # Small steps average out noise. Large tables have less noise, and each step costs more.
    rate = _interpolate_log_log(n_rows, (1e3, 0.03), (3e4, 0.05), (1e6, 0.1))
    # Each of many scores learns from few of the rows, and a round costs a tree for each.
    rate *= min(n_scores**0.5, 3)
    return round(min(rate, 0.2), 3)


def _choose_l2_regularization(data: TrainingData, loss: Loss) -> float | list[float]:
    """Return each score's hessian of L2_PRIOR_ROWS rows, weighted like the lighter rows."""
    low_weight = 1.0 if data.weights is None else min(1.0, np.quantile(data.weights, 0.1))
    terms = [
        round_significant(L2_PRIOR_ROWS * scaling.dispersion * scaling.hessian_scale * low_weight)
        for scaling in loss.scalings
    ]
    return terms[0] if len(set(terms)) == 1 else terms


def resolve_auto_params(
    params: Mapping[str, Any], data: TrainingData, loss: Loss, early_stopping: bool
) -> ResolvedParams:
    """Replace each "auto" in the estimator parameters `params`."""
    n_rows = len(data.y)
    n_features = len(data.schema)

    def resolve(name: str, auto_value: object) -> Any:
        return auto_value if is_auto(params[name]) else params[name]

    def interpolate(*points: tuple[float, float]) -> float:
        return _interpolate_log_log(n_rows, *points)

    auto_rate = FIXED_LEARNING_RATE
    if early_stopping and is_auto(params["n_estimators"]):
        auto_rate = _choose_learning_rate(n_rows, len(loss.outputs))
    learning_rate = resolve("learning_rate", auto_rate)
    # The limit on learning_rate * n_estimators bounds the fit time, which matters on large tables.
    max_total_step = FIXED_LEARNING_RATE * FIXED_ROUNDS
    if early_stopping:
        max_total_step = interpolate((1e5, 150), (1e6, 80))
    max_rounds = math.ceil(round(max_total_step / float(learning_rate), 6))

    # Randomness in the choice of splits decorrelates the trees, so that their errors cancel.
    max_features = resolve("max_features", min(1.0, round(max(0.35, 3 / n_features), 2)))
    subsample = resolve("subsample", interpolate((50, 1), (500, 0.7), (1e4, 0.6), (1e6, 0.1)))
    uses_all_features = resolve_max_features(max_features, n_features, math.ceil) == n_features
    auto_noise = interpolate((2e4, 0.5), (1e6, 0.1))
    if subsample == 1 and uses_all_features:
        auto_noise = 0.0

    # More rows support more leaves, and larger ones.
    auto_leaves = round(interpolate((500, 12), (2e4, 31), (1e6, 63)))
    auto_leaf_size = round(interpolate((20, 1), (500, 3), (1e5, 20)))
    auto_no_change = min(max(round(2 / float(learning_rate)), 10), 200)
    auto_fraction = min(0.1, round_significant(MAX_VALIDATION_ROWS / n_rows))
    return ResolvedParams(
        n_estimators=resolve("n_estimators", min(max_rounds, MAX_ROUNDS)),
        learning_rate=learning_rate,
        n_iter_no_change=resolve("n_iter_no_change", auto_no_change),
        validation_fraction=resolve("validation_fraction", auto_fraction),
        max_leaf_nodes=resolve("max_leaf_nodes", auto_leaves),
        min_samples_leaf=resolve("min_samples_leaf", auto_leaf_size),
        max_features=max_features,
        subsample=subsample,
        sampling=resolve("sampling", "gradient"),
        split_noise=resolve("split_noise", auto_noise),
        category_pairs=resolve("category_pairs", False),
        calendar_features=resolve("calendar_features", True),
        l2_regularization=(
            _choose_l2_regularization(data, loss)
            if is_auto(params["l2_regularization"])
            else params["l2_regularization"]
        ),
    )
