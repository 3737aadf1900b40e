"""Lining operands up: batch dims broadcast with batch dims, and features with features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.rows import expand_to
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError, warn
from tdfunc.leaves.base import Placed, inserted, with_ndim
from tdfunc.typing import Shape


def _lead(operand: Any) -> Shape | None:
    if isinstance(operand, Node):
        return operand._batch
    return tuple(operand.shape) if isinstance(operand, Tensor) and operand.ndim else None


def warn_of_outer_product(operands: Sequence[Any]) -> None:
    """Trees whose leaves have equal shapes are meant to pair element by element, but batch sizes that differ do not."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    others = [node for node in nodes if len(node._batch) != len(nodes[0]._batch)]
    if not others or torch.compiler.is_compiling():
        return
    a, b = nodes[0], others[0]
    shapes = [{path: x.shape for path, x in walk(node) if isinstance(x, Tensor)} for node in (a, b)]
    if shapes[0] and shapes[0] == shapes[1]:
        warn(
            f"these trees have leaves of equal shapes, but the batch sizes {list(a._batch)} and {list(b._batch)}. "
            "Batch dims broadcast apart from feature dims, so each row meets every row of the other tree. To pair "
            "element by element, give both one batch size, as in tdfunc.freeze(other, tree.batch_size)."
        )


def broadcast(operands: Sequence[Any]) -> list[Any]:
    """Operands whose trees all have one batch size, and whose tensors have as many dims as that, or none."""
    leads = [_lead(operand) for operand in operands]
    shapes = [lead for lead in leads if lead is not None]
    try:
        batch = tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise MismatchError(
            f"the batch sizes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast. A tensor operand "
            "is matched with the batch size; to match it with feature dims, use tdfunc.map."
        ) from None
    return [
        o if lead is None else expand_to(o, lead, batch) if isinstance(o, Node) else with_ndim(o, len(batch), 0)
        for o, lead in zip(operands, leads, strict=True)
    ]


def _unsqueezed(node: Node, at: int, count: int) -> Node:
    old = node._batch[:at]
    return node._move(lambda x: with_ndim(x, x.ndim + count, at), old, old + (1,) * count, inserted(at, count))


def align_children(operands: Sequence[Any], batch: Shape) -> list[Any]:
    """Children of parents with this batch size, and tensors, with their further batch dims lined up."""
    warn_of_outer_product(operands)
    n = len(batch)
    ndim = max([len(operand._batch) for operand in operands if isinstance(operand, Node)])
    aligned = []
    for operand in operands:
        if isinstance(operand, Node):
            operand._check_led_by(batch)
        if isinstance(operand, Node) and len(operand._batch) < ndim:
            operand = _unsqueezed(operand, n, ndim - len(operand._batch))
        elif isinstance(operand, Tensor) and operand.ndim:
            operand = with_ndim(operand, ndim)
        aligned.append(operand)
    return aligned


def align_tensors(args: list[Any], paired: Sequence[int], rowwise: Sequence[tuple[int, Placed]], n: int) -> list[Any]:
    """Tensors led by `n` batch dims, with their feature dims lined up from the right.

    Masks of strings and NumPy operands are made on the CPU, so tensors that go by row move to the leaf's device.
    """
    ndim = max([args[i].ndim for i in paired])
    for i, operand in rowwise:
        args[i] = operand.on_device_of(args[paired[0]])
    for i in [*paired, *[i for i, _ in rowwise]]:
        if args[i].ndim:
            args[i] = with_ndim(args[i], ndim, n)
    return args
