"""One adapter for each library, which fits a `Task` with equivalent parameters.

Boosting uses learning rate 0.1, 255 bins, at least 20 rows in a leaf, and no sampling. Libraries
are imported on use, so that a benchmark process holds the thread pool of only one library.
"""

import functools
import importlib
import math
from typing import ClassVar

import joblib
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.libraries import SKLEARN_MAX_CATEGORIES
from benchmarks.asv.datasets import FIXED_PARAMS

FASTTREES = "fasttrees"
CPU_COUNT = joblib.cpu_count()


def _get_thread_count(task):
    return task.thread_count or CPU_COUNT


def _get_string_columns(X):
    if isinstance(X, pd.DataFrame):
        return [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    return []


class LibraryAdapter:
    """Fits on construction. Converts strings to pandas categoricals, which every peer accepts."""

    def __init__(self, task):
        self.task = task
        self.categories = {}
        self.model = self.fit(self.convert_input(task.X))

    def merge_params(self, equal_params, **required_params):
        """Merge `equal_params` (unless `use_defaults`), `required_params` and the task's."""
        task_params = self.task.library_params.get(self.library, {})
        return ({} if self.task.use_defaults else equal_params) | required_params | task_params

    def convert_input(self, X):
        if isinstance(X, pl.DataFrame | pa.Table | list):
            X = pd.DataFrame(X) if isinstance(X, list) else X.to_pandas()
        names = _get_string_columns(X)
        if not names:
            return X
        if not self.categories:
            X = X.astype(dict.fromkeys(names, "category"))
            self.categories = {name: X[name].cat.categories for name in names}
            return X
        return X.assign(
            **{
                name: pd.Categorical.from_codes(categories.get_indexer(X[name]), categories)
                for name, categories in self.categories.items()
            }
        )

    def predict(self, X):
        X = self.convert_input(X)
        return self.model.predict_proba(X) if self.task.class_count else self.model.predict(X)


class FastTreesAdapter(LibraryAdapter):
    library = FASTTREES

    def convert_input(self, X):
        return X

    def fit(self, X):
        from fasttrees import GradientBoostingClassifier, GradientBoostingRegressor

        task = self.task
        estimator_class = (
            GradientBoostingClassifier if task.class_count else GradientBoostingRegressor
        )
        equal_params = FIXED_PARAMS | {
            "n_estimators": task.estimator_count,
            "max_leaf_nodes": task.leaf_count,
        }
        model = estimator_class(**self.merge_params(equal_params, n_jobs=task.thread_count))
        return model.fit(X, task.y, task.sample_weight)


class LightGBMAdapter(LibraryAdapter):
    library = "LightGBM"

    def __init__(self, task, **variant_params):
        self.variant_params = variant_params
        super().__init__(task)

    def fit(self, X):
        from lightgbm import LGBMClassifier, LGBMRegressor

        task = self.task
        equal_params = {"n_estimators": task.estimator_count, "num_leaves": task.leaf_count}
        params = self.merge_params(
            equal_params, n_jobs=_get_thread_count(task), verbose=-1, **self.variant_params
        )
        model = (LGBMClassifier if task.class_count else LGBMRegressor)(**params)
        return model.fit(X, task.y, task.sample_weight)


class XGBoostAdapter(LibraryAdapter):
    library = "XGBoost"

    def fit(self, X):
        from xgboost import XGBClassifier, XGBRegressor

        task = self.task
        equal_params = {
            "n_estimators": task.estimator_count,
            "learning_rate": 0.1,
            "grow_policy": "lossguide",
            "max_leaves": task.leaf_count,
            "max_depth": 0,
            "max_bin": 255,
            "min_child_weight": 5 if task.class_count else 20,  # The hessian of about 20 rows.
            "reg_lambda": 0,
        }
        params = self.merge_params(
            equal_params, enable_categorical=True, n_jobs=_get_thread_count(task)
        )
        model = (XGBClassifier if task.class_count else XGBRegressor)(**params)
        return model.fit(X, task.y, sample_weight=task.sample_weight)


class SklearnAdapter(LibraryAdapter):
    library = "scikit-learn"

    def convert_input(self, X):
        X = X.toarray() if sparse.issparse(X) else super().convert_input(X)
        names = [
            name
            for name, categories in self.categories.items()
            if len(categories) > SKLEARN_MAX_CATEGORIES
        ]
        return X.assign(**{name: X[name].cat.codes for name in names}) if names else X

    def fit(self, X):
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        task = self.task
        estimator_class = (
            HistGradientBoostingClassifier if task.class_count else HistGradientBoostingRegressor
        )
        equal_params = {
            "max_iter": task.estimator_count,
            "max_leaf_nodes": task.leaf_count,
            "early_stopping": False,
        }
        model = estimator_class(**self.merge_params(equal_params))
        with threadpool_limits(_get_thread_count(task), "openmp"):
            return model.fit(X, task.y, task.sample_weight)


class OrdinalEncodingAdapter(LibraryAdapter):
    """Converts strings to integer codes in sorted order."""

    def convert_input(self, X):
        X = super().convert_input(X)
        if not self.categories:
            return X
        return X.assign(**{name: X[name].cat.codes for name in self.categories})


class CatBoostAdapter(OrdinalEncodingAdapter):
    """Uses symmetric trees, its fastest grow policy, with about `task.leaf_count` leaves."""

    library = "CatBoost"

    def fit(self, X):
        from catboost import CatBoostClassifier, CatBoostRegressor

        task = self.task
        equal_params = {
            "iterations": task.estimator_count,
            "learning_rate": 0.1,
            "depth": math.ceil(math.log2(task.leaf_count)),
            "border_count": 254,
            "bootstrap_type": "No",
            "leaf_estimation_iterations": 1,
        }
        logging_params = {"verbose": False, "allow_writing_files": False}
        params = self.merge_params(
            equal_params, thread_count=_get_thread_count(task), **logging_params
        )
        model = (CatBoostClassifier if task.class_count else CatBoostRegressor)(**params)
        return model.fit(
            X, task.y, sample_weight=task.sample_weight, cat_features=list(self.categories)
        )


class ForestAdapter(OrdinalEncodingAdapter):
    """A forest or a single tree, from modules that use scikit-learn's class names."""

    class_prefixes: ClassVar = {
        "tree": "DecisionTree",
        "forest": "RandomForest",
        "extra trees": "ExtraTrees",
    }

    def __init__(self, task, forest_module, tree_module="sklearn.tree"):
        self.library = FASTTREES if forest_module == FASTTREES else "scikit-learn"
        self.module = importlib.import_module(
            tree_module if task.family == "tree" else forest_module
        )
        super().__init__(task)

    def convert_input(self, X):
        return X if self.library == FASTTREES else super().convert_input(X)

    def fit(self, X):
        task = self.task
        suffix = "Classifier" if task.class_count else "Regressor"
        equal_params = {
            "n_estimators": task.estimator_count,
            "max_features": task.max_features,
            "min_samples_leaf": task.min_samples_leaf,
            "n_jobs": _get_thread_count(task),
            "random_state": 0,
        }
        params = self.merge_params({} if task.family == "tree" else equal_params)
        model = getattr(self.module, self.class_prefixes[task.family] + suffix)(**params)
        return model.fit(X, task.y, task.sample_weight)


FOREST_ADAPTERS = {
    FASTTREES: functools.partial(ForestAdapter, forest_module=FASTTREES, tree_module=FASTTREES),
    "oneDAL": functools.partial(ForestAdapter, forest_module="sklearnex.ensemble"),
    "scikit-learn": functools.partial(ForestAdapter, forest_module="sklearn.ensemble"),
}
BOOSTING_ADAPTERS = {
    FASTTREES: FastTreesAdapter,
    "LightGBM quantized": functools.partial(LightGBMAdapter, use_quantized_grad=True),
    "LightGBM": LightGBMAdapter,
    "XGBoost": XGBoostAdapter,
    "scikit-learn": SklearnAdapter,
    "CatBoost": CatBoostAdapter,
}
ROW_SAMPLING_ADAPTERS = {
    "LightGBM quantized, 25%": functools.partial(
        LightGBMAdapter, use_quantized_grad=True, subsample=0.25, subsample_freq=1
    ),
    "LightGBM GOSS": functools.partial(LightGBMAdapter, data_sample_strategy="goss"),
}


def fit_library(library, task):
    """Return the adapter of `library`, fitted to `task`."""
    adapters = (
        BOOSTING_ADAPTERS | ROW_SAMPLING_ADAPTERS if task.family == "boosting" else FOREST_ADAPTERS
    )
    return adapters[library](task)
