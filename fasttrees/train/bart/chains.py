"""Run MCMC chains, and merge their draws into one ensemble."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fasttrees.data.binning.binned_matrix import to_dense_bins
from fasttrees.kernels.bart.chain_io import count_splits, initialize_tree, record_draw
from fasttrees.kernels.bart.sampler import update_trees
from fasttrees.kernels.bart.state import (
    CHAIN_NODE_DTYPE,
    MAX_LEAVES,
    MAX_NODES,
    ChainData,
    ChainState,
    create_chain_state,
)
from fasttrees.kernels.binning.layout import MISSING_BIN, BinMapper
from fasttrees.kernels.common.memory import allocate_aligned_zeros
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import Link
from fasttrees.model.posterior_draws import PosteriorDraws
from fasttrees.train.bart.category_bins import bin_small_categories
from fasttrees.train.bart.dirichlet_prior import DirichletSplitPrior
from fasttrees.train.bart.initialization import build_initial_trees
from fasttrees.train.bart.likelihoods import Likelihood
from fasttrees.train.bart.node_conversion import build_posterior_trees
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.parallel import CancellationToken, map_in_threads
from fasttrees.utils.progress_bar import ProgressCallback
from fasttrees.utils.typing import Float64Array, Int64Array

# Trees times rows per kernel call. This takes about 0.1 s, after which Python can handle Ctrl-C.
MAX_ROW_UPDATES_PER_CALL = 2**28
# Memory of one chain per row, in addition to one byte per tree.
CHAIN_BYTES_PER_ROW = 60


class McmcParams(NamedTuple):
    """The estimator's parameters, with "auto" resolved."""

    n_trees: int
    n_burn: int
    n_draws: int
    thin: int
    n_chains: int
    is_greedy: bool  # initialize the trees by boosting
    is_sparse: bool  # use DirichletSplitPrior
    alpha: float
    beta: float
    k: float
    seed: int

    @property
    def n_sweeps(self) -> int:
        """The number of sweeps per chain. A sweep updates every tree once."""
        return self.n_burn + self.n_draws * self.thin


class ChainTrace:
    """The recorded draws of one chain. A tree's nodes are stored only when they have changed."""

    def __init__(self, n_trees: int, n_draws: int) -> None:
        self.node_counts = np.empty((n_draws, n_trees), np.int64)  # 0 for an unchanged tree
        self.sigmas = np.empty(n_draws)
        self.node_bytes = bytearray()
        self.leaf_value_bytes = bytearray()
        self.move_counts = np.zeros((3, 2), np.int64)
        self._node_buffer = np.empty(n_trees * MAX_NODES, CHAIN_NODE_DTYPE)
        self._value_buffer = np.empty(n_trees * MAX_LEAVES + 1, np.float32)

    def append_draw(self, draw_index: int, chain: ChainState, sigma: float) -> None:
        n_nodes, n_values = record_draw(
            chain, self._node_buffer, self.node_counts[draw_index], self._value_buffer
        )
        self.node_bytes += self._node_buffer[:n_nodes].tobytes()
        self.leaf_value_bytes += self._value_buffer[:n_values].tobytes()
        self.sigmas[draw_index] = sigma
        self.move_counts = chain.move_counts


class ChainResults(NamedTuple):
    """The chains of one task, and the per-fit constants needed to convert them to a model."""

    traces: list[ChainTrace]
    bin_mapper: BinMapper  # from ChainData
    occupied_bins: Int64Array  # from ChainData
    link: Link  # this and the following fields are from Likelihood
    base: float
    value_scale: float
    sigma_scale: float


class Posterior(NamedTuple):
    """The merged draws of all chains."""

    ensemble: Ensemble
    sigmas: Float64Array  # (n_chains, n_draws)
    move_counts: Int64Array  # (3, 2) proposed and accepted moves of each type, after burn-in


