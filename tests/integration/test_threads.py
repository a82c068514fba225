"""Threads, forks and interrupts."""

import contextlib
import os
import textwrap
import threading

import joblib
import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fasttrees import GradientBoostingRegressor
from fasttrees.kernels.runtime import ThreadContext, threads
from fasttrees.train.boosting import thread_fallback, tree_learner
from tests.helpers import (
    ESTIMATORS,
    assert_same_model,
    fit_estimator,
    get_family,
    get_supported_weights,
    is_bart,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    predict_scores,
    run_python,
)


@pytest.fixture
def many_cpus(monkeypatch):
    """Allow 64 workers. Those beyond the real CPU count are multiplexed on the existing threads."""
    monkeypatch.setattr(threads, "_count_available_cpus", lambda: 64)


def make_wide_data(n_columns):
    X, signal = make_regression_data(3000, n_columns)
    return X, signal + X[:, -1]


def make_mostly_zero_data():
    X, _ = make_regression_data(30_000, 40)
    X[np.abs(X) < 2] = 0
    return X, X.sum(axis=1)


DATA_FACTORIES = {
    "mixed": lambda: make_mixed_frame(150_000),
    "two_tiles": lambda: make_wide_data(50),
    "many_tiles": lambda: make_wide_data(330),
    "mostly_zero": make_mostly_zero_data,
}


def iter_n_jobs_cases():
    """Yield every estimator with every layout. Only a few combinations are in the quick suite."""
    for estimator in ESTIMATORS:
        for layout in DATA_FACTORIES:
            marks = [] if is_bart(estimator) else [pytest.mark.bounds_checked]
            if estimator is not GradientBoostingRegressor and layout != "two_tiles":
                marks.append(pytest.mark.slow)
            yield pytest.param(estimator, layout, marks=marks)


@pytest.mark.usefixtures("many_cpus")
@pytest.mark.parametrize(("estimator", "layout"), list(iter_n_jobs_cases()))
@pytest.mark.parametrize("is_randomized", [False, True])
def test_model_does_not_depend_on_n_jobs(estimator, layout, is_randomized):
    X, signal = DATA_FACTORIES[layout]()
    params = {"n_estimators": 4, "max_depth": 9}
    weights = None
    if is_randomized:
        params |= {"subsample": 0.6, "max_features": 0.7, "early_stopping": True}
        weights = np.random.default_rng(0).lognormal(0, 4, len(signal))
        weights = get_supported_weights(estimator, weights)
    is_boosting = get_family(estimator) == "GradientBoosting"

    expected = fit_estimator(estimator, X, signal, weights, n_jobs=1, **params)
    # If another family gains train_score_, it must be compared below too.
    assert hasattr(expected, "train_score_") == is_boosting
    for n_jobs in (2, 3, 64):
        model = fit_estimator(estimator, X, signal, weights, n_jobs=n_jobs, **params)
        assert_same_model(model, expected)
        assert_array_equal(predict_scores(model, X), predict_scores(expected, X))
        if is_boosting:
            assert len(model.train_score_) > 0
            assert_array_equal(model.train_score_, expected.train_score_)


@pytest.mark.bounds_checked
@pytest.mark.usefixtures("many_cpus")
@pytest.mark.parametrize("n_rows", [5000, pytest.param(120_000, marks=pytest.mark.slow)])
def test_multiclass_model_does_not_depend_on_n_jobs(multiclass, n_rows):
    X, signal = make_regression_data(n_rows)
    y = np.digitize(signal, [-1, 0, 1, 2])
    expected = make_estimator(multiclass, n_estimators=3, n_jobs=1).fit(X, y)
    for n_jobs in (2, 64):
        model = make_estimator(multiclass, n_estimators=3, n_jobs=n_jobs).fit(X, y)
        assert_same_model(model, expected)


@pytest.mark.bounds_checked
def test_model_does_not_depend_on_histogram_pool_size(monkeypatch):
    X, signal = make_mixed_frame(5000)
    expected = fit_estimator(GradientBoostingRegressor, X, signal, n_estimators=5)
    monkeypatch.setattr(tree_learner, "HISTOGRAM_POOL_BYTES", 0)
    assert_same_model(fit_estimator(GradientBoostingRegressor, X, signal, n_estimators=5), expected)


