"""The members of each estimator family that plots read. This layer cannot import the classes."""

from typing import Any, Protocol

from numpy.typing import ArrayLike

from fasttrees.explain.model_metadata import FittedEstimator
from fasttrees.utils.typing import Float64Array, RecordArray


class FittedPrunedTree(FittedEstimator, Protocol):
    """A decision tree that was pruned by cross-validation."""

    resolved_params_: dict[str, Any]
    pruning_table_: RecordArray

    def get_n_leaves(self) -> int: ...


class FittedForest(FittedEstimator, Protocol):
    """A forest or bagging estimator."""

    def oob_errors(self, X: Any, y: ArrayLike | None = None) -> Float64Array: ...

    def oob_importances(self, X: Any, y: ArrayLike | None = None) -> Any: ...


class FittedBooster(Protocol):
    """A gradient boosting estimator."""

    evals_result_: dict[str, dict[str, list[float]]]
    train_score_: Float64Array
    validation_score_: Float64Array

    @property
    def n_estimators_(self) -> int: ...

    def _describe_score(self) -> tuple[str, int]: ...


class FittedBart(FittedEstimator, Protocol):
    """A BART estimator."""

    @property
    def sigma_(self) -> Float64Array: ...


def check_attribute(model: object, attribute: str, expected_model: str) -> None:
    """Raise ValueError unless `model` has `attribute`."""
    if not hasattr(model, attribute):
        raise ValueError(f"model must be {expected_model}, but {model!r} has no {attribute}.")
