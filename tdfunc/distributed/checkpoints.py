"""Saving and restoring trees with `torch.distributed.checkpoint`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.distributed.collectives import all_gather
from tdfunc.distributed.team import Alone, Team
from tdfunc.distributed.wire import check_dense, fingerprint, open_pytree, outline, refill
from tdfunc.errors import KeyMismatchError, MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.ragged import is_jagged
from tdfunc.tree.base import Tree
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.tree.pytrees import PyTree
from tdfunc.typing import FilePath

# Planners that tell `torch.distributed.checkpoint` which rows of a longer tensor a rank's plain tensor is.


class RowRange(NamedTuple):
    """This rank has the rows from `start`, of `total` on all ranks."""

    start: int
    total: int

    def chunk(self, x: torch.Tensor) -> dcp.ChunkStorageMetadata:
        """Where `x` lies in the whole."""
        return dcp.ChunkStorageMetadata(torch.Size([self.start] + [0] * (x.ndim - 1)), x.shape)

    def whole(self, x: torch.Tensor) -> torch.Size:
        """The shape of the whole."""
        return torch.Size([self.total, *x.shape[1:]])


class RowSaver(dcp.DefaultSavePlanner):
    """Writes the tensors named in `rows` as shards. By default they would count as copies, and only one be kept."""

    def __init__(self, rows: Mapping[str, RowRange]) -> None:
        super().__init__()
        self.rows = rows

    def create_local_plan(self) -> dcp.SavePlan:
        plan, items = super().create_local_plan(), []
        for item in plan.items:
            if (key := item.index.fqn) in self.rows and item.tensor_data:
                x, rows = self.state_dict[key], self.rows[key]
                if rows.total and not len(x):  # it would stand in for the next rank's, which starts at the same row
                    continue
                data = dataclasses.replace(item.tensor_data, chunk=rows.chunk(x), size=rows.whole(x))
                item = dcp.WriteItem(MetadataIndex(key, data.chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            items.append(item)
        return dataclasses.replace(plan, items=items)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.state_dict[index.fqn] if index.fqn in self.rows else super().lookup_object(index)


class RowLoader(dcp.DefaultLoadPlanner):
    """Reads only this rank's part of the tensors named in `rows`."""

    def __init__(self, rows: Mapping[str, RowRange]) -> None:
        super().__init__()
        self.rows = rows

    def create_local_plan(self) -> dcp.LoadPlan:
        state, saved = self.state_dict, self.metadata.state_dict_metadata  # type: ignore[union-attr]
        whole = {key: value for key, value in state.items() if key not in self.rows}
        items = dcp.default_planner.create_default_local_load_plan(whole, self.metadata).items  # type: ignore[arg-type]
        for key, rows in self.rows.items():
            if state[key].numel():
                items += create_read_items_for_chunk_list(key, saved[key], [rows.chunk(state[key])])  # type: ignore[arg-type]
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn] if index.fqn in self.rows else super().lookup_tensor(index)


# Saving and restoring trees with `torch.distributed.checkpoint`. The tensor at `("a", "b")` of the tree `"name"` is
# stored as `"name.a.b"`. A tree's other leaves are stored together, with the rows of all ranks, as `"name:values"`.

T = TypeVar("T")


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not is_jagged(leaf)


def _without_tensors(node: Node) -> FrozenTensorDict:
    """The tree without its tensors."""
    data = {
        k: _without_tensors(v) if isinstance(v, Node) else v for k, v in entries_of(node).items() if not _is_tensor(v)
    }
    return FrozenTensorDict._make(data, batch_of(node))


def _describe(leaf: Any, sharded: bool, by_value: bool) -> str:
    if isinstance(leaf, DTensor):
        if sharded:
            raise TypeError("a DTensor knows how it is divided. Leave its tree out of `sharded`.")
        return f"a DTensor of {leaf.dtype}{list(leaf.shape)}"
    text = "Python values or ragged rows"
    if _is_tensor(leaf):
        check_dense(leaf)
        text = f"{leaf.dtype}{' rows of shape ' if sharded else ''}{list(leaf.shape[sharded:])}"
    return f"{text} with the digest {fingerprint(leaf)}" if by_value and not sharded else text


