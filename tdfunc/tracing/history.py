"""Noticing a training loop whose every step keeps the autograd graphs of all earlier steps alive.

The autograd node of each result of a step is tagged with the number of steps that lead to it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node as GraphNode

from tdfunc._torch import derivative_levels, is_transformed
from tdfunc.core.node import Node
from tdfunc.core.packed import parts_of
from tdfunc.errors import warn
from tdfunc.tracing.context import is_recording

#: Longer chains than this are seldom meant. Meta-learning unrolls a few steps, or a few dozen.
_LONGEST_CHAIN = 100
#: How many autograd nodes to search for the last step, since users may index or clamp its results.
_SEARCHED_NODES = 64
_TAG = "tdfunc steps"


def _graph_nodes(values: Iterable[object], transformed: bool) -> list[GraphNode]:
    """The autograd nodes that made the tensors in `values`, as they are outside any `vmap`."""
    found = []
    for value in values:
        if isinstance(value, Node):
            found += _graph_nodes(parts_of(value).values(), transformed)
        elif isinstance(value, Tensor) and (node := (torch.func.debug_unwrap(value) if transformed else value).grad_fn):
            found.append(node)
    return found


def _steps_before(start: GraphNode) -> int:
    """The tag of the nearest step that leads to `start`, or 0."""
    queue = [start]
    for node in queue:
        if _TAG in node.metadata:  # type: ignore[operator]
            return node.metadata[_TAG]  # type: ignore[index]
        if len(queue) < _SEARCHED_NODES:
            queue += [parent for parent, _ in node.next_functions if parent is not None]
    return 0


def warn_if_history_grows(inputs: Iterable[object], outputs: Iterable[object]) -> None:
    """Record one step from `inputs` to `outputs`, which are trees and tensors. Warns once for each overlong chain."""
    if is_recording():
        return
    transformed = is_transformed()
    made = _graph_nodes(outputs, transformed)
    if not made or (transformed and derivative_levels()):  # inside `grad`, the steps are meant to be differentiated
        return
    steps = 1 + max(map(_steps_before, _graph_nodes(inputs, transformed)), default=0)
    for node in made:
        node.metadata[_TAG] = steps  # type: ignore[index]
    if steps == _LONGEST_CHAIN + 1:
        warn(
            f"the last {_LONGEST_CHAIN} steps all keep their autograd graphs, so memory grows with every step. Some "
            "tensor that they use has requires_grad=True, often a module's own parameter that nn.call was not given. "
            "Unless you differentiate through the steps, call requires_grad_(False) on it, or detach the gradients."
        )
