"""A tree as text, and in a notebook."""

import dataclasses
import datetime
import html
import itertools
import math
import reprlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.core.crossing import mapping_of
from tdfunc.core.node import Node, sequence_kind
from tdfunc.core.packed import is_packed
from tdfunc.core.traverse import walk
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column, to_nested_lists
from tdfunc.leaves.constant import Constant, UnbatchedTensor
from tdfunc.leaves.entry import Entry, unwrap
from tdfunc.leaves.plain import as_bits, is_plain_tensor, is_readable
from tdfunc.leaves.ragged import Ragged, is_jagged, jagged_to_ragged

# The values of a leaf. No more than a sample of a large or mapped one is read.

#: A leaf shows its values if it has up to this many, and they take up to this many characters.
MAX_VALUES, MAX_WIDTH = 8, 64
#: A sample is this many runs of this many elements, spread evenly, so that it touches few pages of a file.
_RUNS, _RUN_LENGTH = 16, 256
#: The most elements in memory that are read whole: of one leaf, and of all leaves of one tree.
_MAX_WHOLE, _MAX_IN_ALL = 1 << 22, 1 << 24


class _Summary(NamedTuple):
    """A leaf's values in a few words, and how many of them are NaN or infinite if any are."""

    text: str = ""
    alarm: str = ""


def _has_values(x: Any) -> bool:
    """Whether `x` is a tensor whose elements can be read here: it is not traced, mapped by `vmap`, or on `meta`."""
    return is_plain_tensor(x) and not x.is_meta and is_readable(x.detach(), anywhere=True)


def _show_item(value: object) -> str:
    if isinstance(value, (float, complex)):
        text = f"{value:.4g}"
        return f"{text}." if text.lstrip("-").isdecimal() else text
    if isinstance(value, (datetime.date, datetime.time, datetime.timedelta)):
        return str(value)
    return " ".join(reprlib.repr(value).splitlines())


def _nested(texts: Any) -> str:
    return f"[{', '.join(map(_nested, texts))}]" if isinstance(texts, list) else texts


def _small_values(leaf: Any) -> str:
    """All values of a small tensor or column, or else an empty string."""
    x = leaf._codes if isinstance(leaf, Column) else leaf
    if not _has_values(x) or not 0 < x.numel() <= MAX_VALUES:
        return ""
    values = leaf._flat() if isinstance(leaf, Column) else x.detach().resolve_conj().resolve_neg().flatten().tolist()
    text = _nested(to_nested_lists([_show_item(value) for value in values], tuple(x.shape)))
    return text if len(text) <= MAX_WIDTH else ""


