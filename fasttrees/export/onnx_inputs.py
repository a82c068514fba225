"""Inputs of the ONNX graph, and their encoding into the matrix that the trees read."""

import contextlib
import unicodedata
from typing import NamedTuple

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.export.onnx_derived_inputs import add_derived_input
from fasttrees.export.onnx_graph import ML_DOMAIN, GraphBuilder
from fasttrees.model.ensemble import Ensemble
from fasttrees.utils.typing import Int64Array

MAX_EXACT_FLOAT64_INTEGER = 2**53
CASE_CONVERSIONS = (str, str.lower, str.upper, str.title, str.capitalize)


class EncodedInputs(NamedTuple):
    """Names of the graph values that hold the encoded input."""

    # Doubles of shape (n_rows, n_inputs): numbers and category codes, then the derived inputs.
    matrix: str
    # By index of a categorical feature, shape (n_rows,): the category code plus 1, or 0 if missing.
    lookup_indices: dict[int, str]


class CategoryMap(NamedTuple):
    """The input values that the graph recognizes for one feature."""

    keys: Array  # in the dtype of the feature's input
    codes: Int64Array


def _find_alternative_spellings(feature: Feature) -> dict[str, int]:
    """Return the code of each common variant of a string category that `predict` also matches.

    ONNX has no operator that normalizes Unicode, or letter case independently of the locale.
    """
    texts = [text for text in feature.levels + feature.padded_categories if isinstance(text, str)]
    spellings = {
        variant
        for text in texts
        for convert_case in CASE_CONVERSIONS
        for variant in (
            convert_case(text),
            unicodedata.normalize("NFC", convert_case(text)),
            unicodedata.normalize("NFD", convert_case(text)),
        )
    }
    codes = {}
    for spelling in sorted(spellings - set(map(str, feature.levels))):
        with contextlib.suppress(ValueError):  # the spelling is unknown or ambiguous
            codes[spelling] = int(feature.encode_value(spelling, True))
    return codes


def _build_category_map(feature: Feature) -> CategoryMap:
    spellings = _find_alternative_spellings(feature)
    categories = (*feature.levels, *spellings)
    if any(isinstance(category, str) for category in categories):
        keys = np.array([str(category) for category in categories], object)
    elif all(isinstance(category, int) and abs(category) < 2**63 for category in categories):
        keys = np.array(categories, np.int64)
        if np.abs(keys).max(initial=0) <= MAX_EXACT_FLOAT64_INTEGER:
            keys = keys.astype(np.float64)
    else:
        keys = np.array(categories, np.float64)
    if len(set(keys.tolist())) < len(keys):
        raise ValueError(
            f"The categories of {feature.name!r} are not distinct in the ONNX input type. "
            "Convert the column to distinct strings and refit."
        )
    return CategoryMap(keys, np.array([*range(len(feature.levels)), *spellings.values()], np.int64))


def _add_named_inputs(
    graph: GraphBuilder, schema: Schema, keys: dict[int, Array]
) -> dict[int, str]:
    """Declare one graph input per feature that is not ignored."""
    names = {index: str(schema[index].name) for index in schema.required_indices}
    if "" in names.values():
        raise ValueError(
            "ONNX input names must be non-empty, but a column is named ''. Rename it and refit."
        )
    return {
        index: graph.add_input(name, keys[index].dtype if index in keys else np.float64, 1)
        for index, name in names.items()
    }


def _split_matrix_input(
    graph: GraphBuilder, matrix: str, schema: Schema, keys: dict[int, Array]
) -> dict[int, str]:
    """Split the single input `matrix` into one column per feature."""
    for index, category_keys in keys.items():
        if category_keys.dtype != np.float64:
            raise ValueError(
                f"The ONNX input X has type double, which cannot hold the categories of "
                f"{schema[index].name!r}. Fit on data with column names."
            )
    return {
        index: graph.add_node("Gather", matrix, [index], axis=1) for index in range(len(schema))
    }


def _add_category_lookup(graph: GraphBuilder, column: str, category_map: CategoryMap) -> str:
    """Map each value of `column` to its category code plus 1, or to 0 if it is unknown."""
    return graph.add_node(
        "LabelEncoder",
        column,
        domain=ML_DOMAIN,
        keys_tensor=category_map.keys,
        values_tensor=category_map.codes + 1,
        default_tensor=np.zeros(1, np.int64),
    )


def add_inputs(graph: GraphBuilder, ensemble: Ensemble) -> EncodedInputs:
    """Declare the graph's inputs, and add the nodes that encode them."""
    schema = ensemble.schema
    derived_inputs = ensemble._feature_transform.derived_inputs
    category_maps = {
        index: _build_category_map(feature)
        for index, feature in enumerate(schema)
        if feature.levels
    }
    keys = {index: category_map.keys for index, category_map in category_maps.items()}
    if schema.is_named:
        columns = _add_named_inputs(graph, schema, keys)
    else:
        matrix = graph.add_input("X", np.float64, len(schema))
        if not keys and not derived_inputs:
            return EncodedInputs(matrix=matrix, lookup_indices={})
        columns = _split_matrix_input(graph, matrix, schema, keys)

    lookup_indices = {}
    for index, category_map in category_maps.items():
        lookup_column = _add_category_lookup(graph, columns[index], category_map)
        code_table = np.append(np.nan, np.arange(len(schema[index].levels)))
        columns[index] = graph.add_node("Gather", code_table, lookup_column)
        lookup_indices[index] = graph.add_node("Reshape", lookup_column, [-1])

    # No split reads an ignored feature, so any column can fill its index.
    placeholder = next(iter(columns.values()))
    input_columns = [columns.get(index, placeholder) for index in range(len(schema))]
    for derived in derived_inputs:
        input_columns.append(add_derived_input(graph, derived, columns, lookup_indices))
    matrix = graph.add_node("Concat", *input_columns, axis=1)
    return EncodedInputs(matrix=matrix, lookup_indices=lookup_indices)
