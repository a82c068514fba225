"""The built-in losses of gradient boosting."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.boosting import gradients
from fasttrees.kernels.boosting.gradients import ScoreBuffers
from fasttrees.kernels.runtime import ThreadContext
from fasttrees.model.links import EXP, IDENTITY, LOGISTIC, SOFTMAX, Link
from fasttrees.train.training_data import Targets, find_next_power_of_two
from fasttrees.utils.typing import Float64Array, Int64Array

ABSENT_CLASS_SCORE = -1000.0  # raw score of a class with zero weight; exp() underflows to zero
HUBER_DELTA_IN_MADS = 2.0  # median absolute deviations; 95% efficient on normal noise
INLIER_FRACTION = 0.8
MIN_TARGET_SCALE = 1e-150  # its square is still a normal float64


class GradientScaling(NamedTuple):
    """The units of one raw score's float32 gradients and hessians, and the limits on its steps.

    The true hessian is the stored one times `hessian_scale`. The true gradient is the stored one
    times `hessian_scale * score_scale`.
    """

    score_scale: float = 1.0
    hessian_scale: float = 1.0
    dispersion: float = 1.0  # the stored hessian that carries the information of one row
    max_step: float = math.inf
    min_sum_hessians: float = 0.0  # lower bound on a Newton step's divisor, for rows of weight 1
    quantile: float | None = None  # if set, leaves hold this quantile of their rows' residuals


class Loss:
    """A loss function of the raw scores."""

    link: Link = IDENTITY
    outputs: Int64Array = np.zeros(1, np.int64)  # the ensemble output of each trained score
    scalings: list[GradientScaling]  # one for each trained score
    # The loss is the mean of one term for each entry. Kernels store a term divided by its scale, in
    # columns 2 * index + TRAINING and 2 * index + VALIDATION of `ScoreBuffers.losses`.
    term_scales: Sequence[float] = (1.0,)

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        """Return the best constant raw score for each output of the ensemble."""
        raise NotImplementedError

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        """Write the gradients, hessians and loss sums at `buffers.raw` to `buffers`."""
        raise NotImplementedError

    def estimate_inlier_loss(self, targets: Targets) -> float:
        """Return a bound on the baseline's loss without outliers, if the loss ignores outliers."""
        return math.inf

    def select_rows(self, rows: Int64Array | slice) -> "Loss":
        """Return the loss for a subset of the rows. Only a user-defined loss depends on it."""
        return self

    def compute_constant_term(self, y: Array) -> Float64Array | None:
        """Return the part of the loss that depends only on `y`, which kernels omit.

        The last axis is the row, and a first one is the term if there are several.
        """
        return None


def _subtract_offsets(targets: Targets) -> Float64Array:
    return targets.y if targets.offsets is None else targets.y - targets.offsets


def _compute_quantile(values: Float64Array, quantile: float, weights: Float64Array | None) -> float:
    return float(np.quantile(values, quantile, method="inverted_cdf", weights=weights))


def _estimate_inlier_error(loss: Loss, targets: Targets) -> float:
    errors = np.abs(_subtract_offsets(targets) - loss.compute_baseline_prediction(targets))
    return float(np.quantile(errors, INLIER_FRACTION))


class SquaredError(Loss):
    def __init__(self, targets: Targets) -> None:
        y = _subtract_offsets(targets)
        magnitude = float(np.ptp(y)) or float(abs(y[0])) or 1.0
        score_scale = find_next_power_of_two(max(magnitude, MIN_TARGET_SCALE))
        self.scalings = [GradientScaling(score_scale=score_scale)]
        self.term_scales = [score_scale * score_scale]

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        y = _subtract_offsets(targets)
        # Centering first reproduces a constant target exactly.
        return np.array([y[0] + np.average(y - y[0], weights=targets.weights)])

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        gradients.compute_squared_error_gradients(threads, buffers, y, self.scalings[0].score_scale)


