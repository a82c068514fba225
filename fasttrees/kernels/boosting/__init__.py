"""Kernels of gradient boosting.

One iteration runs `gradients`, `row_sampling`, `grower` and `leaf_values`, in that order. For each
node the grower runs `split_node`, which combines `partition`, `histogram` and `splitting`.

Terms used throughout:

- `grad_hess` interleaves the float32 gradient and hessian of each row.
- A *word* is 64 consecutive rows, and a *block* is the run of words that one worker handles.
- *In-bag* rows contribute to histograms. Out-of-bag and validation rows are only partitioned.
"""
