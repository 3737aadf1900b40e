"""Columns: one Python value for each row.

Strings and other objects lie in a table. Numbers with gaps, times and categories are a `TypedColumn`, whose codes are
its values, as int64, with one code for a gap. Its table is a `ColumnType`, which stores nothing for the rows and only
says what a code means. A type never changes.
"""

import copy
import datetime
import functools
import itertools
import math
import operator
import zoneinfo
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc._torch import is_vmapped
from tdfunc.errors import MismatchError, StoreError
from tdfunc.leaves.coded import Coded, Table, ids_held
from tdfunc.leaves.constant import Constant, equal_value
from tdfunc.leaves.entry import LeafFn, Rename, Viewing, kept_for_spawn, to_list, unwrap
from tdfunc.leaves.plain import is_untracked
from tdfunc.typing import Shape

# The types.

#: The least int64, which NumPy and pandas also use for a missing time.
GAP = -(1 << 63)


def is_gap(value: object) -> bool:
    """Whether a Python value is `None`, or the NaN, NaT or NA of NumPy or pandas."""
    if value is None or type(value).__name__ in ("NaTType", "NAType"):
        return True
    return isinstance(value, (float, np.floating, np.datetime64, np.timedelta64)) and bool(value != value)


class ColumnType(Table):
    """What the codes of a `TypedColumn` mean. Types are equal if their fields are."""

    #: The name of this family in a description, and the attributes that are described with it.
    family: ClassVar[str]
    fields: ClassVar[dict[str, type]]
    gap = GAP
    #: Whether pandas held the column in Arrow's memory, and so is to get it back that way.
    arrow = False
    users = None
    reads_text = False

    def __init__(self) -> None:
        self.objects, self.fixed = [], 0

    def but(self, **changes: Any) -> Self:
        """A copy with other values in some fields."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def described(self) -> dict[str, Any]:
        """This type as JSON, without its categories."""
        return {"family": self.family, **{name: getattr(self, name) for name in self.fields}, "arrow": self.arrow}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnType) and self.described() == other.described()

    def __hash__(self) -> int:
        return hash(tuple(self.described().values()))

    def get(self, ids: Sequence[int]) -> list[Any]:
        return self._read(ids)

    def position(self, value: Any) -> Fraction | float:
        """Where a Python value lies among the codes, perhaps between two. It raises `TypeError` if it has no place."""
        raise NotImplementedError

    def ordered_codes(self, codes: Tensor) -> Tensor:
        """Integers that are in the order of the values, and equal to their `position`."""
        return codes

    def code(self, value: Any) -> int:
        """The code that stands for just this Python value."""
        if is_gap(value):
            return self.gap
        position = self.position(value)
        if position % 1 or not GAP <= position < -GAP:
            raise MismatchError(f"a column of {self} cannot hold {value!r}. Convert the value, or the column.")
        return int(position)

    def recoded(self, column: "TypedColumn") -> Tensor:
        """The codes in this type for the values of a column of the same family. Its gaps may get any code."""
        raise NotImplementedError

    def candidates(self, columns: Sequence["TypedColumn"]) -> Iterator["ColumnType"]:
        """Types that may hold all these columns of this family, the best first."""
        raise NotImplementedError

    def refusal(self, other: object, remedy: str = "Convert one of them") -> MismatchError:
        """The error for values that this type cannot hold."""
        return MismatchError(f"a column of {self} cannot hold these values of {other}. {remedy}.")


_INTEGERS = {name: np.iinfo(name) for name in [f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")]}


class Integers(ColumnType):
    """Integers or booleans. A code has the bits of its value, and `gap` is any code that no value has.

    With `index` they name rows, as a pandas index does, and are no numbers to compute with.
    """

    family = "integers"
    fields = {"dtype": str, "gap": int, "index": bool}

    def __init__(self, dtype: str, gap: int = GAP, index: bool = False) -> None:
        if (dtype != "bool" and dtype not in _INTEGERS) or not GAP <= gap < -GAP:
            raise TypeError(f"a column with gaps holds integers or booleans, not {dtype}.")
        super().__init__()
        self.dtype, self.gap, self.index = dtype, gap, index

    def avoiding(self, codes: Tensor) -> "Integers":
        """This type, with another code for gaps if one of these values has the present one."""
        if not self.dtype.endswith("64") or not (codes == self.gap).any():
            return self
        unused = np.setdiff1d(np.arange(GAP, GAP + codes.numel() + 1), codes.numpy())
        return self.but(gap=int(unused[0]))

    def values(self, codes: Tensor) -> Tensor:
        """The numbers that codes stand for, in their own dtype."""
        return codes.view(torch.uint64) if self.dtype == "uint64" else codes.to(getattr(torch, self.dtype))

    def _read(self, ids: Sequence[int]) -> list[Any]:
        values = np.array(ids, np.int64).astype(self.dtype).tolist()
        return [None if code == self.gap else value for code, value in zip(ids, values, strict=True)]

    def position(self, value: Any) -> Fraction | float:
        value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value
        if not isinstance(value, (int, float, Fraction)):
            raise TypeError(f"a column of {self} holds numbers, and this is {value!r}.")
        exact = value if value in (np.inf, -np.inf) else Fraction(value)
        return exact + GAP if self.dtype == "uint64" else exact

    def ordered_codes(self, codes: Tensor) -> Tensor:
        return codes ^ GAP if self.dtype == "uint64" else codes

    def _holds(self, least: float, most: float) -> bool:
        limits = _INTEGERS.get(self.dtype)
        return bool(0 <= least and most <= 1 if limits is None else limits.min <= least and most <= limits.max)

    def code(self, value: Any) -> int:
        if is_gap(value):
            return self.gap
        code = super().code(value) ^ (GAP if self.dtype == "uint64" else 0)
        if code == self.gap or not self._holds(value, value):
            raise MismatchError(f"this column of {self} cannot hold {value!r}. Convert the value, or the column.")
        return code

    def recoded(self, column: "TypedColumn") -> Tensor:
        source, present = column._type, column._readable()[~column.isna()]
        if len(present):
            values = present.numpy().astype(source.dtype)
            if not self._holds(values.min().item(), values.max().item()) or (present == self.gap).any():
                raise self.refusal(source)
        return column._codes

    def candidates(self, columns: Sequence["TypedColumn"]) -> Iterator[ColumnType]:
        dtype = np.result_type(*[column._type.dtype for column in columns])
        if dtype.kind != "f":  # which NumPy makes of uint64 and a signed type
            yield (widest := self.but(dtype=dtype.name))
            yield widest.avoiding(torch.cat([column._codes[~column.isna()] for column in columns]))

    def __str__(self) -> str:
        return "boolean" if self.dtype == "bool" else self.dtype.replace("u", "U").replace("i", "I")


_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "D": 86400 * 10**9}
_EPOCH = datetime.datetime(1970, 1, 1)


def _zone_named(name: str) -> datetime.tzinfo | None:
    if name[:1] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo
    return datetime.UTC if name == "UTC" else zoneinfo.ZoneInfo(name)


def in_usual_unit(array: np.ndarray) -> np.ndarray:
    """NumPy's times in a unit that `Times` has."""
    unit, is_duration = np.datetime_data(array.dtype)[0], array.dtype.kind == "m"
    if unit in ("Y", "M") and is_duration:
        raise TypeError("a duration in months or years has no fixed length. Convert it to days.")
    if unit in ("Y", "M", "W", "D", "h", "m", "generic"):
        unit = "s" if is_duration or unit in ("h", "m") else "D"
    cast = array.astype(f"{array.dtype.kind}8[{unit if unit in _NANOSECONDS else 'ns'}]")
    if cast.dtype != array.dtype and not np.array_equal(cast.astype(array.dtype), array, equal_nan=True):
        raise ValueError(f"these times of {array.dtype} do not fit {cast.dtype}. Convert them first.")
    return cast


