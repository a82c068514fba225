"""Model inspection: SHAP values, partial dependence, and trees as text or rules."""

from fasttrees.explain.dependence import Dependence, partial_dependence
from fasttrees.explain.explanation import Explanation
from fasttrees.explain.tree_shap import shap_interactions, shap_values
from fasttrees.explain.tree_text import export_text, rules

__all__ = [
    "Dependence",
    "Explanation",
    "export_text",
    "partial_dependence",
    "rules",
    "shap_interactions",
    "shap_values",
]
