"""Crossing between frozen and mutable trees. Tensors are copied on the way, so that no write reaches a frozen tree."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from tdfunc.core.contents import data_in, fields_of, is_record
from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, unpack_for_writing
from tdfunc.keys import Path
from tdfunc.leaves.entry import LeafFn
from tdfunc.leaves.plain import is_only_memory


class Mapped(Protocol):
    """A part of a file that lies under a tensor."""

    def copy_of(self, x: Tensor, /) -> Tensor:
        """A tensor with the values of `x` that no write into either reaches. It is not read into memory."""


#: Each gives what is mapped under a tensor, or `None`. `storage`, which lies above this layer, adds its own.
MAPPING_FINDERS: list[Callable[[Tensor], Mapped | None]] = []


def mapping_of(x: Tensor) -> Mapped | None:
    """The part of a file that `x` is a view of, if it is one."""
    return next(filter(None, [find(x) for find in MAPPING_FINDERS]), None)


def _copy_of(x: Any) -> Any:
    mapping = mapping_of(x) if is_only_memory(x) else None
    return x.clone() if mapping is None else mapping.copy_of(x)


class Copier:
    """Copies the tensors of one tree with `copy`. Gradients flow back, and tied tensors get the same copy."""

    def __init__(self, copy: LeafFn = _copy_of) -> None:
        self._copy = copy
        #: Each tensor with its copy, by `_identity`. Holding the tensor keeps its address from being used again.
        self._copies: dict[object, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Any) -> Any:
        if torch.compiler.is_compiling():  # compiled code cannot read addresses
            same = [key for key, (original, _) in self._copies.items() if original is x]
            key = same[0] if same else len(self._copies)
        else:
            key = _identity(x)
        if key not in self._copies:
            self._copies[key] = x, self._copy(x)
        return self._copies[key][1]


def _identity(x: Any) -> object:
    """A value that is equal for tied tensors. In a `state_dict`, those are separate views of the same elements."""
    return (x.device, x.data_ptr(), x.dtype, x.shape, x.stride()) if is_only_memory(x) and x.numel() else id(x)


def as_plain(tree: Node, plain: type[Node], copy: bool = False) -> Any:
    """A copy of the nesting whose root, even if it was a record, has the type `plain`."""
    if copy:
        return Node._recast(tree, plain)._map(Copier())
    return Node._recast(unpack_for_writing(tree) if is_packed(tree) and not plain._frozen else tree, plain)


def crossed(value: Any, holder: Node) -> Any:
    """`value` as `holder` may keep it. If just one of the two is a frozen tree, that is a copy with its own tensors."""
    if not isinstance(value, Node) or value._frozen == holder._frozen:
        return value
    return value._recast(holder._plain())._map(Copier())


def loose_leaves(tree: Node, prefix: Path = ()) -> list[tuple[Path, Any]]:
    """`walk`, for leaves that leave their nodes. Those of a frozen record inside a mutable tree are copied."""
    found = []
    for key, entry in tree._data.items():
        path = (*prefix, key)
        if not isinstance(entry, Node):
            found.append((path, entry))
        else:
            found += loose_leaves(crossed(entry, tree), path)
    return found


def shared(value: Any, plain: type[Node]) -> Any:
    """A user's value whose trees have taken the kind of `plain` without a copy, as `copy=False` asks."""
    if isinstance(value, Node):
        unpacked = unpack_for_writing(value) if is_packed(value) and not plain._frozen else value
        return value if value._frozen == plain._frozen else unpacked._recast(plain)
    if not any([isinstance(item, Node) for item in data_in(value)]):
        return value
    if isinstance(value, Mapping) or is_record(value):
        return {key: shared(part, plain) for key, part in fields_of(value).items()}
    return (tuple if isinstance(value, tuple) else list)([shared(item, plain) for item in value])
