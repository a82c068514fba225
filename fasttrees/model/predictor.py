"""Selects and runs the prediction kernel that suits the batch size and the tree size."""

import functools
from collections.abc import Iterator

import numpy as np

from fasttrees.data.binning.bin_mapper import iter_chunk_ranges, limit_thread_count
from fasttrees.data.feature_matrix import FeatureMatrix
from fasttrees.kernels.binning.map_to_bins import allocate_binning_buffers
from fasttrees.kernels.common.memory import ROWS_PER_CHUNK, allocate_aligned_zeros, round_up
from fasttrees.kernels.predict.block_traversal import (
    TRAVERSAL_STATE_SIZE,
    LeafVectors,
    PackedTrees,
    add_leaf_vectors,
    predict_blocks,
)
from fasttrees.kernels.predict.branchless import (
    TREE_BATCH_SIZE,
    BranchlessTrees,
    predict_branchless,
)
from fasttrees.kernels.predict.row_traversal import predict_rows
from fasttrees.kernels.runtime import acquire_threads, resolve_n_threads
from fasttrees.model.compile_trees import (
    TraversalTrees,
    compile_branchless_trees,
    compile_packed_trees,
    compile_traversal_trees,
    supports_branchless,
)
from fasttrees.model.tree_arrays import TreeArrays, compute_indptr
from fasttrees.utils.typing import Float64Array, LeafIndexArray

ROW_TRAVERSAL_THRESHOLD = 16  # up to this many rows, traversal without binning is faster
BLOCK_BYTES = 2**19  # bins that a thread keeps in cache while each large tree processes them
LEAF_BATCH_SIZE = 2**22  # target for n_rows * n_trees in one array of leaf indices

# The cost model, in units of binning one value.
BRANCHLESS_STEPS_PER_COST_UNIT = 32
BRANCHLESS_TREES_PER_COST_UNIT = 4
BLOCK_TRAVERSAL_COST = 20  # for one row and one tree

_EMPTY_LEAVES = np.zeros((0, 0), np.int32)


