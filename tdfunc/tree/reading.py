"""Reading a tree: its description, its keys and its entries."""

import collections
import dataclasses
import math
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from typing import Any, Literal, TypeAlias, overload

import torch
from torch import Tensor

from tdfunc.core.batch import stated_batch
from tdfunc.core.edit import find, lookup
from tdfunc.core.index import index_node
from tdfunc.core.node import Node, sequence_kind
from tdfunc.core.traverse import divide, tensors_in, to_python, walk
from tdfunc.keys import NestedKey, as_path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Leaf, is_python_value, unwrap
from tdfunc.tree.display import leaf_kind
from tdfunc.typing import Dim

MISSING: Any = object()
#: Takes the class of an entry, and says whether `leaves_only` lists it.
IsLeaf: TypeAlias = Callable[[type], bool] | None


def _counts_as_leaf(entry: object, is_leaf: IsLeaf) -> bool:
    return not isinstance(entry, Node) if is_leaf is None else is_leaf(type(entry))


class _NestedKeys(KeysView[Any]):
    """The keys at every depth. Asking for one does not list them all."""

    def __init__(self, tree: "Reading", leaves_only: bool, is_leaf: IsLeaf, sort: bool) -> None:
        self._tree, self._leaves_only, self._is_leaf, self._sort = tree, leaves_only, is_leaf, sort

    def __contains__(self, key: object) -> bool:
        entry = find(self._tree, as_path(key))
        return entry is not None and (not self._leaves_only or _counts_as_leaf(entry, self._is_leaf))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tree._entries(True, self._leaves_only, self._sort, self._is_leaf))

    def __len__(self) -> int:
        return len(self._tree._entries(True, self._leaves_only, False, self._is_leaf))

    def __repr__(self) -> str:
        return f"keys({list(self)})"


def _as_namedtuple(value: object, cls: Any = None) -> Any:
    if isinstance(value, dict):
        make = cls or collections.namedtuple("GenericDict", list(value))
        return make(**{key: _as_namedtuple(part) for key, part in value.items()})
    return value