def _nanoseconds(value: datetime.timedelta | np.datetime64 | np.timedelta64) -> int:
    if isinstance(value, datetime.timedelta):
        return value // datetime.timedelta(microseconds=1) * 1000
    usual = in_usual_unit(np.asarray(value))
    return int(usual.view(np.int64)) * _NANOSECONDS[np.datetime_data(usual.dtype)[0]]


class Times(ColumnType):
    """A code counts a `unit`. The `kind` is one of these:

    - `"timestamp"` or `"date"`, which count from 1970. A timestamp with a `zone` counts from 1970 in UTC.
    - `"time"`, which counts from midnight, or `"duration"`.
    - `"period"`, pandas' own, whose unit is its frequency.
    """

    family = "times"
    fields = {"kind": str, "unit": str, "zone": str}

    def __init__(self, kind: str, unit: str, zone: str = "") -> None:
        if kind != "period" and (kind not in ("timestamp", "date", "time", "duration") or unit not in _NANOSECONDS):
            raise TypeError(f"no column holds a {kind} in the unit {unit!r}.")
        super().__init__()
        self.kind, self.unit, self.zone = kind, unit, zone

    def _read(self, ids: Sequence[int]) -> list[Any]:
        if self.kind == "period":
            period = functools.partial(require("pandas", "pandas").Period, freq=self.unit)
            return [None if code == GAP else period(ordinal=code) for code in ids]
        codes = np.array(ids, np.int64)
        times = codes.view(f"{'m' if self.kind == 'duration' else 'M'}8[{self.unit}]")
        if self.unit != "ns":
            values = times.tolist()
        else:  # Python's own times end at microseconds
            values = np.where(codes == GAP, GAP, codes // 1000).view(f"{times.dtype.kind}8[us]").tolist()
            for i in np.flatnonzero((codes % 1000 != 0) & (codes != GAP)):
                if self.kind == "time":
                    raise ValueError("Python has no time of day with nanoseconds. Use to_arrow() or to_tensor().")
                pandas = require("pandas", "pandas")
                values[i] = (pandas.Timedelta if self.kind == "duration" else pandas.Timestamp)(times[i])
        zone = _zone_named(self.zone) if self.zone else None
        return [None if value is None else self._placed(value, times, i, zone) for i, value in enumerate(values)]

    def _placed(self, value: Any, times: np.ndarray, i: int, zone: datetime.tzinfo | None) -> Any:
        if type(value) is int:  # as NumPy gives a time beyond Python's years
            return times[i]
        if self.kind == "time":
            return value.time()
        try:
            return value if zone is None else value.replace(tzinfo=datetime.UTC).astimezone(zone)
        except OverflowError:  # the end of the year 9999, which tables use for "never"
            return value.replace(tzinfo=datetime.UTC)

    def parsed(self, text: str) -> Any:
        """A time in ISO 8601, which is in this type's zone unless it names another."""
        if self.kind == "period":
            return require("pandas", "pandas").Period(text, self.unit)
        if self.kind in ("time", "duration"):
            return datetime.time.fromisoformat(text) if self.kind == "time" else text
        moment = datetime.datetime.fromisoformat(text)
        return moment.replace(tzinfo=_zone_named(self.zone)) if self.zone and moment.tzinfo is None else moment

    def position(self, value: Any) -> Fraction:
        if self.kind == "period" and str(getattr(value, "freqstr", None)) == self.unit:
            return Fraction(value.ordinal)
        plain = getattr(value, "asm8", value)  # pandas' times as NumPy's, in UTC
        since: Any
        if self.kind == "duration" and isinstance(plain, (datetime.timedelta, np.timedelta64)):
            since = plain
        elif self.kind == "time" and isinstance(plain, datetime.time) and plain.tzinfo is None:
            since = datetime.datetime.combine(_EPOCH, plain) - _EPOCH
        elif self.kind in ("timestamp", "date") and isinstance(plain, (datetime.date, np.datetime64)):
            if (getattr(value, "tzinfo", None) is not None) != bool(self.zone):
                raise MismatchError(f"of {value!r} and a column of {self}, only one has a time zone. Give both one.")
            if type(plain) is datetime.date:
                plain = datetime.datetime.combine(plain, datetime.time())
            epoch = _EPOCH.replace(tzinfo=datetime.UTC) if self.zone else _EPOCH
            since = plain if isinstance(plain, np.datetime64) else plain - epoch
        else:
            raise TypeError(f"a column of {self} has no place for {value!r}.")
        return Fraction(_nanoseconds(since), _NANOSECONDS[self.unit])

    def recoded(self, column: "TypedColumn") -> Tensor:
        source = column._type
        if (source.kind, source.zone) != (self.kind, self.zone) or (self.kind == "period" and source.unit != self.unit):
            raise self.refusal(source)
        if source.unit == self.unit:
            return column._codes
        codes = column._readable().masked_fill(column.isna(), 0)
        up, down = Fraction(_NANOSECONDS[source.unit], _NANOSECONDS[self.unit]).as_integer_ratio()
        if (codes % down).any() or (codes.abs() > (-GAP - 1) // up).any():
            raise self.refusal(source, "Some would be rounded, or are out of its range")
        return codes // down * up

    def candidates(self, columns: Sequence["TypedColumn"]) -> Iterator[ColumnType]:
        units = {column._type.unit for column in columns if column._type.kind == self.kind}
        return iter([self.but(unit=unit) for unit in _NANOSECONDS if unit in units] or [self])

    def __str__(self) -> str:
        return "date" if self.kind == "date" else f"{self.kind}[{self.unit}{self.zone and ', ' + self.zone}]"


class Categories(ColumnType):
    """A code is a position in the column `labels`, whose values differ. If `ordered`, that is their order too."""

    family = "categories"
    fields = {"ordered": bool}
    gap = -1

    def __init__(self, labels: "Column", ordered: bool = False) -> None:
        super().__init__()
        self.labels, self.ordered = labels, ordered
        #: The codes of `labels` as an array, which can be read inside a transform too.
        self._ids = labels._codes.numpy() if is_untracked(labels._codes) else np.array(to_list(labels._codes), np.int64)

    @functools.cached_property
    def places(self) -> dict[Any, int]:
        """The code of each category."""
        return {label: code for code, label in enumerate(self.labels._table.get(self._ids.tolist()))}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Categories) or not super().__eq__(other):
            return False
        return self.labels is other.labels or list(self.places) == list(other.places)

    def __hash__(self) -> int:
        return hash((self.ordered, len(self._ids)))

    def checked(self, codes: np.ndarray) -> np.ndarray:
        """Codes that are about to be looked up. Only a damaged file has others than those of the categories."""
        if codes.size and not -1 <= codes.min() <= codes.max() < len(self._ids):
            raise StoreError("a stored column names a category that it lacks. Find the file with tdfunc.verify_store.")
        return codes

    def _read(self, ids: Sequence[int]) -> list[Any]:
        used = np.unique(self.checked(np.array(ids, np.int64)))
        used = used[used >= 0]
        labels = dict(zip(used.tolist(), self.labels._table.get(self._ids[used].tolist()), strict=True))
        return list(map(labels.get, ids))

    def position(self, value: Any) -> Fraction:
        if value not in self.places:
            raise TypeError(f"{value!r} is not among the categories of this column.")
        return Fraction(self.places[value])

    def _is_in_order(self, other: "Categories") -> bool:
        known = [self.places[label] for label in other.places if label in self.places]
        return not other.ordered or (self.ordered and known == sorted(known))

    def recoded(self, column: "TypedColumn") -> Tensor:
        source = column._type
        if not self._is_in_order(source):
            raise self.refusal("other categories", "Give both the same categories, in one order")
        places = np.array([*[self.places.get(label, -2) for label in source.places], -1])
        codes = torch.as_tensor(places[source.checked(column._readable().numpy())])
        if (codes == -2).any():
            raise self.refusal("other categories", "Give both the same categories")
        return codes

    def candidates(self, columns: Sequence["TypedColumn"]) -> Iterator[ColumnType]:
        types = [column._type for column in columns]
        if ordered := [each for each in types if each.ordered]:  # nothing tells where a new category would belong
            yield max(ordered, key=lambda each: len(each.labels))
            return
        known, parts = set(self.places), [self.labels]
        for each in types:
            if new := [code for label, code in each.places.items() if label not in known]:
                known.update(each.places)
                parts.append(each.labels[new])
        yield Categories(self.labels._join(parts, lambda codes: torch.cat(list(codes)))) if parts[1:] else self

    def __str__(self) -> str:
        return "ordered category" if self.ordered else "category"


def type_described(found: Any, labels: "Column | None") -> ColumnType:
    """The inverse of `ColumnType.described`, for a description that may be damaged."""
    family: Any = {each.family: each for each in (Integers, Times, Categories)}[found["family"]]
    if any([type(found[name]) is not kind for name, kind in family.fields.items()]):
        raise ValueError("a column's type has a field of the wrong kind")
    if (family is Categories) != (labels is not None and len(labels.shape) == 1):
        raise ValueError("a column's categories do not fit its type")
    kind = family(*([labels] if family is Categories else []), **{name: found[name] for name in family.fields})
    return kind.but(arrow=True) if found["arrow"] else kind


# The columns.

#: From this many rows on, a join avoids a Python call for each row.
_LONG = 256


class Column(Coded):
    """One Python value for each row. It is exported under tensordict's name, `NonTensorStack`.

    `tdfunc.column` builds one. It indexes and iterates like a list of its plain values, and compares with a list or
    another column as a whole. Compared with a single value, it gives a mask of the rows, and so do `<` and its kin.

    >>> import numpy
    >>> days = tdfunc.column(numpy.array(["2026-01-01", "NaT", "2026-03-01"], "datetime64[D]"))
    >>> days > "2026-02-01", days.isna(), days[0]
    (tensor([False, False,  True]), tensor([False,  True, False]), datetime.date(2026, 1, 1))

    Args:
        values: The value of each row.
    """

    _is_python_value = True
    #: Whether rows come out wrapped in `NonTensorData`, as they do from tensordict's `get`.
    _wraps = False
    #: What a printed tree calls this column.
    _kind_name = "column"

    def __init__(self, *values: object) -> None:
        built = self.from_list(values, nested=False)
        self._bind(built._codes, built._table)

    @classmethod
    def _of(cls, codes: Tensor, table: Table) -> Any:
        leaf = object.__new__(TypedColumn if isinstance(table, ColumnType) else cls)
        leaf._bind(codes, table)
        return leaf

    @classmethod
    def from_list(cls, values: Sequence[Any], *, nested: bool = True) -> Self:
        """Build a column from a list.

        Args:
            values: The value of each row.
            nested: Make further dims of lists that have one length, unless they are wrapped in `NonTensorData`.

        Returns:
            A column with one dim for each level of lists.
        """
        shape, values = [len(values)], list(values)
        inner = (list, Column) if nested else Column
        while values and all(isinstance(v, inner) and len(v) == len(values[0]) > 0 for v in values):
            shape.append(len(values[0]))
            values = [value for row in values for value in row]
        return cls._from_flat(values, tuple(shape))

    @classmethod
    def _from_flat(cls, values: Sequence[Any], shape: Shape) -> Self:
        plain = [value.data if isinstance(value, Constant) else value for value in values]
        return cls._of(torch.arange(len(plain), device="cpu").reshape(shape), Table.of(plain))

    @classmethod
    def _filled(cls, value: Any, shape: Shape) -> Self:
        return cls._of(torch.zeros(shape, dtype=torch.int64, device="cpu"), Table.of([value]))

    def _blank(self, shape: Shape) -> "Column":
        """A column of this type that holds only gaps."""
        return Column._filled(None, shape)

    def _fitted(self, source: "Column") -> "Column":
        """`source`, ready to be written into this column. It raises if this column cannot hold the values."""
        return source

    @property
    def shape(self) -> torch.Size:
        """The same as `batch_size`."""
        return self._codes.shape

    def _map(self, fn: LeafFn) -> Self:
        # The codes are copied, or a write into the result would change the source's column but not its tensors.
        return self._move(fn if isinstance(fn, Viewing) else torch.clone, (), ())

    def _move(self, fn: LeafFn, old: Shape, new: Shape, rename: Rename = None) -> Self:
        with ids_held():  # until the new leaf is bound, nothing else keeps the ids that it copied
            return self._with(fn(self._codes))

    def _join(self, parts: Sequence[Coded], fn: Callable[[Sequence[Tensor]], Tensor]) -> Self:
        """Neither a few new rows nor a long `cat` decodes the strings that are there."""
        if any([isinstance(part, TypedColumn) for part in parts]):
            typed = in_one_type(parts)
            return typed[0]._with(fn([part._codes for part in typed]))  # type: ignore[return-value]
        sizes = [part._codes.numel() for part in parts]
        largest = parts[sizes.index(max(sizes))]._table
        others = sum([size for part, size in zip(parts, sizes, strict=True) if part._table is not largest])
        with ids_held():
            if not others or max(sizes) < _LONG or not all([is_untracked(part._codes) for part in parts]):
                return super()._join(parts, fn)
            if 8 * (others + len(largest.objects)) < largest.fixed <= 2 * max(sizes):
                return self._with(*_extend_table(largest, parts, fn))
            used, codes = zip(*[_renumbered(part) for part in parts], strict=True)
            firsts = itertools.accumulate(map(len, used), initial=0)
            joined = fn([local + first for local, first in zip(codes, firsts, strict=False)])
            return self._with(joined, Table.merged([part._table for part in parts], used))

    def _tensors(self) -> list[Tensor]:
        return []

    def _unwrapped(self) -> Any:
        return self if self.shape or is_vmapped(self._codes) else self.tolist()

    def _flat(self) -> list[Any]:
        with ids_held():
            return self._table.get(to_list(self._readable().flatten()))

    def tolist(self) -> Any:
        """Read the whole column.

        Returns:
            The values, in lists nested as deep as the column has dims.
        """
        return to_nested_lists(self._flat(), tuple(self.shape))

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))] if self._wraps else self.tolist())

    def __getitem__(self, index: Any) -> Any:
        part = self._move(lambda codes: codes[index], (), ())
        if self._wraps:
            return part._wrapped()
        return part if part.shape else part.tolist()

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._read_only:
            raise RuntimeError(f"this column is read-only, since {self._read_only}.")
        shape = tuple(self._codes[index].shape)
        rows = column(value, shape) if shape and isinstance(value, (list, Column)) else Column._from_flat([value], ())
        self._codes[index] = self._import(rows)

    def _wrapped(self) -> Any:
        """This leaf as tensordict's `get` gives it: its rows, or its only row, are `NonTensorData`."""
        if not self.shape and not is_vmapped(self._codes):
            cell = Constant(self.tolist())
            cell._cell = True
            return cell
        wrapper = self._with(self._codes)
        wrapper._wraps = True
        return wrapper

    def __eq__(self, other: object) -> Any:
        if isinstance(other, (list, Column)) or not self.shape:
            return equal_value(self.tolist(), other.tolist() if isinstance(other, Column) else unwrap(other))
        return self._mask(map(equal_value, self._flat(), itertools.repeat(unwrap(other))))

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return ~equal if isinstance(equal, Tensor) else not equal

    def _ordered(self, compare: Callable[[Any, Any], Any], other: object) -> Tensor:
        """The mask for `<` or one of its kin. It is false in a gap."""
        others = other._flat() if isinstance(other, Column) else [unwrap(other)] * self._codes.numel()
        pairs = zip(self._flat(), others, strict=True)
        return self._mask([not is_gap(a) and not is_gap(b) and bool(compare(a, b)) for a, b in pairs])

    def __lt__(self, other: object) -> Tensor:
        return self._ordered(operator.lt, other)

    def __le__(self, other: object) -> Tensor:
        return self._ordered(operator.le, other)

    def __gt__(self, other: object) -> Tensor:
        return self._ordered(operator.gt, other)

    def __ge__(self, other: object) -> Tensor:
        return self._ordered(operator.ge, other)

    def isna(self) -> Tensor:
        """Find the gaps.

        Returns:
            A mask of the rows that hold `None` or NaN.
        """
        if self._table.is_text and is_untracked(self._codes):
            return torch.from_numpy(self._table.text_gaps(self._codes.flatten().numpy())).reshape(self.shape)
        return self._mask(map(is_gap, self._flat()))

    def to_tensor(self, gap: float | None = None) -> Tensor:
        """The numbers that a column of integers, booleans, times or categories is made of.

        >>> import numpy
        >>> counts = tdfunc.freeze({"n": numpy.ma.array([4, 5], mask=[False, True])}, [2])["n"]
        >>> counts.tolist(), counts.to_tensor(gap=-1)
        ([4, None], tensor([ 4, -1]))

        Args:
            gap: What to put in the gaps. A float gives float64. By default a gap raises.

        Returns:
            A tensor on the CPU. Integers and booleans keep their dtype. A category gives its position in `categories`,
            and a time the count of its unit, from 1970 in UTC.
        """
        raise TypeError("this column holds Python values, and not numbers, times or categories. Use tolist().")

    @property
    def categories(self) -> list[Any] | None:
        """The values that a column of categories may hold, in order, or `None` for any other column."""
        return list(self._table.places) if isinstance(self._table, Categories) else None

    def __bool__(self) -> bool:
        return bool(len(self) if self.shape else self.tolist())

    def _matches(self, other: "Column") -> Tensor:
        """Which rows hold the same value in both columns."""
        return self._mask(map(equal_value, self._flat(), other._flat()))

    def _mask(self, flags: Iterable[bool]) -> Tensor:
        return torch.tensor(list(flags), dtype=torch.bool, device="cpu").reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_column, kept_for_spawn(self._used())

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.tolist())

    def __repr__(self) -> str:
        return f"NonTensorStack(batch_size={list(self.shape)})"


