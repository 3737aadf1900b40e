"""Optional dependencies, imported on use."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module.partition('.')[0]}. Install it, or install tdfunc with the extra [{extra}].",
            name=error.name,
        ) from error
