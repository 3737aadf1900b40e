"""Trees and ragged rows as pytree nodes, for optree and for torch."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from tdfunc._torch import OPTREE_GLOBAL_NAMESPACE, is_vmapped, torch_pytree
from tdfunc.core.batch import common_prefix, lead_shape, leaf_shapes, rebatch, surviving_device
from tdfunc.core.node import Node, SequenceNode
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.leaves.entry import unwrap
from tdfunc.leaves.ragged import Ragged
from tdfunc.typing import Names, Shape

# Trees as pytree nodes, for optree and for torch. The children are the tensors, columns, ragged rows and child trees,
# in sorted key order or, in a sequence, by position. Constants stay in the context. Unflattening recovers the batch
# size from the new leaves' trailing dims, which is what lets unpatched `torch.vmap` work.


class Context(NamedTuple):
    """All of a node but its children, in plain values, as strict export needs.

    Contexts compare by keys and constants. The rest are hints, since torch pairs trees of different sizes, and trees
    that it has filled with placeholders.
    """

    #: The keys of the children, sorted.
    keys: list[str]
    constants: dict[str, Any]
    #: All keys, in insertion order.
    order: list[str]
    #: The `lead_shape` of each child, or `None` if it says nothing about the batch size.
    shapes: list[Any]
    #: A symbolic size is `None`, here and in `shapes`.
    batch: Any
    names: Any
    device: Any
    frozen: bool

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Context) or self.keys != other.keys or self.constants.keys() != other.constants.keys():
            return False
        return all([same_value(unwrap(value), unwrap(other.constants[key])) for key, value in self.constants.items()])

    def __ne__(self, other: object) -> bool:
        return not self.__eq__(other)

    def __hash__(self) -> int:
        return hash(tuple(self.keys))

    def __repr__(self) -> str:
        return repr([*self.keys, *self.constants.items()])


def _has_shaped_leaf(node: Node) -> bool:
    for value in node._data.values():
        if (
            _has_shaped_leaf(value)
            if isinstance(value, Node)
            else type(value) is Tensor or lead_shape(value) is not None
        ):
            return True
    return False


def _concrete(shape: Any) -> Any:
    """`shape` with `None` for each symbolic size, which must be neither stored nor compared with a number."""
    if shape is None:
        return None
    if torch.compiler.is_exporting():  # in strict export, a symbolic size passes for an int
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return tuple([int(size) if size is not None and has_static_value(size) else None for size in shape])
    return tuple([size if isinstance(size, int) else None for size in shape])


def flatten(node: Node) -> tuple[list[Any], Context]:
    """A node's children and context."""
    data = node._data
    order, keys, children, constants = list(data.keys()), [], [], {}
    shapes: list[Any] = []
    for key in node._sorted_keys():
        value = data[key]
        if type(value) is Tensor:
            shapes.append(value.shape)
        elif isinstance(value, Constant):
            constants[key] = value.data if type(value) is Constant else value
            continue
        else:
            has_no_shape = isinstance(value, Node) and not _has_shaped_leaf(value)
            shapes.append(None if has_no_shape else _concrete(lead_shape(value)))
        keys.append(key)
        children.append(value)
    if torch.compiler.is_exporting():
        shapes = [_concrete(shape) for shape in shapes]
    return children, Context(
        keys, constants, order, shapes, _concrete(node._batch), node._names, node._device, node._frozen
    )


def _agreed_batch(context: Context, shapes: Sequence[Any]) -> Shape | None:
    """What precedes the feature dims, if all children still end in theirs and agree on the rest."""
    n, found = len(context.batch), None
    for old, new in zip(context.shapes, shapes, strict=True):
        if new is None:
            continue
        if old is None:  # it replaced a placeholder, so nothing is known of its features
            return None
        cut = len(new) - len(old) + n
        if cut < 0 or (found is not None and new[:cut] != found):
            return None
        if new[cut:] != old[n:] and any([a is not None and a != b for a, b in zip(old[n:], new[cut:], strict=True)]):
            return None
        found = tuple(new[:cut])
    return tuple([size or 0 for size in context.batch]) if found is None else found


def _fitting_batch(context: Context, node: Node) -> Shape:
    """The longest part of the old batch size that still leads every leaf."""
    shared = common_prefix(leaf_shapes(node))
    return common_prefix([shared, tuple([b if a is None else a for a, b in zip(context.batch, shared, strict=False)])])


def _kept_names(context: Context, batch: Shape) -> Names | None:
    """Names stay unless dims came or went, or may have changed places."""
    if len(batch) != len(context.batch):
        return None
    sizes = _concrete(batch)
    changed = [a for a, b in zip(context.batch, sizes, strict=True) if a is not None and b is not None and a != b]
    return context.names if len(changed) < 2 else None


def _follow(child: Node, context: Context, batch: Shape) -> Node:
    """A child without tensors cannot tell its new batch size, so it takes its parent's."""
    old = child._batch[: len(context.batch)]
    return child if old == batch else child._move(lambda x: x, old, batch, lambda _: (None,) * len(batch))


