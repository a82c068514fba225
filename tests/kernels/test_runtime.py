"""Compilation, the kernel cache, and the modules that may import Numba."""

import ast
import collections
import importlib
import io
import json
import os
import shutil
import sys
import time
import zipfile

import numba
import pytest

from fasttrees.kernels.runtime import kernel
from fasttrees.kernels.runtime.cache import COMPILATION_NOTICE
from fasttrees.kernels.runtime.source_hash import find_dependencies
from fasttrees.utils import progress_bar
from tests.helpers import REPOSITORY_ROOT, run_python

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "fasttrees"

# Runs one small kernel, and prints its number of cache hits.
PRINT_CACHE_HITS = """
import numpy as np
from fasttrees.kernels.predict.probabilities import compute_probabilities
out = np.empty((1, 2))
compute_probabilities(True, np.zeros((1, 1)), out)
assert out.tolist() == [[0.5, 0.5]]
print(sum(compute_probabilities.stats.cache_hits.values()))
"""


def copy_package(directory):
    """Copy the package to `directory`, and return PRINT_CACHE_HITS for that copy."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE_DIRECTORY, directory / "fasttrees", ignore=ignore)
    return f"import sys; sys.path.insert(0, {str(directory)!r})\n{PRINT_CACHE_HITS}"


def iter_imported_names(path):
    """Yield the dotted name of everything that the module at `path` imports."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.slow
def test_warmup_compiles_every_kernel_and_no_input_adds_a_signature():
    code = """
        import gc, json, runpy, sys
        import numba, pytest
        from fasttrees.kernels.runtime.numba_compat import has_dispatcher_cache

        def count_signatures():
            dispatcher_type = type(numba.njit(lambda: None))
            return {
                f"{item.py_func.__module__}.{item.py_func.__name__}": len(item.signatures)
                for item in gc.get_objects()
                if type(item) is dispatcher_type and has_dispatcher_cache(item)
            }

        sys.argv = ["fasttrees", "warmup"]
        runpy.run_module("fasttrees", run_name="__main__")
        after_warmup = count_signatures()
        assert pytest.main(["-q", "-p", "no:cacheprovider", "-m", "signature_checked"]) == 0
        print(json.dumps([after_warmup, count_signatures()]))
    """
    after_warmup, after_tests = json.loads(run_python(code).splitlines()[-1])
    assert len(after_warmup) > 10
    assert after_warmup == after_tests == dict.fromkeys(after_warmup, 1)


@pytest.mark.slow
def test_kernels_stay_in_bounds():
    """Run the tests marked `bounds_checked` again with Numba's bounds checks enabled."""
    code = """
        import sys, numpy as np, pytest
        from fasttrees.kernels.predict.probabilities import compute_probabilities
        with pytest.raises(IndexError):
            compute_probabilities(True, np.zeros((2, 1)), np.empty((1, 2)))
        sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", "-m", "bounds_checked"]))
    """
    assert "passed" in run_python(code, NUMBA_BOUNDSCHECK=1)


@pytest.mark.slow
def test_truncated_cache_file_is_replaced(tmp_path):
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=tmp_path) == "0"
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(path.read_bytes()[:-100])
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=tmp_path) == "0"
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=tmp_path) == "1"


def append_comment(path):
    with path.open("a") as file:
        file.write("# edited\n")


@pytest.mark.slow
def test_only_edits_to_imported_modules_invalidate_the_cache(tmp_path):
    code = copy_package(tmp_path)
    kernels_directory = tmp_path / "fasttrees" / "kernels"
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "0"
    append_comment(kernels_directory / "bart" / "sampler.py")
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "1"
    append_comment(kernels_directory / "common" / "simd_codegen.py")  # imported transitively
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "0"


