"""Reads and writes the model file, whose format is specified in docs/file-format.md."""

import functools
import hashlib
import itertools
import json
import math
import os
import struct
import zlib
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.data.input.scalars import FeatureKind
from fasttrees.data.schema.schema import Feature, Schema
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.model.derived_inputs import (
    CalendarField,
    CategoryPairTable,
    CategoryTable,
    DerivedInput,
)
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.posterior_draws import PosteriorDraws
from fasttrees.model.tree_arrays import FIELD_DTYPES, TreeArrays
from fasttrees.model.validation import check_ensemble, check_invariant
from fasttrees.utils.atomic_write import open_atomic
from fasttrees.utils.limits import MAX_MODEL_BYTES, check_limit
from fasttrees.utils.parallel import MapFunction, open_parallel_map

MAGIC = b"FASTTREE"
FORMAT_VERSION = 2
_PREFIX = struct.Struct("<8sIQ")  # magic, format version, header length in bytes
_DRAW_DTYPES = {"draw_shapes": "<i4", "draw_values": "<f4"}
_BYTES_PER_THREAD = 2**20
_CHECKSUM_BYTES = hashlib.sha256().digest_size

FilePath = str | os.PathLike[str]
JsonObject = dict[str, Any]

# The exceptions that content with a valid checksum but an invalid structure can raise.
MALFORMED_CONTENT_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
)


class SavedModel(NamedTuple):
    """The content of a model file."""

    ensemble: Ensemble
    estimator: JsonObject  # class name, parameters and seed
    fitted_state: dict[str, Any]  # arrays and JSON values


class _CompressedArray(NamedTuple):
    data: memoryview
    dtype: str
    shape: list[int]

    @property
    def n_bytes(self) -> int:
        """The declared size after decompression."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def make_damaged_file_error(path: FilePath, cause: object) -> ValueError:
    """Return the error for a model file with a wrong checksum or invalid content."""
    return ValueError(f"The model file {os.fspath(path)!r} is damaged ({cause}). Use another copy.")


def _open_compression_pool(n_bytes: int) -> AbstractContextManager[MapFunction]:
    """Check the uncompressed size `n_bytes` against the limit, and open a thread pool for it."""
    check_limit(n_bytes, MAX_MODEL_BYTES, "bytes in a model")
    return open_parallel_map(min(resolve_n_threads(None), 1 + n_bytes // _BYTES_PER_THREAD))


def _collect_arrays(
    ensemble: Ensemble, fitted_arrays: dict[str, Array]
) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the arrays to write and their dtypes in the file. The dtypes are in file order."""
    arrays = ensemble._trees.to_dict() | fitted_arrays
    dtypes = dict(FIELD_DTYPES)
    for name, array in fitted_arrays.items():
        dtypes[name] = "<f8" if array.dtype.kind == "f" else "<i8"
    if ensemble._draws is not None:
        arrays["draw_shapes"] = ensemble._draws.tree_indices
        arrays["draw_values"] = ensemble._draws.leaf_values
        dtypes |= _DRAW_DTYPES
    for index, derived in enumerate(ensemble._feature_transform.derived_inputs):
        if not isinstance(derived, CalendarField):
            arrays[f"table_{index}"] = derived.values
            dtypes[f"table_{index}"] = "<f8"
        if isinstance(derived, CategoryPairTable):
            arrays[f"keys_{index}"] = derived.keys
            dtypes[f"keys_{index}"] = "<i8"
    return arrays, dtypes


def _describe_derived_input(derived: DerivedInput) -> list[Any]:
    """Return the entry of `derived` in the header's "derived_inputs" list."""
    features = [int(feature) for feature in derived.features]
    match derived:
        case CategoryTable():
            return ["category", *features]
        case CategoryPairTable():
            return ["pair", *features, float(derived.default)]
        case CalendarField():
            return ["calendar", *features, derived.field]


