"""A hash of the source code that a kernel is compiled from.

Sources are read through each module's loader, which also works in a zip archive. They are read
while the kernel is imported, so that a later upgrade cannot save old code under the new hash.
"""

import contextlib
import functools
import hashlib
import marshal
import re
import sys
from collections.abc import Sequence
from typing import Any

# Parsing the modules with `ast` would add 0.1 s to the import of the package.
_IMPORT_STATEMENT = re.compile(rb"\n(?:from|import) ([^(\n]*(?:\([^)]*\))?)")
_DOTTED_NAME = re.compile(r"[\w.]+")
_RUNTIME_PACKAGE = "fasttrees.kernels.runtime"


def _read_module(module_name: str) -> tuple[bytes, Sequence[str]]:
    """Return the content of a loaded module, and the names in its top-level import statements."""
    module: Any = sys.modules[module_name]
    if module.__file__.endswith(".py"):
        with contextlib.suppress(OSError):  # a frozen application names a source that it lacks
            source = module.__loader__.get_data(module.__file__)
            statements = b" ".join(_IMPORT_STATEMENT.findall(b"\n" + source))
            return source, _DOTTED_NAME.findall(statements.decode())
    code = module.__loader__.get_code(module_name)  # installed as bytecode only
    # From version 3 on, the output of marshal depends on reference counts.
    return marshal.dumps(code, 2), code.co_names


@functools.cache
def _inspect_module(module_name: str) -> tuple[bytes, set[str]]:
    """Return the digest of a module, and the fasttrees modules that it imports directly."""
    content, names = _read_module(module_name)
    # The utilities that the runtime package imports do not affect the generated code.
    prefix = _RUNTIME_PACKAGE if module_name.startswith(_RUNTIME_PACKAGE) else "fasttrees."
    candidates = {name for name in names if name.startswith(prefix)}
    packages = [name for name in candidates if hasattr(sys.modules.get(name), "__path__")]
    candidates.update(f"{package}.{name}" for package in packages for name in names)
    imported_modules = {name for name in candidates if name in sys.modules}
    return hashlib.sha256(content).digest(), imported_modules


def find_dependencies(module_name: str) -> set[str]:
    """Return `module_name` and the fasttrees modules that it imports, directly or transitively."""
    dependencies = set()
    pending = {module_name}
    while pending:
        name = pending.pop()
        dependencies.add(name)
        _, imported_modules = _inspect_module(name)
        pending |= imported_modules - dependencies
    return dependencies


@functools.cache
def compute_source_hash(module_name: str) -> str:
    """Return a hash of the sources of `find_dependencies(module_name)`."""
    digests = (_inspect_module(name)[0] for name in sorted(find_dependencies(module_name)))
    return hashlib.sha256(b"".join(digests)).hexdigest()
