"""numpydoc items shared by `explain`, `plot` and `export`, for use with `fill_docstring`."""

INSPECTION_DOCS = {
    "model": """
        model : estimator or Ensemble
            A fitted fasttrees estimator, or its `ensemble_`.
        """,
    "X": """
        X : array-like, sparse matrix or dataframe of shape (n_samples, n_features)
            Input rows, with the columns that the model was fitted on.
        """,
    "tree": """
        tree : int, default=0
            Index of the tree in the ensemble. A negative index counts from the end.
        """,
    "features": """
        features : str, int or list of str or int
            One feature or two distinct features, by name or index.
        """,
    "grid_params": """
        percentiles : tuple of float, default=(0, 1)
            The quantiles of `X`, in [0, 1], at which the grid of a feature without categories
            starts and ends. The default is the whole range.
        custom_values : dict or None, default=None
            Maps the name or index of a feature to the values, categories or datetimes of its
            grid. `grid_resolution` and `percentiles` do not apply to that feature.
        """,
    "forest": """
        model : estimator
            A fitted forest or bagging estimator that has out-of-bag rows.
        X : array-like, sparse matrix, dataframe or Dataset of shape (n_samples, n_features)
            The rows that were passed to `fit`, in the same order.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets that were passed to `fit`. None uses those stored in a `Dataset`.
        """,
    "output": """
        output : class label, str, int or None, default=None
            The output to plot: a class label, an output name or an output index. The only output
            of a binary classifier is its second class. None selects the last output.
        """,
    "ax": """
        ax : matplotlib.axes.Axes or None, default=None
            The axes to draw on. None creates a new figure.
        """,
    "returned_axes": """
        matplotlib.axes.Axes
            The axes that contain the plot.
        """,
}
