"""The numeric parameters of one boosting fit."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.boosting.nodes import GrowerParams
from fasttrees.kernels.runtime import ThreadContext
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.shard import RowSamplingParams, ShardData
from fasttrees.train.boosting.tree_learner import TreeLearner
from fasttrees.utils.typing import Float64Array, Int64Array, UInt8Array

# Maps (raw predictions, targets, weights) to a score, where higher is better.
Scorer = Callable[[Float64Array, Array, Float64Array | None], float]
TreeLearnerFactory = Callable[[ThreadContext, ShardData, list[GrowerParams], Loss], TreeLearner]


class InteractionConstraints(NamedTuple):
    """Which features may occur together on a path from the root to a leaf."""

    groups: UInt8Array  # (n_groups, n_features) membership flags; no rows means no constraint
    max_path_features: int  # distinct features on a path; 0 means no limit


class BoostingParams(NamedTuple):
    """The parameters of a fit, in the units of the user's targets and weights."""

    max_rounds: int  # includes the rounds of a model that is being continued
    learning_rate: float
    max_leaves: int | None
    min_samples_leaf: int
    n_sampled_features: int
    seed: int
    n_threads: int = 1
    max_depth: int | None = None
    l1_regularization: float = 0.0
    l2_regularization: float | Sequence[float] = 0.0  # a sequence has an entry for each raw score
    min_split_gain: float = 0.0
    split_noise: float = 0.0
    row_sampling: RowSamplingParams = RowSamplingParams()
    monotonic_signs: Int64Array | None = None  # (n_features,) -1, 0 or 1
    interactions: InteractionConstraints | None = None
    use_target_encoding: bool = False
    use_category_pairs: bool = False
    use_calendar_features: bool = False
    feature_transform: FeatureTransform = FeatureTransform()
    n_iter_no_change: int | None = None  # None disables early stopping
    # A round is an improvement if the validation score rises by more than
    # tolerance * abs(score). For a loss, abs(score) is clipped to loss_magnitude_range.
    tolerance: float = 0.0
    loss_magnitude_range: tuple[float, float] = (0.0, math.inf)
    scorer: Scorer | None = None  # None uses the negated mean loss
    extra_scorers: Sequence[Scorer] = ()  # recorded in each round, but not used for early stopping
    make_tree_learner: TreeLearnerFactory = TreeLearner
