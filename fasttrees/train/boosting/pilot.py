"""Quick fits whose residuals show what the other features leave unexplained."""

from collections.abc import Sequence

import numpy as np

from fasttrees.data.binning.binned_matrix import fetch_bins
from fasttrees.kernels.runtime import SINGLE_THREAD
from fasttrees.model.derived_inputs import DerivedInput
from fasttrees.train.boosting.booster import Booster
from fasttrees.train.boosting.losses import Huber, Loss
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.training_columns import DerivedColumn, build_training_columns
from fasttrees.train.boosting.warm_start import predict_raw
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float64Array

MAX_PILOT_ROWS = 30_000
PILOT_ROUNDS = 24
PILOT_LEARNING_RATE = 0.3
PILOT_MAX_LEAVES = 12
PILOT_LEAF_FRACTION = 0.005  # the smallest leaf, as a fraction of the rows
PILOT_MIN_SAMPLES_LEAF = 5
MAX_DELTA_STEPS = 4
DELTA_CONVERGENCE_RATIO = 0.7
MIN_RELATIVE_DELTA = 1e-3  # of the target's own spread, for targets without noise


def predict_with_pilot(
    data: TrainingData,
    loss: Loss,
    params: BoostingParams,
    derived_inputs: Sequence[DerivedInput] = (),
    excluded_features: Sequence[int] = (),
) -> Float64Array:
    """Fit a small model on the training rows, and return its raw predictions for all rows.

    Of `params`, only the seed, the L2 term and the offset columns affect the result, so that a warm
    start with more rounds gets the same predictions.
    """
    rows = data.get_training_rows()
    if len(rows) > MAX_PILOT_ROWS:
        rows = np.sort(np.random.RandomState(params.seed).permutation(rows)[:MAX_PILOT_ROWS])
    subset = data.select_fold((rows, rows[:0]))
    subset = subset._replace(bins=fetch_bins(subset.bins), init_raw_predictions=None)
    n_features = len(data.schema)
    n_excluded = len({*excluded_features, *params.feature_transform.offset_features})
    pilot_params = BoostingParams(
        max_rounds=PILOT_ROUNDS if n_excluded < n_features else 1,
        learning_rate=PILOT_LEARNING_RATE,
        max_leaves=PILOT_MAX_LEAVES,
        min_samples_leaf=max(PILOT_MIN_SAMPLES_LEAF, int(PILOT_LEAF_FRACTION * len(rows))),
        n_sampled_features=n_features,
        seed=params.seed,
        l2_regularization=params.l2_regularization,
    )
    derived_columns = [DerivedColumn(item, item.compute(subset)) for item in derived_inputs]
    design_effects = dict.fromkeys(range(n_features), 1.0)
    columns = build_training_columns(
        subset, params.feature_transform, derived_columns, design_effects, excluded_features
    )
    booster = Booster(SINGLE_THREAD, subset, columns, loss.select_rows(rows), pilot_params, None)
    booster.run_rounds(pilot_params.max_rounds)
    model = booster.build_ensemble(pilot_params.max_rounds)
    return predict_raw(model, data._replace(feature_matrix=None), {}, params.n_threads)


def estimate_huber_delta(data: TrainingData, params: BoostingParams) -> float:
    """Return a delta for the residuals of one target.

    Outliers disturb a pilot less with each smaller delta, so the estimate is repeated.
    """
    targets = data.get_training_targets()
    delta = Huber.estimate_delta(targets)
    min_delta = MIN_RELATIVE_DELTA * delta
    for _ in range(MAX_DELTA_STEPS):
        raw = predict_with_pilot(data, Huber(delta, targets), params)[:, 0]
        previous_delta = delta
        delta = max(Huber.estimate_delta(targets._replace(offsets=raw)), min_delta)
        if delta > DELTA_CONVERGENCE_RATIO * previous_delta:
            break
    return delta
