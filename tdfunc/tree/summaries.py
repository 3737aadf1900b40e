"""What the values of a leaf look like, for display. No more than a sample of a large or mapped leaf is read."""

import datetime
import math
import reprlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tdfunc.core.contents import is_plain_tensor
from tdfunc.core.crossing import mapping_of
from tdfunc.core.index import as_bits, is_readable
from tdfunc.leaves.column import Column, to_nested_lists
from tdfunc.leaves.ragged import Ragged, is_jagged, jagged_to_ragged

#: A leaf shows its values if it has up to this many, and they take up to this many characters.
MAX_VALUES, MAX_WIDTH = 8, 64
#: A sample is this many runs of this many elements, spread evenly, so that it touches few pages of a file.
_RUNS, _RUN_LENGTH = 16, 256
#: The most elements in memory that are read whole: of one leaf, and of all leaves of one tree.
_MAX_WHOLE, _MAX_IN_ALL = 1 << 22, 1 << 24


class Summary(NamedTuple):
    """A leaf's values in a few words, and how many of them are NaN or infinite if any are."""

    text: str = ""
    alarm: str = ""


def _has_values(x: Any) -> bool:
    """Whether `x` is a tensor whose elements can be read here: it is not traced, mapped by `vmap`, or on `meta`."""
    return is_plain_tensor(x) and not x.is_meta and is_readable(x.detach(), anywhere=True)


def _show(value: object) -> str:
    if isinstance(value, (float, complex)):
        text = f"{value:.4g}"
        return f"{text}." if text.lstrip("-").isdecimal() else text
    if isinstance(value, (datetime.date, datetime.time, datetime.timedelta)):
        return str(value)
    return " ".join(reprlib.repr(value).splitlines())


def _nested(texts: Any) -> str:
    return f"[{', '.join(map(_nested, texts))}]" if isinstance(texts, list) else texts


def small_values(leaf: Any) -> str:
    """All values of a small tensor or column, or else an empty string."""
    x = leaf._codes if isinstance(leaf, Column) else leaf
    if not _has_values(x) or not 0 < x.numel() <= MAX_VALUES:
        return ""
    values = leaf._flat() if isinstance(leaf, Column) else x.detach().resolve_conj().resolve_neg().flatten().tolist()
    text = _nested(to_nested_lists([_show(value) for value in values], tuple(x.shape)))
    return text if len(text) <= MAX_WIDTH else ""


def _sample(x: Tensor, runs: int = _RUNS, length: int = _RUN_LENGTH) -> Tensor:
    """Evenly spread runs of elements, with the first and the last among them, as a flat tensor."""
    if x.numel() <= runs * length:
        return x.flatten()
    starts = [run * (x.numel() - length) // (runs - 1) for run in range(runs)]
    positions = (torch.tensor(starts, device="cpu")[:, None] + torch.arange(length, device="cpu")).flatten()
    return as_bits(lambda bits: bits[torch.unravel_index(positions, x.shape)])(x)


def _statistics(values: Tensor, scope: str) -> Summary:
    if values.dtype == torch.bool:
        return Summary(f"{int(values.sum()) / len(values):.1%} true{scope}")
    is_complex, is_integer = values.is_complex(), not values.is_floating_point() and not values.is_complex()
    numbers = (values.cpu().to(torch.complex128).abs() if is_complex else values.cpu()).double()
    finite, alarm = numbers, ""
    if not numbers.sum().isfinite():
        counts = {"NaN": int(numbers.isnan().sum()), "inf": int(numbers.isinf().sum())}
        finite, alarm = numbers[numbers.isfinite()], ", ".join([f"{n:,} {name}" for name, n in counts.items() if n])
    if not len(finite):
        return Summary(f"no finite value{scope}", alarm)
    ends = [float(x) for x in finite.aminmax()]
    low, high = [f"{x:.15g}" if is_integer else f"{x:.3g}" for x in ends]
    if ends[0] == ends[1] and not alarm:
        return Summary(f"{'abs ' * is_complex}all {low}{scope}")
    scale = max(map(abs, ends)) or 1.0  # or the squares of large doubles would overflow
    scaled = finite / scale
    middle = float(scaled.mean())
    mean, spread = middle * scale, math.sqrt(float(scaled.sub_(middle).square_().mean())) * scale
    return Summary(f"{'abs ' * is_complex}{low} to {high}, mean {mean:.3g}, std {spread:.3g}{scope}", alarm)


class Summarizer:
    """Summarizes the leaves of one tree. It reads leaves whole for as long as that is quick, and samples the rest."""

    def __init__(self) -> None:
        self._left = _MAX_IN_ALL

    def __call__(self, leaf: Any) -> Summary:
        if is_jagged(leaf) and not leaf.is_meta and _has_values(leaf.offsets()):
            leaf = jagged_to_ragged(leaf, tuple(leaf.shape[:1]))
        x = leaf._codes if isinstance(leaf, (Column, Ragged)) else leaf
        if not _has_values(x) or not x.numel():
            return Summary()
        if isinstance(leaf, Column):
            some = leaf._with(_sample(x, runs=3, length=1))._flat()
            return Summary(small_values(leaf) or f"such as {', '.join(map(_show, some))}")
        summary = self._ragged(leaf) if isinstance(leaf, Ragged) else self._dense(x.detach())
        return summary._replace(text=small_values(leaf) or summary.text)

    def _dense(self, x: Tensor) -> Summary:
        if x.numel() <= min(_MAX_WHOLE, self._left) and mapping_of(x) is None:
            self._left -= x.numel()
            return _statistics(x.flatten(), "")
        sample = _sample(x)
        return _statistics(sample, f" (in a sample of {len(sample):,})" if len(sample) < x.numel() else "")

    def _ragged(self, leaf: Ragged) -> Summary:
        rows = leaf._with(_sample(leaf._codes, length=1))._rows()
        tensors = [row.detach() for row in rows if _has_values(row) and row.numel()]
        if not tensors or len({row.dtype for row in tensors}) > 1:
            return Summary()
        values = torch.cat([_sample(row).cpu() for row in tensors])
        is_whole = len(rows) == leaf._codes.numel() and len(values) == sum([row.numel() for row in tensors])
        return _statistics(values, "" if is_whole else f" (in a sample of {len(rows):,} rows)")
