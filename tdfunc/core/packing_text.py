"""Describing a packed layout in words that other processes can compare."""

from typing import Any

from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed


def packing_text(node: Node) -> str | None:
    """A text that is equal, even across processes, for packed nodes whose buffers pair up one by one.

    It is `None` unless all leaves lie in buffers. `Layout.signature` differs between processes, since it has the
    addresses of classes.
    """
    if not is_packed(node) or node._data.parts.keys() != node._data.layout.shapes.keys():
        return None
    layout = node._data.layout
    buffers = {part: f"{x.dtype} on {x.device.type} ({i})" for i, (part, x) in enumerate(node._data.parts.items())}

    def describe(branch: Node, plan: dict[str, Any]) -> list[Any]:
        return [type(branch).__qualname__, branch._batch, branch._names] + [
            (key, buffers[at], layout.shapes[at][slot]) if isinstance(at, str) else (key, describe(at, slot))
            for key, (at, slot) in plan.items()
        ]

    return repr(describe(node, layout.plan))
