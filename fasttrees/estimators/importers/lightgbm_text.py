"""Imports LightGBM's text format. The decision rules are those of include/LightGBM/tree.h."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Schema
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.importers import conversion
from fasttrees.estimators.importers.conversion import Objective, UnsupportedModelError
from fasttrees.estimators.importers.lightgbm_categories import match_pandas_categories
from fasttrees.export.lightgbm_text import (
    CATEGORICAL_FLAG,
    DEFAULT_LEFT_FLAG,
    MISSING_NAN,
    MISSING_TYPE_MASK,
    MISSING_ZERO,
)
from fasttrees.model.links import EXP, IDENTITY
from fasttrees.model.plain_trees import PlainTree, make_feature
from fasttrees.utils.typing import Float64Array

ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads magnitudes up to this as 0
_OBJECTIVES = {
    "regression": conversion.SQUARED_ERROR,
    "regression_l1": conversion.ABSOLUTE_ERROR,
    "poisson": conversion.POISSON,
    "gamma": conversion.GAMMA,
    "binary": conversion.BINARY,
    "cross_entropy": conversion.BINARY,
    "multiclass": conversion.MULTICLASS,
    **dict.fromkeys(
        ("fair", "mape", "lambdarank", "rank_xendcg", "custom"), conversion.CUSTOM_IDENTITY
    ),
}

Fields = Mapping[str, str]


def _parse_fields(section: str) -> Fields:
    return dict(line.partition("=")[::2] for line in section.split("\n"))


def _parse_objective(description: str, params: Fields) -> tuple[Objective, float]:
    """Return the objective, and the factor that LightGBM applies to raw scores before the link."""
    name, *options = description.split()
    alpha = float(params.get("alpha", 0.9))
    power = float(params.get("tweedie_variance_power", 1.5))
    objectives = _OBJECTIVES | {
        "huber": Objective(IDENTITY, {"loss": "huber", "huber_delta": alpha}),
        "quantile": Objective(IDENTITY, {"loss": "quantile", "quantile": alpha}),
        "tweedie": Objective(EXP, {"loss": "tweedie", "tweedie_power": power}),
    }
    if name not in objectives or "sqrt" in options:
        raise UnsupportedModelError(
            f"LightGBM's objective {description!r} cannot be imported, because its output "
            "transformation has no equivalent."
        )
    sigmoid = dict(option.partition(":")[::2] for option in options).get("sigmoid", "1")
    return objectives[name], float(sigmoid)


def _convert_numeric_splits(thresholds: Float64Array, flags: Array) -> tuple[Float64Array, Array]:
    """Return the thresholds and `missing_left`. Entries of categorical splits are meaningless."""
    zero_goes_left = thresholds >= 0
    default_left = flags & DEFAULT_LEFT_FLAG > 0
    missing_type = flags & MISSING_TYPE_MASK
    is_numeric = flags & CATEGORICAL_FLAG == 0
    if (is_numeric & (missing_type == MISSING_ZERO) & (default_left != zero_goes_left)).any():
        raise UnsupportedModelError(
            "A LightGBM model with zero_as_missing=True cannot be imported, because its splits "
            "send 0 to the other side of their threshold."
        )
    zero_bounds = np.where(zero_goes_left, ZERO_THRESHOLD, np.nextafter(-ZERO_THRESHOLD, -1))
    thresholds = np.where(np.abs(thresholds) <= ZERO_THRESHOLD, zero_bounds, thresholds)
    # Unless the missing type is NaN, LightGBM replaces NaN with 0.
    return thresholds, np.where(missing_type == MISSING_NAN, default_left, zero_goes_left)


def _parse_tree(fields: Fields, output: int, scale: float) -> PlainTree:
    """Return the tree with its splits first and its leaves last, and LightGBM's category codes."""
    if fields.get("is_linear", "0") != "0":
        raise UnsupportedModelError(
            "A LightGBM model with linear leaves (linear_tree=True) cannot be imported."
        )
    n_leaves = int(fields["num_leaves"])
    n_splits = n_leaves - 1

    def parse_array(name: str, dtype: type, length: int | None = None) -> Array:
        values: Array = np.array(fields[name].split(), dtype)
        if length is not None and len(values) != length:
            raise ValueError(f"{name} has {len(values)} entries instead of {length}")
        return values

    leaf_values = parse_array("leaf_value", np.float64, n_leaves) * scale
    if n_splits == 0:
        return PlainTree(
            feature=-1, left=-1, right=-1, threshold=0, value=leaf_values, output=output
        )

    def pad_splits(values: Array) -> Array:
        return np.pad(values, (0, n_leaves))

    def parse_children(name: str) -> Array:
        children = parse_array(name, np.int64, n_splits)
        if children.max() >= n_splits:
            raise ValueError(f"{name} refers to split {children.max()} of {n_splits}")
        nodes = np.where(children < 0, n_splits + ~children, children)
        return np.pad(nodes, (0, n_leaves), constant_values=-1)

    flags = parse_array("decision_type", np.int64, n_splits)
    stored_thresholds = parse_array("threshold", np.float64, n_splits)
    thresholds, missing_left = _convert_numeric_splits(stored_thresholds, flags)
    categorical_splits = np.flatnonzero(flags & CATEGORICAL_FLAG).tolist()
    left_codes = {}
    if categorical_splits:
        missing_left[categorical_splits] = False
        boundaries = parse_array("cat_boundaries", np.int64, int(fields["num_cat"]) + 1)
        words = parse_array("cat_threshold", np.uint32, boundaries[-1])
        bitsets = dict(enumerate(np.split(words, boundaries[1:-1])))
        for node in categorical_splits:  # the threshold is the index of the bitset
            left_codes[node] = conversion.unpack_bitset(bitsets[stored_thresholds[node]])
    counts = np.pad(parse_array("leaf_count", np.int64, n_leaves), (n_splits, 0))
    return PlainTree(
        feature=pad_splits(parse_array("split_feature", np.int64, n_splits)),
        left=parse_children("left_child"),
        right=parse_children("right_child"),
        threshold=pad_splits(thresholds),
        missing_left=pad_splits(missing_left),
        left_codes=left_codes,
        value=np.pad(leaf_values, (n_splits, 0)),
        count=counts,
        weight=counts,  # LightGBM's SHAP values weight the leaves by count, not by hessian
        gain=pad_splits(np.nan_to_num(parse_array("split_gain", np.float32, n_splits))),
        output=output,
    )


