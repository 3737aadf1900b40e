"""The base of all mutable trees, with the methods that export and restore their state."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tdfunc.core.packed import pack_node, unpack_for_writing
from tdfunc.core.traverse import entries_of, replace_leaves, walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column, column
from tdfunc.leaves.constant import Constant
from tdfunc.mutable.apply import Applying
from tdfunc.mutable.assignment import RowMutation
from tdfunc.mutable.autograd import Autograd
from tdfunc.mutable.in_place import ValueMutation
from tdfunc.mutable.memmap import Memmap
from tdfunc.mutable.structure import KeyMutation
from tdfunc.tree.base import as_plain
from tdfunc.tree.frozen import FrozenTensorDict


def _flat_state(state: Mapping[str, Any], leaves: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in state.items():
        nested = isinstance(value, Mapping) and prefix + key not in leaves
        flat.update(_flat_state(value, leaves, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat


def _like_leaf(path: tuple[str, ...], leaf: Any, value: Any) -> Any:
    """A stored value as the kind of leaf that it came from, which a list alone does not tell."""
    if isinstance(leaf, Column):
        return column(value, leaf.shape) if leaf.shape else Constant(value)
    if isinstance(leaf, Tensor) and isinstance(value, Tensor) and not leaf.is_nested and leaf.shape != value.shape:
        raise MismatchError(
            f"at {show(path)} the state has the shape {list(value.shape)}, and the tree {list(leaf.shape)}."
        )
    return Constant(value) if isinstance(leaf, Constant) else value


class Mutable(KeyMutation, RowMutation, Applying, Autograd, Memmap, ValueMutation):
    """What `TensorDict` and tensorclasses share."""

    def freeze(self, copy: bool = False) -> FrozenTensorDict:
        """A frozen tree with a copy of the nesting. It shares the tensors, unless `copy`."""
        return as_plain(self, FrozenTensorDict, copy)

    def to_tensordict(self, *, retain_none: bool | None = None) -> Any:
        """A plain `TensorDict` with copies of the tensors. With `retain_none=False`, fields that are `None` go."""
        tree = self.thaw(copy=True)
        return tree.exclude(*[key for key in tree.keys() if tree[key] is None]) if retain_none is False else tree

    def share_memory_(self) -> Self:
        """Move the tensors to shared memory, and lock the tree, since other processes would not see new keys.

        Columns and ragged rows become read-only for the same reason.
        """
        self._map(lambda x: x.share_memory_())
        for _, leaf in walk(self):
            if isinstance(leaf, Coded) and not leaf._read_only:
                leaf._read_only = "other processes would not see the change"
        return self.lock_()

    def is_shared(self) -> bool:
        """Whether there are tensors, and all are in shared memory."""
        flags = [leaf.is_shared() for _, leaf in walk(self) if isinstance(leaf, Tensor)]
        return bool(flags) and all(flags)

    def consolidate(self, *, num_threads: int = 0) -> Self:
        """A locked copy whose tensors are contiguous parts of one storage for each dtype and device."""
        leaves = dict(walk(self))
        flat = FrozenTensorDict._make({str(i): leaf for i, leaf in enumerate(leaves.values())}, ())
        packed = entries_of(unpack_for_writing(pack_node(flat))).values()
        return replace_leaves(self, dict(zip(leaves, packed, strict=True))).lock_()

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False, flatten: bool = True
    ) -> Any:
        """The leaves in an `OrderedDict`, detached unless `keep_vars`. Paths are joined by dots, if `flatten`."""
        tree = self.thaw() if keep_vars else self.thaw().detach()
        entries = (tree.flatten_keys() if flatten else tree).to_dict()
        state = OrderedDict() if destination is None else destination
        state.update((prefix + key, value) for key, value in entries.items())
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Self:
        """Restore what `state_dict` gave, flat or nested: into the tensors, or with `assign` in their place.

        Unless `strict`, keys that only one side has are passed over.
        """
        self.flatten_keys()  # refuses keys that collide
        own = {".".join(path): (path, leaf) for path, leaf in walk(self)}
        given = _flat_state(state_dict, own)
        if strict and own.keys() != given.keys():
            raise KeyMismatchError(
                f"load_state_dict: the state lacks {[key for key in own if key not in given]}, and the tree lacks "
                f"{[key for key in given if key not in own]}. Pass strict=False to load the rest."
            )
        entries = {path: _like_leaf(path, leaf, given[key]) for key, (path, leaf) in own.items() if key in given}
        if assign:
            return self.update(entries)
        with torch.no_grad():
            return self.update_(entries)
