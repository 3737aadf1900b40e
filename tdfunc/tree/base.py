"""The base classes of all trees, put together from one mixin for each group of methods, and how they are pickled."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tdfunc._torch import default_collate_fn_map
from tdfunc.core.construct import construct
from tdfunc.core.crossing import as_plain
from tdfunc.core.edit import Edit
from tdfunc.core.node import SEQUENCE_KINDS, Node, add_sequence_types, as_sequence, sequence_kind
from tdfunc.core.packed import is_packed, pack_node
from tdfunc.core.traverse import replace_leaves, walk
from tdfunc.keys import as_path
from tdfunc.leaves.column import restore_column
from tdfunc.leaves.constant import Constant, MetaData, UnbatchedTensor
from tdfunc.leaves.entry import kept_for_spawn
from tdfunc.leaves.plain import is_plain_tensor
from tdfunc.leaves.ragged import restore_ragged
from tdfunc.tree import display, registration, torch_functions
from tdfunc.tree.arithmetic import Arithmetic
from tdfunc.tree.as_code import as_code
from tdfunc.tree.conversions import Converting
from tdfunc.tree.entries import Editing
from tdfunc.tree.reading import Reading
from tdfunc.tree.reductions import Reductions
from tdfunc.tree.shapes import Shaping
from tdfunc.tree.subscripts import Indexing
from tdfunc.typing import BatchSizeOrAuto, Device, DimNames, Names, Shape

if TYPE_CHECKING:
    from tdfunc.mutable.tensordict import TensorDict


class Tree(Reading, Editing, Indexing, Shaping, Arithmetic, Reductions, Converting):
    """What frozen trees, `TensorDict` and tensorclasses have in common: every pure method.

    Use it in annotations and with `isinstance`. Every subclass is a pytree node.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        module = "tdfunc" if cls.__module__.startswith("tdfunc.") else cls.__module__
        registration.register(cls, f"{module}.{cls.__qualname__}")
        torch.serialization.add_safe_globals([cls])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return torch_functions.torch_function(func, args, kwargs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced(self)

    def __repr__(self) -> str:
        return display.to_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # or hypothesis would print a dataclass's fields
        is_for_hypothesis = type(printer).__module__.startswith("hypothesis")  # a failing example must run again
        display.to_printer(as_code(self) if is_for_hypothesis else repr(self), printer)

    def _repr_html_(self) -> str:
        return display.to_html(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.to_treescope(self, path, subtree_renderer)

    def thaw(self, copy: bool = True) -> "TensorDict":
        """Make a mutable tree with tensors of its own.

        >>> frozen = tdfunc.freeze({"x": [1, 2]}, [2])
        >>> td = frozen.thaw()
        >>> td["x"] += 1
        >>> frozen["x"], td["x"]
        (tensor([1, 2]), tensor([2, 3]))

        Gradients flow back through the copies, tied tensors stay tied, and a mapped leaf is not read into memory.

        Args:
            copy: With `False`, share the tensors. A write in place then changes this tree as well.

        Returns:
            A `TensorDict`.
        """
        from tdfunc.mutable.tensordict import TensorDict

        return as_plain(self, TensorDict, copy)


_ARGUMENTS: Any = dataclasses.make_dataclass(
    "Arguments", ["source", "batch_size", "device", "names"], init=False, eq=False, repr=False
)


class TensorDictBase(Tree):
    """A tree with free keys: a `FrozenTensorDict` or a `TensorDict`.

    It is a `Mapping`, except that `len` and iteration go over the first batch dim. It is also a dataclass whose fields
    are the constructor's arguments, because DDP and FSDP look for tensors only in dicts and dataclasses.

    Args:
        source: The entries, as for `tdfunc.freeze`.
        batch_size: The dims that lead every leaf, or `"auto"`.
        device: Where to move the tensors, now and when more are set.
        names: A name or `None` for each batch dim.
    """

    if not TYPE_CHECKING:
        __dataclass_fields__: ClassVar[Any] = _ARGUMENTS.__dataclass_fields__
        __dataclass_params__: ClassVar[Any] = _ARGUMENTS.__dataclass_params__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if TensorDictBase in cls.__bases__:
            add_sequence_types(cls)

    def __init__(
        self,
        source: object = None,
        batch_size: BatchSizeOrAuto | None = None,
        device: Device | None = None,
        names: DimNames | None = None,
    ) -> None:
        construct(self, source, batch_size, names, device)

    @property
    def source(self) -> dict[str, Any]:
        """The top-level entries in a new dict, as the constructor takes them."""
        return self._data.copy()

    @source.setter
    def source(self, entries: dict[str, Any]) -> None:  # Lightning converts a dataclass by assigning every field
        if self._frozen:
            raise dataclasses.FrozenInstanceError(*self._frozen_error().args)
        with Edit(self, in_place=True) as edit:
            for key, value in entries.items():
                edit.put(as_path(key), value)
            edit.remove([(key,) for key in self._data if key not in entries])


Mapping.register(TensorDictBase)
registration.register_ragged()
if isinstance(default_collate_fn_map, dict):  # or this torch lacks it, and a `DataLoader` needs a `collate_fn`
    default_collate_fn_map[Tree] = torch_functions.collate


# Pickling, which also serves `copy.deepcopy` and `torch.load(weights_only=True)`.

_FIELDS = ("_data", "_batch", "_names", "_device")


def _own_copy(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _copies_of_views(node: Node) -> dict[int, Tensor]:
    """Copies, by `id`, of the leaves that divide one buffer among them. pickle would write that buffer once for each.

    Views that overlap are left alone, as are those of a file or of shared memory, which others are meant to see.
    """
    views: dict[int, dict[int, Tensor]] = {}
    for _, leaf in walk(node):
        if is_plain_tensor(leaf) and leaf.is_cpu and not isinstance(leaf, torch.nn.Parameter):
            storage = leaf.untyped_storage()
            if leaf.nbytes < storage.nbytes() and storage.resizable() and not storage.is_shared():
                views.setdefault(storage.data_ptr(), {})[id(leaf)] = leaf
    copies: dict[int, Tensor] = {}
    for group in views.values():
        leaves = list(group.values())
        if len(leaves) > 1 and sum(x.nbytes for x in leaves) <= leaves[0].untyped_storage().nbytes():
            copies |= {key: _own_copy(x) for key, x in group.items()}
    return copies


def _reduced(node: Node) -> tuple[Any, ...]:
    """`Tree.__reduce__`. A packed tree is stored as plain leaves, so that its layout is no part of the format."""
    packed = is_packed(node)
    state = {name: value for name, value in vars(node).items() if name not in _FIELDS + node._transient}
    if packed:  # a pickled view would bring its whole buffer along
        node = node._copy()._map(_own_copy)
    elif copies := _copies_of_views(node):
        node = replace_leaves(node, {path: copies.get(id(leaf), leaf) for path, leaf in walk(node)})
    fields = node._data, node._batch, node._names, node._device, packed, state
    if (kind := sequence_kind(node)) is not None:
        return restore_tree, kept_for_spawn((node._plain(), *fields, kind.__name__))
    return restore_tree, kept_for_spawn((type(node), *fields))


def restore_tree(
    cls: Any,
    data: dict[str, Any],
    batch: Shape,
    names: Names | None,
    device: Any,
    packed: bool,
    state: dict[str, Any],
    sequence: str | None = None,
) -> Node:
    """Pickles name this function, so its place and arguments are fixed."""
    if not (isinstance(cls, type) and issubclass(cls, Node)):
        raise TypeError(f"this pickle is damaged: {cls!r} is not a kind of tree.")
    devices = {value.device for value in data.values() if hasattr(value, "device")}
    if device is not None and devices - {device}:  # moved by `map_location`
        device = devices.pop() if len(devices) == 1 else None
    node = cls._make(dict(data), tuple(batch), names, device)
    if sequence is not None:
        node = as_sequence(node, SEQUENCE_KINDS[sequence])
    vars(node).update(state)
    return pack_node(node) if packed else node


torch.serialization.add_safe_globals(
    [restore_tree, restore_column, restore_ragged, Constant, MetaData, UnbatchedTensor]
)
