"""Scopes: the traced function itself, and each loop body inside it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc import _torch
from tdfunc.graph.steps import Buffer, Step, contiguous_strides
from tdfunc.tracing.layouts import input_placeholder
from tdfunc.tracing.refusals import CannotLoop
from tdfunc.tracing.wrappers import Kind, Transforms, at_level, is_any_made_from, kind_of, layers_of, leaves_behind

if TYPE_CHECKING:
    from tdfunc.tracing.tracer import Tracer


_clock = itertools.count()


def now() -> int:
    """A moment, for `Scope.made_since`."""
    return next(_clock)


HIDDEN_HISTORY = (
    "it calls torch.autograd.grad for a tensor from outside, which has a hook, or from which another such tensor was "
    "computed. Use tdfunc.grad"
)


def hides_history(inputs: Sequence[Tensor], differentiated: Sequence[Tensor]) -> bool:
    """Whether a gradient with respect to some of these inputs would be another if they were all new leaves."""
    return any(map(_torch.has_gradient_hooks, differentiated)) or is_any_made_from(inputs, differentiated)


class Scope:
    """Code that is traced as one list of steps, and is given *placeholders* for its inputs.

    A placeholder is a leaf to autograd, so the gradient of a scope's outputs can be taken without leaving the scope.
    For that to be the whole gradient, each tensor that the code closes over, and that may be differentiated, is
    replaced by a placeholder too.
    """

    def __init__(self, tracer: "Tracer", parent: "Scope | None", captures: bool = True) -> None:
        self._is_capturing = captures
        self.tracer, self.parent, self.transforms = tracer, parent, Transforms()
        if parent is not None:
            self.transforms.require_traceable()
        self.steps: list[Step] = []
        #: By id, each tensor that was closed over, and its placeholder.
        self.captures: dict[int, tuple[Tensor, Tensor]] = {}
        #: The tensors with respect to which its code has called `torch.autograd.grad`.
        self.differentiated: list[Tensor] = []
        #: The storages that were made in this scope or in one inside it, each with the moment.
        self._storages = WeakIdKeyDictionary()
        self._inputs = WeakIdKeyDictionary()

    def note(self, plain: Tensor) -> None:
        """Note that this tensor's storage was made here."""
        self._storages[plain.untyped_storage()] = next(_clock)
        if self.parent is not None:
            self.parent.note(plain)

    def owns(self, x: Tensor) -> bool:
        plain = at_level(x, 0)
        with _torch.without_function_modes():
            return plain.layout == torch.strided and plain.untyped_storage() in self._storages

    def made_since(self, plain: Tensor, moment: int) -> bool:
        return self._storages.get(plain.untyped_storage(), -1) > moment

    def is_input(self, plain: Tensor) -> bool:
        """Whether a tensor is one of this scope's placeholders, or a view of one."""
        return plain.untyped_storage() in self._inputs

    def may_write(self, plain: Tensor) -> bool:
        """Whether this scope's code may write into a tensor. A body's steps must not change what the next run reads."""
        return self.owns(plain) and (self.parent is None or not self.is_input(plain))

    def placeholder(self, like: Tensor, kind: Kind, skip: int = 0) -> Tensor:
        """A new input with the shape of `like`, less its first `skip` dims. Its mapped dims come first in memory."""
        plains = []
        for part in self.transforms.plain_kinds(kind):
            shape = (*self.transforms.mapped_sizes(part), *like.shape[skip:])
            plains.append(
                self.tracer.tensor_for(Buffer(like.dtype, like.device, shape, contiguous_strides(shape)), self)
            )
            self._inputs[plains[-1].untyped_storage()] = True
        return self.transforms.wrap(plains, [kind])[0]

    def capture(self, x: Tensor) -> Tensor:
        """What this scope's code uses in place of `x`."""
        with _torch.without_function_modes():
            return self._capture(x) if self._is_capturing else x

    def _capture(self, x: Tensor) -> Tensor:
        self.tracer.row_views.refresh(x)
        if id(x) in self.captures:
            return self.captures[id(x)][1]
        if self.owns(x) or next(layers_of(x))[0] > self.transforms.top:
            return x
        kind = kind_of(x)
        if self.parent is None:
            self.tracer.check_plain(x)
        elif not (kind.is_tracked and torch.is_grad_enabled()) or next(layers_of(x))[1] is not x:
            # The last is a tensor of a transform that has ended, whose history a function from `vjp` may yet need.
            return self.parent.capture(x) if x is at_level(x, 0) else x
        placeholder = self.bind(x)
        if self.parent is None:
            self.tracer.note_input(placeholder, x)
        return placeholder

    def bind(self, x: Tensor) -> Tensor:
        """The placeholder for a tensor from outside."""
        if id(x) not in self.captures:
            placeholder = self.placeholder(x, kind_of(x)) if self.parent else input_placeholder(self, x)
            self.captures[id(x)] = x, placeholder
        return self.captures[id(x)][1]

    def check_gradients_stay_inside(self, outputs: Iterable[Tensor]) -> None:
        """Give up if a gradient would leave this scope through a tensor that `capture` was never shown."""
        leaves = leaves_behind([layer for x in outputs for _, layer in layers_of(x)])
        if not all(map(self.owns, leaves)):
            raise CannotLoop(
                "a tensor that it closes over, and that needs a gradient, goes straight into a custom "
                "autograd.Function or a torch.func transform. Pass x.view_as(x) there instead"
            )

    def check_own_gradients(self, bound: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Give up if the code took a gradient that placeholders make wrong. `bound` pairs them with their values."""
        targets = {id(x) for x in self.differentiated}
        outside = [value for placeholder, value in bound if id(placeholder) in targets]
        if outside and hides_history([value for _, value in bound], outside):
            raise CannotLoop(HIDDEN_HISTORY)
        if self.parent is not None:
            self.parent.differentiated += outside
