"""Decodes Universal Binary JSON (https://ubjson.org), the default model format of XGBoost."""

from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array

_NUMBER_DTYPES = {
    b"i": ">i1",
    b"U": ">u1",
    b"I": ">i2",
    b"l": ">i4",
    b"L": ">i8",
    b"d": ">f4",
    b"D": ">f8",
}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


class _Decoder:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._offset = 0

    def _read_bytes(self, count: int) -> bytes:
        if not 0 <= count <= len(self._content) - self._offset:
            raise ValueError(f"cannot read {count} bytes at offset {self._offset}")
        self._offset += count
        return self._content[self._offset - count : self._offset]

    def _consume_marker(self, marker: bytes) -> bool:
        """Skip the next byte if it is `marker`, and return whether it was."""
        is_next = self._content.startswith(marker, self._offset)
        self._offset += is_next
        return is_next

    def _read_numbers(self, marker: bytes, count: int) -> Array:
        dtype = np.dtype(_NUMBER_DTYPES[marker])
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)

    def _read_length(self) -> int:
        return int(self._read_numbers(self._read_bytes(1), 1)[0])

    def _read_string(self) -> str:
        return self._read_bytes(self._read_length()).decode()

    def _read_array(self) -> Array | list[Any]:
        if self._consume_marker(b"$"):
            marker = self._read_bytes(1)
            self._consume_marker(b"#")
            return self._read_numbers(marker, self._read_length())
        if self._consume_marker(b"#"):
            return [self.read_value() for _ in range(self._read_length())]
        items = []
        while not self._consume_marker(b"]"):
            items.append(self.read_value())
        return items

    def _read_object(self) -> dict[str, Any]:
        members = {}
        while not self._consume_marker(b"}"):
            key = self._read_string()
            members[key] = self.read_value()
        return members

    def read_value(self) -> Any:
        marker = self._read_bytes(1)
        if marker == b"{":
            return self._read_object()
        if marker == b"[":
            return self._read_array()
        if marker == b"S":
            return self._read_string()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        return self._read_numbers(marker, 1).item()


def decode_ubjson(content: bytes) -> Any:
    """Decode the subset of the format that XGBoost writes. Typed arrays become NumPy arrays."""
    return _Decoder(content).read_value()
