"""Finding a private name, so that a torch that lacks it breaks only the feature that needs it."""

import pkgutil
from typing import Any, NoReturn

import torch


def private(path: str, needed_by: str) -> Any:
    """The object at a path such as `"torch._C:_is_alias_of"`, where the module comes before the colon.

    If this torch has none, the result is a class that raises when it is used. It can still be a base class, a key of a
    table or the second argument of `isinstance`, so that importing tdfunc works.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing("Missing", (), {"_path": path, "_needed_by": needed_by})


class _Missing(type):
    _path: str
    _needed_by: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{cls._needed_by} needs {cls._path.replace(':', '.')}, which torch {torch.__version__} does not have. "
            "Upgrade tdfunc, or install a version of torch that it was tested with."
        )

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        cls()