@pytest.mark.parametrize(
    ("n_jobs", "expected"), [(None, 8), (-1, 8), (-2, 7), (-20, 1), (3, 3), (20, 8)]
)
def test_n_jobs_follows_joblib_convention(monkeypatch, n_jobs, expected):
    monkeypatch.setattr(threads, "_count_available_cpus", lambda: 8)
    assert threads.resolve_n_threads(n_jobs) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_jobs": 1}, 1),
        ({"n_jobs": -2}, 7),
        ({"n_jobs": 3, "prefer": "threads"}, 3),
        ({"backend": "threading"}, 8),
        ({"require": "sharedmem"}, 8),
    ],
)
def test_default_n_jobs_follows_joblib_config(monkeypatch, config, expected):
    monkeypatch.setattr(threads, "_count_available_cpus", lambda: 8)
    with joblib.parallel_config(**config):
        assert threads.resolve_n_threads(None) == expected
        assert threads.resolve_n_threads(5) == 5


@contextlib.contextmanager
def limit_numba_threads(n_threads):
    previous = numba.get_num_threads()
    numba.set_num_threads(n_threads)
    try:
        yield
    finally:
        numba.set_num_threads(previous)


@pytest.mark.skipif(threads.resolve_n_threads(-1) == 1, reason="requires two CPUs")
@pytest.mark.parametrize(
    "limit_threads",
    [lambda: joblib.parallel_config(n_jobs=1), lambda: limit_numba_threads(1)],
    ids=["joblib", "numba"],
)
def test_limit_of_one_thread_applies_to_fit_and_predict(
    representative_estimator, limit_threads, monkeypatch
):
    X, signal = make_regression_data(20_000, 8)
    monkeypatch.setattr(threads, "get_driver_address", lambda: pytest.fail("launched threads"))
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("started a thread"))
    with limit_threads():
        model = fit_estimator(representative_estimator, X, signal, n_estimators=2, max_depth=3)
        assert len(model.predict(X)) == len(X)
        assert threads.resolve_n_threads(2) == 2


SUBPROCESS_SETUP = """
from tests.helpers import ESTIMATORS, REGRESSORS
from tests.helpers import fit_estimator, make_regression_data, predict_scores

X, signal = make_regression_data(20_000, 8)

def fit_and_predict_all(n_jobs=None):
    params = {"n_estimators": 10, "max_depth": 6, "n_jobs": n_jobs}
    models = (fit_estimator(estimator, X, signal, **params) for estimator in ESTIMATORS)
    return [predict_scores(model, X).tobytes() for model in models]
"""


def run_with_setup(code, **environment_variables):
    return run_python(SUBPROCESS_SETUP + textwrap.dedent(code), **environment_variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    "threading_layer", ["default", pytest.param("workqueue", marks=pytest.mark.slow)]
)
def test_concurrent_fits_followed_by_a_fork(threading_layer):
    code = """
        import os
        from concurrent.futures import ThreadPoolExecutor

        expected = fit_and_predict_all(n_jobs=1)
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(fit_and_predict_all, [None] * 12)) == [expected] * 12
        assert fit_and_predict_all() == expected
        if hasattr(os, "fork"):
            if os.fork() == 0:
                os._exit(0 if fit_and_predict_all() == expected else 1)
            assert os.wait()[1] == 0
        print("done")
    """
    assert run_with_setup(code, NUMBA_THREADING_LAYER=threading_layer) == "done"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_first_import_after_a_fork():
    code = """
        import os, numba

        @numba.njit(parallel=True)
        def sum_range(stop):
            total = 0
            for index in numba.prange(stop):
                total += index
            return total

        sum_range(100)
        if os.fork() == 0:
            from fasttrees import GradientBoostingRegressor
            from tests.helpers import make_regression_data
            X, y = make_regression_data(20_000, 8)
            model = GradientBoostingRegressor(n_estimators=30).fit(X, y)
            os._exit(0 if model.score(X, y) > 0.5 else 1)
        assert os.wait()[1] == 0

        from fasttrees.kernels.runtime import acquire_threads
        with acquire_threads(2) as thread_context:  # the parent keeps its threads
            print(thread_context.n_threads)
    """
    assert run_python(code) == "2"


