"""`import_model`, which selects the importer for a model or a model file."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fasttrees.data.feature_matrix import Array
from fasttrees.estimators.base import BaseTreeEstimator
from fasttrees.estimators.importers.conversion import UnsupportedModelError, UserCategories
from fasttrees.estimators.importers.lightgbm_text import import_lightgbm_text
from fasttrees.estimators.importers.xgboost_json import import_xgboost_json
from fasttrees.model.serialization import MALFORMED_CONTENT_ERRORS
from fasttrees.utils.limits import MAX_MODEL_BYTES, check_limit

LIGHTGBM_PREFIXES = ("tree\n", "tree\r\n")


def _is_instance(source: object, module_name: str, class_name: str) -> bool:
    """Test for a class without importing its library, which an instance would have imported."""
    return isinstance(source, getattr(sys.modules.get(module_name), class_name, ()))


def _import_content(
    content: bytes,
    description: str,
    categories: UserCategories,
    classes: Array | None = None,
    is_estimator: bool = False,
) -> BaseTreeEstimator:
    try:
        # The values of a damaged file may overflow. The result is checked to be finite.
        with np.errstate(all="ignore"):
            if content.startswith(b"{"):
                return import_xgboost_json(content, classes, categories, is_estimator)
            if content.startswith(tuple(map(str.encode, LIGHTGBM_PREFIXES))):
                return import_lightgbm_text(content.decode(), classes, categories)
    except UnsupportedModelError:
        raise
    except MALFORMED_CONTENT_ERRORS as error:
        suffix = ", or does not match categories" if categories else ""
        raise ValueError(f"{description} is damaged{suffix} ({error!r}).") from error
    raise ValueError(
        f"{description} is not in LightGBM's text format or XGBoost's JSON or UBJSON format. Save "
        "the model with its booster's save_model, or load it yourself and pass the object."
    )


def _import_file(path: str | os.PathLike[str], categories: UserCategories) -> BaseTreeEstimator:
    with open(path, "rb") as file:
        check_limit(os.fstat(file.fileno()).st_size, MAX_MODEL_BYTES, "bytes in a model")
        return _import_content(file.read(), f"The model file {os.fspath(path)!r}", categories)


def import_model(
    source: Any, *, categories: Mapping[str | int, Iterable[Any]] | None = None
) -> BaseTreeEstimator:
    """Convert a fitted LightGBM, XGBoost or scikit-learn tree model to a fasttrees estimator.

    Reading a file needs neither library, and executes no code from the file.

    Parameters
    ----------
    source : estimator, booster, str, os.PathLike or bytes
        A LightGBM or XGBoost estimator or booster, the path or the content of its model file, or
        a scikit-learn decision tree, forest, bagging of trees or gradient boosting estimator.
    categories : dict or None, default=None
        Maps the name or index of each column of the pandas category dtype to its categories, in
        the order of the training data. Needed only if the error says so, for a LightGBM or XGBoost
        model that does not determine them.

    Returns
    -------
    estimator
        A gradient boosting estimator, or the tree or forest of the same name as `source`.

    Raises
    ------
    ValueError
        If the file is damaged, or if the model cannot be represented, as with linear leaves.
    TypeError
        If `source` is not one of the supported types.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.ensemble import RandomForestClassifier
    >>> from fasttrees import import_model
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = RandomForestClassifier(n_estimators=5, random_state=0).fit(X, y)
    >>> bool((import_model(forest).predict(X) == forest.predict(X)).all())
    True
    """
    if isinstance(source, str) and source.startswith(LIGHTGBM_PREFIXES):
        source = source.encode()
    if isinstance(source, bytes | bytearray):
        return _import_content(bytes(source), "source", categories)
    if isinstance(source, str | os.PathLike):
        return _import_file(source, categories)

    is_lightgbm_estimator = _is_instance(source, "lightgbm", "LGBMModel")
    if is_lightgbm_estimator or _is_instance(source, "lightgbm", "Booster"):
        booster = source.booster_ if is_lightgbm_estimator else source
        content = booster.model_to_string().encode()
        return _import_content(content, "source", categories, getattr(source, "classes_", None))

    is_xgboost_estimator = _is_instance(source, "xgboost", "XGBModel")
    if is_xgboost_estimator or _is_instance(source, "xgboost", "Booster"):
        if is_xgboost_estimator and not np.isnan(source.missing):
            raise UnsupportedModelError(
                f"XGBoost's missing={source.missing!r} cannot be imported. Import "
                "source.get_booster(), and replace that value with NaN in the input."
            )
        content = bytes((source.get_booster() if is_xgboost_estimator else source).save_raw("ubj"))
        classes = getattr(source, "classes_", None)
        return _import_content(content, "source", categories, classes, is_xgboost_estimator)

    # Importing sklearn.ensemble would slow down `import fasttrees`.
    from fasttrees.estimators.importers.sklearn_models import import_sklearn_model

    estimator = import_sklearn_model(source)
    if estimator is None:
        raise TypeError(
            "source must be a LightGBM or XGBoost model or model file, or a scikit-learn decision "
            f"tree, forest or gradient boosting estimator; got {type(source).__name__}."
        )
    return estimator
