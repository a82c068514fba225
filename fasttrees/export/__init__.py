"""Export of fitted models, for serving without Python and for other tools."""

from fasttrees.export.lightgbm_text import to_lightgbm
from fasttrees.export.onnx_model import to_onnx
from fasttrees.export.treelite_model import to_treelite

__all__ = ["to_lightgbm", "to_onnx", "to_treelite"]
