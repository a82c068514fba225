"""The flat node arrays in which every learner stores its fitted trees."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.binning.layout import FIRST_CATEGORY_BIN
from fasttrees.kernels.predict.tree_structure import NodeMask, sum_children
from fasttrees.utils.typing import Float64Array, Int64Array

LEAF = -1  # the value of `feature` and `left` in a leaf
PER_TREE_FIELDS = ("size", "output", "group")
OPTIONAL_FIELDS = ("impurity", "n_entries")  # one entry per node, or empty
# Each variable-length field, and the per-node field that holds its lengths.
LENGTH_FIELDS = {"levels": "n_levels", "entry_output": "n_entries", "entry_value": "n_entries"}
# The names, the dtypes and their order are part of the model file format.
FIELD_DTYPES = {
    "size": "<i4",
    "output": "<i4",
    "group": "<i4",
    "feature": "<i4",
    "left": "<i4",
    "threshold": "<f8",
    "n_levels": "<i4",
    "missing_left": "?",
    "value": "<f8",
    "count": "<i8",
    "weight": "<f8",
    "gain": "<f8",
    "impurity": "<f8",
    "n_entries": "<i4",
    "levels": "<i4",
    "entry_output": "<i4",
    "entry_value": "<f8",
}
LEAF_FIELD_VALUES = {
    "feature": LEAF,
    "left": LEAF,
    "threshold": np.nan,
    "missing_left": False,
    "gain": 0,
}
_CAPACITY_MARGIN = 1.25


@dataclass(frozen=True, eq=False)
class TreeArrays:
    """Concatenated trees. In each tree, node 0 is the root and children follow their parent."""

    # One entry per tree.
    size: NDArray[np.int32]  # number of nodes
    output: NDArray[np.int32]  # the output that the tree adds to, unless leaves hold vectors
    group: NDArray[np.int32]  # boosting iteration, index in a forest, or MCMC chain
    # One entry per node.
    feature: NDArray[np.int32]  # LEAF in a leaf
    left: NDArray[np.int32]  # index within the tree; the right child is left + 1
    threshold: Float64Array  # value <= threshold goes left; NaN in a leaf or a categorical split
    n_levels: NDArray[np.int32]  # number of categories that go left; all others go right
    missing_left: NDArray[np.bool_]
    value: Float64Array
    count: Int64Array
    weight: Float64Array
    gain: Float64Array
    impurity: Float64Array
    n_entries: NDArray[np.int32]  # nonzeros of a leaf's sparse vector, which replaces `value`
    # Variable-length data, concatenated in node order.
    levels: NDArray[np.int32]  # codes of the categories that go left, sorted within a node
    entry_output: NDArray[np.int32]
    entry_value: Float64Array

    def __len__(self) -> int:
        return len(self.size)

    @property
    def has_vectors(self) -> bool:
        """Whether leaves hold sparse vectors instead of scalars."""
        return len(self.n_entries) > 0

    def to_dict(self) -> dict[str, Array]:
        """Return the arrays by field name, without copying them."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def find_categorical_splits(self) -> NodeMask:
        """Return the mask of categorical splits, including those with only missing values left."""
        return (self.feature != LEAF) & np.isnan(self.threshold)

    def compute_root_indices(self) -> Int64Array:
        """Return the index of each tree's root among all nodes."""
        return compute_start_offsets(self.size)

    def map_nodes_to_trees(self) -> Int64Array:
        """Return the index of each node's tree."""
        return np.repeat(np.arange(len(self)), self.size)

    def map_nodes_to_roots(self) -> Int64Array:
        """Return the index of each node's root among all nodes."""
        return np.repeat(self.compute_root_indices(), self.size)

    def compute_local_node_indices(self) -> Int64Array:
        """Return the index of each node within its tree."""
        return np.arange(len(self.left)) - self.map_nodes_to_roots()

    def slice_trees(self, start: int, stop: int) -> "TreeArrays":
        """Return a view of the trees in `range(start, stop)`."""
        arrays = self.to_dict()
        nodes = slice(self.size[:start].sum(), self.size[:stop].sum())
        slices = dict.fromkeys(PER_TREE_FIELDS, slice(start, stop))
        for name, length_field in LENGTH_FIELDS.items():
            lengths = arrays[length_field]
            slices[name] = slice(lengths[: nodes.start].sum(), lengths[: nodes.stop].sum())
        return TreeArrays(**{name: arrays[name][slices.get(name, nodes)] for name in arrays})

    def iter_trees(self) -> Iterator["TreeArrays"]:
        """Yield a view of each tree. Unlike `slice_trees`, this computes the offsets only once."""
        arrays = self.to_dict()
        node_offsets = compute_indptr(self.size)
        offsets = dict.fromkeys(arrays, node_offsets)
        offsets |= dict.fromkeys(PER_TREE_FIELDS, np.arange(len(self) + 1))
        for name, length_field in LENGTH_FIELDS.items():
            offsets[name] = compute_indptr(arrays[length_field]).take(node_offsets, mode="clip")
        for tree in range(len(self)):
            slices = {name: slice(offsets[name][tree], offsets[name][tree + 1]) for name in arrays}
            yield TreeArrays(**{name: arrays[name][slices[name]] for name in arrays})

    def build_leaf_matrix(self, n_outputs: int) -> sparse.csr_array:
        """Return what each leaf adds to each output, with shape (n_nodes, n_outputs)."""
        n_nodes = len(self.value)
        if self.has_vectors:
            csr_arrays = (self.entry_value, self.entry_output, compute_indptr(self.n_entries))
        else:
            csr_arrays = (self.value, np.repeat(self.output, self.size), np.arange(n_nodes + 1))
        return sparse.csr_array(csr_arrays, (n_nodes, n_outputs))

    def compute_node_values(self, n_outputs: int) -> Float64Array:
        """Return node values, with shape (n_nodes, n_outputs) for vectors or else (n_nodes, 1).

        The vector of a split is the weighted mean of the vectors of its leaves.
        """
        if not self.has_vectors:
            return self.value[:, None].copy()
        return self._average_leaf_values(self.build_leaf_matrix(n_outputs).toarray())

    def _average_leaf_values(self, values: Float64Array) -> Float64Array:
        """Overwrite each split's row of `values` with the weighted mean of its leaves' rows."""
        weights = self.weight[:, None]
        weighted_sums = values * weights
        is_split = self.left != LEAF
        global_left = np.where(is_split, self.left + self.map_nodes_to_roots(), LEAF)
        sum_children(global_left.astype(np.int32), weighted_sums)
        return np.divide(weighted_sums, weights, out=values, where=is_split[:, None])

    def fill_split_values(self) -> "TreeArrays":
        """Return the trees with each split's value set to the weighted mean of its leaves."""
        values = self._average_leaf_values(self.value[:, None].copy())
        return dataclasses.replace(self, value=values[:, 0])

    def replace_leaf_vectors(self, matrix: sparse.csr_array) -> "TreeArrays":
        """Return the trees with the rows of `matrix`, one per node, as their leaf vectors."""
        matrix.sort_indices()
        return dataclasses.replace(
            self,
            value=np.zeros(len(self.value)),
            n_entries=np.diff(matrix.indptr).astype(np.int32),
            entry_output=matrix.indices.astype(np.int32),
            entry_value=matrix.data.astype(np.float64),
        )


