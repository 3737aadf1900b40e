"""The paths that older pickles name, each as a stand-in module that leads to the object's present home.

`tests/released` has files from each release that name them. New pickles name the paths that `_public.py` gives.
"""

import importlib
import os
import pkgutil
import sys
from types import ModuleType

import torch

#: The modules under `tdfunc.` that pickles name, by the public module that exports what they defined.
_OLD_MODULES = {
    "tdfunc": [
        *("core.column", "core.entry", "core.errors", "core.frozen", "core.joins", "core.keys", "core.pickling"),
        *("core.ragged", "core.registry", "core.spec", "core.tree", "tree.ragged_pytree"),
        *("facade.stores", "facade.tensorclass", "facade.tensordict", "transforms.autodiff", "transforms.mapping"),
        *("storage.checks", "storage.tensor", "storage.tensordict_layout", "transforms.partition"),
        "storage.formats.tensordict",
    ],
    "tdfunc.nn": [
        *("nn.base", "nn.calling", "nn.ensemble", "nn.layers", "nn.params", "nn.routed_ensemble", "nn.state"),
        *("modules.vmap_rules.layers", "mutable.params"),
    ],
    "tdfunc.optim": ["optim.clipping", "optim.schedules"],
    "tdfunc.distributed": ["distributed.checkpoint", "distributed.reduce", "distributed.transfer"],
}
#: The objects that are not exported under their old names.
_RENAMED = {
    "BadKeyError": "tdfunc:_BadKeyError",
    "Column": "tdfunc:NonTensorStack",
    "Constant": "tdfunc:NonTensorData",
    "Context": "tdfunc:_Context",
    "NotWritableError": "tdfunc:_NotWritableError",
    "ParamsList": "tdfunc.nn:_ParamsList",
    "ParamsTuple": "tdfunc.nn:_ParamsTuple",
    "_do_nothing": "types:NoneType",  # calling it does nothing too
    "restore_column": "tdfunc:_restore_column",
    "restore_ragged": "tdfunc:_restore_ragged",
    "restore_tree": "tdfunc:_restore_tree",
}
#: A pickled method, such as `TensorDict.neg`, names the base class that defined it. These bases, by who has them now.
_OLD_BASES = {
    "tdfunc:FrozenTensorDict": [
        *("core.arithmetic.Arithmetic", "core.convert.Converting", "core.editing.Editing", "core.read.Reading"),
        *("core.reductions.Reductions", "core.shape.Shaping", "core.indexing.Indexing"),
        *("tree.arithmetic.Arithmetic", "tree.conversions.Converting", "tree.creation.Creating"),
        *("tree.description.Describing", "tree.entries.Editing", "tree.pieces.Splitting", "tree.reading.Reading"),
        *("tree.reductions.Reductions", "tree.shapes.Shaping", "tree.subscripts.Indexing"),
        "tree.python_rows.PythonRows",
    ],
    "tdfunc:TensorDict": [
        *("facade.keys.KeyMutation", "facade.memmap.Memmap", "facade.mutable.Mutable", "facade.rows.RowMutation"),
        *("facade.values.ValueMutation", "mutable.apply.Applying", "mutable.assignment.RowMutation"),
        *("mutable.autograd.Autograd", "mutable.base.Mutable", "mutable.batch.BatchMutation"),
        *("mutable.in_place.ValueMutation", "mutable.joining.Joining", "mutable.memmap.Memmap", "mutable.state.State"),
        *("mutable.reshaping.Reshaping", "mutable.structure.KeyMutation", "mutable.tables.Tables"),
        "mutable.writable.Writable",
    ],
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


def _module(name: str, home: str) -> ModuleType:
    """The module of this name under `tdfunc.`, which is a stand-in unless the package still has one."""
    if os.path.exists(os.path.join(os.path.dirname(__file__), *name.split(".")) + ".py"):
        return importlib.import_module(f"tdfunc.{name}")
    return sys.modules.setdefault(f"tdfunc.{name}", _OldModule(f"tdfunc.{name}", home))


def install() -> None:
    """Make the old paths known to `pickle` and to `torch.load`."""
    for home, modules in _OLD_MODULES.items():
        for module in modules:
            _module(module, home)
    for heir, bases in _OLD_BASES.items():
        for base in bases:
            module, _, name = base.rpartition(".")
            vars(_module(module, "tdfunc")).setdefault(name, pkgutil.resolve_name(heir))
    for path in _SAFE_TO_LOAD:
        module, _, name = path.rpartition(".")
        torch.serialization.add_safe_globals([(getattr(sys.modules[module], name), path)])
