"""Binning, histograms, fitting, prediction, memory and startup."""

import textwrap

from fasttrees import Dataset, GradientBoostingClassifier, GradientBoostingRegressor, explain

from .datasets import FIXED_PARAMS, ROW_COUNT, generate_dense_classification


def create_booster(**params):
    return GradientBoostingClassifier(**FIXED_PARAMS | params)


class WarmCacheBenchmark:
    """Compiles the kernels in `setup`, so that timings exclude compilation."""

    timeout = 600

    def setup(self, *parameters):
        self.X, self.y = generate_dense_classification(ROW_COUNT)
        self.model = create_booster().fit(self.X[:70_000], self.y[:70_000])
        self.model.predict_proba(self.X[:1])
        self.model.predict_proba(self.X[:1000])


class Binning(WarmCacheBenchmark):
    def time_dataset(self):
        Dataset(self.X)


class Histograms(WarmCacheBenchmark):
    def setup(self):
        super().setup()
        self.dataset = Dataset(self.X, self.y)

    def time_root_histograms(self):
        """With max_leaf_nodes=2, each round builds only the root histogram."""
        create_booster(max_leaf_nodes=2, n_estimators=50).fit(self.dataset)


class Fit(WarmCacheBenchmark):
    param_names = ("row_count", "leaf_count")
    params = ([1_000, ROW_COUNT], [31, 255])

    def time_fit(self, row_count, leaf_count):
        create_booster(max_leaf_nodes=leaf_count).fit(self.X[:row_count], self.y[:row_count])


class RowSampling(WarmCacheBenchmark):
    def setup(self):
        super().setup()
        GradientBoostingClassifier().fit(self.X[:1000], self.y[:1000])

    def time_gradient_sample(self):
        create_booster(subsample=0.1, sampling="gradient").fit(self.X, self.y)

    def time_defaults(self):
        GradientBoostingClassifier().fit(self.X[:20_000], self.y[:20_000])


class Losses(WarmCacheBenchmark):
    param_names = ("loss",)
    params = (["huber", "quantile", "tweedie"],)

    def setup(self, loss):
        super().setup()
        self.y = abs(self.X[:, 0] + self.y)
        GradientBoostingRegressor(loss=loss, **FIXED_PARAMS).fit(self.X[:1000], self.y[:1000])

    def time_fit(self, loss):
        GradientBoostingRegressor(loss=loss, **FIXED_PARAMS).fit(self.X, self.y)


class Memory(WarmCacheBenchmark):
    def peakmem_fit(self):
        create_booster(n_estimators=10).fit(self.X, self.y)


class Predict(WarmCacheBenchmark):
    param_names = ("row_count",)
    params = ([1, 100, ROW_COUNT],)

    def time_predict_proba(self, row_count):
        self.model.predict_proba(self.X[:row_count])


class Explain(WarmCacheBenchmark):
    def setup(self):
        super().setup()
        explain.shap_values(self.model, self.X[:1000])

    def time_shap_values(self):
        explain.shap_values(self.model, self.X[:20_000])

    def time_partial_dependence(self):
        explain.partial_dependence(self.model, self.X[:20_000], 0)


class Startup(WarmCacheBenchmark):
    """Time of a small fit and prediction in a new process, excluding imports."""

    param_names = ("cache_state",)
    params = (["cold", "warm"],)
    repeat = rounds = 1

    def setup(self, cache_state):
        super().setup()
        GradientBoostingClassifier().fit(self.X[:1000], self.y[:1000])

    def timeraw_first_fit(self, cache_state):
        setup_code = f"""
            import os, tempfile, numpy
            cache_directory = tempfile.TemporaryDirectory()
            if {cache_state == "cold"}:
                os.environ["NUMBA_CACHE_DIR"] = cache_directory.name
            from fasttrees import GradientBoostingClassifier
            X = numpy.random.default_rng(0).normal(size=(1000, 28))
        """
        statement = "GradientBoostingClassifier().fit(X, X[:, 0] > 0).predict_proba(X)"
        return statement, textwrap.dedent(setup_code)
