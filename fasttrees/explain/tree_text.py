"""One tree as text or rules, with the original feature names, units and categories."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fasttrees.data.input.scalars import Category, FeatureKind
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.explain.model_metadata import FittedModel, decode_values, get_classes, get_ensemble
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.model.tree_view import CategoryPair, Tree
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.formatting import escape_text, format_count, quote_value
from fasttrees.utils.param_validation import ParamConstraint

MISSING_SUFFIX = " or missing"


class ConditionFormat(NamedTuple):
    """How to abbreviate conditions. The defaults give exact conditions."""

    max_categories: int | None = None  # per set
    n_digits: int | None = None  # significant digits of a threshold
    omit_unseen_missing: bool = False  # whether MISSING_SUFFIX requires missing training values


def _format_threshold(feature: Feature, threshold: float, n_digits: int | None) -> str:
    """Format `threshold` with `n_digits` significant digits, or exactly if that is None."""
    decoded_value = decode_values(feature, np.array([threshold]))[0]
    if isinstance(decoded_value, np.datetime64):
        return str(np.datetime_as_string(decoded_value, unit="auto", timezone="UTC"))
    text = repr(float(threshold)) if n_digits is None else f"{threshold:.{n_digits}g}"
    if feature.kind in (FeatureKind.DATETIME, FeatureKind.DURATION):
        return f"{text} s"
    return text


def _format_set(items: Sequence[Any], max_items: int | None) -> str:
    """Format categories or pairs of categories as a set, with at most `max_items` listed."""
    texts = [_format_category(item) for item in items[:max_items]]
    if len(texts) < len(items):
        texts.append(f"{len(items) - len(texts):,} more")
    return "{" + ", ".join(texts) + "}"


def _format_category(category: Category | CategoryPair | None) -> str:
    if isinstance(category, tuple):
        return "(" + ", ".join(map(_format_category, category)) + ")"
    return "missing" if category is None else quote_value(category)


def _format_category_conditions(
    name: str, feature: Feature, tree: Tree, node: int, max_categories: int | None
) -> tuple[str, str]:
    """Return the left and right conditions of a split on a categorical or ordered feature."""
    # The threshold of an ordered feature is the code of the last category that goes left.
    left_categories = tree.levels[node] or feature.levels[: int(tree.threshold[node]) + 1]
    if max_categories is not None and len(left_categories) > max_categories:
        if not tree.levels[node]:
            last_category = quote_value(left_categories[-1])
            return f"{name} <= {last_category}", f"{name} > {last_category}"
        left_set = set(left_categories)
        right_categories = [category for category in feature.levels if category not in left_set]
        if 0 < len(right_categories) < len(left_categories):
            category_set = _format_set(right_categories, max_categories)
            return f"{name} not in {category_set}", f"{name} in {category_set}"
    category_set = _format_set(left_categories, max_categories)
    return f"{name} in {category_set}", f"{name} not in {category_set}"


def _format_conditions(
    schema: Schema, tree: Tree, node: int, style: ConditionFormat, has_missing: bool
) -> tuple[str, str]:
    """Return the conditions under which a row goes to the left and right child of `node`."""
    feature = schema[tree.feature[node]]
    name = escape_text(str(feature.name))
    threshold = tree.threshold[node]
    if tree.second_feature[node] >= 0:
        names = f"({name}, {escape_text(str(schema[tree.second_feature[node]].name))})"
        pair_set = _format_set(tree.levels[node], style.max_categories)
        listed, unlisted = f"{names} in {pair_set}", f"{names} not in {pair_set}"
        return (unlisted, listed) if tree.missing_left[node] else (listed, unlisted)
    if threshold == np.inf:
        return f"{name} is not missing", f"{name} is missing"
    if np.isnan(threshold) and not tree.levels[node]:
        return f"{name} is missing", f"{name} is not missing"
    if feature.levels:
        left, right = _format_category_conditions(name, feature, tree, node, style.max_categories)
    else:
        if tree.calendar_field[node] is None:
            threshold_text = _format_threshold(feature, threshold, style.n_digits)
        else:
            name = f"{tree.calendar_field[node]}({name})"
            threshold_text = f"{np.floor(threshold):.0f}"  # calendar fields are integers
        left, right = f"{name} <= {threshold_text}", f"{name} > {threshold_text}"
    suffix = MISSING_SUFFIX if has_missing else ""
    return (left + suffix, right) if tree.missing_left[node] else (left, right + suffix)


def get_tree(model: FittedModel, tree_index: int) -> Tree:
    """Return one tree of `model`, or raise ValueError if `tree_index` is out of range."""
    ensemble = get_ensemble(model)
    if not -len(ensemble) <= tree_index < len(ensemble):
        raise ValueError(
            f"tree={tree_index} is out of range for a model with {len(ensemble)} trees."
        )
    return ensemble[tree_index]


def iter_paths(
    model: FittedModel, tree: Tree, style: ConditionFormat, max_depth: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each node down to `max_depth` in pre-order, with the conditions from the root."""
    schema = get_ensemble(model).schema
    with_missing = schema.features_with_missing
    # The last item holds the features whose missing values an ancestor sent to its other child.
    stack: list[tuple[int, list[str], frozenset[int]]] = [(0, [], frozenset())]
    while stack:
        node, path, excluded = stack.pop()
        yield node, path
        if tree.left[node] < 0 or len(path) == max_depth:
            continue
        feature = int(tree.feature[node])
        is_seen = (with_missing is None or feature in with_missing) and feature not in excluded
        has_missing = is_seen or not style.omit_unseen_missing
        left, right = _format_conditions(schema, tree, node, style, has_missing)
        for child, condition, is_left in (
            (tree.right[node], right, False),
            (tree.left[node], left, True),
        ):
            gets_missing = tree.missing_left[node] == is_left or tree.second_feature[node] >= 0
            child_excluded = excluded if gets_missing else excluded | {feature}
            stack.append((int(child), [*path, condition], child_excluded))


