"""tensordict's spellings of saving, loading and allocating."""

import errno
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch

from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import show
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.ragged import is_jagged
from tdfunc.mutable.builder import Builder, classes_in
from tdfunc.mutable.writable import Writable
from tdfunc.storage import formats
from tdfunc.storage.codec.tables import READ_ONLY
from tdfunc.storage.formats.tensordict import NotWritableError
from tdfunc.storage.mapping.regions import Region, check_current, region_of
from tdfunc.storage.mapping.tensor import is_writing
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import FilePath

_CPU = torch.device("cpu")
_READ_ONLY_FILES = (errno.EACCES, errno.EPERM, errno.EROFS)
#: tensordict's options that change only how it goes about the work.
_WITHOUT_EFFECT = frozenset({"num_threads", "non_blocking", "share_non_tensor", "robust_key", "atomic"})


@functools.cache
def _tensordict_class() -> type[Node]:
    """`TensorDict`, which inherits from this module and so cannot be imported here."""
    return type(FrozenTensorDict().thaw())


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _WITHOUT_EFFECT and (value or name not in ("return_early", "archive", "compression", "out")):
            raise TypeError(f"tdfunc's stores do not take {name}={value!r}. Leave it out.")


def _regions(tree: Node) -> dict[tuple[str, ...], Region | None]:
    """The region under each tensor that has elements, or `None` where it is in memory."""
    tensors = [(path, leaf) for path, leaf in walk(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]
    return {path: region_of(leaf.values() if is_jagged(leaf) else leaf) for path, leaf in tensors}


class Memmap(Writable):
    """A mapped tree is locked, since a new key or a rebound one would not reach its files."""

    def _stored(self, prefix: FilePath | None, existsok: bool, blank: bool, options: dict[str, Any]) -> Any:
        _check_options(options)
        if prefix is not None and not existsok and formats.is_store(prefix):
            raise FileExistsError(f"{prefix} already holds a store. Pass existsok=True to replace it.")
        root = None if blank and self._frozen else type(self._like({}, (), None))
        plain = _tensordict_class() if blank else self._plain()
        tree: Any = formats.create(self, prefix, Builder(plain, root, classes_in(self), _CPU, writable=blank), blank)
        return tree.lock_()

    def _stays(self, prefix: FilePath | None, copy_existing: bool) -> bool:
        """Whether the tree is mapped as asked already. Leaves that lie in other files are not copied unasked."""
        regions = {} if copy_existing else _regions(self)
        if prefix is None and regions and all(region and region.shared for region in regions.values()):
            return all(leaf._read_only == READ_ONLY for _, leaf in walk(self) if isinstance(leaf, Coded))
        inside = None if prefix is None else os.path.join(os.path.realpath(prefix), "")
        for path, region in regions.items():
            if region and region.shared and isinstance(region.file, str):
                if inside is None or not os.path.realpath(region.file).startswith(inside):
                    raise RuntimeError(
                        f"at {show(path)}: this leaf already lies in {region.file}. Pass copy_existing=True to copy it."
                    )
        return False

    def memmap(
        self, prefix: FilePath | None = None, copy_existing: bool = False, *, existsok: bool = True, **options: Any
    ) -> Self:
        """Save this tree as `tdfunc.save` does, and return a locked tree whose in-place writes reach the files.

        >>> mapped = tdfunc.TensorDict(x=torch.zeros(3), batch_size=[3]).memmap("mapped")
        >>> mapped[1] = {"x": 5.0}
        >>> tdfunc.TensorDict.load_memmap("mapped")["x"].tolist()
        [0.0, 5.0, 0.0]

        Args:
            prefix: The folder. By default the store is a temporary one that goes with its last user.
            copy_existing: Copy the leaves that are mapped for writing from somewhere else, rather than raise.
            existsok: Replace the store that the folder holds, rather than raise.
            options: tensordict's `num_threads`, `share_non_tensor`, `robust_key` and `atomic`, which have no effect.
        """
        if self._stays(prefix, copy_existing):
            return self.copy().lock_()
        return self._stored(prefix, existsok, False, options)

    def memmap_(
        self, prefix: FilePath | None = None, copy_existing: bool = False, *, existsok: bool = True, **options: Any
    ) -> Self:
        """`memmap` in place: this tree and its children take the mapped leaves."""
        if self._frozen:
            raise self._frozen_error()
        if type(self._like({}, (), None)) is not type(self):
            raise RuntimeError(
                f"a {type(self).__name__} cannot be mapped in place, since its tensors belong to a module or to "
                "another tree. Use memmap, which returns a mapped copy."
            )
        _take_leaves(self, self.memmap(prefix, copy_existing, existsok=existsok, **options), set())
        return self.lock_()

    def memmap_like(
        self, prefix: FilePath | None = None, copy_existing: bool = False, *, existsok: bool = True, **options: Any
    ) -> Self:
        """`memmap` with zeros in place of the tensors' values, which are not read. The disk space is reserved."""
        return self._stored(prefix, existsok, True, options)

    @classmethod
    def load_memmap(
        cls,
        prefix: FilePath,
        device: Any = None,
        *,
        mode: str | None = None,
        allow_pickle: bool | None = False,
        **options: Any,
    ) -> Any:
        """`tdfunc.load`, giving a locked mutable tree. Called on a tensorclass, it gives that class.

        Args:
            prefix: What `tdfunc.load` takes.
            device: Read the tensors onto this device.
            mode: With `"r+"` writes reach the files, and with `"r"` they stay in memory. By default they reach a
                folder whose files are writable.
            allow_pickle: Read the pickled values in one of tensordict's stores, which can run any code.
            options: tensordict's `non_blocking`, `num_threads` and `robust_key`, which have no effect.
        """
        _check_options(options)
        plain = _tensordict_class()
        shared = not os.fspath(prefix).endswith(formats.FILE_SUFFIXES) if mode is None else is_writing(mode)
        build = Builder(plain, None if cls is plain else cls, device=_CPU, writable=shared)
        try:
            tree: Any = formats.open_path(prefix, shared, build, bool(allow_pickle))
        except (OSError, NotWritableError) as error:
            if mode is not None or not (isinstance(error, NotWritableError) or error.errno in _READ_ONLY_FILES):
                raise
            if isinstance(error, NotWritableError):
                warnings.warn(f'{error} Pass mode="r" to silence this.', stacklevel=2)
            tree = formats.open_path(prefix, False, build, bool(allow_pickle))
        return tree.lock_() if device is None or torch.device(device).type == "cpu" else tree.to(device)

    def is_memmap(self) -> bool:
        """Whether all tensors lie in files, and something does."""
        regions = _regions(self).values()
        coded = [leaf._read_only == READ_ONLY for _, leaf in walk(self) if isinstance(leaf, Coded)]
        empty = [region_of(leaf) for _, leaf in walk(self)]
        return all(regions) and any([*regions, *coded, *empty])

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        for _, leaf in walk(self):
            check_current(leaf)
        return super()._in_place(name, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() + (("mapped",) if self._locked and self.is_memmap() else ())

    def __setstate__(self, state: str) -> None:
        """A tree that arrives by reference is locked again. One that arrives by value is free."""
        if self.is_memmap():
            self.lock_()


def _take_leaves(node: Node, mapped: Node, seen: set[int]) -> None:
    """Children stay the same objects, since others may hold them. One held under two keys has two sets of files."""
    seen.add(id(node))
    node._device = mapped._device
    for key, entry in mapped._data.items():
        if isinstance(entry, Node) and not node._data[key]._frozen and id(node._data[key]) not in seen:
            _take_leaves(node._data[key], entry, seen)
        else:
            node._data[key] = entry
