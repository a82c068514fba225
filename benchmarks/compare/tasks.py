"""The datasets and model sizes on which the libraries are compared."""

import gzip
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.accuracy.real_tables import load_problem
from benchmarks.asv.datasets import (
    compute_signal,
    generate_dense_classification,
    generate_dense_features,
    sample_binary_labels,
)

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")  # Debian: dataset-fashion-mnist
TEST_ROW_COUNT = 200_000
# On these, oneDAL appears to fall back to scikit-learn, so they are excluded from the mean.
WEIGHTED_FOREST_LABEL = "weighted, 200,000 rows, 10 trees"
MISSING_VALUE_FOREST_LABEL = "30% missing, 200,000 rows, 10 trees"


class Task(NamedTuple):
    """Training and test data, and the model that each library fits to them."""

    X: Any  # An array, a sparse matrix, a data frame, an Arrow table or a list of dicts.
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    class_count: int  # 0 for regression.
    sample_weight: np.ndarray | None = None
    leaf_count: int = 31
    estimator_count: int = 100  # Boosting rounds, or trees of a forest.
    thread_count: int | None = None
    family: str = "boosting"  # Or "forest", "extra trees" or "tree".
    max_features: float | str = "sqrt"
    min_samples_leaf: int = 1
    use_defaults: bool = False  # Use each library's default parameters instead of equal ones.
    library_params: Mapping[str, dict] = {}  # Additional parameters, by library name.
    regression_metric: Callable = root_mean_squared_error

    def compute_loss(self, predictions):
        """Return the test `regression_metric`, log loss (boosting) or Brier score (otherwise)."""
        predictions = np.asarray(predictions, np.float64)
        if not self.class_count:
            return self.regression_metric(self.y_test, predictions)
        if self.family != "boosting":
            indicators = np.eye(self.class_count)[self.y_test]
            return np.mean(np.sum((predictions - indicators) ** 2, axis=1))
        predictions /= predictions.sum(axis=1, keepdims=True)
        return log_loss(self.y_test, predictions, labels=range(self.class_count))


def split_into_task(X, y, train_count, class_count=2, **fields):
    return Task(
        X=X[:train_count],
        y=y[:train_count],
        X_test=X[train_count:],
        y_test=y[train_count:],
        class_count=class_count,
        **fields,
    )


def make_dense_task(row_count, feature_count=28, test_count=TEST_ROW_COUNT, **fields):
    X, y = generate_dense_classification(row_count + test_count, feature_count)
    return split_into_task(X, y, row_count, **fields)


def make_regression_task(row_count):
    X = generate_dense_features(row_count + TEST_ROW_COUNT)
    y = compute_signal(X) + np.random.default_rng(1).normal(size=len(X))
    return split_into_task(X, y, row_count, class_count=0)


def make_weighted_task(row_count):
    sample_weight = np.random.default_rng(2).lognormal(size=row_count)
    return make_dense_task(row_count, sample_weight=sample_weight)


def make_missing_value_task(row_count):
    X, y = generate_dense_classification(row_count + TEST_ROW_COUNT)
    X[np.random.default_rng(3).random(X.shape, np.float32) < 0.3] = np.nan
    return split_into_task(X, y, row_count)


def make_sorted_task(row_count):
    task = make_dense_task(row_count)
    order = np.lexsort((task.X[:, 1], task.y))
    return task._replace(X=task.X[order], y=task.y[order])


def make_one_hot_task(row_count, variable_count=20, category_count=25):
    rng = np.random.default_rng(4)
    total_count = row_count + 50_000
    frequencies = 1 / np.arange(1, category_count + 1)
    probabilities = frequencies / frequencies.sum()
    codes = rng.choice(category_count, (total_count, variable_count), p=probabilities)
    columns = codes + category_count * np.arange(variable_count)
    effects = rng.normal(size=variable_count * category_count)[columns]
    row_offsets = np.arange(total_count + 1) * variable_count
    X = sparse.csr_matrix((np.ones(columns.size, np.float32), columns.ravel(), row_offsets))
    return split_into_task(X, sample_binary_labels(1.3 * compute_signal(effects)), row_count)


