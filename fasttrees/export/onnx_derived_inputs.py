"""Derived inputs as ONNX table lookups."""

import numpy as np

from fasttrees.export.onnx_graph import ML_DOMAIN, GraphBuilder
from fasttrees.kernels.predict.derived_inputs import MAX_STEP_COUNT, PAIR_KEY_SHIFT
from fasttrees.model.derived_inputs import (
    CalendarField,
    CategoryPairTable,
    CategoryTable,
    DerivedInput,
)


def _add_pair_lookup(graph: GraphBuilder, table: CategoryPairTable, first: str, second: str) -> str:
    """Add the value of each pair of the lookup indices `first` and `second`."""
    keys = graph.add_node("Add", graph.add_node("Mul", first, 1 << PAIR_KEY_SHIFT), second)
    # LabelEncoder requires at least one key, and -1 matches no pair.
    default_index = len(table.keys)
    indices = graph.add_node(
        "LabelEncoder",
        keys,
        domain=ML_DOMAIN,
        keys_tensor=np.append(table.keys, -1),
        values_tensor=np.arange(default_index + 1),
        default_tensor=np.array([default_index]),
    )
    return graph.add_node("Gather", table.build_lookup().values[:, None], indices)


def _add_calendar_lookup(graph: GraphBuilder, field: CalendarField, seconds: str) -> str:
    lookup = field.build_lookup()
    n_steps = graph.add_node("Floor", graph.add_node("Div", seconds, float(lookup.step)))
    is_valid = graph.add_node("Less", graph.add_node("Abs", n_steps), MAX_STEP_COUNT)
    # Casting NaN or infinity to an integer is undefined.
    integer_steps = graph.add_cast(graph.add_node("Where", is_valid, n_steps, 0.0), np.int64)
    indices = graph.add_node("Mod", integer_steps, len(lookup.values))  # has the divisor's sign
    table = lookup.values.astype(np.min_scalar_type(int(lookup.values.max())))
    values = graph.add_cast(graph.add_node("Gather", table, indices), np.float64)
    return graph.add_node("Where", is_valid, values, np.nan)


def add_derived_input(
    graph: GraphBuilder,
    derived: DerivedInput,
    columns: dict[int, str],
    lookup_indices: dict[int, str],
) -> str:
    """Add `derived` as doubles of shape (n_rows, 1).

    `columns` holds each feature's encoded values, of the same shape. `lookup_indices` is as in
    `EncodedInputs`.
    """
    match derived:
        case CategoryTable():
            values = derived.values.astype(np.float64)[:, None]
            return graph.add_node("Gather", values, lookup_indices[derived.feature])
        case CategoryPairTable():
            first, second = (lookup_indices[feature] for feature in derived.features)
            return _add_pair_lookup(graph, derived, first, second)
        case CalendarField():
            return _add_calendar_lookup(graph, derived, columns[derived.feature])