class Reading(Node):
    """Describing a tree, and reading its entries. One may be a tensor, a tree or any Python value, so it is `Any`."""

    @property
    def batch_size(self) -> torch.Size:
        """The dims that lead the shape of every leaf."""
        return torch.Size(stated_batch(self))

    @property
    def shape(self) -> torch.Size:
        """The same as `batch_size`."""
        return torch.Size(stated_batch(self))

    @property
    def ndim(self) -> int:
        """The number of batch dims."""
        return len(self._batch)

    @property
    def batch_dims(self) -> int:
        """The same as `ndim`."""
        return len(self._batch)

    def dim(self) -> int:
        """Count the batch dims.

        Returns:
            The same as `ndim`.
        """
        return len(self._batch)

    ndimension = dim

    def numel(self) -> int:
        """Count the rows. `param_count` counts the elements of the tensors.

        Returns:
            The product of the batch size.
        """
        return math.prod(stated_batch(self))

    @overload
    def size(self) -> torch.Size: ...
    @overload
    def size(self, dim: Dim) -> int: ...
    def size(self, dim: Dim | None = None) -> torch.Size | int:
        """The size of the batch.

        Args:
            dim: One batch dim, by position or by name.

        Returns:
            The size of that dim, or without one the whole batch size.
        """
        return self.batch_size if dim is None else stated_batch(self)[self._dim(dim)]

    @property
    def depth(self) -> int:
        """How many children lie above the deepest leaf. A flat tree has the depth 0."""
        return max([0] + [len(path) - 1 for path, _ in walk(self)])

    @property
    def names(self) -> list[str | None]:
        """A name or `None` for each batch dim."""
        return list(self._names or (None,) * len(self._batch))

    @property
    def device(self) -> torch.device | None:
        """The device given to the constructor or to `to`, to which new entries move. `None` if none was given."""
        return self._device

    @property
    def is_cpu(self) -> bool:
        """Whether `device` is the CPU. As in tensordict, a tree with no `device` says no, wherever its leaves are."""
        return self._device is not None and self._device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        """Whether `device` is a CUDA device."""
        return self._device is not None and self._device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether `device` is the meta device."""
        return self._device is not None and self._device.type == "meta"

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the tensors, or `None` if there are none. If they differ, an `AttributeError` lists them."""
        dtypes = {leaf.dtype: path for path, leaf in walk(self) if getattr(leaf, "dtype", None) is not None}
        if len(dtypes) > 1:
            listed = ", ".join(f"{dtype} at {path}" for dtype, path in dtypes.items())
            raise AttributeError(f"the leaves have several dtypes: {listed}. Ask one leaf, or convert with to(dtype).")
        return next(iter(dtypes), None)

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires gradients."""
        return any([isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in walk(self)])

    def is_contiguous(self) -> bool:
        """`Tensor.is_contiguous` for the whole tree.

        Returns:
            Whether every tensor is contiguous.
        """
        return all([x.is_contiguous() for x in tensors_in(self)])

    def is_floating_point(self) -> bool:
        """`Tensor.is_floating_point` for the whole tree.

        Returns:
            Whether every tensor has a floating-point dtype.
        """
        return all([x.is_floating_point() for x in tensors_in(self)])

    def _counted(self, count_duplicates: bool) -> list[Tensor]:
        tensors = tensors_in(self)
        return tensors if count_duplicates else list({id(x): x for x in tensors}.values())

    def param_count(self, *, count_duplicates: bool = True) -> int:
        """Count the elements of all tensors.

        >>> tdfunc.freeze({"w": torch.zeros(3, 2), "b": torch.zeros(3)}).param_count()
        9

        Args:
            count_duplicates: Count a tensor that is under several keys, as a tied weight is, once for each.

        Returns:
            The sum of their `numel()`.
        """
        return sum([x.numel() for x in self._counted(count_duplicates)])

    def bytes(self, *, count_duplicates: bool = True) -> int:
        """Measure the tensors. Constants and columns do not count.

        Args:
            count_duplicates: Count a tensor that is under several keys once for each.

        Returns:
            The size of their elements in bytes.
        """
        return sum([x.numel() * x.element_size() for x in self._counted(count_duplicates)])

    def __len__(self) -> int:
        return stated_batch(self)[0] if self._batch else 0

    def __bool__(self) -> bool:
        raise RuntimeError("a tree has no truth value. Use tree.is_empty(), tree.all(), tree.any() or `is not None`.")

    def _expose(self, entry: Any) -> Any:
        """An entry as `get`, `values` and `items` give it."""
        return unwrap(entry)

    def _entries(self, include_nested: bool, leaves_only: bool, sort: bool, is_leaf: IsLeaf = None) -> Any:
        entries = self._data
        if include_nested:
            found = walk(self, branches=not leaves_only or is_leaf is not None)
            entries = {path[0] if len(path) == 1 else path: entry for path, entry in found}
        if leaves_only and not (include_nested and is_leaf is None):
            entries = {key: entry for key, entry in entries.items() if _counts_as_leaf(entry, is_leaf)}
        return {key: entries[key] for key in sorted(entries.keys(), key=as_path)} if sort else entries

    def get(self, key: NestedKey, default: object = None) -> Any:
        """Look up a key that may be missing.

        >>> t = tdfunc.freeze({"n": {"x": [1, 2]}})
        >>> t.get(("n", "x")), t.get("typo", 0)
        (tensor([1, 2]), 0)

        Args:
            key: A string, or a tuple of strings.
            default: What to give if there is no such key.

        Returns:
            The entry, or `default`.
        """
        entry = find(self, as_path(key))
        return default if entry is None else self._expose(entry)

    def get_non_tensor(self, key: NestedKey, default: object = MISSING) -> Any:
        """Read a constant or a column as plain Python values.

        Args:
            key: A string, or a tuple of strings.
            default: What to give if there is no such key. Without it, that raises a `KeyError`.

        Returns:
            The value of a constant, or the values of a column as a list.
        """
        if default is not MISSING and key not in self:
            return default
        entry = lookup(self, as_path(key))
        return entry.tolist() if isinstance(entry, Column) else unwrap(entry)

    def __contains__(self, key: object) -> bool:
        return find(self, as_path(key)) is not None

    def keys(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: IsLeaf = None, *, sort: bool = False
    ) -> KeysView[Any]:
        """The keys, in insertion order.

        >>> list(tdfunc.freeze({"a": 1, "n": {"b": 2}}).keys(include_nested=True, leaves_only=True))
        ['a', ('n', 'b')]

        Args:
            include_nested: Also give the keys inside children, as tuples.
            leaves_only: Leave out the keys of children.
            is_leaf: With `leaves_only`, takes the class of each entry and says whether to list it.
            sort: Use alphabetical order.

        Returns:
            A view of the keys, which can be iterated and searched with `in`.
        """
        if include_nested and not torch.compiler.is_compiling():
            return _NestedKeys(self, leaves_only, is_leaf, sort)
        return self._entries(include_nested, leaves_only, sort, is_leaf).keys()

    def values(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: IsLeaf = None, *, sort: bool = False
    ) -> ValuesView[Any]:
        """The entries, in the order of `keys`.

        Args:
            include_nested: Also give the entries inside children.
            leaves_only: Leave out the children themselves.
            is_leaf: With `leaves_only`, takes the class of each entry and says whether to list it.
            sort: Use the alphabetical order of the keys.

        Returns:
            A view of the entries as `get` gives them.
        """
        entries = self._entries(include_nested, leaves_only, sort, is_leaf)
        return {key: self._expose(entry) for key, entry in entries.items()}.values()

    def items(
        self, include_nested: bool = False, leaves_only: bool = False, is_leaf: IsLeaf = None, *, sort: bool = False
    ) -> ItemsView[Any, Any]:
        """The keys with their entries, in the order of `keys`.

        Args:
            include_nested: Also give the entries inside children, with tuples as keys.
            leaves_only: Leave out the children themselves.
            is_leaf: With `leaves_only`, takes the class of each entry and says whether to list it.
            sort: Use the alphabetical order of the keys.

        Returns:
            A view of pairs of key and entry.
        """
        entries = self._entries(include_nested, leaves_only, sort, is_leaf)
        return {key: self._expose(entry) for key, entry in entries.items()}.items()

    def non_tensor_items(self, include_nested: bool = False) -> tuple[tuple[Any, Any], ...]:
        """The constants and columns.

        Args:
            include_nested: Also give those inside children.

        Returns:
            Pairs of key and entry, as `items` gives them.
        """
        entries = self._entries(include_nested, True, False)
        return tuple([(key, self._expose(entry)) for key, entry in entries.items() if is_python_value(entry)])

    @property
    def sorted_keys(self) -> list[str]:
        """The top-level keys in alphabetical order."""
        return sorted(self._data.keys())

    def is_empty(self) -> bool:
        """Tell an empty tree, since `bool(tree)` raises.

        Returns:
            Whether there is no leaf at any depth.
        """
        return all(isinstance(value, Reading) and value.is_empty() for value in self._data.values())

    def is_non_tensor(self, key: NestedKey) -> bool:
        """Tell Python values from tensors and children.

        Args:
            key: A key that exists.

        Returns:
            Whether its entry is a constant or a column.
        """
        return is_python_value(lookup(self, as_path(key)))

    def entry_class(self, key: NestedKey) -> type:
        """Tell what kind of entry a key has.

        Args:
            key: A key that exists.

        Returns:
            The type of `get(key)`.
        """
        return type(self._expose(lookup(self, as_path(key))))

    def get_item_shape(self, key: NestedKey) -> torch.Size:
        """The shape of an entry of any kind.

        Args:
            key: A key that exists.

        Returns:
            Its shape, with -1 where ragged rows differ. A constant has the batch size.
        """
        entry = lookup(self, as_path(key))
        return torch.Size(self._batch if isinstance(entry, Constant) else entry.shape)

    def to_dict(self, *, retain_none: bool = True, convert_tensors: bool | Literal["numpy"] = False) -> dict[str, Any]:
        """This tree in plain Python containers, which share its tensors.

        >>> tdfunc.freeze({"n": {"x": [1, 2]}, "word": ["a", "b"]}, [2]).to_dict()
        {'n': {'x': tensor([1, 2])}, 'word': ['a', 'b']}

        Args:
            retain_none: With `False`, leave out the constants that are `None`.
            convert_tensors: Give each tensor as nested lists, or with `"numpy"` as an array.

        Returns:
            Nested dicts. A sequence is a tuple or a list, a constant its value, and a column a list.
        """
        tree = (
            self if retain_none else divide(self, lambda _, leaf: isinstance(leaf, Constant) and leaf.data is None)[1]
        )
        if not convert_tensors:
            return to_python(tree)
        return to_python(tree, (lambda x: x.numpy(force=True)) if convert_tensors == "numpy" else Tensor.tolist)

    def _ipython_key_completions_(self) -> list[Any]:
        return list(self.keys(True))

    def tolist(self, *, convert_nodes: bool = True, convert_tensors: bool | Literal["numpy"] = False) -> Any:
        """The rows in nested lists, one level for each batch dim.

        >>> tdfunc.freeze({"x": [1, 2], "word": ["a", "b"]}, [2]).tolist(convert_tensors=True)
        [{'x': 1, 'word': 'a'}, {'x': 2, 'word': 'b'}]

        Args:
            convert_nodes: Give each row as nested dicts, and not as a tree.
            convert_tensors: Give the tensors as Python numbers and lists, or with `"numpy"` as arrays.

        Returns:
            The lists, or for a tree with no batch dims its one row.
        """
        if convert_tensors and not convert_nodes:
            raise TypeError("a tree holds tensors, so convert_tensors needs convert_nodes=True.")
        if not self._batch:
            return self.to_dict(convert_tensors=convert_tensors) if convert_nodes else self
        rows = [index_node(self, i) for i in range(self._batch[0])]
        return [Reading.tolist(row, convert_nodes=convert_nodes, convert_tensors=convert_tensors) for row in rows]

    def to_namedtuple(self, dest_cls: Callable[..., Any] | None = None) -> Any:
        """The entries in a named tuple, with another for each child. The keys must be valid names.

        >>> tdfunc.freeze({"x": 1, "n": {"y": 2}}).to_namedtuple().n.y
        tensor(2)

        Args:
            dest_cls: The class of the outermost one. By default a new class is made.

        Returns:
            The named tuple, which shares the tensors.
        """
        return _as_namedtuple(self.to_dict(), dest_cls)


# A description that can be hashed.


@dataclasses.dataclass(frozen=True)
class Spec:
    """What `tdfunc.spec` returns, for a tree or for one entry.

    Attributes:
        kind: `"tree"`, `"tuple"`, `"list"`, `"constant"`, `"column"`, `"ragged"`, or a dtype's name.
        shape: A tree's batch size or a leaf's shape, with -1 where rows differ.
        dtype: A tensor's dtype.
        device: A tensor's device.
        entries: A tree's keys, sorted, each with its spec.
    """

    kind: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    entries: tuple[tuple[str, "Spec"], ...] = ()


def spec(tree: Node | Tensor | Leaf) -> Spec:
    """The keys, batch sizes, shapes, dtypes and devices of a tree, as a value to hash and compare. No data is read.

    >>> a, b = tdfunc.freeze({"x": [1.0], "y": [2]}, [1]), tdfunc.freeze({"y": [5], "x": [7.0]}, [1])
    >>> tdfunc.spec(a) == tdfunc.spec(b), tdfunc.spec(a) == tdfunc.spec(a.double())
    (True, False)

    Args:
        tree: A tree, or one of its leaves.

    Returns:
        A `Spec`, in which the order of keys does not count.
    """
    if isinstance(tree, Node):
        kind, entries = sequence_kind(tree), tuple((key, spec(tree._data[key])) for key in tree._sorted_keys())
        return Spec("tree" if kind is None else kind.__name__, tree._batch, entries=entries)
    if isinstance(tree, Constant):
        return Spec("constant")
    if not hasattr(tree, "shape"):
        raise TypeError(f"spec describes a tree or a tensor, not a {type(tree).__name__}. Use tdfunc.freeze first.")
    shape = tuple(size if isinstance(size, int) else -1 for size in tree.shape)  # type: ignore[union-attr]
    return Spec(leaf_kind(tree), shape, getattr(tree, "dtype", None), getattr(tree, "device", None))
