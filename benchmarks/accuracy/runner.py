"""Command-line options, the results file and the fitting loop that both benchmarks share."""

import argparse
import functools
import json
import math
import statistics
import sys
import traceback
from pathlib import Path

from benchmarks.accuracy.libraries import FASTTREES, LIBRARIES


class ResultStore:
    """Test losses in an append-only JSON Lines file, which several processes may share.

    A record applies only to the data whose checksum it holds, and the last record wins.
    A loss of None means that the library lacks the objective.
    """

    def __init__(self, path):
        self._path = path

    def load_losses(self, checksum):
        """Return the stored loss of each library on the problem with this `checksum`."""
        if not self._path.exists():
            return {}
        records = map(json.loads, self._path.read_text("utf-8").splitlines())
        return {
            record["library"]: record["loss"]
            for record in records
            if record["checksum"] == checksum
        }

    def append_record(self, **record):
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def create_parser(module_name, description):
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.accuracy.{module_name}", description=description
    )
    parser.add_argument(
        "--results", type=Path, required=True, help="JSON Lines file that stores the losses"
    )
    parser.add_argument(
        "--libraries",
        nargs="*",
        choices=LIBRARIES,
        default=list(LIBRARIES),
        help="libraries to fit: fasttrees always, a peer only if its loss is not stored; "
        "with no value, report the stored losses",
    )
    parser.add_argument(
        "--tables", nargs="+", default=["*"], help="table names or glob patterns (default: all)"
    )
    parser.add_argument("--splits", nargs="+", type=int, help="split seeds (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="threads of each fit (default: 1)")
    parser.add_argument(
        "--parameters",
        type=json.loads,
        default={},
        help="JSON object of fasttrees parameters; losses are stored apart from the defaults'",
    )
    return parser


def _fit_and_score(library, problem, arguments):
    run_library = LIBRARIES[library]
    if library == FASTTREES:
        run_library = functools.partial(run_library, **arguments.parameters)
    try:
        predictions = run_library(problem, arguments.threads)
    except ImportError:
        raise
    except Exception:
        # A library that fails on one table gets an infinite loss and does not end the run.
        traceback.print_exc()
        return math.inf
    return None if predictions is None else float(problem.compute_test_loss(predictions))


def collect_losses(split_counts, create_problem, get_peers, arguments):
    """Fit `arguments.libraries` and return `{table: [{library: loss} for each split]}`.

    `split_counts` maps each table to its number of splits. The first split of every table runs
    first, so an interrupted run still covers all tables.
    """
    store = ResultStore(arguments.results)
    fasttrees_key = FASTTREES
    if arguments.parameters:
        fasttrees_key += " " + json.dumps(arguments.parameters, sort_keys=True)
    losses_by_table = {table: [] for table in split_counts}
    for seed in arguments.splits or range(max(split_counts.values())):
        for table, split_count in split_counts.items():
            if seed >= split_count and not arguments.splits:
                continue
            problem = create_problem(table, seed)
            checksum = problem.compute_checksum()
            keys = {FASTTREES: fasttrees_key} | {peer: peer for peer in get_peers(table)}
            for library, key in keys.items():
                is_reusable = library != FASTTREES and key in store.load_losses(checksum)
                if library in arguments.libraries and not is_reusable:
                    loss = _fit_and_score(library, problem, arguments)
                    store.append_record(
                        table=table, seed=seed, library=key, loss=loss, checksum=checksum
                    )
                    print(f"{table}, split {seed}, {key}: {loss}", file=sys.stderr, flush=True)
            stored = store.load_losses(checksum)
            losses_by_table[table].append(
                {library: stored[key] for library, key in keys.items() if key in stored}
            )
    return losses_by_table


def compute_loss_ratio(split_losses, peer):
    """Return fasttrees' mean loss over `peer`'s on the splits that both have, or None."""
    shared = [
        losses
        for losses in split_losses
        if FASTTREES in losses and losses.get(peer) is not None and math.isfinite(losses[peer])
    ]
    if not shared:
        return None
    return sum(losses[FASTTREES] for losses in shared) / sum(losses[peer] for losses in shared)


def format_ratio(split_losses, peer):
    """Format the loss ratio, with the number of splits if `peer` has not run on all of them."""
    ratio = compute_loss_ratio(split_losses, peer)
    peer_losses = [losses[peer] for losses in split_losses if losses.get(peer) is not None]
    if ratio is None:
        return "failed" if math.inf in peer_losses else ""
    finite_count = sum(map(math.isfinite, peer_losses))
    if finite_count < len(split_losses):
        return f"{ratio:.3f} ({finite_count}/{len(split_losses)})"
    return f"{ratio:.3f}"


def format_fasttrees_loss(split_losses):
    fasttrees_losses = [losses[FASTTREES] for losses in split_losses if FASTTREES in losses]
    return f"{statistics.fmean(fasttrees_losses):.5g}" if fasttrees_losses else ""


def format_summary(ratios):
    """Format the geometric mean, median and maximum of `ratios`, a mapping from table name."""
    if not ratios:
        return "no results"
    worst_table = max(ratios, key=ratios.get)
    return (
        f"geometric mean {statistics.geometric_mean(ratios.values()):.3f}, "
        f"median {statistics.median(ratios.values()):.3f}, "
        f"worst {ratios[worst_table]:.3f} ({worst_table}), {len(ratios)} tables"
    )


def print_markdown_table(header, rows):
    print(f"| {' | '.join(header)} |")
    print("|---" * len(header) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()
