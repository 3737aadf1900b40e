"""What a trace must do above autograd and `vmap`, where torch's Python functions are called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc.transforms.jit import errors
from tdfunc.transforms.jit.graph import map_arguments, tensors_in
from tdfunc.transforms.jit.layers import at_level, kind_of

if TYPE_CHECKING:
    from tdfunc.transforms.jit.tracer import Tracer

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
            raise RuntimeError(*errors.value_was_read().args)
        with _torch.plain_kernels(), _torch.without_transforms():
            return func(values, *args[1:], **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _READERS or (func is Tensor.__format__ and args[1]):
            return self._read(func, args, kwargs)
        if name in ("__get__", "__set__") and not (name == "__get__" and func.__self__.__name__ in _VIEW_ATTRIBUTES):
            if not _torch.is_fake(at_level(args[0], 0)) and (name == "__set__" or func.__self__.__name__ == "grad"):
                raise errors.refusal(
                    f"the .{func.__self__.__name__} of a closed-over tensor is used, which a graph cannot follow",
                    "Take gradients with tdfunc.grad, and step with tdfunc.optim.",
                )
            return func(*args, **kwargs)
        given = args[0] if args else None
        args, kwargs = map_arguments(self.tracer.scope.capture, Tensor, (args, kwargs))
        if func in _BY_STRIDES and self.tracer.buffer_of(at_level(args[0], 0)) in self.tracer.inputs:
            raise errors.CannotTrace("as_strided depends on how an input lies in memory. Call it on a clone")
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_() if args[0].requires_grad else args[0].clone()
        if func is Tensor.__getitem__:
            return _get_item(*args)
        if func is Tensor.__setitem__:
            return _set_item(*args)
        if func in _FROM_LISTS and args and isinstance(args[0], (list, tuple)) and list(tensors_in(args[0])):
            args = (_stacked(args[0]), *args[1:])
            func = torch.as_tensor
        if func in _RECURRENT:
            return _without_vendor_kernels(func, args, kwargs)
        result = func(*args, **kwargs)
        is_in_place = name.endswith("_") and (name.startswith("__i") or not name.endswith("__"))
        return given if is_in_place and args and result is args[0] else result


def _without_vendor_kernels(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The recurrent kernels of oneDNN and cuDNN hand their backward pass a workspace whose size no trace can know."""
    backend: Any = torch.backends.mkldnn if args[0].is_cpu else torch.backends.cudnn
    was_enabled, backend.enabled = backend.enabled, False
    try:
        return func(*args, **kwargs)
    finally:
        backend.enabled = was_enabled


def _stacked(values: Any) -> Tensor:
    """`torch.tensor` of nested lists that hold tensors with one element."""
    if isinstance(values, (list, tuple)):
        return torch.stack([_stacked(value) for value in values])
    return values.detach().reshape(()) if isinstance(values, Tensor) else torch.tensor(values)


# torch turns an integer tensor with no dims into a Python int when it is an index. These keep it a tensor.


def _is_position(item: object) -> bool:
    return isinstance(item, Tensor) and not item.ndim and item.dtype not in (torch.bool, torch.uint8)


def _dims_taken(items: Sequence[object]) -> int:
    """How many dims these items of an index consume."""
    items = [item for item in items if item is not None and item is not Ellipsis and not isinstance(item, bool)]
    return sum([item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items])


def _split_index(x: Tensor, index: object) -> tuple[list[Tensor | None], tuple[object, ...]] | None:
    """The first such tensor in `index`, as an index of its own for `aten.index`; and the rest of `index`."""
    items = index if isinstance(index, tuple) else (index,)
    at = next((i for i, item in enumerate(items) if _is_position(item)), None)
    if at is None:
        return None
    after_dots = any(item is Ellipsis for item in items[:at])
    dim = x.ndim - _dims_taken(items[at:]) if after_dots else _dims_taken(items[:at])
    return [*[None] * dim, items[at].long()], items[:at] + items[at + 1 :]


def _get_item(x: Tensor, index: Any) -> Tensor:
    if (parts := _split_index(x, index)) is None:
        return x[index]
    return _get_item(torch.ops.aten.index(x, parts[0]), parts[1])


def _set_item(x: Tensor, index: Any, value: Any) -> None:
    if (parts := _split_index(x, index)) is None:
        x[index] = value
        return
    rows = torch.ops.aten.index(x, parts[0])
    _set_item(rows, parts[1], value)
    torch.ops.aten.index_put_(x, parts[0], rows)
