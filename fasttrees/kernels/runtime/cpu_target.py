"""The instruction set that kernels are compiled for.

Numba enables every feature of the host CPU, so its code runs safely only on that model. Kernels
use only the features of the x86-64 levels, so CPUs of one level can share their cache files.
"""

import functools
from typing import NamedTuple

from llvmlite import binding

_FEATURES_BY_LEVEL = {
    "x86-64": "64bit cmov cx8 fxsr mmx sse sse2",
    "x86-64-v2": "crc32 cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl evex512",
}
_LEVEL_FEATURES = frozenset(" ".join(_FEATURES_BY_LEVEL.values()).split())


class CpuTarget(NamedTuple):
    features: str  # in LLVM's syntax, such as "+avx2,-sse4a"
    cache_key: tuple[str, ...]  # equal for CPUs that can run each other's kernels


@functools.cache
def select_cpu_target(triple: str, cpu_name: str, features: str) -> CpuTarget:
    """Restrict the target that Numba selected. `cpu_name` then affects only LLVM's tuning."""
    signs = {feature[1:]: feature[0] for feature in features.split(",") if feature}
    # A feature that is not listed, as with NUMBA_CPU_NAME=generic, is implied by cpu_name.
    if not triple.startswith("x86_64") or binding.get_host_cpu_features().keys() - signs.keys():
        return CpuTarget(features, (triple, cpu_name, features))
    restricted = ",".join(
        (sign if name in _LEVEL_FEATURES else "-") + name for name, sign in signs.items()
    )
    return CpuTarget(restricted, (triple, restricted))
