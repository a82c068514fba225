"""Read what narwhals does not: Arrow dictionaries, and pandas' metadata and extension types."""

from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array

PANDAS_EXTENSION_PREFIX = "pandas."  # of the type names pandas.period and pandas.interval


def get_pandas_index_names(schema: Any) -> list[str]:
    """Return the columns that the pandas metadata of `schema` declares as the index."""
    entries = (schema.pandas_metadata or {}).get("index_columns", [])
    return [entry for entry in entries if isinstance(entry, str)]  # a RangeIndex is a dict


def has_polars_pandas_extension(values: Any) -> bool:
    """Return whether `values` is a Polars series of periods or intervals from pandas."""
    get_name = getattr(getattr(values, "dtype", None), "ext_name", None)
    return get_name is not None and get_name().startswith(PANDAS_EXTENSION_PREFIX)


def is_pandas_extension(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", "").startswith(PANDAS_EXTENSION_PREFIX)


def register_pandas_extensions(schema: Any) -> None:
    """Register pandas' extension types with Arrow if a field of `schema` needs one.

    Until pandas first converts such a type, Arrow reads a file's periods as plain integers.
    """
    names = [(field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema]
    if any(name.decode().startswith(PANDAS_EXTENSION_PREFIX) for name in names):
        import pandas

        pandas.array([], "period[D]").__arrow_array__()


def to_scalars(array: Any) -> list[Any]:
    """Return the values of an Arrow array, with periods and intervals as pandas scalars."""
    if not is_pandas_extension(array.type):
        return array.to_pylist()
    # to_pylist gives the storage, integers and dicts, and pandas misreads null intervals.
    scalars = iter(array.drop_null().to_pandas().tolist())
    return [next(scalars) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def unify_dictionaries(array: Any) -> tuple[Array, list[Any], list[list[Any]]]:
    """Return the codes (-1 for a null), the values they index, and the chunks' dictionaries.

    Arrow's own routine rejects extension types, null values, and a union of the dictionaries that
    exceeds the index type.
    """
    code_by_value: dict[Any, int] = {}
    dictionaries = []
    code_parts = []
    dictionary = None
    for chunk in getattr(array, "chunks", [array]):
        if dictionary is None or not chunk.dictionary.equals(dictionary):
            dictionary = chunk.dictionary
            values = to_scalars(dictionary)
            dictionaries.append(values)
            codes = [code_by_value.setdefault(value, len(code_by_value)) for value in values]
            code_by_index = np.array([*codes, -1])
        code_parts.append(code_by_index[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
    return np.concatenate(code_parts), list(code_by_value), dictionaries
