"""The C++ that `jit` compiles for a draw, so that it is fused with what follows it."""

import torch

from tdfunc.backends.cpu.pointwise import NATIVE_POINTWISE
from tdfunc.random.threefry import OPERATORS, rounds

#: Normal numbers are uniform ones put through this function.
_ERFINV = """
// erfinv(x) / x is smooth in w = -log(1 - x * x). The polynomials interpolate it at Chebyshev points, to within 5e-8:
// the first for w up to 5, and the second, in sqrt(w), for all larger w that a double can give.
template <class T> TD_INLINE T inverse_erf(T x) {
  const T size = td::abs(x), w = -td::log((1 - size) * (1 + size)), a = w - T(2.5), b = td::sqrt(td::abs(w)) - 4;
  const T near = T(1.501409360) + a * (T(2.466402791e-1) + a * (T(-4.177392875e-3) + a * (T(-1.252726392e-3)
    + a * (T(2.183493862e-4) + a * (T(-4.972419688e-6) + a * (T(-3.463985269e-6) + a * (T(4.681313477e-7)
    + a * (T(2.333596730e-8) + a * T(-8.931925945e-9)))))))));
  const T far = T(3.839783923) + b * (T(1.009492842) + b * (T(1.257013379e-3) + b * (T(-8.655246430e-4)
    + b * (T(3.313191816e-4) + b * (T(-1.267904570e-4) + b * (T(4.185897031e-5) + b * (T(-2.205979819e-5)
    + b * (T(2.676109213e-5) + b * (T(-1.524924817e-5) + b * (T(1.170348593e-6) + b * (T(1.558248390e-6)
    + b * T(-3.643451673e-7))))))))))));
  T y = size * (w < 5 ? near : far);
  if constexpr (sizeof(T) == 8) {  // one step of Halley's method gives a double all its digits
    const T error = size < 0.5 ? td::erf(y) - size : (1 - size) - td::erfc(y);
    const T step = error * td::exp(y * y) * 0.886226925452758;
    y -= step / (1 + y * step);
  }
  y = size == 1 ? td::highest<T>() : y;
  return x < 0 ? -y : y;
}
template <class T> TD_INLINE auto fused_erfinv(T x) {
  if constexpr (td::is_float<T>) return inverse_erf(x);
  else return inverse_erf(double(x));
}
"""


class _Variable:
    """A 32-bit word in C++. Each operation on it writes one more line of the function."""

    def __init__(self, lines: list[str], expression: str) -> None:
        self.lines, self.name = lines, f"v{len(lines)}"
        lines.append(f"const uint32_t {self.name} = {expression};")

    def __add__(self, other: "_Variable") -> "_Variable":
        return _Variable(self.lines, f"{self.name} + {other.name}")

    def __xor__(self, other: "_Variable") -> "_Variable":
        return _Variable(self.lines, f"{self.name} ^ {other.name}")

    def rotated(self, distance: int) -> "_Variable":
        return _Variable(self.lines, f"{self.name} << {distance} | {self.name} >> {32 - distance}")


def _threefry(name: str, wide: bool) -> str:
    lines: list[str] = []
    arguments = [_Variable(lines, argument) for argument in ("key0", "key1", "counter")]
    first, second = rounds(*arguments, rotate=_Variable.rotated, constant=lambda n: _Variable(lines, str(n)))
    result = f"uint64_t({first.name}) << 32 | {second.name}" if wide else f"{first.name} ^ {second.name}"
    head = f"{'int64_t' if wide else 'int32_t'} {name}(uint32_t key0, uint32_t key1, uint32_t counter)"
    return "\n".join([f"TD_INLINE {head} {{", *lines, f"return {result};", "}"])


def register() -> None:
    """Tell `jit` about the hash, and about the inverse of the error function."""
    NATIVE_POINTWISE[torch.ops.aten.erfinv.default] = "fused_erfinv({0})", _ERFINV
    for wide, operator in OPERATORS.items():
        name = "threefry64" if wide else "threefry32"
        NATIVE_POINTWISE[operator] = f"{name}({{0}}, {{1}}, {{2}})", _threefry(name, wide)
