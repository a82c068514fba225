"""BART's MCMC iterations, and prediction from its posterior draws."""

from fasttrees import BARTRegressor

from .datasets import ROW_COUNT, compute_signal, generate_dense_features


class Bart:
    timeout = 600

    def setup(self):
        self.X = generate_dense_features(ROW_COUNT // 10)
        self.y = compute_signal(self.X)
        self.model = self.create_model().fit(self.X[:1000], self.y[:1000])
        self.model.predict_draws(self.X[:1000])

    def create_model(self):
        return BARTRegressor(n_burn=50, n_draws=50, thin=1, n_chains=1, init="root")

    def time_fit(self):
        self.create_model().fit(self.X, self.y)

    def time_predict_draws(self):
        self.model.predict_draws(self.X)
