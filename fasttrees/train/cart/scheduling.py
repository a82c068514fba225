"""The order in which the nodes of one tree are built: depth first, best first or in parallel."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fasttrees.kernels.cart.builder import build_nodes
from fasttrees.kernels.cart.structs import (
    CartData,
    EntryBuffers,
    NodeBuffers,
    SplitterParams,
    Workspace,
    allocate_workspace,
)
from fasttrees.model.tree_arrays import LEAF_FIELD_VALUES, compute_start_offsets
from fasttrees.utils.parallel import CancellationToken, MapFunction

# Row visits per kernel call: about 0.1 s, after which Python can handle KeyboardInterrupt.
WORK_BUDGET_PER_CALL = 20_000_000
# A parallel build divides the tree into at least this many subtrees per thread, for load balance.
SUBTREES_PER_THREAD = 8


class NodeTask(NamedTuple):
    """A node that has not been processed yet. The fields are those of TASK_DTYPE."""

    node: int
    start: int
    stop: int
    depth: int
    seed: int
    lower_bound: float
    upper_bound: float

    @property
    def n_rows(self) -> int:
        return self.stop - self.start


class WorkspacePool:
    """A thread-safe pool of workspaces, which grows to the number of concurrent users."""

    def __init__(self, data: CartData) -> None:
        self._data = data
        self._idle: list[Workspace] = []

    @contextlib.contextmanager
    def acquire_workspace(self) -> Iterator[Workspace]:
        """Yield an idle workspace. After an exception its state is unknown, so it is discarded."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = allocate_workspace(self._data)
        yield workspace
        self._idle.append(workspace)


class NodeScheduler(NamedTuple):
    """Builds one tree into `nodes`. Several threads may build disjoint subtrees at once."""

    data: CartData
    params: SplitterParams
    buffers: EntryBuffers
    nodes: NodeBuffers
    workspaces: WorkspacePool
    cancellation: CancellationToken

    def _run_kernel(
        self, workspace: Workspace, n_tasks: int, next_node: int, work_budget: int
    ) -> tuple[int, int]:
        return build_nodes(
            self.data,
            self.params,
            self.buffers,
            workspace,
            self.nodes,
            n_tasks,
            next_node,
            work_budget,
        )

    def split_node(self, task: NodeTask, next_node: int) -> list[NodeTask]:
        """Process one node. Return the tasks of its children, or none if it becomes a leaf."""
        with self.workspaces.acquire_workspace() as workspace:
            workspace.tasks[0] = task
            n_children, _ = self._run_kernel(workspace, 1, next_node, work_budget=0)
            return list(map(NodeTask._make, workspace.tasks[:n_children].tolist()))

    def build_depth_first(self, root: NodeTask, next_node: int) -> int:
        """Build the subtree of `root` from index `next_node` on. Return the next free index."""
        with self.workspaces.acquire_workspace() as workspace:
            workspace.tasks[0] = root
            n_tasks = 1
            while n_tasks:
                self.cancellation.raise_if_cancelled()
                n_tasks, next_node = self._run_kernel(
                    workspace, n_tasks, next_node, WORK_BUDGET_PER_CALL
                )
        return next_node

    def build_best_first(self, root: NodeTask, max_leaf_nodes: int) -> None:
        """Accept the split with the highest gain until there are `max_leaf_nodes` leaves."""
        frontier: list[tuple[float, int, list[NodeTask]]] = []  # heap of (-gain, node, children)
        tasks = [root]
        next_node = root.node + 1
        for n_leaves in range(1, max_leaf_nodes + 1):
            for task in sorted(tasks):
                children = self.split_node(task, next_node)
                if children:
                    heapq.heappush(frontier, (-self.nodes.gain[task.node], task.node, children))
                    next_node += 2
            if not frontier or n_leaves == max_leaf_nodes:
                break
            _, _, tasks = heapq.heappop(frontier)
        rejected_splits = [node for _, node, _ in frontier]
        for field, leaf_value in LEAF_FIELD_VALUES.items():
            getattr(self.nodes, field)[rejected_splits] = leaf_value

    def build_in_parallel(self, root: NodeTask, n_threads: int, parallel_map: MapFunction) -> None:
        """Split the large nodes of each depth concurrently, then build one subtree per task."""
        max_subtree_rows = max(root.n_rows // (SUBTREES_PER_THREAD * n_threads), 1)
        tasks = [root]
        next_node = root.node + 1
        while large_tasks := [task for task in tasks if task.n_rows > max_subtree_rows]:
            left_children = range(next_node, next_node + 2 * len(large_tasks), 2)
            next_node = left_children.stop
            tasks = [task for task in tasks if task.n_rows <= max_subtree_rows]
            children = parallel_map(self.split_node, large_tasks, left_children)
            tasks += itertools.chain.from_iterable(children)
        tasks.sort(key=lambda task: task.n_rows, reverse=True)
        max_descendants = np.array([2 * task.n_rows - 2 for task in tasks], int)
        first_nodes = next_node + compute_start_offsets(max_descendants)
        list(parallel_map(self.build_depth_first, tasks, first_nodes.tolist()))
