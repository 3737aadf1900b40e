"""The operations whose result has one expression for each element. `OPERATIONS` has the C++ of each."""

import math
from typing import Any

import torch

from tdfunc.backends.cpu.statements import Access, Apply, Constant, Expression, Operation
from tdfunc.backends.cpu.values import Unsupported, Values
from tdfunc.graph.steps import Buffer, View

#: The dtypes that compiled code computes with. It only copies the others.
C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "bool",
}


def _functions(names: str, cost: int, arguments: str = "{0}") -> list[Operation]:
    """Operations that are the functions of the same names in scalars.h."""
    return [Operation(name, f"td::{name}({arguments})", cost) for name in names.split()]


#: To compile one more of torch's elementwise operations, add a line with its name. It gets all of the operation's
#: arguments in their declared order, converted to the dtype of the result. A string is joined to the name instead.
_OF_TORCH = [
    *_functions("abs ceil floor sign trunc", 1),
    *_functions("sqrt", 6),
    *_functions("acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2", 20),
    *_functions("sigmoid sin sinh tan tanh", 20),
    *_functions("digamma erfinv lgamma", 60),
    *_functions("atan2 hypot", 40, "{0}, {1}"),
    *_functions("copysign", 2, "{0}, {1}"),
    *_functions("silu gelu_none gelu_tanh", 30),
    *_functions("silu_backward gelu_backward_none gelu_backward_tanh logaddexp", 40, "{0}, {1}"),
    *_functions("softplus", 40, "{0}, {1}, {2}"),
    *_functions("elu softplus_backward", 30, "{0}, {1}, {2}, {3}"),
    *_functions("elu_backward", 30, "{0}, {1}, {2}, {3}, {4}, {5}"),
    *_functions("special_erfcx special_log_ndtr special_ndtri", 59),
    *_functions("nextafter", 8, "{0}, {1}"),
    Operation("addcdiv", "{0} + {3} * {1} / {2}", 8),
    Operation("addcmul", "{0} + {3} * {1} * {2}", 3),
    Operation("bitwise_and", "{0} & {1}"),
    Operation("bitwise_or", "{0} | {1}"),
    Operation("bitwise_xor", "{0} ^ {1}"),
    *[Operation(name, "td::shift_left({0}, {1})") for name in ("bitwise_left_shift", "__lshift__")],
    *[Operation(name, "td::shift_right({0}, {1})") for name in ("bitwise_right_shift", "__rshift__")],
    *[Operation(name, "td::max({0}, {1})", 2) for name in ("maximum", "clamp_min")],
    *[Operation(name, "td::min({0}, {1})", 2) for name in ("minimum", "clamp_max")],
    Operation("celu", "td::elu({0}, {1}, decltype({1})(1), 1 / {1})", 30),
    Operation("fmax", "({0} > {1}) | ({1} != {1}) ? {0} : {1}", 3),
    Operation("fmin", "({0} < {1}) | ({1} != {1}) ? {0} : {1}", 3),
    Operation("frac", "{0} - td::trunc({0})", 2),
    Operation("hardtanh", "td::min(td::max({0}, {1}), {2})", 4),
    Operation("hardtanh_backward", "({1} <= {2}) | ({1} >= {3}) ? 0 : {0}", 4),
    Operation("leaky_relu", "{0} > 0 ? {0} : {0} * {1}", 3),
    Operation("leaky_relu_backward", "{1} > 0 ? {0} : {0} * {2}", 3),
    Operation("lerp", "td::lerp({0}, {1}, {2})", 5),
    Operation("mul", "{0} * {1}"),
    Operation("neg", "-{0}"),
    Operation("reciprocal", "1 / {0}", 6),
    Operation("relu", "{0} < 0 ? 0 : {0}"),
    Operation("rsqrt", "1 / td::sqrt({0})", 12),
    Operation("sgn", "td::sign({0})"),
    Operation("sigmoid_backward", "{0} * (1 - {1}) * {1}", 3),
    Operation("special_xlog1py", "td::times_logarithm({0}, {1}, td::log1p({1}))", 25),
    Operation("tanh_backward", "{0} * (1 - {1} * {1})", 3),
    Operation("threshold", "{0} <= {1} ? {2} : {0}", 2),
    Operation("threshold_backward", "{1} <= {2} ? 0 : {0}", 2),
    Operation("xlogy", "td::times_logarithm({0}, {1}, td::log({1}))", 25),
]
#: These get their arguments in the dtype in which torch compares them.
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
#: What the others are put together from.
_PARTS = [
    *[Operation(name, f"{{0}} {sign} {{1}}") for name, sign in (_COMPARISONS | {"add": "+", "sub": "-"}).items()],
    *_functions("pow", 40, "{0}, {1}"),
    *[
        each._replace(is_serial=True)
        for each in _functions("floor_divide fmod remainder truncated_divide", 60, "{0}, {1}")
    ],
    Operation("whole_power", "td::whole_power({0}, {1})", 30, is_serial=True),
    Operation("multiply_add", "td::multiply_add({0}, {1}, {2})"),
    *_functions("round", 1),
    *_functions("trigamma", 60),
    Operation("bitwise_not", "~{0}"),
    Operation("convert", "{0}"),
    Operation("div", "{0} / {1}", 6),
    Operation("logical_not", "!{0}"),
    Operation("same_bits", "td::Bits({0})"),
    Operation("signbit", "td::is_negative({0})"),
    Operation("where", "{0} ? {1} : {2}"),
    Operation("checked_divisor", "td::checked_divisor({0}, {report})", 3),
    Operation("checked_index", "td::checked_index({0} ^ hidden_zero, {1}, {2}, {report})", 5),
    Operation("require", "{report}.unless({0})", 2),
]
OPERATIONS = {operation.name: operation for operation in _OF_TORCH + _PARTS}
_DIRECT = {operation.name for operation in _OF_TORCH}
_REGISTERED: dict[object, Operation] = {}

