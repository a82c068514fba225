"""Gradient-based row sampling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fasttrees.kernels.boosting.row_sampling import (
    fit_sampling_coefficients,
    sample_rows_by_gradient,
    select_probe_rows,
)
from fasttrees.kernels.common.memory import pack_row_mask
from fasttrees.kernels.runtime import SINGLE_THREAD

pytestmark = pytest.mark.bounds_checked


@pytest.mark.parametrize("fraction", [0.02, 0.1, 0.7])
def test_gradient_sampling_is_unbiased_and_has_the_requested_fraction(fraction):
    rng, n_rows = np.random.default_rng(0), 25_600
    pairs = np.c_[rng.standard_t(3, n_rows) + 1, rng.random(n_rows)].astype(np.float32)
    eligible, reweighted = pack_row_mask(np.arange(n_rows) % 5 > 0), np.empty_like(pairs)
    in_bag, sums, sample_counts = np.empty_like(eligible), [], np.zeros(n_rows)
    probe_rows = select_probe_rows(eligible)
    coefficients = fit_sampling_coefficients(
        pairs.ravel(), eligible, fraction, probe_rows.stop, probe_rows.step
    )
    for seed in rng.integers(2**62, size=200).tolist():
        sample_rows_by_gradient(
            SINGLE_THREAD,
            pairs.ravel(),
            eligible,
            coefficients,
            seed,
            0,
            in_bag,
            reweighted.ravel(),
        )
        rows = np.unpackbits(in_bag.view(np.uint8), bitorder="little") > 0
        sums, sample_counts = [*sums, reweighted[rows].sum(axis=0)], sample_counts + rows
    assert_allclose(np.mean(sums, axis=0), pairs[np.arange(n_rows) % 5 > 0].sum(axis=0), rtol=0.01)
    assert sample_counts.sum() / 200 == pytest.approx(fraction * 0.8 * n_rows, rel=0.03)
    assert not sample_counts[::5].any()
    assert np.corrcoef(sample_counts, np.abs(pairs[:, 0]))[0, 1] > 0.2