def build_chain_data(data: TrainingData, likelihood: Likelihood, params: McmcParams) -> ChainData:
    """Precompute the kernel inputs that all chains share."""
    bin_mapper, bins = bin_small_categories(data)
    columns = bin_mapper.columns
    n_rows = len(data.y)
    is_occupied = np.array([np.bincount(column[:n_rows], minlength=256) > 0 for column in bins])
    n_thresholds = np.bincount(columns["feature"], columns["n_bins"] - 2).astype(np.int64)
    has_missing = is_occupied[bin_mapper.first_column[:-1], MISSING_BIN]
    n_thresholds[has_missing] += 1
    if likelihood.weights is None:
        weights = allocate_aligned_zeros(0, np.float32)
    else:
        weights = allocate_aligned_zeros(bins.shape[1], np.float32)
        weights[:n_rows] = likelihood.weights
    depths = np.arange(MAX_LEAVES + 2)
    return ChainData(
        bins=bins,
        bin_mapper=bin_mapper,
        occupied_bins=np.packbits(is_occupied, axis=1, bitorder="little").view(np.int64),
        n_thresholds=n_thresholds,
        weights=weights,
        split_probabilities=params.alpha * (1.0 + depths) ** -params.beta,
        leaf_variance=(likelihood.prior_half_range / params.k) ** 2 / params.n_trees,
    )


def _compute_initial_feature_probabilities(chain_data: ChainData) -> Float64Array:
    """Return unnormalized split probabilities: 1 if a feature occupies several bins, else 0."""
    is_splittable = np.bitwise_count(chain_data.occupied_bins.view(np.uint64)).sum(axis=1) > 1
    n_splittable_columns = np.bincount(chain_data.bin_mapper.columns["feature"], is_splittable)
    return np.where(n_splittable_columns > 0, 1.0, 0.0)


def run_sweep(
    chain_data: ChainData,
    chain: ChainState,
    precision: float,
    seed: int,
    cancellation: CancellationToken,
) -> None:
    """Update every tree of `chain` once."""
    n_trees = len(chain.node_counts)
    batch_size = 1 + MAX_ROW_UPDATES_PER_CALL // len(chain.residuals)
    for start in range(0, n_trees, batch_size):
        cancellation.raise_if_cancelled()
        update_trees(chain_data, chain, start, min(start + batch_size, n_trees), precision, seed)


def _run_chain(
    data: TrainingData,
    chain_data: ChainData,
    likelihood: Likelihood,
    params: McmcParams,
    chain_index: int,
    cancellation: CancellationToken,
    update_progress: ProgressCallback,
) -> ChainTrace:
    cancellation.raise_if_cancelled()
    rng = np.random.default_rng([params.seed, chain_index])
    *sweep_seeds, init_seed = rng.integers(2**62, size=params.n_sweeps + 1).tolist()
    initial_trees = build_initial_trees(
        data,
        chain_data.bin_mapper,
        likelihood,
        params.n_trees,
        is_greedy=params.is_greedy,
        seed=init_seed,
        cancellation=cancellation,
    )
    feature_probabilities = _compute_initial_feature_probabilities(chain_data)
    chain = create_chain_state(chain_data, len(data.y), params.n_trees, feature_probabilities)
    targets = likelihood.get_initial_targets()
    weights = 1 if likelihood.weights is None else likelihood.weights
    chain.residuals[: len(targets)] = targets * weights
    for tree, nodes in enumerate(initial_trees):
        cancellation.raise_if_cancelled()
        initialize_tree(chain_data, chain, tree, nodes)

    splittable_features = np.flatnonzero(feature_probabilities)
    split_prior = None
    if params.is_sparse and len(splittable_features):
        split_prior = DirichletSplitPrior(len(splittable_features))

    trace = ChainTrace(params.n_trees, params.n_draws)
    sigma = likelihood.draw_noise(chain.residuals, chain_data.weights, targets, rng)
    for sweep, seed in enumerate(sweep_seeds):
        if sweep == params.n_burn:
            chain.move_counts[:] = 0
        run_sweep(chain_data, chain, sigma**-2, seed, cancellation)
        sigma = likelihood.draw_noise(chain.residuals, chain_data.weights, targets, rng)
        # The split probabilities stay uniform for the first half of the burn-in. A feature whose
        # probability drops before the trees have tried it rarely recovers.
        if split_prior is not None and 2 * sweep >= params.n_burn:
            split_counts = np.zeros(len(feature_probabilities), np.int64)
            count_splits(chain_data, chain, split_counts)
            feature_probabilities[splittable_features] = split_prior.draw_probabilities(
                split_counts[splittable_features], rng
            )
            np.cumsum(feature_probabilities, out=chain.feature_cdf)
        draw_index, remainder = divmod(sweep - params.n_burn, params.thin)
        if draw_index >= 0 and remainder == params.thin - 1:
            trace.append_draw(draw_index, chain, sigma)
        update_progress()
    return trace


