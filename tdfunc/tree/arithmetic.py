"""Operators and pointwise methods."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from tdfunc.core.construct import admit
from tdfunc.core.edit import find
from tdfunc.core.join import Join, longest
from tdfunc.core.node import Node, by_position, sequence_kind
from tdfunc.core.numbers import numbers_for
from tdfunc.core.packed import is_packed, parts_of
from tdfunc.core.pairwise import Special, pointwise, with_same_keys
from tdfunc.core.rows import broadcasts
from tdfunc.errors import MismatchError
from tdfunc.keys import as_path
from tdfunc.leaves.column import Column, as_column
from tdfunc.leaves.constant import Constant, UnbatchedTensor, equal_value
from tdfunc.leaves.entry import Leaf, is_passed_over, is_python_value, on_device_of, with_ndim
from tdfunc.leaves.plain import may_be_differentiated, signed
from tdfunc.leaves.ragged import is_jagged
from tdfunc.typing import Shape

# Preparing the operands of pointwise operations, and the rules for those that are constants or columns.

#: Operations whose slope is finite everywhere.
_SMOOTH = frozenset([operator.add, operator.sub, operator.mul, torch.add, torch.sub, torch.mul, torch.neg, torch.lerp])


def as_operand(tree: Node, value: Any) -> Any:
    """A mapping becomes a tree with the batch size of `tree`, and an array a tensor."""
    if isinstance(value, (Node, Tensor, int, float)) or value is None:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, (Mapping, np.ndarray)):
        return value
    if isinstance(value, np.ndarray):
        return admit(tree._plain()._make({}, ()), value, 0)
    return admit(tree._plain()._make({}, tree._batch, None, tree._device), _like_leaves(value, tree), 0)


def _like_leaves(value: Any, entry: Any) -> Any:
    """A mapping with doubles where `entry` has doubles, and children where it has sequences."""
    if isinstance(entry, Node) and isinstance(value, Mapping) and not isinstance(value, Node):
        return {key: _like_leaves(part, find(entry, as_path(key))) for key, part in value.items()}
    if sequence_kind(entry) is not None and isinstance(value, (tuple, list)):
        return _like_leaves(by_position(value), entry)
    is_double = isinstance(entry, Tensor) and entry.dtype in (torch.float64, torch.complex128)
    return numbers_for(value, entry.dtype, cast=False) if is_double else value


def by_leading_dims(mask: Any, trees: Sequence[Any]) -> Any:
    """Line a mask with too few dims up with the leading batch dims, as indexing does."""
    if isinstance(mask, bool):  # as `tree.all()` gives it
        return torch.tensor(mask, device="cpu")
    batch = longest([tree._batch for tree in trees if isinstance(tree, Node)] or [()])
    if not isinstance(mask, Tensor) or not 0 < mask.ndim < len(batch):
        return mask
    if broadcasts(tuple(mask.shape), batch[: mask.ndim]):
        return with_ndim(mask, len(batch))
    raise MismatchError(
        f"masks line up with the leading batch dims, and one of shape {list(mask.shape)} does not fit the batch size "
        f"{list(batch)} there. For later dims, give it a dim for each batch dim, as in mask[None]."
    )


def safe_for_gradients(op: Any, operand: Any) -> Any:
    """Unpack a tree that autograd watches, unless `op` has finite slopes.

    An unused leaf gets the gradient 0, and in a shared buffer that would meet a slope like that of `sqrt` at 0 as NaN.
    """
    if isinstance(operand, Node) and is_packed(operand) and op not in _SMOOTH and torch.is_grad_enabled():
        if any([isinstance(part, Tensor) and may_be_differentiated(part) for part in parts_of(operand).values()]):
            return operand._copy()
    return operand


def call_pointwise(
    op: Callable[..., Any], tree: Node, args: Sequence[Any], kwargs: Mapping[str, Any], special: Special | None = None
) -> Any:
    """`op(*args, **kwargs)`, leaf by leaf. The keyword `default` is not passed on, but makes the trees' keys agree."""
    default = kwargs.get("default")
    if "default" in kwargs:
        kwargs = {name: value for name, value in kwargs.items() if name != "default"}
    operands = [safe_for_gradients(op, as_operand(tree, value)) for value in (*args, *kwargs.values())]
    if default is not None:
        operands = with_same_keys(operands, default)
    if special is choose_rows:
        operands[0] = by_leading_dims(operands[0], operands)
    if not kwargs:
        return pointwise(op, operands, special)
    n, names = len(args), list(kwargs)
    return pointwise(lambda *xs: op(*xs[:n], **dict(zip(names, xs[n:], strict=True))), operands, special)


def equal_values(args: Sequence[Any], batch: Shape) -> Any:
    """Python values are compared, so that `(a == b).all()` does not overlook them."""
    if not all([is_python_value(arg) and not isinstance(arg, UnbatchedTensor) for arg in args]):
        return NotImplemented
    if all([isinstance(arg, Constant) for arg in args]):
        return torch.full(batch, equal_value(args[0].data, args[1].data), device="cpu")
    shape = longest([tuple(arg.shape) for arg in args if isinstance(arg, Column)])
    return as_column(args[0], shape)._matches(as_column(args[1], shape))


def unequal_values(args: Sequence[Any], batch: Shape) -> Any:
    equal = equal_values(args, batch)
    return equal if equal is NotImplemented else ~equal


def keep_python_values(args: Sequence[Any], batch: Shape) -> Any:
    """An operation on some rows leaves every constant as it is, even an `UnbatchedTensor`."""
    return args[0].clone() if is_passed_over(args[0]) else NotImplemented


def choose_rows(args: Sequence[Any], batch: Shape) -> Any:
    """`where` takes each row's string or ragged tensor from the side that the condition names."""
    condition, *sides = args
    special = [isinstance(side, Leaf) or (len(batch) > 0 and is_jagged(side)) for side in sides]
    if is_python_value(condition) and all(special):  # a tree of masks passed it through
        equal = equal_values(sides, batch)
        if equal is NotImplemented or not equal.all():
            raise MismatchError("the two sides differ here, and the condition has no mask for this key. Set one.")
        return sides[0].clone()
    if not isinstance(condition, Tensor) or not all(special):
        return NotImplemented
    join = Join(
        lambda xs: torch.where(with_ndim(on_device_of(condition, xs[0]), xs[0].ndim), xs[0], xs[1]), len(batch), batch
    )
    return join.entries(sides, [batch, batch])


# Operators and pointwise methods.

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