class _CheckedTrees:
    """The trees of one call, checked against those of the other ranks.

    Attributes:
        trees: What was given under each name, as a tree.
        restore: For each name, the function that turns such a tree back into the structure that was given.
        tensors: The path, from the tree's name on, and the tensor for each key of the checkpoint.
        shares: This rank's rows of each sharded tree.
        rows: The same, for each key of the checkpoint.
    """

    def __init__(self, verb: str, trees: Mapping[str, PyTree], path: Any, sharded: Collection[str], group: Any) -> None:
        call, saving = f"{verb}({str(path)!r}, sharded={sorted(sharded)})", verb == "save_checkpoint"
        self.team = team = Team(call, group) if dist.is_initialized() else Alone(call)
        self.tensors: dict[str, tuple[Path, Tensor]] = {}
        self.trees: dict[str, Tree] = {}
        self.restore: dict[str, Callable[[Tree], PyTree]] = {}
        with team.together() as notes:
            if isinstance(trees, Node) or not isinstance(trees, Mapping):
                raise TypeError(f'{verb} takes a dict of trees by name, such as {{"params": params}}.')
            if isinstance(sharded, str) or not set(sharded) <= set(trees):
                raise ValueError(f"{verb}: `sharded` is a list of names among {list(trees)}, not {sharded!r}.")
            places: dict[str, str] = {}
            for name, given in trees.items():
                tree, self.restore[name] = open_pytree(given, verb)
                self._add(verb, name, tree)
                cut, by_value = name in sharded, saving and len(team.ranks) > 1
                places |= outline(tree, lambda leaf: _describe(leaf, cut, by_value), cut, (name,))  # noqa: B023
            notes.mine = [places, {name: self.trees[name].size(0) for name in sharded}]
        remedy = "If each rank has rows of its own, name the tree in `sharded`; if not, make the trees alike."
        team.compare([places for places, _ in notes.all], remedy)
        counts = {name: [own[name] for _, own in notes.all] for name in sorted(sharded)}
        self.shares = {name: RowRange(sum(ns[: team.ranks.index(team.rank)]), sum(ns)) for name, ns in counts.items()}
        self.rows = {key: self.shares[at[0]] for key, (at, _) in self.tensors.items() if at[0] in self.shares}

    def _add(self, verb: str, name: str, tree: Tree) -> None:
        self.trees[name] = tree
        if not isinstance(name, str) or "." in name or ":" in name:
            raise ValueError(f"{verb}: a tree's name is a string without '.' or ':', not {name!r}.")
        for path, leaf in walk(tree, (name,)):
            if _is_tensor(leaf) and self.tensors.setdefault(".".join(path), (path, leaf))[0] != path:
                raise KeyMismatchError(f"{verb}: {show(path)} and another key join to one name. Rename one of them.")

    def expect(self, saved: dcp.Metadata) -> None:
        """Add the tensors that only the checkpoint has, and refuse those that differ. torch would cast them."""
        stored = {k: v for k, v in saved.state_dict_metadata.items() if isinstance(v, dcp.TensorStorageMetadata)}
        for key, item in stored.items():
            path = (saved.planner_data or {}).get(key, (key,))
            if path[0] in self.trees and key not in self.tensors:
                tree, shape = self.trees[path[0]], item.size
                if path[0] in self.shares:
                    self.rows[key], shape = self.shares[path[0]], torch.Size([len(tree), *shape[1:]])
                device = next((x.device for _, x in walk(tree) if _is_tensor(x)), tree.device)
                self.tensors[key] = path, torch.empty(shape, dtype=item.properties.dtype, device=device)
        for key, (path, x) in self.tensors.items():
            have = f"{stored[key].properties.dtype}{list(stored[key].size)}" if key in stored else None
            _check(path, have, f"{x.dtype}{list(self.rows[key].whole(x) if key in self.rows else x.shape)}")


def _check(path: Path, stored: str | None, wanted: str) -> None:
    if stored != wanted:
        raise (MismatchError if stored else KeyMismatchError)(
            f"load_checkpoint: at {show(path)} the checkpoint has {stored or 'nothing of the kind'}, but `like` asks "
            f"for {wanted}. Pass trees like the saved ones, and name in `sharded` those of which each rank takes some "
            "rows."
        )


