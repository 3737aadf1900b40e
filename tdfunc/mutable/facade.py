"""The base of all mutable trees. Its own methods only spell the functions of lower layers in tensordict's way."""

import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypedDict, TypeVar, Unpack

import torch
from torch import Tensor

from tdfunc.core.batch import as_batch, auto_sized
from tdfunc.core.construct import as_entries
from tdfunc.core.contents import fields_of, is_record
from tdfunc.core.crossing import as_plain, crossed
from tdfunc.core.edit import find, lookup
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.errors import show
from tdfunc.keys import NestedKey, Path, as_path
from tdfunc.mutable.assignment import Assignment
from tdfunc.mutable.blocks import Blocks
from tdfunc.mutable.in_place import InPlace
from tdfunc.storage import formats
from tdfunc.storage.decode import Request
from tdfunc.storage.descriptions import build_frozen
from tdfunc.storage.files import absolute
from tdfunc.storage.formats.arrow import open_parquet
from tdfunc.storage.formats.named_arrays import open_hdf5
from tdfunc.storage.mapped_tensor import MemoryMappedTensor, Mode
from tdfunc.storage.mapped_trees import (
    Place,
    add_mapped,
    check_options,
    create_mapped,
    is_mapped_as_asked,
    lies_in_files,
    open_mapped,
)
from tdfunc.storage.regions import refresh
from tdfunc.transforms import batching
from tdfunc.tree.applying import WithPath, applied, without_empty_children
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.tree.reading import MISSING, IsLeaf
from tdfunc.tree.state_dict import entries_for, for_keeping, rebuilt, state_of
from tdfunc.typing import BatchSize, BatchSizeOrAuto, Device, DimNames, FilePath

if TYPE_CHECKING:
    from tdfunc.mutable.tensordict import TensorDict

T = TypeVar("T", bound=Tree)


class Sizing(TypedDict, total=False):
    """The options of `from_dict`, which the other constructors pass on."""

    auto_batch_size: bool | None
    batch_size: BatchSizeOrAuto | None
    device: Device | None
    batch_dims: int | None
    names: DimNames | None


class _Join(Protocol):
    def __call__(self, input: Iterable[T], dim: int = 0, *, out: T | None = None) -> T: ...


def _join(join: Callable[..., Any]) -> Any:
    """One of the top-level joins, with tensordict's name for the trees."""

    def method(input: Iterable[T], dim: int = 0, *, out: T | None = None) -> T:
        return join(input, dim, out=out)

    method.__name__, method.__qualname__ = join.__name__, f"Mutable.{join.__name__}"
    method.__doc__ = f"The same as `tdfunc.{join.__name__}`."
    return staticmethod(method)


