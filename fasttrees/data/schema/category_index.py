"""Look up the code of a category that was seen in training."""

import contextlib
import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fasttrees.data.input.scalars import Category, parse_date

Normalizer: TypeAlias = Callable[[Category], str]

_INTERVAL_PATTERN = re.compile(r"[(\[]\S+, \S+[)\]]")
_ZERO_FRACTION_PATTERN = re.compile(r"\.0\b")


def _normalize_unicode(category: Category) -> str:
    return unicodedata.normalize("NFC", str(category).strip())


def normalize_spelling(text: object) -> str:
    """Remove the differences of surrounding whitespace, Unicode form and letter case."""
    return _normalize_unicode(_normalize_unicode(str(text)).casefold())


def _normalize_interval(category: Category) -> str:
    """Write "(0.0, 5.0]" as "(0, 5]". pandas converts the bounds to floats in a column with NaN."""
    text = str(category)
    return _ZERO_FRACTION_PATTERN.sub("", text) if _INTERVAL_PATTERN.fullmatch(text) else text


def _parse_number(category: Category) -> float | None:
    """Return the number or timestamp that `category` represents. Integers keep full precision."""
    if not isinstance(category, str):
        return category
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            number: float = parse(category)
            return number if number == number else None
    return parse_date(category)


def _round_as_parsed(number: float) -> float:
    """Round an integer to float64 and any other number to float32, as a file reader may."""
    if abs(number) > 1e308:
        return number
    return float(np.float32(number)) if number % 1 else float(number)


class CategoryIndex:
    """Maps categories to codes, tolerating differences of type and, optionally, of spelling."""

    def __init__(
        self, categories: tuple[Category, ...], padded_categories: tuple[str, ...] = ()
    ) -> None:
        self.categories = categories
        self.codes = {category: code for code, category in enumerate(categories)}
        self.codes |= {text: self.codes[text.strip()] for text in padded_categories}
        self._codes_by_normalizer: dict[Normalizer, dict[str, int | None]] = {}

    def _find_normalized(self, category: Category, normalize: Normalizer) -> int | None:
        """Return the code of the only category that equals `category` after `normalize`."""
        if normalize not in self._codes_by_normalizer:
            codes: dict[str, int | None] = {}
            for code, text in enumerate(map(normalize, self.categories)):
                codes[text] = None if text in codes else code
            self._codes_by_normalizer[normalize] = codes
        return self._codes_by_normalizer[normalize].get(normalize(category))

    def _find_by_text(self, category: str | bool, ignore_spelling: bool) -> int | None:
        if isinstance(category, bool):  # the strings "true" and "TRUE" after a reader parsed them
            return self._find_normalized(category, normalize_spelling)
        if ignore_spelling and category.strip() in self.codes:
            return self.codes[category.strip()]
        normalizers: list[Normalizer] = []
        if _INTERVAL_PATTERN.fullmatch(category):
            normalizers.append(_normalize_interval)
        if ignore_spelling or not self._has_strings:
            normalizers += [_normalize_unicode, normalize_spelling]
        for normalize in normalizers:
            if (code := self._find_normalized(category, normalize)) is not None:
                return code
        return None

    @functools.cached_property
    def _codes_by_number(self) -> dict[float, list[tuple[float, int]]]:
        """Maps a rounded number to the (exact number, code) of each category that rounds to it."""
        codes = defaultdict(list)
        for code, category in enumerate(self.categories):
            if (number := _parse_number(category)) is not None:
                codes[_round_as_parsed(number)].append((number, code))
        return dict(codes)

    @functools.cached_property
    def _has_strings(self) -> bool:
        return any(isinstance(category, str) for category in self.categories)

    def _find_numeric_matches(self, number: float) -> list[int]:
        candidates = self._codes_by_number.get(_round_as_parsed(number), [])
        exact_matches = [code for candidate, code in candidates if candidate == number]
        may_be_rounded = number % 1 or number == _round_as_parsed(number)
        if may_be_rounded and not exact_matches:
            return [code for _, code in candidates]
        return exact_matches

    def merge_numeric_counts(self, counts: Counter[Category]) -> None:
        """Move the count of each number in `counts` to the string category that represents it."""
        for number in [category for category in counts if not isinstance(category, str)]:
            if self._codes_by_number and (code := self.find_code(number)) is not None:
                counts[self.categories[code]] += counts.pop(number)

    def find_code(self, category: Category, ignore_spelling: bool = False) -> int | None:
        """Return the code of `category`, or None if it is unknown."""
        if category in self.codes:
            return self.codes[category]
        if isinstance(category, str | bool):
            code = self._find_by_text(category, ignore_spelling)
            if code is not None:
                return code
        number = _parse_number(category)
        matches = [] if number is None else self._find_numeric_matches(number)
        if isinstance(category, str) and self._has_strings:
            # Two strings never match by numeric value: "01" and "1" are different categories.
            matches = [code for code in matches if not isinstance(self.categories[code], str)]
        elif number is None or not self._codes_by_number:
            raise ValueError(
                f"it contains {category!r}, but the training data had categories such as "
                f"{self.categories[0]!r}; read it with the dtype used in training"
            )
        if len(matches) > 1:
            first, second = (self.categories[code] for code in matches[:2])
            raise ValueError(
                f"{category!r} could be the category {first!r} or {second!r}; "
                "read the column as strings"
            )
        return matches[0] if matches else None
