"""Mapped trees that know which store they came from, and so can add tensors to it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.core.batch import as_batch
from tdfunc.core.edit import find
from tdfunc.core.traverse import walk
from tdfunc.errors import show
from tdfunc.keys import NestedKey, Path, as_path
from tdfunc.mutable.writable import Writable
from tdfunc.storage.mapped_tensor import MemoryMappedTensor
from tdfunc.storage.store.saving import add_tensor
from tdfunc.typing import BatchSize

#: tensordict's options that change only how it goes about the work.
_WITHOUT_EFFECT = frozenset({"num_threads", "non_blocking", "share_non_tensor", "robust_key", "atomic"})


def check_options(options: dict[str, Any]) -> None:
    """Refuse those of tensordict's options that would change the result."""
    for name, value in options.items():
        if name not in _WITHOUT_EFFECT and (value or name not in ("return_early", "archive", "compression", "out")):
            raise TypeError(f"tdfunc's stores do not take {name}={value!r}. Leave it out.")


class Place(NamedTuple):
    """Where a tree was opened from: a path (`None` for a temporary store), and the key under which it lies there."""

    path: str | None
    key: Path
    is_writable: bool


def opened(tree: Any, path: str | None, is_writable: bool = True, key: Path = ()) -> Any:
    """Lock a tree that has just been mapped, and tell it and its children where they lie."""
    for at, node in [(key, tree), *walk(tree, key, branches=True)]:
        if isinstance(node, Placed):
            node._place = Place(path, at, is_writable)
    return tree.lock_()


class Placed(Writable):
    """The base of `Memmap`."""

    _place: Place | None = None
    _transient = (*Writable._transient, "_place")

    def make_memmap(
        self, key: NestedKey, shape: BatchSize, *, dtype: torch.dtype | None = None, **options: Any
    ) -> MemoryMappedTensor:
        """Add a tensor of zeros to this mapped tree and to its store, although the tree is locked.

        Args:
            key: A key that the tree does not have yet.
            shape: The shape, which starts with the batch size.
            dtype: By default, torch's.
            options: tensordict's `robust_key`, which has no effect.

        Returns:
            The mapped tensor. Other trees on the same store see it after `memmap_refresh_`.
        """
        like = torch.empty(as_batch(shape), dtype=dtype, device="meta")
        return Placed.make_memmap_from_tensor(self, key, like, copy_data=False, **options)

    def make_memmap_from_tensor(
        self, key: NestedKey, tensor: Tensor, *, copy_data: bool = True, existsok: bool = True, **options: Any
    ) -> MemoryMappedTensor:
        """Add a copy of a tensor to this mapped tree and to its store, although the tree is locked.

        Args:
            key: A key that the tree does not have yet.
            tensor: The values.
            copy_data: If false, add zeros like `tensor`.
            existsok: Replace a leaf that another process has stored under this key, rather than raise.
            options: tensordict's `robust_key`, which has no effect.

        Returns:
            The mapped tensor. Other trees on the same store see it after `memmap_refresh_`.
        """
        check_options(options)
        place, path = self._place, as_path(key)
        if place is None or not place.is_writable:
            raise RuntimeError("this tree is not mapped for writing. Call memmap_() or load_memmap first.")
        if find(self, path) is not None:
            raise RuntimeError(f"the key {show(path)} exists. Write into it with set_.")
        self.copy().set(path, torch.empty((), device="cpu").expand(tensor.shape))  # raises if it does not fit
        if place.path is None:
            leaf = MemoryMappedTensor.from_tensor(tensor, copy_data=copy_data)
        else:
            leaf = add_tensor(place.path, place.key + path, tensor, not copy_data, existsok)
        self.unlock_().set(path, leaf)
        opened(self, place.path, True, place.key)
        return leaf
