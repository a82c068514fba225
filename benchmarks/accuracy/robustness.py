"""Test loss of the default boosting fit over the best peer default's, on generated tables."""

import fnmatch

from benchmarks.accuracy import runner
from benchmarks.accuracy.generators import GENERATORS, create_problem
from benchmarks.accuracy.libraries import DEFAULT_PEERS

SEED_COUNT = 3
MAX_LOSS_RATIO = 1.05


def compute_ratio_to_best_peer(split_losses):
    """Return the loss ratio to the peer with the lowest mean loss, or None without results."""
    ratios = [runner.compute_loss_ratio(split_losses, peer) for peer in DEFAULT_PEERS]
    return max((ratio for ratio in ratios if ratio is not None), default=None)


def print_report(losses_by_kind):
    """Print one row for each kind, worst first, and the kinds above `MAX_LOSS_RATIO`."""
    ratios = {kind: compute_ratio_to_best_peer(losses) for kind, losses in losses_by_kind.items()}
    ratios = {kind: ratio for kind, ratio in ratios.items() if ratio is not None}
    kinds = sorted(losses_by_kind, key=lambda kind: ratios.get(kind, 0), reverse=True)
    header = ["Kind", "Loss", "Over the best peer", *(f"Over {peer}" for peer in DEFAULT_PEERS)]
    rows = [
        [
            kind,
            runner.format_fasttrees_loss(losses_by_kind[kind]),
            f"{ratios[kind]:.3f}" if kind in ratios else "",
            *(runner.format_ratio(losses_by_kind[kind], peer) for peer in DEFAULT_PEERS),
        ]
        for kind in kinds
    ]
    runner.print_markdown_table(header, rows)
    failing_kinds = [kind for kind in kinds if ratios.get(kind, 0) > MAX_LOSS_RATIO]
    print(f"- Over the best peer: {runner.format_summary(ratios)}")
    print(f"- Above {MAX_LOSS_RATIO}: {', '.join(failing_kinds) or 'none'}")


def main():
    parser = runner.create_parser("robustness", __doc__)
    arguments = parser.parse_args()
    seed_counts = {
        kind: SEED_COUNT
        for kind in GENERATORS
        if any(fnmatch.fnmatch(kind, pattern) for pattern in arguments.tables)
    }
    if not seed_counts:
        parser.error(f"--tables {arguments.tables} matches none of: {', '.join(GENERATORS)}")
    print_report(
        runner.collect_losses(seed_counts, create_problem, lambda _: DEFAULT_PEERS, arguments)
    )


if __name__ == "__main__":
    main()
