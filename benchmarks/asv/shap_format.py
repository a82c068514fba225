"""Conversion of an `Ensemble` to the model format of the shap package."""

import numpy as np


def convert_to_shap_model(ensemble):
    """Return the input of `shap.TreeExplainer`, for numeric features and one output."""
    divisor = len(ensemble) if ensemble.is_average else 1
    trees = [
        {
            "children_left": tree.left,
            "children_right": tree.right,
            "children_default": np.where(tree.missing_left, tree.left, tree.right),
            "features": tree.feature,
            "thresholds": np.nan_to_num(tree.threshold),
            "values": tree.value[:, None] / divisor,
            "node_sample_weight": tree.weight,
        }
        for tree in ensemble
    ]
    return {"trees": trees, "base_offset": ensemble.base[0], "input_dtype": np.float64}
