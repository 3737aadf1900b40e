"""The C++ that `jit` compiles for a draw, so that it is fused with what follows it."""

from tdfunc.backends.cpu import pointwise
from tdfunc.random.threefry import OPERATORS, rounds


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
    """Tell `jit` about the hash."""
    for wide, operator in OPERATORS.items():
        name = "threefry64" if wide else "threefry32"
        pointwise.register(operator, f"{name}({{0}}, {{1}}, {{2}})", _threefry(name, wide), cost=70)
