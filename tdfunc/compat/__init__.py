"""Run code that imports `tensordict`, and that you cannot edit, on tdfunc."""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["install"]

#: The release of tensordict whose API tdfunc follows.
_VERSION = "0.15.7"
#: Each submodule comes after its parent.
_SUBMODULES = [
    *("base", "functional", "memmap", "tensorclass", "tensordict", "utils", "_tensorcollection", "nn"),
    *("nn.common", "nn.distributions", "nn.distributions.composite", "nn.distributions.continuous"),
    *("nn.distributions.discrete", "nn.distributions.truncated_normal", "nn.ensemble", "nn.functional_modules"),
    *("nn.params", "nn.probabilistic", "nn.sequence", "nn.utils"),
]


def lacking(name: str) -> str:
    """The message for a name or an option that is missing."""
    return f"{name} is not part of tdfunc, which stands in for tensordict here. See docs/migration.md in tdfunc."


class _Alias(ModuleType):
    """A module whose names are looked up among `extras`, and then in `tdfunc` or `tdfunc.nn`."""

    def __init__(self, name: str, extras: Mapping[str, object]) -> None:
        super().__init__(name, "An alias made by tdfunc.compat.install().")
        self.__path__ = []  # so that a name that we lack reaches `_Finder`, even through `from ... import`
        self.__spec__ = ModuleSpec(name, None, is_package=True)
        self._extras = extras

    def __getattr__(self, name: str) -> Any:
        module = importlib.import_module("tdfunc.nn" if self.__name__.startswith("tensordict.nn") else "tdfunc")
        if name == "__all__":
            return module.__all__
        if name not in self._extras and name not in module.__all__:
            raise AttributeError(lacking(f"{self.__name__}.{name}"))
        return vars(self).setdefault(name, self._extras[name] if name in self._extras else getattr(module, name))


class _CallableAlias(_Alias):
    """`tensordict.memmap` is both a submodule and a function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.memmap(*args, **kwargs)


class _Finder:
    """Explains each submodule that has no alias."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("tensordict.") and isinstance(sys.modules.get("tensordict"), _Alias):
            raise ModuleNotFoundError(lacking(name))


def install() -> None:
    """Make `import tensordict` and its usual submodules give tdfunc. Call it before anything imports tensordict.

    >>> import subprocess, sys
    >>> program = "import tdfunc.compat; tdfunc.compat.install(); import tensordict; print(tensordict.TensorDict)"
    >>> subprocess.check_output([sys.executable, "-c", program], text=True).strip()
    "<class 'tdfunc.TensorDict'>"

    It also gives trees and key-routed modules the private methods that torchrl calls, and gives those modules three
    of tensordict's defaults, which docs/migration.md lists. It holds for the whole process, and cannot be undone.
    """
    if isinstance(sys.modules.get("tensordict"), _Alias):
        return
    if "tensordict" in sys.modules:
        raise RuntimeError("the real tensordict is already imported. Call tdfunc.compat.install() before that import.")
    from tdfunc.compat import hooks, names  # nobody who does without the alias should load them

    hooks.attach()
    sys.modules["tensordict"] = _Alias("tensordict", names.EXTRAS)
    vars(sys.modules["tensordict"])["__version__"] = _VERSION
    for name in _SUBMODULES:
        parent, _, last = f"tensordict.{name}".rpartition(".")
        module = (_CallableAlias if name == "memmap" else _Alias)(f"tensordict.{name}", names.EXTRAS)
        sys.modules[module.__name__] = module
        if name != "tensorclass":  # as an attribute, that is the decorator
            setattr(sys.modules[parent], last, module)
    sys.meta_path.insert(0, _Finder)
