"""Moving trees between ranks, and reducing them across ranks."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tdfunc.core.construct import require_tree
from tdfunc.core.join import cat_nodes
from tdfunc.core.node import Node
from tdfunc.core.packed import packing_text, parts_of
from tdfunc.core.traverse import walk
from tdfunc.distributed.team import Pair, Team
from tdfunc.distributed.wire import (
    Parcel,
    check_dense,
    cut,
    decode,
    encode,
    fingerprint,
    layout,
    open_pytree,
    outline,
    refill,
)
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.entry import is_passed_over
from tdfunc.leaves.ragged import Ragged, is_jagged
from tdfunc.storage.mapped_trees import classes_in
from tdfunc.tree.base import Tree
from tdfunc.tree.pytrees import map_structure

# Moving trees between ranks.

T = TypeVar("T", bound=Tree)


def _encoded(team: Team, tree: Any) -> Parcel:
    require_tree(tree, team.call)
    return encode(tree, team.carrier)


def _classes(tree: Any) -> list[type]:
    return classes_in(tree) if isinstance(tree, Node) else []


def _transfer(team: Team, parcel: Parcel | None, move: Callable[[Tensor], Any]) -> Parcel:
    """Both ends of a transfer: `move` sends on the rank that has a `parcel`, and receives on the others."""
    header, buffers = team.pass_json(parcel and parcel.header, move), {}
    for name, kind, length in layout(header):
        buffers[name] = (
            parcel.buffers[name] if parcel else torch.empty(length, dtype=torch.uint8, device=team.carrier(kind))
        )
        if length:
            move(buffers[name])
    return Parcel(header, buffers)


def broadcast(tree: T | None = None, src: int = 0, *, group: dist.ProcessGroup | None = None) -> T:
    """A copy of the tree of rank `src`, on every rank.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> broadcast(tdfunc.freeze({"lr": 0.5}) if dist.get_rank() == 0 else None)["lr"]
    tensor(0.5000)
    >>> dist.destroy_process_group()

    Args:
        tree: What to send. The other ranks need not pass anything.
        src: The global rank that has the tree.
        group: The process group, if not the default one.

    Returns:
        A new tree of the type that was sent.
    """
    team = Team(f"broadcast(src={src})", group)
    with team.together():
        team.check_rank(src)
        parcel = _encoded(team, tree) if team.rank == src else None
    parcel = _transfer(team, parcel, functools.partial(dist.broadcast, src=src, group=group))
    with team.together():
        return decode(parcel, _classes(tree))


def share_sizes(rows: int, ranks: int) -> list[int]:
    """How many rows each rank gets. The first ones get what is left over."""
    each, extra = divmod(rows, ranks)
    return [each + (i < extra) for i in range(ranks)]


def scatter(tree: T | None = None, src: int = 0, *, dim: int | str = 0, group: dist.ProcessGroup | None = None) -> T:
    """This rank's share of the rows of the tree of rank `src`. `all_gather` is the inverse.

    The shares are those of `torch.tensor_split`: 7 rows on 3 ranks are 3, 2 and 2 consecutive rows.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> scatter(tdfunc.freeze({"x": torch.arange(3)}, [3]))["x"]  # the only rank gets all rows
    tensor([0, 1, 2])
    >>> dist.destroy_process_group()

    Args:
        tree: What to divide. The other ranks need not pass anything.
        src: The global rank that has the tree.
        dim: The batch dim to cut.
        group: The process group, if not the default one.

    Returns:
        A new tree with this rank's rows.
    """
    team, parcels = Team(f"scatter(src={src}, dim={dim!r})", group), {}
    with team.together():
        team.check_rank(src)
        if team.rank == src:
            require_tree(tree, team.call)
            assert tree is not None
            shares = tree.split(share_sizes(tree.size(dim), len(team.ranks)), dim)
            parcels = {rank: _encoded(team, share) for rank, share in zip(team.ranks, shares, strict=True)}
    mine = parcels.pop(src, None) or _transfer(team, None, functools.partial(dist.recv, src=src, group=group))
    for rank, parcel in parcels.items():
        _transfer(team, parcel, functools.partial(dist.send, dst=rank, group=group))
    with team.together():
        return decode(mine, _classes(tree))


def all_gather(tree: T, *, dim: int | str = 0, group: dist.ProcessGroup | None = None) -> T:
    """`tdfunc.cat` of every rank's tree, in the order of the ranks, on every rank.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> all_gather(tdfunc.freeze({"rank": [dist.get_rank()]}, [1]))["rank"]
    tensor([0])
    >>> dist.destroy_process_group()

    Args:
        tree: This rank's rows, of which there may be any number. Keys, feature shapes and dtypes must agree.
        dim: The batch dim to join. To stack along a new one, pass `tree.unsqueeze(0)`.
        group: The process group, if not the default one.

    Returns:
        A new tree with the rows of all ranks.
    """
    team = Team(f"all_gather(dim={dim!r})", group)
    with team.together() as notes:
        mine = _encoded(team, tree)
        tree.size(dim)
        notes.mine = mine.header
    parcels = [Parcel(header, {}) for header in notes.all]
    lengths = [{name: length for name, _, length in layout(header)} for header in notes.all]
    for name, kind in {name: kind for header in notes.all for name, kind, _ in layout(header)}.items():
        data = mine.buffers.get(name, torch.empty(0, dtype=torch.uint8, device=team.carrier(kind)))
        for parcel, part in zip(parcels, team.gather(data, [own.get(name, 0) for own in lengths], kind), strict=True):
            parcel.buffers[name] = part
    with team.together():
        classes = _classes(tree)
        trees = [decode(parcel, classes) for parcel in parcels]
        _check_dtypes(team, trees)
        if tree._frozen != trees[0]._frozen:  # `cat` gives the result the first tree's type
            trees[0] = trees[0]._recast(tree._plain())
        try:
            return cat_nodes(trees, dim)
        except MismatchError as error:
            raise type(error)(f"{team.call}, where tree i is that of the group's rank i: {error}") from None


def _check_dtypes(team: Team, trees: list[Node]) -> None:
    """Refuse dtypes that differ between ranks, which `cat` would silently promote."""
    dtypes = [{show(path): str(x.dtype) for path, x in walk(tree) if isinstance(x, Tensor)} for tree in trees]
    known = {place: dtype for own in reversed(dtypes) for place, dtype in own.items()}
    team.compare([known | own for own in dtypes], "Convert the leaf to one dtype on all ranks.")


def send(tree: Tree, dst: int, *, group: dist.ProcessGroup | None = None) -> None:
    """Send a tree to a rank that calls `recv`. It returns once that rank has the tree.

    >>> def on_rank_0():
    ...     send(tdfunc.freeze({"reward": [1.0, 0.0]}, [2]), dst=1)

    Args:
        tree: What to send.
        dst: The global rank that receives it.
        group: The process group, if not the default one. Its other ranks take no part.
    """
    pair = Pair(f"send/recv from rank {dist.get_rank()} to rank {dst}", group, dst)
    with pair.together():
        parcel = _encoded(pair, tree)
    _transfer(pair, parcel, functools.partial(dist.send, dst=dst, group=group))
    with pair.together():
        pass  # hear whether the peer could rebuild the tree


def recv(src: int, *, group: dist.ProcessGroup | None = None) -> Tree:
    """The tree that another rank passes to `send`. No template is needed.

    >>> def on_rank_1():
    ...     return recv(src=0)["reward"].sum()

    Args:
        src: The global rank that sends it.
        group: The process group, if not the default one. Its other ranks take no part.

    Returns:
        A new tree of the type that was sent.
    """
    pair = Pair(f"send/recv from rank {src} to rank {dist.get_rank()}", group, src)
    with pair.together():
        pass  # hear whether the peer could send the tree
    parcel = _transfer(pair, None, functools.partial(dist.recv, src=src, group=group))
    with pair.together():
        return decode(parcel)


# Reducing a tree across ranks.

V = TypeVar("V")
F = TypeVar("F")
_untraced: Callable[[F], F] = torch.compiler.disable  # with a type, so that signatures survive it

_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_REAL, _WHOLE = tuple(_OPS), ("sum", "prod", "min", "max")
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
#: For each dtype, one that gloo and NCCL both reduce, and the operations whose results fit back into the first.
_RULES: dict[torch.dtype, tuple[torch.dtype, tuple[str, ...]]] = {
    **{dtype: (dtype, _REAL) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)},
    **{dtype: (dtype, _WHOLE) for dtype in (torch.int64, torch.int32, torch.int8, torch.uint8)},
    **{dtype: (dtype, ("sum", "mean")) for dtype in (torch.complex128, torch.complex64)},
    **dict.fromkeys(_FLOAT8, (torch.float32, _REAL)),
    **dict.fromkeys((torch.int16, torch.uint16, torch.uint32), (torch.int64, _WHOLE)),
    torch.uint64: (torch.int64, ("sum", "prod")),
    torch.complex32: (torch.complex64, ("sum", "mean")),
    torch.bool: (torch.uint8, ("min", "max")),
}


def _describe(op: str, leaf: Any) -> str:
    if type(leaf) is not Tensor:
        if is_passed_over(leaf):
            return f"Python values with the digest {fingerprint(leaf)}"
        if isinstance(leaf, Ragged) or is_jagged(leaf):
            raise TypeError("ragged rows cannot be reduced across ranks. Use to_padded_tensor(), or exclude this key.")
    check_dense(leaf)
    return _describe_tensor(op, leaf.dtype, leaf.shape, leaf.device)


@functools.lru_cache(maxsize=4096)
def _describe_tensor(op: str, dtype: torch.dtype, shape: torch.Size, device: torch.device) -> str:
    if dtype not in _RULES or op not in _RULES[dtype][1]:
        raise TypeError(f"a {dtype} leaf cannot hold its {op} over ranks. Convert it first, or exclude this key.")
    return f"{dtype}{list(shape)} on {device.type}"


def _packing(tree: Node, op: str) -> str | None:
    """A text that is equal on ranks whose packed buffers pair up, or `None` if the leaves must be read one by one."""
    text = packing_text(tree)
    if text is None or any(
        x.is_meta or x.dtype not in _RULES or op not in _RULES[x.dtype][1] for x in parts_of(tree).values()
    ):
        return None
    return text


def _refuse_number(leaf: object) -> None:
    if isinstance(leaf, numbers.Number):
        raise TypeError(f"all_reduce would pass over the Python number {leaf}. Make it a tensor, or use tdfunc.freeze.")


def _reduce(team: Team, xs: list[Tensor], op: str) -> list[Tensor]:
    """Reduce tensors of one dtype and kind of device, in one message."""
    dtype, kind = xs[0].dtype, xs[0].device.type
    wide = torch.float32 if (dtype, op) == (torch.float16, "mean") else _RULES[dtype][0]  # the sum may overflow
    carrier = team.carrier(kind)
    with torch.no_grad():
        flat = torch.cat([x.flatten() if x.device == carrier else x.to(carrier).flatten() for x in xs]).to(wide)
    dist.all_reduce(flat, getattr(dist.ReduceOp, _OPS[op]), team.group)
    flat = (flat.div_(len(team.ranks)) if op == "mean" else flat).to(kind, dtype)
    pieces = cut(flat, [x.numel() for x in xs]) if len(xs) > 1 else [flat]
    pieces = [piece if x.ndim == 1 else piece.view_as(x) for x, piece in zip(xs, pieces, strict=True)]
    return pieces if kind == "cpu" else [piece.to(x.device) for x, piece in zip(xs, pieces, strict=True)]


@_untraced
def all_reduce(
    tree: V, op: Literal["sum", "mean", "prod", "min", "max"] = "sum", *, group: dist.ProcessGroup | None = None
) -> V:
    """Combine the ranks' trees element by element, and give every rank the result.

    Leaves pair by key and keep their dtypes. Constants and columns must be equal on all ranks, and pass through.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> all_reduce(tdfunc.freeze({"loss": 0.25}), "mean")["loss"]
    tensor(0.2500)
    >>> dist.destroy_process_group()

    Args:
        tree: This rank's part: a tree or any other pytree. Keys, batch sizes, shapes and dtypes must agree between
            ranks.
        op: How to combine. Integers have no `"mean"`. Booleans have only `"min"` (all) and `"max"` (any), and complex
            numbers only `"sum"` and `"mean"`.
        group: The process group, if not the default one.

    Returns:
        New tensors in the structure of `tree`. A packed tree stays packed.
    """
    team, describe = Team(f"all_reduce(op={op!r})", group), functools.partial(_describe, op)
    with team.together() as notes:
        node, restore = open_pytree(tree, "all_reduce")
        map_structure(_refuse_number, tree)
        if not isinstance(op, str) or op not in _OPS:
            raise ValueError(f"all_reduce: op is one of {list(_OPS)}, not {op!r}.")
        notes.mine = _packing(node, op) or outline(node, describe)
    if any(isinstance(note, str) for note in notes.all):
        if all(note == notes.mine for note in notes.all):
            return restore(node._map(lambda buffer: _reduce(team, [buffer], op)[0]))
        with team.together() as notes:  # they are packed differently, and may still pair up by key
            notes.mine = outline(node, describe)
    team.compare(notes.all, "Make the trees alike on all ranks, or exclude this key.")

    leaves: dict[Path, Any] = dict(walk(node))
    groups: dict[tuple[torch.dtype, str], list[Path]] = {}
    for path in sorted(leaves):
        if isinstance(leaf := leaves[path], Tensor):
            groups.setdefault((leaf.dtype, "cpu" if leaf.is_cpu else leaf.device.type), []).append(path)
        else:
            leaves[path] = leaf._map(lambda x: x)
    for paths in groups.values():
        leaves.update(zip(paths, _reduce(team, [leaves[path] for path in paths], op), strict=True))
    return restore(refill(node, leaves))