def _parse_derived_input(index: int, entry: list[Any], arrays: dict[str, Array]) -> DerivedInput:
    """Build the derived input number `index`, and remove the arrays that it uses from `arrays`."""
    match entry:
        case ["category", feature]:
            return CategoryTable(feature, arrays.pop(f"table_{index}"))
        case ["pair", first, second, float(default)]:
            keys = arrays.pop(f"keys_{index}")
            return CategoryPairTable(first, second, keys, arrays.pop(f"table_{index}"), default)
        case ["calendar", feature, field]:
            return CalendarField(feature, field)
    raise ValueError(f"invalid entry {index} of derived_inputs")


def write_model(
    path: FilePath, ensemble: Ensemble, estimator: JsonObject, fitted_state: dict[str, Any]
) -> None:
    """Write a model file atomically. The values of `fitted_state` are arrays or JSON values."""
    fitted_arrays = {
        name: value for name, value in fitted_state.items() if isinstance(value, np.ndarray)
    }
    arrays, dtypes = _collect_arrays(ensemble, fitted_arrays)
    buffers = [np.ascontiguousarray(arrays[name], dtype) for name, dtype in dtypes.items()]
    with _open_compression_pool(sum(buffer.nbytes for buffer in buffers)) as parallel_map:
        blocks = list(parallel_map(functools.partial(zlib.compress, level=1), buffers))
    feature_transform = ensemble._feature_transform
    with_missing = ensemble.schema.features_with_missing
    header = {
        "estimator": estimator,
        "fitted": {
            name: value for name, value in fitted_state.items() if name not in fitted_arrays
        },
        "features": [
            [feature.name, feature.kind, feature.levels, *feature.padded_categories]
            for feature in ensemble.schema
        ],
        "has_time_zone": [feature.has_time_zone for feature in ensemble.schema],
        "features_with_missing": None if with_missing is None else sorted(with_missing),
        "is_named": ensemble.schema.is_named,
        "base": ensemble.base.tolist(),
        "transform": ensemble.transform,
        "is_average": ensemble.is_average,
        "draw_unit": None if ensemble._draws is None else ensemble._draws.value_scale,
        "exposure": feature_transform.exposure,
        "offset": feature_transform.offset,
        "derived_inputs": list(map(_describe_derived_input, feature_transform.derived_inputs)),
        "arrays": [
            [name, dtype, arrays[name].shape, len(block)]
            for (name, dtype), block in zip(dtypes.items(), blocks, strict=True)
        ],
    }
    header_bytes = json.dumps(header).encode()
    prefix = _PREFIX.pack(MAGIC, FORMAT_VERSION, len(header_bytes))
    content = b"".join([prefix, header_bytes, *blocks])
    with open_atomic(path) as file:
        file.write(content)
        file.write(hashlib.sha256(content).digest())


def _decompress_array(compressed: _CompressedArray) -> Array:
    """Decompress at most one byte more than the declared size, which bounds memory use."""
    stream = zlib.decompressobj()
    content = stream.decompress(compressed.data, compressed.n_bytes + 1)
    check_invariant(stream.eof and not stream.unused_data, "length of a compressed array")
    return np.frombuffer(content, compressed.dtype).reshape(compressed.shape).copy()


def _read_arrays(entries: list[list[Any]], content: memoryview) -> dict[str, Array]:
    """Decompress the arrays in `content`. `entries` is the header's "arrays" list."""
    fixed_dtypes = FIELD_DTYPES | _DRAW_DTYPES
    compressed_arrays = {}
    offset = 0
    for name, dtype, shape, compressed_size in entries:
        allowed_dtypes = [fixed_dtypes[name]] if name in fixed_dtypes else ["<f8", "<i8"]
        check_invariant(dtype in allowed_dtypes, "array dtype")
        check_invariant(name not in FIELD_DTYPES or len(shape) == 1, "array shape")
        check_invariant(all(type(size) is int and size >= 0 for size in shape), "array shape")
        data = content[offset : offset + compressed_size]
        compressed_arrays[name] = _CompressedArray(data, dtype, shape)
        offset += compressed_size
    check_invariant(offset == len(content), "total length of the arrays")
    n_bytes = sum(compressed.n_bytes for compressed in compressed_arrays.values())
    with _open_compression_pool(n_bytes) as parallel_map:
        arrays = parallel_map(_decompress_array, compressed_arrays.values())
        return dict(zip(compressed_arrays, arrays, strict=True))


