"""Errors that translate the parameter names of LightGBM and XGBoost."""

from collections.abc import Iterable

_FOREIGN_NAMES = {
    "loss": "objective application",
    "n_estimators": "num_iterations num_boost_round num_round num_rounds num_trees n_iter",
    "learning_rate": "eta shrinkage_rate",
    "max_leaf_nodes": "num_leaves max_leaves",
    "min_samples_leaf": "min_data_in_leaf min_child_samples min_data",
    "min_samples_leaf or l2_regularization": "min_child_weight min_sum_hessian_in_leaf",
    "l1_regularization": "reg_alpha lambda_l1",
    "l2_regularization": "reg_lambda lambda_l2 lambda",
    "l1_regularization or, for a quantile loss, quantile": "alpha",
    "min_split_gain": "gamma min_gain_to_split min_split_loss",
    "max_features": (
        "colsample_bytree colsample_bylevel colsample_bynode feature_fraction "
        "feature_fraction_bynode"
    ),
    "subsample": "bagging_fraction bagging_freq subsample_freq",
    "sampling": "sampling_method data_sample_strategy boosting boosting_type",
    "max_bins": "max_bin",
    "monotonic_cst": "monotone_constraints",
    "interaction_cst": "interaction_constraints",
    "categorical_features": "categorical_feature enable_categorical",
    "n_iter_no_change": "early_stopping_rounds early_stopping_round",
    "eval_metrics or scoring": "metric eval_metric",
    "class_weight": "scale_pos_weight is_unbalance",
    "quantile": "quantile_alpha",
    "tweedie_power": "tweedie_variance_power",
    "huber_delta": "huber_slope",
    "n_jobs": "num_threads nthread",
    "random_state": "seed random_seed",
    "verbose": "verbosity",
    "offset": "init_score base_margin",
    "warm_start": "init_model xgb_model",
    "X_val and y_val, or eval_sets": "eval_set eval_X eval_y valid_sets evals",
}
EQUIVALENT_NAMES = {
    foreign_name: name for name, names in _FOREIGN_NAMES.items() for foreign_name in names.split()
}


def reject_foreign_params(names: Iterable[str], error_type: type[Exception]) -> None:
    """Raise `error_type` if any of `names` is a parameter of LightGBM or XGBoost."""
    advice = [
        f"instead of {name}, use {EQUIVALENT_NAMES[name]}"
        for name in names
        if name in EQUIVALENT_NAMES
    ]
    if advice:
        raise error_type(f"Got LightGBM or XGBoost parameter names: {'; '.join(advice)}.")
