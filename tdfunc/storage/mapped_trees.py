"""Trees that lie in a store: their classes, where they came from, and tensordict's ways to open and make them."""

import dataclasses
import errno
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.core.crossing import MAPPING_FINDERS
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.errors import StoreError, show
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.ragged import is_jagged
from tdfunc.storage import formats
from tdfunc.storage.decode import READ_ONLY, Request
from tdfunc.storage.descriptions import Record
from tdfunc.storage.files import absolute
from tdfunc.storage.formats.tensordict_stores import NotWritableError
from tdfunc.storage.mapped_tensor import MemoryMappedTensor, Mode, is_writing
from tdfunc.storage.regions import Region, region_of
from tdfunc.storage.saving import Exists, add_tensor, create_store
from tdfunc.tree.base import Tree
from tdfunc.typing import FilePath, Names, Shape

_CPU = torch.device("cpu")
_READ_ONLY_FILES = (errno.EACCES, errno.EPERM, errno.EROFS)
#: tensordict's options that change only how it goes about the work.
_WITHOUT_EFFECT = frozenset({"num_threads", "non_blocking", "share_non_tensor", "robust_key", "atomic"})

MAPPING_FINDERS.append(region_of)


def _tensorclasses(base: Any = Tree) -> list[Any]:
    """Every tensorclass that is defined. Of those with one base, the later come later."""
    found = []
    for cls in base.__subclasses__():
        found += [cls] * hasattr(cls, "_fields") + _tensorclasses(cls)
    return found


def classes_in(tree: Node) -> list[Any]:
    """The tensorclasses of a tree and its children."""
    return [type(node) for _, node in [((), tree), *walk(tree, branches=True)] if hasattr(node, "_fields")]


@dataclasses.dataclass
class Builder:
    """A storage `Build`. Nodes are `plain`, the root is `cls` if that is given, and `known` classes are tried first.

    A stored tensorclass that this program has not defined gives a plain tree with the same entries.
    """

    plain: type[Node]
    cls: Any = None
    known: Sequence[Any] = ()
    device: torch.device | None = None
    #: Whether a stored class that is frozen gives way to `plain`, so that its rows can be written.
    writable: bool = False
    _found: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, data: dict[str, Any], batch: Shape, names: Names | None, record: Any, root: bool) -> Node:
        cls = self.cls if root and self.cls else record and self._class_of(record, data)
        if self.writable and cls and cls._frozen and not (root and self.cls):
            cls = None
        if not hasattr(cls, "_fields"):
            return (cls or self.plain)._make(data, batch, names, self.device)
        if extra := [key for key in data if key not in cls._fields]:
            raise StoreError(f"the store has the keys {extra}, which {cls.__name__} lacks. Add them, or drop `cls`.")
        return cls._make(data, batch, names, self.device)._recast(self.plain)

    def _class_of(self, record: Record, data: dict[str, Any]) -> Any:
        def fits(cls: Any) -> bool:
            fields = cls._fields.keys()
            return cls.__name__ == record.name and (
                data.keys() <= fields if record.fields is None else fields == set(record.fields)
            )

        key = repr((record, list(data)))
        if key not in self._found:
            classes = list(filter(fits, self.known)) or filter(fits, _tensorclasses())
            latest = list({(cls.__module__, cls.__qualname__): cls for cls in classes}.values())  # a cell run again
            if len(latest) > 1 and self.cls is not self.plain:
                raise StoreError(
                    f"the store holds a tensorclass {record.name}, and several classes have its name and fields: "
                    f"{latest}. Pass cls= with one of them, or with FrozenTensorDict or TensorDict for a plain tree."
                )
            self._found[key] = latest[0] if len(latest) == 1 else None
        return self._found[key]


class Place(NamedTuple):
    """Where a tree was opened from: a path (`None` for a temporary store), and the key under which it lies there."""

    path: str | None
    key: Path
    is_writable: bool


