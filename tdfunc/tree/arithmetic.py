"""Operators and pointwise methods."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.defaults import with_same_keys
from tdfunc.core.node import Node
from tdfunc.core.pairwise import Special, pointwise
from tdfunc.core.unsigned import signed
from tdfunc.tree.operands import as_operand as as_operand
from tdfunc.tree.operands import by_leading_dims, equal_values, keep_python_values, safe_for_gradients, unequal_values
from tdfunc.tree.operands import call_pointwise as call_pointwise
from tdfunc.tree.operands import choose_rows as choose_rows

T = TypeVar("T")

_OPERANDS = (Node, Tensor, int, float, complex, torch.SymInt, torch.SymFloat, np.ndarray, np.generic, Mapping)
#: The torch functions that act leaf by leaf, each with its rule for entries that are not tensors.
POINTWISE: dict[str, Special | None] = {}


class Method(Protocol):
    """A method that returns the type of its tree."""

    @overload
    def __get__(self, instance: None, owner: type[T]) -> Callable[..., T]: ...
    @overload
    def __get__(self, instance: T, owner: type) -> Callable[..., T]: ...


def _method(name: str, special: Special | None = None) -> Method:
    op = getattr(torch, name)
    POINTWISE[name] = special

    def method(self: Node, *args: Any, **kwargs: Any) -> Any:
        return (
            call_pointwise(op, self, (self, *args), kwargs, special)
            if args or kwargs
            else safe_for_gradients(op, self)._map(op)
        )

    method.__name__, method.__qualname__ = name, f"Arithmetic.{name}"
    method.__doc__ = f"`torch.{name}` on every leaf."
    return method


def _operator(
    op: Callable[[Any, Any], Any], swap: bool = False, special: Special | None = None
) -> Callable[[T, Any], T]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        self, other = safe_for_gradients(op, self), safe_for_gradients(op, as_operand(self, other))
        return pointwise(op, (other, self) if swap else (self, other), special)

    return method


def _operators(op: Callable[[Any, Any], Any]) -> tuple[Callable[[T, Any], T], Callable[[T, Any], T]]:
    return _operator(op), _operator(op, swap=True)


class Arithmetic(Node):
    """Pointwise operations.

    Trees pair by key. Batch dims broadcast with batch dims, and features with features. A tensor operand broadcasts
    against the batch size. Constants and columns pass through from the first tree, except that `==` and `!=` compare
    them. The methods take `default=` for trees whose keys differ: a number or tensor that stands in for a missing leaf,
    or `"intersection"` to keep only the keys that all have.
    """

    __array_ufunc__ = None  # NumPy then leaves `array + tree` to us

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__ = _operator(operator.lt)
    __le__ = _operator(operator.le)
    __gt__ = _operator(operator.gt)
    __ge__ = _operator(operator.ge)
    __eq__ = _operator(operator.eq, special=equal_values)  # type: ignore[assignment]
    __ne__ = _operator(operator.ne, special=unequal_values)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Self:
        return self._map(torch.neg)

    def __pos__(self) -> Self:
        return self._map(operator.pos)

    def __abs__(self) -> Self:
        return self._map(torch.abs)

    def __invert__(self) -> Self:
        return self._map(torch.bitwise_not)

    def where(self, condition: Tensor | Node | bool, other: object, *, pad: complex | None = None) -> Self:
        """Choose each row from this tree or from another.

        >>> tdfunc.freeze({"x": [1, 2]}, [2]).where(torch.tensor([True, False]), 0)["x"]
        tensor([1, 0])

        Args:
            condition: A mask that lines up with the leading batch dims, a tree with a mask for each leaf, or a bool.
            other: A tree, a mapping, a tensor or a number.
            pad: The value of a leaf that only one of the two trees has, on the other side.

        Returns:
            The rows of this tree where `condition` holds, and those of `other` elsewhere.
        """
        sides = [self, other] if pad is None else with_same_keys([self, as_operand(self, other)], pad)
        return call_pointwise(torch.where, self, (condition, *sides), {}, choose_rows)

    def masked_fill(self, mask: Tensor, value: complex | Tensor) -> Self:
        """Put one value into some rows of every tensor.

        Args:
            mask: Booleans that line up with the leading batch dims.
            value: A number, or a tensor with no dims.

        Returns:
            A tree with the same dtypes. Constants and columns stay as they are.
        """

        def fill(x: Tensor, mask: Tensor) -> Tensor:
            if signed(x) is x:
                return x.masked_fill(mask, value)
            return torch.where(mask, signed(torch.as_tensor(value, dtype=x.dtype, device=x.device)), signed(x)).view(
                x.dtype
            )

        return pointwise(fill, (self, by_leading_dims(mask, [self])), keep_python_values)

    eq = _method("eq", equal_values)
    ne = _method("ne", unequal_values)
    abs = _method("abs")
    acos = _method("acos")
    add = _method("add")
    addcdiv = _method("addcdiv")
    addcmul = _method("addcmul")
    asin = _method("asin")
    atan = _method("atan")
    atan2 = _method("atan2")
    bitwise_and = _method("bitwise_and")
    bitwise_not = _method("bitwise_not")
    bitwise_or = _method("bitwise_or")
    bitwise_xor = _method("bitwise_xor")
    ceil = _method("ceil")
    clamp = _method("clamp")
    clamp_max = _method("clamp_max")
    clamp_min = _method("clamp_min")
    clip = _method("clip")
    cos = _method("cos")
    cosh = _method("cosh")
    div = _method("div")
    erf = _method("erf")
    erfc = _method("erfc")
    exp = _method("exp")
    expm1 = _method("expm1")
    floor = _method("floor")
    floor_divide = _method("floor_divide")
    fmod = _method("fmod")
    frac = _method("frac")
    ge = _method("ge")
    gt = _method("gt")
    isclose = _method("isclose")
    isfinite = _method("isfinite")
    isinf = _method("isinf")
    isneginf = _method("isneginf")
    isposinf = _method("isposinf")
    isreal = _method("isreal")
    isnan = _method("isnan")
    le = _method("le")
    lerp = _method("lerp")
    lgamma = _method("lgamma")
    log = _method("log")
    log10 = _method("log10")
    log1p = _method("log1p")
    log2 = _method("log2")
    logical_and = _method("logical_and")
    logical_not = _method("logical_not")
    logical_or = _method("logical_or")
    logical_xor = _method("logical_xor")
    lt = _method("lt")
    maximum = _method("maximum")
    minimum = _method("minimum")
    mul = _method("mul")
    nan_to_num = _method("nan_to_num")
    neg = _method("neg")
    pow = _method("pow")
    reciprocal = _method("reciprocal")
    relu = _method("relu")
    remainder = mod = _method("remainder")
    round = _method("round")
    rsqrt = _method("rsqrt")
    rsub = _method("rsub")
    sigmoid = _method("sigmoid")
    sign = _method("sign")
    sin = _method("sin")
    sinh = _method("sinh")
    sqrt = _method("sqrt")
    square = _method("square")
    sub = _method("sub")
    tan = _method("tan")
    tanh = _method("tanh")
    trunc = _method("trunc")
