"""What a trace must do above autograd and `vmap`, where torch's Python functions are called."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph.steps import Buffer, map_arguments, tensors_among
from tdfunc.leaves.plain import is_plain_tensor
from tdfunc.tracing import refusals
from tdfunc.tracing.context import captured
from tdfunc.tracing.stand_in_table import StandInMode
from tdfunc.tracing.wrappers import at_level

if TYPE_CHECKING:
    from tdfunc.tracing.tracer import Tracer

aten = torch.ops.aten


@dataclasses.dataclass
class _Copy:
    """`rows` is `source[index]`, for as long as their storages hold these two buffers."""

    source: Tensor
    index: list[Tensor | None]
    rows: Tensor
    buffers: tuple[Buffer | None, Buffer | None] = (None, None)


class RowViews:
    """The copies that stand for views in one trace. `buffer_of` tells what a plain tensor's storage holds.

    torch reads the `i` in `x[i]` as a Python int, and gives a view. A graph must gather a copy instead, so to act as a
    view, that copy is kept in step with its source.
    """

    def __init__(self, buffer_of: Callable[[Tensor], Buffer | None]) -> None:
        self._buffer_of = buffer_of
        #: By the id of the copy's storage, which the copy keeps alive.
        self._copies: dict[int, _Copy] = {}

    def _buffers(self, copy: _Copy) -> tuple[Buffer | None, Buffer | None]:
        return self._buffer_of(at_level(copy.source, 0)), self._buffer_of(at_level(copy.rows, 0))

    def _find(self, x: Tensor) -> _Copy | None:
        plain = at_level(x, 0)
        return self._copies.get(id(plain.untyped_storage())) if self._copies and plain.layout == torch.strided else None

    def gather(self, x: Tensor, index: list[Tensor | None]) -> Tensor:
        """`x[index]`, acting as a view."""
        x = captured(x)
        copy = _Copy(x, index, aten.index(x, index))
        copy.buffers = self._buffers(copy)
        self._copies[id(at_level(copy.rows, 0).untyped_storage())] = copy
        return copy.rows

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


#: The attributes of a tensor that are views of it. All others only describe it.
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})


class TracedFunctions(StandInMode):
    """Swaps closed-over tensors for placeholders before it calls a function or its stand-in."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and not (name == "__get__" and func.__self__.__name__ in _VIEW_ATTRIBUTES):
            self._before_attribute(args[0], func.__self__.__name__, is_write=name == "__set__")
            return super().__torch_function__(func, types, args, kwargs)
        given = args[0] if args else None
        args, kwargs = map_arguments(self.tracer.scope.capture, Tensor, (args, kwargs))
        if func is torch.autograd.grad:
            self.tracer.scope.differentiated += tensors_among(args[1])
        result = super().__torch_function__(func, types, args, kwargs)
        with _torch.without_function_modes():
            for x in tensors_among([args, kwargs]):
                self.tracer.row_views.write_back(x)
        return given if args and result is args[0] else result

    def _before_attribute(self, x: Tensor, name: str, *, is_write: bool) -> None:
        plain = at_level(x, 0)
        is_closed_over = not _torch.is_fake(plain)
        if (is_closed_over and is_write) or (name == "grad" and (is_closed_over or self.tracer.is_placeholder(x))):
            raise refusals.refusal(
                f"the .{name} of an argument or a closed-over tensor is used, which a graph cannot follow",
                "Take gradients with tdfunc.grad, and step with tdfunc.optim.",
            )
        with _torch.without_function_modes():
            if is_closed_over and is_plain_tensor(plain):  # each call compares an input's shape and type
                self.tracer.root.capture(plain)
