"""In-place arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from tdfunc._torch import same_view, shares_memory
from tdfunc.core.node import Node
from tdfunc.core.rows import broadcasts
from tdfunc.core.traverse import walk
from tdfunc.errors import MismatchError
from tdfunc.leaves.ragged import Ragged, check_lent_rows
from tdfunc.mutable.guards import check_writable, may_overlap, memories_of, memory_of
from tdfunc.mutable.writable import Writable
from tdfunc.tracing.context import is_recording
from tdfunc.tree.arithmetic import Method, call_pointwise

T = TypeVar("T")


class _Calls:
    """The calls of one in-place method. All are checked before the first is made."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.calls: list[tuple[Any, list[Any], dict[str, Any]]] = []
        self.by_memory: dict[int, list[int]] = {}
        self.checked_dtypes: list[Any] = []

    def add(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        check_writable(target)
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        for x in operands:
            if x.shape != target.shape and not broadcasts(tuple(x.shape), tuple(target.shape)):
                raise MismatchError(
                    f"{self.name} cannot fit {list(x.shape)} into {list(target.shape)}. Use its pure form."
                )
        dtypes = [(x.dtype, x.device) for x in (target, *operands)]
        if dtypes not in self.checked_dtypes and not is_recording():
            self.checked_dtypes.append(dtypes)  # run on empty tensors first, to catch dtype errors before writing
            getattr(self._empty_like(target, 1), self.name)(
                *map(self._empty_like, args), **{k: self._empty_like(v) for k, v in kwargs.items()}
            )
        if not self._repeats(target, operands):
            self.calls.append((target, list(args), kwargs))
        return target

    @staticmethod
    def _empty_like(x: Any, least: int = 0) -> Any:
        return (
            torch.ones((0,) * max(least, min(x.ndim, 1)), dtype=x.dtype, device=x.device)
            if isinstance(x, Tensor)
            else x
        )

    def _repeats(self, target: Tensor, operands: Sequence[Tensor]) -> bool:
        """Whether `target` is already among the calls, as a tied weight is. It must be updated once only."""
        memory = memory_of(target)
        if is_recording():
            return any([x is target or (shares_memory(x, target) and same_view(x, target)) for x, _, _ in self.calls])
        earlier = self.by_memory.setdefault(target.data_ptr() if memory and target.numel() else id(target), [])
        for other, args, kwargs in [self.calls[i] for i in earlier]:
            if same_view(other, target):
                theirs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
                if not all(torch.equal(a, b) for a, b in zip(operands, theirs, strict=True)):
                    raise MismatchError("another key holds this same tensor, and gets another operand. Clone the tree.")
                return True
        earlier.append(len(self.calls))
        return False

    def run(self) -> None:
        written = memories_of([call[0] for call in self.calls])

        def kept(x: Any, target: Any) -> Any:
            """An operand that an earlier call may overwrite is copied first."""
            return x.clone() if x is not target and may_overlap(x, written) else x

        calls = [(t, [kept(x, t) for x in args], {k: kept(x, t) for k, x in kw.items()}) for t, args, kw in self.calls]
        for target, args, kwargs in calls:
            getattr(target, self.name)(*args, **kwargs)


def _method(name: str, kernel: str | None = None) -> Method:
    def method(self: "ValueMutation", *args: Any, **kwargs: Any) -> Any:
        return self._in_place(kernel or name, args, kwargs)

    method.__name__, method.__qualname__ = name, f"ValueMutation.{name}"
    method.__doc__ = f"`Tensor.{kernel or name}` on every tensor, or on none if one would refuse."
    return method


def _operator(name: str) -> Callable[[T, Any], T]:
    def method(self: Any, other: Any) -> Any:
        return NotImplemented if self._frozen else self._in_place(name, (other,), {})

    return method


class ValueMutation(Writable):
    """The methods that change every tensor."""

    def _in_place(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        for _, entry in [((), self), *walk(self, branches=True)]:
            if isinstance(entry, Node) and entry._frozen:
                raise entry._frozen_error()
            if isinstance(entry, Ragged):  # its rows reach an operation in groups, which may be copies
                return self._through_copy(name, args, kwargs)
        calls = _Calls(name)
        batch = call_pointwise(calls.add, self, (self, *args), kwargs)._batch
        if batch != self._batch:
            raise MismatchError(
                f"{name} cannot grow the batch size {list(self._batch)} to {list(batch)}. Use its pure form."
            )
        check_lent_rows(call[0] for call in calls.calls)
        calls.run()
        return self

    def _through_copy(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        def op(x: Tensor, *rest: Any, **options: Any) -> Tensor:
            return getattr(x.clone(), name)(*rest, **options)

        return self._write((), call_pointwise(op, self, (self, *args), kwargs), allocate=False)

    __iadd__ = _operator("add_")
    __isub__ = _operator("sub_")
    __imul__ = _operator("mul_")
    __itruediv__ = _operator("div_")
    __ifloordiv__ = _operator("floor_divide_")
    __imod__ = _operator("remainder_")
    __ipow__ = _operator("pow_")
    __iand__ = _operator("bitwise_and_")
    __ior__ = _operator("bitwise_or_")
    __ixor__ = _operator("bitwise_xor_")

    abs_ = _method("abs_")
    acos_ = _method("acos_")
    add_ = _method("add_")
    addcdiv_ = _method("addcdiv_")
    addcmul_ = _method("addcmul_")
    asin_ = _method("asin_")
    atan2_ = _method("atan2_")
    atan_ = _method("atan_")
    bitwise_and_ = _method("bitwise_and_")
    bitwise_not_ = _method("bitwise_not_")
    bitwise_or_ = _method("bitwise_or_")
    bitwise_xor_ = _method("bitwise_xor_")
    ceil_ = _method("ceil_")
    clamp_ = _method("clamp_")
    clamp_max_ = _method("clamp_max_")
    clamp_min_ = _method("clamp_min_")
    clip_ = _method("clip_")
    cos_ = _method("cos_")
    cosh_ = _method("cosh_")
    div_ = _method("div_")
    erf_ = _method("erf_")
    erfc_ = _method("erfc_")
    exp_ = _method("exp_")
    expm1_ = _method("expm1_")
    floor_ = _method("floor_")
    floor_divide_ = _method("floor_divide_")
    fmod_ = _method("fmod_")
    frac_ = _method("frac_")
    lerp_ = _method("lerp_")
    lgamma_ = _method("lgamma_")
    log10_ = _method("log10_")
    log1p_ = _method("log1p_")
    log2_ = _method("log2_")
    log_ = _method("log_")
    logical_and_ = _method("logical_and_")
    logical_not_ = _method("logical_not_")
    logical_or_ = _method("logical_or_")
    logical_xor_ = _method("logical_xor_")
    mul_ = _method("mul_")
    nan_to_num_ = _method("nan_to_num_")
    neg_ = _method("neg_")
    normal_ = _method("normal_")
    pow_ = _method("pow_")
    reciprocal_ = _method("reciprocal_")
    relu_ = _method("relu_")
    remainder_ = _method("remainder_")
    round_ = _method("round_")
    rsqrt_ = _method("rsqrt_")
    sigmoid_ = _method("sigmoid_")
    sign_ = _method("sign_")
    sin_ = _method("sin_")
    sinh_ = _method("sinh_")
    sqrt_ = _method("sqrt_")
    square_ = _method("square_")
    sub_ = _method("sub_")
    tan_ = _method("tan_")
    tanh_ = _method("tanh_")
    trunc_ = _method("trunc_")
    uniform_ = _method("uniform_")
    zero_ = _method("zero_")
    maximum_ = _method("maximum_", "clamp_min_")
    minimum_ = _method("minimum_", "clamp_max_")
