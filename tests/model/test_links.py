"""Inverse link functions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fasttrees.model.links import LINKS, LOGISTIC, SOFTMAX, compute_class_probabilities, get_link

RAW = np.random.default_rng(0).normal(size=(37, 3))
EXPECTED_BY_TRANSFORM = {
    "identity": RAW,
    "chance": RAW,
    "logistic": 1 / (1 + np.exp(-RAW)),
    "softmax": np.exp(RAW) / np.exp(RAW).sum(axis=1, keepdims=True),
    "probit": stats.norm.cdf(RAW),
    "exp": np.exp(RAW),
    "sorted": np.sort(RAW, axis=1),
}


@pytest.mark.parametrize("transform", LINKS)
def test_link_matches_its_formula(transform):
    assert_allclose(get_link(transform)(RAW), EXPECTED_BY_TRANSFORM[transform], rtol=1e-12)


@pytest.mark.parametrize("transform", LINKS)
def test_pickling_preserves_link_identity(transform):
    assert pickle.loads(pickle.dumps(get_link(transform))) is get_link(transform)


@pytest.mark.bounds_checked
def test_class_probabilities_match_the_link():
    assert_allclose(compute_class_probabilities(SOFTMAX, RAW), SOFTMAX(RAW), rtol=1e-12)
    assert_allclose(compute_class_probabilities(LOGISTIC, RAW), LOGISTIC(RAW), rtol=1e-12)
    log_odds = RAW[:, :1].copy()
    expected = np.hstack([LOGISTIC(-log_odds), LOGISTIC(log_odds)])
    assert_allclose(compute_class_probabilities(LOGISTIC, log_odds), expected, rtol=1e-12)
