"""Plots of the training process: pruning, out-of-bag and learning curves, and the MCMC trace."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.explain.model_metadata import get_classes
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.plot.axes import add_legend, ensure_axes, format_label, set_axis_labels
from fasttrees.plot.fitted_models import (
    FittedBart,
    FittedBooster,
    FittedForest,
    FittedPrunedTree,
    check_attribute,
)
from fasttrees.plot.outputs import get_error_name
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.formatting import format_count
from fasttrees.utils.optional_imports import import_optional
from fasttrees.utils.param_validation import ParamConstraint
from fasttrees.utils.typing import Float64Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LINEAR_AXIS_LEAVES = 30  # a pruning curve with more leaves uses a logarithmic axis
MAX_LINEAR_ERROR_RATIO = 5  # a wider range of errors would hide their minimum on a linear axis


def _use_integer_ticks(ax: Axes) -> None:
    ax.locator_params(axis="x", integer=True)


def _is_pruned_by_error(model: FittedPrunedTree) -> bool:
    """Return whether "train_error" in `pruning_table_` is the same quantity as "cv_error"."""
    params = model.resolved_params_
    if get_classes(model) is None:
        return params["criterion"] != "poisson"
    return params["pruning"] == "error_complexity" or params["criterion"] == "misclassification"


@fill_docstring(**INSPECTION_DOCS)
def pruning(model: FittedPrunedTree, *, ax: Axes | None = None) -> Axes:
    """Plot the cross-validated error by leaf count, and mark the selected subtree.

    The training error is added unless the tree was pruned by another quantity, such as impurity.

    Parameters
    ----------
    model : DecisionTreeClassifier or DecisionTreeRegressor
        A tree fitted with ``pruning="cost_complexity"`` or ``pruning="error_complexity"``.
    $ax

    Returns
    -------
    $returned_axes
    """
    check_attribute(model, "pruning_table_", "a tree fitted with pruning='cost_complexity'")
    table = model.pruning_table_
    leaf_counts = table["n_leaves"]
    n_selected_leaves = model.get_n_leaves()
    ax = ensure_axes(ax)
    errors = table["cv_error"]
    is_short = leaf_counts.max() <= MAX_LINEAR_AXIS_LEAVES
    (cv_curve,) = ax.plot(leaf_counts, errors, marker="." if is_short else "")
    ax.fill_between(leaf_counts, errors - table["cv_se"], errors + table["cv_se"], alpha=0.25)
    lines = {"cross-validated ± standard error": cv_curve}
    if _is_pruned_by_error(model):
        (lines["training"],) = ax.plot(leaf_counts, table["train_error"])
    selection_label = f"selected: {format_count(n_selected_leaves, 'leaf', 'leaves')}"
    lines[selection_label] = ax.axvline(n_selected_leaves, color="grey", linestyle="--")
    if is_short:
        _use_integer_ticks(ax)
    else:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:,.10g}")
    if 0 < MAX_LINEAR_ERROR_RATIO * errors.min() < errors.max():
        ax.set_yscale("log")
        ax.set_ylim(errors.min() / 3, 1.3 * errors.max())  # the training error can reach 0
        ticker = import_optional("matplotlib.ticker")
        ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=20))
        ax.yaxis.set_major_formatter("{x:,.10g}")
        ax.yaxis.set_minor_formatter(ticker.NullFormatter())
    set_axis_labels(ax, "leaves", get_error_name(model))
    add_legend(ax, list(lines.values()), lines)
    return ax


@fill_docstring(**INSPECTION_DOCS)
def oob_curve(
    model: FittedForest, X: object, y: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot a forest's `oob_errors` by the number of trees. A flat end means it has enough trees.

    Parameters
    ----------
    $forest
    $ax

    Returns
    -------
    $returned_axes
    """
    check_attribute(model, "oob_errors", "a forest or bagging estimator")
    errors = model.oob_errors(X, y)
    ax = ensure_axes(ax)
    lines = ax.plot(np.arange(1, len(errors) + 1), errors, marker="o", markevery=[-1])
    add_legend(ax, lines, [f"{errors[-1]:.4g} with {format_count(len(errors), 'tree')}"])
    _use_integer_ticks(ax)
    set_axis_labels(ax, "trees", f"out-of-bag {get_error_name(model)}")
    return ax


