"""User-defined losses, written with NumPy."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.data.feature_matrix import Array
from fasttrees.kernels.boosting.gradients import LOSS_BLOCK_ROWS, ScoreBuffers
from fasttrees.kernels.runtime import ThreadContext, guard_user_code
from fasttrees.model.links import IDENTITY
from fasttrees.train.boosting.losses import Loss
from fasttrees.train.training_data import Targets, find_next_power_of_two
from fasttrees.utils.typing import Float64Array, Int64Array


@runtime_checkable
class CustomLoss(Protocol):
    """The interface of a user-defined ``loss`` for gradient boosting.

    Both methods receive read-only arrays for the rows of a fit or of one fold, possibly on several
    threads at once. The library applies the sample weights. A regressor predicts ``exp(raw)`` if
    the object has the attribute ``link = "log"``.

    A method that has a parameter named ``rows`` also receives the index of each row in ``X``, with
    which it can look up per-row state. The rows of ``X_val`` are numbered after those of ``X``.
    """

    def loss(self, y: Array, raw: Float64Array) -> ArrayLike:
        """Compute the unweighted loss of each row.

        Parameters
        ----------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Targets. For a classifier, indices into ``classes_``.
        raw : ndarray of shape (n_samples,) or (n_samples, n_scores)
            Raw scores, before the inverse link function.

        Returns
        -------
        array-like of shape (n_samples,)
            The loss of each row.
        """

    def gradients(self, y: Array, raw: Float64Array) -> tuple[ArrayLike, ArrayLike]:
        """Compute the derivatives of each row's loss with respect to its raw scores.

        Parameters
        ----------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Targets. For a classifier, indices into ``classes_``.
        raw : ndarray of shape (n_samples,) or (n_samples, n_scores)
            Raw scores, before the inverse link function.

        Returns
        -------
        gradients : array-like with the shape of `raw`
            First derivatives.
        hessians : array-like with the shape of `raw`
            Second derivatives, or a positive approximation. They must not be negative.
        """


class _Evaluation(NamedTuple):
    gradients: Float64Array  # (n_rows, n_scores)
    hessians: Float64Array  # (n_rows, n_scores)
    losses: Float64Array  # (n_rows,)


def _validate_result(
    values: ArrayLike, shape: tuple[int, ...], method: str, description: str
) -> Float64Array:
    array = np.asarray(values, np.float64)
    prefix = f"loss.{method}(y, raw) returned {description}"
    if array.shape != shape:
        raise ValueError(f"{prefix} of shape {array.shape}; expected shape {shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{prefix} that contain NaN or infinity.")
    return array


class CustomLossAdapter(Loss):
    """Wraps a `CustomLoss`. The link, baseline and step limits come from `builtin_loss`.

    `rows` holds the user's index of each row of `targets`, followed by those of validation rows.
    """

    def __init__(
        self, custom_loss: CustomLoss, builtin_loss: Loss, targets: Targets, rows: Int64Array
    ) -> None:
        self._rows = rows
        self._methods_with_rows = [
            name
            for name in ("loss", "gradients")
            if "rows" in inspect.signature(getattr(custom_loss, name)).parameters
        ]
        self._custom_loss = custom_loss
        self._builtin_loss = builtin_loss
        self.link = builtin_loss.link
        self.outputs = builtin_loss.outputs
        baseline = builtin_loss.compute_baseline_prediction(targets)[self.outputs]
        raw = np.tile(baseline, (len(targets.y), 1))
        if targets.offsets is not None:
            raw += targets.offsets[:, None]
        mean_hessians = self._evaluate(targets.y, raw).hessians.mean(axis=0)
        if not mean_hessians.all():
            raise ValueError(
                "loss.gradients(y, raw) returned all-zero hessians for output "
                f"{mean_hessians.argmin()}. Return a positive approximation, such as "
                "np.ones_like(raw)."
            )
        self.scalings = list(builtin_loss.scalings)
        if self.link is IDENTITY:  # the hessians of such a loss can have any unit
            for index, mean_hessian in enumerate(mean_hessians):
                hessian_scale = find_next_power_of_two(mean_hessian)
                self.scalings[index] = self.scalings[index]._replace(
                    hessian_scale=hessian_scale, dispersion=mean_hessian / hessian_scale
                )

    def replace_rows(self, rows: Int64Array) -> Loss:
        """Return the same loss for the rows that have the user's indices `rows`."""
        loss = copy.copy(self)
        loss._rows = rows
        return loss

    def select_rows(self, rows: Int64Array | slice) -> Loss:
        return self.replace_rows(self._rows[rows])

    def _call_method(self, name: str, y: Array, raw: Float64Array) -> Any:
        method: Callable[..., Any] = getattr(self._custom_loss, name)
        keywords = {"rows": self._rows[: len(y)].copy()} if name in self._methods_with_rows else {}
        with guard_user_code():
            return method(y, raw, **keywords)

    def _evaluate(self, y: Array, raw: Float64Array) -> _Evaluation:
        """Call the user's methods on read-only copies, and validate the results."""
        user_y = y.astype(np.float64 if y.dtype.kind == "f" else np.int64)
        user_raw = raw.flatten() if raw.shape[1] == 1 else raw.copy()
        user_y.flags.writeable = False
        user_raw.flags.writeable = False
        user_gradients, user_hessians = self._call_method("gradients", user_y, user_raw)
        gradients = _validate_result(user_gradients, user_raw.shape, "gradients", "gradients")
        hessians = _validate_result(user_hessians, user_raw.shape, "gradients", "hessians")
        if hessians.min() < 0:
            raise ValueError(
                f"loss.gradients(y, raw) returned the negative hessian {hessians.min()}. Clip "
                "hessians to a small positive value."
            )
        user_losses = self._call_method("loss", user_y, user_raw)
        losses = _validate_result(user_losses, (len(y),), "loss", "losses")
        return _Evaluation(gradients.reshape(raw.shape), hessians.reshape(raw.shape), losses)

    def compute_baseline_prediction(self, targets: Targets) -> Float64Array:
        return self._builtin_loss.compute_baseline_prediction(targets)

    def compute_gradients(self, threads: ThreadContext, buffers: ScoreBuffers, y: Array) -> None:
        mask_bytes = buffers.subset_masks.view(np.uint8)
        subsets = np.unpackbits(mask_bytes, axis=1, bitorder="little").view(np.bool_)
        n_rows = np.count_nonzero(subsets)
        gradients, hessians, losses = self._evaluate(y.T[:n_rows], buffers.raw.T[:n_rows])
        weights = buffers.weights[:n_rows] if len(buffers.weights) else np.float32(1)
        for index, scaling in enumerate(self.scalings):
            hessian_factor = 1 / scaling.hessian_scale
            gradient_factor = hessian_factor / scaling.score_scale
            grad_hess = buffers.grad_hess[index].reshape(-1, 2)[:n_rows]
            grad_hess[:, 0] = gradients[:, index] * gradient_factor * weights
            grad_hess[:, 1] = hessians[:, index] * hessian_factor * weights
        subset_losses = np.where(subsets[:, :n_rows], losses * weights, 0).T
        block_starts = np.arange(0, n_rows, LOSS_BLOCK_ROWS)
        buffers.losses[:, :2] = np.add.reduceat(subset_losses, block_starts)
