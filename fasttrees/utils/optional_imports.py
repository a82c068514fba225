"""Import of optional dependencies on first use."""

import importlib
from types import ModuleType


def import_optional(module_name: str) -> ModuleType:
    """Import `module_name`, or raise an ImportError that names the package to install."""
    package_name = module_name.partition(".")[0]
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This feature requires the optional dependency {package_name}. "
            f"Install it with: pip install {package_name}"
        ) from error
