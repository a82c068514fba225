"""Rows that are scored after each round, but have no effect on the fit."""

from collections.abc import Sequence

import numpy as np

from fasttrees.data.binning.binned_matrix import fetch_bins
from fasttrees.data.feature_matrix import FeatureMatrix
from fasttrees.kernels.boosting.gradients import TRAINING
from fasttrees.kernels.runtime import SINGLE_THREAD
from fasttrees.model.ensemble import Ensemble
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.boosting.params import BoostingParams
from fasttrees.train.boosting.score_tracker import ScoreTracker
from fasttrees.train.training_data import TrainingData


class EvalSet:
    """Keeps the raw predictions of `data`, which must be binned like the training rows."""

    def __init__(self, data: TrainingData, loss: Loss, params: BoostingParams) -> None:
        self._data = data._replace(bins=fetch_bins(data.bins), feature_matrix=None)
        self._loss = loss
        self._params = params
        self._inputs: FeatureMatrix | None = None

    def _initialize(self, model: Ensemble) -> FeatureMatrix:
        data = self._data
        self._tracker = ScoreTracker(data, self._loss, model.base)
        self._raw = np.tile(model.base, (len(data.y), 1))
        self._raw[:, self._loss.outputs] = self._tracker.buffers.raw[:, : len(data.y)].T
        return model._feature_transform.append_encoded_columns(data.to_feature_matrix())

    def add_round(self, model: Ensemble) -> Sequence[float]:
        """Add the trees of `model`. Return the fit's own score, followed by the extra scores."""
        if self._inputs is None:
            self._inputs = self._initialize(model)
        params = self._params
        data = self._data
        self._raw += model._sum_trees(self._inputs, None, params.n_threads) - model.base
        scores = [scorer(self._raw, data.y, data.weights) for scorer in params.extra_scorers]
        if params.scorer is not None:
            return [params.scorer(self._raw, data.y, data.weights), *scores]
        buffers = self._tracker.buffers
        buffers.raw[:, : len(data.y)] = self._raw[:, self._loss.outputs].T
        self._loss.compute_gradients(SINGLE_THREAD, buffers, self._tracker.y)
        losses = self._tracker.compute_mean_losses(buffers.losses)[:, TRAINING]
        return [-float(np.mean(losses * self._loss.term_scales)), *scores]
