"""Compute Dask tables together with their targets, weights and groups, so that the rows match."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fasttrees.distributed.client import DaskCollection, get_client
from fasttrees.distributed.lineage import (
    Shuffles,
    find_shuffles,
    freeze_shared_ancestors,
    have_same_row_order,
    is_dask_array,
    is_dask_frame,
    unwrap_xarray,
)
from fasttrees.distributed.partitioned_matrix import DaskSource, fingerprint_partition
from fasttrees.exceptions import PartitionChangedError
from fasttrees.utils.optional_imports import import_optional

Result = TypeVar("Result")
Delayed: TypeAlias = Any
# Maps the name of each table to those of the arguments that have one value per row of it.
TableNames: TypeAlias = Mapping[str, Sequence[str]]

ROW_ARGUMENTS = {"X": ("y", "sample_weight", "groups"), "X_val": ("y_val", "sample_weight_val")}
MAX_ATTEMPTS = 4


def make_alignment_error(table_name: str, name: str) -> ValueError:
    return ValueError(
        f"The rows of {table_name} and {name} cannot be aligned: their order depends on a Dask "
        "shuffle (merge, sort_values, set_index, groupby) that they do not share. Select both from "
        "one Dask DataFrame after its last shuffle. To convert or persist them separately, first "
        "call table = table.persist()."
    )


def _is_lazy(value: object) -> bool:
    return is_dask_frame(value) or is_dask_array(value)


def _has_row_labels(value: Any) -> bool:
    """Return whether the index of `value` can identify rows. A merge resets it, and divisions."""
    if is_dask_frame(value):
        return value.known_divisions and hasattr(type(value), "loc")
    return hasattr(type(value), "iloc")


def _split_into_partitions(collection: DaskCollection) -> list[Delayed]:
    if is_dask_frame(collection):
        return collection.to_delayed()
    rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    # Optimizing each array separately would duplicate the tasks that the arrays share.
    return list(rows.to_delayed(optimize_graph=False).ravel())


def _concatenate_partitions(partitions: Sequence[Any]) -> Any:
    # An empty partition can have another dtype.
    partitions = [part for part in partitions if part.shape[0]] or partitions[:1]
    if type(partitions[0]).__module__.startswith("pandas"):
        return import_optional("dask.dataframe.dispatch").concat(partitions)
    return import_optional("dask.array.core").concatenate_lookup.dispatch(type(partitions[0]))(
        partitions, axis=0
    )


def _get_worker_addresses() -> set[str]:
    """Return the workers of the default Dask scheduler; none if it is a local scheduler."""
    client = getattr(import_optional("dask.base").get_scheduler(), "__self__", None)
    return set() if client is None else set(client.nthreads())


class _AlignedComputation:
    """One computation of the Dask collections among the arguments of a method."""

    def __init__(self, arguments: Mapping[str, Any], tables: TableNames) -> None:
        self._arguments = freeze_shared_ancestors(arguments)
        self._partitions = {
            name: _split_into_partitions(value)
            for name, value in self._arguments.items()
            if _is_lazy(value)
        }
        self._lazy_table_names = [name for name in tables if name in self._partitions]
        shuffles = dict.fromkeys(arguments, Shuffles())
        for name, partitions in self._partitions.items():
            shuffles[name] = find_shuffles(partitions[0].dask)
        self._has_shuffles = any(item.pending or item.persisted for item in shuffles.values())
        pairs = [
            (table_name, name)
            for table_name, names in tables.items()
            for name in names
            if table_name in arguments and name in arguments
        ]
        # False if an argument relies on the current row order of another's persisted partitions.
        self.is_repeatable = all(
            bool(shuffles[table_name].persisted) == bool(shuffles[name].persisted)
            for table_name, name in pairs
        )
        # The lineage does not prove that these pairs match, so their indexes must.
        self._unproven_pairs = [
            (table_name, name)
            for table_name, name in pairs
            if not have_same_row_order(shuffles[table_name], shuffles[name])
        ]
        for pair in self._unproven_pairs:
            if not all(_has_row_labels(arguments[name]) for name in pair):
                raise make_alignment_error(*pair)

    def _submit_sources(self, table_names: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Submit all partitions in one graph. Return the tables' futures, and the other values."""
        delayed = import_optional("dask").delayed
        fingerprint = delayed(fingerprint_partition, pure=False)
        tasks = {
            name: list(map(fingerprint, partitions)) if name in table_names else partitions
            for name, partitions in self._partitions.items()
        }
        for table_name in {name for name, _ in self._unproven_pairs} & set(table_names):
            tasks[f"{table_name}.index"] = [part.index for part in self._partitions[table_name]]
        client = get_client()
        all_futures = iter(client.compute([task for part in tasks.values() for task in part]))
        futures = {name: [next(all_futures) for _ in part] for name, part in tasks.items()}
        sources = {name: DaskSource(client, futures.pop(name), name) for name in table_names}
        return sources, client.gather(futures)

    def compute(self, keep_tables_distributed: bool) -> dict[str, Any]:
        """Return the arguments, with each collection replaced by its value or a `DaskSource`."""
        addresses = _get_worker_addresses()
        sources: dict[str, Any] = {}
        if keep_tables_distributed and self._lazy_table_names:
            sources, partitions = self._submit_sources(self._lazy_table_names)
        else:
            tasks = self._partitions
            (partitions,) = import_optional("dask").compute(tasks, optimize_graph=False)
        if self._has_shuffles and not addresses <= _get_worker_addresses():
            raise PartitionChangedError  # the arguments may come from different runs of a shuffle
        values = {name: _concatenate_partitions(parts) for name, parts in partitions.items()}
        values = self._arguments | values | sources
        for table_name, name in self._unproven_pairs:
            is_source = table_name in sources
            index = values[f"{table_name}.index"] if is_source else values[table_name].index
            if not (index.is_unique and index.equals(values[name].index)):
                raise make_alignment_error(table_name, name)
        return {name: values[name] for name in self._arguments}


