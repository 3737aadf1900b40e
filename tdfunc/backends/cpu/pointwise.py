"""Lowering the operations whose result has one expression for each element."""

import math
from typing import Any

import torch

from tdfunc.backends.cpu.statements import Access, Expression, Formula
from tdfunc.backends.cpu.values import Values
from tdfunc.graph.steps import Buffer, View

#: Pointwise operations that `jit` compiles for the CPU besides its own. Each has a C++ expression, in which `{0}`,
#: `{1}` and so on are the arguments in their own dtypes, and the definitions that this needs.
NATIVE_POINTWISE: dict[object, tuple[str, str]] = {}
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

_FUNCTIONS = (
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor log log10 log1p log2 sigmoid sign sin sinh sqrt tan "
    "tanh trunc"
)
#: Operations whose arguments are converted to the dtype of the result. Each has all of its arguments, in order.
_ARITHMETIC = {name: f"td::{name}({{0}})" for name in _FUNCTIONS.split()} | {
    "addcdiv": "{0} + {3} * {1} / {2}",
    "addcmul": "{0} + {3} * {1} * {2}",
    "atan2": "td::atan2({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_left_shift": "td::shift_left({0}, {1})",
    "bitwise_right_shift": "td::shift_right({0}, {1})",
    "__lshift__": "td::shift_left({0}, {1})",
    "__rshift__": "td::shift_right({0}, {1})",
    "clamp_max": "td::min({0}, {1})",
    "clamp_min": "td::max({0}, {1})",
    "lerp": "td::lerp({0}, {1}, {2})",
    "maximum": "td::max({0}, {1})",
    "minimum": "td::min({0}, {1})",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "rsqrt": "1 / td::sqrt({0})",
    "sgn": "td::sign({0})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGICAL = {"logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} ^ {1}", "logical_not": "!{0}"}
_FILLS = dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"], 0)
_FILLS |= dict.fromkeys(["empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"], 0)
_FILLS |= dict.fromkeys(["ones", "ones_like", "new_ones"], 1)
_POWERS = {0: "1", 1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}"}
_FLOAT_POWERS = {0.5: "td::sqrt({0})", -0.5: "1 / td::sqrt({0})", -1: "1 / {0}", -2: "1 / ({0} * {0})"}


def literal(number: float, dtype: torch.dtype) -> Formula:
    """A Python number, converted to `dtype`."""
    if not isinstance(number, float) and not dtype.is_floating_point:
        return Formula(f"int64_t({int(number) % 2**64}ull)", dtype)
    if math.isfinite(number):
        return Formula(float(number).hex(), dtype)
    return Formula('__builtin_nan("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf()", dtype)


def converted(expression: Expression, dtype: torch.dtype) -> Expression:
    if expression.dtype == dtype:
        return expression
    is_narrowed = expression.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16)
    return Formula("int64_t({0})" if is_narrowed else "{0}", dtype, (expression,))


