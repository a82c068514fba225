"""SHAP values and SHAP interaction values, by path-dependent TreeSHAP."""

import functools
import weakref

import numpy as np

from fasttrees.data.binning.bin_mapper import map_to_dense_bins
from fasttrees.data.feature_matrix import FeatureMatrix
from fasttrees.explain.explanation import Explanation, decode_rows
from fasttrees.explain.model_metadata import (
    FittedModel,
    encode_input,
    get_ensemble,
    get_output_names,
)
from fasttrees.explain.shared_docs import INSPECTION_DOCS
from fasttrees.kernels.common.memory import ROWS_PER_WORD, allocate_aligned_zeros, round_up
from fasttrees.kernels.predict.tree_shap import (
    EDGE_DTYPE,
    POINT_BATCH_SIZE,
    SHAP_WORKSPACE_SIZE,
    ShapPaths,
    accumulate_shap_values,
    fill_path_statistics,
)
from fasttrees.kernels.predict.tree_structure import sum_children
from fasttrees.kernels.runtime import acquire_threads, resolve_n_threads
from fasttrees.model.compile_trees import compile_packed_trees
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.tree_arrays import LEAF, TreeArrays
from fasttrees.utils.docstrings import fill_docstring
from fasttrees.utils.limits import MAX_SHAP_VALUES, check_limit
from fasttrees.utils.typing import Float64Array, Int64Array, RecordArray

# A visit is one word of ROWS_PER_WORD rows at one node. A kernel call with MAX_VISITS_PER_CALL
# visits takes about 0.1 s, after which Python can handle Ctrl-C.
MAX_VISITS_PER_CALL = 2**20
MIN_VISITS_PER_THREAD = 500
VALUE_BATCH_SIZE = 2**20  # SHAP values accumulated per batch of rows
PATH_STATE_SIZE = 8  # int64 entries of traversal state per thread and depth


@functools.cache
def _compute_quadrature_rule(n_points: int) -> Float64Array:
    """Return Gauss-Legendre points (row 0) and weights (row 1) on [0, 1].

    The rule is padded with zero-weight points to a multiple of POINT_BATCH_SIZE.
    """
    rule = np.array([[0.5], [0.0]]).repeat(round_up(n_points, POINT_BATCH_SIZE), axis=1)
    points, weights = np.polynomial.legendre.leggauss(n_points)
    rule[0, :n_points] = (points + 1) / 2
    rule[1, :n_points] = weights / 2
    return rule


def _build_edges(ensemble: Ensemble) -> RecordArray:
    """Return one EDGE_DTYPE record per node, which describes the edge from its parent."""
    trees = ensemble._trees
    is_split = trees.left != LEAF
    edges = np.zeros(len(is_split), EDGE_DTYPE)
    edges["left"] = np.where(is_split, trees.left + trees.map_nodes_to_roots(), LEAF)
    # The players of the game are the sources, so a pair of features is one additional player.
    sources = ensemble._feature_transform.map_inputs_to_sources(len(ensemble.schema))
    edges["feature"] = sources[trees.feature]
    left_children = edges["left"][is_split]
    children = np.stack([left_children, left_children + 1])
    child_weights = np.maximum(trees.weight[children], np.finfo(np.float64).tiny)
    edges["weight_fraction"][children] = child_weights / child_weights.sum(axis=0)
    fill_path_statistics(edges)
    return edges


def _build_quadrature(trees: TreeArrays, edges: RecordArray) -> tuple[Float64Array, Int64Array]:
    """Return the `quadrature` and `trees` fields of `ShapPaths`.

    A tree needs half as many points as the maximum number of distinct features on its paths.
    Trees with the same number of points use the same rule.
    """
    roots = trees.compute_root_indices()
    point_counts = (np.maximum.reduceat(edges["n_features"], roots) + 1) // 2
    rule_sizes, rule_indices = np.unique(np.maximum(point_counts, 1), return_inverse=True)
    rules = [_compute_quadrature_rule(size) for size in rule_sizes.tolist()]
    rule_offsets = np.cumsum([0] + [rule.shape[1] for rule in rules])
    outputs = np.zeros_like(trees.output) if trees.has_vectors else trees.output
    tree_table = np.column_stack([roots, outputs, rule_offsets[rule_indices], point_counts])
    return np.concatenate(rules, axis=1), tree_table


