"""A task for each regression loss, with the parameters of the libraries that support it."""

import functools

import numpy as np
from scipy import special
from sklearn import metrics

from benchmarks.asv.datasets import compute_signal, generate_dense_features
from benchmarks.compare.adapters import FASTTREES
from benchmarks.compare.tasks import split_into_task

ROW_COUNT = 500_000


def compute_huber_loss(y, predictions):
    return special.huber(2.0, y - predictions).mean()


def _make_task(sample_targets, metric, library_params):
    X = generate_dense_features(ROW_COUNT + 100_000)
    signal = compute_signal(X).astype(np.float64)
    y = sample_targets(np.random.default_rng(5), signal).astype(np.float64)
    return split_into_task(
        X, y, ROW_COUNT, class_count=0, regression_metric=metric, library_params=library_params
    )


def _sample_student_t(rng, signal):
    return signal + rng.standard_t(3, len(signal))


def get_loss_tasks():
    """Return a function that makes the task, for each loss."""
    definitions = {
        "absolute error": (
            _sample_student_t,
            metrics.mean_absolute_error,
            {
                FASTTREES: {"loss": "absolute_error"},
                "LightGBM": {"objective": "l1"},
                "XGBoost": {"objective": "reg:absoluteerror"},
                "scikit-learn": {"loss": "absolute_error"},
                "CatBoost": {"loss_function": "MAE"},
            },
        ),
        "Huber, delta 2": (
            _sample_student_t,
            compute_huber_loss,
            {
                FASTTREES: {"loss": "huber", "huber_delta": 2.0},
                "LightGBM": {"objective": "huber", "alpha": 2.0},
                "CatBoost": {"loss_function": "Huber:delta=2"},
            },
        ),
        "quantile 0.9": (
            _sample_student_t,
            functools.partial(metrics.mean_pinball_loss, alpha=0.9),
            {
                FASTTREES: {"loss": "quantile", "quantile": 0.9},
                "LightGBM": {"objective": "quantile", "alpha": 0.9},
                "XGBoost": {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
                "scikit-learn": {"loss": "quantile", "quantile": 0.9},
                "CatBoost": {"loss_function": "Quantile:alpha=0.9"},
            },
        ),
        "Poisson": (
            lambda rng, signal: rng.poisson(np.exp(signal / 3)),
            metrics.mean_poisson_deviance,
            {
                FASTTREES: {"loss": "poisson"},
                "LightGBM": {"objective": "poisson"},
                "XGBoost": {"objective": "count:poisson"},
                "scikit-learn": {"loss": "poisson"},
                "CatBoost": {"loss_function": "Poisson"},
            },
        ),
        "gamma": (
            lambda rng, signal: rng.gamma(2, np.exp(signal / 3)),
            metrics.mean_gamma_deviance,
            {
                FASTTREES: {"loss": "gamma"},
                "LightGBM": {"objective": "gamma"},
                "XGBoost": {"objective": "reg:gamma"},
                "scikit-learn": {"loss": "gamma"},
            },
        ),
        "Tweedie, power 1.5": (
            lambda rng, signal: rng.gamma(rng.poisson(np.exp(signal / 6)), np.exp(signal / 6)),
            functools.partial(metrics.mean_tweedie_deviance, power=1.5),
            {
                FASTTREES: {"loss": "tweedie"},
                "LightGBM": {"objective": "tweedie"},
                "XGBoost": {"objective": "reg:tweedie"},
                "CatBoost": {"loss_function": "Tweedie:variance_power=1.5"},
            },
        ),
    }
    return {
        label: functools.partial(_make_task, *arguments) for label, arguments in definitions.items()
    }