def get_node_prediction(model: FittedModel, tree: Tree, node: int) -> dict[str, Any]:
    """Return the node's value, or for a CART classifier its class and that class's probability."""
    ensemble = get_ensemble(model)
    classes = get_classes(model)
    value = tree.value[node]
    if not (ensemble.is_average and isinstance(classes, np.ndarray)):
        return {"prediction": value.tolist()}
    probabilities = np.array([1 - value, value]) if ensemble.link.is_binary else value
    return {
        "prediction": classes.tolist()[probabilities.argmax()],
        "probability": float(probabilities.max()),
    }


def format_prediction(model: FittedModel, tree: Tree, node: int) -> tuple[str, str]:
    """Return the text of the prediction of `node`, and the text of its row count."""
    fields = get_node_prediction(model, tree, node)
    count_text = format_count(tree.count[node], "row")
    if "probability" in fields:
        return quote_value(fields["prediction"]), f"{fields['probability']:.1%} of {count_text}"
    return ", ".join(f"{value:.6g}" for value in np.atleast_1d(fields["prediction"])), count_text


def _join_conditions(conditions: list[str]) -> str:
    return " and ".join(
        f"({condition})" if condition.endswith(MISSING_SUFFIX) else condition
        for condition in conditions
    )


@fill_docstring(**INSPECTION_DOCS)
def rules(model: FittedModel, tree: int = 0) -> list[dict[str, Any]]:
    """List the decision rule of each leaf of one tree.

    A rule is exact: it lists every category, and the direction of missing values at every split.

    Parameters
    ----------
    $model
    $tree

    Returns
    -------
    list of dict
        One dict per leaf, with the keys "node" (its index), "rule", "prediction", "count" (its
        training rows) and "weight" (their total weight). A tree or forest classifier adds the
        "probability" of the predicted class. The prediction of a boosted tree is its contribution
        to the raw score.
    """
    selected_tree = get_tree(model, tree)
    return [
        {
            "node": int(node),
            "rule": _join_conditions(path),
            **get_node_prediction(model, selected_tree, node),
            "count": int(selected_tree.count[node]),
            "weight": float(selected_tree.weight[node]),
        }
        for node, path in iter_paths(model, selected_tree, ConditionFormat())
        if selected_tree.left[node] < 0
    ]


@fill_docstring(**INSPECTION_DOCS)
def export_text(model: FittedModel, tree: int = 0, *, max_categories: int | None = 8) -> str:
    """Format one tree as indented text.

    A condition ends with "or missing" only if its feature had missing values in training.

    Parameters
    ----------
    $model
    $tree
    max_categories : int or None, default=8
        Maximum number of categories to list in a condition; the others are counted. None lists all.

    Returns
    -------
    str
        One line per branch. The line of a leaf ends with its prediction and row count.
    """
    ParamConstraint((None,), min_integer=1).check("max_categories", max_categories)
    style = ConditionFormat(max_categories, omit_unseen_missing=True)
    selected_tree = get_tree(model, tree)
    lines = []
    for node, path in iter_paths(model, selected_tree, style):
        line = "|   " * (len(path) - 1) + (path[-1] if path else "all rows")
        if selected_tree.left[node] < 0:
            prediction_text, count_text = format_prediction(model, selected_tree, node)
            lines.append(f"{line}: {prediction_text} ({count_text})")
        elif path:
            lines.append(line)
    return "\n".join(lines)
