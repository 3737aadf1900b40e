"""The hash in C++: for `jit`, which fuses a draw with what follows it, and for large eager draws."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tdfunc.backends.cpu import building, pointwise

#: `threefry.rounds`.
Rounds: TypeAlias = Callable[..., tuple[Any, Any]]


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


def _threefry(rounds: Rounds, name: str, wide: bool) -> str:
    lines: list[str] = []
    arguments = [_Variable(lines, argument) for argument in ("key0", "key1", "counter")]
    first, second = rounds(*arguments, rotate=_Variable.rotated, constant=lambda n: _Variable(lines, str(n)))
    result = f"uint64_t({first.name}) << 32 | {second.name}" if wide else f"{first.name} ^ {second.name}"
    head = f"{'int64_t' if wide else 'int32_t'} {name}(uint32_t key0, uint32_t key1, uint32_t counter)"
    return "\n".join([f"TD_INLINE {head} {{", *lines, f"return {result};", "}"])


def register(rounds: Rounds, operator: Any, wide: bool) -> None:
    """Tell `jit` about the hash."""
    name = "threefry64" if wide else "threefry32"
    pointwise.register(operator, f"{name}({{0}}, {{1}}, {{2}})", _threefry(rounds, name, wide), cost=70)


_FILL = """
extern "C" void fill(const int64_t* keys, int64_t rows, int32_t count, decltype(hash(0, 0, 0))* out) {
  for (; rows; rows--, keys += 2, out += count) {
    const uint32_t key0 = keys[0], key1 = keys[1];
    int8_t narrow = 0;  // with it, a compiler overlaps four vectors
    #pragma omp simd reduction(|: narrow)
    for (int64_t i = 0; i < count; i++) out[i] = hash(key0, key1, i), narrow |= i;
    td::keep(narrow);
  }
}
"""


@functools.cache
def _filler(rounds: Rounds, wide: bool) -> Callable[..., None] | None:
    text = "\n".join([building.header("scalars.h"), _threefry(rounds, "hash", wide), _FILL])
    try:
        library = building.library(lambda _: [text])
    except building.CompilerError:
        return None
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_void_p)(("fill", library))


def many_bits(rounds: Rounds, key: Tensor, count: int, wide: bool) -> Tensor | None:
    """For each key on the CPU, the hashes of the counters below `count`. `None` if there is no compiler."""
    if (fill := _filler(rounds, wide)) is None:
        return None
    key, bits = key.contiguous(), key.new_empty(*key.shape[:-1], count, dtype=torch.int64 if wide else torch.int32)
    fill(key.data_ptr(), key.numel() // 2, count, bits.data_ptr())
    return bits
