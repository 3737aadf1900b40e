"""Recording torch's operations as steps of a graph.

This happens below autograd, autocast and `vmap`, so a recorder sees plain operations on plain tensors.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc import _torch
from tdfunc.graph import operations
from tdfunc.graph.steps import (
    Buffer,
    Call,
    Origin,
    Step,
    View,
    contiguous_strides,
    is_dense,
    map_arguments,
    returned_values,
    tensors_among,
)
from tdfunc.tracing.refusals import user_line

aten = torch.ops.aten
#: In training these update their running statistics without declaring it, and have no twin that does.
_VENDOR_BATCH_NORMS = frozenset({aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default})


@functools.cache
def _written_places(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that an operation writes into."""
    arguments = enumerate(_torch.schema_of(op).arguments)
    return tuple([(i, arg.name) for i, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write])


@functools.cache
def _pure_form(op: Any) -> Any:
    """The operation that returns what `op` writes into its first argument, as `add` does for `add_`, or `None`."""
    name, _, overload = op.__name__.partition(".")
    if op.namespace != "aten" or not name.endswith("_") or is_random(op):
        return None
    pure = getattr(getattr(aten, name[:-1], None), overload, None)
    if pure is None or _written_places(pure) or len(_torch.schema_of(pure).returns) != 1:
        return None
    ours, theirs = [[(a.name, str(a.type)) for a in _torch.schema_of(each).arguments] for each in (op, pure)]
    return pure if ours == theirs and ours[0][1] == "Tensor" else None


def is_random(op: Any) -> bool:
    """Whether an operation draws from one of torch's generators."""
    return torch.Tag.nondeterministic_seeded in op.tags


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """`is_random` for one call. Attention kernels are marked as random, but without dropout they are not."""
    if not is_random(op):
        return False
    for i, argument in enumerate(_torch.schema_of(op).arguments):
        if argument.name == "dropout_p":
            return bool(args[i] if i < len(args) else kwargs.get("dropout_p"))
    return True