def compute_start_offsets(lengths: NDArray[np.integer]) -> Int64Array:
    """Return the start offset of each of consecutive segments with these `lengths`."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


def compute_indptr(lengths: NDArray[np.integer]) -> Int64Array:
    """Return the start offset of each segment, followed by the total length, as in CSR."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def concatenate_ranges(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> Int64Array:
    """Return the concatenation of `range(start, start + length)` for each start and length."""
    return np.repeat(starts - compute_start_offsets(lengths), lengths) + np.arange(lengths.sum())


def count_leaves(tree_sizes: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return the number of leaves of each binary tree, from its number of nodes."""
    return (tree_sizes + 1) // 2


def make_tree_arrays(**arrays: ArrayLike) -> TreeArrays:
    """Return TreeArrays with copies of `arrays` in the fields' dtypes. Omitted fields are empty."""
    return TreeArrays(
        **{name: np.array(arrays.get(name, ()), dtype) for name, dtype in FIELD_DTYPES.items()}
    )


def concatenate_trees(parts: Iterable[TreeArrays], n_trees: int) -> TreeArrays:
    """Concatenate `parts`, which are expected to hold about `n_trees` trees in total.

    Each part is copied as it is produced, so a large forest is never in memory twice.
    """
    buffers = make_tree_arrays().to_dict()
    lengths = dict.fromkeys(FIELD_DTYPES, 0)
    for part in parts:
        n_copied_trees = lengths["size"] + len(part)
        growth_factor = _CAPACITY_MARGIN * max(1, n_trees / max(1, n_copied_trees))
        for name, array in part.to_dict().items():
            start = lengths[name]
            stop = start + len(array)
            if stop > len(buffers[name]):
                # Excess capacity is free: pages that are never written use no physical memory.
                resized = np.empty(int(stop * growth_factor), array.dtype)
                resized[:start] = buffers[name][:start]
                buffers[name] = resized
            buffers[name][start:stop] = array
            lengths[name] = stop
    return TreeArrays(**{name: buffer[: lengths[name]] for name, buffer in buffers.items()})


def unpack_category_bitsets(
    bitsets: Int64Array, first_categories: NDArray[np.integer], is_categorical: NodeMask
) -> dict[str, Array]:
    """Convert the 256-bit bin sets of categorical splits to the fields `n_levels` and `levels`.

    `is_categorical` has one entry per node. `bitsets` and `first_categories` have one per
    categorical split; the latter is the category code of the first category bin of its column.
    """
    # The sets are sparse, so only their nonzero bytes are unpacked.
    bitset_bytes = bitsets.view(np.uint8).ravel()
    nonzero_bytes = np.flatnonzero(bitset_bytes != 0)
    bits = np.unpackbits(bitset_bytes[nonzero_bytes], bitorder="little")
    set_bits = np.flatnonzero(bits.view(np.bool_))
    byte_indices = nonzero_bytes[set_bits >> 3]
    splits = byte_indices >> 5  # 32 bytes per bitset
    bins = (byte_indices & 31) << 3 | set_bits & 7
    is_category = bins >= FIRST_CATEGORY_BIN
    splits = splits[is_category]
    n_levels = np.zeros(len(is_categorical), np.int32)
    n_levels[is_categorical] = np.bincount(splits, minlength=len(bitsets))
    codes = first_categories[splits] + (bins[is_category] - FIRST_CATEGORY_BIN)
    return {"n_levels": n_levels, "levels": codes}