class Huber(Loss):
    def __init__(self, delta: float, targets: Targets) -> None:
        self._delta = delta
        score_scale = find_next_power_of_two(delta)
        # Errors above delta have small hessians, which a fixed regularization would swamp.
        errors = np.abs(_subtract_offsets(targets) - self.compute_baseline_prediction(targets))
        dispersion = float(np.median(delta / np.maximum(errors, delta)))
        self.scalings = [GradientScaling(score_scale=score_scale, dispersion=dispersion)]
        self.term_scales = [score_scale * score_scale]

    @staticmethod
    def estimate_delta(targets: Targets) -> float:
        """Return a delta for errors like those of the median of `targets`."""
        y = _subtract_offsets(targets)
        deviations = np.abs(y - _compute_quantile(y, 0.5, targets.weights))
        median_deviation = _compute_quantile(deviations, 0.5, targets.weights)
        if not median_deviation and deviations.any():  # more than half of the targets are equal
            median_deviation = float(np.median(deviations[deviations > 0]))
        return HUBER_DELTA_IN_MADS * max(median_deviation or 1.0, MIN_TARGET_SCALE)

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        return np.array([_compute_quantile(_subtract_offsets(targets), 0.5, targets.weights)])

    def estimate_inlier_loss(self, targets: Targets) -> float:
        return self._delta * _estimate_inlier_error(self, targets)

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        scale = self.scalings[0].score_scale
        gradients.compute_huber_gradients(threads, buffers, y, scale, self._delta / scale)


class Pinball(Loss):
    """The quantile loss. With quantile=0.5 and loss_scale=2 it is the absolute error."""

    def __init__(self, quantile: float, loss_scale: float = 1.0) -> None:
        self._quantile = quantile
        self.scalings = [GradientScaling(quantile=quantile)]
        self.term_scales = [loss_scale]

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        y = _subtract_offsets(targets)
        return np.array([_compute_quantile(y, self._quantile, targets.weights)])

    def estimate_inlier_loss(self, targets: Targets) -> float:
        return self.term_scales[0] * _estimate_inlier_error(self, targets)

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        gradients.compute_pinball_gradients(threads, buffers, y, self._quantile)


class Tweedie(Loss):
    """The Tweedie deviance with a log link. power=1 is Poisson, and power=2 is gamma."""

    link = EXP
    MAX_STEP = 2.0  # a Newton step from far below overshoots an exponential

    def __init__(self, power: float, targets: Targets) -> None:
        self._power = power
        self._target_mean = float(np.average(targets.y, weights=targets.weights))
        hessian_scale = self._target_mean ** (2 - power)
        scaling = GradientScaling(
            hessian_scale=hessian_scale,
            dispersion=self._estimate_dispersion(targets),
            max_step=self.MAX_STEP,
        )
        self.scalings = [scaling]
        self.term_scales = [2 * hessian_scale]

    def _estimate_dispersion(self, targets: Targets) -> float:
        """Return the mean squared gradient over the mean hessian, at the baseline."""
        offsets = np.zeros(1) if targets.offsets is None else targets.offsets
        y = targets.y / self._target_mean
        predicted = np.exp(self.compute_baseline_prediction(targets) + offsets) / self._target_mean
        squared_gradients = ((y - predicted) * predicted ** (1 - self._power)) ** 2
        hessians = np.broadcast_to(predicted ** (2 - self._power), len(y))
        mean_square = np.average(squared_gradients, weights=targets.weights)
        return float(mean_square / np.average(hessians, weights=targets.weights))

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        y, weights, offsets = targets
        if offsets is None:
            offsets = np.zeros(len(y))
        max_offset = offsets.max()  # subtracted so that exp() cannot overflow
        shifted = offsets - max_offset
        observed = np.average(y * np.exp((1 - self._power) * shifted), weights=weights)
        expected = np.average(np.exp((2 - self._power) * shifted), weights=weights)
        if not observed:  # a fold may hold only zeros
            observed = self._target_mean / len(y)
        return np.array([math.log(observed / expected) - max_offset])

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        gradients.compute_tweedie_gradients(threads, buffers, y, self._target_mean, self._power)

    def compute_constant_term(self, y: Array) -> Float64Array:
        y = y / self._target_mean
        power = self._power
        if power == 1:
            return special.xlogy(y, y) - y
        if power == 2:
            return -np.log(y) - 1
        return y ** (2 - power) / ((1 - power) * (2 - power))


