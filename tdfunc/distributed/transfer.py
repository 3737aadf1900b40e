"""Moving trees between ranks."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tdfunc.core.construct import require_tree
from tdfunc.core.join import cat_nodes
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.distributed.team import Pair, Team
from tdfunc.distributed.wire import Parcel, decode, encode, layout
from tdfunc.errors import MismatchError, show
from tdfunc.mutable.builder import classes_in
from tdfunc.tree.base import Tree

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
            each, extra = divmod(tree.size(dim), len(team.ranks))
            shares = tree.split([each + (i < extra) for i in range(len(team.ranks))], dim)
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
