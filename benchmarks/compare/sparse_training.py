"""Very sparse tables: fit time against the peers, and the peak memory of fasttrees' process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import joblib
import numpy as np
from scipy import sparse

from benchmarks.asv.datasets import sample_binary_labels
from benchmarks.compare.adapters import FASTTREES, fit_library
from benchmarks.compare.process import open_processes
from benchmarks.compare.resources import read_memory_bytes
from benchmarks.compare.tasks import as_forest_task, split_into_task
from benchmarks.compare.training import compare_fit_times

TRAIN_ROW_COUNT = 1_000_000
TEST_ROW_COUNT = 20_000
VOCABULARY_SIZE = 20_000
WORDS_PER_ROW = 20
TIMEOUT_SECONDS = 120
PEERS = ("XGBoost", "LightGBM", "scikit-learn")


def make_word_count_task():
    """Word probabilities are proportional to rank ** -0.5, and 5% of the words have an effect."""
    rng = np.random.default_rng(6)
    row_count = TRAIN_ROW_COUNT + TEST_ROW_COUNT
    word_indices = (VOCABULARY_SIZE * rng.random(row_count * WORDS_PER_ROW) ** 2).astype(np.int32)
    counts = rng.geometric(0.7, len(word_indices)).astype(np.float32)
    row_offsets = np.arange(row_count + 1) * WORDS_PER_ROW
    X = sparse.csr_matrix((counts, word_indices, row_offsets), (row_count, VOCABULARY_SIZE))
    X.sum_duplicates()
    effects = rng.normal(size=VOCABULARY_SIZE) * (rng.random(VOCABULARY_SIZE) < 0.05)
    return split_into_task(X, sample_binary_labels(1.5 * (X @ effects)), TRAIN_ROW_COUNT)


def _measure_peak_memory(task_path):
    fit_library(FASTTREES, joblib.load(task_path))
    return read_memory_bytes("VmHWM")


def compare_sparse_training(data_directory, row_filter):
    yield ["Model", "Ratio", "Peak memory of fasttrees", FASTTREES, *PEERS]
    boosting_task = make_word_count_task()
    for label, task, peers in (
        ("Boosting, 100 rounds", boosting_task, ("XGBoost", "LightGBM")),
        ("Forest, 2 full trees", as_forest_task(boosting_task, 2), ("scikit-learn",)),
    ):
        if row_filter not in label:
            continue
        with open_processes([FASTTREES, *peers], task.family) as (processes, task_path):
            ratio, cells = compare_fit_times(processes, task, task_path, TIMEOUT_SECONDS)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak_bytes = pool.submit(_measure_peak_memory, task_path).result()
        peer_cells = dict(zip(peers, cells[1:], strict=True))
        prefix = "over " if all("over" in cell for cell in peer_cells.values()) else ""
        yield [
            label,
            f"**{prefix}{ratio:.2f}x**",
            f"{peak_bytes / 1e9:.2f} GB",
            cells[0],
            *(peer_cells.get(peer, "") for peer in PEERS),
        ]
