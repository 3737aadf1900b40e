"""Private names: fake tensors, which have a shape, strides and a device, but no values.

torch finds the layout of a result with Python code that is slow, and that first imports all of `torch.compile`, which
takes longer than most traces. So a view goes straight to its meta kernel, and a small operation on the CPU is tried on
real zeros. All other operations, and all that raise, go torch's way.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tdfunc._torch.dispatch import without_function_modes, without_transforms
from tdfunc._torch.lookup import private

fake_tensor = private("torch._subclasses.fake_tensor", "tdfunc.jit")
if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensorMode
else:
    FakeTensorMode = private("torch._subclasses.fake_tensor:FakeTensorMode", "tdfunc.jit")

_CPU = torch.device("cpu")
#: An operation that may touch more elements is not tried on real tensors.
_LARGEST_TRIAL = 1 << 22


def is_fake(tensor: Tensor) -> bool:
    """Whether a tensor has a shape but no values, since it belongs to a trace."""
    return isinstance(tensor, fake_tensor.FakeTensor)


class _LateMode(FakeTensorMode):
    """Is set up, which imports `torch.compile`, only when more is asked of it than making a fake tensor asks."""

    def __new__(cls) -> "_LateMode":
        return object.__new__(cls)

    def __init__(self) -> None:
        self.in_kernel_invocation = self._is_set_up = False
        self._allow_unsafe_data_ptr_access = self.allow_meta = True

    def set_up(self) -> None:
        if not self._is_set_up:
            self._is_set_up, is_in_kernel = True, self.in_kernel_invocation
            super().__init__(allow_fallback_kernels=False)
            self.in_kernel_invocation = is_in_kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._is_set_up:
            raise AttributeError(name)
        self.set_up()
        return getattr(self, name)


class _Layout(NamedTuple):
    """All that a trial depends on, or tells, of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    #: For a result that lies in the memory of an argument, the number of that, and how far from its start.
    inside: tuple[int, int] | None = None

    @property
    def span(self) -> int:
        reach = sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)])
        return 0 if 0 in self.shape else reach + 1


class _NoTrial(Exception):
    """The call must go torch's way."""


def _layout(x: Tensor) -> _Layout:
    if x.device != _CPU or x.layout != torch.strided or x.is_conj() or x.is_neg() or x.is_quantized:
        raise _NoTrial
    return _Layout(tuple(x.shape), x.stride(), x.dtype)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Arguments or results, with each that is no list changed."""
    return type(value)([_mapped(change, x) for x in value]) if type(value) in (list, tuple) else change(value)


def _items(value: Any) -> Iterator[Any]:
    return itertools.chain(*map(_items, value)) if type(value) in (list, tuple) else iter([value])


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return _layout(value)
    if isinstance(value, (torch.device, torch.layout)) and value not in (_CPU, torch.strided):
        raise _NoTrial
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), value)


@functools.cache
def _ignores_values(op: Any) -> bool:
    """Whether zeros give an operation's results the layouts that any values would, and it has no other effect."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
    tags.add(torch.Tag.inplace_view)
    is_known = op.namespace == "aten" or (op.namespace == "tdfunc" and torch.Tag.pointwise in op.tags)
    return is_known and tags.isdisjoint(op.tags) and op.__name__ != "_print.default"


def _extent(op: Any, values: Sequence[Any], layouts: Sequence[_Layout]) -> float:
    """Roughly the most elements of an argument or a result: what all tensors broadcast to, or a size that is given."""
    columns = itertools.zip_longest(*[reversed(x.shape) for x in layouts], fillvalue=1)
    slack = 1 if torch.Tag.pointwise in op.tags else 16  # few of the others come near that
    sizes = [math.prod(map(max, columns)) / slack, *[x.span for x in layouts]]
    sizes += [math.prod(x) for x in values if isinstance(x, (list, tuple)) and all(type(n) is int for n in x)]
    if not layouts and not any(isinstance(x, (list, tuple)) for x in values) and "scalar" not in op.__name__:
        numbers = [abs(x) for x in values if type(x) in (int, float) and x]  # as `arange` and `eye` get them
        sizes.append(math.prod([max(x, 1 / x) for x in numbers]))
    return max(sizes)


