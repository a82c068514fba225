"""Conversion of a fitted model to LightGBM's text format."""

import dataclasses
import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.explain.model_metadata import FittedModel
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.export.tree_formats import get_exportable_ensemble
from fasttrees.kernels.predict.tree_structure import sum_children
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import EXP, LOGISTIC, SOFTMAX
from fasttrees.model.plain_trees import PlainTree, convert_plain_trees
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_indptr
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.typing import Int64Array

# The bits of a split's decision_type.
CATEGORICAL_FLAG = 1
DEFAULT_LEFT_FLAG = 2
MISSING_TYPE_MASK = 12
MISSING_ZERO = 4
MISSING_NAN = 8

MAX_ROOT_COUNT = 2**30  # counts are 32-bit integers
# LightGBM separates names by spaces, and writes them to JSON without escapes.
_INVALID_NAME_PATTERN = re.compile(r'[\s\x00-\x1f",:=\[\]{}\\]')


def _format_fields(fields: Mapping[str, ArrayLike]) -> str:
    """Return one `name=values` line per field. Floats are written with all their digits."""
    return "".join(
        f"{name}={' '.join(map(str, np.ravel(values).tolist()))}\n"
        for name, values in fields.items()
    )


def _convert_weights_to_counts(tree: TreeArrays) -> Int64Array:
    """Return integers proportional to the weights, since LightGBM's SHAP values use counts."""
    weights = tree.weight
    if (weights % 1).any() or weights[0] > MAX_ROOT_COUNT:
        weights = weights / weights[0] * MAX_ROOT_COUNT
    counts = np.maximum(np.round(weights), 1)[:, None]
    sum_children(tree.left.copy(), counts)
    return counts[:, 0].astype(np.int64)


def _pack_bitsets(tree: TreeArrays, category_counts: Int64Array) -> list[Array]:
    """Return for each categorical split the 32-bit words of the categories opposite to missing."""
    indptr = compute_indptr(tree.n_levels)
    bitsets = []
    for node in np.flatnonzero(tree.find_categorical_splits()):
        is_member = np.full(category_counts[tree.feature[node]], tree.missing_left[node])
        is_member[tree.levels[indptr[node] : indptr[node + 1]]] ^= True
        n_words = np.flatnonzero(is_member).max(initial=0) // 32 + 1
        bits = np.pad(is_member, (0, 32))[: 32 * n_words]
        bitsets.append(np.packbits(bits, bitorder="little").view("<u4"))
    return bitsets


def _format_tree(tree: TreeArrays, category_counts: Int64Array) -> str:
    is_split = tree.left != LEAF
    is_categorical = tree.find_categorical_splits()
    # Splits and leaves are numbered separately, and leaf i is referred to as ~i.
    references = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    # LightGBM sends a missing category right, so swap the children where it goes left.
    is_swapped = is_categorical & tree.missing_left
    numeric_flags = MISSING_NAN + DEFAULT_LEFT_FLAG * tree.missing_left
    flags = np.where(is_categorical, MISSING_NAN + CATEGORICAL_FLAG, numeric_flags)
    thresholds = np.where(is_categorical, np.cumsum(is_categorical) - 1, tree.threshold)
    counts = _convert_weights_to_counts(tree)
    bitsets = _pack_bitsets(tree, category_counts)
    fields: dict[str, ArrayLike] = {
        "num_leaves": np.count_nonzero(~is_split),
        "num_cat": len(bitsets),
        "split_feature": tree.feature[is_split],
        "split_gain": tree.gain[is_split],
        "threshold": thresholds[is_split],
        "decision_type": flags[is_split],
        "left_child": references[(tree.left + is_swapped)[is_split]],
        "right_child": references[(tree.left + ~is_swapped)[is_split]],
        "leaf_value": tree.value[~is_split],
        "leaf_weight": tree.weight[~is_split],
        "leaf_count": counts[~is_split],
        "internal_value": tree.value[is_split],
        "internal_weight": tree.weight[is_split],
        "internal_count": counts[is_split],
    }
    if bitsets:
        fields["cat_boundaries"] = compute_indptr(np.array([len(words) for words in bitsets]))
        fields["cat_threshold"] = np.concatenate(bitsets)
    return _format_fields(fields | {"is_linear": 0, "shrinkage": 1})