def _renumbered(leaf: Coded) -> tuple[Tensor, Tensor]:
    """Ascending ids that cover those in use, and the column's codes as positions among them."""
    if not leaf._table.objects and len(leaf._table) <= 2 * leaf._codes.numel():  # copying all is quicker than choosing
        return torch.arange(len(leaf._table), device="cpu"), leaf._codes
    if len(leaf._table) > 8 * leaf._codes.numel():
        return leaf._codes.unique(return_inverse=True)
    is_used = torch.zeros(len(leaf._table), dtype=torch.bool, device="cpu")
    is_used[leaf._codes] = True
    return is_used.nonzero().flatten(), (is_used.cumsum(0) - 1)[leaf._codes]


def _extend_table(
    table: Table, parts: Sequence[Coded], fn: Callable[[Sequence[Tensor]], Tensor]
) -> tuple[Tensor, Table]:
    """The joined codes, and `table` with the values of the parts that use another one added."""
    added: list[Any] = []
    codes = []
    for part in parts:
        if part._table is table:
            codes.append(part._codes)
        else:
            used, local = part._used()
            codes.append(local + len(table) + len(added))
            added += used
    return fn(codes), table.extended(added)


class TypedColumn(Column):
    """A column whose codes are its values, and whose table is a `ColumnType`. Nothing here loops over rows."""

    __array_ufunc__ = None  # NumPy then leaves `datetime64 < column` to us

    @classmethod
    def _from_codes(cls, codes: Tensor, gaps: Tensor, kind: ColumnType) -> "TypedColumn":
        """A column with a copy of `codes`, whatever they hold where there are `gaps`."""
        return cls._of(codes.masked_fill(gaps, kind.gap), kind)

    @classmethod
    def _from_numbers(cls, values: Tensor, gaps: Tensor | None = None) -> "TypedColumn":
        """Integers or booleans that may have gaps."""
        kind = Integers(str(values.dtype).removeprefix("torch."))
        codes = (values.view(torch.int64) if values.dtype == torch.uint64 else values.long()).cpu()
        gaps = torch.zeros_like(codes, dtype=torch.bool) if gaps is None else gaps
        return cls._from_codes(codes, gaps, kind.avoiding(codes.masked_fill(gaps, 0)))

    @classmethod
    def _from_parts(cls, codes: Tensor, described: Any, categories: Column | None) -> "TypedColumn":
        return cls._of(codes.cpu(), type_described(described, categories))

    def _parts(self) -> tuple[Tensor, dict[str, Any], Column | None]:
        """The codes, the type as JSON, and any categories, from which `_from_parts` rebuilds this column."""
        return self._codes, self._type.described(), self._type.labels if self._is(Categories) else None

    @property
    def _type(self) -> Any:
        return self._table

    def _is(self, family: type[ColumnType]) -> bool:
        return isinstance(self._table, family)

    @property
    def _has_numbers(self) -> bool:  # type: ignore[override]
        return self._is(Integers) and not self._type.index

    @property
    def _kind_name(self) -> str:  # type: ignore[override]
        return str(self._type)

    def _blank(self, shape: Shape) -> Column:
        return self._with(torch.full(shape, self._type.gap, dtype=torch.int64, device="cpu"))

    def _fitted(self, source: Column) -> "TypedColumn":
        return as_type(source, self._type)

    def _import(self, source: Any) -> Tensor:
        return self._fitted(source)._codes.clone()

    def _map(self, fn: LeafFn) -> Any:
        """Numbers go through `fn` as a tensor would, and keep their gaps. Among floats, a gap is NaN."""
        if not self._has_numbers or isinstance(fn, Viewing) or fn is torch.clone:
            return super()._map(fn)
        gaps = self.isna()
        out = fn(values := self._type.values(self._codes.masked_fill(gaps, 0)))
        if out.is_floating_point() or out.is_complex():
            return out.masked_fill(gaps.to(out.device), math.nan)
        if out is values or out.is_meta:
            return super()._map(torch.clone)
        if is_vmapped(self._codes):  # the results would have to be read, to find a code that is free for the gaps
            raise RuntimeError("inside vmap, integers with gaps can only be moved or made floats. Use to_tensor(gap).")
        mapped = self._from_numbers(out, gaps)
        return mapped._with(mapped._codes, mapped._type.but(arrow=self._type.arrow))

    def isna(self) -> Tensor:
        return self._codes == self._type.gap

    def to_tensor(self, gap: float | None = None) -> Tensor:
        gaps = self.isna()
        if gap is None and gaps.any():
            raise ValueError("this column has gaps. Say what to put in them, as in to_tensor(gap=0).")
        if isinstance(gap, float):
            values = self._type.values(self._codes) if self._is(Integers) else self._codes
            return values.double().masked_fill(gaps, gap)
        if not self._is(Integers):
            return self._codes.masked_fill(gaps, gap or 0)
        unreserved = self._type.but(gap=None)
        return self._type.values(self._codes.masked_fill(gaps, unreserved.code(gap or 0)))

    def _position(self, value: Any) -> Any:
        value = value.item() if isinstance(value, Tensor) else value
        return self._type.position(self._type.parsed(value) if isinstance(value, str) and self._is(Times) else value)

    def _below(self, bound: int) -> Tensor:
        """`codes < bound`, in the order of the values, for an integer of any size."""
        codes = self._type.ordered_codes(self._codes)
        return codes <= min(bound - 1, -GAP - 1) if bound > GAP else torch.zeros_like(codes, dtype=torch.bool)

    def _ordered(self, compare: Callable[[Any, Any], Any], other: object) -> Tensor:
        if self._is(Categories) and not self._type.ordered and compare is not operator.eq:
            raise TypeError("these categories have no order, so they are compared only with == and !=.")
        other = unwrap(other)
        if isinstance(other, np.ndarray):
            other = torch.tensor(other) if other.dtype.kind in "biuf" else column(other)
        if isinstance(other, Tensor) and other.ndim and not self._is(Integers):
            other = Column._from_flat(other.flatten().tolist(), tuple(other.shape))
        if isinstance(other, Tensor) and self._is(Integers):
            return compare(self._type.values(self._codes), other.cpu()) & ~self.isna()
        if isinstance(other, Column):
            a, b = in_one_type([self, other])
            return compare(a._type.ordered_codes(a._codes), b._type.ordered_codes(b._codes)) & ~a.isna() & ~b.isna()
        return self._compared(compare, other)

    def _compared(self, compare: Callable[[Any, Any], Any], value: object) -> Tensor:
        """Compare each row with one value, exactly. A row is below it, at it or above it."""
        if is_gap(value):
            return torch.zeros_like(self._codes, dtype=torch.bool)
        position = min(max(self._position(value), 2 * GAP), -2 * GAP)
        below, not_above = self._below(math.ceil(position)), self._below(math.floor(position) + 1)
        return compare(1 - below.to(torch.int8) - not_above.to(torch.int8), 0) & ~self.isna()

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Column) and other.shape == self.shape:
            return bool(self._matches(other).all())
        if isinstance(other, (list, Column)) or not (self.shape or is_vmapped(self._codes)):
            return super().__eq__(other)
        if isinstance(other := unwrap(other), (Tensor, np.ndarray)):
            return self._ordered(operator.eq, other)
        try:
            return self.isna() if other is None else self._compared(operator.eq, other)
        except TypeError:  # a value of another kind is in no row
            return torch.zeros_like(self._codes, dtype=torch.bool)

    def _matches(self, other: Column) -> Tensor:
        try:
            a, b = in_one_type([self, other])
        except MismatchError:
            return super()._matches(other)
        return a._codes == b._codes

    def __reduce__(self) -> tuple[Any, ...]:
        codes, described, categories = self._parts()
        codes = codes if codes.nbytes == codes.untyped_storage().nbytes() else codes.clone()
        return restore_column, kept_for_spawn((categories, codes, described))

    def __repr__(self) -> str:
        return f"NonTensorStack({self._type}, batch_size={list(self.shape)})"


