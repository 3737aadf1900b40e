"""The base of all mutable trees, put together from one mixin for each group of methods."""

from typing import TYPE_CHECKING, Self

from torch import Tensor

from tdfunc.core.packed import pack_node, unpack_for_writing
from tdfunc.core.traverse import entries_of, replace_leaves, walk
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.ragged import is_dense
from tdfunc.mutable.apply import Applying
from tdfunc.mutable.assignment import RowMutation
from tdfunc.mutable.autograd import Autograd
from tdfunc.mutable.batch import BatchMutation
from tdfunc.mutable.in_place import ValueMutation
from tdfunc.mutable.joining import Joining
from tdfunc.mutable.memmap import Memmap
from tdfunc.mutable.reshaping import Reshaping
from tdfunc.mutable.state import State
from tdfunc.mutable.structure import KeyMutation
from tdfunc.mutable.tables import Tables
from tdfunc.tree.base import as_plain
from tdfunc.tree.frozen import FrozenTensorDict

if TYPE_CHECKING:
    from tdfunc.mutable.tensordict import TensorDict


class Mutable(
    Tables,
    Joining,
    KeyMutation,
    BatchMutation,
    RowMutation,
    Reshaping,
    Applying,
    Autograd,
    State,
    Memmap,
    ValueMutation,
):
    """What `TensorDict` and tensorclasses share."""

    def freeze(self, copy: bool = True) -> FrozenTensorDict:
        """A snapshot, which later writes into this tree do not change. Gradients flow back through it.

        Args:
            copy: With `False`, share the tensors. The result then sees writes into them.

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
        tree = self.thaw()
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
