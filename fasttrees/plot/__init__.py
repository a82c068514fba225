"""Plots of fitted models. Each function draws on `ax` or a new figure, and returns the axes."""

from fasttrees.plot.dependence import partial_dependence
from fasttrees.plot.feature_effects import importances, permutation_importances, shap
from fasttrees.plot.training_curves import learning_curve, oob_curve, pruning, trace
from fasttrees.plot.tree_diagram import tree

__all__ = [
    "importances",
    "learning_curve",
    "oob_curve",
    "partial_dependence",
    "permutation_importances",
    "pruning",
    "shap",
    "trace",
    "tree",
]
