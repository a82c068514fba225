"""The examples in the docs and docstrings run, and relative links resolve."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest

import fasttrees
from tests.helpers import ESTIMATORS, REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
SLOW_PAGES = ("backend.md", "integrations.md")
CODE_BLOCK_PATTERN = re.compile(r"```python\n(.*?)```", re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]+)")


def collect_page_examples():
    """Return the concatenated code blocks of each page. Those with a cluster are also slow."""
    params = []
    for page in PAGES:
        code = "\n".join(CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")))
        if code:
            is_slow = "Client(" in code or page.name in SLOW_PAGES
            marks = [pytest.mark.slow] if is_slow else []
            params.append(pytest.param(code, marks=marks, id=page.name))
    return params


def collect_doctests():
    doctests = []
    for module_info in pkgutil.walk_packages(fasttrees.__path__, "fasttrees."):
        if not module_info.name.startswith("fasttrees.kernels"):
            doctests += doctest.DocTestFinder().find(importlib.import_module(module_info.name))
    return [test for test in doctests if test.examples]


DOCTESTS = collect_doctests()


@pytest.mark.parametrize("code", collect_page_examples())
def test_page_examples(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring_examples(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(verbose=False, optionflags=flags).run(test).failed == 0


def test_every_estimator_has_a_docstring_example():
    expected = {f"{cls.__module__}.{cls.__name__}" for cls in ESTIMATORS}
    assert expected - {test.name for test in DOCTESTS} == set()


def test_relative_links_resolve():
    for page in PAGES:
        for target in RELATIVE_LINK_PATTERN.findall(page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.slow
def test_quickstart(capsys):
    runpy.run_path(REPOSITORY_ROOT / "examples" / "quickstart.py")
    auc_scores = [float(score) for score in re.findall(r"AUC (\S+)", capsys.readouterr().out)]
    assert len(auc_scores) == 2
    assert min(auc_scores) > 0.75
