"""Selection of one output of a model, and the axis labels that name it."""

import numpy as np

from fasttrees.explain.model_metadata import (
    FittedModel,
    get_classes,
    get_ensemble,
    get_output_names,
)
from fasttrees.model.links import EXP, LOGISTIC, PROBIT, SOFTMAX
from fasttrees.plot.axes import format_label
from fasttrees.utils.param_validation import ParamConstraint

RAW_SCALE_LABELS = {
    LOGISTIC: "log-odds of {}",
    SOFTMAX: "score of {}",
    PROBIT: "probit of {}",
    EXP: "log of {}",
}


def resolve_output_index(model: FittedModel, output: str | float | None) -> int:
    """Match `output` to a class label or output name, or else use it as an index."""
    names = get_output_names(model)
    if str(output) in names:
        return names.index(str(output))
    # A binary classifier accepts no index, because output=0 would select the class labelled 1.
    is_binary_classifier = isinstance(get_classes(model), np.ndarray) and len(names) == 1
    valid_indices = () if is_binary_classifier else range(len(names))
    ParamConstraint((None, *names, *valid_indices)).check("output", output)
    return len(names) - 1 if output is None else int(output)


def format_response_label(model: FittedModel, output_name: str) -> str:
    if get_classes(model) is None:
        return output_name
    return f"probability of {format_label(output_name)}"


def format_raw_scale_label(model: FittedModel, output_name: str) -> str:
    link = get_ensemble(model).link
    if link in RAW_SCALE_LABELS:
        return RAW_SCALE_LABELS[link].format(format_label(output_name))
    return format_response_label(model, format_label(output_name))


def get_error_name(model: FittedModel) -> str:
    """Return the name of the error by which a tree is pruned, or a forest is scored out of bag."""
    return "mean squared error" if get_classes(model) is None else "error rate"
