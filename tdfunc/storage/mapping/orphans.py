"""Mapped leaves whose store this process has saved over. They can be read as before, but refuse torch's writes.

A mapped leaf is a plain tensor, whose operations we do not see. So it changes its class once its file is gone.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tdfunc.storage.mapping.regions import check_current, region_of

#: The leaves whose writes reach a store, each with the folder of that store and the path of its file.
_WRITABLE = WeakTensorKeyDictionary()
_KEEP_VALUES = frozenset({"requires_grad_", "share_memory_", "detach_", "squeeze_", "unsqueeze_", "transpose_", "t_"})
_OPERATORS = frozenset({"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"})


def _tensors(value: object) -> list[Tensor]:
    return [x for x in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(x, Tensor)]


def _is_in_place(name: str) -> bool:
    return name in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES)


class OrphanedTensor(Tensor):
    """A leaf whose file is no longer part of its store, or a view of one."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tuple(args), kwargs or {}
        if torch.compiler.is_compiling():
            return super().__torch_function__(func, types, args, kwargs)
        name, first = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        for target in _tensors(first if _is_in_place(name) or kwargs.get("inplace") else kwargs.get("out")):
            check_current(target)
        if name in ("__reduce_ex__", "__deepcopy__", "__repr__"):  # no copy or text is to name this class
            args = (Tensor.__torch_function__(Tensor.as_subclass, (), (first, Tensor)), *args[1:])
        result = Tensor.__torch_function__(func, (), args, kwargs)
        for x in _tensors(result):
            if type(x) is Tensor and type(first) is cls and (region := region_of(x)) and region is region_of(first):
                x.__class__ = cls
        return result


def watch(leaf: Tensor, folder: str, path: str) -> None:
    """Remember a leaf whose writes reach the file `path` of the store in `folder`, for as long as it lives."""
    _WRITABLE[leaf] = folder, path


def mark_orphans(folder: str, used: Collection[str]) -> None:
    """Let the leaves of the store in `folder` refuse writes, unless their files are among the `used` ones."""
    for leaf in [reference() for reference in _WRITABLE.keyrefs()]:  # one step, since other threads may add leaves
        if leaf is not None and (place := _WRITABLE.get(leaf)) and place[0] == folder and place[1] not in used:
            leaf.__class__ = OrphanedTensor
