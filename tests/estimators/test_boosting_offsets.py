"""The exposure and offset columns of boosting."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.model_selection import GridSearchCV

from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor
from tests.helpers import (
    assert_same_model,
    make_deterministic_booster,
    make_regression_data,
)


def make_claims_data(n_rows=20_000):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"years": rng.lognormal(size=n_rows), "age": rng.random(n_rows)})
    rate = 0.1 + 0.4 * (X.age > 0.5)
    return X, rng.poisson(rate * X.years), rate


def test_exposure_multiplies_the_rate_and_is_no_feature():
    X, y, rate = make_claims_data()
    model = GradientBoostingRegressor(loss="poisson", exposure="years").fit(X, y)
    per_year = model.predict(X.assign(years=1))
    assert np.abs(per_year - rate).mean() < 0.03  # of rates that are 0.4 apart
    assert_allclose(model.predict(X), per_year * X.years)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.01)
    assert model.predict({"years": 0, "age": 0.7}) == 0
    assert model.feature_importances_.tolist() == [0, 1]
    offset_model = GradientBoostingRegressor(loss="poisson", offset=0).fit(
        X.assign(years=np.log(X.years)), y
    )
    assert_same_model(offset_model, model)


def test_searches_score_with_the_exposure():
    X, y, rate = make_claims_data()
    model = GradientBoostingRegressor(loss="poisson", exposure="years")
    search = GridSearchCV(model, {"n_estimators": [1, 40]}, scoring="neg_mean_poisson_deviance")
    best = metrics.mean_poisson_deviance(y, rate * X.years)
    assert -search.fit(X, y).best_score_ == pytest.approx(best, rel=0.01)


def test_dataset_stores_the_exposure_in_exact_columns():
    X, y, _ = make_claims_data(3000)
    model = GradientBoostingRegressor(loss="poisson", exposure="years", n_estimators=9)
    expected, dataset = model.fit(X, y).predict(X), Dataset(X, y, exact_columns=["years"])
    assert_array_equal(model.fit(dataset).predict(dataset[::2]), expected[::2])
    for use in (model.fit, model.predict):
        with pytest.raises(ValueError, match=r"exact_columns=\['years'\]"):
            use(Dataset(X, y))


def test_an_offset_is_added_to_the_raw_score():
    X, y = make_regression_data(3000)
    prior = np.random.default_rng(1).normal(2, 3, 3000)
    model = make_deterministic_booster(GradientBoostingRegressor, offset=4).fit(
        np.c_[X, prior], y + prior
    )
    expected = make_deterministic_booster(GradientBoostingRegressor).fit(X, y).predict(X) + prior
    assert_allclose(model.predict(np.c_[X, prior]), expected, atol=1e-4)
    labels = np.random.default_rng(2).logistic(size=3000) < prior - 1
    classifier = GradientBoostingClassifier(offset=4).fit(np.c_[X, prior], labels)
    assert np.abs(classifier.decision_function(np.c_[X, prior]) - (prior - 1)).mean() < 0.2
    assert GradientBoostingRegressor(offset=0).fit(prior[:, None], prior + 1).predict(
        [[5]]
    ) == pytest.approx(6)
    with pytest.raises(ValueError, match="two classes"):
        GradientBoostingClassifier(offset=0).fit(X, np.arange(3000) % 3)
