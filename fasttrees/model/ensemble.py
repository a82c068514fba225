"""The fitted model that every estimator exposes as `ensemble_`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fasttrees.data.dataset import Dataset
from fasttrees.data.feature_matrix import FeatureMatrix
from fasttrees.data.schema.encoding import encode_input
from fasttrees.data.schema.schema import Schema
from fasttrees.kernels.predict.branchless import BranchlessTrees
from fasttrees.model.dataset_checks import check_dataset_bins
from fasttrees.model.ensemble_input import build_trees, resolve_schema
from fasttrees.model.feature_transform import FeatureTransform
from fasttrees.model.links import Link, get_link
from fasttrees.model.posterior_draws import PosteriorDraws, PosteriorPredictor
from fasttrees.model.predictor import TreePredictor
from fasttrees.model.row_predictor import build_row_predictor
from fasttrees.model.tree_arrays import LEAF, TreeArrays, concatenate_trees
from fasttrees.model.tree_view import Tree, TreeDecoder
from fasttrees.utils.param_validation import HANDLE_UNKNOWN_CONSTRAINT
from fasttrees.utils.typing import Float64Array, Int64Array

STAGED_LEAF_BATCH_SIZE = 2**25  # limit on n_rows * n_trees in one batch of staged prediction


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """The fitted trees of an estimator, available as its `ensemble_` attribute.

    Each raw prediction is its entry in `base` plus one leaf value from each tree with that
    output, divided by the number of trees if `is_average`. ``len(ensemble)`` is the number of
    trees. Indexing and iteration return each tree as a `Tree`, whose arrays have one entry per
    node. A slice returns an ensemble of those trees, with the same `base`. Instances are created
    by `fit`, `fasttrees.load` and `from_trees`. The public parameters below are available as
    attributes.

    Parameters
    ----------
    schema : Schema
        The `names`, `kinds` and `levels` (categories) of the features.
    base : ndarray of shape (n_outputs,)
        The constant term of each raw prediction.
    transform : str
        The name of the inverse link function: "identity", "logistic", "softmax", "probit", "exp",
        "sorted" for quantiles, or "chance" if the one raw prediction is already the probability
        of the second class.
    is_average : bool, default=False
        Whether the sum over trees is divided by the number of trees, as in a forest.
    _trees, _draws, _feature_transform : object
        Private storage, which may change in any release.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fasttrees import GradientBoostingClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> ensemble = GradientBoostingClassifier(n_estimators=10).fit(X, y).ensemble_
    >>> len(ensemble), ensemble.transform
    (30, 'softmax')
    >>> ensemble.link(ensemble.predict_raw(X)).shape
    (150, 3)
    """

    schema: Schema
    _trees: TreeArrays
    base: Float64Array
    transform: str
    is_average: bool = False
    # BART only. The leaf values in _trees then sum to the posterior mean.
    _draws: PosteriorDraws | None = None
    _feature_transform: FeatureTransform = FeatureTransform()  # noqa: RUF009 - it is immutable

    def __reduce__(self) -> tuple[type["Ensemble"], tuple[object, ...]]:
        """Pickle the fields only, without the cached predictors."""
        return Ensemble, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self):,} trees with {self._n_leaves:,} leaves>"

    def __len__(self) -> int:
        return len(self._trees)

    @overload
    def __getitem__(self, index: int) -> Tree: ...

    @overload
    def __getitem__(self, index: slice) -> "Ensemble": ...

    def __getitem__(self, index: int | slice) -> "Tree | Ensemble":
        if isinstance(index, slice):
            return self._take_trees(index)
        index = range(len(self))[index]  # resolves a negative index, or raises IndexError
        return self._decoder.decode_tree(self._trees.slice_trees(index, index + 1))

    def __iter__(self) -> Iterator[Tree]:
        return map(self._decoder.decode_tree, self._trees.iter_trees())

    @classmethod
    def from_trees(
        cls,
        trees: Iterable[Tree | Mapping[str, Any]],
        features: int | Sequence[str] | Schema,
        *,
        levels: Mapping[str | int, Iterable[Any]] | None = None,
        base: ArrayLike = 0.0,
        transform: str = "identity",
        is_average: bool = False,
    ) -> "Ensemble":
        """Build a validated ensemble from plain arrays.

        Parameters
        ----------
        trees : iterable of dict or Tree
            The fields of `Tree` for each tree. "feature", "left", "right", "threshold" and "value"
            are required, and "weight" defaults to "count" or else to 1 in each leaf. Node 0 is the
            root; the result numbers the nodes breadth-first. The value, count and weight of a
            split are computed from its leaves.
        features : int, sequence of str or Schema
            The number of unnamed features, their names, or the `schema` of another ensemble.
        levels : dict or None, default=None
            Maps the name or index of each categorical feature to its categories.
        base : float or array-like of shape (n_outputs,), default=0.0
            The constant term of each raw prediction. It must be 0 if `is_average`.
        transform : str, default="identity"
            The name of the inverse link function.
        is_average : bool, default=False
            Whether the sum over trees is divided by the number of trees.

        Returns
        -------
        Ensemble
            A model that `predict_raw`, `explain`, `plot` and `export` accept.

        Raises
        ------
        ValueError
            If the arrays do not describe trees on these features.

        Examples
        --------
        >>> from fasttrees import Ensemble
        >>> stump = {
        ...     "feature": [0, -1, -1],
        ...     "left": [1, -1, -1],
        ...     "right": [2, -1, -1],
        ...     "threshold": [0.5, 0, 0],
        ...     "value": [0, -1.0, 1.0],
        ... }
        >>> Ensemble.from_trees([stump], ["x"], base=10).predict_raw({"x": 0.7})
        array([11.])
        """
        from fasttrees.model.validation import check_ensemble  # that module imports this one

        schema = resolve_schema(features, levels)
        arrays, n_outputs = build_trees(trees, schema)
        intercepts = np.array(base, np.float64)
        if intercepts.ndim == 0:
            intercepts = np.full(n_outputs, intercepts)
        if is_average and intercepts.any():
            raise ValueError(f"is_average=True requires base=0; got base={base!r}.")
        ensemble = cls(schema, arrays, intercepts, transform, bool(is_average))
        check_ensemble(ensemble)
        return ensemble

    @property
    def link(self) -> Link:
        """The inverse link function that `transform` names.

        ``link(raw)`` maps raw predictions of shape (n_samples, n_outputs) to predictions on the
        scale of the target, with the same shape.
        """
        return get_link(self.transform)

    def predict_raw(
        self, X: Any, *, handle_unknown: str = "missing", n_jobs: int | None = None
    ) -> Float64Array:
        """Compute the raw predictions, before `link` is applied.

        Parameters
        ----------
        X : array-like, sparse matrix, dataframe or Dataset of shape (n_samples, n_features)
            Input rows, in any format that the estimator's `predict` accepts locally.
        handle_unknown : {"missing", "error"}, default="missing"
            Whether a category not seen in training is treated as missing or raises a ValueError.
        n_jobs : int or None, default=None
            Number of threads. None uses all available cores.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The raw predictions, including any offset and log exposure. The array is
            one-dimensional if the model has one output.
        """
        raw = self._compute_raw_predictions(self._encode_input(X, handle_unknown), n_jobs)
        return raw[:, 0] if len(self.base) == 1 else raw

    def encode_features(self, X: Any, *, handle_unknown: str = "missing") -> Float64Array:
        """Convert input rows to the matrix that the trees read.

        Parameters
        ----------
        X : array-like, sparse matrix, dataframe or Dataset of shape (n_samples, n_features)
            Input rows, in any format that the estimator's `predict` accepts locally.
        handle_unknown : {"missing", "error"}, default="missing"
            Whether a category not seen in training is treated as missing or raises a ValueError.

        Returns
        -------
        ndarray of shape (n_samples, n_inputs)
            The number or category code of each feature, or NaN if it is missing, followed by the
            derived features.
        """
        return self._build_input_matrix(self._encode_input(X, handle_unknown))

    def compile_predictor(self) -> Callable[[Float64Array], Any]:
        """Create a Numba function that predicts one row, for use in other compiled code.

        Returns
        -------
        callable
            A function from one row of `encode_features` to the result of `predict_raw`: a float,
            or an array of shape (n_outputs,) for several outputs. It is compiled on its first
            call, from Python or from an ``@njit`` function, and it releases the GIL.
        """
        return build_row_predictor(
            self._trees, self.base, self.is_average, self._feature_transform, self._n_inputs
        )

    def to_frame(self, backend: str = "pandas") -> Any:
        """Export all nodes as a dataframe.

        Parameters
        ----------
        backend : {"pandas", "polars", "pyarrow"}, default="pandas"
            The dataframe library to use.

        Returns
        -------
        dataframe
            One row per node, with the columns "tree" and "node" and the fields of `Tree`.
            Features are given by name, and categories as strings.
        """
        return self._decoder.build_node_frame(self._trees, backend)

    def draw(self, index: int) -> "Ensemble":
        """Extract one posterior draw of a BART model.

        Parameters
        ----------
        index : int
            Index of the draw, counted over all chains as in the rows of `predict_draws`.

        Returns
        -------
        Ensemble
            The trees of that draw, with their leaf values in that draw.

        Raises
        ------
        ValueError
            If the model is not a BART model.
        """
        if self._draws is None:
            raise ValueError("draw requires a BART model; this model has no posterior draws.")
        return self._replace_trees(self._draws.extract_draw(self._trees, index))

    # The remaining members are internal to the package. Those that take a FeatureMatrix expect
    # the result of _encode_input.

    @property
    def _n_leaves(self) -> int:
        return int(np.count_nonzero(self._trees.feature == LEAF))

    @property
    def _n_groups(self) -> int:
        """The number of boosting iterations, trees of a forest, or BART chains."""
        return int(self._trees.group.max(initial=-1)) + 1

    @property
    def _n_inputs(self) -> int:
        """The number of columns that the trees read: the features, then the derived inputs."""
        return len(self.schema) + len(self._feature_transform.derived_inputs)

    @property
    def _decoder(self) -> TreeDecoder:
        return TreeDecoder(self.schema, self._feature_transform, n_outputs=len(self.base))

    @functools.cached_property
    def _predictor(self) -> TreePredictor:
        return TreePredictor(self._trees, self.base, self._n_inputs)

    @functools.cached_property
    def _posterior_predictor(self) -> PosteriorPredictor:
        compiled_trees = self._predictor.compiled_trees
        assert self._draws is not None
        assert isinstance(compiled_trees, BranchlessTrees)
        return PosteriorPredictor(self._draws, self._trees, compiled_trees, self.base[0])

    def _replace_trees(self, trees: TreeArrays) -> "Ensemble":
        """Return a copy with other trees and without posterior draws."""
        return dataclasses.replace(self, _trees=trees, _draws=None)

    def _take_trees(self, selection: slice) -> "Ensemble":
        """Return the ensemble of the selected trees, with their groups numbered from 0."""
        indices = range(len(self))[selection]
        if not indices:
            raise ValueError(f"{selection} selects none of the {len(self)} trees.")
        if indices.step == 1:
            trees = self._trees.slice_trees(indices.start, indices.stop)
        else:
            trees = concatenate_trees(list(self._trees.iter_trees())[selection], len(indices))
        groups = np.append(0, np.cumsum(np.diff(trees.group) != 0)).astype(np.int32)
        return self._replace_trees(dataclasses.replace(trees, group=groups))

    def _build_input_matrix(self, matrix: FeatureMatrix) -> Float64Array:
        """Return the features and the derived inputs as one dense array."""
        return self._feature_transform.append_encoded_columns(matrix).to_float64()

    def _compute_feature_importances(self) -> Float64Array:
        """Return each feature's fraction of the total gain of all splits."""
        is_split = self._trees.feature != LEAF
        transform = self._feature_transform
        sources = transform.map_inputs_to_sources(len(self.schema))[self._trees.feature[is_split]]
        n_sources = len(self.schema) + len(transform.feature_pairs)
        source_gains = np.bincount(sources, self._trees.gain[is_split], n_sources)
        gains = transform.distribute_to_features(source_gains.astype(np.float64))
        return gains / (gains.sum() or 1.0)

    def _encode_input(
        self, X: Any, handle_unknown: str = "missing", model_name: str = "the model"
    ) -> FeatureMatrix:
        """Convert `X` to numbers and category codes. `model_name` appears in error messages."""
        if isinstance(X, Dataset):
            check_dataset_bins(X, self.schema, self._trees)
            X.check_exact_columns(self._feature_transform.offset_features)
            return X.to_feature_matrix()
        if handle_unknown != "missing":
            HANDLE_UNKNOWN_CONSTRAINT.check("handle_unknown", handle_unknown)
        return encode_input(self.schema, X, handle_unknown == "missing", model_name)

    def _compute_raw_predictions(self, matrix: FeatureMatrix, n_jobs: int | None) -> Float64Array:
        """Return raw predictions of shape (n_rows, n_outputs)."""
        if self.is_average:
            return self._predictor.predict_average(matrix, n_jobs)
        offsets = self._feature_transform.compute_offsets(matrix, self.schema)
        inputs = self._feature_transform.append_encoded_columns(matrix)
        return self._predictor.predict_raw(inputs, n_jobs, offsets)

    def _sum_trees(
        self, inputs: FeatureMatrix, offsets: Float64Array | None, n_jobs: int | None
    ) -> Float64Array:
        """Return raw predictions for `inputs` that already have their derived columns."""
        return self._predictor.predict_raw(inputs, n_jobs, offsets)

    def _iter_staged_predictions(
        self, matrix: FeatureMatrix, n_jobs: int | None
    ) -> Iterator[Float64Array]:
        """Yield the raw predictions after each boosting iteration, in one reused array."""
        offsets = self._feature_transform.compute_offsets(matrix, self.schema)
        inputs = self._feature_transform.append_encoded_columns(matrix)
        batch_size = max(1, STAGED_LEAF_BATCH_SIZE // inputs.n_rows)
        yield from self._predictor.iter_staged_predictions(inputs, n_jobs, offsets, batch_size)

    def _iter_draw_predictions(
        self, matrix: FeatureMatrix, n_jobs: int | None
    ) -> Iterator[Float64Array]:
        """Yield raw predictions of shape (n_draws, n_batch_rows) for consecutive row batches."""
        return self._posterior_predictor.iter_raw_predictions(matrix, n_jobs)

    def _find_leaves(self, matrix: FeatureMatrix, n_jobs: int | None) -> NDArray[np.int32]:
        """Return each row's leaf as an index within the tree, with shape (n_rows, n_trees)."""
        inputs = self._feature_transform.append_encoded_columns(matrix)
        return self._predictor.find_leaves(inputs, n_jobs).T

    def _iter_leaf_indices(
        self, matrix: FeatureMatrix, n_jobs: int | None
    ) -> Iterator[tuple[slice, Int64Array]]:
        """Yield row batches, and their leaves as indices among the nodes of all trees.

        The leaves have shape (n_batch_rows, n_trees).
        """
        inputs = self._feature_transform.append_encoded_columns(matrix)
        roots = self._trees.compute_root_indices()
        for rows, leaves in self._predictor.iter_leaf_batches(inputs, n_jobs):
            yield rows, np.add(leaves.T, roots, order="C")
