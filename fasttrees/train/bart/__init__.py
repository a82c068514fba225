"""Training of Bayesian additive regression trees (BART)."""
