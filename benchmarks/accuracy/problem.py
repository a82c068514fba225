"""A train/test split, with the objective to fit and the test loss that belongs to it."""

import dataclasses
import zlib
from typing import Literal

import numpy as np
import pandas as pd
from sklearn import metrics

Objective = Literal[
    "squared_error", "absolute_error", "quantile", "poisson", "gamma", "tweedie", "log_loss"
]
TWEEDIE_POWER = 1.5
DEVIANCE_POWERS = {"poisson": 1, "tweedie": TWEEDIE_POWER, "gamma": 2}


@dataclasses.dataclass(frozen=True)
class Problem:
    """One table, whose first `train_count` rows are for training and the rest for testing.

    With `objective="log_loss"`, `y` holds class indices. `sample_weight` applies to both training
    and the test loss. `groups` is passed to fasttrees only: no peer's default fit accepts it.
    """

    X: pd.DataFrame
    y: np.ndarray
    train_count: int
    objective: Objective = "squared_error"
    quantile: float | None = None
    sample_weight: np.ndarray | None = None
    groups: np.ndarray | None = None

    @property
    def is_classification(self):
        return self.objective == "log_loss"

    def select_train_rows(self, values):
        return None if values is None else values[: self.train_count]

    def select_test_rows(self, values):
        return None if values is None else values[self.train_count :]

    def compute_checksum(self):
        """Return a CRC-32 of the data and the objective, to detect stale stored results."""
        checksum = zlib.crc32(f"{self.objective} {self.quantile} {self.train_count}".encode())
        for table in (self.X, self.y, self.sample_weight):
            if table is not None:
                row_hashes = pd.util.hash_pandas_object(pd.DataFrame(table), index=False)
                checksum = zlib.crc32(row_hashes.to_numpy().tobytes(), checksum)
        return checksum

    def compute_test_loss(self, predictions):
        """Return the log loss, RMSE, MAE, pinball loss or mean deviance of the test rows."""
        y = self.select_test_rows(self.y)
        weights = self.select_test_rows(self.sample_weight)
        predictions = np.asarray(predictions, np.float64)
        if not np.isfinite(predictions).all():
            return np.inf
        if self.is_classification:
            # A class that is absent from the training rows has no column in `predictions`.
            probabilities = np.zeros((len(y), self.y.max() + 1))
            probabilities[:, np.unique(self.select_train_rows(self.y))] = predictions
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            labels = range(probabilities.shape[1])
            return metrics.log_loss(y, probabilities, sample_weight=weights, labels=labels)
        if self.objective == "squared_error":
            return metrics.root_mean_squared_error(y, predictions, sample_weight=weights)
        if self.objective == "absolute_error":
            return metrics.mean_absolute_error(y, predictions, sample_weight=weights)
        if self.objective == "quantile":
            return metrics.mean_pinball_loss(
                y, predictions, sample_weight=weights, alpha=self.quantile
            )
        if predictions.min() <= 0:
            return np.inf
        return metrics.mean_tweedie_deviance(
            y, predictions, sample_weight=weights, power=DEVIANCE_POWERS[self.objective]
        )
