"""Pairing several trees by key: `map`, and pointwise operations that broadcast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tdfunc._torch import is_alias
from tdfunc.core.batch import rebatch, surviving_device
from tdfunc.core.construct import admit
from tdfunc.core.crossing import Copier
from tdfunc.core.edit import find
from tdfunc.core.join import check_classes, shared_names
from tdfunc.core.node import N, Node, unequal_keys
from tdfunc.core.packed import packed_alike
from tdfunc.core.rows import expand_to
from tdfunc.core.traverse import walk, with_entries
from tdfunc.errors import MismatchError, blame
from tdfunc.keys import Path
from tdfunc.leaves.constant import UnbatchedTensor
from tdfunc.leaves.entry import Entry, Leaf, Placed, inserted, is_passed_over, move, take, with_ndim
from tdfunc.leaves.ragged import Ragged, is_jagged, jagged_to_ragged
from tdfunc.typing import Shape

# Lining operands up: batch dims broadcast with batch dims, and features with features.


def _lead(operand: Any) -> Shape | None:
    if isinstance(operand, Node):
        return operand._batch
    return tuple(operand.shape) if isinstance(operand, Tensor) and operand.ndim else None


def _refuse_outer_product(operands: Sequence[Any]) -> None:
    """Trees whose leaves have equal shapes are meant to pair element by element, but batch sizes that differ do not."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    for a, b in [(a, b) for a in nodes for b in nodes if len(a._batch) > len(b._batch)]:
        pairs = [(x, find(b, path)) for path, x in walk(a) if isinstance(x, Tensor)]
        if pairs and all([isinstance(y, Tensor) and x.ndim == y.ndim and x.shape == y.shape for x, y in pairs]):
            raise MismatchError(
                f"these trees have leaves of equal shapes, but the batch sizes {list(a._batch)} and {list(b._batch)}, "
                "so each row of one would meet all rows of the other. To pair element by element, give both one batch "
                "size, as in tdfunc.freeze(other, tree.batch_size). For the outer product, expand the other first."
            )


def broadcast(operands: Sequence[Any]) -> list[Any]:
    """Operands whose trees all have one batch size, and whose tensors have as many dims as that, or none."""
    _refuse_outer_product(operands)
    leads = [_lead(operand) for operand in operands]
    shapes = [lead for lead in leads if lead is not None]
    try:
        batch = tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise MismatchError(
            f"the batch sizes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast. A tensor operand "
            "is matched with the batch size; to match it with feature dims, use tdfunc.map."
        ) from None
    return [
        o if lead is None else expand_to(o, lead, batch) if isinstance(o, Node) else with_ndim(o, len(batch), 0)
        for o, lead in zip(operands, leads, strict=True)
    ]


def _unsqueezed(node: Node, at: int, count: int) -> Node:
    old = node._batch[:at]
    return node._move(lambda x: with_ndim(x, x.ndim + count, at), old, old + (1,) * count, inserted(at, count))


def align_children(operands: Sequence[Any], batch: Shape) -> list[Any]:
    """Children of parents with this batch size, and tensors, with their further batch dims lined up."""
    _refuse_outer_product(operands)
    n = len(batch)
    ndim = max([len(operand._batch) for operand in operands if isinstance(operand, Node)])
    aligned = []
    for operand in operands:
        if isinstance(operand, Node):
            operand._check_led_by(batch)
        if isinstance(operand, Node) and len(operand._batch) < ndim:
            operand = _unsqueezed(operand, n, ndim - len(operand._batch))
        elif isinstance(operand, Tensor) and operand.ndim:
            operand = with_ndim(operand, ndim)
        aligned.append(operand)
    return aligned


def align_tensors(args: list[Any], paired: Sequence[int], rowwise: Sequence[tuple[int, Placed]], n: int) -> list[Any]:
    """Tensors led by `n` batch dims, with their feature dims lined up from the right.

    Masks of strings and NumPy operands are made on the CPU, so tensors that go by row move to the leaf's device.
    """
    ndim = max([args[i].ndim for i in paired])
    for i, operand in rowwise:
        args[i] = operand.on_device_of(args[paired[0]])
    for i in [*paired, *[i for i, _ in rowwise]]:
        if args[i].ndim:
            args[i] = with_ndim(args[i], ndim, n)
    return args


