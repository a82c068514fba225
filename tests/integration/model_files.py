"""Split and reassemble model files, following docs/file-format.md, to build invalid ones."""

import json
import struct

from tests.helpers import REPOSITORY_ROOT, append_checksum

SAVED_MODEL_DIRECTORY = REPOSITORY_ROOT / "tests" / "saved"
HEADER_LENGTH_OFFSET = 12  # after the magic bytes and the format version
HEADER_OFFSET = 20


def split_model_file(content):
    """Return the bytes before the header length, the parsed header, and the compressed arrays."""
    (header_length,) = struct.unpack_from("<Q", content, HEADER_LENGTH_OFFSET)
    offset = HEADER_OFFSET + header_length
    header = json.loads(content[HEADER_OFFSET:offset])
    blocks = []
    for *_, compressed_size in header["arrays"]:
        blocks.append(content[offset : offset + compressed_size])
        offset += compressed_size
    return content[:HEADER_LENGTH_OFFSET], header, blocks


def join_model_file(prefix, header, blocks):
    """Invert split_model_file, and append a valid checksum."""
    header_json = json.dumps(header).encode()
    header_length = struct.pack("<Q", len(header_json))
    return append_checksum(prefix + header_length + header_json + b"".join(blocks))
