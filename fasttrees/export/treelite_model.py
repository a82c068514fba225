"""Conversion of a fitted model to Treelite."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fasttrees.explain.model_metadata import FittedModel, get_classes
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.export.tree_formats import get_exportable_ensemble
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import EXP, LOGISTIC, SOFTMAX
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_indptr
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.optional_imports import import_optional

if TYPE_CHECKING:
    import treelite

POSTPROCESSORS = {LOGISTIC: "sigmoid", SOFTMAX: "softmax", EXP: "exponential"}


def _create_builder(ensemble: Ensemble, is_multiclass: bool) -> Any:
    """Return a ModelBuilder. The outputs are the classes of one target, or else the targets."""
    model_builder = import_optional("treelite.model_builder")
    trees = ensemble._trees
    n_outputs = len(ensemble.base)
    output_ids = [-1] * len(trees) if trees.has_vectors else trees.output.tolist()  # -1 is all
    zeros = [0] * len(trees)
    if is_multiclass:
        task_type, postprocessor = "kMultiClf", "identity_multiclass"
        n_targets, n_classes = 1, n_outputs
        annotation = model_builder.TreeAnnotation(len(trees), target_id=zeros, class_id=output_ids)
    else:
        task_type = "kBinaryClf" if ensemble.link.is_binary else "kRegressor"
        postprocessor = "identity"
        n_targets, n_classes = n_outputs, 1
        annotation = model_builder.TreeAnnotation(len(trees), target_id=output_ids, class_id=zeros)
    metadata = model_builder.Metadata(
        num_feature=ensemble._n_inputs,
        task_type=task_type,
        average_tree_output=ensemble.is_average,
        num_target=n_targets,
        num_class=[n_classes] * n_targets,
        leaf_vector_shape=(n_targets, n_classes) if trees.has_vectors else (1, 1),
    )
    return model_builder.ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=metadata,
        tree_annotation=annotation,
        postprocessor=model_builder.PostProcessorFunc(
            POSTPROCESSORS.get(ensemble.link, postprocessor)
        ),
        base_scores=ensemble.base.tolist(),
    )


def _add_tree(builder: Any, tree: TreeArrays, n_outputs: int) -> None:
    values = tree.compute_node_values(n_outputs) if tree.has_vectors else tree.value
    indptr = compute_indptr(tree.n_levels)
    builder.start_tree()
    for node, left in enumerate(tree.left.tolist()):
        builder.start_node(node)
        split = {
            "feature_id": int(tree.feature[node]),
            "default_left": bool(tree.missing_left[node]),
            "left_child_key": left,
            "right_child_key": left + 1,
        }
        if left == LEAF:
            builder.leaf(values[node].tolist())
        elif np.isnan(tree.threshold[node]):
            codes = tree.levels[indptr[node] : indptr[node + 1]].tolist()
            builder.categorical_test(category_list=codes, category_list_right_child=False, **split)
        else:
            builder.numerical_test(threshold=float(tree.threshold[node]), opname="<=", **split)
        if left != LEAF:
            builder.gain(float(tree.gain[node]))
        if tree.count[0]:  # an imported XGBoost model has no counts
            builder.data_count(int(tree.count[node]))
        builder.sum_hess(float(tree.weight[node]))
        builder.end_node()
    builder.end_tree()


@fill_docstring(**INSPECTION_DOCS)
def to_treelite(model: FittedModel) -> "treelite.Model":
    """Convert a fitted model to Treelite, for its predictors and compilers.

    Parameters
    ----------
    $model

    Returns
    -------
    treelite.Model
        A float64 model that predicts from ``model.encode_features(X)``. Its predictions are those
        of a regressor, or the class probabilities of a classifier (only the second for two
        classes).

    Raises
    ------
    ValueError
        If Treelite cannot represent the model, as with an exposure or several quantiles.
    """
    ensemble = get_exportable_ensemble(model, "Treelite")
    n_outputs = len(ensemble.base)
    has_class_fractions = ensemble.is_average and isinstance(get_classes(model), np.ndarray)
    is_multiclass = n_outputs > 1 and has_class_fractions
    builder = _create_builder(ensemble, is_multiclass or ensemble.link.is_multiclass)
    for tree in ensemble._trees.iter_trees():
        _add_tree(builder, tree, n_outputs)
    return builder.commit()