def _written_in_call(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """The arguments that a call writes into, by position or keyword."""
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    written = {place: given[place] for places in _written_places(op) for place in places if place in given}
    if op in _VENDOR_BATCH_NORMS and args[3] is not None and args[5]:
        written |= {3: args[3], 4: args[4]}
    return written


def written_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call writes into."""
    return (
        list(tensors_among(_written_in_call(op, args, kwargs)))
        if _written_places(op) or op in _VENDOR_BATCH_NORMS
        else []
    )


def declaring_its_writes(op: Any, args: Sequence[Any]) -> Any:
    """`op`, or for batch norm in training a twin that, unlike it, declares that it updates the statistics."""
    if op is aten.native_batch_norm.default and args[3] is not None and args[5]:
        return aten._native_batch_norm_legit.default
    return op


def buffer_like(x: Tensor) -> Buffer:
    """A new buffer for the values of `x`, in its layout if that is dense."""
    shape, strides = tuple(x.shape), x.stride()
    return Buffer(x.dtype, x.device, shape, strides if is_dense(shape, strides) else contiguous_strides(shape))


def fills_its_storage(x: Tensor) -> bool:
    """Whether `x` is all of its storage."""
    return x.nbytes == x.untyped_storage().nbytes() and is_dense(x.shape, x.stride())


class Recorder(_torch.TorchDispatchMode):
    """Knows which buffer each storage holds at present, and appends a step for each operation that makes values."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would import `torch.compile` at the first operation, only to keep it out."""
        return False

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._buffers = WeakIdKeyDictionary()

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operation, for real or only to learn the shapes of its results."""
        raise NotImplementedError

    def _adopt(self, x: Tensor) -> Buffer:
        """The buffer for a tensor that was not made while recording."""
        raise NotImplementedError

    def _before_write(self, x: Tensor) -> None:
        """Called before an operation writes into `x`."""
        raise NotImplementedError

    def _own(self, x: Tensor, buffer: Buffer) -> Tensor:
        """Note that `x`, which an operation has just returned, is `buffer`. Returns what the caller gets for it."""
        raise NotImplementedError

    def origin(self) -> Origin:
        """The line for a step that is made now."""
        return user_line()

    def buffer_of(self, x: Tensor) -> Buffer | None:
        """What the storage of `x` holds now, if that is known."""
        return self._buffers.get(x.untyped_storage())

    def bind(self, x: Tensor, buffer: Buffer) -> None:
        """From now on, the storage of `x` holds `buffer`."""
        self._buffers[x.untyped_storage()] = buffer

    def forget(self, x: Tensor) -> None:
        """From now on, what the storage of `x` holds is unknown."""
        self._buffers.pop(x.untyped_storage(), None)

    def add(self, op: Callable[..., Any], args: tuple[Any, ...], result: Buffer) -> Buffer:
        """Append a step with one result, and return that."""
        self.steps.append(Call(op, args, {}, [result], origin=self.origin()))
        return result

    def view(self, x: Tensor) -> View:
        """The present values of `x`."""
        view = View(self._typed_buffer(x), tuple(x.shape), x.stride(), int(x.storage_offset()))
        for is_lazy, op in [(x.is_conj(), aten.conj_physical.default), (x.is_neg(), aten.neg.default)]:
            if is_lazy:
                view = self.add(op, (view,), view.new_buffer()).whole
        return view

    def _typed_buffer(self, x: Tensor) -> Buffer:
        """The buffer under `x`, in the dtype of `x`, which differs after `view(dtype)` or `view_as_real`."""
        buffer = self.buffer_of(x) or self._adopt(x)
        if buffer.dtype == x.dtype:
            return buffer
        shape, strides = buffer.shape, buffer.strides
        if buffer.dtype.itemsize != x.itemsize:
            shape, strides = (math.prod(shape) * buffer.dtype.itemsize // x.itemsize,), (1,)
        return self.add(operations.reinterpret, (buffer.whole, x.dtype), Buffer(x.dtype, x.device, shape, strides))

    def _write(self, target: Tensor, value: View) -> None:
        """Record `target.copy_(value)`."""
        for is_lazy, op in [(target.is_conj(), aten.conj_physical.default), (target.is_neg(), aten.neg.default)]:
            if is_lazy:
                value = self.add(op, (value,), value.new_buffer()).whole
        if fills_its_storage(target):
            new = buffer_like(target)
            is_ready = value == value.buffer.whole and vars(value.buffer) == vars(new)
            self.bind(target, value.buffer if is_ready else self.add(operations.copy, (value,), new))
        elif target.numel():
            old = self._typed_buffer(target)
            place = tuple(target.shape), target.stride(), target.storage_offset()
            self.bind(target, self.add(operations.overwrite, (old.whole, value, *place), Buffer(**vars(old))))

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation and append its step, if it needs one."""
        if op.is_view or torch.Tag.inplace_view in op.tags:
            for x in tensors_among(args):
                self.buffer_of(x) or self._adopt(x)
            return self._run(op, args, kwargs)
        targets = written_tensors(op, args, kwargs)
        view_args, view_kwargs = map_arguments(self.view, Tensor, args), map_arguments(self.view, Tensor, kwargs)
        for target in targets:
            self._before_write(target)
        result = self._run(op, args, kwargs)
        if op is aten.copy_.default:
            self._write(args[0], view_args[1])
            return result
        inputs = {id(x.untyped_storage()) for x in tensors_among([args, kwargs])}
        returned = returned_values(result)
        made = {i: x for i, x in enumerate(returned) if isinstance(x, Tensor) and id(x.untyped_storage()) not in inputs}
        if not targets and not made and result is not None:
            return result  # a view that is not declared as one, or an answer about shapes
        fresh, new_values = {id(x): buffer_like(x) for x in made.values()}, list(map(buffer_like, targets))
        pure = (_pure_form(op) or operations.OnCopies(op, tuple(_written_in_call(op, args, kwargs)))) if targets else op
        results = new_values + [fresh[id(x)] for x in made.values()]
        positions = [*range(len(targets)), *[len(targets) + i for i in made]]
        self.steps.append(
            Call(pure, view_args, view_kwargs, results, draws(op, args, kwargs), self.origin(), positions)
        )
        for target, value in zip(targets, new_values, strict=True):
            self._write(target, value.whole)
        return map_arguments(lambda x: self._own(x, fresh[id(x)]) if id(x) in fresh else x, Tensor, result)
