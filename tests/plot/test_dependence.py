"""Axes, rugs and labels of partial dependence plots."""

import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose

from fasttrees import DecisionTreeRegressor, plot
from tests.plot.helpers import render_text


@pytest.fixture(scope="module")
def model_and_frame():
    rng = np.random.default_rng(0)
    codes = np.arange(300) % 50
    frame = pd.DataFrame(
        {
            "shop": [f"shop number {code}" for code in codes],
            "age": rng.uniform(20, 60, 300),
            "income": rng.lognormal(0, 3, 300),
            "claim": rng.lognormal(7, 2, 300) * (codes < 10),
            "constant": 1.0,
        }
    )
    return DecisionTreeRegressor().fit(frame, codes + frame["age"]), frame


@pytest.mark.parametrize(
    ("name", "scale"), [("age", "linear"), ("income", "log"), ("claim", "symlog")]
)
def test_curve_and_rug_cover_the_whole_range(model_and_frame, name, scale):
    model, frame = model_and_frame
    ax = plot.partial_dependence(model, frame, name)
    expected = [frame[name].min(), frame[name].max()]
    assert_allclose(ax.lines[0].get_xdata()[[0, -1]], expected)
    (rug,) = ax.collections
    assert_allclose(np.array(rug.get_segments())[[0, -1], 0, 0], expected)
    assert ax.get_xscale() == scale


@pytest.mark.parametrize("features", ["shop", ["age", "shop"]])
@pytest.mark.parametrize("is_new_figure", [True, False])
def test_many_categories_are_counted_and_do_not_overlap(model_and_frame, features, is_new_figure):
    input_ax = None if is_new_figure else plt.subplots()[1]
    ax = plot.partial_dependence(*model_and_frame, features, ax=input_ax)
    assert "shop: 20 of 50 categories left out" in render_text(ax)
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 30
    assert not any(first.overlaps(second) for first, second in itertools.pairwise(boxes))


def test_categories_are_sorted_by_response(model_and_frame):
    custom_values = {"shop": ["shop number 49", "shop number 0"]}
    ax = plot.partial_dependence(*model_and_frame, "shop", custom_values=custom_values)
    assert [label.get_text() for label in ax.get_xticklabels()] == custom_values["shop"][::-1]
    assert np.diff(ax.lines[0].get_ydata()) > 0


def test_custom_numbers_are_sorted_and_must_be_finite(model_and_frame):
    ax = plot.partial_dependence(*model_and_frame, "age", custom_values={"age": [50, 0, 30]})
    assert ax.lines[0].get_xdata().tolist() == [0, 30, 50]
    with pytest.raises(ValueError, match="cannot be plotted"):
        plot.partial_dependence(*model_and_frame, "age", custom_values={"age": [1, np.nan]})


def test_constant_feature_is_visible(model_and_frame):
    assert plot.partial_dependence(*model_and_frame, "constant").lines[0].get_marker() == "o"
    assert plot.partial_dependence(*model_and_frame, ["constant", "age"]).get_xlim() == (0.5, 1.5)
