"""Read Parquet files as batches."""

import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from fasttrees.data.input.arrow import get_pandas_index_names, register_pandas_extensions
from fasttrees.data.input.batch_reader import BatchColumns
from fasttrees.data.input.hive import find_partition_root, parse_partition_values
from fasttrees.utils.optional_imports import import_optional

MAX_BATCH_ENTRIES = 2**22  # rows times columns of one batch
MIN_BATCH_COLUMNS = 16  # a narrower file is batched as if it had this many columns
READ_BUFFER_BYTES = 2**20  # per column, so that a large row group is never fully in memory

ParquetPath: TypeAlias = str | os.PathLike[str] | BinaryIO | Iterable["ParquetPath"]


class ParquetFile(NamedTuple):
    source: Path | BinaryIO
    partition_values: dict[str, object]  # from Hive-style directory names, such as year=2024

    @property
    def label(self) -> str:
        """The quoted path, or the representation of the file object."""
        return repr(str(self.source) if isinstance(self.source, Path) else self.source)


def _is_single_source(path: object) -> bool:
    return isinstance(path, str | bytes | os.PathLike) or hasattr(path, "read")


def _to_absolute_path(path: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(path)
    if text.startswith("file://"):
        from urllib.request import url2pathname  # slow to import

        uri = urllib.parse.urlparse(text)
        if uri.netloc in ("", "localhost"):
            text = url2pathname(uri.path)
    if re.match(r"[a-z][a-z\d+]+://", text):
        raise ValueError(f"path must be local; got {text!r}. Open it, and pass the file object.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _flatten_sources(path: Any) -> list[Path | BinaryIO]:
    if not _is_single_source(path):
        return [source for entry in path for source in _flatten_sources(entry)]
    return [path if hasattr(path, "read") else _to_absolute_path(path)]


def _get_natural_sort_key(path: str) -> list[str | int]:
    """Compare runs of digits as numbers, so that part.2.parquet precedes part.10.parquet."""
    parts = re.split(r"(\d+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _list_nonempty_files(path: Path) -> list[Path]:
    """List a file or a directory tree, except for names such as _SUCCESS that Arrow skips."""
    empty_schema = import_optional("pyarrow").schema([])  # so that no file is opened
    dataset = import_optional("pyarrow.dataset").dataset(path, empty_schema, format="parquet")
    file_paths = sorted(dataset.files, key=_get_natural_sort_key)
    return [Path(file_path) for file_path in file_paths if os.path.getsize(file_path)]


def list_parquet_files(path: ParquetPath) -> list[ParquetFile]:
    """Return the nonempty files under `path`, in reading order."""
    entries = _flatten_sources(path)
    sources: list[Path | BinaryIO] = []
    for entry in entries:
        sources += _list_nonempty_files(entry) if isinstance(entry, Path) else [entry]
    entry_paths = [entry for entry in entries if isinstance(entry, Path)]
    if len(entry_paths) < len(entries) or not entries:  # a file object has no directory
        return [ParquetFile(source, {}) for source in sources]
    root = entry_paths[0] if _is_single_source(path) else find_partition_root(entry_paths)
    file_paths = [source for source in sources if isinstance(source, Path)]
    return list(map(ParquetFile, file_paths, parse_partition_values(file_paths, root)))


def _select_columns(schema: Any, columns: BatchColumns) -> list[str]:
    """Return the names to read. A pandas index is read only if `columns` names it."""
    requested = {str(name) for name in columns.reserved}
    if columns.features is None:
        requested |= set(schema.names).difference(get_pandas_index_names(schema))
    else:
        requested |= set(map(str, columns.features))
    return [name for name in schema.names if name in requested]


def _iter_tables(file: ParquetFile, columns: BatchColumns) -> Iterator[Any]:
    arrow = import_optional("pyarrow")
    parquet = import_optional("pyarrow.parquet")
    register_pandas_extensions(parquet.read_schema(file.source))
    with parquet.ParquetFile(
        file.source,
        buffer_size=READ_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # the default, nanoseconds, overflows after 2262
    ) as reader:
        names = _select_columns(reader.schema_arrow, columns)
        batch_size = max(1, MAX_BATCH_ENTRIES // max(len(names), MIN_BATCH_COLUMNS))
        for batch in reader.iter_batches(batch_size, columns=names):
            table = arrow.Table.from_batches([batch])
            for name, value in file.partition_values.items():
                if name not in names:
                    table = table.append_column(name, arrow.repeat(value, len(table)))
            # Without the pandas metadata, an index that was requested is an ordinary column.
            yield table.replace_schema_metadata(None)


def iter_parquet_batches(
    files: list[ParquetFile], columns: BatchColumns
) -> Iterator[tuple[str, Any]]:
    """Yield (label for error messages, Arrow table)."""
    for file in files:
        try:
            for table in _iter_tables(file, columns):
                yield f"File {file.label}", table
        except (OSError, ValueError) as error:
            message = f"The file {file.label} is damaged or is not Parquet ({error})."
            raise ValueError(message) from None