def _get_score_history(
    model: FittedBooster, metric: str | None
) -> tuple[str, dict[str, Float64Array]]:
    """Return the name of `metric`, and its values from round 1 by set name. Losses are positive."""
    history = model.evals_result_
    metrics = list(next(iter(history.values()), ()))
    ParamConstraint((None, *metrics)).check("metric", metric)
    if not history:  # a model from a version 1 file, or an imported model
        name, sign = model._describe_score()
        scores = {"train": model.train_score_, "validation": model.validation_score_}
        return name, {set_name: sign * values[1:] for set_name, values in scores.items()}
    name = metrics[0] if metric is None else metric
    curves = {set_name: np.array(scores.get(name, ())) for set_name, scores in history.items()}
    if not name.startswith("neg_"):
        return name, curves
    loss_name = name.removeprefix("neg_").replace("_", " ")
    return loss_name, {set_name: -values for set_name, values in curves.items()}


@fill_docstring(**INSPECTION_DOCS)
def learning_curve(
    model: FittedBooster, *, metric: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a metric for each set in `evals_result_` after every round, and mark `n_estimators_`.

    Parameters
    ----------
    model : GradientBoostingClassifier or GradientBoostingRegressor
        A fitted model.
    metric : str or None, default=None
        A metric in `evals_result_`. None is the fit's own loss or `scoring`. A metric whose name
        starts with "neg_" is plotted as a positive loss.
    $ax

    Returns
    -------
    $returned_axes
    """
    check_attribute(model, "train_score_", "a fitted gradient boosting estimator")
    metric_name, curves = _get_score_history(model, metric)
    curves = {name: values for name, values in curves.items() if not np.isnan(values).all()}
    if not curves:
        raise ValueError(
            "model has no recorded scores to plot. A model from import_model gets them only in a "
            "fit with warm_start=True."
        )
    ax = ensure_axes(ax)
    lines = [
        ax.plot(np.arange(1, len(values) + 1), values, marker="o" if len(values) == 1 else "")[0]
        for values in curves.values()
    ]
    lines.append(ax.axvline(model.n_estimators_, color="grey", linestyle="--"))
    add_legend(ax, lines, [*curves, f"selected: {format_count(model.n_estimators_, 'round')}"])
    _use_integer_ticks(ax)
    set_axis_labels(ax, "rounds", format_label(metric_name))
    return ax


@fill_docstring(**INSPECTION_DOCS)
def trace(model: FittedBart, quantity: str = "auto", *, ax: Axes | None = None) -> Axes:
    """Plot a quantity by draw for each BART chain. Chains that have mixed cover the same range.

    Parameters
    ----------
    model : BARTClassifier or BARTRegressor
        A fitted model.
    quantity : {"auto", "sigma", "leaves"}, default="auto"
        "sigma" is the standard deviation of the noise, which only a regressor has. "leaves" is the
        mean leaf count per tree. "auto" is "sigma" for a regressor and "leaves" for a classifier.
    $ax

    Returns
    -------
    $returned_axes
    """
    check_attribute(model, "sigma_", "a fitted BART estimator")
    ensemble = model.ensemble_
    quantities = ("sigma", "leaves") if ensemble.link.is_identity else ("leaves",)
    ParamConstraint(("auto", *quantities)).check("quantity", quantity)
    if quantity == "auto":
        quantity = quantities[0]
    if quantity == "sigma":
        values = model.sigma_
        y_label = "standard deviation of the noise"
    else:
        assert ensemble._draws is not None
        leaf_counts = (ensemble._trees.size[ensemble._draws.tree_indices] + 1) / 2
        values = leaf_counts.mean(axis=1).reshape(model.sigma_.shape)
        y_label = "mean leaves per tree"
    ax = ensure_axes(ax)
    lines = ax.plot(np.transpose(values), linewidth=0.8, alpha=0.8)
    add_legend(ax, lines, [f"chain {index + 1}" for index in range(len(lines))], outside=True)
    set_axis_labels(ax, "draw", y_label)
    return ax
