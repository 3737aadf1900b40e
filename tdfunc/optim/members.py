"""Computing with the parameters and gradients of a population, whose batch dims count its members."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tdfunc._torch import is_transformed
from tdfunc.core.node import N, Node
from tdfunc.core.packed import packed_alike, packed_as, parts_of
from tdfunc.core.pairwise import pointwise
from tdfunc.core.traverse import replace_leaves, walk
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import with_ndim
from tdfunc.leaves.ragged import Ragged, as_ragged, is_jagged
from tdfunc.optim.hyper import Value
from tdfunc.tracing.context import is_recording
from tdfunc.transforms.grad import has_gradient
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Shape

#: Takes a tensor with a value for each member, and gives the value for each row of a group of ragged rows.
ForRows: TypeAlias = Callable[[Tensor], Tensor]
_DENSE = (torch.strided, torch.jagged)


def common_value(values: Tensor) -> float | None:
    """The value that all members share, or `None` if they differ or if reading them is impossible or slow."""
    if is_recording() or type(values) is not Tensor or not values.is_cpu or is_transformed() or values.numel() > 1024:
        return None
    distinct = set(values.flatten().tolist())
    return float(*distinct) if len(distinct) == 1 else None


def widened(dtype: torch.dtype) -> torch.dtype:
    """At least single precision. In half precision, sums and running averages underflow or stall."""
    return torch.promote_types(dtype, torch.float32)


def as_wide(x: Tensor) -> Tensor:
    """A float tensor in at least single precision."""
    return x.to(widened(x.dtype))


def wide_zeros(x: Tensor) -> Tensor:
    """Where a sum or a running average for `x` starts."""
    return torch.zeros_like(x, dtype=widened(x.dtype), memory_format=torch.contiguous_format)


def densified(x: Any) -> Any:
    """A sparse tensor as an ordinary one. Anything else passes."""
    return x.to_dense() if isinstance(x, Tensor) and x.layout not in _DENSE else x


def is_ragged(entry: object) -> bool:
    """Whether an entry has rows of different shapes."""
    return type(entry) is not Tensor and (isinstance(entry, Ragged) or is_jagged(entry))


def _row_shape(leaf: Any) -> Shape:
    """The dims that number the rows of a ragged leaf."""
    return tuple(leaf.batch_size) if isinstance(leaf, Ragged) else (leaf.shape[0],)


def map_rows(fn: Callable[[list[Any], ForRows], Sequence[Any]], leaves: Sequence[Any], count: int) -> list[Any]:
    """Apply `fn` to ragged leaves, once for each group of rows that have one shape.

    Args:
        fn: Takes the group's rows of each leaf, stacked along one new dim. It is not called for absent or integer rows.
        leaves: Leaves with equally many rows, of which at least one is ragged.
        count: How many results `fn` has. They replace the rows of that many leaves, from the first on.
    """
    lead = _row_shape(next(leaf for leaf in leaves if is_ragged(leaf)))
    for leaf in leaves:
        if (found := _row_shape(leaf) if is_ragged(leaf) else tuple(leaf.shape[: len(lead)])) != lead:
            raise MismatchError(f"a parameter, its gradient and state have {list(lead)} rows, not {list(found)}.")

    def for_rows(positions: Tensor, values: Tensor) -> Tensor:
        return with_ndim(values, len(lead)).expand(lead).flatten()[positions]

    ragged = [as_ragged(leaf, lead) for leaf in leaves]
    groups, results = ragged[0]._groups(ragged[1:]), []
    for positions in groups:
        rows = [leaf._group(positions) for leaf in ragged]
        results.append(fn(rows, functools.partial(for_rows, positions)) if has_gradient(rows[0]) else rows)
    new = [leaf._regrouped(groups, [result[i] for result in results]) for i, leaf in enumerate(ragged[:count])]
    return [leaf._settle(leaf._codes) for leaf in new]


def map_leaves(fn: Callable[..., Tensor], first: N, *rest: Node) -> N:
    """A tree of `fn(*leaves)`, which is packed if `first` is. `fn` may get whole buffers, or groups of rows."""

    def apply(*leaves: Tensor) -> Tensor:
        if leaves[0].is_nested:  # torch pairs these only if they share their offsets tensor
            return map_rows(lambda rows, _: [fn(*rows)], leaves, 1)[0]
        return fn(*leaves)

    return packed_as(first, pointwise(apply, (first, *rest))) if rest else first._map(apply)


def map_members(fn: Callable[..., Tensor], value: Value, first: N, *rest: Node) -> N:
    """A tree of `fn(value, *leaves)`, where a tensor `value` is lined up with the batch dims of each leaf."""
    if not isinstance(value, Tensor) or not value.ndim:
        return map_leaves(functools.partial(fn, value), first, *rest)
    trees: list[Node] = [first, *rest]
    if any([is_ragged(part) for tree in trees for part in _parts_below(tree)]):
        return packed_as(first, pointwise(fn, (value, first, *rest)))  # it gives each group of rows its own values
    lined_up: dict[int, Tensor] = {}

    def apply(*leaves: Tensor) -> Tensor:
        if (ndim := leaves[0].ndim) not in lined_up:
            lined_up[ndim] = with_ndim(value, ndim)
        return fn(lined_up[ndim], *leaves)

    return map_leaves(apply, first, *rest)


def _parts_below(node: Node) -> list[Any]:
    """The leaves of a tree, with buffers in the place of those that are packed."""
    found = []
    for part in parts_of(node).values():
        found += _parts_below(part) if isinstance(part, Node) else [part]
    return found


def _where(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new if new is old else torch.where(mask.to(new.device), new, old)


def choose(mask: Tensor, new: N, old: Node) -> N:
    """The members of `new` where `mask` holds, and those of `old` elsewhere."""
    return map_members(_where, mask, new, old)


def _zero_unless(mask: Tensor, x: Tensor) -> Tensor:
    return torch.where(mask.to(x.device), densified(x), 0) if has_gradient(x) else x


def zero_unless(mask: Tensor, tree: N) -> N:
    """The members of `tree` where `mask` holds, and zeros elsewhere."""
    return map_members(_zero_unless, mask, tree)


def largest_magnitude(entry: Any, batch: Shape) -> Tensor | None:
    """Each member's largest absolute value, which is NaN if any value is, or `None` if there are no floats."""
    return reduce_members(lambda rows: rows.abs().amax(-1), entry, batch)


