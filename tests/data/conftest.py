import functools

import pytest

from fasttrees import Dataset
from tests.data.readers import DatasetReader, EstimatorReader
from tests.helpers import ESTIMATORS


@pytest.fixture(
    params=[Dataset, *(pytest.param(cls, marks=pytest.mark.slow) for cls in ESTIMATORS)]
)
def fit_reader(request):
    """A function of (X, signal, **params) that returns a DatasetReader or an EstimatorReader."""
    if request.param is Dataset:
        return DatasetReader
    return functools.partial(EstimatorReader, request.param)
