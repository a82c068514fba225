"""Plots of importances, partial dependence and SHAP values."""

import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.text import Text
from numpy.testing import assert_allclose
from sklearn.inspection import PartialDependenceDisplay

import fasttrees
from fasttrees import explain, plot
from tests.derived_models import make_derived_model
from tests.helpers import fit_estimator, make_estimator, make_mixed_frame, make_regression_data
from tests.plot.helpers import render_text

# Strings that Matplotlib or HTML would interpret as markup.
FEATURE_NAME = "$x_1$ <b>"
CATEGORY = r"$\oops$"
CLASS_LABEL = "_$a$"
ASCII_CITIES = {"東京": "Rome"}  # the default font has no CJK glyphs


def test_names_are_rendered_literally(estimator):
    frame, signal = make_mixed_frame()
    frame = frame.replace({"city": {"Oslo": CATEGORY, **ASCII_CITIES}})
    frame = frame.rename(columns={"city": FEATURE_NAME})
    has_category = frame[FEATURE_NAME] == CATEGORY
    signal = signal + np.where(has_category, 9, 0)
    model = fit_estimator(estimator, frame, signal, max_features=1.0)
    tree_index = int(np.argmax([tree.feature[0] == 0 for tree in model.ensemble_]))
    for ax in (plot.importances(model), plot.shap(model, frame), plot.tree(model, tree_index)):
        assert FEATURE_NAME in render_text(ax)
    waterfall_ax = plot.shap(model, frame[has_category], row=1, max_features=2)
    assert f"{FEATURE_NAME} = {CATEGORY}" in render_text(waterfall_ax)
    for features in (FEATURE_NAME, ["day", FEATURE_NAME]):
        text = render_text(plot.partial_dependence(model, frame[:50], features, individual=True))
        assert FEATURE_NAME in text
        assert CATEGORY in text
    assert FEATURE_NAME in explain.export_text(model, tree_index)
    assert FEATURE_NAME in explain.rules(model, tree_index)[0]["rule"]
    assert CATEGORY in str(model.summary())
    assert "$x_1$ &lt;b&gt;" in model.summary()._repr_html_()


def test_class_labels_are_rendered_literally(multiclass):
    X, signal = make_regression_data()
    y = np.take([CLASS_LABEL, "b", "c"], np.digitize(signal, [-1, 1]))
    model = make_estimator(multiclass, n_estimators=3).fit(X, y)
    assert CLASS_LABEL in render_text(plot.partial_dependence(model, X, 0))
    assert CLASS_LABEL in render_text(plot.shap(model, X, output=CLASS_LABEL))
    with pytest.raises(ValueError, match="output"):
        plot.shap(model, X, output="d")