def _trial(op: Any, args: Sequence[Any], kwargs: dict[str, Any], fill: int) -> Any:
    """What a call returns for tensors that are full of one number, with a layout for each tensor."""
    reals: list[tuple[Tensor, _Layout]] = []

    def real(value: Any) -> Any:
        if isinstance(value, Tensor):
            layout = _layout(value)
            value = torch.full([layout.span], fill, dtype=layout.dtype).as_strided(layout.shape, layout.strides)
            reals.append((value, layout))
        return value

    def described(result: Any) -> _Layout | None:
        if result is None:
            return None
        if not isinstance(result, Tensor):
            raise _NoTrial
        for number, (x, layout) in enumerate(reals):
            if result.untyped_storage() is x.untyped_storage() and result.dtype == layout.dtype:
                return _layout(result)._replace(inside=(number, int(result.storage_offset())))
        return _layout(result)

    results = op(*_mapped(real, tuple(args)), **{name: _mapped(real, x) for name, x in kwargs.items()})
    if any(_layout(x) != layout for x, layout in reals):  # it has resized an argument
        raise _NoTrial
    return _mapped(described, results)


class Faker:
    """Makes fake tensors, and runs operations on them."""

    def __init__(self) -> None:
        self._mode = _LateMode()
        self._trials: dict[object, Any] = {}

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        with without_transforms(), without_function_modes(), torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return fake_tensor.FakeTensor(self._mode, meta, device)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], may_try: bool = True) -> Any:
        """`op(*args, **kwargs)`, if need be without a trial. An error is only raised, where torch would also log it."""
        if op is torch.ops.aten._local_scalar_dense.default:
            raise fake_tensor.DataDependentOutputException(op)
        with contextlib.suppress(Exception), without_transforms(), torch._C._DisableTorchDispatch():
            if may_try:
                return self._run_quickly(op, args, kwargs)
        self._mode.set_up()
        disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
        try:
            with self._mode:
                return op(*args, **kwargs)
        finally:
            fake_tensor.log.disabled = disabled

    def _run_quickly(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        tensors = [x for x in _items(values) if isinstance(x, Tensor)]
        key = op, _key(values), tuple(kwargs), torch.get_default_dtype()
        if op.namespace == "aten" and op.is_view and len(tensors) == 1:
            return self._view(op, args, kwargs)
        if op.overloadpacket is torch.ops.aten.squeeze_:  # as `matmul` does for a vector
            tensors[0].data = self._view(op, args, kwargs)
            return tensors[0]
        if key not in self._trials:
            is_lookup = op is torch.ops.aten.index.Tensor and all(x.itemsize > 1 for x in tensors[1:])
            if not (is_lookup or _ignores_values(op)) or _extent(op, values, [*map(_layout, tensors)]) > _LARGEST_TRIAL:
                raise _NoTrial
            try:
                self._trials[key] = _trial(op, args, kwargs, fill=0)
            except RuntimeError:  # zeros are no divisors, and pass no assertion
                self._trials[key] = _trial(op, args, kwargs, fill=1)

        def faked(layout: _Layout | None) -> Tensor | None:
            if layout is None or layout.inside is None:
                return layout and self.empty(layout.shape, layout.strides, layout.dtype, _CPU)
            x, offset = tensors[layout.inside[0]], layout.inside[1]
            if op._schema.is_mutable:
                return x
            return self._view(torch.as_strided, (x, layout.shape, layout.strides, x.storage_offset() + offset), {})

        return _mapped(faked, self._trials[key])

    def _view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A view of the first argument, taken from a plain tensor on the meta device that has the same storage."""
        x, *rest = args
        plain = torch.empty(0, dtype=x.dtype, device="meta")
        plain.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return _mapped(lambda view: fake_tensor.FakeTensor(self._mode, view, _CPU), op(plain, *rest, **kwargs))