def _read_idx_file(name, header_bytes):
    content = gzip.decompress((FASHION_MNIST_DIRECTORY / f"{name}-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes).copy()


def load_fashion_mnist_task(**fields):
    return Task(
        X=_read_idx_file("train-images-idx3", 16).reshape(-1, 784),
        y=_read_idx_file("train-labels-idx1", 8),
        X_test=_read_idx_file("t10k-images-idx3", 16).reshape(-1, 784),
        y_test=_read_idx_file("t10k-labels-idx1", 8),
        class_count=10,
        **fields,
    )


def load_real_task(data_directory, name, seed=0, max_row_count=None, library="pandas"):
    """Return a random split of a real table, as a data frame of `library`."""
    problem = load_problem(data_directory, name, seed, max_row_count)
    X = pl.from_pandas(problem.X) if library == "polars" else problem.X
    class_count = len(np.unique(problem.y)) if problem.is_classification else 0
    return split_into_task(X, problem.y, problem.train_count, class_count)


def get_primary_boosting_tasks():
    return {
        "2M rows, 31 leaves": lambda: make_dense_task(2_000_000),
        "2M rows, 255 leaves": lambda: make_dense_task(2_000_000, leaf_count=255),
    }


def get_secondary_boosting_tasks(data_directory):
    def load_task(name, library="pandas"):
        return load_real_task(data_directory, name, library=library)

    return {
        "1,000 rows": lambda: make_dense_task(1_000),
        "20,000 rows": lambda: make_dense_task(20_000),
        "10M rows, 50 rounds": lambda: make_dense_task(10_000_000, estimator_count=50),
        "Fashion-MNIST, 20 rounds": lambda: load_fashion_mnist_task(estimator_count=20),
        "100,000 x 2,000, 50 rounds": lambda: make_dense_task(
            100_000, 2_000, test_count=20_000, estimator_count=50
        ),
        "letter, 26 classes": lambda: load_task("letter"),
        "regression, 1M rows": lambda: make_regression_task(1_000_000),
        "weighted, 1M rows": lambda: make_weighted_task(1_000_000),
        "30% missing, 1M rows": lambda: make_missing_value_task(1_000_000),
        "adult, pandas": lambda: load_task("adult"),
        "adult, Polars": lambda: load_task("adult", "polars"),
        "french_motor, pandas": lambda: load_task("french_motor"),
        "french_motor, Polars": lambda: load_task("french_motor", "polars"),
        "sparse one-hot, 200,000 x 500": lambda: make_one_hot_task(200_000),
        "sorted, 1M rows": lambda: make_sorted_task(1_000_000),
        "one thread, 1M rows": lambda: make_dense_task(1_000_000, thread_count=1),
    }


def as_forest_task(task, tree_count, **fields):
    """Return `task` for a forest. Regression uses max_features=1/3 and min_samples_leaf=5."""
    task = task._replace(family="forest", estimator_count=tree_count)
    if not task.class_count:
        task = task._replace(max_features=1 / 3, min_samples_leaf=5)
    return task._replace(**fields)


def get_primary_forest_tasks():
    return {
        "1M rows, 10 trees": lambda: as_forest_task(make_dense_task(1_000_000), 10),
        "regression, 1M rows, 10 trees": lambda: as_forest_task(
            make_regression_task(1_000_000), 10
        ),
        "one full tree, 1M rows": lambda: as_forest_task(
            make_dense_task(1_000_000), 1, family="tree"
        ),
    }


def get_secondary_forest_tasks(data_directory):
    return {
        "1,000 rows, 100 trees": lambda: as_forest_task(make_dense_task(1_000), 100),
        "20,000 rows, 100 trees": lambda: as_forest_task(make_dense_task(20_000), 100),
        "bagging, 100,000 rows, 10 trees": lambda: as_forest_task(
            make_dense_task(100_000), 10, max_features=1.0
        ),
        "Fashion-MNIST, 20 trees": lambda: as_forest_task(load_fashion_mnist_task(), 20),
        "20,000 x 2,000, 20 trees": lambda: as_forest_task(
            make_dense_task(20_000, 2_000, test_count=5_000), 20
        ),
        "letter, 100 trees": lambda: as_forest_task(load_real_task(data_directory, "letter"), 100),
        WEIGHTED_FOREST_LABEL: lambda: as_forest_task(make_weighted_task(200_000), 10),
        MISSING_VALUE_FOREST_LABEL: lambda: as_forest_task(make_missing_value_task(200_000), 10),
        "adult, pandas, 100 trees": lambda: as_forest_task(
            load_real_task(data_directory, "adult"), 100
        ),
        "sparse one-hot, 50,000 x 500, 10 trees": lambda: as_forest_task(
            make_one_hot_task(50_000), 10
        ),
        "sorted, 200,000 rows, 10 trees": lambda: as_forest_task(make_sorted_task(200_000), 10),
        "one thread, 200,000 rows, 10 trees": lambda: as_forest_task(
            make_dense_task(200_000, thread_count=1), 10
        ),
    }