def _with_a_type(plain: Any, kind: ColumnType) -> TypedColumn:
    """A column of Python values in the type `kind`. If that is one of categories, they are the column's own."""
    values, positions = plain._used()
    try:
        if isinstance(kind, Categories):
            labels = [value for value in dict.fromkeys(values) if not is_gap(value)]
            kind = Categories(Column._from_flat(labels, (len(labels),)))
        codes = [kind.code(value) for value in values]
    except TypeError as error:
        raise MismatchError(f"{str(error).rstrip('.')}. Convert the values, or the column.") from None
    return Column._of(torch.tensor(codes, dtype=torch.int64, device="cpu")[positions], kind)


def as_type(source: Column, kind: ColumnType) -> TypedColumn:
    """A column with the same values in this type. It raises `MismatchError` if any would change."""
    typed = source if isinstance(source, TypedColumn) else _with_a_type(source, kind)
    if typed._type is kind or typed._type == kind:
        return typed._with(typed._codes, kind)
    if not typed._is(type(kind)):
        raise kind.refusal(typed._type)
    return TypedColumn._from_codes(kind.recoded(typed), typed.isna(), kind)


def in_one_type(columns: Sequence[Any]) -> list[TypedColumn]:
    """Columns, of which some have a type, in one type that holds them all."""
    first = next(each._type for each in columns if isinstance(each, TypedColumn))
    typed = [each if isinstance(each, TypedColumn) else _with_a_type(each, first) for each in columns]
    others = [each for each in typed if each._type is not first and each._type != first]
    if not others:
        return [each._with(each._codes, first) for each in typed]
    error = first.refusal(others[0]._type)
    for kind in first.candidates([each for each in typed if each._is(type(first))]):
        try:
            return [as_type(each, kind) for each in typed]
        except MismatchError as refused:
            error = refused
    raise error


