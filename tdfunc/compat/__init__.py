"""Run code that imports `tensordict`, and that you cannot edit, on tdfunc."""

import contextlib
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["install"]

#: The release of tensordict whose API tdfunc follows.
_VERSION = "0.15.7"
_SUBMODULES = ("base", "memmap", "nn", "tensorclass", "tensordict", "utils")


def _lacking(name: str) -> str:
    return f"{name} is not part of tdfunc, which stands in for tensordict here. See docs/migration.md in tdfunc."


class _Setting(contextlib.ContextDecorator):
    """One of tensordict's global switches, of which tdfunc has only one position."""

    def set(self) -> None:
        """There is nothing to change."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        pass


def _switch(name: str, position: bool) -> Any:
    def switch(mode: bool) -> _Setting:
        if bool(mode) != position:
            raise NotImplementedError(_lacking(f"{name}({mode})"))
        return _Setting()

    return switch


_SWITCHES = {name: _switch(name, on) for name, on in [("set_lazy_legacy", False), ("set_list_to_stack", True)]}


class _Alias(ModuleType):
    """A module whose names are looked up in one of tdfunc's."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "An alias made by tdfunc.compat.install().")
        self.__path__ = []  # so that a name that we lack reaches `_Finder`, even through `from ... import`
        self.__spec__ = ModuleSpec(name, None, is_package=True)

    def __getattr__(self, name: str) -> Any:
        module = importlib.import_module("tdfunc.nn" if self.__name__ == "tensordict.nn" else "tdfunc")
        if name == "__all__":
            return module.__all__
        if name in module.__all__:
            return getattr(module, name)
        if name in _SWITCHES:
            return _SWITCHES[name]
        raise AttributeError(_lacking(f"{self.__name__}.{name}"))


class _Finder:
    """Explains each submodule that has no alias."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("tensordict.") and isinstance(sys.modules.get("tensordict"), _Alias):
            raise ModuleNotFoundError(_lacking(name))


def install() -> None:
    """Make `import tensordict` and its usual submodules give tdfunc. Call it before anything imports tensordict."""
    if isinstance(sys.modules.get("tensordict"), _Alias):
        return
    if "tensordict" in sys.modules:
        raise RuntimeError("the real tensordict is already imported. Call tdfunc.compat.install() before that import.")
    root = sys.modules["tensordict"] = _Alias("tensordict")
    vars(root)["__version__"] = _VERSION
    for name in _SUBMODULES:
        module = sys.modules[f"tensordict.{name}"] = _Alias(f"tensordict.{name}")
        if name != "tensorclass":  # as an attribute, that is the decorator
            setattr(root, name, module)
    sys.meta_path.insert(0, _Finder)
