"""What LightGBM's format and Treelite have in common: trees, a constant and an inverse link."""

from fasttrees.explain.model_metadata import FittedModel, get_ensemble
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import EXP, LOGISTIC, SOFTMAX


def get_exportable_ensemble(model: FittedModel, format_name: str) -> Ensemble:
    """Return the ensemble of `model`, or raise ValueError if its predictions need more."""
    ensemble = get_ensemble(model)
    link = ensemble.link
    if ensemble._feature_transform.offset_features:
        reason = "a model with an exposure or offset column"
    elif not link.is_identity and link not in (EXP, LOGISTIC, SOFTMAX):
        reason = f"the transform {link.name!r}"
    else:
        return ensemble
    raise ValueError(f"{format_name} cannot represent {reason}. Use export.to_onnx.")
