"""Saving and restoring trees with `torch.distributed.checkpoint`."""

import contextlib
import dataclasses
import datetime
import decimal
import functools
import hashlib
import io
import os
import pickle
import pkgutil
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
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
from tdfunc.distributed.team import Team, team_or_alone
from tdfunc.distributed.wire import check_dense, fingerprint, open_pytree, outline, refill
from tdfunc.errors import KeyMismatchError, MismatchError, StoreError, show
from tdfunc.keys import Path
from tdfunc.leaves.ragged import is_jagged
from tdfunc.storage.files import absolute, locked, replacing, sync_folder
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
    """Reads only this rank's part of the tensors named in `rows`, and keeps other values pickled in `pickles`."""

    def __init__(self, rows: Mapping[str, RowRange]) -> None:
        super().__init__()
        self.rows = rows
        self.pickles: dict[str, io.BytesIO] = {}

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.pickles[read_item.dest_index.fqn] = value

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


# The files. A save writes its shards into a new folder inside the checkpoint, and then replaces the one file that names
# them. So the checkpoint is always whole, and torch's own tools read it.

_METADATA = ".metadata"
#: A folder of shards, or a shard where torch itself puts it.
_SHARDS = re.compile(r"shards-[0-9a-f]{16}|__[0-9]+_[0-9]+\.distcp")
#: What torch's metadata is made of, beside dtypes, paths and the classes of its module `metadata`.
_METADATA_PARTS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):  # where it was first written
            return lambda *parts: os.path.join(*parts or ".")
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        is_metadata = (
            module == dcp.Metadata.__module__ and getattr(vars(dcp.metadata).get(name), "__module__", 0) == module
        )
        if not is_metadata and (module, name) not in _METADATA_PARTS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run any code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Reads the metadata once, and unpickles nothing else with it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        with open(path := os.path.join(folder, _METADATA), "rb") as file:
            pickled = file.read()
        try:
            self.saved: dcp.Metadata = _MetadataUnpickler(io.BytesIO(pickled)).load()
            if not isinstance(self.saved, dcp.Metadata):
                raise TypeError(f"it holds a {type(self.saved).__name__}")
        except Exception as error:
            raise StoreError(f"{path} is not the metadata of a checkpoint: {error}.") from error
        self.saved.storage_meta = dcp.metadata.StorageMeta(load_id=self.load_id)
        self.digest = hashlib.sha256(pickled).hexdigest()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.saved


@functools.cache
def _harmless_globals() -> list[Any]:
    """What jagged tensors and everyday values are pickled with, where `torch.load(weights_only=True)` may lack it."""
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged, device="cpu")
    now = datetime.datetime.now(datetime.UTC)
    torch.save([jagged, now, now.date(), now.time(), decimal.Decimal(1)], sample := io.BytesIO())
    sample.seek(0)
    return [bytes, *map(pkgutil.resolve_name, torch.serialization.get_unsafe_globals_in_checkpoint(sample))]


def _unpickled_values(name: str, pickled: io.BytesIO, allow_pickle: bool) -> Tree:
    added = [cls for cls in _harmless_globals() if cls not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(added):
            return torch.load(pickled, weights_only=not allow_pickle)[0]
    except pickle.UnpicklingError as error:
        raise StoreError(
            f"load_checkpoint: {name!r} holds Python objects, and unpickling those can run any code. If you trust the "
            "checkpoint, pass allow_pickle=True."
        ) from error


def _publish_shards(folder: str, shards: str) -> None:
    """Make the checkpoint in the inner folder `shards` that of `folder`."""
    saved = _Reader(inner := os.path.join(folder, shards)).saved
    for place in {id(place): place for place in saved.storage_data.values()}.values():
        place.relative_path = f"{shards}/{place.relative_path}"
    os.unlink(os.path.join(inner, _METADATA))
    sync_folder(inner)
    sync_folder(folder)
    with replacing(os.path.join(folder, _METADATA)) as draft, open(draft, "wb") as file:
        pickle.dump(saved, file)


def _discard_unused_shards(folder: str, own: str) -> None:
    """If the metadata cannot be read, any shards but our `own` may be all that is left of a checkpoint."""
    unused = {own}
    with contextlib.suppress(OSError, StoreError):
        used = {place.relative_path.partition("/")[0] for place in _Reader(folder).saved.storage_data.values()}
        unused = set(filter(_SHARDS.fullmatch, os.listdir(folder))) - used
    for name in unused:
        with contextlib.suppress(OSError):
            (shutil.rmtree if name.startswith("shards") else os.unlink)(os.path.join(folder, name))


@contextlib.contextmanager
def _new_shards(team: Team, path: FilePath) -> Iterator[str]:
    """The folder into which all ranks write. It becomes the checkpoint at `path` if the block succeeds."""
    is_first = team.rank == team.ranks[0]
    with contextlib.ExitStack() as stack:
        with team.together() as notes:
            folder, notes.mine = absolute(path), f"shards-{secrets.token_hex(8)}"
            if is_first:
                os.makedirs(folder, exist_ok=True)
                stack.enter_context(locked(os.path.join(folder, "tdfunc.lock")))
                stack.callback(_discard_unused_shards, folder, notes.mine)
        yield os.path.join(folder, notes.all[0])
        with team.together():
            if is_first:
                _publish_shards(folder, notes.mine)
                stack.close()


@contextlib.contextmanager
def _calling_torch() -> Iterator[None]:
    """torch warns if there is no process group, and wraps the ranks' errors in one that is no `Exception`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error


# The trees. The tensor at `("a", "b")` of the tree `"name"` is stored as `"name.a.b"`. A tree's other leaves
# are stored together, with the rows of all ranks, as `"name:values"`.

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
        self.team = team = team_or_alone(call, group)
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
        path: A folder that all ranks see. Until the new checkpoint is complete, it keeps the one that it had.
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
    with _new_shards(checked.team, path) as shards, _calling_torch():
        dcp.save(state, checkpoint_id=shards, planner=RowSaver(checked.rows), process_group=group)


def load_checkpoint(
    path: FilePath,
    like: Mapping[str, T],
    *,
    sharded: Collection[str] = (),
    group: dist.ProcessGroup | None = None,
    allow_pickle: bool = False,
) -> dict[str, T]:
    """New trees with the contents that `save_checkpoint` wrote, on any number of ranks or without a process group.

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
        allow_pickle: Read constants and columns that hold objects of any class, which can run any code.

    Returns:
        A new tree for each name in `like`.
    """
    checked = _CheckedTrees("load_checkpoint", like, path, sharded, group)
    with checked.team.together() as notes:
        reader = _Reader(absolute(path))
        saved, notes.mine = reader.saved, {"the metadata": reader.digest}
        checked.expect(saved)
        state: dict[str, Any] = {key: torch.empty_like(x) for key, (_, x) in checked.tensors.items()}
        state |= {key: None for name in like if (key := f"{name}:values") in saved.state_dict_metadata}
    checked.team.compare(notes.all, "Give all ranks one folder, and load it when nobody is saving there.")
    with _calling_torch():
        dcp.load(state, storage_reader=reader, planner=(planner := RowLoader(checked.rows)), process_group=group)
    with checked.team.together():
        trees = {}
        for name, tree in checked.trees.items():
            leaves = {at[1:]: state[key] for key, (at, _) in checked.tensors.items() if at[0] == name}
            pickled = planner.pickles.get(f"{name}:values")
            values = FrozenTensorDict() if pickled is None else _unpickled_values(name, pickled, allow_pickle)
            trees[name] = checked.restore[name](_restore(name, tree, leaves, values, checked.shares.get(name)))
        return trees
