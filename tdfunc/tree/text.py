"""The text form of a tree. It reads no tensor's data."""

import reprlib
from typing import Any

from tdfunc.core.node import Node
from tdfunc.core.sequence import sequence_kind
from tdfunc.leaves.base import Entry, unwrap
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.ragged import Ragged
from tdfunc.leaves.shared_values import UnbatchedTensor

MAX_KEYS = 30
MAX_LINES = 100
#: The dtype and feature dims of ragged rows are found by visiting each row, so with more rows they are left out.
MAX_RAGGED_ROWS = 2000


def show_sizes(shape: Any) -> list[str]:
    """Each size as text, with a star where rows differ."""
    return ["*" if (isinstance(size, int) and size < 0) or str(size).startswith("j") else str(size) for size in shape]


def leaf_kind(leaf: Any) -> str:
    """A leaf's dtype, or its kind if it has none."""
    if isinstance(leaf, Column):
        return "column"
    dtype = getattr(leaf, "dtype", None)
    return "ragged" if isinstance(leaf, Ragged) and dtype is None else str(dtype).removeprefix("torch.")


def show_key(key: str) -> str:
    """A key, in quotes unless it is a plain name."""
    return key if key.isidentifier() else repr(key)


def is_shaped(leaf: Any) -> bool:
    """Whether a leaf is shown by its shape. Constants, and placeholders from a pytree library, are shown by value."""
    if isinstance(leaf, Entry):
        return not isinstance(leaf, Constant)
    return isinstance(getattr(leaf, "shape", None), tuple)


def describe(leaf: Any) -> tuple[str, list[str]]:
    """The kind and the sizes of a shaped leaf."""
    if isinstance(leaf, Ragged) and leaf.batch_size.numel() > MAX_RAGGED_ROWS and leaf._flat_table() is None:
        return "ragged", [*show_sizes(leaf.batch_size), "..."]
    if isinstance(leaf, Ragged):
        return _describe_rows(leaf)
    return leaf_kind(leaf), show_sizes(leaf.shape)


def _row_kind(entry: Any) -> str:
    if isinstance(entry, Node):
        return "tree"
    if isinstance(entry, Constant):
        return "None" if entry.data is None else type(entry.data).__name__
    return "absent" if entry is None else leaf_kind(entry)


def _describe_rows(leaf: Ragged) -> tuple[str, list[str]]:
    """Ragged rows never look like a dense tensor: they show a star for a size, or else say what they hold."""
    kinds, sizes = list(dict.fromkeys(_row_kind(entry) for entry, _ in leaf._samples())), show_sizes(leaf.shape)
    if len(kinds) == 1 and "*" in sizes:
        return leaf_kind(leaf), sizes
    return f"ragged({' | '.join(sorted(kinds))})" if kinds else "ragged", sizes


def show_value(leaf: Any) -> str:
    """A leaf that is not shaped, cut short and on one line."""
    if isinstance(leaf, UnbatchedTensor):
        return repr(leaf)
    return " ".join(reprlib.repr(unwrap(leaf)).splitlines())


def settings(node: Node, device: bool = True) -> str:
    """The batch size, and any names and device, as a constructor's keywords."""
    text = f"batch_size={list(node._batch)}" + (f", names={list(node._names)}" if node._names else "")
    return f"{text}, device={node._device}" if device and node._device is not None else text


def show_leaf(leaf: Any, holder: Node) -> str:
    """A leaf of `holder`, as `repr` lists it."""
    if not is_shaped(leaf):
        return show_value(leaf)
    kind, sizes = describe(leaf)
    text = f"{kind}[{', '.join(sizes)}]"
    if hasattr(leaf, "dims"):
        text += f" with dims {leaf.dims}"
    device = str(getattr(leaf, "device", "cpu"))
    return text if device in ("cpu", str(holder._device)) else f"{text} on {device}"


def _brackets(node: Node, parent: Node | None) -> tuple[str, str]:
    if parent is not None and (kind := sequence_kind(node)) is not None:
        return ("(", ")") if kind is tuple else ("[", "]")
    if parent is not None and type(node) is node._plain() and node._batch == parent._batch:
        return "{", "}"
    return f"{type(node).__name__}({settings(node, device=parent is None)}, fields={{", "})"


def _write(lines: list[str], node: Node, parent: Node | None, label: str, indent: str) -> None:
    (opening, closing), count = _brackets(node, parent), len(node._data)
    closing += "" if parent is None else ","
    lines.append(indent + label + opening + ("" if count else closing))
    for i, (key, value) in enumerate(node._data.items()):
        if i == MAX_KEYS or len(lines) >= MAX_LINES:
            lines.append(f"{indent}    ... {count - i} more")
            break
        name = key if sequence_kind(node) else show_key(key)
        if isinstance(value, Node):
            _write(lines, value, node, f"{name}: ", indent + "    ")
        else:
            lines.append(f"{indent}    {name}: {show_leaf(value, node)},")
    if count:
        lines.append(indent + closing)


def to_text(node: Node) -> str:
    """One line for each entry, with the rest left out after `MAX_KEYS` in a node or `MAX_LINES` in all."""
    lines: list[str] = []
    _write(lines, node, None, "", "")
    return "\n".join(lines)


def to_printer(node: Node, printer: Any) -> None:
    """Give `repr(node)` to the pretty printer of IPython or hypothesis, which indents it to fit."""
    for i, line in enumerate(repr(node).splitlines()):
        if i:
            printer.break_()
        printer.text(line)