def _collect_codes(feature_infos: Sequence[str], trees: Sequence[PlainTree]) -> dict[int, Array]:
    """Return the sorted category codes of each feature that LightGBM treats as categorical."""
    codes: dict[int, list[Any]] = {
        feature: [np.array(info.split(":"), np.int64)]
        for feature, info in enumerate(feature_infos)
        if info != "none" and not info.startswith("[")
    }
    for tree in trees:
        for node, left_codes in tree.left_codes.items():
            codes.setdefault(int(np.take(tree.feature, node)), []).append(left_codes)
    return {feature: np.setdiff1d(np.concatenate(codes[feature]), -1) for feature in codes}


def _renumber_codes(tree: PlainTree, integer_categories: Mapping[int, Array]) -> PlainTree:
    """Replace the codes of each feature in `integer_categories` with their indices there."""
    left_codes = dict(tree.left_codes)
    for node, codes in tree.left_codes.items():
        categories = integer_categories.get(int(np.take(tree.feature, node)))
        if categories is not None:
            left_codes[node] = np.searchsorted(categories, codes)
    return dataclasses.replace(tree, left_codes=left_codes)


def _build_schema(
    names: Sequence[str],
    feature_infos: Sequence[str],
    categories: Mapping[int, Sequence[Any]],
    has_pandas_categories: bool,
) -> Schema:
    is_named = list(names) != [f"Column_{index}" for index in range(len(names))]
    features = []
    for index, (name, info) in enumerate(zip(names, feature_infos, strict=True)):
        if info == "none" and has_pandas_categories and index not in categories:
            kind = FeatureKind.EMPTY  # no split uses it, and it may hold numbers or strings
        elif index not in categories:
            kind = FeatureKind.NUMBER
        else:  # LightGBM splits the codes of an ordered pandas category as numbers
            kind = FeatureKind.ORDERED if info.startswith("[") else FeatureKind.CATEGORY
        name = name if is_named else f"x{index}"
        features.append(make_feature(name, kind, categories.get(index, ())))
    return Schema(tuple(features), is_named)


def import_lightgbm_text(
    text: str, classes: Array | None, user_categories: conversion.UserCategories
) -> BaseTreeEstimator:
    """Convert the result of `Booster.model_to_string`."""
    body, end_marker, footer = text.replace("\r\n", "\n").partition("\nend of trees\n")
    if not end_marker:
        raise ValueError("the line 'end of trees' is missing")
    header, *tree_fields = map(_parse_fields, re.split(r"\nTree=\d+\n", body))
    if "tree_sizes" in header and len(header["tree_sizes"].split()) != len(tree_fields):
        raise ValueError(f"tree_sizes does not have one entry for each of {len(tree_fields)} trees")
    params = dict(re.findall(r"^\[(\w+): (.*)\]$", footer, re.MULTILINE))
    pandas_line = re.search(r"^pandas_categorical:(.*)", footer, re.MULTILINE)
    # Every file from LightGBM's library has this section, and Python's then has `pandas_line`.
    if pandas_line is None and "\nend of parameters" not in footer:
        raise ValueError("the line 'end of parameters' is missing")

    objective, scale = _parse_objective(header.get("objective", "custom"), params)
    n_outputs = int(header["num_tree_per_iteration"])
    if not 0 < n_outputs <= len(tree_fields):
        raise ValueError(f"num_tree_per_iteration={n_outputs} with {len(tree_fields)} trees")
    if "average_output" in header:
        scale /= len(tree_fields) // n_outputs
    trees = [
        _parse_tree(fields, index % n_outputs, scale) for index, fields in enumerate(tree_fields)
    ]

    names = header["feature_names"].split(" ")
    feature_infos = header["feature_infos"].split(" ")
    codes = _collect_codes(feature_infos, trees)
    category_lists = (json.loads(pandas_line[1]) if pandas_line else None) or []
    if user_categories is None:
        categories = match_pandas_categories(category_lists, names, feature_infos, codes)
    else:
        categories = conversion.index_user_categories(user_categories, names)
    integer_categories = {index: codes[index] for index in codes if index not in categories}
    trees = [_renumber_codes(tree, integer_categories) for tree in trees]
    categories |= {index: values.tolist() for index, values in integer_categories.items()}
    schema = _build_schema(names, feature_infos, categories, bool(category_lists))
    base = np.zeros(n_outputs)
    return conversion.build_boosting_estimator(schema, trees, base, objective, classes)
