"""Imports scikit-learn's trees, forests and gradient boosting."""

import dataclasses
from typing import Any

import numpy as np
from sklearn import dummy, ensemble, tree
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.class_labels import export_classes
from fasttrees.estimators.importers import conversion
from fasttrees.estimators.importers.conversion import Objective, UnsupportedModelError
from fasttrees.estimators.persistence import ESTIMATOR_CLASSES
from fasttrees.model.links import IDENTITY
from fasttrees.model.plain_trees import PlainTree, convert_plain_trees, make_feature
from fasttrees.train.cart.outputs import OutputLayout
from fasttrees.utils.typing import Int64Array

# The values of Tree.split_kind, from scikit-learn 1.10.
BITSET_SPLIT = 1
HASH_SPLIT = 2
_TREE_CLASSES = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
_AVERAGING_CLASSES = (
    *_TREE_CLASSES,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.BaggingClassifier,
    ensemble.BaggingRegressor,
)
_OBJECTIVES = {
    "squared_error": conversion.SQUARED_ERROR,
    "absolute_error": conversion.ABSOLUTE_ERROR,
    "huber": Objective(IDENTITY, {"loss": "huber"}),
    "poisson": conversion.POISSON,
    "gamma": conversion.GAMMA,
    "log_loss": conversion.BINARY,
    "exponential": conversion.BINARY,
}


def _build_schema(model: Any) -> Schema:
    is_named = hasattr(model, "feature_names_in_")
    names = [f"x{index}" for index in range(model.n_features_in_)]
    if is_named:
        names = list(map(str, model.feature_names_in_))
    features = [make_feature(name, FeatureKind.NUMBER, ()) for name in names]
    if getattr(model, "is_categorical_", None) is not None:
        transformers = model._preprocessor.named_transformers_.values()
        (encoder,) = (step for step in transformers if hasattr(step, "categories_"))
        indices = np.flatnonzero(model.is_categorical_)
        for index, values in zip(indices, encoder.categories_, strict=True):
            features[index] = make_feature(names[index], FeatureKind.CATEGORY, values)
    return Schema(tuple(features), is_named)


def _hash_codes(seed: int, n_categories: int) -> Array:
    """Return the lowbias32 hash of `seed ^ code` for each code, as scikit-learn computes it."""
    hashes = np.arange(n_categories, dtype=np.uint32) ^ np.uint32(seed)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        hashes = (hashes ^ hashes >> shift) * np.uint32(factor)
    return hashes


def _get_left_codes(source: Any) -> dict[int, Int64Array]:
    """Return the categories that go left at each categorical split of a `tree_`."""
    nodes = source.__getstate__()["nodes"]
    if "split_kind" not in nodes.dtype.names:
        return {}
    bitsets = nodes["left_cat_bitset"]
    left_codes = {}
    for node in np.flatnonzero(nodes["split_kind"] == BITSET_SPLIT).tolist():
        left_codes[node] = conversion.unpack_bitset(bitsets[node])
    for node in np.flatnonzero(nodes["split_kind"] == HASH_SPLIT).tolist():
        hashes = _hash_codes(bitsets[node, 0], source._n_categories[source.feature[node]])
        left_codes[node] = np.flatnonzero(hashes & 1)
    return left_codes


def _convert_cart_tree(source: Any) -> PlainTree:
    """Convert a `tree_`. The values have shape (n_nodes, n_targets, max_n_classes)."""
    weighted_impurities = source.weighted_n_node_samples * source.impurity
    child_impurities = weighted_impurities[[source.children_left, source.children_right]]
    return PlainTree(
        feature=source.feature,
        left=source.children_left,
        right=source.children_right,
        threshold=conversion.round_thresholds_as_float32(source.threshold),
        missing_left=source.missing_go_to_left != 0,
        left_codes=_get_left_codes(source),
        value=source.value,
        count=source.n_node_samples,
        weight=source.weighted_n_node_samples,
        gain=np.maximum(weighted_impurities - child_impurities.sum(axis=0), 0),
        impurity=source.impurity,
    )


def _convert_averaged_tree(estimator: Any, features: Int64Array, layout: OutputLayout) -> PlainTree:
    """Convert one tree that was fitted on the columns `features`."""
    converted = _convert_cart_tree(estimator.tree_)
    widths = layout.class_counts or (1,) * layout.n_targets
    values = np.hstack([converted.value[:, target, :width] for target, width in enumerate(widths)])
    return dataclasses.replace(
        converted,
        feature=features.take(estimator.tree_.feature, mode="clip"),
        value=values if layout.has_vectors else values[:, -1],
    )


