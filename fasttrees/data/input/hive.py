"""Read the columns that Hive-style directory names, such as year=2024, add to Parquet files."""

import itertools
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_INTEGER = r"-?(?:0|[1-9]\d{0,18})"  # a leading zero, or more digits than int64 has, is a code
_FLOAT = rf"{_INTEGER}(?:\.\d+)?(?:e[-+]?\d+)?|-?inf(?:inity)?|nan"
# The first entry whose pattern matches every value of a column determines its type.
_PARSERS: dict[str, Callable[[str], object]] = {
    "true|false": lambda text: text.lower() == "true",
    _INTEGER: lambda text: int(text) if abs(int(text)) < 2**63 else float(text),
    _FLOAT: float,
}


def find_partition_root(paths: Sequence[Path]) -> Path:
    """Return the deepest directory above `paths` that is not itself a partition."""
    names_by_depth = zip(*(path.parts for path in paths), strict=False)
    common_names = itertools.takewhile(lambda names: len(set(names)) == 1, names_by_depth)
    parts = [names[0] for names in common_names]
    if parts and Path(*parts).is_file():
        parts.pop()
    while parts and "=" in parts[-1]:
        parts.pop()
    return Path(*parts)


def _parse_column(texts: list[str | None]) -> list[object]:
    unique_texts = {text for text in texts if text is not None}
    for pattern, parse in _PARSERS.items():
        if all(re.fullmatch(pattern, text, re.IGNORECASE) for text in unique_texts):
            return [None if text is None else parse(text) for text in texts]
    return list(texts)


def _split_directory_names(path: Path, root: Path) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    for directory_name in path.parts[len(root.parts) : -1]:
        name, separator, text = map(urllib.parse.unquote, directory_name.partition("="))
        if separator:
            texts[name] = None if text == NULL_PARTITION else text
    return texts


def parse_partition_values(paths: Sequence[Path], root: Path) -> list[dict[str, object]]:
    """Return, for each file in `paths`, the value of every partition column below `root`.

    Arrow's own inference knows only int32 and strings, and drops leading zeros.
    """
    file_texts = [_split_directory_names(path, root) for path in paths]
    names = dict.fromkeys(name for texts in file_texts for name in texts)
    columns = {name: _parse_column([texts.get(name) for texts in file_texts]) for name in names}
    return [{name: columns[name][index] for name in names} for index in range(len(paths))]
