"""A CSV formatting variant gives the model of the clean file, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fasttrees import Dataset, DecisionTreeClassifier
from tests.helpers import assert_same_model

N_ROWS = 300


def read_with_pandas(text, separator=","):
    return pd.read_csv(io.StringIO(text), sep=separator)


def read_with_polars(text, separator=","):
    return pl.read_csv(
        text.encode(), separator=separator, infer_schema_length=None, truncate_ragged_lines=True
    )


@pytest.fixture(params=[read_with_pandas, read_with_polars])
def read_csv(request):
    return request.param


def make_visits_frame(n_distinct_values=12):
    """Return a frame sorted by its last column, the target, so that row numbers would leak it."""
    rng = np.random.default_rng(0)
    days = pd.to_timedelta(np.arange(N_ROWS) % n_distinct_values, "D")
    frame = pd.DataFrame(
        {
            "paid": rng.integers(0, n_distinct_values, N_ROWS) / 4 + 999,
            "items": rng.integers(0, n_distinct_values, N_ROWS),
            "day": pd.Timestamp("2024-01-01") + days,
            "town": rng.choice(["Bern", "Lima", "Oslo"], N_ROWS),
        }
    )
    has_returned = (frame.town == "Lima") ^ (frame.paid > frame.paid.median())
    frame["returned"] = np.where(has_returned, "yes", "no")
    return frame.sort_values("returned", ignore_index=True)


def to_csv(frame, index=False, **options):
    return frame.to_csv(index=index, **options)


def to_csv_with_edits(frame, column, template):
    """Write `frame` with every 13th value of `column` formatted by `template`."""
    values = [
        template.format(value) if row % 13 == 0 else value
        for row, value in enumerate(frame[column])
    ]
    return to_csv(frame.assign(**{column: values}))


def to_csv_with_mixed_separators(frame):
    """Separate the features with semicolons, and the target with a comma."""
    lines = to_csv(frame, sep=";").splitlines()
    return "".join(",".join(line.rsplit(";", 1)) + "\n" for line in lines)


def fit_tree(frame):
    *features, target = frame.columns
    return DecisionTreeClassifier().fit(frame[features], frame[target])


# Each entry has a function that writes the file, and the separator to read it with.
VALID_VARIANTS = {
    "semicolons": (lambda frame: to_csv(frame, sep=";"), ";"),
    "BOM and CRLF": (lambda frame: "\ufeff" + to_csv(frame, lineterminator="\r\n"), ","),
    "padded strings": (lambda frame: to_csv_with_edits(frame, "town", " {} "), ","),
    "padded dates": (lambda frame: to_csv(frame, date_format=" %Y-%m-%d"), ","),
}


@pytest.mark.parametrize("variant", VALID_VARIANTS)
def test_valid_variant_gives_the_clean_model(read_csv, variant):
    write_csv, separator = VALID_VARIANTS[variant]
    frame = make_visits_frame()
    model = fit_tree(read_csv(write_csv(frame), separator))
    expected = fit_tree(frame)
    assert model.schema_ == expected.schema_
    assert_same_model(model, expected)


PAID_ERROR = "'paid'.*numbers"
# Each entry has a function that writes the file, and the expected error message.
INVALID_VARIANTS = {
    "thousands separator": (lambda frame: to_csv(frame, float_format="{:,.2f}".format), PAID_ERROR),
    "currency": (lambda frame: to_csv(frame, float_format="$%.2f"), PAID_ERROR),
    "dash as null": (lambda frame: to_csv_with_edits(frame, "items", "-"), "'items'.*numbers.*'-'"),
    "space as null": (lambda frame: to_csv_with_edits(frame, "paid", " "), PAID_ERROR),
    "formula errors": (lambda frame: to_csv_with_edits(frame, "paid", "#DIV/0!"), PAID_ERROR),
    "padded labels": (
        lambda frame: to_csv_with_edits(frame, "returned", "{} "),
        "y holds the label.*spaces",
    ),
    "empty row": (lambda frame: to_csv(frame) + ",,,,\n", "y contains.*null"),
    "title row": (lambda frame: "Visits,,,,\n" + to_csv(frame), "column.*title"),
    "repeated header": (lambda frame: to_csv(frame) + to_csv(frame), "'paid'.*repeated header"),
    "wrong separator": (to_csv_with_mixed_separators, "'paid;items;day;town'.*separator"),
}
NON_ISO_DATE_FORMATS = ["%d.%m.%Y", "%m/%d/%y", "%Y/%m/%d", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y"]


@pytest.fixture
def visits():
    return make_visits_frame(n_distinct_values=30)


@pytest.mark.parametrize("variant", INVALID_VARIANTS)
def test_invalid_variant_raises(read_csv, visits, variant):
    write_csv, message = INVALID_VARIANTS[variant]
    frame = read_csv(write_csv(visits))
    with pytest.raises(ValueError, match=message):
        fit_tree(frame)


def test_separator_directive_raises(visits):
    with pytest.raises(ValueError, match=r"'sep='.*first row"):
        fit_tree(read_with_pandas("sep=,\n" + to_csv(visits)))


def test_decimal_commas_raise(read_csv, visits):
    frame = read_csv(to_csv(visits, sep=";", decimal=","), ";")
    with pytest.raises(ValueError, match=PAID_ERROR):
        Dataset(frame)


@pytest.mark.parametrize("date_format", NON_ISO_DATE_FORMATS)
def test_non_iso_dates_raise(read_csv, visits, date_format):
    frame = read_csv(to_csv(visits, date_format=date_format))
    with pytest.raises(ValueError, match=r"'day'.*dates written as text"):
        Dataset(frame)


def test_padded_number_strings_raise(visits):
    with pytest.raises(ValueError, match=r"'items'.*numbers written as text"):
        Dataset(visits.assign(items=visits["items"].map("{:>4}".format)))
