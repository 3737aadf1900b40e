"""Giving trees the same keys before they are paired, for the options `default` and `pad`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.traverse import with_entries
from tdfunc.leaves.base import Entry, move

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
