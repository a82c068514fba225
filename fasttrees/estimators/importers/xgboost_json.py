"""Imports XGBoost's JSON and UBJSON formats. The decision rules are those of its predict_fn.h."""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.importers import conversion
from fasttrees.estimators.importers.conversion import Objective, UnsupportedModelError
from fasttrees.estimators.importers.ubjson import decode_ubjson
from fasttrees.model.links import EXP, IDENTITY, LOGISTIC, SORTED
from fasttrees.model.plain_trees import PlainTree, make_feature
from fasttrees.model.serialization import JsonObject
from fasttrees.utils.limits import MAX_FEATURES, check_limit
from fasttrees.utils.typing import Float64Array

FIRST_VERSION_WITH_CATEGORIES = [3, 1]
MAX_CATEGORY_CODE = 2**24  # XGBoost's limit
MIN_ASSUMED_CATEGORIES = 1024
_OBJECTIVES = {
    "reg:squarederror": conversion.SQUARED_ERROR,
    "reg:absoluteerror": conversion.ABSOLUTE_ERROR,
    "count:poisson": conversion.POISSON,
    "reg:gamma": conversion.GAMMA,
    "binary:logistic": conversion.BINARY,
    "reg:logistic": conversion.BINARY,
    "multi:softprob": conversion.MULTICLASS,
    "multi:softmax": conversion.MULTICLASS,
    "reg:squaredlogerror": conversion.CUSTOM_IDENTITY,
    "reg:pseudohubererror": conversion.CUSTOM_IDENTITY,
    "binary:logitraw": conversion.CUSTOM_IDENTITY,
    "rank:ndcg": conversion.CUSTOM_IDENTITY,
    "rank:map": conversion.CUSTOM_IDENTITY,
    "rank:pairwise": conversion.CUSTOM_IDENTITY,
    "survival:cox": conversion.CUSTOM_EXP,
    "survival:aft": conversion.CUSTOM_EXP,
}


def _parse_numbers(text: str) -> Float64Array:
    """Parse a parameter such as "5E-1" or "[1E-1,9E-1]"."""
    return np.array(text.strip("[]()").split(","), np.float64)


def _parse_objective(config: JsonObject) -> Objective:
    name = config["name"]
    if name == "reg:tweedie":
        power = float(config["tweedie_regression_param"]["tweedie_variance_power"])
        return Objective(EXP, {"loss": "tweedie", "tweedie_power": power})
    if name == "reg:quantileerror":
        quantiles = _parse_numbers(config["quantile_loss_param"]["quantile_alpha"]).tolist()
        if len(quantiles) == 1:
            return Objective(IDENTITY, {"loss": "quantile", "quantile": quantiles[0]})
        return Objective(SORTED, {"loss": "quantile", "quantile": sorted(quantiles)})
    if name not in _OBJECTIVES:
        raise UnsupportedModelError(
            f"XGBoost's objective {name!r} cannot be imported, because its output transformation "
            "has no equivalent."
        )
    return _OBJECTIVES[name]


def _parse_base(model_params: JsonObject, objective: Objective, n_outputs: int) -> Float64Array:
    """Return the raw intercepts. `base_score` is on the scale of the target, except for softmax."""
    scores = _parse_numbers(model_params["base_score"]).astype(np.float32).astype(np.float64)
    scores = np.broadcast_to(scores, n_outputs).copy()
    if objective.link is LOGISTIC:
        return special.logit(scores)
    return np.log(scores) if objective.link is EXP else scores


def _parse_tree(tree: JsonObject, output: int, scale: float) -> list[PlainTree]:
    """Return one tree, or one for each output if the leaves hold vectors."""
    left = np.array(tree["left_children"], np.int64)
    right = np.array(tree["right_children"], np.int64)
    conditions = np.array(tree["split_conditions"], np.float32)
    missing_left = np.array(tree["default_left"], np.bool_)
    is_leaf = left < 0

    vector_size = max(1, int(tree["tree_param"]["size_leaf_vector"]))
    if vector_size == 1:
        values = conditions[:, None]
    elif "leaf_weights" in tree:  # a leaf's entry of right_children indexes its vector
        vectors = np.array(tree["leaf_weights"], np.float32).reshape(-1, vector_size)
        values = vectors[np.where(is_leaf, right, 0)]
    else:
        values = np.array(tree["base_weights"], np.float32).reshape(-1, vector_size)

    left_codes = {}
    segments = (tree.get(f"categories_{name}", ()) for name in ("nodes", "segments", "sizes"))
    for node, start, size in zip(*segments, strict=True):
        if not is_leaf[node]:  # XGBoost sends the listed categories right, so swap the children
            left_codes[int(node)] = np.array(tree["categories"][start : start + size], np.int64)
            left[node], right[node] = right[node], left[node]
            missing_left[node] = not missing_left[node]

    structure = PlainTree(
        feature=np.array(tree["split_indices"], np.int64),
        left=left,
        right=right,
        # XGBoost tests float32(x) < condition.
        threshold=conversion.round_thresholds_as_float32(np.nextafter(conditions, -np.inf)),
        missing_left=missing_left,
        left_codes=left_codes,
        value=np.zeros(0),
        weight=tree.get("sum_hessian", 1.0),
        gain=np.nan_to_num(np.array(tree.get("loss_changes", 0), np.float32)) / vector_size,
    )
    return [
        dataclasses.replace(structure, value=column * scale, output=index)
        for index, column in enumerate(values.T.astype(np.float64), output)
    ]