def with_gaps(values: Tensor, gaps: Tensor) -> "Tensor | TypedColumn":
    """Numbers of which some may be missing: floats with NaN there, and integers or booleans as a column."""
    if values.is_floating_point() or values.is_complex():
        return values.masked_fill(gaps, math.nan)
    return TypedColumn._from_numbers(values, gaps)


def restore_column(values: Any, codes: Tensor, described: Any = None) -> Column:
    """Pickles name this function, so its place and arguments are fixed. With a type, `values` are its categories."""
    if described is not None:
        return TypedColumn._from_parts(codes, described, values)
    return Column._of(codes.cpu(), Table.of(values))


def to_nested_lists(values: list[Any], shape: Shape) -> Any:
    """Cut a flat list into nested lists of this shape."""
    if len(shape) < 2:
        return values if shape else values[0]
    step = len(values) // max(shape[0], 1)
    return [to_nested_lists(values[i * step : (i + 1) * step], shape[1:]) for i in range(shape[0])]


def from_nested_lists(values: Any, shape: Shape) -> list[Any] | None:
    """The inverse of `to_nested_lists`, or `None` if the lists do not have this shape."""
    flat = [values]
    for size in shape:
        if not all(isinstance(row, (list, tuple)) and len(row) == size for row in flat):
            return None
        flat = [value for row in flat for value in row]
    return flat


