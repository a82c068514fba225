"""Validate the docstrings of the public API with numpydoc.

`numpydoc lint` reads source files, so it cannot see the shared parameter text that is substituted
into docstrings at import. This script validates the imported objects instead.
"""

import inspect
import sys
import typing

from numpydoc.docscrape import get_doc_object
from numpydoc.validate import validate

import fasttrees

ENABLED_CHECKS = {
    "GL06",  # unknown section
    "GL07",  # sections in the wrong order
    "GL08",  # no docstring
    "PR01",  # parameter not documented
    "PR02",  # documented parameter not in the signature
    "PR04",  # parameter has no type
    "PR07",  # parameter has no description
    "PR10",  # no space before the colon
    "RT01",  # no Returns section
    "YD01",  # no Yields section
}
ESTIMATOR_CHECKS = ENABLED_CHECKS | {"EX01"}  # no Examples section


def iter_public_objects(module):
    """Yield the qualified name and object of each exported function, class and method."""
    for name in module.__all__:
        member = getattr(module, name)
        qualified_name = f"{module.__name__}.{name}"
        if inspect.ismodule(member):
            yield from iter_public_objects(member)
            continue
        yield qualified_name, member
        if inspect.isclass(member):
            for method_name, method in inspect.getmembers(member, inspect.isroutine):
                defining_module = getattr(method, "__module__", None) or ""
                if defining_module.startswith("fasttrees") and not method_name.startswith("_"):
                    yield f"{qualified_name}.{method_name}", method


def select_checks(member, docstring):
    """Return the codes of the checks that apply to `member`."""
    checks = set(ESTIMATOR_CHECKS if hasattr(member, "fit") else ENABLED_CHECKS)
    if docstring["Yields"]:
        # A function that validates its arguments and then returns an iterator documents Yields.
        checks.remove("RT01")
    if inspect.isclass(member) and not issubclass(member, Exception):
        # A protocol has no constructor, and a record may document its fields as attributes.
        attribute_names = {attribute.name for attribute in docstring["Attributes"]}
        is_record = attribute_names >= inspect.signature(member).parameters.keys()
        if typing.Protocol in member.__bases__ or is_record:
            checks.remove("PR01")
    return checks


def main():
    error_count = 0
    for name, member in iter_public_objects(fasttrees):
        docstring = get_doc_object(member)
        checks = select_checks(member, docstring)
        for code, message in validate(docstring)["errors"]:
            if code in checks:
                print(f"{name}: {code} {message}")
                error_count += 1
    if error_count:
        sys.exit(f"numpydoc found {error_count} errors.")


if __name__ == "__main__":
    main()
