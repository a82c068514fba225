"""The mapping between the targets of a tree or forest and the outputs of its `Ensemble`."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fasttrees.data.feature_matrix import Array
from fasttrees.data.schema.schema import Schema
from fasttrees.model.ensemble import Ensemble
from fasttrees.model.links import IDENTITY, PROBABILITY, Link
from fasttrees.model.tree_arrays import LEAF, TreeArrays, compute_start_offsets
from fasttrees.utils.typing import Float64Array, Int64Array


class OutputLayout(NamedTuple):
    """What the leaves store.

    For one numeric target, a leaf stores its mean as a scalar, and for one binary target the
    probability of the second class. Otherwise a leaf stores a vector of `width` elements: the mean
    of each target, or the probability of each class of each target.
    """

    n_targets: int
    class_counts: tuple[int, ...] = ()  # number of classes of each target; empty for regression

    @property
    def is_classification(self) -> bool:
        return bool(self.class_counts)

    @property
    def has_vectors(self) -> bool:
        return self.n_targets > 1 or self.class_counts not in ((), (2,))

    @property
    def width(self) -> int:
        """The number of outputs of the ensemble."""
        if not self.has_vectors:
            return 1
        return sum(self.class_counts) if self.is_classification else self.n_targets

    @property
    def link(self) -> Link:
        return PROBABILITY if self.class_counts == (2,) else IDENTITY

    @property
    def class_offsets(self) -> Int64Array:
        """The index of each target's first class among the classes of all targets."""
        return compute_start_offsets(np.array(self.class_counts or [0]))

    def build_ensemble(self, schema: Schema, trees: TreeArrays) -> Ensemble:
        """Return the ensemble that averages `trees`."""
        trees = dataclasses.replace(trees, group=np.arange(len(trees), dtype=np.int32))
        return Ensemble(schema, trees, np.zeros(self.width), self.link.name, is_average=True)

    def encode_as_vectors(self, y: Array) -> sparse.csr_array:
        """Convert `y` of shape (n_rows, n_targets) to (n_rows, width), with one-hot classes."""
        if not self.is_classification:
            return sparse.csr_array(y)
        indices = (y + self.class_offsets).ravel()
        indptr = np.arange(len(y) + 1) * self.n_targets
        return sparse.csr_array((np.ones(y.size), indices, indptr), (len(y), self.width))

    def split_probabilities(self, values: Float64Array) -> list[Float64Array]:
        """Convert `values` of shape (n_rows, width) to one probability matrix per target."""
        if not self.has_vectors:
            return [np.concatenate([1 - values, values], axis=1)]
        if self.n_targets == 1:
            return [values]
        return np.split(values, self.class_offsets[1:], axis=1)

    def compute_predictions(self, values: Float64Array) -> Array:
        """Convert `values` of shape (n_rows, width) to a number or class code per target."""
        if not self.is_classification:
            return values
        class_codes = [matrix.argmax(axis=1) for matrix in self.split_probabilities(values)]
        return np.stack(class_codes, axis=1)

    def predict_nodes(self, tree: TreeArrays) -> Array:
        """Return what each node would predict as a leaf, with shape (n_nodes, n_targets)."""
        return self.compute_predictions(tree.compute_node_values(self.width))

    def convert_to_hard_votes(self, tree: TreeArrays) -> TreeArrays:
        """Return a copy of `tree` whose leaves give probability 1 to their majority class."""
        votes = self.predict_nodes(tree)
        if not self.has_vectors:
            return dataclasses.replace(tree, value=votes[:, 0].astype(np.float64))
        leaf_selector = sparse.diags_array((tree.left == LEAF).astype(np.float64), format="csr")
        return tree.replace_leaf_vectors(leaf_selector @ self.encode_as_vectors(votes))