class TreePredictor:
    """Sums leaf values or finds leaves, and caches the compiled forms of the trees.

    Every kernel adds the trees to `base` in the same order, so their results are bit-identical.
    The `inputs` of each method must already include any derived inputs.
    """

    def __init__(self, trees: TreeArrays, base: Float64Array, n_inputs: int) -> None:
        self._trees = trees
        self._base = np.array([base], np.float64)  # (1, n_outputs)
        self._n_inputs = n_inputs

    @functools.cached_property
    def compiled_trees(self) -> BranchlessTrees | PackedTrees:
        """The trees in the layout of the kernel for binned batches."""
        if supports_branchless(self._trees):
            return compile_branchless_trees(self._trees, self._n_inputs)
        return compile_packed_trees(self._trees, self._n_inputs)

    @functools.cached_property
    def _traversal_trees(self) -> TraversalTrees:
        return compile_traversal_trees(self._trees)

    @functools.cached_property
    def _leaf_vectors(self) -> LeafVectors:
        return LeafVectors(
            roots=self._trees.compute_root_indices(),
            indptr=compute_indptr(self._trees.n_entries),
            outputs=self._trees.entry_output.copy(),
            values=self._trees.entry_value.copy(),
        )

    def predict_raw(
        self, inputs: FeatureMatrix, n_jobs: int | None, offsets: Float64Array | None = None
    ) -> Float64Array:
        """Return base + offsets + the sum of scalar leaf values, with shape (n_rows, n_outputs)."""
        raw = self._base.repeat(inputs.n_rows, 0)
        if offsets is not None:
            raw += offsets[:, None]
        self._run_kernel(inputs, n_jobs, raw, _EMPTY_LEAVES)
        return raw

    def predict_average(self, inputs: FeatureMatrix, n_jobs: int | None) -> Float64Array:
        """Return the mean of the trees' scalar or vector leaves, with shape (n_rows, n_outputs)."""
        if self._trees.has_vectors:
            sums = np.zeros((inputs.n_rows, self._base.shape[1]))
            for rows, leaves in self.iter_leaf_batches(inputs, n_jobs):
                n_threads = limit_thread_count(leaves.size, resolve_n_threads(n_jobs))
                with acquire_threads(n_threads) as threads:
                    add_leaf_vectors(threads, leaves, self._leaf_vectors, sums[rows])
        else:
            sums = self.predict_raw(inputs, n_jobs)
        sums /= len(self._trees)
        return sums

    def iter_staged_predictions(
        self,
        inputs: FeatureMatrix,
        n_jobs: int | None,
        offsets: Float64Array | None,
        batch_size: int,
    ) -> Iterator[Float64Array]:
        """Yield the raw predictions after each group of trees, in one reused array.

        Leaves are found for `batch_size` trees at a time.
        """
        trees = self._trees
        raw = self._base.repeat(inputs.n_rows, 0)
        if offsets is not None:
            raw += offsets[:, None]
        is_last_in_group = np.diff(trees.group, append=-1) != 0
        roots = trees.compute_root_indices()
        for start in range(0, len(trees), batch_size):
            predictor = self
            if batch_size < len(trees):
                batch_trees = trees.slice_trees(start, start + batch_size)
                predictor = TreePredictor(batch_trees, self._base[0], self._n_inputs)
            for tree, leaves in enumerate(predictor.find_leaves(inputs, n_jobs), start):
                raw[:, trees.output[tree]] += trees.value[roots[tree] :].take(leaves)
                if is_last_in_group[tree]:
                    yield raw

    def find_leaves(self, inputs: FeatureMatrix, n_jobs: int | None) -> LeafIndexArray:
        """Return each row's leaf as an index within the tree, with shape (n_trees, n_rows)."""
        leaves = np.empty((len(self._trees), inputs.n_rows), np.int32)
        self._run_kernel(inputs, n_jobs, self._base[:0], leaves)
        return leaves

    def iter_leaf_batches(
        self, inputs: FeatureMatrix, n_jobs: int | None
    ) -> Iterator[tuple[slice, LeafIndexArray]]:
        """Yield consecutive row slices with their `find_leaves`, which bounds memory use."""
        batch_size = round_up(1 + LEAF_BATCH_SIZE // max(len(self._trees), 1), ROWS_PER_CHUNK)
        for start in range(0, inputs.n_rows, batch_size):
            stop = min(start + batch_size, inputs.n_rows)
            batch = inputs
            if batch_size < inputs.n_rows:
                batch = inputs.take_rows(np.arange(start, stop))
            yield slice(start, stop), self.find_leaves(batch, n_jobs)

    def _run_kernel(
        self,
        inputs: FeatureMatrix,
        n_jobs: int | None,
        out: Float64Array,
        out_leaves: LeafIndexArray,
    ) -> None:
        """Add leaf values to `out` or write leaves to `out_leaves`; the unused one is empty."""
        if inputs.n_rows <= ROW_TRAVERSAL_THRESHOLD:
            predict_rows(*self._traversal_trees, inputs.to_float64(), out, out_leaves)
            return
        trees = self.compiled_trees
        if isinstance(trees, BranchlessTrees):
            _run_branchless(trees, inputs, resolve_n_threads(n_jobs), out, out_leaves)
        else:
            _run_block_traversal(trees, inputs, resolve_n_threads(n_jobs), out, out_leaves)


def _run_branchless(
    trees: BranchlessTrees,
    inputs: FeatureMatrix,
    max_threads: int,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    source = inputs.get_descriptor()
    n_columns = len(trees.bin_mapper.columns)
    row_cost = (
        n_columns
        + len(trees.first_leaf) // BRANCHLESS_TREES_PER_COST_UNIT
        + len(trees.steps) // BRANCHLESS_STEPS_PER_COST_UNIT
    )
    with acquire_threads(limit_thread_count(inputs.n_rows * row_cost, max_threads)) as threads:
        buffers = allocate_binning_buffers(threads)
        workspace_shape = (threads.n_threads, TREE_BATCH_SIZE + n_columns, ROWS_PER_CHUNK)
        workspaces = allocate_aligned_zeros(workspace_shape, np.uint8)
        for start, stop in iter_chunk_ranges(inputs.n_rows, row_cost):
            predict_branchless(
                threads, source, trees, start, stop, buffers, workspaces, out, out_leaves
            )


def _run_block_traversal(
    trees: PackedTrees,
    inputs: FeatureMatrix,
    max_threads: int,
    out: Float64Array,
    out_leaves: LeafIndexArray,
) -> None:
    source = inputs.get_descriptor()
    n_columns = len(trees.bin_mapper.columns)
    row_cost = n_columns + BLOCK_TRAVERSAL_COST * len(trees.trees)
    with acquire_threads(limit_thread_count(inputs.n_rows * row_cost, max_threads)) as threads:
        n_threads = threads.n_threads
        buffers = allocate_binning_buffers(threads)
        states = allocate_aligned_zeros((n_threads, TRAVERSAL_STATE_SIZE), np.int64)
        for start, stop in iter_chunk_ranges(inputs.n_rows, row_cost // n_threads):
            n_chunks = stop - start
            n_bytes = n_chunks * ROWS_PER_CHUNK * n_columns
            n_blocks = round_up(-(-n_bytes // BLOCK_BYTES), n_threads)
            chunks_per_block = -(-n_chunks // n_blocks)
            bins = np.zeros((n_threads, chunks_per_block, n_columns, ROWS_PER_CHUNK), np.uint8)
            predict_blocks(
                threads, source, trees, start, stop, buffers, bins, states, out, out_leaves
            )
