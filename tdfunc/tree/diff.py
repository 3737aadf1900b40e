"""Telling how two trees differ."""

import html
import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.contents import fields_of, is_record
from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.keys import NestedKey, Path, as_path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, UnbatchedTensor, same_value
from tdfunc.leaves.entry import Entry
from tdfunc.leaves.ragged import Ragged, is_jagged, jagged_to_ragged
from tdfunc.tree.display import MAX_LINES, leaf_kind, show_key
from tdfunc.tree.frozen import freeze
from tdfunc.tree.pytrees import PyTree, as_tree, leaves_of, map_structure

#: Tensors are compared in pieces of about this many elements, so that mapped stores need little memory.
_PIECE = 1 << 20


class Differences(Mapping[Path, str]):
    """What `tdfunc.diff` returns: a description for each path that differs. It prints as a table."""

    def __init__(self, found: dict[Path, str]) -> None:
        self._found = found

    def __getitem__(self, key: NestedKey) -> str:
        return self._found[key and as_path(key)]  # type: ignore[index]

    def __iter__(self) -> Iterator[Path]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        rows = [
            (".".join([key if key.isdecimal() else show_key(key) for key in path]) or "(root)", text)
            for path, text in itertools.islice(self._found.items(), MAX_LINES)
        ]
        rows += [("...", f"{len(self) - MAX_LINES:,} more")] * (len(self) > MAX_LINES)
        width = max([len(name) for name, _ in rows], default=0)
        return "\n".join([f"{name:<{width}}  {text}" for name, text in rows]) or "no differences"

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre;overflow-x:auto">{html.escape(repr(self))}</pre>'


def diff(a: PyTree, b: PyTree, *, rtol: float = 0.0, atol: float = 0.0) -> Differences:
    """List the paths at which two trees differ, and how.

    >>> before = tdfunc.freeze({"w": [1.0, 2.0], "b": [0.0], "step": 0})
    >>> tdfunc.diff(before, before.exclude("step").update(w=[1.0, 2.5], b=[0.0, 0.0]))
    w     1 of 2 values differ, by up to 0.5 at [1]: 2 and 2.5
    b     shapes [1] and [2]
    step  only in the first

    Args:
        a: A tree, or any other pytree, such as a `state_dict`. Dataclasses, NumPy arrays and tables are opened too.
        b: Another. The order of keys, the classes of the trees and the devices do not count. NaN equals NaN.
        rtol: Pass over differences of up to `atol + rtol * abs(b)`.
        atol: See `rtol`.

    Returns:
        A mapping from paths to descriptions, which is empty for equal trees. The path of the batch size is `()`.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"diff: the tolerances are 0 or more, not rtol={rtol} and atol={atol}.")
    return Differences(dict(_Comparison(rtol, atol).entries((), _as_entry(a), _as_entry(b))))


def _opened(leaf: Any) -> Any:
    """A dataclass, an array or another library's table as a pytree. Other leaves pass."""
    if isinstance(leaf, (Entry, Tensor, type, np.generic)):
        return leaf
    if is_record(leaf):
        return map_structure(_opened, dict(fields_of(leaf)))
    return freeze({"": leaf}, getattr(leaf, "shape", ())[:1])._data[""] if hasattr(leaf, "__array__") else leaf


def _as_entry(value: PyTree) -> Any:
    value = map_structure(_opened, value)
    if leaves_of(value):
        return as_tree(value)[0]
    return as_tree((value, torch.empty(0)))[0]._data["0"]  # `as_tree` needs a tensor, and settings have none


def _kind(entry: Any) -> str:
    if isinstance(entry, (Ragged, Node)) or is_jagged(entry):
        return "a tree" if isinstance(entry, Node) else "ragged rows"
    if isinstance(entry, (Column, Constant)):
        return "a column" if isinstance(entry, Column) else "a constant"
    return "nothing" if entry is None else "a tensor"