def check_options(options: dict[str, Any]) -> None:
    """Refuse those of tensordict's options that would change the result."""
    for name, value in options.items():
        if name not in _WITHOUT_EFFECT and (value or name not in ("return_early", "archive", "compression", "out")):
            raise TypeError(f"tdfunc's stores do not take {name}={value!r}. Leave it out.")


def _regions(tree: Node) -> dict[tuple[str, ...], Region | None]:
    """The region under each tensor that has elements, or `None` where it is in memory."""
    tensors = [(path, leaf) for path, leaf in walk(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]
    return {path: region_of(leaf.values() if is_jagged(leaf) else leaf) for path, leaf in tensors}


def lies_in_files(tree: Node, if_empty: bool) -> bool:
    """Whether all tensors of a tree are mapped. For a tree with no mapped leaf at all, the answer is `if_empty`."""
    leaves = [leaf for _, leaf in walk(tree)]
    regions = _regions(tree).values()
    stored = [leaf._read_only == READ_ONLY if isinstance(leaf, Coded) else region_of(leaf) for leaf in leaves]
    return all(regions) and any([*regions, *stored, if_empty])


def is_mapped_as_asked(tree: Node, prefix: FilePath | None) -> bool:
    """Whether `memmap(prefix)` has nothing to do. It raises if leaves are mapped for writing from somewhere else."""
    regions = _regions(tree)
    if prefix is None and regions and all(region and region.shared for region in regions.values()):
        return all(leaf._read_only == READ_ONLY for _, leaf in walk(tree) if isinstance(leaf, Coded))
    inside = None if prefix is None else os.path.join(os.path.realpath(absolute(prefix)), "")
    for path, region in regions.items():
        if region and region.shared and isinstance(region.file, str):
            if inside is None or not os.path.realpath(region.file).startswith(inside):
                raise RuntimeError(
                    f"at {show(path)}: this leaf already lies in {region.file}. Pass copy_existing=True to copy it."
                )
    return False


def create_mapped(
    tree: Node, plain: type[Node], prefix: FilePath | None, existsok: bool, blank: bool
) -> tuple[Any, Place]:
    """A store with the values of `tree`, or if `blank` with zeros, mapped for writing. Its nodes are `plain`."""
    root = None if blank and tree._frozen else type(tree._like({}, (), None))
    build = Builder(plain, root, classes_in(tree), _CPU, writable=blank)
    exists: Exists = ("open" if blank else "replace") if existsok else "error"
    try:
        folder = None if prefix is None else formats.folder_for(prefix, exists)
        mapped = create_store(tree, folder, build, "keep" if exists == "open" else exists, blank)
    except FileExistsError as error:
        if existsok:
            raise
        raise FileExistsError(f"{prefix} already holds a store. Pass existsok=True to use it.") from error
    return mapped, Place(folder, (), True)


def open_mapped(
    prefix: FilePath, plain: type[Node], cls: type[Node], mode: Mode | None, allow_pickle: bool
) -> tuple[Any, Place]:
    """What `prefix` holds, as a `cls`. Without a `mode`, it is mapped for writing unless its files forbid that."""
    found = formats.format_of(path := absolute(prefix))
    shared = found.is_writable if mode is None else is_writing(mode)
    build = Builder(plain, None if cls is plain else cls, device=_CPU, writable=shared)
    try:
        return formats.open_path(path, found, Request(build, shared, allow_pickle)), Place(path, (), shared)
    except NotWritableError as error:
        raise NotWritableError(f'{error} To read it, pass mode="r".') from None
    except OSError as error:
        if mode is not None or error.errno not in _READ_ONLY_FILES:
            raise
    return open_mapped(prefix, plain, cls, "r", allow_pickle)


def add_mapped(place: Place, path: Path, tensor: Tensor, copy_data: bool, existsok: bool) -> MemoryMappedTensor:
    """Add a copy of `tensor`, or zeros like it, to the store at `place`."""
    if place.path is None:
        return MemoryMappedTensor.from_tensor(tensor, copy_data=copy_data)
    return add_tensor(place.path, place.key + path, tensor, not copy_data, existsok)
