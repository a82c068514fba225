"""numpydoc text that both boosting estimators share."""

from fasttrees.estimators.shared_docs import SHARED_DOCS

_TREE_PARAMETERS = """
        n_estimators : "auto" or int, default="auto"
            Number of boosting rounds. "auto" selects it by validation. An integer means exactly
            that many rounds on all rows, or at most that many with `X_val`, `cv` or
            ``early_stopping=True``.
        learning_rate : "auto" or float, default="auto"
            Factor applied to each tree's leaf values. "auto" is from 0.03 to 0.2, depending on the
            rows, the outputs and the rounds that trial fits need. It is 0.1 if `n_estimators` is an
            integer.
        max_leaf_nodes : "auto", int or None, default="auto"
            Maximum number of leaves of a tree, which grows leaf-wise. None means no limit. "auto"
            is from 6 to 1,023, as trial fits select, or from 12 to 63 by the number of rows if
            `n_estimators` is an integer.
        max_depth : int or None, default=None
            Maximum depth of a tree. None means no limit.
        min_samples_leaf : "auto" or int, default="auto"
            Minimum number of sampled rows in a leaf, regardless of their weights. "auto" is from
            1 to 20, depending on the number of rows.
        l1_regularization : float, default=0.0
            Subtracted from the magnitude of each leaf's sum of gradients, down to zero.
        l2_regularization : "auto", float or list of float, default="auto"
            Added to each leaf's sum of hessians. A list has a value for each tree of a round.
            "auto" is the hessian of two rows.
        min_split_gain : float, default=0.0
            A split must increase the sum over leaves of ``gradient**2 / hessian`` by more than
            this value.
        max_features : "auto", float, int, {"sqrt", "log2"} or None, default="auto"
            Fraction or number of features sampled for each split. None means all. "auto" is 35%
            of the features and at least 3, or all if a trial fit gains from that.
        subsample : "auto" or float, default="auto"
            Expected fraction of the rows that is sampled to choose each tree's splits. "auto"
            decreases from 1 to 0.1 with the number of rows, or is 1 if a trial fit gains from that.
        sampling : {"auto", "gradient", "uniform"}, default="auto"
            "gradient", which "auto" selects, samples rows with a probability that grows with their
            gradient, and computes leaf values from all rows. "uniform" uses one uniform sample for
            both.
        split_noise : "auto" or float, default="auto"
            Standard deviation of the logarithm of the random factors that multiply the gains of
            candidate splits. "auto" is from 0.1 to 0.5, or 0 if no rows or features are sampled.
        level_statistics : bool, default=True
            Whether categorical features with more than 8 categories are also target encoded, with
            cross-fitting.
        category_pairs : "auto" or bool, default="auto"
            Whether to add target encodings of pairs of categorical features, and the row counts of
            categories and pairs. "auto" adds them if a trial fit on validation rows gains.
        calendar_features : "auto" or bool, default="auto"
            Whether to add the hour, weekday, day of month and day of year of each datetime feature,
            in UTC. "auto" adds them unless a trial fit on validation rows is better without.
"""

_TRAINING_PARAMETERS = """
        interaction_cst : list of lists, {"pairwise", "no_interactions"} or None, default=None
            Groups of features, by name or index, that may occur together on a path from the root
            to a leaf. Features in no group form one more group.
        offset : str, int or None, default=None
            Name or index of a column of `X` that is added to the raw score and is not a feature.
        early_stopping : "auto" or bool, default="auto"
            Whether to keep the round with the best validation score. "auto" does so if
            ``n_estimators="auto"``, or if `X_val` or `cv` is given.
        validation_fraction : "auto" or float, default="auto"
            Fraction of the rows used for validation if neither `X_val` nor `cv` is given. "auto"
            cross-validates below 200,000 rows, and otherwise uses 10%, up to 50,000 rows.
        cv : int, cross-validation splitter, list of index pairs or None, default=None
            Folds on which the number of rounds is selected. The model learns from all rows.
        scoring : str, callable or None, default=None
            A scikit-learn scorer that selects the number of rounds. None uses the loss.
        eval_metrics : list or dict of str or callable, or None, default=None
            Scikit-learn scorers that are recorded in `evals_result_`, but select nothing. A dict
            gives their names.
        n_iter_no_change : "auto" or int, default="auto"
            Stop after this many rounds without an improvement of the validation score. "auto" is
            ``2 / learning_rate``, clipped to [10, 200].
        tol : float, default=5e-4
            Relative increase of the validation score that counts as an improvement.
        callbacks : list of callable or None, default=None
            Each is called with a `Progress` after each round, and stops the fit by returning True.
        warm_start : bool, default=False
            Whether `fit` adds rounds to the fitted model, up to `n_estimators` in total.
"""

_COMMON_PARAMETER_NAMES = (
    "categorical_features",
    "handle_unknown",
    "max_bins",
    "n_jobs",
    "random_state",
)

_VERBOSE = """
        verbose : "auto", bool or int, default="auto"
            Whether `fit` shows a progress bar. "auto" shows it after two seconds, and only in a
            terminal or notebook. An integer N prints the scores of every Nth round instead.
"""

_ATTRIBUTES = """
        n_estimators_ : int
            Number of rounds in the model.
        train_score_ : ndarray of shape (n_estimators_ + 1,)
            The negated mean loss, or `scoring`, on the training rows before the first round and
            after each round.
        validation_score_ : ndarray of shape (n_estimators_ + 1,)
            The same score on the validation rows. It is empty if there were none.
        evals_result_ : dict of dict of list
            ``evals_result_[set][metric]`` has a score for every round that ran, also past the best
            one. The sets are "train", "validation" and those of `eval_sets`. The metrics are the
            fit's own, such as "neg_log_loss", and `eval_metrics`.
"""


def _join_items(*items: str) -> str:
    return "".join(item.rstrip() for item in items)


BOOSTING_DOCS = SHARED_DOCS | {
    "boosting_parameters": _join_items(
        _TREE_PARAMETERS,
        SHARED_DOCS["monotonic_cst"],
        _TRAINING_PARAMETERS,
        *(SHARED_DOCS[name] for name in _COMMON_PARAMETER_NAMES),
        _VERBOSE,
    ),
    "boosting_attributes": _join_items(_ATTRIBUTES, SHARED_DOCS["common_attributes"]),
}
