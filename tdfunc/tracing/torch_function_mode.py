"""What a trace must do above autograd and `vmap`, where torch's Python functions are called."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc.graph.steps import Buffer, map_arguments, tensors_among
from tdfunc.stand_ins.value_readers import gaussian_nll_loss, one_hot, set_item, split_index
from tdfunc.tracing import refusals
from tdfunc.tracing.wrappers import at_level, kind_of

# Rows that a trace takes with an integer tensor that has no dims, as in `x[i]` inside a loop. torch reads such an
# index as a Python int, and gives a view. A graph must gather a copy instead, so to act as a view, that copy is kept
# in step with its source.

aten = torch.ops.aten


@dataclasses.dataclass
class _Copy:
    """`rows` is `source[index]`, for as long as their storages hold these two buffers."""

    source: Tensor
    index: list[Tensor | None]
    rows: Tensor
    buffers: tuple[Buffer | None, Buffer | None] = (None, None)


class RowViews:
    """The copies that stand for views in one trace. `buffer_of` tells what a plain tensor's storage holds."""

    def __init__(self, buffer_of: Callable[[Tensor], Buffer | None]) -> None:
        self._buffer_of = buffer_of
        #: By the id of the copy's storage, which the copy keeps alive.
        self._copies: dict[int, _Copy] = {}

    def _buffers(self, copy: _Copy) -> tuple[Buffer | None, Buffer | None]:
        return self._buffer_of(at_level(copy.source, 0)), self._buffer_of(at_level(copy.rows, 0))

    def _find(self, x: Tensor) -> _Copy | None:
        plain = at_level(x, 0)
        return self._copies.get(id(plain.untyped_storage())) if self._copies and plain.layout == torch.strided else None

    def get_item(self, x: Tensor, index: Any) -> Tensor:
        """`x[index]`."""
        if (parts := split_index(x, index)) is None:
            return x[index]
        copy = _Copy(x, parts[0], aten.index(x, parts[0]))
        if not any(kind_of(position).mapped for position in parts[0] if position is not None):  # vmap gives a copy too
            copy.buffers = self._buffers(copy)
            self._copies[id(at_level(copy.rows, 0).untyped_storage())] = copy
        return self.get_item(copy.rows, parts[1]) if parts[1] else copy.rows

    def refresh(self, x: Tensor) -> None:
        """Before `x` is read: if it lies in a copy whose source has been written into, gather that again."""
        if (copy := self._find(x)) is not None:
            self.refresh(copy.source)
            if self._buffers(copy)[0] is not copy.buffers[0]:
                copy.rows.copy_(aten.index(copy.source, copy.index))
                copy.buffers = self._buffers(copy)

    def write_back(self, x: Tensor) -> None:
        """After `x` was given to a function: if that wrote into a copy, write into its source too."""
        if (copy := self._find(x)) is not None and self._buffers(copy)[1] is not copy.buffers[1]:
            aten.index_put_(copy.source, copy.index, copy.rows)
            copy.buffers = self._buffers(copy)
            self.write_back(copy.source)


# What a trace must do above autograd and `vmap`, where torch's Python functions are called.

if TYPE_CHECKING:
    from tdfunc.tracing.tracer import Tracer

_READERS = frozenset({Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})
_FROM_LISTS = frozenset({torch.tensor, torch.as_tensor, torch.asarray})
_BY_STRIDES = frozenset({torch.as_strided, Tensor.as_strided, Tensor.as_strided_})
_RECURRENT = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
#: The attributes of a tensor that are views of it. All others only describe it.
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})


class TracedFunctions(TorchFunctionMode):
    """Swaps closed-over tensors for placeholders, and deals with the calls that would read values unrecorded."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self.tracer = tracer

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values = None if kind_of(args[0]).mapped else self.tracer.known_values(args[0])
        if values is None:
            raise RuntimeError(*refusals.value_was_read().args)
        with _torch.plain_kernels(), _torch.without_transforms():
            result = func(values, *args[1:], **kwargs)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # it is a copy, so a write would not reach the tensor
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _READERS or (func is Tensor.__format__ and args[1]):
            return self._read(func, args, kwargs)
        if name in ("__get__", "__set__") and not (name == "__get__" and func.__self__.__name__ in _VIEW_ATTRIBUTES):
            if not _torch.is_fake(at_level(args[0], 0)) and (name == "__set__" or func.__self__.__name__ == "grad"):
                raise refusals.refusal(
                    f"the .{func.__self__.__name__} of a closed-over tensor is used, which a graph cannot follow",
                    "Take gradients with tdfunc.grad, and step with tdfunc.optim.",
                )
            return func(*args, **kwargs)
        given = args[0] if args else None
        args, kwargs = map_arguments(self.tracer.scope.capture, Tensor, (args, kwargs))
        if func in _BY_STRIDES and self.tracer.root.is_input(at_level(args[0], 0)):
            raise refusals.CannotTrace("as_strided depends on how an input lies in memory. Call it on a clone")
        result = self._call(func, args, kwargs)
        with _torch.without_function_modes():
            for x in tensors_among([args, kwargs]):
                self.tracer.row_views.write_back(x)
        is_in_place = name.endswith("_") and (name.startswith("__i") or not name.endswith("__"))
        return given if is_in_place and args and result is args[0] else result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__getitem__:
            return self.tracer.row_views.get_item(*args)
        if func is Tensor.__setitem__:
            return set_item(*args)
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_() if args[0].requires_grad else args[0].clone()
        if func in _RECURRENT:
            return _without_vendor_kernels(func, args, kwargs)
        if func is Tensor.new_tensor and _holds_tensors(args[1:2]):
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if func in _FROM_LISTS and _holds_tensors(args[:1]):
            return torch.as_tensor(_stacked(args[0], kwargs.get("dtype")), *args[1:], **kwargs)
        if func is torch.nn.functional.one_hot:
            return _checked_one_hot(*args, **kwargs)
        if func is torch.nn.functional.gaussian_nll_loss:
            return gaussian_nll_loss(*args, **kwargs)
        return func(*args, **kwargs)


def _checked_one_hot(*args: Any, **kwargs: Any) -> Tensor:
    result = one_hot(*args, **kwargs)
    if not kind_of(result).mapped:  # torch checks only classes that it can read
        _torch.is_all_true(result.any(-1))
    return result


def _holds_tensors(args: Sequence[object]) -> bool:
    return any(isinstance(each, (list, tuple)) and any(True for _ in tensors_among(each)) for each in args)


def _without_vendor_kernels(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The recurrent kernels of oneDNN and cuDNN hand their backward pass a workspace whose size no trace can know."""
    backend: Any = torch.backends.mkldnn if args[0].is_cpu else torch.backends.cudnn
    was_enabled, backend.enabled = backend.enabled, False
    try:
        return func(*args, **kwargs)
    finally:
        backend.enabled = was_enabled


def _stacked(values: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` of nested lists that hold tensors with one element."""
    if not isinstance(values, (list, tuple)):
        return values.detach().reshape(()) if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype)
    dtype = dtype or (torch.float64 if any(x.dtype == torch.float64 for x in tensors_among(values)) else None)
    return torch.stack([_stacked(value, dtype) for value in values])
