"""Compute and format the `diagnostics_` attribute of the BART estimators."""

import math
from typing import TypedDict

import numpy as np

from fasttrees.estimators.summary import SummaryRows
from fasttrees.train.bart.chains import McmcParams, Posterior
from fasttrees.train.bart.diagnostics import MAX_R_HAT, MIN_DRAWS, compute_bulk_ess, compute_r_hat
from fasttrees.train.training_data import TrainingData

N_MONITORED_ROWS = 32


class Diagnostics(TypedDict):
    """The keys of `diagnostics_`, which are also stored in the model file."""

    r_hat: dict[str, float]
    ess: dict[str, float]
    acceptance: dict[str, float]
    mixed: bool


def compute_diagnostics(posterior: Posterior, data: TrainingData) -> Diagnostics:
    """Return R-hat and ESS of sigma, and their worst values over N_MONITORED_ROWS predictions."""
    ensemble = posterior.ensemble
    rows = np.linspace(0, len(data.y) - 1, N_MONITORED_ROWS).astype(np.int64)
    batches = ensemble._iter_draw_predictions(data.to_feature_matrix(rows), 1)
    predictions = np.concatenate(list(batches), axis=1)
    monitored = {"prediction": predictions.T.reshape(N_MONITORED_ROWS, *posterior.sigmas.shape)}
    if ensemble.link.is_identity:  # a probit model has a constant sigma
        monitored["sigma"] = posterior.sigmas[None]
    r_hat = dict.fromkeys(monitored, math.nan)
    ess = dict.fromkeys(monitored, math.nan)
    if posterior.sigmas.shape[1] >= MIN_DRAWS:
        for name, draws in monitored.items():
            r_hat[name] = float(compute_r_hat(draws).max())
            ess[name] = float(compute_bulk_ess(draws).min())
    n_proposed, n_accepted = posterior.move_counts.T
    acceptance_rates = (n_accepted / np.maximum(n_proposed, 1)).tolist()
    return Diagnostics(
        r_hat=r_hat,
        ess=ess,
        acceptance=dict(zip(("grow", "prune", "change"), acceptance_rates, strict=True)),
        mixed=all(value <= MAX_R_HAT for value in r_hat.values()),
    )


def get_max_r_hat(diagnostics: Diagnostics) -> float:
    """Return the largest R-hat, which is NaN with fewer than MIN_DRAWS draws per chain."""
    return max(diagnostics["r_hat"].values())


def format_convergence_warning(r_hat: float, params: McmcParams) -> str:
    """Return the message for chains that ran with `params` and have not mixed."""
    return (
        f"The MCMC chains have not mixed: the largest R-hat is {r_hat:.3f}, above {MAX_R_HAT}, "
        f"with n_burn={params.n_burn}, thin={params.thin} and n_draws={params.n_draws}. Credible "
        "intervals may be too narrow, and predictions depend on random_state. Increase n_burn and "
        "thin by the same factor, which multiplies the fit time."
    )


def format_diagnostics(diagnostics: Diagnostics) -> SummaryRows:
    """Return the rows of `summary()` that report convergence."""
    if diagnostics["mixed"]:
        status = "have mixed"
    else:
        status = "have NOT mixed; intervals may be too narrow. Increase n_burn and thin"
    rows: SummaryRows = [("chains", status)]
    for title, values in (
        ("R-hat", diagnostics["r_hat"]),
        ("effective draws", diagnostics["ess"]),
        ("acceptance", diagnostics["acceptance"]),
    ):
        rows += [(f"{title} of {name}", f"{value:.4g}") for name, value in values.items()]
    return rows
