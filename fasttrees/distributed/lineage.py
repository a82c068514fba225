"""Inspect and rewrite the computations behind Dask collections.

This is the only module that uses Dask's expression and scheduler internals.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from fasttrees.data.input.frame import is_dask_collection
from fasttrees.distributed.client import DaskCollection
from fasttrees.utils.optional_imports import import_optional

Expression: TypeAlias = Any
TaskKey: TypeAlias = Any

# Matches one internal task of each DataFrame shuffle method, and of the broadcast join. The row
# order of their results depends on timing, or on the partitioning that the optimizer selects.
SHUFFLE_TASK_PATTERN = re.compile(
    "shuffle-transfer|hash-join-transfer|shuffle-partition|inter-broadcastjoin"
    "|group-.*(task|simple)shuffle"
)


def is_dask_frame(value: Any) -> bool:
    """Return whether `value` is a Dask DataFrame, Series or Index."""
    return hasattr(type(value), "known_divisions") and value.ndim > 0


def is_dask_array(value: Any) -> bool:
    return is_dask_collection(value) and hasattr(type(value), "rechunk") and value.ndim > 0


def unwrap_xarray(value: Any) -> Any:
    """Return the Dask array of a Dask-backed xarray, and any other `value` unchanged."""
    if hasattr(type(value), "dims") and is_dask_array(getattr(value, "data", None)):
        return value.data
    return value


def are_co_aligned(first: DaskCollection, second: DaskCollection) -> bool:
    """Return whether two frames derive partition by partition from one table."""
    expressions = import_optional("dask.dataframe.dask_expr._expr")
    return expressions.are_co_aligned(first.expr, second.expr)


def _freeze_expression(expression: Expression) -> Expression:
    """Return an equivalent expression that the optimizer cannot rewrite."""
    # `optimize` would also merge partitions, on whose number later operations may depend.
    lowered = expression.simplify().lower_completely()
    # A unique name prevents the reuse of partitions that remain from an earlier computation.
    frozen = import_optional("dask.dataframe").from_graph(
        lowered.__dask_graph__(),
        lowered._meta,
        lowered.divisions,
        lowered.__dask_keys__(),
        f"frozen-{uuid.uuid4().hex}",
    )
    return frozen.expr


def freeze_frame(frame: DaskCollection) -> DaskCollection:
    """Return `frame` with a fixed partitioning."""
    return type(frame)(_freeze_expression(frame.expr))


def _drop_unused_columns(shared: Expression, roots: list[Expression]) -> list[Expression]:
    """Return `roots`, followed by the expression to freeze in place of `shared`."""
    consumers = {
        node._name: node
        for root in roots
        for node in root.walk()
        if any(dependency._name == shared._name for dependency in node.dependencies())
    }.values()
    is_root = any(root._name == shared._name for root in roots)
    only_selects_columns = all(type(node).__name__ in ("Projection", "Drop") for node in consumers)
    if is_root or shared.ndim != 2 or not only_selects_columns:
        return [*roots, shared]
    used_columns = {column for node in consumers for column in node.columns}
    narrowed = shared[[column for column in shared.columns if column in used_columns]]
    for node in consumers:
        selection = narrowed[node.columns if node.ndim == 2 else node.columns[0]]
        roots = [root.substitute(node, selection) for root in roots]
    return [*roots, narrowed]


def _find_shared_expression(roots: list[Expression]) -> Expression | None:
    """Return the most upstream expression at which the lineages of `roots` diverge, if any."""
    nodes = {}
    root_indices = defaultdict(set)  # by expression name
    for index, root in enumerate(roots):
        for node in root.walk():
            nodes[node._name] = node
            root_indices[node._name].add(index)
    candidates = [root for root in roots if len(root_indices[root._name]) > 1]
    for name, node in nodes.items():
        for dependency in node.dependencies():
            if root_indices[dependency._name] != root_indices[name]:
                candidates.append(dependency)
    candidates = [
        node
        for node in candidates
        if node.ndim and len(root_indices[node._name]) > 1 and not node._name.startswith("frozen-")
    ]
    return min(candidates, key=lambda node: len(list(node.walk())), default=None)


def freeze_shared_ancestors(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values`, with frames that share the tasks of their common ancestors.

    Dask optimizes each frame for its own columns. Two selections from one table would otherwise
    run different joins and shuffles, and get different partitions and row orders.
    """
    frames = {name: value for name, value in values.items() if is_dask_frame(value)}
    roots = [frame.expr for frame in frames.values()]
    while (shared := _find_shared_expression(roots)) is not None:
        *roots, shared = _drop_unused_columns(shared, roots)
        frozen = _freeze_expression(shared)
        roots = [root.substitute(shared, frozen) for root in roots]
    rewritten = {name: type(frames[name])(root) for name, root in zip(frames, roots, strict=True)}
    return {**values, **rewritten}


class Shuffles(NamedTuple):
    """The task names of the shuffles on which the row order of a collection depends."""

    pending: frozenset[str] = frozenset()  # run again in each computation
    persisted: frozenset[str] | None = None  # behind persisted partitions; None if there are none


def _select_shuffle_names(keys: Iterable[TaskKey]) -> frozenset[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return frozenset(filter(SHUFFLE_TASK_PATTERN.search, names))


def _find_persisted_shuffles(keys: list[TaskKey], dask_scheduler: Any) -> frozenset[str]:
    """Return the shuffles among the ancestors of `keys`. This runs on the scheduler."""
    ancestors = set()
    stack = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
    while stack:
        task = stack.pop()
        if task.key not in ancestors:
            ancestors.add(task.key)
            stack.extend(task.dependencies)
    return _select_shuffle_names(ancestors)


def find_shuffles(graph: Mapping[TaskKey, Any]) -> Shuffles:
    """Return the shuffles in the task graph of a collection."""
    pending = _select_shuffle_names(graph)
    futures = [task for task in graph.values() if type(task).__name__ == "Future"]
    if not futures:
        return Shuffles(pending)
    import_optional("distributed").wait(futures)  # until then, the scheduler may lack their tasks
    keys = [future.key for future in futures]
    return Shuffles(pending, futures[0].client.run_on_scheduler(_find_persisted_shuffles, keys))


def have_same_row_order(first: Shuffles, second: Shuffles) -> bool:
    """Return whether rows can be matched by position if both collections are computed together."""
    if first.pending != second.pending:
        return False
    return None in (first.persisted, second.persisted) or first.persisted == second.persisted
