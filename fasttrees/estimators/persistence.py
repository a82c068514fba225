"""Loads an estimator from a model file."""

import os

from fasttrees.estimators.bart import BARTClassifier, BARTRegressor
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.boosting.classifier import GradientBoostingClassifier
from fasttrees.estimators.boosting.regressor import GradientBoostingRegressor
from fasttrees.estimators.cart.decision_tree import DecisionTreeClassifier, DecisionTreeRegressor
from fasttrees.estimators.cart.forest import (
    BaggingClassifier,
    BaggingRegressor,
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from fasttrees.estimators.param_serialization import deserialize_params
from fasttrees.model.serialization import (
    MALFORMED_CONTENT_ERRORS,
    make_damaged_file_error,
    read_model,
)

ESTIMATOR_CLASSES = {
    estimator_class.__name__: estimator_class
    for estimator_class in (
        BARTClassifier,
        BARTRegressor,
        BaggingClassifier,
        BaggingRegressor,
        DecisionTreeClassifier,
        DecisionTreeRegressor,
        ExtraTreesClassifier,
        ExtraTreesRegressor,
        GradientBoostingClassifier,
        GradientBoostingRegressor,
        RandomForestClassifier,
        RandomForestRegressor,
    )
}


def load(path: str | os.PathLike[str]) -> BaseTreeEstimator:
    """Load an estimator from a file written by its `save` method.

    The file is fully validated, and loading executes no code from it.

    Parameters
    ----------
    path : str or os.PathLike
        Path of the model file.

    Returns
    -------
    estimator
        The fitted estimator, with the class and the parameters that were saved.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or has a newer format version.
    """
    ensemble, metadata, fitted_state = read_model(path)
    try:
        estimator_class = ESTIMATOR_CLASSES[metadata["class"]]
        estimator: BaseTreeEstimator = estimator_class(**deserialize_params(metadata["settings"]))
        estimator._check_params()
        estimator.ensemble_ = ensemble
        estimator._seed = int(metadata["seed"])
        resolved_params = deserialize_params(metadata["resolved"])
        estimator._fit_params = estimator.get_params(deep=False)
        estimator.resolved_params_ = estimator._fit_params | resolved_params
        estimator._import_fitted_state(fitted_state)
    except MALFORMED_CONTENT_ERRORS as error:
        raise make_damaged_file_error(path, repr(error)) from error
    return estimator
