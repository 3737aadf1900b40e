"""The base of all mutable trees, with the methods that export and restore their state."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from tdfunc.core.packed import pack_node, unpack_for_writing
from tdfunc.core.sequence import by_position
from tdfunc.core.traverse import entries_of, replace_leaves, walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column, column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import is_dense
from tdfunc.mutable.apply import Applying
from tdfunc.mutable.assignment import RowMutation
from tdfunc.mutable.autograd import Autograd
from tdfunc.mutable.batch import BatchMutation
from tdfunc.mutable.in_place import ValueMutation
from tdfunc.mutable.joining import Joining
from tdfunc.mutable.memmap import Memmap
from tdfunc.mutable.reshaping import Reshaping
from tdfunc.mutable.structure import KeyMutation
from tdfunc.mutable.tables import Tables
from tdfunc.tree.base import as_plain
from tdfunc.tree.frozen import FrozenTensorDict

if TYPE_CHECKING:
    from tdfunc.mutable.tensordict import TensorDict


def _flat_state(state: Mapping[str, Any], leaves: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in state.items():
        if isinstance(value, (tuple, list)) and prefix + key not in leaves:
            value = by_position(value)
        nested = isinstance(value, Mapping) and prefix + key not in leaves
        flat.update(_flat_state(value, leaves, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat


def _like_leaf(path: Path, leaf: Any, value: Any) -> Any:
    """A stored value as the kind of leaf that it came from, which a list alone does not tell."""
    if isinstance(leaf, Column):
        return column(value, leaf.shape) if leaf.shape else Constant(value)
    if isinstance(leaf, Tensor) and isinstance(value, Tensor) and not leaf.is_nested and leaf.shape != value.shape:
        raise MismatchError(
            f"at {show(path)} the state has the shape {list(value.shape)}, and the tree {list(leaf.shape)}."
        )
    return type(leaf)(value) if isinstance(leaf, Constant) else value


class Mutable(
    Tables, Joining, KeyMutation, BatchMutation, RowMutation, Reshaping, Applying, Autograd, Memmap, ValueMutation
):
    """What `TensorDict` and tensorclasses share."""

    def freeze(self, copy: bool = False) -> FrozenTensorDict:
        """A frozen tree with a copy of the nesting.

        Args:
            copy: Clone the tensors. Otherwise they are shared, and the result sees writes into them.

        Returns:
            The frozen tree.
        """
        return as_plain(self, FrozenTensorDict, copy)

    def to_tensordict(self, *, retain_none: bool | None = None) -> "TensorDict":
        """Copy the nesting and the tensors.

        Args:
            retain_none: With `False`, leave out the fields that are `None`.

        Returns:
            A plain `TensorDict`.
        """
        tree = self.thaw(copy=True)
        return tree.exclude(*[key for key in tree.keys() if tree[key] is None]) if retain_none is False else tree

    def share_memory_(self) -> Self:
        """Move the tensors to shared memory, and lock the tree, since other processes would not see new keys.

        Columns and ragged rows become read-only for the same reason.

        Returns:
            This tree.
        """
        self._map(lambda x: x.share_memory_())
        for _, leaf in walk(self):
            if isinstance(leaf, Coded) and not leaf._read_only:
                leaf._read_only = "other processes would not see the change"
        return self.lock_()

    def is_shared(self) -> bool:
        """Test for shared memory.

        Returns:
            Whether there are tensors, and all are in shared memory.
        """
        flags = [leaf.is_shared() for _, leaf in walk(self) if isinstance(leaf, Tensor)]
        return bool(flags) and all(flags)

    def consolidate(self, *, num_threads: int = 0, inplace: bool = False, share_memory: bool = False) -> Self:
        """Copy the tensors into contiguous parts of one storage for each dtype and device.

        Args:
            num_threads: Has no effect; torch copies with its own threads.
            inplace: Put the copies into this tree.
            share_memory: Put the storage in shared memory.

        Returns:
            A new tree, or this one. It is locked.
        """
        leaves = dict(walk(self))
        flat = FrozenTensorDict._make({str(i): leaf for i, leaf in enumerate(leaves.values())}, ())
        packed = entries_of(unpack_for_writing(pack_node(flat))).values()
        result = replace_leaves(self, dict(zip(leaves, packed, strict=True)))
        result = self._become(result) if inplace else result
        return result.share_memory_() if share_memory else result.lock_()

    def is_consolidated(self) -> bool:
        """Test for what `consolidate` gives.

        Returns:
            Whether the tree is locked, and its tensors lie in one storage for each dtype and device.
        """
        tensors = [leaf for _, leaf in walk(self) if is_dense(leaf) and leaf.numel()]
        kinds = {(x.dtype, x.device, x.requires_grad) for x in tensors}
        return bool(self._locked) and len({x.untyped_storage().data_ptr() for x in tensors}) == len(kinds) > 0

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False, flatten: bool = True
    ) -> dict[str, Any]:
        """The leaves in a dict, as a module gives its state.

        Args:
            destination: The dict to add them to.
            prefix: Goes in front of each key.
            keep_vars: Do not detach the tensors.
            flatten: Join each path with dots. Otherwise the dicts are nested.

        Returns:
            `destination`, or a new `OrderedDict`.
        """
        tree = self.thaw() if keep_vars else self.thaw().detach()
        entries = (tree.flatten_keys() if flatten else tree).to_dict()
        state = OrderedDict() if destination is None else destination
        state.update((prefix + key, value) for key, value in entries.items())
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Self:
        """Restore what `state_dict` gave, flat or nested, all or none.

        Args:
            state_dict: The state.
            strict: Raise for a key that only one side has.
            assign: Put its tensors in the place of this tree's, rather than copy into those.

        Returns:
            This tree.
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