class _Elementwise:
    """Builds expressions for the elements of one result."""

    def __init__(self, values: Values, result: Buffer) -> None:
        self.values, self.shape, self.dtype = values, result.shape, result.dtype

    def operand(self, value: Any, dtype: torch.dtype | None = None) -> Expression:
        """A view, a number or an expression, converted to `dtype` or to that of the result."""
        if isinstance(value, View):
            value = self.values.read(value, self.shape)
        dtype = dtype or self.dtype
        return converted(value, dtype) if isinstance(value, (Access, Formula)) else literal(value, dtype)

    def formula(self, code: str, *operands: Any, dtype: torch.dtype | None = None) -> Formula:
        """A value of the result's dtype, from operands that are converted to `dtype` first."""
        return Formula(code, self.dtype, tuple([self.operand(value, dtype) for value in operands]))

    def add(self, sign: str, a: Any, b: Any, alpha: float) -> Formula:
        return self.formula(f"{{0}} {sign} {{1}}", a, b if alpha == 1 else self.formula("{0} * {1}", b, alpha))

    def where(self, condition: Any, a: Any, b: Any) -> Formula:
        return Formula("{0} ? {1} : {2}", self.dtype, (self.operand(condition, torch.bool), *map(self.operand, (a, b))))

    def clamp(self, x: Any, low: Any, high: Any) -> Expression:
        x = self.operand(x) if low is None else self.formula("td::max({0}, {1})", x, low)
        return x if high is None else self.formula("td::min({0}, {1})", x, high)

    def divide(self, a: Any, b: Any, rounding_mode: str | None = None) -> Formula | None:
        if rounding_mode is None:
            return self.formula("{0} / {1}", a, b) if self.dtype.is_floating_point else None
        return self.divide_to_whole("floor_divide", a, b) if rounding_mode == "floor" else None

    def divide_to_whole(self, function: str, a: Any, b: Any) -> Formula:
        may_be_zero = not self.dtype.is_floating_point and (isinstance(b, View) or not b % 256**self.dtype.itemsize)
        return self.formula(f"td::{function}({{0}}, {'td::divisor({1}, failed)' if may_be_zero else '{1}'})", a, b)

    def power(self, base: Any, exponent: Any) -> Formula | None:
        known = _POWERS | _FLOAT_POWERS if self.dtype.is_floating_point else _POWERS
        if not isinstance(exponent, View) and exponent in known:
            return self.formula(known[exponent], base)
        return self.formula("td::pow({0}, {1})", base, exponent) if self.dtype.is_floating_point else None

    def arange(self, start: float = 0, step: float = 1, **_: Any) -> Formula:
        wide = torch.float64 if self.dtype.is_floating_point else torch.int64
        return self.formula("{0} + {1} * {2}", start, step, Access(None, (1,)), dtype=wide)


def _common_dtype(*operands: Any) -> torch.dtype:
    """The dtype in which torch compares these."""
    like = [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, View) else x for x in operands]
    return torch.result_type(*like)


def pointwise(values: Values, op: Any, name: str, given: dict[str, Any], result: Buffer) -> Expression | None:
    """The expression for an operation's result, or `None` if it is not one of these. `given` has all its arguments."""
    each, operands = _Elementwise(values, result), list(given.values())
    if op in NATIVE_POINTWISE:
        arguments = [
            each.operand(x, getattr(x, "dtype", torch.int64 if isinstance(x, int) else None)) for x in operands
        ]
        return Formula(NATIVE_POINTWISE[op][0], result.dtype, tuple(arguments))
    if name in ("floor_divide", "remainder"):
        return each.divide_to_whole(name, *operands)
    if name in _ARITHMETIC:
        return each.formula(_ARITHMETIC[name], *operands)
    if name in _COMPARISONS:
        return each.formula(f"{{0}} {_COMPARISONS[name]} {{1}}", *operands, dtype=_common_dtype(*operands))
    if name in _LOGICAL:
        return each.formula(_LOGICAL[name], *operands, dtype=torch.bool)
    if name in _FILLS:
        return each.operand(_FILLS[name])
    match name:
        case "copy" | "clone" | "_to_copy" | "convert_element_type":
            return each.operand(given.get("src", operands[0]))
        case "full" | "full_like" | "new_full" | "fill" | "scalar_tensor":
            return each.operand(given.get("fill_value", given.get("value", operands[0])))
        case "add" | "sub":
            return each.add("+" if name == "add" else "-", operands[0], operands[1], given.get("alpha", 1))
        case "rsub":
            return each.add("-", operands[1], operands[0], given["alpha"])
        case "div":
            return each.divide(*operands)
        case "pow":
            return each.power(*operands)
        case "where":
            return each.where(*operands)
        case "masked_fill":
            return each.where(operands[1], operands[2], operands[0])
        case "clamp":
            return each.clamp(*operands)
        case "bitwise_not":
            return each.formula("!{0}" if result.dtype == torch.bool else "~{0}", *operands)
        case "round" if len(operands) == 1:
            return each.formula("td::round({0})", *operands)
        case "isposinf" | "isneginf":
            return each.formula(
                "{0} == {1}", *operands, math.inf if name == "isposinf" else -math.inf, dtype=torch.float64
            )
        case "isnan":
            return each.formula("{0} != {0}", *operands, dtype=operands[0].dtype)
        case "arange":
            return each.arange(**given)
        case "reinterpret" if operands[0].dtype.itemsize == result.dtype.itemsize and result.dtype != torch.bool:
            return each.formula(f"td::same_bits<{C_TYPES[result.dtype]}>({{0}})", operands[0], dtype=operands[0].dtype)
    return None