_LOGICAL = {"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor"}
#: The operations that give one number everywhere.
FILLS = dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"], 0)
FILLS |= dict.fromkeys(["empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"], 0)
FILLS |= dict.fromkeys(["ones", "ones_like", "new_ones"], 1)


def register(op: Any, code: str, definitions: str = "", cost: int = 50, is_serial: bool = False) -> None:
    """Have `jit` compile an elementwise operator that a higher layer defines.

    Args:
        op: An overload, such as `torch.ops.tdfunc.threefry32.default`, with one result.
        code: A C++ expression, in which `{0}`, `{1}` and so on are the arguments. A tensor's element has its own
            dtype, an int is an `int64_t`, and a float has the dtype of the result.
        definitions: C++ that the code needs. It may use scalars.h. Operators that have the same text share it.
        cost: About how many instructions an element takes.
        is_serial: Whether the code cannot be vectorized, as a loop with a condition cannot.
    """
    _REGISTERED[op] = Operation(op.__name__.partition(".")[0], code, cost, definitions, is_serial)


def is_registered(op: Any) -> bool:
    return op in _REGISTERED


def converted(expression: Expression, dtype: torch.dtype) -> Expression:
    if expression.dtype == dtype:
        return expression
    if expression.dtype == torch.bool and dtype.is_floating_point:  # g++ vectorizes a choice, but not this conversion
        return apply("where", expression, Constant(1, dtype), 0)
    if expression.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
        expression = converted(expression, torch.int64)  # so that it wraps around, as in torch
    return Apply(OPERATIONS["convert"], dtype, (expression,))


def apply(name: str, *operands: Expression | float) -> Apply:
    """An operation on expressions of one dtype, apart from a condition, and on numbers, which are converted to it."""
    dtype = [x.dtype for x in operands if isinstance(x, Expression)][-1]
    arguments = tuple([x if isinstance(x, Expression) else Constant(x, dtype) for x in operands])
    return Apply(OPERATIONS[name], torch.bool if name in _COMPARISONS else dtype, arguments)


def require(values: Values, shape: tuple[int, ...], valid: Expression, error: type[Exception], problem: str) -> None:
    """Append a check that each element of `valid` is true."""
    values.computed(shape, Apply(OPERATIONS["require"], torch.int32, (valid,), values.failure(error, problem)))


