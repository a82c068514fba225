"""MCMC kernels of Bayesian additive regression trees (BART)."""