def _position(flat: int, shape: tuple[int, ...]) -> str:
    index = [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
    return f" at {index}" if shape else ""


def _show_values(a: object, b: object) -> str:
    """Both values, cut short. Long strings are shown from where they part."""
    if isinstance(a, str) and isinstance(b, str):
        shared = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
        if (start := shared - 4) > 4:
            return f"from character {start} on, {reprlib.repr(a[start:])} and {reprlib.repr(b[start:])}"
    return f"{reprlib.repr(a)} and {reprlib.repr(b)}"


def _nesting_hint(key: str, a: Node, b: Node) -> str:
    """For a key with dots, as in a `state_dict`, that the other tree has as a path."""
    if "." not in key or (key in a._data) == (key in b._data):
        return ""
    entry: Any = b if key in a._data else a
    for part in key.split("."):
        entry = entry._data.get(part) if isinstance(entry, Node) else None
    return "" if entry is None else "; the other has it nested, as unflatten_keys() gives it"


def _pieces(x: Tensor) -> Iterator[Tensor]:
    """The elements of `x` in order, as flat tensors on the CPU."""
    if x.numel() <= _PIECE:
        yield x.flatten().cpu()
    else:
        for part in x.unbind() if x[0].numel() > _PIECE else x.split(_PIECE // x[0].numel()):
            yield from _pieces(part)


def _show_number(x: Tensor) -> str:
    """As few digits as tell this number from its neighbours."""
    value = x.item()
    if not isinstance(value, float):
        return str(value)
    texts = [f"{value:.{digits}g}" for digits in range(6, 18)]
    return next((text for text in texts if x.new_tensor(float(text)).item() == value), texts[0])


class _Comparison:
    """The walk behind `diff`."""

    def __init__(self, rtol: float, atol: float) -> None:
        self.rtol, self.atol = rtol, atol

    def entries(self, path: Path, a: Any, b: Any, lead: int = 0) -> Iterator[tuple[Path, str]]:
        """The differences under `path`. The batch dims of the parents, of which there are `lead`, are told once."""
        if a is None or b is None:
            entry, side = (b, "second") if a is None else (a, "first")
            for below, _ in (walk(entry, path) if isinstance(entry, Node) else []) or [(path, entry)]:
                yield below, f"only in the {side}"
        elif isinstance(a, Node) and isinstance(b, Node):
            if a._batch[lead:] != b._batch[lead:]:
                yield path, f"batch sizes {list(a._batch)} and {list(b._batch)}"
            elif not path and a._names != b._names:
                yield path, f"dim names {list(a._names or ())} and {list(b._names or ())}"
            lead = max(len(a._batch), len(b._batch))
            for key in dict.fromkeys([*a._data, *b._data]):
                for below, text in self.entries((*path, key), a._data.get(key), b._data.get(key), lead):
                    yield below, text + _nesting_hint(key, a, b)
        elif text := self.leaves(a, b):
            yield path, text

    def leaves(self, a: Any, b: Any) -> str:
        """How two leaves differ, or an empty string."""
        a, b = [leaf.data if isinstance(leaf, UnbatchedTensor) else leaf for leaf in (a, b)]
        if _kind(a) != _kind(b):
            return f"{_kind(a)} and {_kind(b)}"
        if a is None or isinstance(a, Node):  # ragged rows may be absent, or trees
            return (
                "; ".join([f"{'.'.join(path)}: {text}" for path, text in self.entries((), a, b)])
                if a is not None
                else ""
            )
        if isinstance(a, Constant):
            return self.values(a.data, b.data)
        a, b = [jagged_to_ragged(leaf, tuple(leaf.shape[:1])) for leaf in (a, b)]
        shapes = [tuple(leaf.shape if isinstance(leaf, Tensor) else leaf.batch_size) for leaf in (a, b)]
        notes = [f"dtypes {leaf_kind(a)} and {leaf_kind(b)}"] if leaf_kind(a) != leaf_kind(b) else []
        if shapes[0] != shapes[1]:
            notes.append(f"shapes {list(shapes[0])} and {list(shapes[1])}")
        else:
            notes.append(self.tensors(a, b) if isinstance(a, Tensor) else self.rows(a, b))
        return "; ".join(filter(None, notes))

    def values(self, a: object, b: object) -> str:
        """How two Python values differ."""
        if isinstance(a, float) and isinstance(b, float):
            is_near = math.isfinite(b) and abs(a - b) <= self.atol + self.rtol * abs(b)
            if is_near or (math.isnan(a) and math.isnan(b)):
                return ""
        return "" if same_value(a, b) else _show_values(a, b)

    def rows(self, a: Any, b: Any) -> str:
        """How two columns, or two ragged leaves, of one batch size differ."""
        if isinstance(a, Column):
            texts = [self.values(x, y) for x, y in zip(a._flat(), b._flat(), strict=True)]
        else:
            texts = [self.leaves(x, y) for x, y in zip(a._rows(), b._rows(), strict=True)]
        found = [i for i, text in enumerate(texts) if text]
        if not found:
            return ""
        return (
            f"{len(found):,} of {len(texts):,} rows differ, first{_position(found[0], a.batch_size)}: {texts[found[0]]}"
        )

    def tensors(self, a: Tensor, b: Tensor) -> str:
        """How the values of two tensors of one shape differ. NaN against a number counts as the largest difference."""
        if a.is_meta or b.is_meta:
            return "" if a.is_meta == b.is_meta else "one is on the meta device, and has no values"
        a, b = a.detach().to_dense(), b.detach().to_dense()
        wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
        are_integers = all([not x.is_floating_point() and not x.is_complex() for x in (a, b)])
        count, start, largest, text = 0, 0, -1.0, ""
        for x, y in zip(_pieces(a), _pieces(b), strict=True):
            start += len(x)
            if x.dtype == y.dtype and torch.equal(x, y):
                continue
            u, v = x.to(wide), y.to(wide)
            gaps = (u - v).abs()
            differs = (u != v) & ~(u.isnan() & v.isnan())
            if are_integers:  # doubles round large ones
                differs, gaps = (
                    differs | (x.long() != y.long()),
                    torch.maximum(gaps, (x.long() - y.long()).double().abs()),
                )
            if self.rtol or self.atol:
                differs &= ~(v.isfinite() & (gaps <= self.atol + self.rtol * v.abs()))
            if differs.any():
                ranks = torch.where(differs, gaps.nan_to_num(math.inf), -1)
                count, i = count + int(differs.sum()), int(ranks.argmax())
                if ranks[i] > largest:
                    largest, sides = float(ranks[i]), f"{_show_number(x[i])} and {_show_number(y[i])}"
                    size = "with a NaN" if gaps[i].isnan() else f"by up to {float(gaps[i]):.3g}"
                    text = f"{size}{_position(start - len(x) + i, a.shape)}: {sides}"
        return f"{count:,} of {a.numel():,} values differ, {text}" if count else ""
