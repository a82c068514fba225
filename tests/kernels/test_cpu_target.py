"""CPUs of one x86-64 level share their cached kernels."""

import platform

import pytest
from llvmlite import binding

from fasttrees.kernels.runtime.cpu_target import select_cpu_target
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="requires an x86-64 host"
)

TRIPLE = "x86_64-unknown-linux-gnu"


def make_features(**overrides):
    """Return the host's feature string, with the features in `overrides` enabled or disabled."""
    features = binding.get_host_cpu_features()
    features.update(overrides)
    return features.flatten()


def test_cache_key_depends_only_on_the_level():
    amd = select_cpu_target(TRIPLE, "znver3", make_features(avx2=True, sse4a=True, sgx=False))
    intel = select_cpu_target(TRIPLE, "skylake", make_features(avx2=True, sse4a=False, sgx=True))
    older = select_cpu_target(TRIPLE, "skylake", make_features(avx2=False, sse4a=False, sgx=True))
    assert amd == intel
    assert {"+avx2", "-sse4a", "-sgx"} <= set(amd.features.split(","))
    assert older.cache_key != intel.cache_key


@pytest.mark.parametrize(("triple", "features"), [(TRIPLE, ""), ("aarch64-linux-gnu", "+neon")])
def test_cache_key_has_the_cpu_name_if_it_implies_features(triple, features):
    first = select_cpu_target(triple, "first", features)
    assert first.features == features
    assert first.cache_key != select_cpu_target(triple, "second", features).cache_key


@pytest.mark.slow
def test_kernel_uses_only_level_features_and_loads_on_another_model(tmp_path):
    """With GFNI, LLVM shifts bytes in one instruction, which no x86-64 level has."""
    (tmp_path / "shift.py").write_text(
        "import numba\n"
        "from fasttrees.kernels.runtime import kernel\n"
        "def shift_bytes(values):\n"
        "    for index in range(len(values)):\n"
        "        values[index] >>= 3\n"
        "shift_kernel = kernel(shift_bytes)\n"
        "shift_function = numba.njit(shift_bytes)\n"
    )
    setup = "import sys, numba, numpy; sys.path.insert(0, sys.argv[1]); from shift import *\n"
    compile_code = (
        "signature = (numba.uint8[::1],)\n"
        "for dispatcher in (shift_kernel, shift_function):\n"
        "    dispatcher.compile(signature)\n"
        "    print('gf2p8affine' in dispatcher.inspect_asm(signature))\n"
    )
    output = run_python(
        setup + compile_code,
        tmp_path,
        NUMBA_CACHE_DIR=tmp_path,
        NUMBA_CPU_NAME="alderlake",
        NUMBA_CPU_FEATURES=make_features(gfni=True),
    )
    assert output.split() == ["False", "True"]
    run_code = (
        "values = numpy.full(999, 40, numpy.uint8); shift_kernel(values)\n"
        "print(set(values.tolist()), len(shift_kernel.stats.cache_hits))\n"
    )
    assert run_python(setup + run_code, tmp_path, NUMBA_CACHE_DIR=tmp_path) == "{5} 1"
