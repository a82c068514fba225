"""Dataset.from_batches gives the Dataset of the concatenated batches."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from fasttrees import Dataset, GradientBoostingRegressor
from tests.data.readers import assert_same_dataset
from tests.helpers import make_mixed_frame, make_regression_data


def make_batch_slices(rng, n_rows):
    """Return slices of random lengths that cover `n_rows`, including lengths 0 and 1."""
    bounds = np.sort(np.r_[0, rng.integers(0, n_rows, 4), 1, 1, n_rows])
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.sampled_from([pd.DataFrame, pl.from_pandas, pa.table]))
def test_frame_batches_of_any_size(seed, convert):
    rng = np.random.default_rng(seed)
    frame, y = make_mixed_frame(3000)
    frame["zip"] = [f"z{code}" for code in np.sort(rng.zipf(1.2, 3000) % 900)]
    frame["mostly_missing"] = np.where(np.arange(3000) > 2900, rng.normal(size=3000), np.nan)
    weights = rng.integers(0, 3, 3000) if seed % 2 else np.ones(3000)
    slices = make_batch_slices(rng, 3000)
    params = {"categorical_features": ["items"], "exact_columns": ["price"], "max_bins": 40}

    def iter_batches():
        for rows in slices:
            yield convert(frame[rows].reset_index(drop=True)), y[rows], weights[rows]

    with pytest.MonkeyPatch.context() as patch:
        subsample_size = rng.choice([100, 10_000])
        patch.setattr("fasttrees.data.binning.fit_bin_mapper.SUBSAMPLE_SIZE", subsample_size)
        expected = Dataset(frame, y, sample_weight=weights, **params)
        assert_same_dataset(Dataset.from_batches(iter_batches, **params), expected)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_matrix_batches_with_rare_values_outside_the_subsample(convert):
    X, y = make_regression_data(100_000)
    X[:, 1] = X[:, 1].round()
    X[:, 2] = X[:, 2].clip(1) - 1
    X[77_777] = 1e9
    slices = make_batch_slices(np.random.default_rng(0), len(X))
    dataset = Dataset.from_batches(lambda: ((convert(X[rows]), y[rows]) for rows in slices))
    assert_same_dataset(dataset, Dataset(X, y))
    dataset = Dataset.from_batches(lambda: (convert(X[rows]) for rows in slices), max_bins=300)
    assert_same_dataset(dataset, Dataset(X, max_bins=300))


def test_ordered_categories_are_merged_across_batches():
    batches = [
        pd.DataFrame({"size": pd.Categorical(order, order, ordered=True)})
        for order in (["S", "L"], ["S", "M", "L"], ["L", "M"])
    ]
    assert Dataset.from_batches(lambda: batches[:2]).schema.levels == {"size": ("S", "M", "L")}
    with pytest.raises(ValueError, match=r"'size'.*order"):
        Dataset.from_batches(lambda: batches)


def test_exhausted_iterator_raises():
    iterator = iter([make_regression_data()])
    with pytest.raises(ValueError, match="later pass gave 0 rows"):
        Dataset.from_batches(lambda: iterator)


def test_batch_that_changes_between_passes_raises():
    X, y = make_regression_data()
    pass_counter = itertools.count()

    def make_batches():
        changed = np.where(X.max() == X, X + next(pass_counter), X)
        return [(X, y), (changed, y)]

    with pytest.raises(ValueError, match="Batch 2: It holds different rows"):
        Dataset.from_batches(make_batches)


def test_make_iterator_must_be_callable():
    with pytest.raises(TypeError, match="function"):
        Dataset.from_batches([make_regression_data()])


@pytest.mark.parametrize(
    ("second_batch", "message"),
    [
        ({"y": [1], "b": [1]}, "Batch 2: It lacks the column 'a'"),
        ({"y": [1], "a": [1], "b": [1]}, "column 'b', which the first lacks"),
        ({"y": [1], "a": ["one"]}, "Batch 2: Cannot read column 'a'"),
        (np.ones((1, 1)), "no names"),
    ],
)
def test_inconsistent_columns_raise(second_batch, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_batches(lambda: [{"a": [1], "y": [2]}, second_batch], target="y")


@pytest.mark.slow
def test_peak_memory_is_below_half_of_the_unbinned_size():
    X, y = make_regression_data(50_000, 20)
    n_batches = 20
    # Load the kernels first, so that compilation is not traced.
    GradientBoostingRegressor(n_estimators=1).fit(Dataset.from_batches(lambda: [(X, y)] * 2))
    tracemalloc.start()
    dataset = Dataset.from_batches(lambda: ((X + shift, y) for shift in range(n_batches)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert dataset.shape == (10**6, 20)
    assert peak_bytes < 0.5 * n_batches * X.nbytes