def unflatten(cls: type[Node], context: Context, children: Iterable[Any]) -> Node:
    """A valid tree from any children, placeholders included."""
    data: dict[str, Any] = dict.fromkeys(context.order)
    for key, value in context.constants.items():
        data[key] = value if isinstance(value, Constant) else Constant(value)
    nested, plain = [], True
    shapes: list[Any] = []
    node = cls._make(data, ())
    if node._frozen != context.frozen:
        node._frozen = context.frozen
    for key, child in zip(context.keys, children, strict=True):
        if type(child) is Tensor:
            shapes.append(child.shape)
            data[key] = child
            continue
        plain = False  # it may have symbolic sizes
        if isinstance(child, Node):
            child = child if child._frozen == node._frozen else child._recast(node._plain())
            shapes.append(child._batch if _has_shaped_leaf(child) else None)
            nested.append((key, shapes[-1]))
        else:
            shapes.append(lead_shape(child))
        data[key] = child
    unchanged = plain and not torch.compiler.is_compiling() and shapes == context.shapes and None not in context.batch
    batch = context.batch if unchanged else _agreed_batch(context, shapes)
    node._batch = batch = _fitting_batch(context, node) if batch is None else batch
    for key, shape in nested:
        if shape is None:
            data[key] = _follow(data[key], context, batch)
        elif shape[: len(batch)] != batch:
            data[key] = rebatch(data[key], batch)
    node._names = context.names and _kept_names(context, batch)
    node._device = surviving_device(context.device, data)
    return node


def _dump(context: Context) -> str:
    """Saved programs hold this text, so its fields are fixed."""
    shapes, device = [_concrete(shape) for shape in context.shapes], context.device and str(context.device)
    constants = {key: unwrap(value) for key, value in context.constants.items()}
    plain = context._replace(constants=constants, shapes=shapes, batch=_concrete(context.batch), device=device)
    return json.dumps(plain._asdict())


def _parse(text: str) -> Context:
    context = Context(**json.loads(text))
    return context._replace(
        shapes=[None if shape is None else tuple(shape) for shape in context.shapes],
        batch=tuple(context.batch),
        names=context.names and tuple(context.names),
        device=context.device and torch.device(context.device),
    )


def _flatten_with_keys(node: Node) -> tuple[list[tuple[Any, Any]], Context]:
    children, context = flatten(node)
    is_sequence = isinstance(node, SequenceNode)
    keys: list[Any] = [
        torch_pytree.SequenceKey(int(key)) if is_sequence else torch_pytree.MappingKey(key) for key in context.keys
    ]
    return list(zip(keys, children, strict=True)), context


def _flatten_for_optree(node: Any) -> tuple[list[Any], Context, list[Any]]:
    children, context = flatten(node)
    return children, context, [int(key) for key in context.keys] if isinstance(node, SequenceNode) else context.keys


def register(cls: type[Node], name: str) -> None:
    """Make a tree type known to both pytree libraries. Exported programs refer to it by `name`."""
    optree.register_pytree_node(
        cls,  # type: ignore[arg-type]
        _flatten_for_optree,
        lambda context, children: unflatten(cls, context, children),  # type: ignore[arg-type,return-value]
        path_entry_type=optree.SequenceEntry if issubclass(cls, SequenceNode) else optree.MappingEntry,
        namespace=OPTREE_GLOBAL_NAMESPACE,
    )
    torch_pytree.register_pytree_node(
        cls,
        flatten,
        lambda children, context: unflatten(cls, context, children),
        serialized_type_name=name,
        to_dumpable_context=_dump,
        from_dumpable_context=_parse,
        flatten_with_keys_fn=_flatten_with_keys,
    )


# Ragged rows as a node of torch's pytrees, so that `tree_map` hands its function each row's tensor.


class _Rows(NamedTuple):
    """All of a ragged leaf but its children."""

    batch: Shape
    #: The rows that are absent (`None`) or constants, by position. The others are the children.
    kept: dict[int, Constant | None]
    is_mapped: bool


def _any_mapped(rows: Iterable[Any]) -> bool:
    return any([isinstance(row, Tensor) and is_vmapped(row) for row in rows])


def _flatten(leaf: Ragged) -> tuple[list[Any], _Rows]:
    rows = leaf._rows()
    kept = {i: row for i, row in enumerate(rows) if row is None or isinstance(row, Constant)}
    return [row for i, row in enumerate(rows) if i not in kept], _Rows(tuple(leaf.batch_size), kept, _any_mapped(rows))


def _ragged_with_keys(leaf: Ragged) -> tuple[list[tuple[Any, Any]], _Rows]:
    children, context = _flatten(leaf)
    positions = [i for i in range(leaf.batch_size.numel()) if i not in context.kept]
    return [(torch_pytree.SequenceKey(i), row) for i, row in zip(positions, children, strict=True)], context


def _unflatten(children: Iterable[Any], context: _Rows) -> Ragged:
    rows = list(children)
    if _any_mapped(rows) and not context.is_mapped:
        raise ValueError("torch.vmap would map over the inside of each ragged row. Use tdfunc.vmap, or pad the rows.")
    for position, row in context.kept.items():
        rows.insert(position, row)
    return Ragged._from_rows(rows, context.batch)


def register_ragged() -> None:
    """Make `Ragged` known to torch's pytree library."""
    torch_pytree.register_pytree_node(Ragged, _flatten, _unflatten, flatten_with_keys_fn=_ragged_with_keys)
