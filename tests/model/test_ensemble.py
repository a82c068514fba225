"""The public interface of Ensemble."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fasttrees import Ensemble, GradientBoostingClassifier
from fasttrees.model.validation import check_ensemble
from tests.helpers import fit_estimator, make_mixed_frame


def test_only_documented_members_are_public():
    names = {*dir(Ensemble), *(field.name for field in dataclasses.fields(Ensemble))}
    assert {name for name in names if not name.startswith("_")} == {
        "base",
        "compile_predictor",
        "draw",
        "encode_features",
        "from_trees",
        "is_average",
        "link",
        "predict_raw",
        "schema",
        "to_frame",
        "transform",
    }


def test_counts_and_weights_of_children_sum_to_their_parent(weighted_estimator):
    X, signal = make_mixed_frame()
    weights = 1 + np.arange(len(X)) % 4
    model = fit_estimator(weighted_estimator, X, signal, weights, n_estimators=8, bootstrap=False)
    ensemble = model.ensemble_
    check_ensemble(ensemble)
    assert len(ensemble) == len(list(ensemble))
    assert ensemble[-1].group == ensemble._n_groups - 1
    with pytest.raises(IndexError):
        ensemble[len(ensemble)]
    for tree in ensemble:
        assert tree.count[0] == len(X)
        assert tree.weight[0] == pytest.approx(weights.sum())
        is_split = tree.feature >= 0
        for totals in (tree.count, tree.weight):
            child_totals = totals[tree.left[is_split]] + totals[tree.right[is_split]]
            assert_allclose(totals[is_split], child_totals)


@pytest.mark.parametrize(("n_classes", "expected_shape"), [(2, (600,)), (3, (600, 3))])
def test_predict_raw_has_one_column_per_output(n_classes, expected_shape):
    X, signal = make_mixed_frame()
    model = GradientBoostingClassifier(n_estimators=5).fit(X, signal.astype(int) % n_classes)
    raw = model.ensemble_.predict_raw(X)
    assert raw.shape == expected_shape
    assert_array_equal(raw, model.decision_function(X))


def test_to_frame_uses_feature_names_and_categories(estimator):
    ensemble = fit_estimator(estimator, *make_mixed_frame(), n_estimators=3).ensemble_
    for backend in ("pandas", "polars", "pyarrow"):
        frame = ensemble.to_frame(backend)
        if backend != "pandas":
            frame = frame.to_pandas()
        assert_array_equal(frame[frame.tree == len(ensemble) - 1].value, ensemble[-1].value)
        assert frame.feature.isna().sum() == ensemble._n_leaves
        categories = set(np.concatenate(frame[frame.feature == "city"].levels.tolist()))
        assert set() < categories <= {"Lima", "Oslo", "Zürich", "東京"}
