"""Command line: `python -m fasttrees warmup` compiles and caches every kernel."""

import argparse
import time

from fasttrees.warmup import warm_up


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fasttrees")
    parser.add_argument("command", choices=["warmup"], help="compile and cache every kernel")
    parser.parse_args()
    start_time = time.perf_counter()
    warm_up()
    print(f"Kernels are ready ({time.perf_counter() - start_time:.1f} s).")


if __name__ == "__main__":
    main()
