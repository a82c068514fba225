"""Convert the nodes that a learner built on binned data to `TreeArrays`.

Boosting and BART store a split as a column and bin indices, which `decode_splits` maps to features
and thresholds. The CART kernel stores those directly. All learners then call `build_tree_arrays`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fasttrees.data.binning.bin_mapper import get_bin_upper_bounds
from fasttrees.kernels.binning.layout import NUMERIC, BinMapper
from fasttrees.model.tree_arrays import LEAF, TreeArrays, make_tree_arrays, unpack_category_bitsets
from fasttrees.utils.typing import Float64Array, Int64Array


class NodeSplits(NamedTuple):
    """The splits of the concatenated nodes of some trees, in the units of the features."""

    # One element per node, as in `TreeArrays`:
    feature: NDArray[np.integer]
    left: NDArray[np.integer]
    threshold: Float64Array
    missing_left: NDArray[np.bool_]
    is_categorical: NDArray[np.bool_]
    # One element per categorical split:
    left_bitset: Int64Array  # (n_categorical_splits, 4) one bit for each bin that goes left
    first_category: NDArray[np.integer]  # the category in the column's FIRST_CATEGORY_BIN


def decode_splits(
    bin_mapper: BinMapper,
    *,
    left: NDArray[np.integer],
    column: NDArray[np.integer],
    bin_threshold: NDArray[np.integer],
    missing_left: NDArray[np.integer] | NDArray[np.bool_],
    left_bitset: Int64Array,
    column_to_feature: Int64Array | None = None,
) -> NodeSplits:
    """Map splits on binned columns to splits on features.

    All keyword arrays but `column_to_feature` have one element per node. Elements that do not apply
    to a node, such as the `column` of a leaf, are ignored.

    Parameters
    ----------
    bin_mapper : BinMapper
        The mapper that produced the training bins.
    left : ndarray of shape (n_nodes,)
        Index of the left child within its tree. It is 0 or negative in a leaf.
    column : ndarray of shape (n_nodes,)
        Index of the split's binned column.
    bin_threshold : ndarray of shape (n_nodes,)
        Last bin of `column` that goes left, in a numeric split.
    missing_left : ndarray of shape (n_nodes,)
        Nonzero if missing values go left.
    left_bitset : ndarray of shape (n_nodes, 4)
        One bit for each bin that goes left, in a categorical split.
    column_to_feature : ndarray of shape (n_columns,), default=None
        The model input that each column represents. None uses the features of `bin_mapper`.

    Returns
    -------
    NodeSplits
        The first argument of `build_tree_arrays`.
    """
    if column_to_feature is None:
        column_to_feature = bin_mapper.columns["feature"]
    is_split = left > 0
    column = np.where(is_split, column, 0)
    first_category = bin_mapper.columns["first_category"][column]
    is_categorical = is_split & (first_category != NUMERIC)
    is_numeric = is_split & ~is_categorical
    threshold = get_bin_upper_bounds(bin_mapper)[column, np.where(is_numeric, bin_threshold, 0)]
    return NodeSplits(
        feature=np.where(is_split, column_to_feature[column], LEAF),
        left=np.where(is_split, left, LEAF),
        threshold=np.where(is_numeric, threshold, np.nan),
        missing_left=is_split & (missing_left != 0),
        is_categorical=is_categorical,
        left_bitset=left_bitset[is_categorical],
        first_category=first_category[is_categorical],
    )


def build_tree_arrays(
    splits: NodeSplits,
    *,
    size: ArrayLike,
    output: ArrayLike,
    group: ArrayLike,
    value: ArrayLike,
    count: ArrayLike,
    weight: ArrayLike,
    gain: ArrayLike,
    impurity: ArrayLike = (),
) -> TreeArrays:
    """Copy `splits` and the other arrays, which are fields of `TreeArrays`, into a new instance.

    `size`, `output` and `group` have one element per tree, and the rest one per node. `weight` and
    `gain` must be in the units of the user's data, and `gain` must be 0 in a leaf.
    """
    categories = unpack_category_bitsets(
        splits.left_bitset, splits.first_category, splits.is_categorical
    )
    return make_tree_arrays(
        size=size,
        output=output,
        group=group,
        feature=splits.feature,
        left=splits.left,
        threshold=splits.threshold,
        missing_left=splits.missing_left,
        value=value,
        count=count,
        weight=weight,
        gain=gain,
        impurity=impurity,
        **categories,
    )