def _times(array: np.ndarray) -> TypedColumn:
    times = in_usual_unit(np.ma.filled(array, array.dtype.type("NaT")))
    unit = np.datetime_data(times.dtype)[0]
    kind = "duration" if times.dtype.kind == "m" else "date" if unit == "D" else "timestamp"
    return Column._of(torch.from_numpy(times.view(np.int64)).contiguous(), Times(kind, unit))


def column(values: Iterable[Any], batch_size: Sequence[int] | None = None) -> Column:
    """A leaf with one Python value for each row, which follows its rows through every batch operation.

    >>> t = tdfunc.freeze({"word": tdfunc.column(["a", "b", "c"])}, [3])
    >>> t[1]["word"], t.flip(0)["word"].tolist()
    ('b', ['c', 'b', 'a'])

    Args:
        values: The rows' values. A NumPy array gives its own shape, and its times stay an array.
        batch_size: For several batch dims, the shape of the nested lists in `values`.

    Returns:
        A `NonTensorStack`, to be stored in a tree.
    """
    if isinstance(values, (str, bytes)):
        raise TypeError("column takes one value for each row. To give all rows one string, store the string itself.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = _times(values)
    if isinstance(values, TypedColumn):
        if batch_size is not None and tuple(batch_size) != values.shape:
            raise MismatchError(f"column: the values have the shape {list(values.shape)}, not {list(batch_size)}.")
        return values.clone()
    if isinstance(values, np.ndarray) and batch_size is None:
        return Column._from_flat(values.ravel().tolist(), values.shape)
    rows = values.tolist() if isinstance(values, np.ndarray) else list(values)
    shape = (len(rows),) if batch_size is None else tuple(map(operator.index, batch_size))
    flat = from_nested_lists(rows, shape)
    if flat is None:
        raise MismatchError(f"column: the values are not lists nested in the shape {list(shape)}.")
    return Column._from_flat(flat, shape)


def listed_numbers(rows: Column, dtype: torch.dtype | None = None) -> Tensor | TypedColumn | None:
    """Python numbers among which is `None`, as `with_gaps` holds them, or `None` for any other column.

    By default the numbers choose the dtype, so there must be some.
    """
    if isinstance(rows, TypedColumn) or (rows._table.is_text and not rows.isna().all()):
        return None
    values, positions = rows._used()
    kinds = set(map(type, values))
    if type(None) not in kinds or not kinds <= {type(None), bool, int, float} or (dtype is None and len(kinds) == 1):
        return None
    if dtype is None:
        if float not in kinds and not all([x is None or GAP <= x < -GAP for x in values]):
            return None
        dtype = torch.get_default_dtype() if float in kinds else torch.int64 if int in kinds else torch.bool
    if dtype.is_floating_point or dtype.is_complex:
        return torch.tensor([math.nan if x is None else x for x in values], dtype=dtype, device="cpu")[positions]
    low = torch.tensor([x for x in values if x is not None and GAP <= x < GAP + len(values)], dtype=torch.int64)
    return as_type(rows, Integers(str(dtype).removeprefix("torch.")).avoiding(low))


def as_rows(values: list[Any], batch: Shape) -> Column | None:
    """A list as a column, if it is as long as the first batch dim. It is shared along dims that it is not nested in."""
    for n in range(len(batch), 0, -1):
        if (flat := from_nested_lists(values, batch[:n])) is not None:
            rows = Column._from_flat(flat, batch[:n] + (1,) * (len(batch) - n))
            return rows._with(rows._codes.expand(batch).clone())
    return None


def as_column(leaf: "Column | Constant", shape: Shape) -> Column:
    """A column as it is, or a constant spread over `shape`."""
    return leaf if isinstance(leaf, Column) else Column._filled(leaf.data, shape)


def _joined(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`torch.stack` and `torch.cat` of bare constants and columns, which collate functions use."""
    if func not in (torch.stack, torch.cat) or not all(isinstance(leaf, (Constant, Column)) for leaf in args[0]):
        return NotImplemented
    parts = [as_column(leaf, tuple(leaf.shape)) for leaf in args[0]]
    return parts[0]._join(parts, lambda codes: func(codes, *args[1:], **(kwargs or {})))._wrapped()


Constant.__torch_function__ = Column.__torch_function__ = classmethod(_joined)  # type: ignore[attr-defined]
