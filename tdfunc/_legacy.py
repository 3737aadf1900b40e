"""The paths that older pickles name, each as a stand-in module that leads to the object's present home.

`tests/released` has files from each release that name them.
"""

import pkgutil
import sys
from types import ModuleType

import torch

#: The modules under `tdfunc.` that are gone, by the public module that exports what they defined.
_OLD_MODULES = {
    "tdfunc": [
        *("core.column", "core.entry", "core.errors", "core.frozen", "core.joins", "core.keys", "core.pickling"),
        *("core.ragged", "core.registry", "core.spec", "core.tree"),
        *("facade.stores", "facade.tensorclass", "facade.tensordict", "transforms.autodiff", "transforms.mapping"),
        *("storage.checks", "storage.tensor", "storage.tensordict_layout"),
    ],
    "tdfunc.nn": ["nn.calling", "nn.ensemble", "nn.layers", "nn.params", "nn.state"],
}
#: The objects that are not exported under their old names.
_RENAMED = {
    "BadKeyError": "tdfunc:_BadKeyError",
    "Column": "tdfunc:NonTensorStack",
    "Constant": "tdfunc:NonTensorData",
    "Context": "tdfunc:_Context",
    "NotWritableError": "tdfunc.storage.formats.tensordict:NotWritableError",
    "_do_nothing": "tdfunc.stand_ins.layers:_do_nothing",
    "restore_column": "tdfunc:_restore_column",
    "restore_ragged": "tdfunc:_restore_ragged",
    "restore_tree": "tdfunc:_restore_tree",
}
#: The old paths that `torch.load(weights_only=True)` accepts.
_SAFE_TO_LOAD = [
    "tdfunc.core.column.restore_column",
    "tdfunc.core.entry.Constant",
    "tdfunc.core.frozen.FrozenTensorDict",
    "tdfunc.core.pickling.restore_tree",
    "tdfunc.core.ragged.restore_ragged",
    "tdfunc.facade.tensordict.TensorDict",
]


class _OldModule(ModuleType):
    """Looks an object up on use, so that importing tdfunc does not import `tdfunc.nn`."""

    def __init__(self, name: str, home: str) -> None:
        super().__init__(name)
        self._home = home

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools ask every loaded module for `__file__` and the like
            raise AttributeError(name)
        return pkgutil.resolve_name(_RENAMED.get(name, f"{self._home}:{name}"))


def install() -> None:
    """Make the old paths known to `pickle` and to `torch.load`."""
    for home, modules in _OLD_MODULES.items():
        for module in modules:
            sys.modules[f"tdfunc.{module}"] = _OldModule(f"tdfunc.{module}", home)
    for path in _SAFE_TO_LOAD:
        module, _, name = path.rpartition(".")
        torch.serialization.add_safe_globals([(getattr(sys.modules[module], name), path)])
