"""The data partition: the rows of each leaf, and the step that splits a leaf.

Row indices are never reordered. Rows are grouped into words of 64 and words into blocks, and each
block is partitioned independently. Within a block, a leaf is a list of (word, mask) entries, in
which bit k of the mask is row k of the word. Words without rows of the leaf have no entry, so a
split visits at most as many entries as the leaf has rows.

The example uses words of 4 rows, with the first row as the leftmost bit. Leaf 0 has the six rows
0, 1, 3, 6, 9 and 10, and is split at bin <= 2. The rows of the smaller child move to a new leaf,
and the larger child keeps its parent's leaf index. On a tie, as here, the left child moves.

                          word 0     word 1     word 2
    row                  0 1 2 3    4 5 6 7    8 9 10 11
    bin                  5 2 1 1    7 3 2 6    1 4  9  8
    mask of leaf 0       1 1 0 1    0 0 1 0    0 1  1  0

Step 1. One vector compare per entry tests all bins of its word, whichever leaf they belong to:

    matches = bin <= 2   0 1 1 1    0 0 1 0    1 0  0  0
    matches & mask       0 1 0 1    0 0 1 0    0 0  0  0     moved: rows 1, 3, 6

Step 2. The moved bits are cleared, and both lists drop their empty entries:

    mask ^ moved         1 0 0 0    0 0 0 0    0 1  1  0     kept: rows 0, 9, 10

    kept, in place       (0, 1000) (2, 0110)
    moved, in scratch    (0, 0101) (1, 0010)

Step 3. The moved entries are copied to the span of the new leaf. If a tree has at most 64 leaves,
leaf k has a fixed span at k * words_per_block. Otherwise a leaf reserves one entry per row, and
the new leaf starts after the 3 entries reserved for the kept rows:

    entry      0      1      2      3      4      5
    words      0      2      -      0      1      -
    masks     1000   0110    -     0101   0010    -
              leaf 0                leaf 1
              START=0, LENGTH=2     START=3, LENGTH=2
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fasttrees.kernels.common.memory import ROWS_PER_WORD, allocate_aligned_zeros
from fasttrees.kernels.common.simd import (
    count_bits,
    count_trailing_zeros,
    get_item,
    load,
    make_lane_indices,
    pack_mask,
    prefetch,
    set_item,
    store,
    unpack_mask,
    where,
)
from fasttrees.kernels.runtime import inline, subroutine
from fasttrees.utils.typing import Int64Array, UInt8Array

MAX_BLOCK_WORDS = 1024
PREFETCH_DISTANCE = 24  # rows or entries between a prefetch and the use of its data
START, LENGTH = range(2)  # the last axis of DataPartition.spans

RowIndexArray = NDArray[np.uint32]


class DataPartition(NamedTuple):
    """The rows of each leaf, and one set of scratch buffers per worker."""

    masks: Int64Array  # (n_blocks, n_entries)
    words: NDArray[np.uint16]  # (n_blocks, n_entries) word indices relative to the block
    spans: NDArray[np.int32]  # (n_blocks, max_leaves, 2) START and LENGTH of each leaf's entries
    words_per_block: int
    in_bag: Int64Array  # (n_words,) bitmask of the rows in histograms; all rows are partitioned
    scratch: Int64Array  # (n_workers, 2 * words_per_block) masks and words of moved entries
    row_indices: RowIndexArray  # (n_workers, rows per block + padding) from list_in_bag_rows
    leaf_indices: UInt8Array  # (n_workers, rows per block) from write_leaf_indices


def allocate_partition(
    in_bag: Int64Array, words_per_block: int, max_leaves: int, n_workers: int
) -> DataPartition:
    n_blocks = -(-len(in_bag) // words_per_block)
    n_entries = min(max_leaves, ROWS_PER_WORD) * words_per_block
    block_rows = words_per_block * ROWS_PER_WORD
    return DataPartition(
        masks=np.empty((n_blocks, n_entries), np.int64),
        words=np.empty((n_blocks, n_entries), np.uint16),
        spans=np.empty((n_blocks, max_leaves, 2), np.int32),
        words_per_block=words_per_block,
        in_bag=in_bag,
        scratch=allocate_aligned_zeros((n_workers, 2 * words_per_block), np.int64),
        row_indices=allocate_aligned_zeros((n_workers, block_rows + ROWS_PER_WORD), np.uint32),
        leaf_indices=allocate_aligned_zeros((n_workers, block_rows), np.uint8),
    )


@inline
def _count_block_words(partition: DataPartition, block: int) -> int:
    return min(partition.words_per_block, len(partition.in_bag) - block * partition.words_per_block)


@inline
def reset_block(partition: DataPartition, block: int) -> None:
    """Assign every row of `block` to leaf 0."""
    n_words = _count_block_words(partition, block)
    masks = partition.masks[block]
    words = partition.words[block]
    for word in range(n_words):
        set_item(masks, word, -1)
        set_item(words, word, word)
    partition.spans[block, 0, START] = 0
    partition.spans[block, 0, LENGTH] = n_words


@subroutine
def partition_leaf(
    partition: DataPartition,
    worker: int,
    block: int,
    leaf: int,
    new_leaf: int,
    bins: UInt8Array,
    bin_ranges: UInt8Array,
) -> None:
    """Move the rows of `leaf` in `block` whose bin is in one of `bin_ranges` to `new_leaf`.

    `bins` is the split column, and `bin_ranges` holds the pairs from `write_bin_ranges`. The module
    docstring illustrates the three steps.
    """
    start = partition.spans[block, leaf, START]
    length = partition.spans[block, leaf, LENGTH]
    masks = partition.masks[block, start:]
    words = partition.words[block, start:]
    moved_masks = partition.scratch[worker]
    moved_words = partition.scratch[worker, partition.words_per_block :]
    first_row = block * partition.words_per_block * ROWS_PER_WORD

    # Step 1: compare. This is a separate loop, because a store whose address depends on a cache
    # miss stalls later loads on CPUs that do not speculate past stores.
    for entry in range(length):
        prefetch_word = get_item(words, min(entry + PREFETCH_DISTANCE, length - 1))
        prefetch(bins, first_row + ROWS_PER_WORD * prefetch_word)
        word = get_item(words, entry)
        word_bins = load(bins, first_row + ROWS_PER_WORD * word, ROWS_PER_WORD)
        matches = pack_mask(word_bins - get_item(bin_ranges, 0) <= get_item(bin_ranges, 1))
        offset = 2
        while offset < len(bin_ranges):
            shifted_bins = word_bins - get_item(bin_ranges, offset)
            matches |= pack_mask(shifted_bins <= get_item(bin_ranges, offset + 1))
            offset += 2
        set_item(moved_masks, entry, matches & get_item(masks, entry))

    # Step 2: compact both lists without branches. An empty entry is overwritten by the next one.
    n_kept = n_moved = n_kept_rows = 0
    for entry in range(length):
        word = get_item(words, entry)
        moved_mask = get_item(moved_masks, entry)
        kept_mask = get_item(masks, entry) ^ moved_mask
        set_item(masks, n_kept, kept_mask)
        set_item(words, n_kept, word)
        set_item(moved_masks, n_moved, moved_mask)
        set_item(moved_words, n_moved, word)
        n_kept += kept_mask != 0
        n_moved += moved_mask != 0
        n_kept_rows += count_bits(kept_mask)

    # Step 3: copy. A leaf never has more entries than the block has words or the leaf has rows.
    has_fixed_spans = partition.spans.shape[1] <= ROWS_PER_WORD
    new_start = new_leaf * partition.words_per_block if has_fixed_spans else start + n_kept_rows
    for entry in range(n_moved):
        set_item(masks, new_start - start + entry, get_item(moved_masks, entry))
        set_item(words, new_start - start + entry, get_item(moved_words, entry))
    partition.spans[block, leaf, LENGTH] = n_kept
    partition.spans[block, new_leaf, START] = new_start
    partition.spans[block, new_leaf, LENGTH] = n_moved


@subroutine
def list_in_bag_rows(partition: DataPartition, worker: int, block: int, leaf: int) -> int:
    """Write the in-bag rows of `leaf` in `block` to `row_indices[worker]`, and return their count.

    The last index is repeated PREFETCH_DISTANCE times, so that consumers can read ahead.
    """
    start = partition.spans[block, leaf, START]
    rows = partition.row_indices[worker]
    n_rows = 0
    masks = partition.masks[block]
    words = partition.words[block]
    for entry in range(start, start + partition.spans[block, leaf, LENGTH]):
        word = block * partition.words_per_block + get_item(words, entry)
        mask = get_item(masks, entry) & get_item(partition.in_bag, word)
        offset = n_rows
        n_rows += count_bits(mask)
        if mask == -1:
            store(rows, offset, make_lane_indices(np.uint32, ROWS_PER_WORD) + word * ROWS_PER_WORD)
            continue
        # Writing up to 4 surplus indices is cheaper than a mispredicted loop exit for each word.
        while True:
            for step in range(4):
                set_item(rows, offset + step, word * ROWS_PER_WORD + count_trailing_zeros(mask))
                mask &= mask - 1
            offset += 4
            if not mask:
                break
    last_row = rows[n_rows - 1] if n_rows else 0
    for step in range(PREFETCH_DISTANCE):
        set_item(rows, n_rows + step, last_row)
    return n_rows


@subroutine
def write_leaf_indices(partition: DataPartition, worker: int, block: int, n_leaves: int) -> int:
    """Write the leaf of each row in `block` to `leaf_indices[worker]`, and return the row count.

    `n_leaves` must be at most 256.
    """
    leaf_indices = partition.leaf_indices[worker]
    masks = partition.masks[block]
    words = partition.words[block]
    for leaf in range(n_leaves):
        start = partition.spans[block, leaf, START]
        for entry in range(start, start + partition.spans[block, leaf, LENGTH]):
            row = get_item(words, entry) * ROWS_PER_WORD
            is_in_leaf = unpack_mask(get_item(masks, entry), ROWS_PER_WORD)
            store(
                leaf_indices, row, where(is_in_leaf, leaf, load(leaf_indices, row, ROWS_PER_WORD))
            )
    return ROWS_PER_WORD * _count_block_words(partition, block)