def run_chains(
    make_likelihood: Callable[[TrainingData], Likelihood],
    params: McmcParams,
    data: TrainingData,
    chain_indices: range,
    n_threads: int,
    update_progress: ProgressCallback,
) -> Iterator[ChainResults]:
    """Run the chains `chain_indices` on threads, and yield one result for all of them."""
    data = data._replace(bins=to_dense_bins(data.bins))
    likelihood = make_likelihood(data)
    chain_data = build_chain_data(data, likelihood, params)
    cancellation = CancellationToken()

    def run_chain(chain_index: int) -> ChainTrace:
        return _run_chain(
            data, chain_data, likelihood, params, chain_index, cancellation, update_progress
        )

    n_threads = min(n_threads, len(chain_indices))
    with cancellation.cancel_on_error():
        traces = list(map_in_threads(run_chain, chain_indices, n_threads, is_short_workload=False))
    yield ChainResults(
        traces=traces,
        bin_mapper=chain_data.bin_mapper,
        occupied_bins=chain_data.occupied_bins,
        link=likelihood.link,
        base=likelihood.base,
        value_scale=likelihood.value_scale,
        sigma_scale=likelihood.sigma_scale,
    )


def merge_chains(data: TrainingData, params: McmcParams, results: list[ChainResults]) -> Posterior:
    """Concatenate the draws of all chains, in the order of `results`."""
    traces = [trace for result in results for trace in result.traces]
    constants = results[0]
    node_counts = np.concatenate([trace.node_counts for trace in traces])
    is_stored = node_counts > 0
    # An unchanged tree refers to the last structure stored for it in an earlier draw.
    stored_indices = is_stored.cumsum().reshape(is_stored.shape) - 1
    tree_indices = np.maximum.accumulate(np.where(is_stored, stored_indices, 0))
    leaf_values = np.frombuffer(b"".join(trace.leaf_value_bytes for trace in traces), np.float32)
    draws = PosteriorDraws(tree_indices.astype(np.int32), leaf_values, constants.value_scale)
    trees = build_posterior_trees(
        nodes=np.frombuffer(b"".join(trace.node_bytes for trace in traces), CHAIN_NODE_DTYPE),
        node_counts=node_counts[is_stored],
        chain_indices=np.nonzero(is_stored)[0] // params.n_draws,
        draws=draws,
        bin_mapper=constants.bin_mapper,
        occupied_bins=constants.occupied_bins,
        mean_weight=1.0 if data.weights is None else float(data.weights.mean()),
    )
    base = np.array([constants.base])
    return Posterior(
        ensemble=Ensemble(data.schema, trees, base, constants.link.name, _draws=draws),
        sigmas=np.array([trace.sigmas for trace in traces]) * constants.sigma_scale,
        move_counts=np.sum([trace.move_counts for trace in traces], axis=0),
    )
