"""Conversion of a fitted estimator to an ONNX model: inputs, trees, inverse link and labels."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.explain.model_metadata import FittedModel, get_classes, get_ensemble
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.export.onnx_graph import GraphBuilder
from fasttrees.export.onnx_inputs import add_inputs
from fasttrees.export.onnx_trees import add_trees
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import EXP, LOGISTIC, PROBIT, SOFTMAX
from fasttrees.utils.docstrings import fill_docstring

if TYPE_CHECKING:
    import onnx

LINK_OPERATORS = {LOGISTIC: "Sigmoid", SOFTMAX: "Softmax", EXP: "Exp"}


def _add_raw_predictions(graph: GraphBuilder, ensemble: Ensemble) -> str:
    inputs = add_inputs(graph, ensemble)
    # The probit link is nonlinear, so it must be applied to each draw before averaging.
    raw = add_trees(graph, inputs, ensemble, per_draw=ensemble.link is PROBIT)
    if ensemble.is_average:
        return graph.add_node("Div", raw, float(len(ensemble)))
    transform = ensemble._feature_transform
    for feature in transform.offset_features:
        offset = graph.add_node("Gather", inputs.matrix, [feature], axis=1)
        if feature == transform.exposure:
            offset = graph.add_node("Log", offset)
        raw = graph.add_node("Add", raw, offset)
    return graph.add_node("Add", raw, ensemble.base)


def _add_mean_probit(graph: GraphBuilder, raw: str) -> str:
    """Add the mean over draws of the normal CDF, (1 + erf(raw / sqrt(2))) / 2."""
    scaled = graph.add_node("Div", raw, math.sqrt(2))
    erf = graph.add_node("Erf", graph.add_cast(scaled, np.float32))  # onnxruntime has no double Erf
    mean_erf = graph.add_node("ReduceMean", graph.add_cast(erf, np.float64), [1])
    return graph.add_node("Add", graph.add_node("Mul", mean_erf, 0.5), 0.5)


def _add_inverse_link(graph: GraphBuilder, ensemble: Ensemble, raw: str) -> str:
    link = ensemble.link
    if link.is_identity:
        return raw
    if link.is_quantile:  # TopK of all columns sorts each row
        return graph.add_node("TopK", raw, [len(ensemble.base)], largest=0)
    if link is PROBIT:
        return _add_mean_probit(graph, raw)
    return graph.add_node(LINK_OPERATORS[link], raw)


def _to_label_array(classes: Array) -> Array:
    """Convert fixed-width strings to the object dtype, which ONNX maps to its string type."""
    return classes.astype(object) if classes.dtype.kind == "U" else classes


def _add_multi_output_labels(graph: GraphBuilder, probabilities: str, classes: list[Array]) -> None:
    """Add the outputs for `probabilities` that concatenates the classes of several targets."""
    if len({labels.dtype.kind in "OU" for labels in classes}) > 1:
        raise ValueError(
            "The ONNX output 'prediction' has one type, but classes_ has both string and numeric "
            "labels. Use one label type for all targets."
        )
    all_labels = _to_label_array(np.concatenate(classes))
    offsets = [0, *itertools.accumulate(len(labels) for labels in classes)]
    target_probabilities = [
        graph.add_node("Slice", probabilities, [start], [stop], [1])
        for start, stop in itertools.pairwise(offsets)
    ]
    label_indices = [
        graph.add_node("Add", graph.add_node("ArgMax", block, axis=1), start)
        for block, start in zip(target_probabilities, offsets[:-1], strict=True)
    ]
    index_matrix = graph.add_node("Concat", *label_indices, axis=1)
    predictions = graph.add_node("Gather", all_labels, index_matrix)
    graph.add_output("prediction", predictions, all_labels.dtype, len(classes))
    for target, block in enumerate(target_probabilities):
        graph.add_output(f"probabilities_{target}", block, np.float64, len(classes[target]))


def _add_classifier_outputs(
    graph: GraphBuilder, ensemble: Ensemble, probabilities: str, classes: Array | list[Array]
) -> None:
    n_outputs = len(ensemble.base)
    is_multilabel = ensemble.link is LOGISTIC and n_outputs > 1
    if is_multilabel:
        indicators = graph.add_cast(graph.add_node("Greater", probabilities, 0.5), np.int64)
        graph.add_output("prediction", indicators, np.int64, n_outputs)
        graph.add_output("probabilities", probabilities, np.float64, n_outputs)
        return
    if ensemble.link.is_binary:
        complement = graph.add_node("Sub", 1.0, probabilities)
        probabilities = graph.add_node("Concat", complement, probabilities, axis=1)
        if len(classes) == 1:
            probabilities = graph.add_node("ReduceSum", probabilities, [1])
    if isinstance(classes, list):
        _add_multi_output_labels(graph, probabilities, classes)
        return
    labels = _to_label_array(classes)
    class_indices = graph.add_node("ArgMax", probabilities, axis=1, keepdims=0)
    graph.add_output("prediction", graph.add_node("Gather", labels, class_indices), labels.dtype)
    graph.add_output("probabilities", probabilities, np.float64, len(classes))


@fill_docstring(**INSPECTION_DOCS)
def to_onnx(model: FittedModel) -> "onnx.ModelProto":
    """Convert a fitted model to ONNX.

    A model fitted on named columns has one input of shape (n_samples, 1) per column: strings for
    string categories and doubles otherwise, with datetimes as seconds since 1970. An ignored column
    has no input. Any other model has a single input, the double matrix "X".

    Parameters
    ----------
    $model

    Returns
    -------
    onnx.ModelProto
        A model whose output "prediction" is the result of `predict`. A classifier also has
        "probabilities", the result of `predict_proba`.

    Raises
    ------
    ValueError
        If ONNX cannot represent the model, as with ``handle_unknown="error"``, string categories
        without column names, or a size above 2 GB.
    """
    ensemble = get_ensemble(model)
    if getattr(model, "handle_unknown", None) == "error" and ensemble.schema.levels:
        raise ValueError(
            "ONNX export does not support handle_unknown='error', because the graph treats an "
            "unknown category as missing. Call set_params(handle_unknown='missing') first."
        )
    graph = GraphBuilder([str(name) for name in ensemble.schema.names])
    predictions = _add_inverse_link(graph, ensemble, _add_raw_predictions(graph, ensemble))
    classes = get_classes(model)
    n_outputs = len(ensemble.base)
    if classes is not None:
        _add_classifier_outputs(graph, ensemble, predictions, classes)
    elif n_outputs == 1:
        graph.add_output("prediction", graph.add_node("Reshape", predictions, [-1]), np.float64)
    else:
        graph.add_output("prediction", predictions, np.float64, n_outputs)
    return graph.build_model(type(model).__name__)