def reduce_members(reduce: Callable[[Tensor], Tensor], entry: Any, batch: Shape) -> Tensor | None:
    """Reduce all floats in a tree or leaf to one number for each member, or to `None` if there are none.

    `reduce` removes the last dim. It is applied again to its own results, as a norm can be, and zeros do not change it.
    """
    found = []
    for part in _parts_below(entry) if isinstance(entry, Node) else [entry]:
        if has_gradient(part):
            x = _reduce_rows(reduce, as_ragged(part, _row_shape(part))) if is_ragged(part) else densified(part)
            if size := math.prod(x.shape[len(batch) :]):
                found.append(reduce(x.reshape((*batch, size))))
    if len(found) < 2:
        return found[0] if found else None
    return reduce(torch.stack([x.to(found[0].device) for x in found], -1))


def _reduce_rows(reduce: Callable[[Tensor], Tensor], leaf: Ragged) -> Tensor:
    """One number for each row of a ragged leaf."""
    total = None
    for positions in leaf._groups():
        values = reduce_members(reduce, leaf._group(positions), (len(positions),))
        if values is not None:
            placed = values.new_zeros(leaf.batch_size.numel()).index_put((positions,), values)
            total = placed if total is None else total + placed
    return torch.zeros((*leaf.batch_size, 0)) if total is None else total.reshape(leaf.batch_size)


# Matching gradients with parameters, for optimizers that work on whole trees.


def is_absent(grad: object, param: object) -> bool:
    """Whether an entry among the gradients stands for no gradient: it is `None`, or what `map` passed through."""
    if isinstance(grad, Constant):
        return grad.data is None or (isinstance(param, Constant) and grad == param)
    return grad is None or (isinstance(grad, Column) and isinstance(param, Column))


def mismatch(param: Any, other: Any) -> str:
    """The message for a gradient or a piece of state that does not fit its parameter."""
    got = [(x.dtype, list(x.shape)) if isinstance(x, Tensor) else type(x).__name__ for x in (param, other)]
    return f"a parameter, its gradient and state are float tensors of one shape, not {got[0]} and {got[1]}."


def gradients_by_path(params: Tree, grads: Tree) -> dict[Path, Any]:
    """The gradients that are present, as dense tensors or ragged rows. Raises if one fits no parameter."""
    leaves, found = dict(walk(params)), {}
    for path, grad in walk(grads):
        param = leaves.get(path)
        if is_absent(grad, param):
            continue
        if param is None:
            raise KeyMismatchError(f"there is a gradient for {show(path)}, but no such parameter. Exclude it.")
        fits = has_gradient(param) and has_gradient(grad)
        if not fits or not (is_ragged(param) or is_ragged(grad) or grad.shape == param.shape):
            raise MismatchError(f"at {show(path)}: {mismatch(param, grad)}")
        found[path] = densified(grad)
    return found


def completed(trained: FrozenTensorDict, params: Tree, grads: Tree) -> tuple[FrozenTensorDict, list[Path]]:
    """A gradient for every leaf of `trained`, with zeros for those that `grads` lacks, and the paths of those."""
    if packed_alike([trained, grads]) and type(grads) is FrozenTensorDict:
        return grads, []
    found, missing = gradients_by_path(params, grads), []
    for path, leaf in walk(trained):
        if path not in found:
            missing.append(path)
            found[path] = torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf._map(torch.zeros_like)
    return packed_as(trained, replace_leaves(trained, found)), missing


def with_leaves(params: Tree, leaves: dict[Path, Any]) -> Tree:
    """`params` with some of its leaves replaced, and packed if it was."""
    return packed_as(params, replace_leaves(params, dict(walk(params)) | leaves))


def check_made_for(params: Tree, kept: Tree, key: str) -> None:
    """Refuse the child of a state under `key` unless it has a leaf of the same shape for each float of `params`."""
    if packed_alike([params, kept]):
        return
    shapes = [
        {path: None if is_ragged(leaf) else leaf.shape for path, leaf in walk(tree) if has_gradient(leaf)}
        for tree in (params, kept)
    ]
    for path in (*shapes[0], *shapes[1]):
        if shapes[0].get(path, "absent") != shapes[1].get(path, "absent"):
            raise KeyMismatchError(
                f"the state's {key!r} and the parameters differ at {show(path)}. Call init with these parameters."
            )


def owned_by(state: Tree, params: Tree, path: Path) -> list[Path]:
    """The leaves of a state that are kept for the parameter at `path`. Theirs end in its path, and in no longer one."""
    paths = [at for at, _ in walk(params)]

    def owner(kept: Path) -> Path:
        return max([at for at in paths if len(at) < len(kept) and kept[-len(at) :] == at], key=len, default=())

    return [kept for kept, _ in walk(state) if kept[-len(path) :] == path and owner(kept) == path]
