"""Numbers and dates stored as strings are rejected, and identifier strings are categories."""

import numpy as np
import pandas as pd
import pytest

from fasttrees import Dataset

VALUE_FORMATTERS = {
    "decimal comma": lambda row: f"{row},5",
    "space as thousands separator": lambda row: f"{1 + row % 9} {row:03}.50",
    "decimal strings and spaces": lambda row: f"{row}.85" if row % 100 else " ",
    "integer strings and empty strings": lambda row: f"{row}" if row % 100 else "",
    "integers and question marks": lambda row: 300 + row if row % 100 else "?",
    "floats and question marks": lambda row: row / 4 if row % 100 else "?",
    "currency": lambda row: f"${row * 37:,}",
    "non-ISO dates": lambda row: f"{1 + row % 28}/{1 + row // 28 % 12}/2024",
}


@pytest.mark.parametrize("value_format", VALUE_FORMATTERS)
def test_unparsed_numbers_and_dates_raise_unless_listed_as_categorical(fit_reader, value_format):
    frame = pd.DataFrame({"paid": [VALUE_FORMATTERS[value_format](row) for row in range(400)]})
    signal = np.arange(400)
    with pytest.raises(ValueError, match=r"'paid'.*such as '.*'.*categorical_features"):
        fit_reader(frame, signal)
    assert fit_reader(frame, signal, categorical_features=["paid"]).schema[0].levels


@pytest.mark.parametrize("pattern", ["{:05}", "{}", "192.168.100.{}", "A{}"])
def test_identifiers_are_categories(fit_reader, pattern):
    frame = pd.DataFrame({"zip": [pattern.format(row) for row in range(400)]})
    assert len(fit_reader(frame, np.arange(400)).schema[0].levels) == 400


@pytest.mark.parametrize(
    "categories",
    [
        ["1", "2", "3"],
        ["1.0", "1.1", "2.0"],
        ["01", "02", "03", "?"],
        ["1", "2", "3", "4+"],
        ["0-9", "10-19", "20-29", "?"],
        ["50-", "55-", "60-"],
        ["4", "6", "8", "rotary"],
        ["1", "2", "3", "None"],
        ["Market 101", "Market 102", "Market 103"],
        ["20-45-77", "20-46-77", "40-45-01"],
        ["1.2.10", "1.2.11", "1.2.12"],
        ["Jan", "Feb", "Mar"],
        ["5%", "10%", "15%", "20%"],
        ["1/2/2024", "2/2/2024", "3/2/2024"],
    ],
)
def test_few_distinct_strings_are_categories(categories):
    assert Dataset({"c": categories * 5}).schema[0].levels == tuple(sorted(categories))


def test_rule_starts_above_20_distinct_values():
    prices = [f"${amount}" for amount in range(21)]
    assert Dataset({"price": prices[:20]}).schema.kinds == ["category"]
    with pytest.raises(ValueError, match=r"'price'.*'\$0'"):
        Dataset({"price": prices})


@pytest.mark.parametrize(
    "values",
    [list(map(str, range(30))), [f"2024-01-{day:02}" for day in range(1, 31)]],
    ids=["numbers", "dates"],
)
def test_rule_counts_non_null_rows_and_shows_the_offending_value(values):
    column = values * 3 + [None] * 50 + ["pending"] * 10
    with pytest.raises(ValueError, match=r"'c'.*'pending'"):
        Dataset({"c": column})
    assert Dataset({"c": [*column, "pending"]}).schema.kinds == ["category"]


def test_digit_codes_and_category_dtypes_are_not_checked():
    frame = pd.DataFrame(
        {
            "zip": [f"{code:05}" for code in range(9990, 10050)] + ["abroad"],
            "price": pd.Categorical([f"${amount}" for amount in range(61)]),
        }
    )
    assert Dataset(frame).schema.kinds == ["category", "category"]
