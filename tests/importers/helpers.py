"""Data and assertions for the tests of imported and exported models."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier

from fasttrees import import_model
from tests.helpers import make_class_labels

N_ROWS = 600


def make_frame(seed=0, n_categories=12, n_rows=N_ROWS):
    """Return a frame with zeros, missing values and pandas categories, and a positive signal."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(-1, n_categories, n_rows)  # -1 is missing
    sizes = rng.integers(0, 3, n_rows)
    amounts = rng.normal(size=n_rows) * (rng.random(n_rows) < 0.7)
    frame = pd.DataFrame(
        {
            "amount": amounts,
            "city": pd.Categorical.from_codes(codes, [f"c{code}" for code in range(n_categories)]),
            "gap": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
            "size": pd.Categorical.from_codes(sizes, [300, 5, 7]),
        }
    )
    effects = rng.normal(size=n_categories + 1)
    signal = effects[codes] + np.sign(amounts) + frame["gap"].fillna(1.5).to_numpy() + (sizes == 1)
    return frame, np.exp(0.3 * signal)


def make_numeric_data(seed=0):
    """Return `make_frame` as an array with category codes."""
    frame, signal = make_frame(seed)
    for name in ("city", "size"):
        frame[name] = frame[name].cat.codes.replace(-1, np.nan)
    return frame.to_numpy(float), signal


def make_targets(signal, n_classes):
    """Return `signal` if `n_classes` is None, and otherwise class indices."""
    return signal if n_classes is None else make_class_labels(signal, n_classes)


def add_boundary_rows(X, ensemble, with_missing=True):
    """Return `X` followed by copies of its rows with values at and next to each threshold."""
    rng = np.random.default_rng(0)
    trees = ensemble._trees
    is_frame = isinstance(X, pd.DataFrame)
    parts = [X]
    for index, feature in enumerate(ensemble.schema):
        if feature.kind != "number":
            continue
        thresholds = np.unique(trees.threshold[trees.feature == index])
        values = np.append(thresholds[np.abs(thresholds) < 1e30], 0.0)
        values = np.concatenate([values, values.astype(np.float32)])
        values = np.concatenate([values, np.nextafter(values, -1e30), np.nextafter(values, 1e30)])
        values = np.append(values, [np.nan] * 5 * with_missing)
        rows = rng.integers(len(X), size=len(values))
        if is_frame:
            parts.append(X.iloc[rows].assign(**{X.columns[index]: values}))
        else:
            parts.append(X[rows])
            parts[-1][:, index] = values
    return pd.concat(parts) if is_frame else np.concatenate(parts)


def count_rejected_mutations(content, X, n_mutations=150):
    """Import `content` with one random byte changed. Each result must predict or be rejected."""
    rng = np.random.default_rng(0)
    n_rejected = 0
    for _ in range(n_mutations):
        mutated = bytearray(content)
        mutated[rng.integers(len(content))] = rng.choice(list(b"0019-e \n\xff"))
        try:
            import_model(mutated).predict(X)
        except ValueError:
            n_rejected += 1
    return n_rejected


def assert_same_predictions(imported, source, X, tolerance=1e-12, with_missing=True):
    """Compare two estimators on `X` and at the thresholds."""
    X = add_boundary_rows(X, imported.ensemble_, with_missing)
    method = "predict_proba" if is_classifier(source) else "predict"
    expected = getattr(source, method)(X)
    assert_allclose(getattr(imported, method)(X), expected, rtol=tolerance, atol=tolerance)
    if is_classifier(source):
        assert_array_equal(imported.classes_, source.classes_)
