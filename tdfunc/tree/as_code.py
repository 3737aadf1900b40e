"""Trees and tensors as Python expressions that rebuild them exactly, which is how a failing example is printed."""

import collections
import math
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.node import Node, sequence_kind
from tdfunc.core.packed import is_packed
from tdfunc.core.traverse import batch_of, entries_of, walk
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.flat_rows import flat_kind
from tdfunc.leaves.ragged import Ragged

#: A longer tensor is written as one value and its exceptions, if most of it has that value. A tree with more
#: characters gets a line for each key.
_LONG = 64
#: A long tensor that repeats up to this many values is written as those.
MAX_PERIOD = 32
_LITERALS = {type(None), bool, int, float, complex, str, bytes}


def _literal(value: Any, is_single: bool = False) -> str:
    """Nested lists of plain values. A float32 gets only the digits that it needs."""
    if isinstance(value, list):
        return f"[{', '.join([_literal(item, is_single) for item in value])}]"
    if isinstance(value, complex):
        return f"complex({_literal(value.real, is_single)}, {_literal(value.imag, is_single)})"
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return str(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    short = float(str(np.float32(value))) if is_single else value
    return repr(short if is_single and np.float32(short) == value else value)


def _period(x: Tensor) -> int | None:
    """After how many elements a tensor repeats itself bit for bit, if it soon does."""
    bits = x.resolve_conj().resolve_neg().contiguous().view(-1, 1).view(torch.uint8)
    return next((n for n in range(1, MAX_PERIOD + 1) if torch.equal(bits[n:], bits[:-n])), None)


def _tensor(x: Tensor) -> str:
    is_implied = x.dtype in (torch.int64, torch.bool) or x.dtype == torch.float32 == torch.get_default_dtype()
    options = "" if is_implied and x.numel() and not x.is_meta else f", dtype={x.dtype}"
    options += "" if x.is_cpu else f", device={str(x.device)!r}"
    options += ", requires_grad=True" if x.requires_grad else ""
    if not x.numel() or x.is_meta:
        return f"torch.empty({tuple(x.shape)}{options})"
    is_single = x.dtype in (torch.float32, torch.complex64)
    if x.numel() > _LONG and not x.requires_grad and (period := _period(x)):
        if period == 1:
            return f"torch.full({tuple(x.shape)}, {_literal(x.flatten()[0].item(), is_single)}{options})"
        run = _tensor(x.flatten()[:period])
        return f"{run}.repeat({-(-x.numel() // period)})[:{x.numel()}].view({tuple(x.shape)})"
    if x.numel() > _LONG and x.dtype in (torch.float32, torch.float64, torch.int64) and not x.requires_grad:
        texts = [_literal(number, is_single) for number in x.flatten().tolist()]
        ((usual, count),) = collections.Counter(texts).most_common(1)
        if 2 * count > len(texts):
            places = [i for i, text in enumerate(texts) if text != usual]
            others = f"torch.tensor([{', '.join([texts[i] for i in places])}]{options})"
            where = f"torch.tensor({places}{'' if x.is_cpu else f', device={str(x.device)!r}'})"
            return f"torch.full({tuple(x.shape)}, {usual}{options}).put_({where}, {others})"
    return f"torch.tensor({_literal(x.tolist(), is_single)}{options})"


def _ragged(leaf: Ragged) -> str:
    rows, batch = f"tdfunc.ragged([{', '.join(map(_tensor, leaf._rows()))}])", list(leaf.batch_size)
    return rows if len(batch) == 1 else f"tdfunc.freeze({{'': {rows}}}, [{math.prod(batch)}]).reshape({batch})['']"


def _node(node: Any, parent: Node | None) -> str:
    batch, entries = batch_of(node), entries_of(node)
    if parent is None and not batch and any([isinstance(e, Column) and not e.shape for _, e in walk(node)]):
        return f"{_node(node.unsqueeze(0), None)}[0]"  # only a row of a larger tree has such a column
    codes = {key: as_code(entry, node) for key, entry in entries.items()}
    items = f"{{{', '.join([f'{key!r}: {code}' for key, code in codes.items()])}}}"
    if parent is None and len(items) > _LONG:
        items = "{\n" + "".join([f"    {key!r}: {code},\n" for key, code in codes.items()]) + "}"
    is_plain = isinstance(node, node._plain())
    if parent is not None and batch == batch_of(parent) and is_plain and not is_packed(node):
        if sequence_kind(node) is None:
            return items
        is_whole = list(entries) == list(map(str, range(len(entries))))
        if sequence_kind(node) is tuple and is_whole and isinstance(entries.get("0"), Tensor):
            return f"({', '.join(codes.values())},)"
    if sequence_kind(node) is not None:
        return _pickled(node)
    names = f", names={list(node.names)}" if any(node.names) else ""
    device = "" if node.device is None else f", device={str(node.device)!r}"
    code = f"tdfunc.{'freeze' if node._frozen else 'TensorDict'}({items}, {list(batch)}{names}{device})"
    code = code if is_plain else f"{type(node).__name__}.from_tensordict({code})"
    return f"tdfunc.pack({code})" if is_packed(node) else code


def _pickled(value: object) -> str:
    return f"__import__('pickle').loads({pickle.dumps(value)!r})"


def as_code(value: Any, parent: Node | None = None) -> str:
    """An expression for a tree, or an entry of `parent`. It needs `torch`, `tdfunc` and the classes of any records.

    What no public function can make from literals, such as a column of times, is written as a pickle.
    """
    if isinstance(value, Node):
        return _node(value, parent)
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        return _tensor(value)
    if isinstance(value, UnbatchedTensor):
        return f"tdfunc.UnbatchedTensor({as_code(value.data)})"
    if isinstance(value, Constant) and type(value.data) in _LITERALS:
        is_bare = type(value) is Constant and isinstance(value.data, str)
        return repr(value.data) if is_bare else f"tdfunc.{type(value).__name__}({_literal(value.data)})"
    if type(value) is Column and value.shape and set(map(type, value._flat())) <= _LITERALS:
        return f"tdfunc.column({_literal(value.tolist())}{f', {list(value.shape)}' if value.shape[1:] else ''})"
    if isinstance(value, Ragged) and not value._jagged and value.batch_size.numel() and flat_kind(value, exact=True):
        return _ragged(value)
    return _pickled(value)