def _name_eval_set_items(eval_sets: object) -> dict[Any, list[str]]:
    """Return a name for each item of each (X, y) or (X, y, weights) in `eval_sets`, by set."""
    if not isinstance(eval_sets, Mapping):
        return {}
    return {
        key: [f"eval_sets[{key!r}][{index}]" for index in range(len(items))]
        for key, items in eval_sets.items()
        if isinstance(items, tuple | list) and items
    }


def call_with_aligned_rows(
    function: Callable[[dict[str, Any]], Result],
    arguments: Mapping[str, Any],
    keep_tables_distributed: bool = False,
) -> Result:
    """Call `function` with `arguments`, after computing those in `ROW_ARGUMENTS` and "eval_sets".

    With `keep_tables_distributed`, a Dask table becomes a `DaskSource`. Everything is repeated if
    the loss of a worker changes the row order.
    """
    tables: dict[str, Sequence[str]] = dict(ROW_ARGUMENTS)
    flat_arguments = dict(arguments)
    item_names = _name_eval_set_items(arguments.get("eval_sets"))
    for key, names in item_names.items():
        tables[names[0]] = names[1:]
        flat_arguments.update(zip(names, arguments["eval_sets"][key], strict=True))
    row_arguments = {
        name: unwrap_xarray(flat_arguments[name])
        for table_name, names in tables.items()
        for name in (table_name, *names)
        if flat_arguments.get(name) is not None and not np.isscalar(flat_arguments[name])
    }
    if not any(map(_is_lazy, row_arguments.values())):
        return function(dict(arguments))

    def call_function(computed: dict[str, Any]) -> Result:
        values = flat_arguments | computed
        for key, names in item_names.items():
            items = tuple(values.pop(name) for name in names)
            values["eval_sets"] = {**values["eval_sets"], key: items}
        return function(values)

    attempt_count = 0
    while True:
        attempt_count += 1
        computation = _AlignedComputation(row_arguments, tables)
        try:
            return call_function(computation.compute(keep_tables_distributed))
        except PartitionChangedError:
            if attempt_count == MAX_ATTEMPTS or not computation.is_repeatable:
                raise
