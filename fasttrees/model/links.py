"""Inverse link functions, which map raw predictions to the scale of the target."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from fasttrees.kernels.predict.probabilities import compute_probabilities
from fasttrees.utils.typing import Float64Array


@dataclass(frozen=True)
class Link:
    """An inverse link function and its properties. Call it on raw predictions.

    Attributes
    ----------
    name : str
        The value of `Ensemble.transform`, and of the "transform" key in a model file.
    is_identity : bool
        Whether raw predictions are already on the scale of the target.
    is_binary : bool
        Whether each output is the probability of the second of two classes.
    is_multiclass : bool
        Whether the outputs are the probabilities of mutually exclusive classes.
    is_quantile : bool
        Whether the outputs are quantiles of one target.
    """

    name: str
    _function: Callable[[Float64Array], Float64Array] = field(repr=False, compare=False)
    is_identity: bool = False
    is_binary: bool = False
    is_multiclass: bool = False
    is_quantile: bool = False

    def __call__(self, raw: Float64Array) -> Float64Array:
        """Apply the inverse link function.

        Parameters
        ----------
        raw : ndarray of shape (n_samples, n_outputs)
            Raw predictions.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs)
            Predictions on the scale of the target.
        """
        return self._function(raw)

    def __reduce__(self) -> tuple[Callable[[str], "Link"], tuple[str]]:
        """Unpickle as the module's instance, so that links can be compared with `is`."""
        return get_link, (self.name,)


IDENTITY = Link("identity", np.asarray, is_identity=True)
PROBABILITY = Link("chance", np.asarray, is_identity=True, is_binary=True)
LOGISTIC = Link("logistic", special.expit, is_binary=True)
SOFTMAX = Link("softmax", functools.partial(special.softmax, axis=1), is_multiclass=True)
PROBIT = Link("probit", special.ndtr, is_binary=True)
EXP = Link("exp", np.exp)
SORTED = Link("sorted", np.sort, is_quantile=True)  # sorting removes quantile crossings

LINKS = {
    link.name: link for link in (IDENTITY, PROBABILITY, LOGISTIC, SOFTMAX, PROBIT, EXP, SORTED)
}


def get_link(transform: str) -> Link:
    """Return the link whose name is `transform`."""
    return LINKS[transform]


def compute_class_probabilities(link: Link, raw: Float64Array) -> Float64Array:
    """Return one probability column per class, for the LOGISTIC or SOFTMAX link.

    `raw` has shape (n_samples, n_outputs). LOGISTIC with several outputs is a multilabel model,
    whose result has one column per label.
    """
    is_logistic = link is LOGISTIC
    if is_logistic and raw.shape[1] > 1:
        return link(raw)
    probabilities = np.empty((len(raw), 2) if is_logistic else raw.shape)
    compute_probabilities(is_logistic, raw, probabilities)
    return probabilities