class _Elementwise:
    """Builds expressions for the elements of one result."""

    def __init__(self, values: Values, result: Buffer) -> None:
        self.values, self.shape, self.dtype = values, result.shape, result.dtype

    def operand(self, value: Any, dtype: torch.dtype | None = None) -> Expression:
        """A view, a number or an expression, converted to `dtype` or to that of the result."""
        if isinstance(value, View):
            value = self.values.read(value, self.shape)
        dtype = dtype or self.dtype
        return converted(value, dtype) if isinstance(value, Expression) else Constant(value, dtype)

    def apply(self, name: str, *operands: Any, dtype: torch.dtype | None = None) -> Apply:
        """A value of the result's dtype, from operands that are converted to `dtype` first."""
        return Apply(OPERATIONS[name], self.dtype, tuple([self.operand(value, dtype) for value in operands]))

    def add(self, name: str, a: Any, b: Any, alpha: float) -> Apply:
        return self.apply(name, a, b if alpha == 1 else self.apply("mul", b, alpha))

    def where(self, condition: Any, a: Any, b: Any) -> Apply:
        return apply("where", self.operand(condition, torch.bool), self.operand(a), self.operand(b))

    def clamp(self, x: Any, low: Any, high: Any) -> Expression:
        x = self.operand(x) if low is None else self.apply("maximum", x, low)
        return x if high is None else self.apply("minimum", x, high)

    def divide(self, a: Any, b: Any, rounding_mode: str | None = None) -> Expression:
        if rounding_mode is None:
            return self.apply("div", a, b)
        return self.divide_to_whole("floor_divide" if rounding_mode == "floor" else "truncated_divide", a, b)

    def divide_to_whole(self, name: str, a: Any, b: Any) -> Expression:
        a, b, size = self.operand(a), self.operand(b), 256**self.dtype.itemsize
        if not self.dtype.is_floating_point:
            divisor = int(b.value) if isinstance(b, Constant) else 0
            if name in ("remainder", "floor_divide") and 0 < divisor < size // 2 and divisor.bit_count() == 1:
                is_rest = name == "remainder"
                return (
                    apply("bitwise_and", a, divisor - 1)
                    if is_rest
                    else apply("__rshift__", a, divisor.bit_length() - 1)
                )
            if not divisor % size:
                failure = self.values.failure(RuntimeError, "an integer was divided by zero")
                b = self.apply("checked_divisor", b)._replace(failure=failure)
        return self.apply(name, a, b)

    def power(self, base: Any, exponent: Any) -> Expression:
        if not isinstance(exponent, View) and exponent in (0, 1, 2, 3):
            result = x = self.operand(base if exponent else 1)
            for _ in range(int(exponent) - 1):
                result = self.apply("mul", result, x)
            return result
        if not self.dtype.is_floating_point:
            return self.apply("whole_power", base, exponent)
        if not isinstance(exponent, View) and exponent == 0.5:
            return self.apply("sqrt", base)
        if not isinstance(exponent, View) and exponent in (-0.5, -1, -2):
            return self.apply("reciprocal", self.power(base, -exponent))
        return self.apply("pow", base, exponent)

    def without_specials(self, x: View, nan: float | None, high: float | None, low: float | None) -> Expression:
        value = self.operand(x)
        if not self.dtype.is_floating_point:
            return value
        largest = torch.finfo(self.dtype).max
        result = self.where(apply("eq", value, math.inf), largest if high is None else high, value)
        result = self.where(apply("eq", value, -math.inf), -largest if low is None else low, result)
        return self.where(apply("ne", value, value), nan or 0, result)

    def arange(self, start: float = 0, step: float = 1, **_: Any) -> Expression:
        if not self.dtype.is_floating_point:
            return self.operand(Access(None, (int(step),), int(start)))
        return self.operand(apply("add", apply("mul", converted(Access(None, (1,)), torch.float64), step), start))

    def linspace(self, start: Any, end: Any, steps: int, **_: Any) -> Expression:
        """Each half is measured from its own end, so that both ends are exact."""
        if isinstance(start, View) or isinstance(end, View) or steps < 2 or not self.dtype.is_floating_point:
            raise Unsupported
        step, position = self.apply("div", self.apply("sub", end, start), steps - 1), Access(None, (1,))
        rising = self.apply("add", start, self.apply("mul", step, position))
        falling = self.apply("sub", end, self.apply("mul", step, Access(None, (-1,), steps - 1)))
        return self.where(apply("lt", position, steps // 2), rising, falling)

    def triangle(self, name: str, x: View, diagonal: int) -> Apply:
        above_diagonal = Access(None, (*[0] * (len(self.shape) - 2), -1, 1))
        return self.where(apply("le" if name == "tril" else "ge", above_diagonal, diagonal), x, 0)


def _common_dtype(*operands: Any) -> torch.dtype:
    """The dtype in which torch compares these."""
    like = [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, View) else x for x in operands]
    return torch.result_type(*like)


def _float_dtype(x: View) -> torch.dtype:
    return x.dtype if x.dtype.is_floating_point else torch.float32


def pointwise(values: Values, op: Any, name: str, given: dict[str, Any], result: Buffer) -> Expression | None:
    """The expression for an operation's result, or `None` if it is not one of these. `given` has all its arguments."""
    each, operands = _Elementwise(values, result), list(given.values())
    if op in _REGISTERED:
        dtypes = [getattr(x, "dtype", torch.int64 if isinstance(x, int) else None) for x in operands]
        return Apply(_REGISTERED[op], result.dtype, tuple(map(each.operand, operands, dtypes)))
    if (direct := "_".join([name, *[x for x in operands if isinstance(x, str)]])) in _DIRECT:
        return each.apply(direct, *[x for x in operands if not isinstance(x, str)])
    if name in _COMPARISONS:
        return each.apply(name, *operands, dtype=_common_dtype(*operands))
    if name in _LOGICAL or name == "logical_not":
        return each.apply(_LOGICAL.get(name, name), *operands, dtype=torch.bool)
    match name:
        case "copy" | "clone" | "_to_copy" | "convert_element_type":
            return each.operand(given.get("src", operands[0]))
        case "full" | "full_like" | "new_full" | "fill" | "scalar_tensor":
            return each.operand(given.get("fill_value", given.get("value", operands[0])))
        case "add" | "sub":
            return each.add(name, operands[0], operands[1], given.get("alpha", 1))
        case "rsub":
            return each.add("sub", operands[1], operands[0], given["alpha"])
        case "div":
            return each.divide(*operands)
        case "floor_divide" | "remainder" | "fmod":
            return each.divide_to_whole(name, *operands)
        case "pow":
            return each.power(*operands)
        case "where":
            return each.where(*operands)
        case "masked_fill":
            return each.where(operands[1], operands[2], operands[0])
        case "clamp":
            return each.clamp(*operands)
        case "bitwise_not":
            return each.apply("logical_not" if result.dtype == torch.bool else name, *operands)
        case "round" if len(operands) == 1:
            return each.apply(name, *operands)
        case "polygamma" if operands[0] in (0, 1):
            return each.apply("trigamma" if operands[0] else "digamma", operands[1])
        case "isposinf" | "isneginf":
            return each.apply(
                "eq", *operands, math.inf if name == "isposinf" else -math.inf, dtype=_float_dtype(*operands)
            )
        case "isinf":
            return apply("eq", apply("abs", each.operand(operands[0], _float_dtype(operands[0]))), math.inf)
        case "nan_to_num":
            return each.without_specials(*operands)
        case "isnan":
            return each.apply("ne", *operands, *operands, dtype=operands[0].dtype)
        case "signbit":
            return each.apply(name, *operands, dtype=operands[0].dtype)
        case "arange":
            return each.arange(**given)
        case "linspace":
            return each.linspace(**given)
        case "eye":
            return each.operand(apply("eq", Access(None, (-1, 1)), 0))
        case "tril" | "triu":
            return each.triangle(name, *operands)
        case "reinterpret" if operands[0].dtype.itemsize == result.dtype.itemsize and result.dtype != torch.bool:
            return each.apply("same_bits", operands[0], dtype=operands[0].dtype)
    return None