def test_first_binary_class_is_not_interpreted_as_output_index():
    X = np.arange(40.0)[:, None]
    model = fasttrees.GradientBoostingClassifier(n_estimators=2).fit(X, np.arange(40) // 20)
    with pytest.raises(ValueError, match="output must be"):
        plot.shap(model, X, output=0)


def test_bart_partial_dependence_has_credible_band():
    X, y = make_regression_data()
    model = fit_estimator(fasttrees.BARTRegressor, X, y)
    band, _ = plot.partial_dependence(model, X, 0).collections
    expected = explain.partial_dependence(model, X, 0, grid_resolution=30).band
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(expected.max())


def test_scikit_learn_display_matches_partial_dependence(estimator):
    frame, signal = make_mixed_frame()
    frame = frame[["price", "items"]].fillna(1).astype(float)
    model = fit_estimator(estimator, frame, signal)
    display = PartialDependenceDisplay.from_estimator(model, frame, ["items"])
    expected = explain.partial_dependence(model, frame, 1).average
    assert np.allclose(display.pd_results[0].average, expected)


def test_shap_package_plots_accept_explanation():
    import shap

    frame, signal = make_mixed_frame()
    frame = frame.replace({"city": ASCII_CITIES})
    model = fit_estimator(fasttrees.GradientBoostingRegressor, frame, signal)
    explanation = explain.shap_values(model, frame).to_shap()
    for plot_function, argument in (
        (shap.plots.beeswarm, explanation),
        (shap.plots.waterfall, explanation[0]),
        (shap.plots.bar, explanation),
        (shap.plots.violin, explanation),
    ):
        plt.figure()
        plot_function(argument, show=False)
        assert any("price" in text.get_text() for text in plt.gcf().findobj(Text))


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_shap_scatter_plot_accepts_strings_and_datetimes(n_outputs):
    import shap

    model, frame = make_derived_model(n_outputs)
    explanation = explain.shap_values(model, frame).to_shap()
    if n_outputs > 1:
        explanation = explanation[:, :, 0]
    _, (city_ax, time_ax) = plt.subplots(2)
    shap.plots.scatter(explanation[:, "city"], color=explanation[:, "time"], ax=city_ax, show=False)
    labels = {label.get_text() for label in city_ax.get_xticklabels()}
    assert labels == {"Lima", "Oslo", "Zürich", "missing"}
    shap.plots.scatter(explanation[:, "time"], color=explanation[:, "city"], ax=time_ax, show=False)
    assert_allclose(time_ax.get_xlim(), (1900, 2100), atol=30)


@pytest.fixture(scope="module")
def exposure_model():
    """A Poisson model with the exposure x2 and the offset x3, and its training rows."""
    X, signal = make_regression_data()
    X[:, 2] = np.exp(X[:, 2])
    model = fasttrees.GradientBoostingRegressor(
        loss="poisson", exposure=2, offset=3, n_estimators=5
    )
    return model.fit(X, np.exp(signal)), X


def test_waterfall_has_a_bar_for_the_exposure_and_the_offset(exposure_model):
    model, X = exposure_model
    titles = set()
    for row in (0, 1):
        ax = plot.shap(model, X, row=row, max_features=2)
        names = [label.get_text().split(" = ")[0] for label in ax.get_yticklabels()]
        bars = dict(zip(names, ax.patches, strict=True))
        assert bars["x2"].get_width() == pytest.approx(np.log(X[row, 2]))
        assert bars["x3"].get_width() == pytest.approx(X[row, 3])
        end = ax.patches[-1].get_x() + ax.patches[-1].get_width()
        assert end == pytest.approx(model.ensemble_.predict_raw(X)[row])
        titles.add(ax.get_title().split(" to ")[0])
    assert len(titles) == 1


def test_to_shap_attributes_the_exposure_to_its_column(exposure_model):
    model, X = exposure_model
    explanation = explain.shap_values(model, X).to_shap()
    assert_allclose(explanation.values[:, 2], np.log(X[:, 2]))
    totals = explanation.base_values + explanation.values.sum(axis=1)
    assert_allclose(totals, model.ensemble_.predict_raw(X))
    interactions = explain.shap_interactions(model, X).to_shap()
    assert_allclose(interactions.values.sum(axis=2), explanation.values, atol=1e-12)


def test_zero_exposure_has_a_beeswarm_but_no_waterfall(exposure_model):
    model, X = exposure_model
    X = X * [1, 1, 0, 1]
    assert "x2" in render_text(plot.shap(model, X))
    with pytest.raises(ValueError, match="exposure of the row is 0"):
        plot.shap(model, X, row=0)


def test_plots_name_the_sources_of_derived_inputs():
    model, frame = make_derived_model(n_rounds=3)
    diagram_text = " ".join(render_text(plot.tree(model, index)) for index in range(3))
    assert "(city, shop) " in diagram_text
    assert "(time) <= " in diagram_text
    for ax in (plot.importances(model), plot.shap(model, frame)):
        assert {label.get_text() for label in ax.get_yticklabels()} == set(frame)


def test_ignored_column_keeps_its_index_with_no_effect():
    frame, signal = make_mixed_frame()
    frame = frame.replace({"city": ASCII_CITIES})
    indexed_frame = frame.reset_index(names="Unnamed: 0")
    model = fit_estimator(fasttrees.GradientBoostingRegressor, indexed_frame, signal)
    explanation = explain.shap_values(model, frame)
    assert explanation.feature_names == list(indexed_frame)
    assert not explanation.values[:, 0].any()
    assert explanation.to_shap().data.shape == indexed_frame.shape
    assert explain.partial_dependence(model, frame, 2).feature_names == ["price"]
    for ax in (plot.importances(model), plot.shap(model, frame), plot.shap(model, frame, row=0)):
        assert "price" in render_text(ax)


def test_permutation_importances_are_sorted_bars():
    X, y = make_regression_data()
    model = fit_estimator(fasttrees.RandomForestRegressor, X, y)
    ax = plot.permutation_importances(model, X, y, max_features=3)
    expected = np.sort(model.oob_importances(X, y).importances_mean)[-3:]
    assert_allclose([bar.get_width() for bar in ax.patches], expected)
    assert "mean squared error" in ax.get_xlabel()
    assert ax.get_title() == "top 3 of 4 features"