def _restore(name: str, like: Tree, leaves: dict[Path, Any], values: Tree, share: RowRange | None) -> Tree:
    """A tree like `like`, of this rank's tensors `leaves` and its part of `values`."""
    stored, text = dict(walk(values, (name,))), "Python values or ragged rows for the batch size {}"
    batch = [share.total, *like.batch_size[1:]] if share else list(like.batch_size)
    for path in [*dict(walk(_without_tensors(like), (name,))), *stored]:
        _check(path, text.format(list(values.batch_size)) if path in stored else None, text.format(batch))
    leaves.update(walk(values.narrow(0, share.start, len(like)) if share and stored else values))
    own = dict(walk(like))
    extra = {path: leaf for path, leaf in leaves.items() if path not in own}
    return refill(like, leaves).update(extra) if extra else refill(like, leaves)


def save_checkpoint(
    trees: Mapping[str, PyTree],
    path: FilePath,
    *,
    sharded: Collection[str] = (),
    group: dist.ProcessGroup | None = None,
) -> None:
    """Write trees to a folder in the format of `torch.distributed.checkpoint`. It works without a process group too.

    A tree that is not named in `sharded` is written once, so it must be equal on all ranks, DTensor leaves aside. If
    it is not, every rank raises and nothing is written.

    >>> members = tdfunc.freeze({"weight": [1.0, 2.0]}, [2])
    >>> save_checkpoint({"members": members}, "step-1", sharded=["members"])
    >>> load_checkpoint("step-1", {"members": members * 0})["members"]["weight"]
    tensor([1., 2.])

    Args:
        trees: The trees, tensors or other pytrees by name, such as `{"params": params, "key": key}`.
        path: A folder that all ranks see. Overwriting is not atomic, so use a new one each time.
        sharded: The names of the trees of which each rank has some rows of the first batch dim, as `scatter` leaves
            them. They are stored as `all_gather` would join them, though each rank writes only its own tensors.
        group: The process group, if not the default one.
    """
    checked = _CheckedTrees("save_checkpoint", trees, path, sharded, group)
    state: dict[str, Any] = {}
    for (*branch, last), x in checked.tensors.values():  # nested, so that the checkpoint records the paths
        functools.reduce(lambda level, key: level.setdefault(key, {}), branch, state)[last] = x.detach()
    for name in sorted(trees):
        if walk(values := _without_tensors(checked.trees[name])):
            gathers = name in sharded and len(checked.team.ranks) > 1
            state[f"{name}:values"] = (all_gather(values, group=group) if gathers else values,)  # a tuple stays whole
    dcp.save(state, checkpoint_id=path, planner=RowSaver(checked.rows), process_group=group)


def load_checkpoint(
    path: FilePath,
    like: Mapping[str, T],
    *,
    sharded: Collection[str] = (),
    group: dist.ProcessGroup | None = None,
) -> dict[str, T]:
    """New trees with the contents that `save_checkpoint` wrote, on any number of ranks or without a process group.

    Load only checkpoints that you trust: torch's format has pickles in it.

    >>> save_checkpoint({"params": tdfunc.freeze({"weight": [1.0, 2.0]})}, "step-1")
    >>> load_checkpoint("step-1", {"params": tdfunc.freeze({"weight": torch.zeros(2)})})["params"]["weight"]
    tensor([1., 2.])

    Args:
        path: The folder.
        like: For each name to load, a tree with the saved keys, shapes and dtypes. It gives the result its type,
            batch sizes, devices and DTensor placements, and is not written. Keys that only the checkpoint has are
            restored too, since an optimizer's state can gain some.
        sharded: The names of the trees of which each rank takes as many rows as it has in `like`, in the order of the
            ranks. It does not matter how they were divided when they were saved.
        group: The process group, if not the default one.

    Returns:
        A new tree for each name in `like`.
    """
    checked = _CheckedTrees("load_checkpoint", like, path, sharded, group)
    with checked.team.together():
        saved = dcp.FileSystemReader(path).read_metadata()
        checked.expect(saved)
        state: dict[str, Any] = {key: torch.empty_like(x) for key, (_, x) in checked.tensors.items()}
        state |= {key: None for name in like if (key := f"{name}:values") in saved.state_dict_metadata}
    dcp.load(state, checkpoint_id=path, planner=RowLoader(checked.rows), process_group=group)
    with checked.team.together():
        trees = {}
        for name, tree in checked.trees.items():
            leaves = {at[1:]: state[key] for key, (at, _) in checked.tensors.items() if at[0] == name}
            (values,) = state.get(f"{name}:values", [FrozenTensorDict()])
            trees[name] = checked.restore[name](_restore(name, tree, leaves, values, checked.shares.get(name)))
        return trees
