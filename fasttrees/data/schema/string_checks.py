"""Reject string columns that a CSV reader failed to parse, such as numbers or dates."""

import re
from collections import Counter

from fasttrees.data.input.scalars import Category

MAX_UNCHECKED_VALUES = 20  # this few distinct strings are usable as categories
MAX_MISMATCH_FRACTION = 0.1  # of the non-null rows, in a column of numbers or dates

_UNIT = r"(?:[$€£¥₹%]|R\$|USD|EUR|GBP|CHF)?\s*"
_GROUPED = r"\d{1,3}(?:[,.'’\s]\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}"  # noqa: RUF001
_FORMATTED_NUMBER = re.compile(
    r"(?!(?:\d+\.){3}\d+$)"  # not an IP address
    rf"[-+−(]?\s*{_UNIT}[-+]?(?:(?:{_GROUPED}|\d+)(?:[.,]\d*)?|[.,]\d+)"  # noqa: RUF001
    rf"(?:[eE][-+]?\d+)?\s*{_UNIT}[-)]?"
)
_PLAIN_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")  # which every reader parses
_ZERO_PADDED_CODE = re.compile(r"0\d+")
_DAY, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:19|20)?\d\d"
_MONTH = (
    r"(?:jan(?:uary?)?|feb(?:ruary?)?|m[aä]r(?:ch|z)?|apr(?:il)?|ma[iy]|ju[nl][eiy]?|aug(?:ust)?"
    r"|sep(?:t|tember)?|o[ck]t(?:ober)?|nov(?:ember)?|de[cz](?:ember)?)\.?"
)
_DATE = re.compile(
    r"(?:[a-z]{3,9},? )?(?:"  # a weekday
    rf"\d{{4}}([-/.]){_DAY}\1{_DAY}|(?!\d\.\d\d?\.\d\d$){_DAY}([-/.]){_DAY}\2{_YEAR}"  # not 1.2.10
    rf"|{_DAY}\.?[- /]?{_MONTH}[- /]?{_YEAR}|{_MONTH} {_DAY}(?:st|nd|rd|th)?,? {_YEAR}"
    r")(?:,?[ T].*)?",
    re.IGNORECASE,
)
_SEPARATOR_DIRECTIVE = re.compile(r"sep=.?")
_UNNAMED_COLUMN = re.compile(r"Unnamed: \d+|_duplicated_\d+")  # from pandas and Polars


def _find_mismatches(counts: Counter[Category], pattern: re.Pattern[str]) -> list[Category] | None:
    """Return the values that do not match `pattern`, or None if too many rows have one."""
    remaining_rows = MAX_MISMATCH_FRACTION * counts.total()
    mismatches = []
    for value, row_count in counts.items():
        if not pattern.fullmatch(str(value).strip()):
            mismatches.append(value)
            remaining_rows -= row_count
            if remaining_rows < 0:
                return None
    return mismatches


def _is_digit_code_column(counts: Counter[Category]) -> bool:
    """Return whether the values are all digits, or all numbers are and one has a leading zero."""
    other_texts = [text for text in map(str, counts) if not text.isdigit()]
    if not other_texts:
        return True
    has_leading_zero = any(_ZERO_PADDED_CODE.fullmatch(str(value)) for value in counts)
    return has_leading_zero and not any(map(_FORMATTED_NUMBER.fullmatch, other_texts))


def _check_unparsed_values(counts: Counter[Category]) -> None:
    if len(counts) <= MAX_UNCHECKED_VALUES or _is_digit_code_column(counts):
        return
    for type_name, pattern in (("dates", _DATE), ("numbers", _FORMATTED_NUMBER)):
        mismatches = _find_mismatches(counts, pattern)
        if mismatches is None:
            continue
        # Show a value that made the reader fall back to strings, if there is one.
        nonstandard = (value for value in counts if not _PLAIN_NUMBER.fullmatch(str(value)))
        example = mismatches[0] if mismatches else next(nonstandard, next(iter(counts)))
        raise ValueError(
            f"it contains {type_name} written as text, with a value such as {example!r}; convert "
            f"it to {type_name}, with nulls for missing values and without title rows, or list it "
            "in categorical_features if these are identifiers"
        )


def _check_file_layout(name: str, counts: Counter[Category]) -> None:
    if _UNNAMED_COLUMN.fullmatch(name):
        raise ValueError(
            "it contains strings and has no name; if the file starts with a title, skip that row, "
            "and otherwise name the column or drop it"
        )
    if _SEPARATOR_DIRECTIVE.fullmatch(name):
        raise ValueError("its name is the sep= line that Excel reads; skip the file's first row")
    for separator in ";\t|":
        if (n_separators := name.count(separator)) and all(
            str(category).count(separator) >= n_separators for category in counts
        ):
            raise ValueError(
                f"its name and values contain {separator!r}; read the file with that separator, "
                "or list the column in categorical_features"
            )
    if name in counts and len(counts) > 1:
        non_numbers = [value for value in counts if not _FORMATTED_NUMBER.fullmatch(str(value))]
        if non_numbers == [name]:
            raise ValueError("it contains its own name among numbers; drop the repeated header row")


def check_string_column(name: str, counts: Counter[Category]) -> None:
    """Raise if a string column contains numbers, dates, unsplit fields, a title or a header."""
    _check_file_layout(name, counts)
    _check_unparsed_values(counts)