@pytest.mark.slow
def test_start_method_can_be_set_after_a_fit():
    code = """
        import multiprocessing

        for regressor in REGRESSORS:
            model = fit_estimator(regressor, X, signal, n_estimators=2, max_depth=3, verbose=True)
            model.predict(X)
        multiprocessing.set_start_method("spawn")
        model.fit(X, signal)
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert run_with_setup(code) == "spawn"


@pytest.mark.slow
def test_parallel_user_code_on_the_workqueue_layer():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import numba, numpy as np
        from fasttrees import GradientBoostingRegressor

        @numba.njit(parallel=True, nogil=True)
        def subtract(left, right):
            difference = np.empty(len(left))
            for index in numba.prange(len(left)):
                difference[index] = left[index] - right[index]
            return difference

        class SquaredError:
            def loss(self, y, raw):
                return subtract(raw, y) ** 2 / 2

            def gradients(self, y, raw):
                return subtract(raw, y), np.ones_like(raw)

        def compute_score(model, X, y):
            return -np.abs(subtract(model.predict(X), y)).mean()

        def fit_and_predict(params, n_rows=20_000):
            model = GradientBoostingRegressor(n_estimators=20, **params)
            return model.fit(X[:n_rows], signal[:n_rows]).predict(X).tobytes()

        cases = [{"scoring": compute_score}, {"loss": SquaredError()}, {}]
        callbacks = [lambda progress: subtract(signal, signal)]
        for params in cases:  # the folds run on several threads
            params = params | {"cv": 4, "callbacks": callbacks}
            assert fit_and_predict(params, 500) == fit_and_predict(params | {"n_jobs": 1}, 500)
        expected = list(map(fit_and_predict, cases))
        with ThreadPoolExecutor(3) as pool:  # one fit launches while another runs user code
            assert list(pool.map(fit_and_predict, cases[::-1] * 3)) == expected[::-1] * 3
        print(numba.threading_layer())
    """
    assert run_with_setup(code, NUMBA_THREADING_LAYER="workqueue") == "workqueue"


@pytest.mark.slow
@pytest.mark.parametrize("variable_name", ["LOKY_MAX_CPU_COUNT", "NUMBA_NUM_THREADS"])
def test_single_cpu_loads_no_threading_layer(variable_name):
    code = """
        import numba
        from fasttrees.kernels.runtime.threads import is_threading_layer_loaded

        fit_and_predict_all(n_jobs=8)
        print(is_threading_layer_loaded())
        numba.get_num_threads()  # loads the layer, which shows that the check can be True
        print(is_threading_layer_loaded())
    """
    assert run_with_setup(code, **{variable_name: 1}).split() == ["False", "True"]


def test_fit_preserves_numba_thread_count_and_environment(estimator):
    n_threads = numba.get_num_threads()
    environment = dict(os.environ)
    fit_estimator(estimator, *make_regression_data(20_000), n_estimators=2, n_jobs=2)
    assert numba.get_num_threads() == n_threads
    assert dict(os.environ) == environment


@pytest.mark.slow
def test_interrupted_fit_preserves_the_previous_model():
    code = """
        import _thread, threading, pytest
        from fasttrees.kernels.runtime import threads

        for regressor in REGRESSORS:
            model = fit_estimator(regressor, X, signal, n_estimators=2)
            expected = predict_scores(model, X)
            if "pruning" in model.get_params():
                slow_params = {"pruning": "cost_complexity", "cv": 500}
            else:
                slow_params = {"n_estimators": 10**4}
            if "bootstrap" in model.get_params():
                slow_params["max_depth"] = 4
            threading.Timer(0.3, _thread.interrupt_main).start()
            with pytest.raises(KeyboardInterrupt):
                model.set_params(**slow_params).fit(X[:, :4], -signal)
            assert (predict_scores(model, X) == expected).all()
            assert not threads._launch_lock.locked()
        print("done")
    """
    assert run_with_setup(code) == "done"


@pytest.mark.parametrize(
    ("parallel_seconds", "min_parallel_rounds", "max_parallel_rounds"),
    [(0.6, 999, 999), (100, 3, 10)],
)
def test_slow_parallel_rounds_fall_back_to_one_thread(
    monkeypatch, parallel_seconds, min_parallel_rounds, max_parallel_rounds
):
    serial_seconds = 1
    elapsed_seconds = 0.0
    monkeypatch.setattr(thread_fallback, "perf_counter", lambda: elapsed_seconds)
    two_threads = ThreadContext(driver_address=1, n_threads=2)
    policy = thread_fallback.ThreadFallbackPolicy(two_threads, 1000)
    n_parallel_rounds = 0
    for _ in range(1000):
        with policy.time_round() as context:
            if context.n_threads == 1:
                elapsed_seconds += serial_seconds
            else:
                elapsed_seconds += parallel_seconds
                n_parallel_rounds += 1
    assert min_parallel_rounds <= n_parallel_rounds <= max_parallel_rounds
