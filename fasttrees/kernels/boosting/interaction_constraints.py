"""Interaction constraints: which features may appear together on a path from the root to a leaf."""

from fasttrees.kernels.runtime import inline
from fasttrees.utils.typing import RecordArray, UInt8Array


@inline
def is_feature_allowed(
    nodes: RecordArray,
    columns: RecordArray,
    interaction_groups: UInt8Array,
    max_path_features: int,
    node_index: int,
    feature: int,
) -> bool:
    """Return whether node `node_index` may split on `feature`.

    Together with the split features of the node's ancestors, `feature` must lie within one of
    `interaction_groups`, if there are any, and within `max_path_features` distinct features.
    `max_path_features` is 1, 2, or 0 for no limit.
    """
    ancestor = node_index
    second_feature = feature
    while max_path_features and ancestor:
        ancestor = nodes[ancestor].parent
        split_feature = columns[nodes[ancestor].column].feature
        if split_feature != feature and split_feature != second_feature:
            if max_path_features == 1 or second_feature != feature:
                return False
            second_feature = split_feature
    for group in range(len(interaction_groups)):
        ancestor = node_index
        contains_path = interaction_groups[group, feature]
        while contains_path and ancestor:
            ancestor = nodes[ancestor].parent
            contains_path = interaction_groups[group, columns[nodes[ancestor].column].feature]
        if contains_path:
            return True
    return len(interaction_groups) == 0
