"""Spreading the members of one call over the ranks."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch.distributed as dist
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.traverse import entries_of
from tdfunc.distributed.collectives import all_gather, share_sizes
from tdfunc.distributed.team import Team, team_or_alone
from tdfunc.errors import MismatchError
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.entry import Entry
from tdfunc.tracing.context import is_recording
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.pytrees import PyTree, describe, map_structure, map_tensors, refuse_hidden_tensors

P = ParamSpec("P")
R = TypeVar("R")


def _has_rows(leaf: object) -> bool:
    return isinstance(leaf, (Tensor, Entry)) and not isinstance(leaf, Constant)


def _position(leaf: Any, dim: int | str) -> int:
    """The place of `dim` among the dims of a tensor, or the batch dims of a tree."""
    if isinstance(leaf, Node):
        return leaf._dim(dim)
    if isinstance(dim, str) or not -len(leaf.shape) <= dim < len(leaf.shape):
        raise IndexError(
            f"shard: {describe(leaf)} has no dim {dim!r}. Give None in in_dims for an argument that all members share, "
            "and return a row for each member."
        )
    return dim % len(leaf.shape)


def _count_members(args: PyTree, in_dims: PyTree) -> int:
    sizes = set()

    def note(leaf: Any, dim: int | str | None) -> Any:
        if dim is not None and _has_rows(leaf):
            sizes.add(leaf.shape[_position(leaf, dim)])
        elif dim is not None:
            refuse_hidden_tensors(leaf)
        return leaf

    map_structure(note, args, in_dims)
    if len(sizes) != 1:
        raise MismatchError(
            f"shard needs one number of members, and the dims that in_dims names have the sizes {sorted(sizes)}. Give "
            "None there for an argument that all members share."
        )
    return sizes.pop()


def _rows(span: range, leaf: Any, dim: int | str | None) -> Any:
    if dim is None or not _has_rows(leaf):
        return leaf
    return leaf[(slice(None),) * _position(leaf, dim) + (slice(span.start, span.stop),)]


def _gathered(team: Team, result: PyTree, out_dims: PyTree, count: int, is_kept: bool) -> PyTree:
    """The results of all ranks, joined. This rank's has `count` members, which are left out unless it `is_kept`."""
    parts: dict[str, Any] = {}

    def collect(leaf: Any, dim: int | str) -> Any:
        if not _has_rows(leaf):
            refuse_hidden_tensors(leaf)
            notes.mine[f"value {len(notes.mine)} of the result"] = repr(leaf)
        elif leaf.shape[at := _position(leaf, dim)] != count:
            raise MismatchError(
                f"shard: for {count} members, the function returned {describe(leaf)} with {leaf.shape[at]} along dim "
                f"{dim!r}. Return a row for each member, and reduce what shard returns."
            )
        else:
            parts[str(len(parts))] = leaf.movedim(at, 0) if at else leaf
        return leaf

    with team.together() as notes:
        notes.mine = {}
        map_structure(collect, result, out_dims)
    team.compare(notes.all, "Return a tensor with a row for each member.")
    if len(team.ranks) == 1:
        return map_tensors(Tensor.detach, result)
    mine = FrozenTensorDict._make(parts, (count,))
    joined = iter(entries_of(all_gather(mine if is_kept else mine[:0], group=team.group)).values())

    def put_back(leaf: Any, dim: int | str) -> Any:
        if not _has_rows(leaf):
            return leaf
        whole: Any = next(joined)
        whole = whole.movedim(0, at) if (at := _position(leaf, dim)) else whole
        return whole.thaw(copy=False) if isinstance(leaf, Node) and whole._frozen and not leaf._frozen else whole

    return map_structure(put_back, result, out_dims)


def shard(
    fn: Callable[P, R], in_dims: PyTree = 0, out_dims: PyTree = 0, *, group: dist.ProcessGroup | None = None
) -> Callable[P, R]:
    """Give each rank its share of the members, call `fn` on that share, and gather the results on every rank.

    >>> def draw(key):
    ...     return tdfunc.random.normal(key, (2,))
    >>> keys = tdfunc.random.split(tdfunc.random.key(0), 7)
    >>> shard(tdfunc.vmap(draw))(keys).shape  # on 3 ranks, they draw for 3, 2 and 2 keys
    torch.Size([7, 2])

    Every rank passes the arguments for all members. If `fn` treats each member on its own, and draws from keys, the
    result is the same on any number of ranks, and without a process group. A rank that has no member runs `fn` on the
    last one, and its result is dropped. If `fn` raises on one rank, every rank raises.

    Args:
        fn: Takes and returns a batch of members, as trees and tensors in any pytree. Keywords are not divided.
        in_dims: The dim that counts the members in each argument, or `None` for one that all share, as for `vmap`.
        out_dims: That dim in each result.
        group: The process group, if not the default one.

    Returns:
        A function with the arguments of `fn`, and its results for all members, outside autograd's graph.
    """
    if not callable(fn):
        raise TypeError(f"shard takes a function, not {describe(fn)}. To divide a tree, use scatter.")

    @functools.wraps(fn, updated=())
    def sharded(*args: Any, **kwargs: Any) -> Any:
        team = team_or_alone("shard", group)
        with team.together() as notes:
            if is_recording():
                raise RuntimeError("shard cannot be compiled. Compile what it calls: shard(tdfunc.jit(fn)).")
            count = _count_members(args, in_dims)
            notes.mine = {"the arguments": f"{count} members"}
        team.compare(notes.all, "Pass the arguments for all members on every rank.")
        sizes, place = share_sizes(count, len(team.ranks)), team.ranks.index(team.rank)
        start = sum(sizes[:place])
        span = range(start, start + sizes[place]) or range(count)[-1:]
        with team.together():
            result = fn(*map_structure(functools.partial(_rows, span), args, in_dims), **kwargs)
        return _gathered(team, result, out_dims, len(span), sizes[place] > 0)

    return sharded