def _sample(x: Tensor, runs: int = _RUNS, length: int = _RUN_LENGTH) -> Tensor:
    """Evenly spread runs of elements, with the first and the last among them, as a flat tensor."""
    if x.numel() <= runs * length:
        return x.flatten()
    starts = [run * (x.numel() - length) // (runs - 1) for run in range(runs)]
    positions = (torch.tensor(starts, device="cpu")[:, None] + torch.arange(length, device="cpu")).flatten()
    return as_bits(lambda bits: bits[torch.unravel_index(positions, x.shape)])(x)


def _statistics(values: Tensor, scope: str) -> _Summary:
    if values.dtype == torch.bool:
        return _Summary(f"{int(values.sum()) / len(values):.1%} true{scope}")
    is_complex, is_integer = values.is_complex(), not values.is_floating_point() and not values.is_complex()
    numbers = (values.cpu().to(torch.complex128).abs() if is_complex else values.cpu()).double()
    finite, alarm = numbers, ""
    if not numbers.sum().isfinite():
        counts = {"NaN": int(numbers.isnan().sum()), "inf": int(numbers.isinf().sum())}
        finite, alarm = numbers[numbers.isfinite()], ", ".join([f"{n:,} {name}" for name, n in counts.items() if n])
    if not len(finite):
        return _Summary(f"no finite value{scope}", alarm)
    ends = [float(x) for x in finite.aminmax()]
    low, high = [f"{x:.15g}" if is_integer else f"{x:.3g}" for x in ends]
    if ends[0] == ends[1] and not alarm:
        return _Summary(f"{'abs ' * is_complex}all {low}{scope}")
    scale = max(map(abs, ends)) or 1.0  # or the squares of large doubles would overflow
    scaled = finite / scale
    middle = float(scaled.mean())
    mean, spread = middle * scale, math.sqrt(float(scaled.sub_(middle).square_().mean())) * scale
    return _Summary(f"{'abs ' * is_complex}{low} to {high}, mean {mean:.3g}, std {spread:.3g}{scope}", alarm)


class _Summarizer:
    """Summarizes the leaves of one tree. It reads leaves whole for as long as that is quick, and samples the rest."""

    def __init__(self) -> None:
        self._left = _MAX_IN_ALL

    def __call__(self, leaf: Any) -> _Summary:
        if is_jagged(leaf) and not leaf.is_meta and _has_values(leaf.offsets()):
            leaf = jagged_to_ragged(leaf, tuple(leaf.shape[:1]))
        x = leaf._codes if isinstance(leaf, (Column, Ragged)) else leaf
        if not _has_values(x) or not x.numel():
            return _Summary()
        if isinstance(leaf, Column):
            some = leaf._with(_sample(x, runs=3, length=1))._flat()
            return _Summary(_small_values(leaf) or f"such as {', '.join(dict.fromkeys(map(_show_item, some)))}")
        summary = self._ragged(leaf) if isinstance(leaf, Ragged) else self._dense(x.detach())
        return summary._replace(text=_small_values(leaf) or summary.text)

    def _dense(self, x: Tensor) -> _Summary:
        if x.numel() <= min(_MAX_WHOLE, self._left) and mapping_of(x) is None:
            self._left -= x.numel()
            return _statistics(x.flatten(), "")
        sample = _sample(x)
        return _statistics(sample, f" (in a sample of {len(sample):,})" if len(sample) < x.numel() else "")

    def _ragged(self, leaf: Ragged) -> _Summary:
        rows = leaf._with(_sample(leaf._codes, length=1))._rows()
        tensors = [row.detach() for row in rows if _has_values(row) and row.numel()]
        if not tensors or len({row.dtype for row in tensors}) > 1:
            return _Summary()
        values = torch.cat([_sample(row).cpu() for row in tensors])
        is_whole = len(rows) == leaf._codes.numel() and len(values) == sum([row.numel() for row in tensors])
        return _statistics(values, "" if is_whole else f" (in a sample of {len(rows):,} rows)")


# The text form of a tree. It reads only the values of small leaves.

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
        return leaf._kind_name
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
    text += "" if device in ("cpu", str(holder._device)) else f" on {device}"
    return f"{text} = {values}" if (values := _small_values(leaf)) else text


def _brackets(node: Node, parent: Node | None) -> tuple[str, str]:
    if parent is not None and (kind := sequence_kind(node)) is not None:
        return ("(", ")") if kind is tuple else ("[", "]") if kind is list else ("{", "}")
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


def to_printer(text: str, printer: Any) -> None:
    """Give text to the pretty printer of IPython or hypothesis, which indents it to fit."""
    for i, line in enumerate(text.splitlines()):
        if i:
            printer.break_()
        printer.text(line)


# A tree in a notebook: as a table that folds, and through treescope. The table is padded
# text in a `<pre>`, so that it keeps its columns where a viewer strips styles, and is not typeset as mathematics. It
# sets no text colour and its tints are translucent, so that it suits light and dark pages alike.

#: The most keys shown of one node, the most rows in all, and the most that start unfolded below the top level.
MAX_KEYS_IN_HTML, MAX_ROWS, MAX_UNFOLDED = 50, 500, 20
MAX_KEY_WIDTH = 60

_FRAME = (
    "margin:0;padding:0 0 0 2.5ch;border:0;background:none;color:inherit;"
    "font-family:monospace;font-size:13px;line-height:1.55;white-space:pre;overflow-x:auto"
)
_FOLD = "display:list-item;list-style-position:outside;cursor:pointer"
_HEADING = "width:fit-content;border-bottom:1px solid rgba(128,128,128,0.5);opacity:0.75"
_ALARM = "background-color:rgba(255,64,64,0.35);font-weight:bold"
_BATCH = "background-color:rgba(66,140,255,0.25)"


class _Cells(NamedTuple):
    """One line of the table, as plain text."""

    key: str
    batch: str = ""
    features: str = ""
    dtype: str = ""
    device: str = ""
    size: str = ""
    notes: str = ""
    values: str = ""
    #: Comes before the values, and has no column of its own.
    alarm: str = ""


_TITLES = _Cells(*_Cells._fields[:-1])


@dataclasses.dataclass
class _Row:
    """An entry in the table, with the rows that fold under it."""

    entry: Any
    cells: _Cells
    depth: int = 0
    children: list["_Row"] = dataclasses.field(default_factory=list)
    unfolded: bool = False


def _dense_bytes(leaf: Any) -> int | None:
    """The size of a tensor's elements. Other leaves would have to be read to be measured."""
    if not isinstance(leaf, Tensor) or leaf.layout not in (torch.strided, torch.jagged):
        return None
    return int(leaf.numel()) * leaf.element_size()


def _show_bytes(count: int | None) -> str:
    if count is None or count < 1000:
        return "" if count is None else f"{count} B"
    power = min(int(math.log10(float(f"{count:.3g}"))) // 3, 6)
    return f"{count / 1000**power:.3g} {'kMGTPE'[power - 1]}B"


def _node_cells(key: str, node: Node, kind: str = "") -> _Cells:
    leaves = [leaf for _, leaf in walk(node)]
    sizes = [_dense_bytes(leaf) for leaf in leaves if not isinstance(leaf, Constant)]
    known = [size for size in sizes if size is not None]
    names = node._names or (None,) * len(node._batch)
    dims = [str(n) if name is None else f"{show_key(name)}={n}" for name, n in zip(names, node._batch, strict=True)]
    notes = [
        kind,
        "1 leaf" if len(leaves) == 1 else f"{len(leaves):,} leaves",
        "packed" if is_packed(node) else "",
    ]
    return _Cells(
        key,
        batch=f"[{', '.join(dims)}]",
        device="" if node._device is None else str(node._device),
        size=("≥ " if None in sizes else "") + _show_bytes(sum(known)) if known else "",
        notes=", ".join(filter(None, notes)),
    )


def _leaf_cells(key: str, leaf: Any, holder: Node, summarize: _Summarizer) -> _Cells:
    if not is_shaped(leaf):
        return _Cells(key, dtype="constant" if isinstance(leaf, Constant) else "object", values=show_value(leaf))
    (kind, sizes), n, summary = describe(leaf), len(holder._batch), summarize(leaf)
    notes = [
        "mapped" if mapping_of(leaf) else "",
        "requires grad" if getattr(leaf, "requires_grad", False) else "",
        f"with dims {leaf.dims}" if hasattr(leaf, "dims") else "",
    ]
    return _Cells(
        key,
        batch=f"[{', '.join(sizes[:n])}]",
        features=f"[{', '.join(sizes[n:])}]",
        dtype=kind,
        device=str(getattr(leaf, "device", "")),
        size=_show_bytes(_dense_bytes(leaf)),
        values=summary.text,
        alarm=summary.alarm,
        notes=", ".join(filter(None, notes)),
    )


def _first(node: Node, limit: int) -> tuple[list[tuple[str, Any]], str]:
    """The first `limit` entries, and what to say of the rest, if there are more."""
    rest = len(node._data) - limit
    return list(itertools.islice(node._data.items(), limit)), f"... {rest:,} more" if rest > 0 else ""


def _children(row: _Row, limit: int, summarize: _Summarizer) -> list[_Row]:
    node, depth = row.entry, row.depth + 1
    (entries, rest), indent, rows = _first(node, limit), "  " * depth, []
    for key, entry in entries:
        name = key if sequence_kind(node) else show_key(key)
        name = indent + (name if len(name) <= MAX_KEY_WIDTH else f"{name[:20]}...{name[23 - MAX_KEY_WIDTH :]}")
        if isinstance(entry, Node):
            kind = sequence_kind(entry) or type(entry)
            cells = _node_cells(name, entry, "" if kind is entry._plain() else kind.__name__)
        else:
            cells = _leaf_cells(name, entry, node, summarize)
        rows.append(_Row(entry, cells, depth))
    return [*rows, _Row(None, _Cells(indent + rest))] if rest else rows


def _rows(node: Node) -> list[_Row]:
    """Every row, level by level, so that what is left out or folded is the deepest."""
    rows = [_Row(node, _node_cells(type(node).__name__, node), unfolded=True)]
    summarize = _Summarizer()
    for row in rows:
        if isinstance(row.entry, Node):
            row.children = _children(row, min(MAX_KEYS_IN_HTML, max(MAX_ROWS - len(rows), 0)), summarize)
            rows += row.children
    for row in reversed(rows):  # a folded child must not hide a NaN
        if any([child.cells.alarm for child in row.children]):
            row.cells = row.cells._replace(alarm="NaN or inf")
    visible, level = 0, rows[0].children
    while level and (visible := visible + sum(len(row.children) for row in level)) <= MAX_UNFOLDED:
        for row in level:
            row.unfolded = True
        level = [child for row in level for child in row.children]
    return rows


def _line(cells: _Cells, widths: list[int], tint: bool = True) -> str:
    """The markup for one line. All text from a tree is escaped here."""
    fits = [str.rjust if title == "size" else str.ljust for title in _Cells._fields[:-2]]
    key, batch, *rest = [html.escape(fit(text, n)) for fit, text, n in zip(fits, cells, widths, strict=False)]
    if tint and cells.batch not in ("", "[]"):
        batch = f'<span style="{_BATCH}">{batch}</span>'
    if cells.alarm:
        rest.append(f'<span style="{_ALARM}">{html.escape(cells.alarm)}</span>')
    return "  ".join([key, batch, *rest, html.escape(cells.values)]).rstrip()


def _markup(row: _Row, widths: list[int]) -> str:
    line = _line(row.cells, widths)
    if not row.children:
        return f"<div>{line}</div>"
    inner = "".join(_markup(child, widths) for child in row.children)
    return f'<details{" open" * row.unfolded}><summary style="{_FOLD}"><b>{line}</b></summary>{inner}</details>'


def to_html(node: Node) -> str:
    """A line for each entry, with its batch dims, feature dims, dtype, device, size and values. Each child folds."""
    rows = _rows(node)
    widths = [max(map(len, column)) for column in zip(_TITLES, *[row.cells for row in rows], strict=True)]
    heading = f'<div style="{_HEADING}">{_line(_TITLES, widths, tint=False)}</div>'
    return f'<pre style="{_FRAME}">{heading}{_markup(rows[0], widths)}</pre>'


def to_treescope(node: Node, path: str | None, render: Any) -> Any:
    """The entries as treescope draws them, with paths that can be copied, followed by the batch size."""
    from treescope import rendering_parts as parts

    entries, rest = _first(node, MAX_KEYS_IN_HTML)
    lines = []
    for key, entry in entries:
        if isinstance(entry, Coded):
            value = parts.abbreviation_color(parts.text(f"<{show_leaf(entry, node)}>"))
        else:
            value = render(unwrap(entry), path=None if path is None else f"{path}[{key!r}]")
        lines.append(parts.siblings_with_annotations(f"{key!r}: ", value))
    return parts.build_foldable_tree_node_from_children(
        prefix=f"{type(node).__name__}({{",
        children=[*lines, parts.comment_color(parts.text(rest))] if rest else lines,
        suffix=f"}}, {settings(node)})",
        comma_separated=True,
        path=path,
        first_line_annotation=parts.comment_color(parts.text(f"  # {list(node._batch)}")),
    )
