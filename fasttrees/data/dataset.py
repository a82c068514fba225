"""`Dataset`: a table that is binned once and reused by many fits."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fasttrees.data.binning.bin_mapper import ensure_writable, ensure_writable_bin_mapper
from fasttrees.data.binning.binned_matrix import (
    BinnedMatrix,
    decode_bins,
    ensure_writable_bins,
    take_rows,
)
from fasttrees.data.binning.fit_bin_mapper import resolve_max_bins
from fasttrees.data.dataset_builder import (
    DatasetContents,
    DatasetParams,
    ExactColumns,
    build_dataset_contents,
)
from fasttrees.data.feature_matrix import Array, FeatureMatrix
from fasttrees.data.input.batch_reader import BatchColumns, BatchSource
from fasttrees.data.input.frame import ColumnName, open_frame
from fasttrees.data.input.parquet import ParquetPath, iter_parquet_batches, list_parquet_files
from fasttrees.data.input.targets import validate_vector, validate_weights
from fasttrees.data.schema.feature_selection import (
    CategoricalFeatures,
    resolve_categorical_features,
)
from fasttrees.data.schema.schema import Schema
from fasttrees.data.sources import FrameSource, StreamSource
from fasttrees.kernels.binning.layout import BinMapper
from fasttrees.kernels.runtime import resolve_n_threads
from fasttrees.utils.param_validation import (
    HANDLE_UNKNOWN_CONSTRAINT,
    MAX_BINS_CONSTRAINT,
    check_n_jobs,
)
from fasttrees.utils.typing import Float64Array, Int64Array


class Dataset:
    """A binned table, which `fit` and `predict` accept as `X`.

    Binning once saves time when several models are fitted to the same rows. The bins never depend
    on `y`. `len(dataset)` is the number of rows, and `dataset[rows]` selects rows by slice, boolean
    mask or indices without binning them again.

    Parameters
    ----------
    X : array-like, sparse matrix or dataframe of shape (n_rows, n_features)
        The features: a NumPy array, a SciPy sparse matrix, a pandas, Polars or Arrow table, or a
        dict of columns.
    y : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
        The targets, which `fit` and `score` use if their own `y` is None.
    sample_weight : array-like of shape (n_rows,), default=None
        Non-negative weights, which `fit` uses if its own `sample_weight` is None. Rows with zero
        weight affect neither the schema nor the bin thresholds.
    reference : Dataset, default=None
        A dataset whose schema, bin thresholds and `exact_columns` are reused. Pass the training
        dataset when building one for validation or prediction.
    exact_columns : str, int or list of str or int, default=()
        Names or indices of the columns whose unbinned values are also stored, as those of
        datetimes always are. An estimator's `exposure` and `offset` columns must be among them.
    categorical_features : "from_dtype" or array-like of str, int or bool, default="from_dtype"
        Names, indices or a boolean mask of the columns to treat as categorical, in addition to
        those with a string or categorical dtype.
    max_bins : int or "auto", default="auto"
        The maximum number of bins of a numeric feature, at least 2. "auto" is 255, or the value
        of `reference`.
    handle_unknown : {"missing", "error"}, default="missing"
        Whether a category that is not in the schema of `reference` is treated as missing or
        raises ValueError.
    n_jobs : int, default=None
        The number of threads. None uses all available cores.

    Attributes
    ----------
    shape : tuple of int
        (n_rows, n_features).
    schema : Schema
        The `names`, `kinds` and `levels` (categories) of the features.
    y : ndarray or None
        A copy of the targets.
    sample_weight : ndarray of shape (n_rows,) or None
        A copy of the weights, or None if every weight is 1.

    Examples
    --------
    >>> import numpy as np
    >>> from fasttrees import Dataset
    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1]
    >>> training = Dataset(X[:400], y[:400], max_bins=64)
    >>> validation = Dataset(X[400:], y[400:], reference=training)
    >>> validation.shape
    (100, 4)
    """

    schema: Schema
    y: Array | None
    sample_weight: Float64Array | None
    n_rows: int
    max_bins: int
    bin_mapper: BinMapper
    bins: BinnedMatrix
    exact_values: dict[int, Array]  # unbinned values, by feature index

    def __init__(
        self,
        X: Any,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        reference: "Dataset | None" = None,
        exact_columns: ExactColumns = (),
        categorical_features: CategoricalFeatures = "from_dtype",
        max_bins: int | str = "auto",
        handle_unknown: str = "missing",
        n_jobs: int | None = None,
    ) -> None:
        params = _validate_params(
            reference=reference,
            exact_columns=exact_columns,
            categorical_features=categorical_features,
            max_bins=max_bins,
            handle_unknown=handle_unknown,
            n_jobs=n_jobs,
        )
        frame = open_frame(X)
        targets = None if y is None else validate_vector(y, "y", frame.n_rows, allow_2d=True).copy()
        weights = validate_weights(sample_weight, "sample_weight", frame.n_rows)
        contents, _ = build_dataset_contents(FrameSource(frame), weights, params)
        self._initialize(contents, targets, None if weights is None else weights.copy())

    def _initialize(
        self, contents: DatasetContents, y: Array | None, weights: Float64Array | None
    ) -> None:
        self.schema = contents.schema
        self.bin_mapper = contents.bin_mapper
        self.max_bins = contents.max_bins
        self.n_rows = contents.n_rows
        self.bins = contents.bins
        self.exact_values = contents.exact_values
        self.y = y
        self.sample_weight = weights

    @classmethod
    def _from_contents(
        cls, contents: DatasetContents, y: Array | None = None, weights: Float64Array | None = None
    ) -> Self:
        dataset = cls.__new__(cls)
        dataset._initialize(contents, y, weights)
        return dataset

    @classmethod
    def _from_stream(cls, batches: BatchSource, verbose: bool | str, params: DatasetParams) -> Self:
        if isinstance(batches.columns.features, str):
            raise ValueError(f"columns must be a list of names; got {batches.columns.features!r}.")
        source = StreamSource(batches, params.categorical_features, params.schema, verbose)
        contents, _ = build_dataset_contents(source, source.weights, params)
        return cls._from_contents(contents, source.y, source.weights)

    @classmethod
    def from_batches(
        cls,
        make_iterator: Callable[[], Iterable[Any]],
        *,
        target: ColumnName | Sequence[ColumnName] | None = None,
        weight: ColumnName | None = None,
        columns: Sequence[ColumnName] | None = None,
        verbose: bool | str = "auto",
        **params: Any,
    ) -> Self:
        """Build a dataset from batches, with only one batch in memory at a time.

        The result equals the dataset of the concatenated batches.

        Parameters
        ----------
        make_iterator : callable
            Takes no arguments and returns an iterable of batches, each `X`, `(X, y)` or
            `(X, y, sample_weight)`. It is called up to four times, and must yield the same batches
            in the same order each time.
        target : str or list of str, default=None
            The name of the target column in `X`, or a list for several targets.
        weight : str, default=None
            The name of the sample weight column in `X`.
        columns : list of str, default=None
            The names of the feature columns. None selects all but `target` and `weight`.
        verbose : bool or "auto", default="auto"
            Whether to show a progress bar. "auto" shows one for long passes in a terminal or
            notebook.
        **params : dict
            `reference`, `exact_columns`, `categorical_features`, `max_bins`, `handle_unknown` and
            `n_jobs`, as for `Dataset`.

        Returns
        -------
        Dataset
            The binned rows of all batches.
        """
        if not callable(make_iterator):
            raise TypeError(
                "make_iterator must be a function that returns a new iterator of batches; "
                f"got {type(make_iterator).__name__}."
            )

        def iter_labeled_batches() -> Iterator[tuple[str, Any]]:
            return ((f"Batch {number}", batch) for number, batch in enumerate(make_iterator(), 1))

        batches = BatchSource(iter_labeled_batches, BatchColumns(columns, target, weight))
        return cls._from_stream(batches, verbose, _validate_params(**params))

    @classmethod
    def from_parquet(
        cls,
        path: ParquetPath,
        *,
        target: ColumnName | Sequence[ColumnName] | None = None,
        weight: ColumnName | None = None,
        columns: Sequence[ColumnName] | None = None,
        verbose: bool | str = "auto",
        **params: Any,
    ) -> Self:
        """Build a dataset from Parquet files, which are read in batches.

        Requires the `parquet` extra.

        Parameters
        ----------
        path : str, path-like, file object or list of those
            A local file or directory, also as a `file://` URI, or a seekable binary file. The
            files of a directory are read in natural order: `part.2` precedes `part.10`.
            Hive-style directories, such as `year=2024`, add a column.
        target : str or list of str, default=None
            The name of the target column, or a list for several targets.
        weight : str, default=None
            The name of the sample weight column.
        columns : list of str, default=None
            The names of the feature columns. None selects all but `target`, `weight` and a stored
            pandas index.
        verbose : bool or "auto", default="auto"
            Whether to show a progress bar, as for `from_batches`.
        **params : dict
            `reference`, `exact_columns`, `categorical_features`, `max_bins`, `handle_unknown` and
            `n_jobs`, as for `Dataset`.

        Returns
        -------
        Dataset
            The binned rows of all files.
        """
        files = list_parquet_files(path)
        batch_columns = BatchColumns(columns, target, weight)
        batches = BatchSource(lambda: iter_parquet_batches(files, batch_columns), batch_columns)
        return cls._from_stream(batches, verbose, _validate_params(**params))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and the number of features."""
        return self.n_rows, len(self.schema)

    def __len__(self) -> int:
        return self.n_rows

    def __repr__(self) -> str:
        return f"<Dataset of {self.n_rows:,} rows and {len(self.schema):,} features>"

    def __getitem__(self, rows: Any) -> Self:
        """Select rows, keeping the schema and the bin thresholds.

        Parameters
        ----------
        rows : slice, int or array-like of int or bool
            The rows to select, at least one.

        Returns
        -------
        Dataset
            A copy of the selected rows, with their targets and weights.
        """
        if isinstance(rows, tuple):  # scikit-learn indexes with [rows, ...]
            if len(rows) != 2 or not (rows[1] is Ellipsis or rows[1] == slice(None)):
                raise IndexError("A Dataset can be indexed by rows only.")
            rows = rows[0]
        indices = np.atleast_1d(np.arange(self.n_rows)[rows])
        if not len(indices):
            raise ValueError("The index selects no rows, but a Dataset requires at least one.")
        subset = self._take_features(indices)
        subset.y = None if self.y is None else self.y[indices]
        subset.sample_weight = None if self.sample_weight is None else self.sample_weight[indices]
        return subset

    def _replace_rows(
        self, n_rows: int, bins: BinnedMatrix, exact_values: dict[int, Array]
    ) -> Self:
        """Return a dataset of other rows with this schema and bin mapper, and no targets."""
        contents = DatasetContents(
            schema=self.schema,
            bin_mapper=self.bin_mapper,
            max_bins=self.max_bins,
            n_rows=n_rows,
            bins=bins,
            exact_values=exact_values,
        )
        return self._from_contents(contents)

    def _ensure_writable(self) -> Self:
        """Return the features with writable bins and thresholds, copying only read-only arrays.

        joblib passes read-only memory maps to its workers, for which Numba would compile again.
        """
        dataset = self._replace_rows(
            self.n_rows, ensure_writable_bins(self.bins), self.exact_values
        )
        dataset.bin_mapper = ensure_writable_bin_mapper(self.bin_mapper)
        dataset.exact_values = {
            feature: ensure_writable(values) for feature, values in self.exact_values.items()
        }
        return dataset

    def _take_features(self, rows: Int64Array) -> Self:
        """Return the dataset of `rows`, without targets and weights."""
        exact_values = {feature: values[rows] for feature, values in self.exact_values.items()}
        return self._replace_rows(len(rows), take_rows(self.bins, rows), exact_values)

    def to_feature_matrix(self) -> FeatureMatrix:
        """Decode the bins.

        Returns
        -------
        FeatureMatrix
            Values that fall in the same bins as the original ones.
        """
        return decode_bins(self.bins, self.n_rows, self.bin_mapper, self.exact_values)

    def check_exact_columns(self, features: list[int]) -> None:
        """Raise ValueError unless the unbinned values of `features` are stored.

        Parameters
        ----------
        features : list of int
            The feature indices of a model's exposure and offset.
        """
        for feature in features:
            if feature not in self.exact_values:
                name = self.schema[feature].name
                raise ValueError(
                    f"The Dataset stores only the bins of {name!r}, but an exposure or offset "
                    f"requires unbinned values. Build it with exact_columns=[{name!r}]."
                )

    def is_binned_with(self, schema: Schema, bin_mapper: BinMapper) -> bool:
        """Compare the encoding of this dataset with another.

        Parameters
        ----------
        schema : Schema
            The expected schema.
        bin_mapper : BinMapper
            The expected bin thresholds.

        Returns
        -------
        bool
            Whether both equal those of this dataset.
        """
        return self.schema == schema and all(map(np.array_equal, self.bin_mapper, bin_mapper))

    def _check_params(self, categorical_features: CategoricalFeatures, max_bins: int | str) -> None:
        """Raise if an explicit parameter value conflicts with how this dataset was binned."""
        if max_bins not in ("auto", self.max_bins):
            raise ValueError(
                f"max_bins={max_bins} conflicts with the Dataset, which was binned with "
                f"max_bins={self.max_bins}. Pass max_bins='auto', or rebuild the Dataset."
            )
        for index in sorted(resolve_categorical_features(categorical_features, self.schema.names)):
            feature = self.schema[index]
            if not feature.levels and not feature.is_always_missing:
                raise ValueError(
                    f"categorical_features lists {feature.name!r}, which the Dataset stores as "
                    f"{feature.kind}s. Build the Dataset with the same categorical_features."
                )


def _validate_params(
    *,
    reference: Dataset | None = None,
    exact_columns: ExactColumns = (),
    categorical_features: CategoricalFeatures = "from_dtype",
    max_bins: int | str = "auto",
    handle_unknown: str = "missing",
    n_jobs: int | None = None,
) -> DatasetParams:
    MAX_BINS_CONSTRAINT.check("max_bins", max_bins)
    HANDLE_UNKNOWN_CONSTRAINT.check("handle_unknown", handle_unknown)
    check_n_jobs(n_jobs)
    params = DatasetParams(
        categorical_features=categorical_features,
        max_bins=resolve_max_bins(max_bins),
        handle_unknown=handle_unknown,
        n_threads=resolve_n_threads(n_jobs),
        exact_columns=exact_columns,
    )
    if reference is None:
        return params
    if not isinstance(reference, Dataset):
        raise TypeError(f"reference must be a Dataset; got {type(reference).__name__}.")
    reference._check_params(categorical_features, max_bins)
    return dataclasses.replace(
        params,
        max_bins=reference.max_bins,
        schema=reference.schema,
        bin_mapper=ensure_writable_bin_mapper(reference.bin_mapper),
        reference_exact_features=tuple(reference.exact_values),
    )