def _import_averaging_model(model: Any) -> BaseTreeEstimator:
    members = getattr(model, "estimators_", [model])
    # A bagged tree with categorical features has its own category codes.
    if hasattr(model, "estimators_features_") and (
        not isinstance(members[0], _TREE_CLASSES)
        or getattr(members[0], "is_categorical_", None) is not None
    ):
        raise UnsupportedModelError(
            f"Bagging of {members[0]!r} cannot be imported; estimator must be a decision tree "
            "without categorical features."
        )
    all_features = np.arange(model.n_features_in_)
    feature_subsets = getattr(model, "estimators_features_", [all_features] * len(members))
    classes = getattr(model, "classes_", [])
    classes = classes if isinstance(classes, list) else [classes]
    layout = OutputLayout(getattr(members[0], "n_outputs_", 1), tuple(map(len, classes)))
    trees = [
        _convert_averaged_tree(member, features, layout)
        for member, features in zip(members, feature_subsets, strict=True)
    ]
    source_class = next(cls for cls in _AVERAGING_CLASSES if isinstance(model, cls))
    estimator = ESTIMATOR_CLASSES[source_class.__name__]()
    if hasattr(model, "estimators_"):
        estimator.set_params(n_estimators=len(members))
    if members[0].criterion in estimator._collect_param_constraints()["criterion"].choices:
        estimator.set_params(criterion=members[0].criterion)
    state = {
        "classes": [export_classes(labels) for labels in classes],
        # A forest's training rows are unknown, as after a warm start on other rows.
        "n_given": 1,
        "rows_hash": "",
        **dict.fromkeys(("bags", "kept", "oob_scores")),
    }
    imported = layout.build_ensemble(_build_schema(model), convert_plain_trees(trees))
    return conversion.restore_estimator(estimator, imported, state)


def _build_boosting_estimator(model: Any, trees: list[PlainTree], base: Any) -> BaseTreeEstimator:
    base = np.array(base, np.float64).ravel()
    if model.loss == "quantile":
        quantile = model.quantile if hasattr(model, "quantile") else model.alpha
        objective = Objective(IDENTITY, {"loss": "quantile", "quantile": quantile})
    elif not isinstance(model.loss, str) or model.loss not in _OBJECTIVES:
        raise UnsupportedModelError(f"scikit-learn's loss={model.loss!r} cannot be imported.")
    else:
        objective = _OBJECTIVES[model.loss] if len(base) == 1 else conversion.MULTICLASS
    classes = model.classes_ if is_classifier(model) else None
    schema = _build_schema(model)
    return conversion.build_boosting_estimator(schema, trees, base, objective, classes)


def _import_gradient_boosting(model: Any) -> BaseTreeEstimator:
    is_dummy = isinstance(model.init_, dummy.DummyClassifier | dummy.DummyRegressor)
    if model.init_ != "zero" and (not is_dummy or model.init_.strategy == "stratified"):
        raise UnsupportedModelError(
            f"init={model.init_!r} cannot be imported, because its prediction is not constant."
        )
    scale = 2.0 if model.loss == "exponential" else 1.0  # its raw score is half the log-odds
    trees = []
    for (_, output), member in np.ndenumerate(model.estimators_):
        converted = _convert_cart_tree(member.tree_)
        values = converted.value[:, 0, 0] * (model.learning_rate * scale)
        trees.append(dataclasses.replace(converted, value=values, impurity=None, output=output))
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))
    return _build_boosting_estimator(model, trees, base * scale)


def _import_histogram_boosting(model: Any) -> BaseTreeEstimator:
    features = np.arange(model.n_features_in_)
    if model.is_categorical_ is not None:  # the trees read the categorical columns first
        features = np.argsort(~model.is_categorical_, kind="stable")
    trees = []
    for predictors in model._predictors:
        for output, predictor in enumerate(predictors):
            nodes = predictor.nodes
            bitsets = predictor.raw_left_cat_bitsets
            left_codes = {
                node: conversion.unpack_bitset(bitsets[nodes["bitset_idx"][node]])
                for node in np.flatnonzero(nodes["is_categorical"]).tolist()
            }
            converted = PlainTree(
                feature=features[nodes["feature_idx"]],
                left=np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64)),
                right=nodes["right"],
                threshold=nodes["num_threshold"],
                missing_left=nodes["missing_go_to_left"] != 0,
                left_codes=left_codes,
                value=nodes["value"],
                count=nodes["count"],
                weight=nodes["count"],
                gain=nodes["gain"],
                output=output,
            )
            trees.append(converted)
    return _build_boosting_estimator(model, trees, model._baseline_prediction)


_IMPORTERS = {
    _AVERAGING_CLASSES: _import_averaging_model,
    (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor): (
        _import_gradient_boosting
    ),
    (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor): (
        _import_histogram_boosting
    ),
}


def import_sklearn_model(model: object) -> BaseTreeEstimator | None:
    """Convert `model`, or return None if it is not one of the supported classes."""
    for classes, importer in _IMPORTERS.items():
        if isinstance(model, classes):
            check_is_fitted(model)
            return importer(model)
    return None
