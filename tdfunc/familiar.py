"""tensordict's top-level functions, over `TensorDict` and tensorclasses."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack

from torch import Tensor
from torch.nn import Module

from tdfunc.core.contents import fields_of, holds_tensors
from tdfunc.core.crossing import crossed
from tdfunc.core.edit import Edit, find
from tdfunc.core.node import Node
from tdfunc.core.pairwise import kept_apart
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, unravel_key
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.entry import Leaf, is_python_value
from tdfunc.leaves.ragged import Ragged
from tdfunc.mutable.facade import Sizing
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.records.tensorclass import TensorClass, tensorclass
from tdfunc.transforms import batching
from tdfunc.tree.base import TensorDictBase, Tree
from tdfunc.typing import BatchSize, Device

T = TypeVar("T", bound=Tree)


def from_dict(input_dict: Mapping[Any, object], **options: Unpack[Sizing]) -> TensorDict:
    """Build a `TensorDict` from nested dicts.

    >>> tdfunc.from_dict({"x": torch.zeros(4, 2), "y": torch.zeros(4)}, auto_batch_size=True).batch_size
    torch.Size([4])

    Args:
        input_dict: The entries.
        options: `batch_size`, `device`, `names`, `auto_batch_size` and `batch_dims`; see `TensorDict.from_dict`.

    Returns:
        The tree.
    """
    return TensorDict.from_dict(input_dict, **options)


def make_tensordict(
    input_dict: Mapping[Any, object] | Tree | None = None,
    batch_size: BatchSize | None = None,
    device: Device | None = None,
    auto_batch_size: bool | None = None,
    **entries: object,
) -> TensorDict:
    """Build a `TensorDict` from a dict, from keywords, or from both.

    >>> tdfunc.make_tensordict(x=torch.zeros(4, 2), auto_batch_size=True).batch_size
    torch.Size([4, 2])

    Args:
        input_dict: The entries.
        batch_size: The batch size.
        device: Where to move the tensors, now and when more are set.
        auto_batch_size: Without a `batch_size`, take the longest that fits.
        entries: More entries. Those of `input_dict` win.

    Returns:
        The tree.
    """
    entries.update({} if input_dict is None else fields_of(crossed(input_dict, TensorDict())).items())
    return TensorDict.from_dict(entries, batch_size=batch_size, device=device, auto_batch_size=auto_batch_size)


def from_any(obj: object, **options: Unpack[Sizing]) -> Any:
    """Convert a container, and the containers inside it, to a `TensorDict`.

    >>> list(tdfunc.from_any({"pair": (1, 2)}).keys(True, True))
    [('pair', '0'), ('pair', '1')]

    Args:
        obj: A mapping, dataclass, named tuple, tuple or structured array.
        options: `batch_size`, `device`, `names`, `auto_batch_size` and `batch_dims`; see `TensorDict.from_dict`.

    Returns:
        The tree. A list gives a tensor or a column, and anything else is returned as it is.
    """
    return TensorDict.from_any(obj, **options)


def from_namedtuple(named_tuple: tuple[object, ...], **options: Unpack[Sizing]) -> TensorDict:
    """Build a `TensorDict` with an entry for each field of a named tuple.

    >>> tdfunc.from_namedtuple(torch.tensor([3, 1]).sort()).to_dict()
    {'values': tensor([1, 3]), 'indices': tensor([1, 0])}

    Args:
        named_tuple: An instance, or a result of torch with named fields.
        options: `batch_size`, `device`, `names`, `auto_batch_size` and `batch_dims`; see `TensorDict.from_dict`.

    Returns:
        The tree.
    """
    return TensorDict.from_namedtuple(named_tuple, **options)


def fromkeys(keys: Iterable[NestedKey], value: object = 0) -> TensorDict:
    """Build a `TensorDict` with one value under every key.

    >>> tdfunc.fromkeys(["a", "b"]).to_dict()
    {'a': tensor(0), 'b': tensor(0)}

    Args:
        keys: The keys.
        value: The value. A tensor is shared by all keys.

    Returns:
        The tree, with no batch dims.
    """
    return TensorDict.fromkeys(keys, value)


@functools.cache
def _tensorclass_of(dataclass: type, options: tuple[tuple[str, bool], ...]) -> Any:
    """One class for each dataclass, so that records that were converted one by one can be stacked."""
    return tensorclass(dataclass, **dict(options))


def from_dataclass(obj: object, *, dest_cls: type[TensorClass] | None = None, **options: Any) -> Any:
    """Convert a dataclass, or an instance of one, to a tensorclass.

    >>> import dataclasses
    >>> Point = dataclasses.make_dataclass("Point", [("x", torch.Tensor)])
    >>> tdfunc.from_dataclass(Point(torch.arange(3)), batch_size=[3])[1].x
    tensor(1)

    Args:
        obj: The class or the instance. An instance's `__post_init__` does not run again.
        dest_cls: The class of the result. By default it is made from the dataclass.
        options: Those of `tdfunc.tensorclass` for a class that is made, and those of `TensorDict.from_dict`.

    Returns:
        The tensorclass, or a record with the instance's fields.
    """
    if not dataclasses.is_dataclass(obj):
        raise TypeError(f"from_dataclass takes a dataclass or an instance of one, not {type(obj).__name__}.")
    sizing: Any = {name: options.pop(name) for name in Sizing.__annotations__ if name in options}
    cls = dest_cls or _tensorclass_of(obj if isinstance(obj, type) else type(obj), tuple(sorted(options.items())))
    if isinstance(obj, type):
        return cls
    values = dict(fields_of(crossed(obj, TensorDict())).items())
    tensors = {name: value for name, value in values.items() if holds_tensors(value)}
    record = cls.from_tensordict(TensorDict.from_dict(tensors, **sizing))
    return record.update({name: value for name, value in values.items() if name not in tensors}).select(*values)


def merge_tensordicts(
    *tensordicts: T, callback_exist: Callable[..., object] | Mapping[Any, Callable[..., object]] | None = None
) -> T:
    """Gather the entries of several trees in one. Where several have a key, the first wins.

    >>> a, b = tdfunc.freeze({"x": 1}), tdfunc.freeze({"x": 2, "y": 3})
    >>> tdfunc.merge_tensordicts(a, b, callback_exist=torch.add).to_dict()
    {'x': tensor(3), 'y': tensor(3)}

    Args:
        tensordicts: Two or more trees.
        callback_exist: Combines the tensors under a key that all the trees have. A dict gives a function for each key.

    Returns:
        A new tree of the first one's type and batch size, which shares the tensors.
    """
    if len(tensordicts) < 2:
        raise MismatchError(f"merge_tensordicts needs at least two trees, not {len(tensordicts)}.")
    with Edit(tensordicts[0]._copy()) as edit:
        for tree in tensordicts[1:]:
            for path, entry in walk(crossed(tree, edit.tree)._copy(), branches=True):
                if not any([_is_leaf(find(edit.tree, path[:i])) for i in range(1, len(path))]):
                    if find(edit.tree, path) is None:
                        edit.put(path, entry)
        for path, _ in walk(tensordicts[0]):
            entries = [find(tree, path) for tree in tensordicts]
            fn = callback_exist.get(unravel_key(path)) if isinstance(callback_exist, Mapping) else callback_exist
            if fn is not None and all([isinstance(entry, Tensor) for entry in entries]):
                edit.put(path, kept_apart(fn(*entries), edit.tree, tensordicts, entries))
    return edit.tree


def _is_leaf(entry: object) -> bool:
    return entry is not None and not isinstance(entry, Node)


def maybe_dense_stack(input: Iterable[T], dim: int = 0, *, out: T | None = None) -> T:
    """Stack trees, with ragged rows only for the entries that differ in shape or are missing from some.

    >>> tdfunc.maybe_dense_stack([tdfunc.TensorDict(x=[1, 2], y=[0] * n) for n in (1, 2)]).to_dict()
    {'x': tensor([[1, 2],
            [1, 2]]), 'y': Ragged([2, *])}

    Args:
        input: Trees of one batch size.
        dim: The position of the new batch dim.
        out: A tree of the result's batch size, to write the result into.

    Returns:
        The stacked tree, or `out`.
    """
    return TensorDict.lazy_stack(input, dim, out=out)


def _has_ragged_leaf(node: Node) -> bool:
    for entry in node._data.values():
        if type(entry) is not Tensor and (
            _has_ragged_leaf(entry) if isinstance(entry, Node) else isinstance(entry, Ragged)
        ):
            return True
    return False


class _TestsForRaggedLeaves(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TensorDictBase) and _has_ragged_leaf(instance)


class LazyStackedTensorDict(metaclass=_TestsForRaggedLeaves):
    """tensordict's name for trees with ragged leaves. Calling it gives `lazy_stack`, and `isinstance` tests for those.

    >>> tree = tdfunc.LazyStackedTensorDict(tdfunc.TensorDict(x=[1]), tdfunc.TensorDict(x=[2, 3]))
    >>> type(tree).__name__, isinstance(tree, tdfunc.LazyStackedTensorDict)
    ('TensorDict', True)

    The result is an ordinary tree. Writing into it does not change the trees that it was made from.

    Args:
        tensordicts: Trees of one batch size.
        stack_dim: The position of the new batch dim.
        stack_dim_name: Its name.
    """

    lazy_stack = maybe_dense_stack = staticmethod(TensorDict.lazy_stack)

    def __new__(cls, *tensordicts: Tree, stack_dim: int = 0, stack_dim_name: str | None = None) -> Any:
        tree = batching.lazy_stack(tensordicts, stack_dim)
        if stack_dim_name is None:
            return tree
        names = tree.names
        names[stack_dim] = stack_dim_name
        return tree.rename(*names)


def from_module(
    module: Module, as_module: bool = False, lock: bool = True, use_state_dict: bool = False, filter_empty: bool = True
) -> TensorDict:
    """A module's own parameters and buffers. Unlike `TensorDict.from_module`, this locks them by default.

    >>> list(tdfunc.from_module(torch.nn.Linear(2, 3)).keys())
    ['weight', 'bias']

    Args:
        module: Any module.
        as_module: Give an `nn.TensorDictParams`, which another module can hold.
        lock: Lock the keys.
        use_state_dict: Take the values of `module.state_dict()`, so that its hooks run. They are detached.
        filter_empty: Leave out the submodules that have no tensors.

    Returns:
        A tree with a child for each submodule, and no batch dims.
    """
    return TensorDict.from_module(module, as_module, lock, use_state_dict, filter_empty)


def is_tensor_collection(value: object) -> bool:
    """Test for a tree.

    >>> tdfunc.is_tensor_collection(tdfunc.freeze({})), tdfunc.is_tensor_collection({})
    (True, False)

    Args:
        value: Anything.

    Returns:
        Whether it is a tree of any kind, or the class of one.
    """
    return issubclass(value if isinstance(value, type) else type(value), Tree)


def is_non_tensor(data: object) -> bool:
    """Test for a constant or a column, as `TensorDict.get` gives them.

    >>> tdfunc.is_non_tensor(tdfunc.TensorDict(name="a").get("name"))
    True

    Args:
        data: Anything.

    Returns:
        Whether it is a `NonTensorData` or a `NonTensorStack`.
    """
    return is_python_value(data)


def default_is_leaf(cls: type) -> bool:
    """An `is_leaf` that takes tensors, and passes over constants and columns.

    >>> list(tdfunc.TensorDict(x=1, name="a").keys(leaves_only=True, is_leaf=tdfunc.default_is_leaf))
    ['x']

    Args:
        cls: The class of an entry.

    Returns:
        Whether it is neither a tree, a constant nor a column.
    """
    return issubclass(cls, UnbatchedTensor) or not issubclass(cls, (Node, Constant, Column))


def is_leaf_nontensor(cls: type) -> bool:
    """An `is_leaf` that takes constants and columns along with the tensors.

    >>> list(tdfunc.TensorDict(x=1, name="a").keys(leaves_only=True, is_leaf=tdfunc.is_leaf_nontensor))
    ['x', 'name']

    Args:
        cls: The class of an entry.

    Returns:
        Whether it is a tensor or another kind of leaf.
    """
    return issubclass(cls, (Tensor, Leaf))