def _decode_categories(encoding: JsonObject) -> list[Any] | None:
    """Return the stored categories of one feature, or None if they cannot be recovered."""
    if "offsets" not in encoding:
        return np.asarray(encoding["values"]).tolist()
    stored_bytes = encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"]
    content = np.array(stored_bytes, np.int64).astype(np.uint8).tobytes()
    if "utf8_bytes" not in encoding and not content.isascii():
        return None  # XGBoost 3.2 counts characters as bytes, and truncates the strings
    return [content[start:stop].decode() for start, stop in itertools.pairwise(encoding["offsets"])]


def _infer_integer_categories(trees: Sequence[PlainTree]) -> dict[int, list[Any]]:
    """Return 0, 1, ... for each feature with a categorical split.

    The model does not store the number of categories, and a code beyond the list is encoded as
    missing. XGBoost treats such a code differently only where missing values join the listed
    categories, so the list then extends well past the highest listed code.
    """
    counts: dict[int, int] = {}
    for tree in trees:
        for node, codes in tree.left_codes.items():
            feature = int(np.asarray(tree.feature)[node])
            count = int(np.max(codes, initial=0)) + 1
            check_limit(count, MAX_CATEGORY_CODE, "categories of an XGBoost feature")
            if np.asarray(tree.missing_left)[node]:
                count = max(2 * count, MIN_ASSUMED_CATEGORIES)
            counts[feature] = max(count, counts.get(feature, 0))
    return {feature: list(range(count)) for feature, count in counts.items()}


def _build_schema(
    document: JsonObject,
    model: JsonObject,
    trees: Sequence[PlainTree],
    user_categories: conversion.UserCategories,
) -> Schema:
    learner = document["learner"]
    n_features = int(learner["learner_model_param"]["num_feature"])
    check_limit(n_features, MAX_FEATURES, "features")
    is_named = bool(learner.get("feature_names"))
    names = learner["feature_names"] if is_named else [f"x{index}" for index in range(n_features)]
    categorical = {
        index for index, kind in enumerate(learner.get("feature_types", ())) if kind == "c"
    }
    integer_categories = _infer_integer_categories(trees)
    encodings = model.get("cats", {}).get("enc")
    categories: dict[int, list[Any] | None]
    if encodings:
        categories = {index: _decode_categories(encodings[index]) for index in categorical}
    elif is_named and list(document["version"]) < FIRST_VERSION_WITH_CATEGORIES:
        categories = dict.fromkeys(categorical)  # probably pandas categories, which are not stored
    else:
        categories = {**integer_categories}
    categories |= conversion.index_user_categories(user_categories or {}, names)

    features = []
    for index, name in enumerate(names):
        values = categories.get(index, [])
        if values is None:
            raise UnsupportedModelError(
                f"The XGBoost model does not store usable categories for {name!r}. Pass "
                f"categories={{{name!r}: X[{name!r}].cat.categories}} from the training data."
            )
        kind = FeatureKind.NUMBER
        if index in categories:
            is_categorical = index in categorical or index in integer_categories
            kind = FeatureKind.CATEGORY if is_categorical else FeatureKind.ORDERED
        features.append(make_feature(name, kind, values))
    return Schema(tuple(features), is_named)


def import_xgboost_json(
    content: bytes,
    classes: Array | None,
    user_categories: conversion.UserCategories,
    is_estimator: bool = False,
) -> BaseTreeEstimator:
    """Convert the result of `Booster.save_raw`.

    XGBoost's estimators predict with the rounds up to `best_iteration`, and its boosters with all.
    """
    document = json.loads(content) if re.match(rb'{\s*"', content) else decode_ubjson(content)
    learner = document["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise UnsupportedModelError("XGBoost's booster='gblinear' has no trees to import.")
    model = booster.get("gbtree", booster)["model"]
    n_trees = len(model["trees"])
    scales = booster.get("weight_drop", model.get("weight_drop", np.ones(n_trees)))  # DART
    parsed = zip(model["trees"], model["tree_info"], scales, strict=True)
    trees = [
        plain_tree
        for tree, output, scale in parsed
        for plain_tree in _parse_tree(tree, int(output), float(scale))
    ]
    schema = _build_schema(document, model, trees, user_categories)

    model_params = learner["learner_model_param"]
    n_outputs = max(int(model_params["num_class"]), int(model_params.get("num_target", 1)))
    if not 0 < n_outputs <= len(trees):
        raise ValueError(f"it has {n_outputs} outputs and {len(trees)} trees")
    attributes = learner["attributes"]
    if "best_iteration" in attributes and (is_estimator or "scikit_learn" in attributes):
        n_parallel_trees = int(model["gbtree_model_param"].get("num_parallel_tree", 1))
        trees = trees[: (int(attributes["best_iteration"]) + 1) * n_parallel_trees * n_outputs]
    objective = _parse_objective(learner["objective"])
    base = _parse_base(model_params, objective, n_outputs)
    return conversion.build_boosting_estimator(schema, trees, base, objective, classes)
