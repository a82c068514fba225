"""The state of one boosting fit. Each round grows one tree for each raw score."""

import functools
import math

import numpy as np

from fasttrees.kernels.boosting.gradients import TRAINING, VALIDATION
from fasttrees.kernels.boosting.nodes import GrowerParams
from fasttrees.kernels.boosting.splitting import PADDED_BIN_COUNT
from fasttrees.kernels.runtime import ThreadContext
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import concatenate_trees
from fasttrees.train.boosting.early_stopping import FIRST_EXTRA_SCORE, SCORE, SELECTION_SCORE
from fasttrees.train.boosting.losses import GradientScaling, Loss
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.score_tracker import ScoreTracker
from fasttrees.train.boosting.shard import FeatureConstraints, ShardData
from fasttrees.train.boosting.training_columns import TrainingColumns
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.parallel import MapFunction
from fasttrees.utils.typing import Float64Array, Int64Array

# Categorical splits shrink each category as if it had this many extra rows with zero gradient.
CATEGORY_PRIOR_ROWS = 10.0
# A training loss this many times the initial one has diverged, and would soon overflow float32.
MAX_LOSS_GROWTH = 1e60
GAIN_NOISE_TABLE_SIZE = 2048
MAX_SCORED_TRAINING_ROWS = 10_000


