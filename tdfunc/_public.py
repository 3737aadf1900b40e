"""Giving exported objects the path under which users import them.

Tracebacks and pickles then say `tdfunc.MismatchError`, whichever file defines it, so that files are free to move.
"""

from collections.abc import Iterable
from types import FunctionType


def publish(namespace: dict[str, object], names: Iterable[str]) -> None:
    """Make the module with this `namespace` the home of the classes and functions that it has under `names`."""
    module = str(namespace["__name__"])
    for name in names:
        value = namespace[name]
        if not isinstance(value, (type, FunctionType)) or "." in value.__qualname__:
            continue  # a type alias, a module, or another name for a method
        if isinstance(value, type):
            for member in vars(value).values():  # doctest runs a method's examples only if it shares its class's module
                function = getattr(member, "__func__", member)
                if isinstance(function, FunctionType) and function.__module__ == value.__module__:
                    function.__module__ = module
        value.__module__, value.__name__, value.__qualname__ = module, name, name