def _upgrade_version_1_header(header: JsonObject) -> JsonObject:
    """Return `header` with the keys that version 2 adds."""
    return header | {
        "derived_inputs": [["category", feature] for feature in header["table_features"]],
        "has_time_zone": [None] * len(header["features"]),
    }


def _parse_feature(entry: list[Any], has_time_zone: bool | None) -> Feature:
    name, kind, categories, *padded_categories = entry
    return Feature(
        name, FeatureKind(kind), tuple(categories), tuple(padded_categories), has_time_zone
    )


def _parse_ensemble(header: JsonObject, arrays: dict[str, Array]) -> Ensemble:
    """Build the ensemble, and remove the arrays that it uses from `arrays`."""
    feature_entries = zip(header["features"], header["has_time_zone"], strict=True)
    features = tuple(itertools.starmap(_parse_feature, feature_entries))
    with_missing = header.get("features_with_missing")
    draws = None
    if header["draw_unit"] is not None:
        draws = PosteriorDraws(
            tree_indices=arrays.pop("draw_shapes"),
            leaf_values=arrays.pop("draw_values"),
            value_scale=float(header["draw_unit"]),
        )
    derived_inputs = tuple(
        _parse_derived_input(index, entry, arrays)
        for index, entry in enumerate(header["derived_inputs"])
    )
    return Ensemble(
        schema=Schema(
            features,
            bool(header["is_named"]),
            None if with_missing is None else frozenset(with_missing),
        ),
        _trees=TreeArrays(**{name: arrays.pop(name) for name in FIELD_DTYPES}),
        base=np.array(header["base"], float),
        transform=header["transform"],
        is_average=bool(header["is_average"]),
        _draws=draws,
        _feature_transform=FeatureTransform(
            exposure=header["exposure"],
            offset=header["offset"],
            derived_inputs=derived_inputs,
        ),
    )


def _parse_content(content: memoryview, version: int, header_length: int) -> SavedModel:
    header_stop = _PREFIX.size + header_length
    header = json.loads(bytes(content[_PREFIX.size : header_stop]))
    if version == 1:
        header = _upgrade_version_1_header(header)
    arrays = _read_arrays(header["arrays"], content[header_stop:])
    ensemble = _parse_ensemble(header, arrays)
    check_ensemble(ensemble)
    return SavedModel(ensemble, header["estimator"], fitted_state=header["fitted"] | arrays)


def read_model(path: FilePath) -> SavedModel:
    """Read a model file, and verify its version, its checksum and its ensemble."""
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
            raise ValueError(f"{os.fspath(path)!r} is not a model file written by save().")
        _, version, header_length = _PREFIX.unpack(prefix)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{os.fspath(path)!r} has the newer format version {version}, and this release "
                f"reads versions up to {FORMAT_VERSION}. Upgrade fasttrees."
            )
        check_limit(os.fstat(file.fileno()).st_size, MAX_MODEL_BYTES, "bytes in a model")
        file_bytes = memoryview(prefix + file.read())
    content = file_bytes[:-_CHECKSUM_BYTES]
    if hashlib.sha256(content).digest() != file_bytes[-_CHECKSUM_BYTES:]:
        raise make_damaged_file_error(path, "checksum mismatch: it was truncated or modified")
    try:
        return _parse_content(content, version, header_length)
    except MALFORMED_CONTENT_ERRORS as error:
        raise make_damaged_file_error(path, error) from error
