"""Reducing a tree across ranks."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.packed import parts_of
from tdfunc.core.packing_text import packing_text
from tdfunc.core.traverse import walk
from tdfunc.distributed.outline import open_pytree, outline, refill
from tdfunc.distributed.team import Team
from tdfunc.distributed.wire import check_dense, cut, fingerprint
from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged, is_jagged
from tdfunc.transforms.structure import map_structure

T = TypeVar("T")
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
        if isinstance(leaf, (Constant, Column)):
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
    tree: T, op: Literal["sum", "mean", "prod", "min", "max"] = "sum", *, group: dist.ProcessGroup | None = None
) -> T:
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