class _TreeExplainer:
    """The TreeSHAP data that depends only on the trees, computed once per ensemble."""

    def __init__(self, ensemble: Ensemble) -> None:
        trees = ensemble._trees
        self._max_tree_size = int(trees.size.max())
        self._packed_trees = compile_packed_trees(trees, ensemble._n_inputs)
        self._edges = _build_edges(ensemble)
        self._max_depth = int(self._edges["depth"].max())
        self._quadrature, self._tree_table = _build_quadrature(trees, self._edges)
        leaf_scale = 1 / len(trees) if ensemble.is_average else 1.0
        node_scales = np.where(trees.left == LEAF, leaf_scale, 0.0)
        leaf_matrix = trees.build_leaf_matrix(len(ensemble.base))
        self._leaf_matrix = leaf_matrix.multiply(node_scales[:, None]).tocsc()
        self.expected_value = ensemble.base + self._leaf_matrix.T @ self._edges["reach"]
        # Trees with scalar leaves need one pass for all outputs; vector leaves need one per output.
        self._scalar_paths = (
            None if trees.has_vectors else self._build_paths(trees.value * node_scales)
        )

    def _build_paths(self, leaf_values: Float64Array) -> ShapPaths:
        node_values = np.column_stack([leaf_values, np.abs(leaf_values)])
        sum_children(self._edges["left"].astype(np.int32), node_values)
        return ShapPaths(
            edges=self._edges,
            node_values=node_values,
            trees=self._tree_table,
            quadrature=self._quadrature,
        )

    def fill_values(self, inputs: FeatureMatrix, n_threads: int, out: Float64Array) -> None:
        """Fill `out`, of shape (n_rows, n_outputs, n_sources, 1 or 1 + n_sources).

        Index 0 of the last axis holds the SHAP values, and any further indices the interactions.
        """
        n_words = -(-inputs.n_rows // ROWS_PER_WORD)
        n_visits = n_words * len(self._edges)
        n_threads = max(1, min(n_threads, n_words, n_visits // MIN_VISITS_PER_THREAD))
        min_batch_size = ROWS_PER_WORD * n_threads
        words_per_thread = min(
            VALUE_BATCH_SIZE // (out[0].size * min_batch_size),
            MAX_VISITS_PER_CALL // self._max_tree_size,
        )
        batch_size = min_batch_size * max(1, words_per_thread)
        if self._scalar_paths is not None:
            self._run_pass(self._scalar_paths, inputs, n_threads, batch_size, out)
            return
        for output in range(out.shape[1]):
            paths = self._build_paths(self._leaf_matrix[:, [output]].toarray()[:, 0])
            self._run_pass(paths, inputs, n_threads, batch_size, out[:, output : output + 1])

    def _run_pass(
        self,
        paths: ShapPaths,
        inputs: FeatureMatrix,
        n_threads: int,
        batch_size: int,
        out: Float64Array,
    ) -> None:
        """Fill `out` with the SHAP values of the leaves in `paths`, `batch_size` rows at a time."""
        stack_shape = (n_threads, self._max_depth + 1)
        workspaces = allocate_aligned_zeros((*stack_shape, SHAP_WORKSPACE_SIZE), np.float64)
        path_states = allocate_aligned_zeros((*stack_shape, PATH_STATE_SIZE), np.int64)
        row_shape = out.shape[1:]
        for start in range(0, inputs.n_rows, batch_size):
            rows = np.arange(start, min(start + batch_size, inputs.n_rows))
            batch = inputs if len(rows) == inputs.n_rows else inputs.take_rows(rows)
            bins = map_to_dense_bins(batch, self._packed_trees.bin_mapper, n_threads)
            n_words = -(-len(rows) // ROWS_PER_WORD)
            sums = allocate_aligned_zeros((n_words, *row_shape, ROWS_PER_WORD), np.float64)
            n_calls = min(len(paths.trees), 1 + n_words * len(self._edges) // MAX_VISITS_PER_CALL)
            with acquire_threads(n_threads) as thread_context:
                for tree_batch in np.array_split(paths.trees, n_calls):
                    accumulate_shap_values(
                        thread_context,
                        self._packed_trees,
                        paths._replace(trees=tree_batch),
                        bins,
                        workspaces,
                        path_states,
                        sums,
                    )
            padded_values = np.moveaxis(sums, -1, 1).reshape(-1, *row_shape)
            out[start : start + batch_size] = padded_values[: len(rows)]


_EXPLAINER_CACHE: "weakref.WeakKeyDictionary[Ensemble, _TreeExplainer]" = (
    weakref.WeakKeyDictionary()
)


def _get_explainer(ensemble: Ensemble) -> _TreeExplainer:
    if ensemble not in _EXPLAINER_CACHE:
        _EXPLAINER_CACHE[ensemble] = _TreeExplainer(ensemble)
    return _EXPLAINER_CACHE[ensemble]


def _symmetrize_interactions(totals: Float64Array, pair_sums: Float64Array) -> Float64Array:
    """Return symmetric interaction matrices whose rows sum to the SHAP values `totals`.

    The kernel adds each pair of features to `pair_sums` once, under the deeper feature.
    """
    interactions = (pair_sums + pair_sums.swapaxes(2, 3)) / 2
    diagonal = np.arange(interactions.shape[3])
    interactions[..., diagonal, diagonal] = totals - interactions.sum(axis=3)
    return interactions


def compute_explanation(
    model: FittedModel, matrix: FeatureMatrix, *, with_interactions: bool
) -> Explanation:
    """Compute the SHAP values or interaction values of the encoded rows in `matrix`."""
    ensemble = get_ensemble(model)
    schema = ensemble.schema
    n_outputs = len(ensemble.base)
    transform = ensemble._feature_transform
    n_sources = len(schema) + len(transform.feature_pairs)
    n_terms = 1 + n_sources if with_interactions else 1
    shape = (matrix.n_rows, n_outputs, n_sources, n_terms)
    check_limit(int(np.prod(shape, dtype=float)), MAX_SHAP_VALUES, "SHAP values in one call")

    explainer = _get_explainer(ensemble)
    inputs = transform.append_encoded_columns(matrix)
    terms = np.empty(shape)
    explainer.fill_values(inputs, resolve_n_threads(getattr(model, "n_jobs", None)), terms)
    values = terms[..., 0]
    if with_interactions:
        values = _symmetrize_interactions(values, terms[..., 1:])
        values = transform.distribute_to_features(values, axis=3)
    values = transform.distribute_to_features(values, axis=2)

    base_values = np.tile(explainer.expected_value, (matrix.n_rows, 1))
    offset_terms = transform.compute_offset_terms(matrix, schema)
    for offsets in offset_terms.values():
        base_values += offsets[:, None]
    encoded_rows = matrix.to_float64()
    return Explanation(
        values=values[:, 0] if n_outputs == 1 else np.moveaxis(values, 1, -1),
        base_values=base_values[:, 0] if n_outputs == 1 else base_values,
        data=decode_rows(encoded_rows, schema),
        feature_names=[str(name) for name in schema.names],
        output_names=get_output_names(model),
        _schema=schema,
        _encoded_rows=encoded_rows,
        _offset_terms=offset_terms,
    )


@fill_docstring(**INSPECTION_DOCS)
def shap_values(model: FittedModel, X: object) -> Explanation:
    """Compute each feature's contribution to each raw prediction, by exact path-dependent TreeSHAP.

    Parameters
    ----------
    $model
    $X

    Returns
    -------
    Explanation
        `values` has shape (n_samples, n_features), with a last axis for multiple outputs.
    """
    return compute_explanation(model, encode_input(model, X), with_interactions=False)


@fill_docstring(**INSPECTION_DOCS)
def shap_interactions(model: FittedModel, X: object) -> Explanation:
    """Compute SHAP interaction values, which divide the SHAP values among pairs of features.

    Parameters
    ----------
    $model
    $X

    Returns
    -------
    Explanation
        `values` has shape (n_samples, n_features, n_features), with a last axis for multiple
        outputs. Each sample's matrix is symmetric, and its rows sum to the SHAP values.
    """
    return compute_explanation(model, encode_input(model, X), with_interactions=True)
