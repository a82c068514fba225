"""Gradient boosting: losses, the tree learner and the training loop."""