def _iter_scalar_trees(ensemble: Ensemble) -> Iterator[TreeArrays]:
    """Yield rounds of one tree per output, whose values sum to the raw predictions."""
    n_outputs = len(ensemble.base)
    divisor = len(ensemble) if ensemble.is_average else 1
    trees_by_output: list[list[TreeArrays]] = [[] for _ in range(n_outputs)]
    for tree in ensemble._trees.iter_trees():
        values = tree.compute_node_values(n_outputs) / divisor
        for output, column in enumerate(values.T, tree.output[0]):
            trees_by_output[output].append(dataclasses.replace(tree, value=column))
    zero_leaf = PlainTree(feature=LEAF, left=LEAF, right=LEAF, threshold=0, value=np.zeros(1))
    padding_tree = convert_plain_trees([zero_leaf])
    for index in range(max(map(len, trees_by_output))):
        for trees, base in zip(trees_by_output, ensemble.base, strict=True):
            tree = trees[index] if index < len(trees) else padding_tree
            yield dataclasses.replace(tree, value=tree.value + base) if index == 0 else tree


def _describe_objective(ensemble: Ensemble) -> str:
    n_outputs = len(ensemble.base)
    if ensemble.link is SOFTMAX:
        return f"multiclass num_class:{n_outputs}"
    if ensemble.link is LOGISTIC:
        name = "binary" if n_outputs == 1 else f"multiclassova num_class:{n_outputs}"
        return f"{name} sigmoid:1"
    if ensemble.link is EXP and n_outputs > 1:
        raise ValueError(
            f"LightGBM's format cannot represent a log link with {n_outputs} outputs. Use "
            "export.to_onnx or export.to_treelite."
        )
    return "poisson" if ensemble.link is EXP else "regression"


def _make_input_names(ensemble: Ensemble) -> list[str]:
    """Return a distinct, valid name for each column of `encode_features`."""
    schema = ensemble.schema
    if not schema.is_named:
        return [f"Column_{index}" for index in range(ensemble._n_inputs)]
    derived_names = [f"derived_{index}" for index in range(ensemble._n_inputs - len(schema))]
    names: dict[str, None] = {}  # an insertion-ordered set
    for original_name in (*schema.names, *derived_names):
        name = _INVALID_NAME_PATTERN.sub("_", str(original_name)) or "_"
        while name in names:
            name = f"{name}_{len(names)}"
        names[name] = None
    return list(names)


@fill_docstring(**INSPECTION_DOCS)
def to_lightgbm(model: FittedModel) -> str:
    """Convert a fitted model to LightGBM's text format. LightGBM need not be installed.

    Parameters
    ----------
    $model

    Returns
    -------
    str
        The `model_str` of a `lightgbm.Booster` that predicts from ``model.encode_features(X)``.
        Its predictions are those of a regressor, or the class probabilities of a classifier (only
        the second for two classes).

    Raises
    ------
    ValueError
        If the format cannot represent the model, as with an exposure or several quantiles.
    """
    ensemble = get_exportable_ensemble(model, "LightGBM's format")
    category_counts = np.zeros(ensemble._n_inputs, np.int64)
    for index, feature in enumerate(ensemble.schema):
        if feature.kind is FeatureKind.CATEGORY:
            category_counts[index] = len(feature.levels)
    objective = _describe_objective(ensemble)
    sections = [
        f"Tree={index}\n{_format_tree(tree, category_counts)}\n\n"
        for index, tree in enumerate(_iter_scalar_trees(ensemble))
    ]
    feature_infos = [":".join(map(str, range(count))) or "[-inf:inf]" for count in category_counts]
    header = _format_fields(
        {
            "version": "v4",
            "num_class": len(ensemble.base),
            "num_tree_per_iteration": len(ensemble.base),
            "label_index": 0,
            "max_feature_idx": ensemble._n_inputs - 1,
            "objective": objective,
            "feature_names": " ".join(_make_input_names(ensemble)),
            "feature_infos": " ".join(feature_infos),
            "tree_sizes": [len(section) for section in sections],
        }
    )
    return f"tree\n{header}\n{''.join(sections)}end of trees\n\npandas_categorical:null\n"
