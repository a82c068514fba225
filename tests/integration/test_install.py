"""The package trains and predicts when installed outside the repository."""

import os
import subprocess
import sys
import venv

import pytest

from tests.helpers import REPOSITORY_ROOT

SMOKE_TEST_CODE = """
import sys, numpy, fasttrees
assert fasttrees.__file__.startswith(sys.prefix)
X = numpy.arange(200)[:, None]
assert fasttrees.GradientBoostingClassifier().fit(X, X[:, 0] > 99).score(X, X[:, 0] > 99) == 1
"""


def build_wheel(output_directory):
    pip_arguments = ["wheel", "-q", "--no-deps", "-w", output_directory, REPOSITORY_ROOT]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    (wheel_path,) = output_directory.glob("fasttrees_numba-*.whl")
    return wheel_path


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{REPOSITORY_ROOT.as_uri()}"
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", requirement], check=True)
    assert subprocess.run([python, "-c", SMOKE_TEST_CODE], cwd=tmp_path).returncode == 0
