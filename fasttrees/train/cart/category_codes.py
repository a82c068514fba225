"""Inputs and outputs of the splits on high-cardinality features, which read codes, not bins."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from fasttrees.data.binning.bin_mapper import find_high_cardinality_features
from fasttrees.data.binning.binned_matrix import BinnedMatrix, to_dense_bins
from fasttrees.kernels.cart.structs import CategoryCodes, NodeBuffers
from fasttrees.model.tree_arrays import TreeArrays, concatenate_ranges
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Int64Array, RecordArray

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
CODE_BITS = 32  # a sort key holds the node index above the category code


def _find_duplicate_rows(bins: BinnedMatrix, codes: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return the mask of the rows whose bins and codes equal those of a previous row."""
    n_rows = codes.shape[1]
    hashes = np.zeros(n_rows, np.uint64)
    for column in (*to_dense_bins(bins)[:, :n_rows], *codes.view(np.uint32)):
        hashes += column
        hashes *= HASH_MULTIPLIER
    is_duplicate = np.ones(n_rows, np.bool_)
    is_duplicate[np.unique(hashes, return_index=True)[1]] = False
    return is_duplicate


def _compute_coverage(codes: NDArray[np.int32]) -> float:
    """Return the Good-Turing estimate of the probability that a new row has a known category."""
    return 1 - np.count_nonzero(np.bincount(codes) == 1) / len(codes)


def build_category_codes(data: TrainingData) -> CategoryCodes:
    """Collect the codes of the high-cardinality features of `data`."""
    features = find_high_cardinality_features(data.schema)
    feature_to_index = np.full(len(data.schema), -1)
    feature_to_index[features] = np.arange(len(features))
    codes = np.empty((len(features), len(data.y)), np.int32)
    for index, feature in enumerate(features):
        codes[index] = np.fmax(data.exact_values[feature], -1.0) + 1  # fmax maps NaN to -1
    is_duplicate = _find_duplicate_rows(data.bins, codes) if features else np.zeros(0, np.bool_)
    coverage = [(_compute_coverage(row[~is_duplicate]), _compute_coverage(row)) for row in codes]
    return CategoryCodes(
        feature_to_index=feature_to_index,
        codes=codes,
        is_duplicate=is_duplicate,
        coverage=np.array(coverage, np.float64).reshape(-1, 2),
    )


def add_left_categories(
    trees: TreeArrays,
    category_codes: CategoryCodes,
    entries: RecordArray,
    nodes: NodeBuffers,
    used_nodes: Int64Array | slice,
) -> TreeArrays:
    """Return `trees` with the `levels` of each high-cardinality split: those in its left child.

    `trees` was converted from the `used_nodes` of `nodes`.
    """
    splits = np.flatnonzero(trees.find_categorical_splits())
    splits = splits[category_codes.feature_to_index[trees.feature[splits]] >= 0]
    left_children = nodes.left[used_nodes][splits]
    row_counts = nodes.count[left_children]
    rows = entries["row"][concatenate_ranges(nodes.first_entry[left_children], row_counts)]
    feature_indices = category_codes.feature_to_index[trees.feature[splits]]
    codes = category_codes.codes[np.repeat(feature_indices, row_counts), rows] - 1
    new_keys = np.repeat(splits << CODE_BITS, row_counts) + codes
    existing_keys = np.repeat(np.arange(len(trees.left)) << CODE_BITS, trees.n_levels)
    keys = np.sort(np.concatenate([existing_keys + trees.levels, new_keys[codes >= 0]]))
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return dataclasses.replace(
        trees,
        n_levels=np.bincount(keys >> CODE_BITS, minlength=len(trees.left)).astype(np.int32),
        levels=(keys & (2**CODE_BITS - 1)).astype(np.int32),
    )
