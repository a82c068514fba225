"""Diagram of one tree."""

import itertools

import numpy as np
import pytest
from matplotlib import pyplot as plt

import fasttrees
from fasttrees import plot
from tests.helpers import fit_estimator, make_regression_data
from tests.plot.helpers import render_text


@pytest.mark.parametrize("is_new_figure", [True, False])
def test_deep_tree_is_truncated_and_boxes_do_not_overlap(is_new_figure):
    X, y = make_regression_data(3000)
    X[:, 3] = np.arange(3000) % 40
    model = fasttrees.DecisionTreeRegressor(categorical_features=[3]).fit(X, y + 5 * (X[:, 3] % 2))
    input_ax = None if is_new_figure else plt.subplots()[1]
    ax = plot.tree(model, max_depth=4, ax=input_ax)
    assert is_new_figure or ax is input_ax
    rendered_text = render_text(ax)
    assert "more splits" in rendered_text
    assert "more}" in rendered_text
    patches = [text.get_bbox_patch() for text in ax.texts]
    boxes = [patch.get_window_extent() for patch in patches if patch is not None]
    assert len(boxes) == 31
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    for box in boxes:
        assert ax.figure.bbox.contains(*box.min)
        assert ax.figure.bbox.contains(*box.max)


def test_small_deep_tree_is_drawn_whole_with_leaves_colored_by_class():
    X = np.repeat(np.arange(9.0), 2 ** np.arange(9))[:, None]
    model = fasttrees.DecisionTreeClassifier().fit(
        X, np.take(["a", "b", "c"], np.int64(X[:, 0] % 3))
    )
    assert model.get_depth() > 3
    ax = plot.tree(model)
    rendered_text = render_text(ax)
    assert "more splits" not in rendered_text
    assert "missing" not in rendered_text
    leaves = [text for text in ax.texts if text.get_text().startswith("'")]
    pairs = {(leaf.get_text()[1], leaf.get_bbox_patch().get_facecolor()) for leaf in leaves}
    assert len(leaves) == 9
    assert len(pairs) == len({color for _, color in pairs}) == 3
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts[:17]]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert "more splits" in render_text(plot.tree(model, max_depth=3))


def test_single_leaf_is_drawn(estimator):
    model = fit_estimator(estimator, np.zeros((40, 1)), np.arange(40.0), n_estimators=2)
    assert len(plot.tree(model).texts) == 1