def test_source_hash_covers_every_import_of_a_kernel_module():
    """Compare the regular expression in `source_hash` with Python's parser."""
    for path in (PACKAGE_DIRECTORY / "kernels").rglob("[!_]*.py"):
        module_name = ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)
        if path.parent.name == "runtime":
            continue
        importlib.import_module(module_name)
        names = [name for name in iter_imported_names(path) if name.startswith("fasttrees.")]
        expected = {name if name in sys.modules else name.rpartition(".")[0] for name in names}
        assert expected <= find_dependencies(module_name), module_name


@pytest.mark.slow
@pytest.mark.parametrize("is_bytecode_only", [False, True])
def test_upgrading_a_zip_archive_invalidates_the_cache(tmp_path, is_bytecode_only):
    package_directory = tmp_path / "source" / "fasttrees"
    copy_package(package_directory.parent)
    archive_path = tmp_path / "package.zip"
    (package_directory / "kernels" / "caller.py").write_text(
        "from fasttrees.kernels import callee\n"
        "from fasttrees.kernels.runtime import kernel\n"
        "@kernel\ndef get_constant():\n    return callee.CONSTANT\n"
    )
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from fasttrees.kernels.caller import get_constant
        print(get_constant(), len(get_constant.stats.cache_hits))
    """
    for constant, expected in ((1, "1 0"), (1, "1 1"), (22, "22 0")):
        (package_directory / "kernels" / "callee.py").write_text(f"CONSTANT = {constant}\n")
        shutil.rmtree(package_directory / "kernels" / "__pycache__", ignore_errors=True)
        if is_bytecode_only:
            with zipfile.PyZipFile(archive_path, "w") as archive:
                archive.writepy(package_directory)
        else:
            shutil.make_archive(tmp_path / "package", "zip", package_directory.parent)
        assert run_python(code, archive_path, NUMBA_CACHE_DIR=tmp_path) == expected


def get_lower_bound(interval):
    return interval.lower


def increment(value):
    return value + 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty kernel cache for this process."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    (tmp_path / "fasttrees").mkdir()
    return tmp_path / "fasttrees"


def test_field_order_of_an_argument_is_part_of_the_cache_key(cache_directory):
    for field_names, expected in ((["lower", "upper"], 1), (["upper", "lower"], 2)):
        interval = collections.namedtuple("Interval", field_names)(1, 2)
        assert kernel(get_lower_bound)(interval) == expected
    assert len(list(cache_directory.iterdir())) == 2


def set_file_age(path, modified_days, accessed_days):
    now = time.time()
    os.utime(path, (now - accessed_days * 86400, now - modified_days * 86400))


def test_compilation_removes_only_cache_files_unused_for_a_month(cache_directory):
    kept = {"recent.kernel": (28, 28), "read.kernel": (90, 1), "module.pyc": (90, 90)}
    removed = {"unused.kernel": (32, 32), ".unfinished.kernel.0.tmp": (32, 32)}
    for name, ages in (kept | removed).items():
        (cache_directory / name).touch()
        set_file_age(cache_directory / name, *ages)
    assert kernel(increment)(1) == 2
    assert set(os.listdir(cache_directory)) & {*kept, *removed} == set(kept)


def test_loading_a_kernel_records_its_use(cache_directory):
    kernel(increment)(1)
    (path,) = cache_directory.iterdir()
    set_file_age(path, 90, 90)
    dispatcher = kernel(increment)
    dispatcher(1)
    assert dispatcher.stats.cache_hits
    assert time.time() - path.stat().st_mtime < 3600


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize("is_terminal", [False, True])
def test_compilation_is_reported_once_on_a_terminal(monkeypatch, is_terminal):
    for is_cached in (False, True):
        stderr = io.StringIO()
        stderr.isatty = lambda: is_terminal
        monkeypatch.setattr("sys.stderr", stderr)
        monkeypatch.setattr(progress_bar, "_printed_notices", {})
        kernel(increment)(1)
        kernel(increment)(1.5)
        expected = [COMPILATION_NOTICE] if is_terminal and not is_cached else []
        assert stderr.getvalue().splitlines() == expected


@pytest.mark.slow
def test_disabled_jit_raises_on_use_but_not_on_import():
    code = """
        import pytest, fasttrees
        from fasttrees.warmup import warm_up
        from tests.helpers import ESTIMATORS, fit_estimator, make_regression_data

        def expect_error():
            return pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT")

        for estimator in ESTIMATORS:
            for n_rows in (50, 20_000):
                with expect_error():
                    fit_estimator(estimator, *make_regression_data(n_rows))
        with expect_error():
            model = fasttrees.load("tests/saved/version-1-regressor.fasttrees")
            model.predict([dict.fromkeys(model.feature_names_in_)])
        with expect_error():
            warm_up()
        print("done")
    """
    assert run_python(code, NUMBA_DISABLE_JIT=1) == "done"


@pytest.mark.slow
def test_package_version_is_part_of_the_cache_key(tmp_path):
    code = f"import fasttrees; fasttrees.__version__ += '.post1'\n{PRINT_CACHE_HITS}"
    assert run_python(PRINT_CACHE_HITS, NUMBA_CACHE_DIR=tmp_path) == "0"
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "0"
    assert len(list(tmp_path.rglob("*.kernel"))) == 2


@pytest.mark.slow
def test_module_name_is_part_of_the_cache_key(tmp_path):
    for module_name, constant in (("first_module", 1), ("second_module", 2)):
        (tmp_path / f"{module_name}.py").write_text(
            "from fasttrees.kernels.runtime import kernel\n"
            f"@kernel\ndef get_constant():\n    return {constant}\n"
        )
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import first_module, second_module
        print(first_module.get_constant(), second_module.get_constant())
    """
    assert run_python(code, tmp_path, NUMBA_CACHE_DIR=tmp_path) == "1 2"


