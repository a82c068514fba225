"""Category pairs and calendar fields on a Dask cluster."""

import dask.dataframe as dd
import pytest
from numpy.testing import assert_array_equal

from tests.derived_models import fit_derived_model, make_derived_problem
from tests.helpers import assert_same_model

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


def test_cluster_gives_the_local_model_and_predictions(client):
    frame, y = make_derived_problem()
    table = dd.from_pandas(frame.assign(y=y), npartitions=3)
    X = table.drop(columns="y")
    model = fit_derived_model(X, table["y"])
    local_model = fit_derived_model(frame, y)
    assert_same_model(model, local_model)
    assert_array_equal(model.predict(X).compute(), local_model.predict(frame))