def _make_grower_params(
    params: BoostingParams,
    data: TrainingData,
    columns: TrainingColumns,
    scalings: list[GradientScaling],
    weight_scale: float,
) -> list[GrowerParams]:
    """Convert `params` to the scaled units of each score's gradients and hessians."""
    n_rows = len(data.y)
    weights = data.get_training_targets().weights
    # Hessian limits are defined for rows of weight 1. Scale them down for lighter rows.
    min_weight = 1.0 if weights is None else min(1.0, weights.min())
    mean_weight = 1.0 if weights is None else min(1.0, weights.mean())
    max_depth = min(params.max_depth or n_rows, n_rows)
    max_leaves = min(max(1, n_rows // params.min_samples_leaf), 2 ** min(max_depth, 32))
    if params.max_leaves is not None:
        max_leaves = min(max_leaves, params.max_leaves)
    max_path_features = 0 if params.interactions is None else params.interactions.max_path_features

    n_features = len(data.schema) - len(params.feature_transform.offset_features)
    n_pairs = np.count_nonzero(np.ptp(columns.source_features, axis=1))
    n_sampled_pairs = math.ceil(n_pairs * params.n_sampled_features / max(1, n_features))

    def convert_units(scaling: GradientScaling, l2: float) -> GrowerParams:
        min_gain = params.min_split_gain / weight_scale / scaling.hessian_scale
        return GrowerParams(
            max_leaves=max_leaves,
            max_depth=max_depth,
            min_samples_leaf=min(params.min_samples_leaf, n_rows),
            min_sum_hessians=float(scaling.min_sum_hessians * min_weight / weight_scale),
            category_l2=float(
                CATEGORY_PRIOR_ROWS * scaling.dispersion * mean_weight / weight_scale
            ),
            min_gain=min_gain / scaling.score_scale / scaling.score_scale,
            l1=params.l1_regularization
            / weight_scale
            / scaling.hessian_scale
            / scaling.score_scale,
            l2=l2 / weight_scale / scaling.hessian_scale,
            max_delta_step=scaling.max_step,
            shrinkage=params.learning_rate * scaling.score_scale,
            n_sampled_features=params.n_sampled_features + n_sampled_pairs,
            max_path_features=max_path_features,
        )

    l2_terms = np.broadcast_to(params.l2_regularization, len(scalings)).tolist()
    return list(map(convert_units, scalings, l2_terms))


def _make_feature_constraints(
    params: BoostingParams, columns: TrainingColumns
) -> FeatureConstraints:
    """Index the constraints in `params` by training column instead of by schema feature."""
    monotonic_signs = np.zeros(columns.bins.shape[0], np.int64)
    if params.monotonic_signs is not None:
        column_features = columns.source_features[columns.bin_mapper.columns["feature"], 0]
        monotonic_signs = params.monotonic_signs[column_features]
    interaction_groups = np.zeros((0, len(columns.source_features)), np.uint8)
    if params.interactions is not None:
        # A pair belongs to the groups that contain both of its features.
        interaction_groups = params.interactions.groups.take(columns.source_features, 1).min(axis=2)
    gain_noise = np.ones(PADDED_BIN_COUNT)
    if params.split_noise:
        random_state = np.random.RandomState(params.seed)
        gain_noise = random_state.lognormal(0, params.split_noise, GAIN_NOISE_TABLE_SIZE)
    return FeatureConstraints(
        monotonic_signs=monotonic_signs,
        interaction_groups=interaction_groups,
        design_effects=columns.design_effects,
        gain_noise=gain_noise,
    )


class Booster:
    """A fit in progress.

    `history` holds the scores before the first round and after each round, in the layout that
    `early_stopping` describes. Validation scores are NaN without validation rows.
    """

    def __init__(
        self,
        threads: ThreadContext,
        data: TrainingData,
        columns: TrainingColumns,
        loss: Loss,
        params: BoostingParams,
        init_model: Ensemble | None,
    ) -> None:
        self._data = data
        self._columns = columns
        self._loss = loss
        self._params = params
        self._init_model = init_model
        if init_model is None:
            self._baseline = loss.compute_baseline_prediction(data.get_training_targets())
            self.first_round = 0
        else:
            self._baseline = init_model.base
            self.first_round = init_model._n_groups

        self.tracker = ScoreTracker(data, loss, self._baseline)
        shard_data = ShardData(
            bins=self._columns.bins,
            bin_mapper=self._columns.bin_mapper,
            constraints=_make_feature_constraints(params, self._columns),
            row_sampling=params.row_sampling,
            scores=self.tracker.buffers,
            y=self.tracker.y,
        )
        weight_scale = self.tracker.weight_scale or 1.0
        grower_params = _make_grower_params(params, data, columns, loss.scalings, weight_scale)
        self._tree_learner = params.make_tree_learner(threads, shard_data, grower_params, loss)
        self.n_shards = self._tree_learner.n_shards

        # One seed samples the rows, and each tree has one. Skipping those of the finished rounds
        # makes a warm start equal to one longer fit.
        self._seeds_per_round = 1 + len(loss.outputs)
        self._seed_generator = np.random.PCG64(params.seed)
        self._seed_generator.advance(self.first_round * self._seeds_per_round)

        self._term_scales = np.array(loss.term_scales)[:, None]
        losses = self._update_gradients()
        self._max_loss = MAX_LOSS_GROWTH * max(1.0, np.abs(losses[:, TRAINING]).max())
        self.history = [self._compute_scores(losses)]

    def _update_gradients(self) -> Float64Array:
        """Recompute the gradients, and return the result of `compute_mean_losses`."""
        return self.tracker.compute_mean_losses(self._tree_learner.compute_gradients())

    def _compute_scores(self, losses: Float64Array) -> Float64Array:
        """Return one entry of `history`."""
        params = self._params
        losses = losses * self._term_scales
        scores = np.empty((FIRST_EXTRA_SCORE + len(params.extra_scorers), 2))
        scores[:] = -losses[0] if len(losses) == 1 else -losses.mean(axis=0)
        # The log losses of several labels already have one unit.
        if len(losses) > 1 and self._data.y.ndim > 1 and not self._loss.link.is_binary:
            scores[SELECTION_SCORE] = -np.exp(np.log(np.maximum(losses, 1e-300)).mean(axis=0))
        scorers = dict(enumerate(params.extra_scorers, FIRST_EXTRA_SCORE))
        if params.scorer is not None:
            scorers[SCORE] = params.scorer
        if scorers:
            for subset, rows in self._scored_rows.items():
                raw = np.tile(self._baseline, (len(rows), 1))
                raw[:, self._loss.outputs] = self._tree_learner.get_raw_scores(rows).T
                weights = None if self._data.weights is None else self._data.weights[rows]
                for index, scorer in scorers.items():
                    scores[index, subset] = scorer(raw, self._data.y[rows], weights)
        return scores

    @functools.cached_property
    def _scored_rows(self) -> dict[int, Int64Array]:
        """The rows on which scorers are evaluated, for each subset that is not empty."""
        training_rows = self._data.get_training_rows()
        rows = {TRAINING: training_rows[:: 1 + len(training_rows) // MAX_SCORED_TRAINING_ROWS]}
        if self.tracker.is_validation.any():
            rows[VALIDATION] = np.flatnonzero(self.tracker.is_validation)
        return rows

    def run_rounds(self, n_rounds: int, parallel_map: MapFunction = map) -> None:
        """Add `n_rounds` rounds. `parallel_map` distributes the trees of a round over threads."""
        for _ in range(n_rounds):
            seeds = self._seed_generator.random_raw(self._seeds_per_round).view(np.int64).tolist()
            self._tree_learner.add_round(seeds[0], seeds[1:], parallel_map)
            losses = self._update_gradients()
            if not losses[:, TRAINING].max() < self._max_loss:
                raise ValueError(
                    f"The training loss diverged with learning_rate={self._params.learning_rate}. "
                    "Use a lower learning_rate."
                )
            self.history.append(self._compute_scores(losses))

    def build_rounds(self, start: int, stop: int) -> Ensemble:
        """Return a model of the baseline and the new rounds from `start` to `stop`."""
        trees = self._tree_learner.build_tree_arrays(
            rounds=range(start, stop),
            first_round=self.first_round,
            column_inputs=self._columns.inputs,
            weight_scale=self.tracker.weight_scale,
        )
        return Ensemble(
            self._data.schema,
            trees,
            self._baseline,
            self._loss.link.name,
            _feature_transform=self._columns.feature_transform,
        )

    def build_ensemble(self, n_rounds: int) -> Ensemble:
        """Return the initial model, if any, extended by the first `n_rounds` new rounds."""
        ensemble = self.build_rounds(0, n_rounds)
        if self._init_model is None:
            return ensemble
        parts = [self._init_model._trees, ensemble._trees]
        return ensemble._replace_trees(concatenate_trees(parts, sum(map(len, parts))))
