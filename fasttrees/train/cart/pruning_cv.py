"""Choose `ccp_alpha` by cross-validating the subtrees of the weakest-link sequence."""

import numpy as np

from fasttrees.train.cart.pruning import (
    PruningPath,
    ValidationSet,
    compute_pruning_path,
    select_smallest_subtree,
)
from fasttrees.train.cart.tree_builder import TreeBuilder, TreeSample
from fasttrees.train.training_data import find_next_power_of_two
from fasttrees.train.validation_split import Fold
from fasttrees.utils.parallel import SHORT_WORKLOAD_THRESHOLD, map_in_threads
from fasttrees.utils.progress_bar import ProgressCallback
from fasttrees.utils.typing import Float64Array, RecordArray

PRUNING_TABLE_DTYPE = np.dtype(
    [
        ("alpha", np.float64),
        ("cp", np.float64),
        ("n_leaves", np.int64),
        ("train_error", np.float64),
        ("cv_error", np.float64),
        ("cv_se", np.float64),
    ]
)


def compute_pruning_table(
    builder: TreeBuilder,
    path: PruningPath,
    use_error_rate: bool,
    folds: list[Fold],
    seed: int,
    update_progress: ProgressCallback,
) -> RecordArray:
    """Return one record per subtree of `path`. Each fold builds one tree and scores all alphas."""
    data = builder.data
    outputs = builder.outputs
    alphas = path.compute_alpha_midpoints()
    scale = 1.0 if outputs.is_classification else find_next_power_of_two(float(np.ptp(data.y)))

    def score_fold(fold: Fold) -> tuple[Float64Array, float]:
        """Return the sums of losses and squared losses per alpha, and the validation weight."""
        training_rows, validation_rows = fold
        counts = np.bincount(training_rows, minlength=len(data.y)).astype(np.uint32)
        tree = builder.build_trees([TreeSample(counts, seed)]).trees
        model = outputs.build_ensemble(data.schema, tree)
        validation = ValidationSet.from_training_data(model, data, validation_rows, n_jobs=1)
        fold_path = compute_pruning_path(tree, outputs, use_error_rate)
        node_losses = validation.compute_node_losses(tree, outputs, scale)
        sums = np.array([fold_path.sum_leaf_costs(losses, alphas) for losses in node_losses])
        return sums, validation.total_weight

    folds = [fold for fold in folds if min(map(len, fold)) > 0]
    is_short = len(folds) * data.bins.size < SHORT_WORKLOAD_THRESHOLD
    loss_sums = np.zeros((2, len(alphas)))
    total_weight = 0.0
    with builder.cancellation.cancel_on_error():
        for sums, weight in map_in_threads(score_fold, folds, builder.n_threads, is_short):
            loss_sums += sums
            total_weight += weight
            update_progress(1)
    total_weight = total_weight or 1.0  # every fold may be empty
    mean_loss, mean_squared_loss = loss_sums / total_weight
    loss_variance = np.maximum(mean_squared_loss - mean_loss * mean_loss, 0)

    table = np.zeros(len(alphas), PRUNING_TABLE_DTYPE)
    table["alpha"] = path.alphas
    table["cp"] = path.alphas / (path.node_risks[0] or 1)
    table["n_leaves"] = path.count_leaves()
    table["train_error"] = path.compute_subtree_risks()
    table["cv_error"] = mean_loss * scale * scale
    table["cv_se"] = np.sqrt(loss_variance / total_weight) * scale * scale
    return table


def select_alpha(table: RecordArray, one_se: bool) -> float:
    """Return the largest alpha with minimum `cv_error`, or within one standard error of it."""
    errors = table["cv_error"]
    max_error = errors.min()
    if one_se:
        max_error += table["cv_se"][errors.argmin()]
    return float(table["alpha"][select_smallest_subtree(errors, max_error)])