@pytest.mark.slow
def test_kernels_run_without_a_writable_cache_directory(tmp_path):
    code = copy_package(tmp_path)
    # Unlike permissions, a regular file at a directory's path also blocks writes by the superuser.
    regular_file = tmp_path / "fasttrees" / "kernels" / "__pycache__"
    regular_file.touch()
    output = run_python(code, HOME=regular_file, XDG_CACHE_HOME=regular_file, NUMBA_CACHE_DIR="")
    assert output == "0"
    assert not list(tmp_path.rglob("*.kernel"))


@pytest.mark.slow
def test_parallel_grid_search_on_a_cold_cache(tmp_path):
    code = """
        from sklearn.model_selection import GridSearchCV
        from tests.helpers import REGRESSORS, make_estimator, make_regression_data

        def run_search(regressor, n_jobs):
            grid = {"max_bins": [8, 64]}
            search = GridSearchCV(make_estimator(regressor), grid, n_jobs=n_jobs, refit=False)
            return search.fit(*make_regression_data(5000)).cv_results_["mean_test_score"].tolist()

        for regressor in REGRESSORS:
            print(run_search(regressor, n_jobs=-1) == run_search(regressor, n_jobs=1))
    """
    assert set(run_python(code, NUMBA_CACHE_DIR=tmp_path).split()) == {"True"}


LAYERS = ["utils", "kernels", "data", "model", "train", "distributed", "explain", "estimators"]
ALLOWED_IMPORTER = {"numba": "kernels", "llvmlite": "kernels", "sklearn": "estimators"}


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    higher_layers = LAYERS[LAYERS.index(layer) + 1 :]
    for path in (PACKAGE_DIRECTORY / layer).rglob("*.py"):
        for name in iter_imported_names(path):
            package, subpackage, *_ = f"{name}.".split(".")
            assert ALLOWED_IMPORTER.get(package, layer) == layer, path
            assert package != "fasttrees" or subpackage not in higher_layers, path


def test_only_numba_compat_imports_numba_internals():
    internal_packages = ("numba.core", "numba.np", "numba.misc", "numba.cpython", "numba.parfors")
    importers = {
        path.name
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(name.startswith(internal_packages) for name in iter_imported_names(path))
    }
    assert importers == {"numba_compat.py"}
