"""Generated tables that could break a default fit, one function for each kind.

A function named `generate_<kind>` takes a random generator and returns a `Problem`.
"""

import zlib

import numpy as np

from benchmarks.accuracy.generators import categories, classes, numeric, row_order, targets

GENERATORS = {
    name.removeprefix("generate_"): function
    for module in (categories, row_order, numeric, classes, targets)
    for name, function in vars(module).items()
    if name.startswith("generate_")
}


def create_problem(kind, seed):
    """Generate a table of this `kind`. Adding other kinds does not change its data."""
    return GENERATORS[kind](np.random.default_rng([zlib.crc32(kind.encode()), seed]))