class LogLoss(Loss):
    """Cross-entropy. Targets are indices into `present_classes`, the classes with nonzero weight.

    Two present classes share one raw score. Otherwise each present class has its own.
    """

    # Hessians vanish as probabilities approach 0 or 1, and plain Newton steps then diverge or
    # overfit. min_sum_hessians is the hessian of one row with probability 0.5.
    SCALING = GradientScaling(max_step=10.0, min_sum_hessians=0.25)

    def __init__(self, present_classes: Int64Array, n_classes: int) -> None:
        self.present_classes = present_classes
        self.n_classes = n_classes
        self.link = LOGISTIC if n_classes == 2 else SOFTMAX
        if n_classes != 2:
            self.outputs = present_classes[1:] if len(present_classes) == 2 else present_classes
        self.scalings = [self.SCALING] * len(self.outputs)

    @staticmethod
    def find_present_classes(baseline: Float64Array, link: Link) -> Int64Array:
        """Return the classes to which a model with this baseline gives a nonzero probability."""
        class_scores = np.array([-baseline[0], baseline[0]]) if link is LOGISTIC else baseline
        return np.flatnonzero(class_scores > ABSENT_CLASS_SCORE)

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        y, weights, offsets = targets
        class_weights = np.bincount(y, weights, len(self.present_classes)).astype(np.float64)
        # A fold may lack a class, which then counts as half of the lightest row.
        class_weights[class_weights == 0] = 0.5 if weights is None else weights.min() / 2
        log_weights = np.log(class_weights)
        reference = log_weights.mean() if len(log_weights) > 2 else log_weights[0]
        baseline = np.full(self.n_classes, ABSENT_CLASS_SCORE)
        baseline[self.present_classes] = log_weights - reference
        if self.n_classes != 2:
            return baseline
        if offsets is None or len(class_weights) == 1:
            return np.diff(baseline)

        # Bisect for the intercept at which the mean probability equals the positive fraction.
        positive_fraction = class_weights[1] / class_weights.sum()
        low = baseline[1] - offsets.max()
        high = baseline[1] - offsets.min()
        while high - low > 1e-4 * max(1, abs(low)):
            middle = (low + high) / 2
            if np.average(special.expit(middle + offsets), weights=weights) < positive_fraction:
                low = middle
            else:
                high = middle
        return np.array([(low + high) / 2])

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        if len(self.present_classes) == 2:
            gradients.compute_binary_log_loss_gradients(threads, buffers, y)
        else:
            gradients.compute_multiclass_log_loss_gradients(threads, buffers, y)


class MultiOutputLoss(Loss):
    """The mean of several single-score losses: one for each column of y, or all for the same y."""

    def __init__(self, losses: list[Loss], link: Link) -> None:
        self._losses = losses
        self.link = link
        self.outputs = np.arange(len(losses))
        self.scalings = [loss.scalings[0] for loss in losses]
        self.term_scales = [loss.term_scales[0] for loss in losses]

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        baselines = [
            loss.compute_baseline_prediction(targets.select_output(index))
            for index, loss in enumerate(self._losses)
        ]
        return np.concatenate(baselines)

    def estimate_inlier_loss(self, targets: Targets) -> float:
        bounds = [
            loss.estimate_inlier_loss(targets.select_output(index))
            for index, loss in enumerate(self._losses)
        ]
        return math.prod(bound ** (1 / len(bounds)) for bound in bounds)

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        term_sums = np.zeros_like(buffers.losses)
        for index, loss in enumerate(self._losses):
            output = slice(index, index + 1)
            view = buffers._replace(raw=buffers.raw[output], grad_hess=buffers.grad_hess[output])
            loss.compute_gradients(threads, view, y if y.ndim == 1 else y[index])
            term_sums[:, 2 * index : 2 * index + 2] = buffers.losses[:, :2]
        buffers.losses[:] = term_sums

    def compute_constant_term(self, y: Array) -> Float64Array | None:
        if self.link is not EXP:
            return None
        terms = [loss.compute_constant_term(y[:, index]) for index, loss in enumerate(self._losses)]
        return np.array(terms)


def combine_losses(losses: list[Loss]) -> Loss:
    """Return one loss for all outputs, given a loss for each."""
    return losses[0] if len(losses) == 1 else MultiOutputLoss(losses, losses[0].link)