class Mutable(Assignment, Blocks, InPlace):
    """What `TensorDict` and tensorclasses share. Each class method gives an instance of the class it is called on."""

    #: The store that this tree was opened from.
    _place: Place | None = None
    _transient = (*Assignment._transient, "_place", "_on_read")

    stack: _Join = _join(batching.stack)
    lazy_stack: _Join = _join(batching.lazy_stack)
    maybe_dense_stack: _Join = lazy_stack
    cat: _Join = _join(batching.cat)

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
        tree = Tree.thaw(self)
        return tree.exclude(*[key for key in tree.keys() if tree[key] is None]) if retain_none is False else tree

    def where(
        self,
        condition: Tensor | Node | bool,
        other: object,
        *,
        pad: complex | None = None,
        out: Self | None = None,
        update_batch_size: bool = False,
    ) -> Self:
        """Choose each row from this tree or from another.

        Args:
            condition: A mask that lines up with the leading batch dims, or a tree with a mask for each leaf.
            other: A tree, a mapping, a tensor or a number.
            pad: The value of a leaf that only one of the two trees has, on the other side.
            out: A tree to update with the result. A locked one is written in place.
            update_batch_size: Let `out` take the result's batch size.

        Returns:
            The rows of this tree where `condition` holds and those of `other` elsewhere, in a new tree or in `out`.
        """
        result = super().where(condition, other, pad=pad)
        if out is None:
            return result
        if out._locked or out._frozen:
            return out._write((), result, allocate=False)
        return out.update(result, update_batch_size=update_batch_size)

    def apply(
        self,
        fn: Callable[..., object],
        *others: Tree | Mapping[str, object],
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: DimNames | None = None,
        inplace: bool = False,
        filter_empty: bool | None = None,
        default: object = MISSING,
        call_on_nested: bool = False,
        is_leaf: IsLeaf = None,
        propagate_lock: bool = False,
        out: Self | None = None,
    ) -> Self:
        """Call a function on each tensor. Keys for which it returns `None` are left out.

        >>> td = tdfunc.TensorDict(a=1, b=2)
        >>> td.apply(torch.add, {"a": 10}, default=0).to_dict()
        {'a': tensor(11), 'b': tensor(2)}

        Args:
            fn: Takes a tensor of this tree, and the one under the same key in each of `others`.
            others: More trees, which may have more keys.
            batch_size: The batch size of the result, if `fn` changes it.
            device: The device of the result.
            names: The dim names of the result.
            inplace: Write the results into this tree's tensors.
            filter_empty: Leave out the children that have no leaves: all, none, or by default those that lost theirs.
            default: What `fn` gets in place of an entry that one of `others` lacks.
            call_on_nested: Call `fn` on each top-level entry, children included, and go no deeper.
            is_leaf: Tells by its class whether `fn` gets an entry. Other children are entered, and other leaves kept.
            propagate_lock: Lock the result if this tree is locked.
            out: A tree to update with the results.

        Returns:
            A new tree, or else `out`, or with `inplace` this tree.
        """
        result = applied(fn, self, others, batch_size, default, is_leaf, call_on_nested)
        if inplace:
            return self._write((), result, allocate=False)
        if filter_empty is not False:
            result = without_empty_children(result, self, bool(filter_empty))
        result = result if device is None else result.to(device)
        result = result if names is None else Tree.rename(result, *names)
        if out is not None:
            return out.update(result, inplace=bool(out._locked))
        return result.lock_() if propagate_lock and self._locked else result

    def named_apply(
        self, fn: Callable[..., object], *others: Tree | Mapping[str, object], nested_keys: bool = False, **options: Any
    ) -> Self:
        """Call a function on each tensor and its key.

        Args:
            fn: Takes a key, this tree's tensor there, and the one in each of `others`.
            others: More trees, which may have more keys.
            nested_keys: Give `fn` the whole key, and not only its last part.
            options: Those of `apply`.

        Returns:
            What `apply` returns.
        """
        return Mutable.apply(self, WithPath(fn, nested_keys), *others, **options)

    def apply_(self, fn: Callable[..., object], *others: Tree | Mapping[str, object], **options: Any) -> Self:
        """Call a function on each tensor, and write the result into that tensor.

        Args:
            fn: Takes a tensor of this tree, and the one under the same key in each of `others`.
            others: More trees, which may have more keys.
            options: Those of `apply`.

        Returns:
            This tree.
        """
        return self.apply(fn, *others, inplace=True, **options)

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
            `destination`, or a new `OrderedDict`, which also keeps the batch sizes.
        """
        tree = as_plain(self, self._thawed_type())
        return state_of(tree if keep_vars else tree.detach(), destination, prefix, flatten)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Self:
        """Restore what `state_dict` gave, flat or nested, all or none.

        Args:
            state_dict: The state.
            strict: Raise for a key that only one side has. Otherwise such keys are passed over, except that a tree
                with no keys takes all of them, and the state's batch size.
            assign: Put its tensors in the place of this tree's, rather than copy into those.

        Returns:
            This tree.
        """
        state_dict = for_keeping(state_dict, self) if assign else state_dict
        if not strict and not self._data:
            restored = rebuilt(self, state_dict)
            return self._become(restored if assign else restored._map(torch.clone))
        entries = entries_for(self, state_dict, strict)
        if assign:
            return self.update(entries)
        with torch.no_grad():
            return self.update_(entries)

    # Building a tree from other containers and from tables.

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
        entries = as_entries(obj)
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
        return cls.from_dict(as_entries(dict(fields_of(crossed(dataclass, cls._make({}, ()))).items())), **options)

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
        return cls.from_dict(as_entries(dict(zip(names, named_tuple, strict=True))), **options)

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

    @classmethod
    def _from_table(cls, tree: Any, separator: str | None, dtype: torch.dtype | None, options: Sizing) -> Self:
        tree = tree if separator is None else tree.unflatten_keys(separator)
        tree = tree if dtype is None else tree._map(lambda x: x.to(dtype))
        if options.get("batch_size") is None and not options.get("auto_batch_size"):
            options = options | {"batch_size": batch_of(tree), "names": options.get("names") or tree.names}
        return cls.from_dict(dict(entries_of(tree)), **options)

    @classmethod
    def from_pandas(
        cls,
        dataframe: object,
        *,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Sizing],
    ) -> Self:
        """Build a tree with an entry for each column of a frame. It needs the extra `pandas`.

        Args:
            dataframe: The frame.
            separator: Split the columns' names at this, into nested keys.
            dtype: Convert the tensors to this.
            options: Those of `from_dict`.

        Returns:
            The tree, by default with the number of rows as its batch size.
        """
        return cls._from_table(freeze(dataframe), separator, dtype, options)

    @classmethod
    def from_parquet(
        cls,
        path: FilePath,
        *,
        columns: Sequence[str] | None = None,
        filters: object = None,
        separator: str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Sizing],
    ) -> Self:
        """Read a Parquet file into memory. It needs the extra `arrow`.

        Args:
            path: The file.
            columns: Read only these columns.
            filters: Read only the rows that pass these, as in `pyarrow.parquet.read_table`.
            separator: Split the columns' names at this, into nested keys.
            dtype: Convert the tensors to this.
            options: Those of `from_dict`.

        Returns:
            The tree, by default with the number of rows as its batch size.
        """
        tree: Any = open_parquet(absolute(path), Request(build_frozen), columns=columns, filters=filters)
        return cls._from_table(tree if columns is None else tree.select(*columns), separator, dtype, options)

    def to_parquet(self, path: FilePath, *, separator: str | None = None, **options: object) -> None:
        """Write a Parquet file, all or nothing, as `tdfunc.export` does. It needs the extra `arrow`.

        Args:
            path: The file, with any suffix.
            separator: Give each leaf a column, named by its keys joined with this. By default a child is a struct.
            options: Those of `pyarrow.parquet.write_table`, such as `compression`.

        Returns:
            Nothing.
        """
        tree = self if separator is None else as_plain(self, FrozenTensorDict).flatten_keys(separator)
        formats.write_file(tree, path, formats.PARQUET, **options)

    @classmethod
    def from_h5(cls, filename: FilePath, *, mode: str = "r", **options: Unpack[Sizing]) -> Self:
        """Read an HDF5 file into memory. It needs the extra `hdf5`.

        Args:
            filename: The file.
            mode: Only `"r"` is accepted, since writes into the tree do not reach the file.
            options: Those of `from_dict`.

        Returns:
            The tree, by default with the batch size that tdfunc exported it with, or else the longest that fits.
        """
        if mode != "r":
            raise ValueError(f"from_h5 reads the file into memory, so it cannot take mode={mode!r}. Write with to_h5.")
        tree = open_hdf5(absolute(filename), Request(build_frozen))
        if not batch_of(tree) and options.get("batch_size") is None:
            options["auto_batch_size"] = True
        return cls._from_table(tree, None, None, options)

    def to_h5(self, filename: FilePath, **options: object) -> FrozenTensorDict:
        """Write an HDF5 file, all or nothing, as `tdfunc.export` does. It needs the extra `hdf5`.

        Args:
            filename: The file, with any suffix.
            options: Those of h5py's `create_dataset`, such as `compression`.

        Returns:
            A frozen copy of this tree, since writes would not reach the file.
        """
        formats.write_file(self, filename, formats.HDF5, **options)
        return as_plain(self, FrozenTensorDict, copy=True)

    # Stores. A mapped tree is locked, since a new key or a rebound one would not reach its files.

    def _opened(self, place: Place | None) -> Self:
        """Lock a tree that has just been mapped, and tell it and its children where they lie."""
        for key, node in [((), self), *walk(self, branches=True)]:
            if place is not None and isinstance(node, Mutable):
                node._place = place._replace(key=place.key + key)
                node._on_read = refresh if place.is_writable else None
        return self.lock_()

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
        check_options(options)
        if not copy_existing and is_mapped_as_asked(self, prefix):
            return self.copy()._opened(self._place)
        return Mutable._opened(*create_mapped(self, self._plain(), prefix, existsok, blank=False))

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
        _take_leaves(self, Mutable.memmap(self, prefix, copy_existing, existsok=existsok, **options), set())
        return self.lock_()

    def memmap_like(
        self, prefix: FilePath | None = None, copy_existing: bool = False, *, existsok: bool = True, **options: Any
    ) -> Self:
        """Make a store with this tree's keys, dtypes and shapes, and reserve its disk space. No tensor is read.

        Args:
            prefix: The folder. By default the store is a temporary one that goes with its last user.
            copy_existing: Has no effect, since nothing is copied.
            existsok: Accept a folder that holds a store, whose tensors keep their values, so that a restarted job or a
                second rank finds them. If it has a leaf that this tree lacks, or has in another form, that raises.
            options: Those of `memmap`.

        Returns:
            A locked tree whose in-place writes reach the files. New tensors are zeros.
        """
        check_options(options)
        return Mutable._opened(*create_mapped(self, self._thawed_type(), prefix, existsok, blank=True))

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
        tree, place = open_mapped(prefix, cls._thawed_type(), cls, mode, bool(allow_pickle))
        return tree._opened(place) if device is None or torch.device(device).type == "cpu" else tree.to(device)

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
        stored = lookup(Mutable.load_memmap.__func__(cls, prefix, **options), key)  # type: ignore[attr-defined]
        return self.unlock_()._become(stored.unlock_())._opened(stored._place)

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
        if self._place is None and not Mutable.is_memmap(self):
            raise AttributeError("this tree has no saved_path. Call memmap_(prefix) or load_memmap first.")
        return None if self._place is None or self._place.path is None else pathlib.Path(self._place.path)

    def is_memmap(self) -> bool:
        """Test whether the tree lies in files.

        Returns:
            Whether all its tensors do, and it has a mapped leaf or was itself opened from a store.
        """
        return lies_in_files(self, if_empty=bool(self._place and self._place.is_writable and self._locked))

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() + (("mapped",) if self._locked and Mutable.is_memmap(self) else ())

    def __setstate__(self, state: str) -> None:
        """A tree that arrives by reference is locked again. One that arrives by value is free."""
        if Mutable.is_memmap(self):
            self.lock_()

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
        return Mutable.make_memmap_from_tensor(self, key, like, copy_data=False, **options)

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
        leaf = add_mapped(place, path, tensor, copy_data, existsok)
        self.unlock_().set(path, leaf)._opened(place)
        return leaf


def _take_leaves(node: Any, mapped: Any, seen: set[int]) -> None:
    """Children stay the same objects, since others may hold them. One held under two keys has two sets of files."""
    seen.add(id(node))
    node._device, node._place, node._on_read = mapped._device, mapped._place, mapped._on_read
    for key, entry in mapped._data.items():
        if isinstance(entry, Node) and not node._data[key]._frozen and id(node._data[key]) not in seen:
            _take_leaves(node._data[key], entry, seen)
        else:
            node._data[key] = entry
