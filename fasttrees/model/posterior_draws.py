"""Posterior draws of a BART model.

The ensemble stores each distinct tree structure once. A draw selects some of these trees and has
its own leaf values.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fasttrees.data.binning.bin_mapper import limit_thread_count
from fasttrees.data.feature_matrix import FeatureMatrix
from fasttrees.kernels.bart.residuals import LOOKUP_WIDTH
from fasttrees.kernels.binning.map_to_bins import allocate_binning_buffers
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK, allocate_aligned_zeros
from fasttrees.kernels.predict.branchless import BranchlessTrees
from fasttrees.kernels.predict.posterior import DrawLayout, predict_draws
from fasttrees.kernels.runtime import acquire_threads, resolve_n_threads
from fasttrees.model.compile_trees import assign_leaf_indices
from fasttrees.model.tree_arrays import (
    LEAF,
    TreeArrays,
    compute_indptr,
    compute_start_offsets,
    concatenate_ranges,
    concatenate_trees,
    count_leaves,
)
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array

SCORE_BATCH_SIZE = 2**21  # target for n_draws * n_rows in one batch of predictions
LOOKUPS_PER_BINNED_VALUE = 32  # leaf value lookups that cost as much as binning one value


@dataclass(frozen=True, eq=False)
class PosteriorDraws:
    """The trees and leaf values of every draw."""

    tree_indices: NDArray[np.int32]  # (n_draws, n_trees_per_draw) indices into the ensemble
    leaf_values: Float32Array  # concatenated in the order of tree_indices.ravel()
    value_scale: float  # the factor that converts leaf_values to raw predictions

    def __len__(self) -> int:
        return len(self.tree_indices)

    def compute_leaf_indices(self, tree_sizes: NDArray[np.integer]) -> Int64Array:
        """Return the index of each entry of `leaf_values` among all leaves of the ensemble."""
        n_leaves = count_leaves(tree_sizes)
        tree_indices = self.tree_indices.ravel()
        starts = compute_start_offsets(n_leaves)
        return concatenate_ranges(starts[tree_indices], n_leaves[tree_indices])

    def extract_draw(self, trees: TreeArrays, index: int) -> TreeArrays:
        """Return the trees of draw `index` with its leaf values. `trees` are the ensemble's."""
        tree_indices = self.tree_indices[index]
        parts = (trees.slice_trees(tree, tree + 1) for tree in tree_indices)
        draw_trees = concatenate_trees(parts, len(tree_indices))
        is_leaf = draw_trees.feature == LEAF
        start = count_leaves(trees.size[self.tree_indices[:index]]).sum()
        values = np.zeros(len(is_leaf))
        values[is_leaf] = self.leaf_values[start : start + is_leaf.sum()]
        draw_trees = dataclasses.replace(
            draw_trees, value=values * self.value_scale, group=np.zeros_like(draw_trees.group)
        )
        return draw_trees.fill_split_values()


def _build_draw_layout(draws: PosteriorDraws, trees: TreeArrays) -> DrawLayout:
    """Reorder the leaf values of each tree of each draw by the branchless kernel's leaf index."""
    n_leaves = count_leaves(trees.size[draws.tree_indices.ravel()])
    leaf_offsets = compute_indptr(n_leaves)
    node_leaf_indices, _ = assign_leaf_indices(trees)
    leaf_indices = node_leaf_indices[trees.feature == LEAF][draws.compute_leaf_indices(trees.size)]
    # The padding keeps a vector load at the last tree within bounds.
    leaf_values = np.zeros(len(draws.leaf_values) + LOOKUP_WIDTH, np.float32)
    leaf_values[np.repeat(leaf_offsets[:-1], n_leaves) + leaf_indices] = draws.leaf_values
    return DrawLayout(draws.tree_indices.copy(), leaf_offsets, leaf_values)


class PosteriorPredictor:
    """Computes the raw predictions of every draw."""

    def __init__(
        self, draws: PosteriorDraws, trees: TreeArrays, compiled_trees: BranchlessTrees, base: float
    ) -> None:
        self._compiled_trees = compiled_trees
        self._layout = _build_draw_layout(draws, trees)
        self._value_scale = np.float64(draws.value_scale)
        self._base = base

    def iter_raw_predictions(
        self, matrix: FeatureMatrix, n_jobs: int | None
    ) -> Iterator[Float64Array]:
        """Yield arrays of shape (n_draws, n_batch_rows) for consecutive batches of rows."""
        n_draws, n_trees = self._layout.tree_indices.shape
        n_columns = len(self._compiled_trees.bin_mapper.columns)
        n_chunks = -(-matrix.n_rows // ROWS_PER_CHUNK)
        cost = matrix.n_rows * n_draws * n_trees // LOOKUPS_PER_BINNED_VALUE
        n_threads = limit_thread_count(cost, resolve_n_threads(n_jobs))
        chunks_per_thread = max(1, SCORE_BATCH_SIZE // (n_draws * ROWS_PER_CHUNK * n_threads))
        chunks_per_batch = n_threads * chunks_per_thread
        source = matrix.get_descriptor()
        workspace_shape = (n_threads, n_trees + n_columns, ROWS_PER_CHUNK)
        workspaces = allocate_aligned_zeros(workspace_shape, np.uint8)
        for first_chunk in range(0, n_chunks, chunks_per_batch):
            n_batch_chunks = min(chunks_per_batch, n_chunks - first_chunk)
            sums = np.empty((n_draws, n_batch_chunks * ROWS_PER_CHUNK), np.float32)
            with acquire_threads(n_threads) as threads:
                predict_draws(
                    threads,
                    source,
                    self._compiled_trees,
                    self._layout,
                    first_chunk,
                    allocate_binning_buffers(threads),
                    workspaces,
                    sums,
                )
            n_remaining_rows = matrix.n_rows - first_chunk * ROWS_PER_CHUNK
            raw = np.multiply(sums[:, :n_remaining_rows], self._value_scale)
            raw += self._base
            yield raw
