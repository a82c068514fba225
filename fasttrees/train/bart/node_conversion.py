"""Convert between a chain's node records, which refer to bins, and TreeArrays."""

import numpy as np

from fasttrees.data.binning.bin_mapper import get_bin_upper_bounds
from fasttrees.kernels.bart.state import CHAIN_NODE_DTYPE
from fasttrees.kernels.binning.layout import (
    CATEGORIES_PER_COLUMN,
    FIRST_CATEGORY_BIN,
    MAX_THRESHOLDS,
    MISSING_BIN,
    BinMapper,
)
from fasttrees.model.posterior_draws import PosteriorDraws
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_start_offsets
from fasttrees.train.tree_conversion import build_tree_arrays, decode_splits
from fasttrees.utils.typing import Int64Array, RecordArray


def convert_to_chain_nodes(trees: TreeArrays, bin_mapper: BinMapper) -> list[RecordArray]:
    """Return each tree's nodes for `initialize_tree`. Each split is on bins of `bin_mapper`."""
    n_nodes = len(trees.left)
    first_column = bin_mapper.first_column
    nodes = np.zeros(n_nodes, CHAIN_NODE_DTYPE)
    nodes["column"] = first_column[trees.feature.clip(0)]
    nodes["value"] = trees.value
    is_left_bin = np.zeros((n_nodes, 256), np.bool_)

    thresholds = get_bin_upper_bounds(bin_mapper)[:, 1 : MAX_THRESHOLDS + 1]
    for node in np.flatnonzero(~np.isnan(trees.threshold)):
        start, stop = first_column[trees.feature[node] : trees.feature[node] + 2]
        threshold_index = np.searchsorted(thresholds[start:stop].ravel(), trees.threshold[node])
        column_offset = min(threshold_index // MAX_THRESHOLDS, stop - start - 1)
        nodes["column"][node] = start + column_offset
        nodes["threshold_index"][node] = threshold_index
        is_left_bin[node, : threshold_index - column_offset * MAX_THRESHOLDS + 2] = True

    category_nodes = np.repeat(np.arange(n_nodes), trees.n_levels)
    nodes["column"][category_nodes] += trees.levels // CATEGORIES_PER_COLUMN
    is_left_bin[category_nodes, trees.levels % CATEGORIES_PER_COLUMN + FIRST_CATEGORY_BIN] = True
    is_left_bin[:, MISSING_BIN] = trees.missing_left
    nodes["left_bins"] = np.packbits(is_left_bin, axis=1, bitorder="little").view(np.int64)

    split_nodes = np.flatnonzero(trees.left != LEAF)
    roots = trees.map_nodes_to_roots()
    nodes["parent"][(roots + trees.left)[split_nodes]] = split_nodes - roots[split_nodes]
    return np.split(nodes, trees.compute_root_indices()[1:])


def build_posterior_trees(
    *,
    nodes: RecordArray,
    node_counts: Int64Array,
    chain_indices: Int64Array,
    draws: PosteriorDraws,
    bin_mapper: BinMapper,
    occupied_bins: Int64Array,
    mean_weight: float,
) -> TreeArrays:
    """Convert the distinct tree structures of all draws to TreeArrays.

    `node_counts` and `chain_indices` have one element per structure. A leaf's value is its
    contribution to the posterior mean, and a split's gain is the fraction of draws that contain it.
    `mean_weight` converts the sampler's normalized weights to the units of `sample_weight`.
    """
    is_split = nodes["left"] > 0
    column = np.where(is_split, nodes["column"], 0)
    column_offset = column - bin_mapper.first_column[bin_mapper.columns["feature"][column]]

    # If a column has no missing values in training, they go to the child with the larger weight.
    roots = np.repeat(compute_start_offsets(node_counts), node_counts)
    is_left_heavier = 2 * nodes["weight"][roots + nodes["left"]] > nodes["weight"]
    missing_bit = 1 << MISSING_BIN
    has_missing = occupied_bins[column, 0] & missing_bit
    missing_left = np.where(has_missing, nodes["left_bins"][:, 0] & missing_bit, is_left_heavier)
    splits = decode_splits(
        bin_mapper,
        left=nodes["left"],
        column=column,
        bin_threshold=nodes["threshold_index"] - column_offset * MAX_THRESHOLDS + 1,
        missing_left=missing_left,
        left_bitset=nodes["left_bins"],
    )

    leaf_value_sums = np.bincount(draws.compute_leaf_indices(node_counts), draws.leaf_values)
    values = np.zeros(len(nodes))
    values[~is_split] = draws.value_scale / len(draws) * leaf_value_sums
    draw_fractions = np.bincount(draws.tree_indices.ravel()) / len(draws)
    trees = build_tree_arrays(
        splits,
        size=node_counts,
        output=np.zeros(len(node_counts)),
        group=chain_indices,
        value=values,
        count=nodes["count"],
        weight=nodes["weight"] * mean_weight,
        gain=np.where(is_split, np.repeat(draw_fractions, node_counts), 0.0),
    )
    return trees.fill_split_values()
