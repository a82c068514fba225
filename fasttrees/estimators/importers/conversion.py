"""What the importers share: schemas, threshold rounding, and building the fitted estimator."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.frame import ColumnName
from fasttrees.data.schema.schema import Schema
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.boosting.classifier import GradientBoostingClassifier
from fasttrees.estimators.boosting.regressor import GradientBoostingRegressor
from fasttrees.estimators.class_labels import export_classes
from fasttrees.estimators.param_serialization import CUSTOM
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import EXP, IDENTITY, LOGISTIC, SOFTMAX, Link
from fasttrees.model.plain_trees import PlainTree, convert_plain_trees
from fasttrees.model.validation import check_ensemble
from fasttrees.utils.typing import Float64Array, Int64Array

UserCategories = Mapping[ColumnName, Iterable[Any]] | None


class UnsupportedModelError(ValueError):
    """The source is intact, but cannot be imported as it is."""


class Objective(NamedTuple):
    """The inverse link of a boosted model, and the parameters that continue its training."""

    link: Link
    params: Mapping[str, Any]


SQUARED_ERROR = Objective(IDENTITY, {"loss": "squared_error"})
ABSOLUTE_ERROR = Objective(IDENTITY, {"loss": "absolute_error"})
POISSON = Objective(EXP, {"loss": "poisson"})
GAMMA = Objective(EXP, {"loss": "gamma"})
BINARY = Objective(LOGISTIC, {})
MULTICLASS = Objective(SOFTMAX, {})
# These have no built-in loss, so `fit` raises until the user sets one.
CUSTOM_IDENTITY = Objective(IDENTITY, {"loss": CUSTOM})
CUSTOM_EXP = Objective(EXP, {"loss": CUSTOM})


def round_thresholds_as_float32(thresholds: ArrayLike) -> Float64Array:
    """Return the thresholds t for which `x <= t` is the test `float32(x) <= threshold`."""
    thresholds = np.asarray(thresholds, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = thresholds.astype(np.float32)
        below = np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)
        midpoints = (below.astype(np.float64) + np.nextafter(below, np.inf)) / 2
        rounds_up = midpoints.astype(np.float32) > below  # a tie rounds to the even neighbor
    return np.where(rounds_up, np.nextafter(midpoints, -np.inf), midpoints)


def unpack_bitset(words: ArrayLike) -> Int64Array:
    """Return the indices of the set bits in a sequence of 32-bit words."""
    word_bytes = np.array(words, "<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(word_bytes, bitorder="little"))


def index_user_categories(
    categories: Mapping[ColumnName, Iterable[Any]], names: Sequence[str]
) -> dict[int, list[Any]]:
    """Return the `categories` argument of `import_model`, keyed by feature index."""
    indices: dict[ColumnName, int] = {index: index for index in range(len(names))}
    indices |= {name: index for index, name in enumerate(names)}
    indexed = {}
    for key, values in categories.items():
        index = indices.get(key, indices.get(str(key).replace(" ", "_")))  # LightGBM's spelling
        if index is None:
            raise UnsupportedModelError(f"categories has the key {key!r}, which is not a feature.")
        indexed[index] = list(values)
    return indexed


def restore_estimator(
    estimator: BaseTreeEstimator, ensemble: Ensemble, fitted_state: dict[str, Any]
) -> BaseTreeEstimator:
    """Make `estimator` fitted, with the checks of `load`. `fitted_state` is as in a model file."""
    check_ensemble(ensemble)
    estimator._check_params()
    estimator._set_fitted_state(ensemble, 0, {})
    estimator._import_fitted_state(fitted_state)
    return estimator


def _order_by_round(trees: Sequence[PlainTree], n_outputs: int) -> list[PlainTree]:
    """Interleave the trees so that each round has one tree per output."""
    tree_counts = Counter(tree.output for tree in trees)
    if len(tree_counts) != n_outputs or len(set(tree_counts.values())) != 1:
        raise ValueError(f"the {n_outputs} outputs do not have the same, positive number of trees")
    by_output = sorted(trees, key=lambda tree: tree.output)
    n_rounds = len(trees) // n_outputs
    return [tree for start in range(n_rounds) for tree in by_output[start::n_rounds]]


def build_boosting_estimator(
    schema: Schema,
    trees: Sequence[PlainTree],
    base: Float64Array,
    objective: Objective,
    classes: Array | None,
) -> BaseTreeEstimator:
    """Return the fitted estimator. `classes` defaults to 0, 1, ... for a classifier."""
    link = objective.link
    if link is SOFTMAX and len(base) == 2:  # the log-odds are the difference of the two scores
        link = LOGISTIC
        base = base[1:] - base[:1]
        trees = [
            dataclasses.replace(tree, value=tree.value if tree.output else -tree.value, output=0)
            for tree in trees
        ]
    arrays = convert_plain_trees(_order_by_round(trees, len(base)))
    # LightGBM adds its baseline to the first trees. A warm start expects it in `base`.
    if not base.any():
        first_sizes = arrays.size[: len(base)]
        base = arrays.value[arrays.compute_root_indices()[: len(base)]]
        arrays.value[: first_sizes.sum()] -= np.repeat(base, first_sizes)
    ensemble = Ensemble(schema, arrays, base, link.name)

    n_rounds = ensemble._n_groups
    scores = np.full(n_rounds + 1, np.nan)
    state: dict[str, Any] = {"train_score": scores, "validation_score": np.zeros(0)}
    if link is not LOGISTIC and link is not SOFTMAX:
        regressor = GradientBoostingRegressor(n_estimators=n_rounds, **objective.params)
        return restore_estimator(regressor, ensemble, state)
    is_multilabel = link is LOGISTIC and len(base) > 1
    if classes is None or is_multilabel:
        classes = np.arange(max(len(base), 2))
    state["classes"] = export_classes(np.asarray(classes))
    return restore_estimator(GradientBoostingClassifier(n_estimators=n_rounds), ensemble, state)