# Giving trees the same keys before they are paired, for the options `default` and `pad`.

Default: TypeAlias = Tensor | complex | Literal["intersection"]


def _stand_in(entry: Any, default: Tensor | complex) -> Any:
    """An entry like this one whose tensors hold `default`."""

    def filled(x: Tensor) -> Tensor:
        if isinstance(default, Tensor):
            return default.to(x.device, torch.result_type(x, default)).expand(x.shape)
        keeps_dtype = x.dtype == torch.bool and default in (0, 1)
        return torch.full_like(x, default, dtype=x.dtype if keeps_dtype else torch.result_type(x, default))

    return entry._map(filled) if isinstance(entry, Entry) else filled(entry)


def with_same_keys(operands: Sequence[Any], default: Default) -> list[Any]:
    """Operands whose trees have equal keys: those that all have, for `"intersection"`, or else those that any has."""
    if isinstance(default, str) and default != "intersection":
        raise ValueError(f'default is a number, a tensor or "intersection", not {default!r}.')
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    datas: list[dict[str, Any]] = [{} for _ in nodes]
    for key in {key: None for node in nodes for key in node._data.keys()}:
        entries = [node._data.get(key) for node in nodes]
        having = [node for node in nodes if key in node._data]
        if len(having) < len(nodes):
            if isinstance(default, str):
                continue
            source, blank = having[0], _stand_in(having[0]._data[key], default)
            entries = [
                _led_like(node, source, blank) if e is None else e for node, e in zip(nodes, entries, strict=True)
            ]
        for data, entry in zip(datas, with_same_keys(entries, default), strict=True):
            data[key] = entry
    results = iter([with_entries(node, data) for node, data in zip(nodes, datas, strict=True)])
    return [next(results) if isinstance(operand, Node) else operand for operand in operands]


def _led_like(node: Node, source: Node, blank: Any) -> Any:
    """A stand-in that was made for `source`, with the batch dims of `node`."""
    if node._batch == source._batch:
        return blank
    n = len(source._batch)
    return move(blank, lambda x: x[(0,) * n].expand(node._batch + x.shape[n:]), source._batch, node._batch)


# The walks.

#: Makes the result for operands among which are constants, columns or ragged rows, or returns `NotImplemented`.
Special = Callable[[Sequence[Any], Shape], Any]


def _check_keys(nodes: Sequence[Node], datas: Sequence[Any]) -> None:
    check_classes(nodes)
    for i in range(1, len(datas)):
        if datas[i].keys() != datas[0].keys():
            raise unequal_keys(datas[0], datas[i], i)


def _passed(entries: Sequence[Any], fn: Callable[..., Any]) -> Any:
    """The first tree's constant or column, which per-leaf functions pass over. Unbatched tensors go through `fn`."""
    if all([isinstance(entry, UnbatchedTensor) for entry in entries]):
        out = fn(*[entry.data for entry in entries])
        return entries[0] if out is None else UnbatchedTensor(out)
    if not all([is_passed_over(entry) and not isinstance(entry, UnbatchedTensor) for entry in entries]):
        kinds = ", ".join(type(entry).__name__ for entry in entries)
        raise MismatchError(f"the trees hold different kinds of entry ({kinds}). Exclude this key, or make them alike.")
    return entries[0]._map(lambda x: x)


def by_block(fn: Callable[[list[Any]], Node], holder: Node, key: str, operands: Sequence[Any]) -> Any:
    """Apply an operation on trees to ragged rows, once for each group of rows that are alike.

    Args:
        fn: Takes `operands` again, cut down to one group. A node among them has only `key`.
        holder: A node that has the batch size of the operands.
        key: Where the ragged rows are.
        operands: Nodes, tensors with one dim for each batch dim, and things that pass as they are.
    """
    entries = [jagged_to_ragged(o._data[key], holder._batch) if isinstance(o, Node) else o for o in operands]
    first, *others = [entry for entry in entries if isinstance(entry, Ragged)]
    lead, groups, results = tuple(first._codes.shape), first._groups(others), []
    for positions in groups:
        parts = []
        for operand, entry in zip(operands, entries, strict=True):
            if isinstance(operand, Node):
                rows = entry._group(positions) if isinstance(entry, Ragged) else take(entry, lead, positions)
                operand = operand._like({} if rows is None else {key: rows}, (len(positions),), None)
            elif isinstance(operand, Tensor) and operand.ndim:
                operand = take(with_ndim(operand, len(lead)).expand(lead), lead, positions)
            parts.append(operand)
        results.append(fn(parts)._data.get(key))
    regrouped = first._regrouped(groups, results)
    return regrouped._settle(regrouped._codes)


