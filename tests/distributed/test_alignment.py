"""Row alignment and lazy prediction, on Dask's local scheduler."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fasttrees import (
    BaggingRegressor,
    BARTRegressor,
    DecisionTreeRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)
from fasttrees.distributed.alignment import call_with_aligned_rows
from fasttrees.distributed.lineage import find_shuffles, freeze_shared_ancestors
from tests.distributed.helpers import SHUFFLING_OPERATIONS, partition_frame
from tests.helpers import make_estimator, make_regression_data


@pytest.fixture(autouse=True)
def use_local_scheduler():
    with dask.config.set({"scheduler": "synchronous", "dataframe.shuffle.method": "tasks"}):
        yield


@pytest.fixture
def merged_table(parquet_tables):
    return SHUFFLING_OPERATIONS["merge"](*parquet_tables)


def compute_arguments(**arguments):
    return call_with_aligned_rows(dict, arguments)


@pytest.mark.parametrize("operation", SHUFFLING_OPERATIONS)
def test_columns_of_one_table_keep_their_rows(parquet_tables, operation):
    table = SHUFFLING_OPERATIONS[operation](*parquet_tables)
    positive = table[table["a"] > 0]
    values = compute_arguments(
        X=positive.drop(columns="target").fillna(0),
        y=positive["target"] / 3,
        groups=table["signal"][table["a"] > 0].repartition(npartitions=2),
    )
    np.testing.assert_allclose(values["y"], values["X"]["signal"], atol=1e-12)
    assert_array_equal(values["groups"], values["X"]["signal"])


def test_columns_sampled_with_one_seed_keep_their_rows(parquet_tables):
    orders, _ = parquet_tables
    X = orders.drop(columns="target").sample(frac=0.5, random_state=0)
    values = compute_arguments(X=X, y=orders["signal"].sample(frac=0.5, random_state=0))
    assert_array_equal(values["y"], values["X"]["signal"])


def test_nondeterministic_table_is_computed_once(parquet_tables):
    orders, _ = parquet_tables
    table = orders.map_partitions(lambda partition: partition.sample(frac=1), meta=orders._meta)
    training, validation = table.random_split([0.5, 0.5], random_state=0)
    values = compute_arguments(X=training, y=training["order"], X_val=validation)
    assert_array_equal(values["y"], values["X"]["order"])
    assert sorted([*values["y"], *values["X_val"]["order"]]) == list(range(1200))


def test_eval_sets_keep_their_rows(merged_table):
    eval_sets = {"test": (merged_table[["signal"]], merged_table["target"], None)}
    X, y, weights = compute_arguments(eval_sets=eval_sets)["eval_sets"]["test"]
    assert_array_equal(y, 3 * X["signal"])
    assert weights is None


def test_unused_columns_are_not_read(parquet_tables):
    orders, _ = parquet_tables
    arguments = {"X": orders.drop(columns=["a", "b", "c", "target"]), "y": orders["target"]}
    frames = freeze_shared_ancestors(arguments)
    (source,) = [node for node in frames["y"].expr.walk() if not node.dependencies()]
    assert source.columns == ["signal", "order", "customer", "target", "weight"]


@pytest.mark.parametrize("method", ["tasks", "disk", "p2p"])
def test_shuffle_tasks_are_recognized(parquet_tables, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        for name in ["merge", "broadcast", "groupby"]:
            table = SHUFFLING_OPERATIONS[name](*parquet_tables)
            assert find_shuffles(table.optimize().dask).pending, name


def test_array_indexing_is_not_a_shuffle():
    rows = np.random.default_rng(0).permutation(40)
    values = compute_arguments(X=da.arange(40, chunks=9)[rows][:, None], y=rows)
    assert_array_equal(values["X"][:, 0], values["y"])


@pytest.mark.parametrize(
    "select_arguments",
    [
        lambda table: {"X": table[["signal"]], "y": np.zeros(1200)},
        lambda table: {"X": table[["signal"]], "y": table["target"].compute()},
        lambda table: {"X": np.zeros((1200, 1)), "groups": table["customer"]},
        lambda table: {"X": table[["signal"]].values, "y": table["target"].values},
        lambda table: {"X_val": table.shuffle("order"), "y_val": table["target"]},
    ],
    ids=["numpy", "pandas", "local_table", "arrays", "second_shuffle"],
)
def test_unshared_shuffle_raises(merged_table, select_arguments):
    with pytest.raises(ValueError, match=r"The rows of X.* cannot be aligned"):
        compute_arguments(**select_arguments(merged_table))


def test_slices_of_one_array_keep_their_rows(merged_table):
    array = merged_table[["signal", "target"]].to_dask_array()
    values = compute_arguments(X=array[:, :1], y=array[:, 1])
    assert_array_equal(values["y"], 3 * values["X"][:, 0])


def test_only_a_unique_equal_index_proves_alignment(parquet_tables):
    orders, _ = parquet_tables
    table = orders.set_index("order")
    y = table["signal"].compute()
    assert_array_equal(compute_arguments(X=table, y=y)["X"]["signal"], y)
    with pytest.raises(ValueError, match="cannot be aligned"):
        compute_arguments(X=table, y=y[::-1])
    table = orders.set_index("customer")
    with pytest.raises(ValueError, match="cannot be aligned"):
        compute_arguments(X=table, y=table["signal"].compute())


def test_tree_fit_prune_and_score_align_rows(merged_table):
    X = merged_table[["signal", "discount"]]
    y = merged_table["target"]
    tree = DecisionTreeRegressor(max_depth=5, pruning="reduced_error")
    tree.fit(X, y, merged_table["weight"], X_val=X, y_val=y)
    assert tree.prune("reduced_error", X, y).score(X, y) > 0.95


def test_quantile_score_aligns_rows(merged_table):
    local = merged_table.compute()
    model = GradientBoostingRegressor(n_estimators=5, loss="quantile", quantile=[0.2, 0.8])
    model.fit(local[["signal"]], local["target"])
    score = model.score(merged_table[["signal"]], merged_table["target"], merged_table["weight"])
    assert score == pytest.approx(model.score(local, local["target"], local["weight"]))


def test_oob_importances_accept_dask_collections():
    X, y = make_regression_data(100)
    forest = BaggingRegressor(n_estimators=3).fit(X, y)
    result = forest.oob_importances(da.from_array(X, 30), da.from_array(y, 70))
    assert_array_equal(result.importances_mean, forest.oob_importances(X, y).importances_mean)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_classifier_apply_is_lazy(class_count):
    X, _ = make_regression_data(100)
    frame = pd.DataFrame(X, columns=["a", "b", "c", "chunks"])
    model = GradientBoostingClassifier(n_estimators=4).fit(frame, np.arange(100) % class_count)
    for dask_X in [partition_frame(frame, (0, 0, 30)), da.from_array(X, (30, 2))]:
        leaves = model.apply(dask_X)
        assert isinstance(leaves, da.Array)
        assert_array_equal(leaves.compute(), model.apply(frame))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_predict_interval_with_weights_is_lazy(parquet_tables, merged_table):
    orders, _ = parquet_tables
    local = orders.compute()
    model = make_estimator(BARTRegressor).fit(local[["signal"]][:100], local["target"][:100])
    weights = local["weight"].to_numpy()
    expected = model.predict_interval(local, sample_weight=weights)
    for X in [orders[["signal"]], orders[["signal"]].to_dask_array()]:
        for dask_weights in [orders["weight"], weights, da.from_array(weights, 500)]:
            intervals = model.predict_interval(X, 0.9, "prediction", dask_weights)
            assert isinstance(intervals, dd.DataFrame | da.Array)
            assert_array_equal(intervals.compute(), expected)
    assert_array_equal(model.predict_interval(local, sample_weight=orders["weight"]), expected)
    with pytest.raises(ValueError, match="but X has 1200 rows"):
        model.predict_interval(orders, sample_weight=weights[1:])
    with pytest.raises(ValueError, match="X and sample_weight cannot be aligned"):
        model.predict_interval(merged_table, sample_weight=weights)
