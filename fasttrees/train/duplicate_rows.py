"""Detection of rows that are copies of each other, which validation must not separate.

Rows also coincide by chance if the features have few distinct values. Those are independent
observations, and grouping them would hide each combination of values from the model that is
validated on it. Copies differ in two ways: the frequencies of their feature values make a
coincidence improbable, and their targets mostly agree.

Hashing finds candidate pairs, as arrays of shape (2, n_pairs). Near copies may differ by a little
in every column, and by anything in one, such as a row number.
"""

import functools

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from fasttrees.data.binning.binned_matrix import SparseBinnedMatrix
from fasttrees.train.training_data import TrainingData
from fasttrees.utils.typing import Float32Array, Float64Array, Int64Array, UInt8Array

MAX_COMPARED_COLUMNS = 64
MAX_COMPARED_SPARSE_COLUMNS = 512
SAMPLE_SIZE = 2048  # of the rows for bin frequencies, and of the pairs that decide for all
MIN_COPY_FRACTION = 0.005  # of the rows; fewer copies do not change the validation score
MAX_COINCIDENCES = 0.1  # expected of a row with all others, if the features were independent
MIN_COINCIDENCE_RATIO = 10.0
MAX_RELATIVE_DISAGREEMENT = 0.5  # of the targets of copies, over that of random pairs
MAX_NEAR_COPY_ROWS = 200_000  # in a larger table, only exact copies are worth the time
MAX_NEAR_COPY_DISTANCE = 0.01  # mean over the columns, as a fraction of their bins
NEIGHBOUR_DISTANCE = 0.04
MIN_NEAR_COPY_RATIO = 3  # of the pairs within the first distance to the others within the second
N_COARSE_BINS = 8
N_COARSE_HASHES = 4  # each omits this fraction of the columns, and shifts the coarse bins
MIN_IDENTIFIER_BINS = 200

BoolArray = NDArray[np.bool_]


def _find_equal_pairs(hashes: Int64Array) -> Int64Array:
    """Return pairs that chain together each set of equal `hashes`."""
    sorted_hashes = np.sort(hashes)  # much faster than argsort, and usually sufficient
    positions = np.flatnonzero(sorted_hashes[1:] == sorted_hashes[:-1])
    if len(positions) < MIN_COPY_FRACTION * len(hashes):
        return np.zeros((2, 0), np.int64)
    return np.argsort(hashes, kind="stable")[[positions, positions + 1]]


