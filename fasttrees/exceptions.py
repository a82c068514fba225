"""Exceptions raised by fasttrees."""

from typing import Any


class WorkerLostError(RuntimeError):
    """Raised when a Dask worker is lost during a gradient boosting fit.

    Attributes
    ----------
    model : GradientBoostingRegressor, GradientBoostingClassifier or None
        A fitted copy of the estimator that holds the finished rounds and has ``warm_start=True``.
        Call ``model.fit`` with the same data to resume training. None if no round finished.
    """

    model: Any = None  # estimators cannot be imported from this layer

    def __str__(self) -> str:
        if self.model is None:
            return "A Dask worker was lost before any round finished. Call fit again."
        return (
            f"A Dask worker was lost after {self.model.n_estimators_:,} finished rounds. "
            "To resume, call error.model.fit with the same data."
        )


class PartitionChangedError(WorkerLostError):
    """Raised when Dask recomputes a lost partition with other rows, or in another row order."""

    def __str__(self) -> str:
        return (
            "A Dask worker was lost, and its partitions of X were recomputed in another row order. "
            "Select y, sample_weight and groups from the Dask DataFrame that X comes from, without "
            "computing them, and call the method again."
        )
