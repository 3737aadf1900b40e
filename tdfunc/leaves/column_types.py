"""The types of columns that are arrays: numbers with gaps, times and categories.

Such a column's codes are its values, as int64, and one code stands for a gap. Its table is one of these types, which
stores nothing for the rows and only says what a code means. A type never changes.
"""

import copy
import datetime
import functools
import zoneinfo
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.errors import MismatchError, StoreError
from tdfunc.leaves.coded import Table
from tdfunc.leaves.entry import to_list
from tdfunc.leaves.segments import is_untracked

if TYPE_CHECKING:
    from tdfunc.leaves.column import Column, TypedColumn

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