def kept_apart(out: Any, holder: Node, nodes: Sequence[Any], entries: Sequence[Any]) -> Any:
    """A user's result for `holder`. It is copied if it is the memory of an entry from a tree of the other kind."""
    for node, entry in zip(nodes, entries, strict=True):
        if isinstance(node, Node) and node._frozen != holder._frozen:
            if isinstance(out, Leaf):
                return out._map(Copier())
            entry = entry.data if isinstance(entry, UnbatchedTensor) else entry
            if isinstance(out, Tensor) and isinstance(entry, Tensor):
                if torch.compiler.is_compiling() or is_alias(out, entry):
                    return Copier()(out)
    return out


def map_nodes(fn: Callable[..., Any], nodes: Sequence[N], path: Path | None = None, prune: bool = False) -> N:
    """Apply a user's function to the tensors of `nodes`, and check each result against the first one's batch size.

    Args:
        fn: Takes one tensor from each node, after their path if `path` is given.
        nodes: Trees with equal keys.
        path: The path of `nodes`.
        prune: Leave out the keys for which `fn` returns `None`.
    """
    first, simple = nodes[0], len(nodes) == 1 and path is None
    batch, n = first._batch, len(first._batch)
    if not simple:
        _check_keys(nodes, [node._data for node in nodes])
    result = first._like({}, batch, first._names)
    result._device, data = None, result._data
    for key, value in first._data.items():
        try:
            if simple and type(value) is Tensor:
                out = fn(value)
            elif simple and isinstance(value, Node):
                data[key] = map_nodes(fn, (value,), None, prune)
                continue
            else:
                entries = [node._data[key] for node in nodes]
                below = None if path is None else (*path, key)
                if any([isinstance(entry, Entry) for entry in entries]):
                    if any([isinstance(entry, Ragged) for entry in entries]):
                        data[key] = by_block(lambda parts: map_nodes(fn, parts, path, prune), first, key, nodes)
                    elif all([isinstance(entry, Node) for entry in entries]):
                        data[key] = map_nodes(fn, entries, below, prune)
                    else:
                        passed = _passed(entries, fn if below is None else functools.partial(fn, below))
                        data[key] = kept_apart(passed, first, nodes, entries)
                    continue
                out = fn(*entries) if below is None else fn(below, *entries)
                out = kept_apart(out, first, nodes, entries)
            if out is value or (type(out) is Tensor and not out.is_nested and out.shape[:n] == batch):
                data[key] = out
            elif out is not None or not prune:
                data[key] = admit(result, out, 1)
        except Exception as error:
            blame(error, key)
            raise
    result._device = surviving_device(first._device, data)
    return result


def map_rebatched(fn: Callable[..., Any], nodes: Sequence[N], path: Path | None, batch: Shape, prune: bool) -> N:
    """`map_nodes` for a function that changes the batch size. Children keep their own further dims if those fit."""

    def loosen(node: N) -> N:
        return node._like({k: loosen(v) if isinstance(v, Node) else v for k, v in node._data.items()}, (), None)  # type: ignore[arg-type]

    def refit(node: N, source: Node) -> N:
        for key, child in source._data.items():
            if isinstance(child, Node) and isinstance(node._data.get(key), Node):
                try:
                    node._data[key] = refit(node._data[key], child)
                except Exception as error:
                    blame(error, key)
                    raise
        try:
            return rebatch(node, batch + source._batch[len(nodes[0]._batch) :])
        except RuntimeError:
            return rebatch(node, batch)

    return refit(map_nodes(fn, [loosen(nodes[0]), *nodes[1:]], path, prune), nodes[0])


def _promotes_alike(nodes: Sequence[Node], operands: Sequence[Any]) -> bool:
    """True if packing cannot change the result's dtype; 0-d tensors promote differently."""
    if nodes[0]._batch or not nodes[0]._data.layout.has_scalars:
        return True
    scalars = {operand.dtype for operand in operands if isinstance(operand, Tensor)}
    if not scalars:  # between trees, both sides of a 0-d leaf are 0-d
        return True
    parts = nodes[0]._data.layout.shapes
    return all([{node._data.parts[part].dtype} == scalars for node in nodes for part in parts])


