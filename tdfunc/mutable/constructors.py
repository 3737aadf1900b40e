"""The class methods that build a `TensorDict` or a tensorclass from other containers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np
import torch

from tdfunc.core.batch import as_batch
from tdfunc.core.contents import fields_of, is_record
from tdfunc.core.crossing import crossed
from tdfunc.core.node import Node
from tdfunc.core.sequence import by_position
from tdfunc.keys import NestedKey
from tdfunc.mutable.batch import auto_sized
from tdfunc.mutable.writable import Writable
from tdfunc.tree.frozen import freeze
from tdfunc.typing import BatchSize, BatchSizeOrAuto, Device, DimNames, FilePath


class Sizing(TypedDict, total=False):
    """The options of `from_dict`, which the other constructors pass on."""

    auto_batch_size: bool | None
    batch_size: BatchSizeOrAuto | None
    device: Device | None
    batch_dims: int | None
    names: DimNames | None


def _as_entries(value: object) -> Any:
    """`value` with its records, structured arrays and tuples turned into dicts, at any depth."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {name: _as_entries(value[name].copy()) for name in value.dtype.names}
    if isinstance(value, tuple) and not is_record(value):
        value = by_position(value)
    if not isinstance(value, Node) and (isinstance(value, Mapping) or is_record(value)):
        return {key: _as_entries(part) for key, part in fields_of(value).items()}
    return value


class Constructors(Writable):
    """Each gives an instance of the class that it is called on."""

    @classmethod
    def _from_entries(cls, entries: Mapping[Any, object], **options: Any) -> Self:
        """Call the constructor, whose other arguments are `batch_size`, `device` and `names`."""
        return cls(entries, **options)  # type: ignore[call-arg]

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, object],
        *,
        auto_batch_size: bool | None = None,
        batch_size: BatchSizeOrAuto | None = None,
        device: Device | None = None,
        batch_dims: int | None = None,
        names: DimNames | None = None,
    ) -> Self:
        """Build a tree from nested dicts.

        Args:
            input_dict: The entries.
            auto_batch_size: Give the tree and each child the longest batch size that fits.
            batch_size: The batch size. If it is given, nothing is worked out.
            device: Where to move the tensors, now and when more are set.
            batch_dims: The most dims that such a batch size may have. It implies `auto_batch_size`.
            names: A name or `None` for each batch dim.

        Returns:
            The tree.
        """
        input_dict = crossed(input_dict, cls._make({}, ()))
        if batch_size is not None or not (auto_batch_size or batch_dims is not None):
            return cls._from_entries(input_dict, batch_size=batch_size, device=device, names=names)
        loose = freeze(input_dict, "auto", copy=False)
        tree = cls._from_entries(input_dict, batch_size=loose.batch_size[:batch_dims], device=device)
        tree = auto_sized(tree._copy(), batch_dims)
        return tree if names is None else tree.rename(*names)

    @classmethod
    def from_any(cls, obj: object, **options: Unpack[Sizing]) -> Any:
        """Convert a container, and the containers inside it.

        Args:
            obj: A mapping, dataclass, named tuple or structured array. A tuple gets the keys "0", "1" and so on.
            options: Those of `from_dict`.

        Returns:
            A tree. A list gives a tensor or a column, and anything else is returned as it is.
        """
        entries = _as_entries(obj)
        if isinstance(entries, list):
            return cls._thawed_type()({"rows": entries}, [len(entries)])["rows"]  # type: ignore[call-arg,index]
        return cls.from_dict(entries, **options) if isinstance(entries, dict) else obj

    @classmethod
    def from_dataclass(cls, dataclass: object, **options: Unpack[Sizing]) -> Self:
        """Build a tree with an entry for each field of a dataclass.

        Args:
            dataclass: An instance. Dataclasses, named tuples and tuples inside it become children.
            options: Those of `from_dict`.

        Returns:
            The tree.
        """
        if not is_record(dataclass):
            raise TypeError(f"expected a dataclass instance or a named tuple, not {type(dataclass).__name__}.")
        return cls.from_dict(_as_entries(dict(fields_of(dataclass).items())), **options)

    @classmethod
    def from_namedtuple(cls, named_tuple: tuple[object, ...], **options: Unpack[Sizing]) -> Self:
        """Build a tree with an entry for each field of a named tuple.

        Args:
            named_tuple: An instance, or a result of torch with named fields, such as that of `sort`.
            options: Those of `from_dict`.

        Returns:
            The tree.
        """
        names = getattr(named_tuple, "__match_args__", None)
        if names is None or not isinstance(named_tuple, tuple):
            raise TypeError(f"expected a named tuple, not {type(named_tuple).__name__}. For a tuple, use from_any.")
        return cls.from_dict(_as_entries(dict(zip(names, named_tuple, strict=True))), **options)

    @classmethod
    def fromkeys(cls, keys: Iterable[NestedKey], value: object = 0) -> Self:
        """Build a tree with one value under every key, as `dict.fromkeys` does.

        Args:
            keys: The keys.
            value: The value. A tensor is shared by all keys.

        Returns:
            The tree, with no batch dims.
        """
        return cls.from_dict(dict.fromkeys(keys, value))

    @classmethod
    def from_schema(
        cls,
        schema: Mapping[Any, tuple[Sequence[int], torch.dtype]],
        *,
        batch_size: BatchSize | None = None,
        storage: Literal["memmap", "shared"] | None = None,
        device: Device | None = None,
        prefix: FilePath | None = None,
    ) -> Self:
        """Build a tree of zeros.

        Args:
            schema: The feature shape and the dtype of each key.
            batch_size: The dims to put in front of each shape.
            storage: `"memmap"` to put the tensors in files, or `"shared"` for shared memory.
            device: The device of tensors that are in memory.
            prefix: The folder for `"memmap"`. By default it is a temporary one.

        Returns:
            The tree, which is locked if it has a `storage`.
        """
        if storage not in (None, "memmap", "shared") or (prefix is not None and storage != "memmap"):
            raise ValueError(f'storage is None, "shared", or "memmap" with an optional prefix, not {storage!r}.')
        batch = () if batch_size is None else as_batch(batch_size)
        zeros = {
            key: torch.zeros((), dtype=dtype, device=device).expand((*batch, *shape))
            for key, (shape, dtype) in schema.items()
        }
        tree: Any = cls.from_dict(zeros, batch_size=batch, device=device)
        if storage == "memmap":
            return tree.memmap_like(prefix)
        return tree.clone() if storage is None else tree.clone().share_memory_()
