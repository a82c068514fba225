"""Fast tree learners on binned features."""

from fasttrees import explain, export, plot
from fasttrees.data.dataset import Dataset
from fasttrees.estimators.bart import BARTClassifier, BARTRegressor
from fasttrees.estimators.boosting.classifier import GradientBoostingClassifier
from fasttrees.estimators.boosting.progress import Progress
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
from fasttrees.estimators.importers.dispatch import import_model
from fasttrees.estimators.persistence import load
from fasttrees.exceptions import WorkerLostError
from fasttrees.model.ensemble import Ensemble
from fasttrees.train.boosting.custom_loss import CustomLoss

__version__ = "0.1.0.dev0"

__all__ = [
    "BARTClassifier",
    "BARTRegressor",
    "BaggingClassifier",
    "BaggingRegressor",
    "CustomLoss",
    "Dataset",
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "Ensemble",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "Progress",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "WorkerLostError",
    "explain",
    "export",
    "import_model",
    "load",
    "plot",
]