def _on_unbatched(op: Callable[..., Any], args: Sequence[Any], paired: Sequence[int], *tensors: Tensor) -> Any:
    """`op`, with `tensors` in the place of the trees."""
    if any([isinstance(arg, Tensor) and arg.ndim for arg in args]):
        raise MismatchError("an UnbatchedTensor has no rows to match a tensor operand with. Exclude this key.")
    return op(*[tensors[paired.index(i)] if i in paired else arg for i, arg in enumerate(args)])


def _needs_rows(entries: Sequence[Any], rowwise: bool, batch: Shape) -> bool:
    """Whether to go row by row. torch pairs jagged tensors only if they share their very offsets."""
    if any([isinstance(entry, Ragged) for entry in entries]):
        return True
    if not batch or not any([is_jagged(entry) for entry in entries]):
        return False
    return rowwise or any([entry.shape != entries[0].shape for entry in entries])


def pointwise(
    op: Callable[..., Any],
    operands: Sequence[Any],
    special: Special | None = None,
    placed: list[tuple[int, Placed]] | None = None,
) -> Any:
    """Apply `op` leaf by leaf. Batch dims broadcast with batch dims, and features with features.

    Args:
        op: The operation on tensors.
        operands: Trees, which pair by key; tensors, which broadcast against the batch size; and scalars.
        special: Tried first for entries that are not plain tensors.
        placed: The parent's copies of the tensor operands on each device.
    """
    nodes, paired, rowwise, uneven = [], [], [], False
    for i, operand in enumerate(operands):
        if isinstance(operand, Node):
            nodes.append(operand)
            paired.append(i)
            uneven = uneven or operand._batch != nodes[0]._batch
        elif isinstance(operand, Tensor) and operand.ndim:
            rowwise.append(i)
    if rowwise or uneven:
        operands = broadcast(operands)
        nodes = [operands[i] for i in paired]
    if placed is None:
        placed = [(i, Placed(operands[i])) for i in rowwise]
    first, batch = nodes[0], nodes[0]._batch
    packed = packed_alike(nodes) and _promotes_alike(nodes, operands)
    datas = [node._data.parts if packed else node._data for node in nodes]
    _check_keys(nodes, datas)
    args, sources, data = list(operands), list(zip(paired, datas, strict=True)), {}
    for key, value in datas[0].items():
        try:
            plain = type(value) is Tensor and not rowwise
            for i, source in sources:
                args[i] = entry = source[key]
                plain = plain and (entry is value or (type(entry) is Tensor and entry.ndim == value.ndim))
            if plain:
                data[key] = op(*args)
                continue
            entries, nested, alike = [], True, not rowwise
            for i in paired:
                entries.append(args[i])
                nested = nested and isinstance(args[i], Node)
                alike = alike and nested and args[i]._batch == batch
            if nested:
                same_dims = alike or all([entry._batch == batch for entry in entries])
                data[key] = (
                    pointwise(op, args, special, placed)
                    if same_dims
                    else pointwise(op, align_children(args, batch), special)
                )
            elif special is not None and (out := special(args, batch)) is not NotImplemented:
                data[key] = out.to(first._device) if isinstance(out, Tensor) and first._device is not None else out
            elif _needs_rows(entries, len(rowwise) > 0, batch):
                holders = [first._like({key: a}, batch, None) if i in paired else a for i, a in enumerate(args)]
                data[key] = by_block(lambda parts: pointwise(op, parts, special), first, key, holders)
            elif any([isinstance(entry, Entry) for entry in entries]):
                data[key] = _passed(entries, functools.partial(_on_unbatched, op, args, paired))
            else:
                data[key] = op(*align_tensors(list(args), paired, placed, len(batch)))
        except Exception as error:
            if packed:  # try again on the leaves, so that the error names a key
                return pointwise(op, [o._copy() if isinstance(o, Node) else o for o in operands], special)
            blame(error, key)
            raise
    names = shared_names(nodes) if len(nodes) > 1 else first._names
    return (first._repacked if packed else first._like)(data, batch, names)
