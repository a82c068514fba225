"""The initial trees of a chain: single leaves, or trees from gradient boosting."""

import numpy as np

from fasttrees.kernels.bart.state import CHAIN_NODE_DTYPE
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.train.bart.likelihoods import Likelihood
from fasttrees.train.bart.node_conversion import convert_to_chain_nodes
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.shard import RowSamplingParams
from fasttrees.train.boosting.training_loop import train_booster
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.parallel import CancellationToken
from fasttrees.utils.typing import RecordArray

# Boosting parameters for init="greedy". With under 200 trees, the learning rate is scaled up.
GREEDY_LEARNING_RATE = 0.2
GREEDY_MAX_LEAVES = 6
GREEDY_MIN_SAMPLES_LEAF = 5
GREEDY_SUBSAMPLE = 0.5
GREEDY_VALIDATION_FRACTION = 0.1
GREEDY_N_ITER_NO_CHANGE = 20


def _fit_boosted_trees(
    data: TrainingData,
    bin_mapper: BinMapper,
    likelihood: Likelihood,
    max_trees: int,
    seed: int,
    cancellation: CancellationToken,
) -> list[RecordArray]:
    """Return up to `max_trees` boosted trees, with leaf values on the sampler's scale.

    Boosting stops early, because MCMC is slow to remove splits that fit noise.
    """
    params = BoostingParams(
        max_rounds=max_trees,
        learning_rate=min(1.0, GREEDY_LEARNING_RATE * max(1.0, 200 / max_trees)),
        max_leaves=GREEDY_MAX_LEAVES,
        min_samples_leaf=GREEDY_MIN_SAMPLES_LEAF,
        n_sampled_features=len(data.schema),
        seed=seed,
        row_sampling=RowSamplingParams(GREEDY_SUBSAMPLE),
        n_iter_no_change=GREEDY_N_ITER_NO_CHANGE,
    )
    surrogate = likelihood.get_surrogate_loss()
    data = data._replace(y=surrogate.y, weights=likelihood.weights)
    data = data.split_validation_rows(GREEDY_VALIDATION_FRACTION, False, seed % 2**32)

    def check_cancellation(progress: object) -> bool:
        cancellation.raise_if_cancelled()
        return False

    ensemble = train_booster(data, surrogate.loss, params, None, check_cancellation).ensemble
    trees = convert_to_chain_nodes(ensemble._trees, bin_mapper)
    for nodes in trees:
        nodes["value"] /= surrogate.score_scale
    return trees


def build_initial_trees(
    data: TrainingData,
    bin_mapper: BinMapper,
    likelihood: Likelihood,
    n_trees: int,
    *,
    is_greedy: bool,
    seed: int,
    cancellation: CancellationToken,
) -> list[RecordArray]:
    """Return the nodes of `n_trees` trees: boosted trees if `is_greedy`, then single leaves.

    The splits refer to `bin_mapper`, which extends `data.bin_mapper`. `likelihood.initial_sum` is
    divided equally among the trees.
    """
    trees = []
    if is_greedy:
        trees = _fit_boosted_trees(data, bin_mapper, likelihood, n_trees, seed, cancellation)
    trees += list(np.zeros((n_trees - len(trees), 1), CHAIN_NODE_DTYPE))
    for nodes in trees:
        nodes["value"] += likelihood.initial_sum / n_trees
    return trees