class _CopyFinder:
    def __init__(self, data: TrainingData) -> None:
        self._data = data
        self._n_rows = len(data.y)
        self._y = data.y.reshape(self._n_rows, -1)
        random_state = np.random.RandomState(0)
        self._multipliers = random_state.randint(2**62, size=data.bins.shape[0], dtype=np.int64)
        self._random_pairs = random_state.randint(self._n_rows, size=(2, SAMPLE_SIZE))
        self._columns = slice(0, None, -(-data.bins.shape[0] // MAX_COMPARED_COLUMNS))

    @functools.cached_property
    def _sample_bins(self) -> UInt8Array:
        return self._get_bins(self._random_pairs[0])

    @functools.cached_property
    def _bin_ranges(self) -> Float32Array:
        return np.maximum(self._sample_bins.max(axis=1, keepdims=True), 1).astype(np.float32)

    def _get_bins(self, rows: Int64Array) -> UInt8Array:
        """Return the bins of `rows` in the compared columns, with shape (n_columns, len(rows))."""
        bins = self._data.bins
        if isinstance(bins, SparseBinnedMatrix):
            sizes = np.bincount(bins.matrix.indices, minlength=bins.shape[0])
            columns = np.argsort(-sizes, kind="stable")[:MAX_COMPARED_SPARSE_COLUMNS]
            return bins.matrix[rows][:, columns].T.toarray()
        return np.asarray(bins[self._columns][:, rows])

    def _hash_rows(self) -> Int64Array:
        """Return a random linear function of each row's bins, which overflows harmlessly."""
        bins = self._data.bins
        if isinstance(bins, SparseBinnedMatrix):
            return (bins.matrix @ self._multipliers)[: self._n_rows]
        compared_bins = bins[self._columns, : self._n_rows]
        return np.asarray(np.einsum("c,cr->r", self._multipliers[self._columns], compared_bins))

    def _compute_disagreements(self, pairs: Int64Array) -> BoolArray:
        return (self._y[pairs[0]] != self._y[pairs[1]]).any(axis=1)

    def _measure_gaps(self, pairs: Int64Array) -> tuple[Float32Array, Float32Array]:
        """Return the bin differences by column and pair, and each pair's distance.

        The distance is the mean relative difference, without the one that may be an identifier's.
        """
        gaps = np.abs(self._get_bins(pairs[0]).astype(np.float32) - self._get_bins(pairs[1]))
        relative_gaps = gaps / self._bin_ranges
        largest = relative_gaps.max(0, where=self._bin_ranges >= MIN_IDENTIFIER_BINS, initial=0)
        return gaps, (relative_gaps.sum(axis=0) - largest) / max(len(gaps) - 1, 1)

    def _count_coincidences(
        self, pairs: Int64Array, n_distinct: int, is_exact: bool
    ) -> Float64Array:
        """Return how many rows independent features would put as close to each pair."""
        first_bins = self._get_bins(pairs[0])
        gaps = np.zeros((len(first_bins), 1), np.float32)
        log_coincidences = np.full(pairs.shape[1], np.log(n_distinct))
        if not is_exact:
            gaps, distances = self._measure_gaps(pairs)
            # Any column could have been the one that differs, and any other as close as these.
            gaps = np.maximum(gaps, np.round(2 * distances * self._bin_ranges))
            log_coincidences += np.log(len(gaps))
        for first, gap, sample in zip(
            first_bins, gaps.astype(np.int64), self._sample_bins, strict=True
        ):
            cumulative = np.append(0, np.bincount(sample, minlength=256).cumsum())
            high = cumulative[np.minimum(first + gap + 1, 256)]
            low = cumulative[np.maximum(first - gap, 0)]
            log_coincidences += np.log((high - low + 1) / (SAMPLE_SIZE + 1))
        return np.exp(log_coincidences)

    def _select_copies(self, pairs: Int64Array, n_distinct: int, is_exact: bool) -> Int64Array:
        """Return the improbable `pairs`, if their targets agree much more than random ones."""
        no_pairs = pairs[:, :0]
        if not pairs.size:
            return no_pairs
        # One pair of each chain, so that a large set, such as the empty rows, counts once.
        chain_starts = pairs[:, np.append(True, pairs[0, 1:] != pairs[1, :-1])]
        sample = chain_starts[:, :: 1 + chain_starts.shape[1] // SAMPLE_SIZE]
        sample = sample[
            :, self._count_coincidences(sample, n_distinct, is_exact) < MAX_COINCIDENCES
        ]
        random_disagreement = self._compute_disagreements(self._random_pairs).mean()
        max_disagreements = MAX_RELATIVE_DISAGREEMENT * random_disagreement * sample.shape[1]
        if not self._compute_disagreements(sample).sum() < max_disagreements:
            return no_pairs
        coincidences = self._count_coincidences(pairs, n_distinct, is_exact)
        is_copy = coincidences < MAX_COINCIDENCES
        # Among many rows, some improbable coincidences do occur.
        coincidence_fraction = np.median(coincidences[is_copy])
        min_fraction = max(MIN_COPY_FRACTION, MIN_COINCIDENCE_RATIO * coincidence_fraction)
        copy_fraction = len(np.unique(pairs[:, is_copy])) / self._n_rows
        return pairs[:, is_copy] if copy_fraction >= min_fraction else no_pairs

    def _find_near_pairs(self, exact_hashes: Int64Array) -> Int64Array:
        """Return close pairs of distinct rows, among those that share most coarse bins."""
        bins = self._get_bins(np.arange(self._n_rows))
        widths = np.maximum(bins.max(axis=1, keepdims=True) // N_COARSE_BINS, 1).astype(np.uint16)
        candidates = []
        for index in range(N_COARSE_HASHES):
            coarse_bins = (bins + widths * index // N_COARSE_HASHES) // widths
            multipliers = self._multipliers[: len(bins)].copy()
            multipliers[index::N_COARSE_HASHES] = 0
            candidates.append(_find_equal_pairs(np.einsum("c,cr->r", multipliers, coarse_bins)))
        pairs = np.hstack(candidates)
        pairs = pairs[:, exact_hashes[pairs[0]] != exact_hashes[pairs[1]]]
        # Correlated features give natural neighbours, but those grow in number with the distance.
        # Copies stand apart from them.
        _, distances = self._measure_gaps(pairs[:, :: 1 + pairs.shape[1] // SAMPLE_SIZE])
        n_near = np.count_nonzero(distances <= MAX_NEAR_COPY_DISTANCE)
        n_neighbours = np.count_nonzero(distances <= NEIGHBOUR_DISTANCE) - n_near
        if n_near <= MIN_NEAR_COPY_RATIO * n_neighbours:
            return pairs[:, :0]
        return pairs[:, self._measure_gaps(pairs)[1] <= MAX_NEAR_COPY_DISTANCE]

    def find_copies(self) -> Int64Array:
        hashes = self._hash_rows()
        pairs = _find_equal_pairs(hashes)
        n_distinct = self._n_rows - pairs.shape[1]
        copies = self._select_copies(pairs, n_distinct, is_exact=True)
        if self._n_rows > MAX_NEAR_COPY_ROWS or isinstance(self._data.bins, SparseBinnedMatrix):
            return copies
        near_copies = self._select_copies(self._find_near_pairs(hashes), n_distinct, is_exact=False)
        return np.hstack([copies, near_copies])


def group_duplicate_rows(data: TrainingData) -> Int64Array | None:
    """Return `data.groups`, if any, merged so that copies of a row have the same group.

    Return None if there are no copies, or if only one group would remain.
    """
    pairs = _CopyFinder(data).find_copies()
    if not pairs.size:
        return None
    groups = np.arange(len(data.y)) if data.groups is None else data.groups
    n_groups = groups.max() + 1
    graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(groups[pairs])), (n_groups, n_groups))
    n_components, components = csgraph.connected_components(graph, directed=False)
    return components[groups].astype(np.int64) if n_components > 1 else None
