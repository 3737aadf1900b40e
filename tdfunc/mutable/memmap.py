"""tensordict's spellings of saving, loading and allocating."""

import errno
import os
import pathlib
from typing import Any, Self

import torch

from tdfunc.core.edit import lookup
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import show, warn
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.ragged import is_jagged
from tdfunc.mutable.builder import Builder, classes_in
from tdfunc.mutable.placed import Placed, check_options, opened
from tdfunc.storage import formats
from tdfunc.storage.codec.columns import READ_ONLY
from tdfunc.storage.files import absolute
from tdfunc.storage.formats.request import Request
from tdfunc.storage.formats.tensordict import NotWritableError
from tdfunc.storage.mapped_tensor import Mode, is_writing
from tdfunc.storage.regions import Region, region_of
from tdfunc.storage.store.saving import create_store
from tdfunc.typing import Device, FilePath

_CPU = torch.device("cpu")
_READ_ONLY_FILES = (errno.EACCES, errno.EPERM, errno.EROFS)


def _regions(tree: Node) -> dict[tuple[str, ...], Region | None]:
    """The region under each tensor that has elements, or `None` where it is in memory."""
    tensors = [(path, leaf) for path, leaf in walk(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]
    return {path: region_of(leaf.values() if is_jagged(leaf) else leaf) for path, leaf in tensors}


class Memmap(Placed):
    """A mapped tree is locked, since a new key or a rebound one would not reach its files."""

    def _stored(self, prefix: FilePath | None, existsok: bool, blank: bool, options: dict[str, Any]) -> Any:
        check_options(options)
        root = None if blank and self._frozen else type(self._like({}, (), None))
        plain = self._thawed_type() if blank else self._plain()
        build = Builder(plain, root, classes_in(self), _CPU, writable=blank)
        try:
            folder = None if prefix is None else formats.store_folder(prefix, must_be_new=not existsok)
            tree = create_store(self, folder, build, ("keep" if blank else "replace") if existsok else "error", blank)
        except FileExistsError as error:
            if existsok:
                raise
            raise FileExistsError(f"{prefix} already holds a store. Pass existsok=True to use it.") from error
        return opened(tree, folder)

    def _stays(self, prefix: FilePath | None, copy_existing: bool) -> bool:
        """Whether the tree is mapped as asked already. Leaves that lie in other files are not copied unasked."""
        regions = {} if copy_existing else _regions(self)
        if prefix is None and regions and all(region and region.shared for region in regions.values()):
            return all(leaf._read_only == READ_ONLY for _, leaf in walk(self) if isinstance(leaf, Coded))
        inside = None if prefix is None else os.path.join(os.path.realpath(absolute(prefix)), "")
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

        Returns:
            The mapped tree. This one is unchanged.
        """
        if self._stays(prefix, copy_existing):
            return opened(self.copy(), self._place.path, True, self._place.key) if self._place else self.copy().lock_()
        return self._stored(prefix, existsok, False, options)

    def memmap_(
        self, prefix: FilePath | None = None, copy_existing: bool = False, *, existsok: bool = True, **options: Any
    ) -> Self:
        """Save this tree, and let it and its children take the mapped leaves.

        Args:
            prefix: The folder. By default the store is a temporary one that goes with its last user.
            copy_existing: Copy the leaves that are mapped for writing from somewhere else, rather than raise.
            existsok: Replace the store that the folder holds, rather than raise.
            options: Those of `memmap`.

        Returns:
            This tree, locked.
        """
        if self._frozen:
            raise self._frozen_error()
        if type(self._like({}, (), None)) is not type(self):
            raise RuntimeError(
                f"a {type(self).__name__} cannot be mapped in place, since its tensors belong to a module or to "
                "another tree. Use memmap, which returns a mapped copy."
            )
        _take_leaves(self, Memmap.memmap(self, prefix, copy_existing, existsok=existsok, **options), set())
        return self.lock_()

    def memmap_like(
        self, prefix: FilePath | None = None, copy_existing: bool = False, *, existsok: bool = True, **options: Any
    ) -> Self:
        """Make a store with this tree's keys, dtypes and shapes, and reserve its disk space. No tensor is read.

        Args:
            prefix: The folder. By default the store is a temporary one that goes with its last user.
            copy_existing: Has no effect, since nothing is copied.
            existsok: Accept a folder that holds a store. Its tensors that have the right key, dtype and shape keep
                their values, so a restarted job or a second rank finds them. Its other leaves go.
            options: Those of `memmap`.

        Returns:
            A locked tree whose in-place writes reach the files. New tensors are zeros.
        """
        return self._stored(prefix, existsok, True, options)

    @classmethod
    def load_memmap(
        cls,
        prefix: FilePath,
        device: Device | None = None,
        *,
        mode: Mode | None = None,
        allow_pickle: bool | None = False,
        **options: Any,
    ) -> Self:
        """`tdfunc.load`, giving a locked mutable tree. Called on a tensorclass, it gives that class.

        Args:
            prefix: What `tdfunc.load` takes.
            device: Read the tensors onto this device.
            mode: With `"r+"` writes reach the files, and with `"r"` they stay in memory. By default they reach a
                folder whose files are writable.
            allow_pickle: Read the pickled values in one of tensordict's stores, which can run any code.
            options: tensordict's `non_blocking`, `num_threads` and `robust_key`, which have no effect.

        Returns:
            The tree. A store that holds a tensorclass gives that class.
        """
        check_options(options)
        plain, found = cls._thawed_type(), formats.format_of(path := absolute(prefix))
        shared = found.is_writable if mode is None else is_writing(mode)
        build = Builder(plain, None if cls is plain else cls, device=_CPU, writable=shared)
        try:
            tree: Any = formats.open_path(path, found, Request(build, shared, bool(allow_pickle)))
        except (OSError, NotWritableError) as error:
            if mode is not None or not (isinstance(error, NotWritableError) or error.errno in _READ_ONLY_FILES):
                raise
            if isinstance(error, NotWritableError):
                warn(f'{error} Pass mode="r" to silence this.')
            tree = formats.open_path(path, found, Request(build, shared := False, bool(allow_pickle)))
        return opened(tree, path, shared) if device is None or torch.device(device).type == "cpu" else tree.to(device)

    def load_memmap_(self, prefix: FilePath, **options: Any) -> Self:
        """Replace the contents of this tree by those of a store. Its children stay the same objects.

        Args:
            prefix: What `tdfunc.load` takes.
            options: Those of `load_memmap`.

        Returns:
            This tree, locked.
        """
        return self._reload(prefix, (), options)

    save = dumps = memmap
    load = load_memmap
    load_ = load_memmap_

    def _reload(self, prefix: FilePath, key: Path, options: dict[str, Any]) -> Self:
        if self._frozen:
            raise self._frozen_error()
        cls = self._thawed_type() if key else type(self)
        stored = lookup(Memmap.load_memmap.__func__(cls, prefix, **options), key)  # type: ignore[attr-defined]
        self.unlock_()._become(stored.unlock_())
        place = stored._place
        return self.lock_() if place is None else opened(self, place.path, place.is_writable, key)

    def memmap_refresh_(self, *, allow_pickle: bool | None = False) -> Self:
        """Open this tree's store again, to see the keys and rows that others have added, replaced or removed.

        Args:
            allow_pickle: Read the pickled values in one of tensordict's stores, which can run any code.

        Returns:
            This tree.
        """
        if self._place is None or self._place.path is None:
            raise RuntimeError("this tree was not opened from a folder. Call memmap_(prefix) or load_memmap first.")
        mode = "r+" if self._place.is_writable else "r"
        return self._reload(self._place.path, self._place.key, {"mode": mode, "allow_pickle": allow_pickle})

    @property
    def saved_path(self) -> pathlib.Path | None:
        """The path that this tree was mapped from, or `None` for a temporary store. A child has that of its root."""
        if self._place is None and not Memmap.is_memmap(self):
            raise AttributeError("this tree has no saved_path. Call memmap_(prefix) or load_memmap first.")
        return None if self._place is None or self._place.path is None else pathlib.Path(self._place.path)

    def is_memmap(self) -> bool:
        """Test whether the tree lies in files.

        Returns:
            Whether all its tensors do, and it has a mapped leaf or was itself opened from a store.
        """
        regions = _regions(self).values()
        coded = [leaf._read_only == READ_ONLY for _, leaf in walk(self) if isinstance(leaf, Coded)]
        empty = [region_of(leaf) for _, leaf in walk(self)]
        return all(regions) and any(
            [*regions, *coded, *empty, self._place and self._place.is_writable and self._locked]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() + (("mapped",) if self._locked and self.is_memmap() else ())

    def __setstate__(self, state: str) -> None:
        """A tree that arrives by reference is locked again. One that arrives by value is free."""
        if self.is_memmap():
            self.lock_()


def _take_leaves(node: Any, mapped: Any, seen: set[int]) -> None:
    """Children stay the same objects, since others may hold them. One held under two keys has two sets of files."""
    seen.add(id(node))
    node._device, node._place = mapped._device, mapped._place
    for key, entry in mapped._data.items():
        if isinstance(entry, Node) and not node._data[key]._frozen and id(node._data[key]) not in seen:
            _take_leaves(node._data[key], entry, seen)
        else:
            node._data[key] = entry
