"""The text form of a tree. It reads no tensor's data."""

import reprlib
from typing import Any

from tdfunc.core.column import Column
from tdfunc.core.entry import Constant
from tdfunc.core.node import Node
from tdfunc.core.ragged import Ragged

MAX_KEYS = 30
MAX_LINES = 100


def show_sizes(shape: Any) -> list[str]:
    """Each size as text, with a star where rows differ."""
    return ["*" if (isinstance(size, int) and size < 0) or str(size).startswith("j") else str(size) for size in shape]


def leaf_kind(leaf: Any) -> str:
    """A leaf's dtype, or its kind if it has none."""
    if isinstance(leaf, Column):
        return "column"
    dtype = getattr(leaf, "dtype", None)
    return "ragged" if isinstance(leaf, Ragged) and dtype is None else str(dtype).removeprefix("torch.")


def _leaf(leaf: Any, holder: Node) -> str:
    if isinstance(leaf, Constant) or not hasattr(leaf, "shape"):
        return reprlib.repr(leaf.data if isinstance(leaf, Constant) else leaf)
    text = f"{leaf_kind(leaf)}[{', '.join(show_sizes(leaf.shape))}]"
    if hasattr(leaf, "dims"):
        text += f" with dims {leaf.dims}"
    device = getattr(leaf, "device", None)
    return text if device is None or device.type == "cpu" or device == holder._device else f"{text} on {device}"


def _opening(node: Node, parent: Node | None) -> str:
    if parent is not None and type(node) is node._plain() and node._batch == parent._batch:
        return "{"
    names = f", names={list(node._names)}" if node._names else ""
    device = f", device={node._device}" if node._device is not None and parent is None else ""
    return f"{type(node).__name__}(batch_size={list(node._batch)}{names}{device}, fields={{"


def _write(lines: list[str], node: Node, parent: Node | None, label: str, indent: str) -> None:
    opening, count = _opening(node, parent), len(node._data)
    closing = ("}" if opening == "{" else "})") + ("" if parent is None else ",")
    lines.append(indent + label + opening + ("" if count else closing))
    for i, (key, value) in enumerate(node._data.items()):
        if i == MAX_KEYS or len(lines) >= MAX_LINES:
            lines.append(f"{indent}    ... {count - i} more")
            break
        name = key if key.isidentifier() else repr(key)
        if isinstance(value, Node):
            _write(lines, value, node, f"{name}: ", indent + "    ")
        else:
            lines.append(f"{indent}    {name}: {_leaf(value, node)},")
    if count:
        lines.append(indent + closing)


def to_text(node: Node) -> str:
    """One line for each entry, with the rest left out after `MAX_KEYS` in a node or `MAX_LINES` in all."""
    lines: list[str] = []
    _write(lines, node, None, "", "")
    return "\n".join(lines)
