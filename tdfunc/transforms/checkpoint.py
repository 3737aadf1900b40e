"""Trading time for memory: computing a function's intermediate values again in the backward pass.

The function's operations are recorded as they run, and what autograd would save is dropped. The backward pass replays
the record. No Python code runs twice, so it does not matter what has changed since, or which transforms have ended.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph.replay import Replay
from tdfunc.graph.steps import Buffer, View, pruned, tensors_among
from tdfunc.leaves.plain import is_plain_tensor
from tdfunc.tracing import context
from tdfunc.tracing.recorder import Recorder, declaring_its_writes, draws, fills_its_storage, written_tensors
from tdfunc.tracing.refusals import CannotLoop
from tdfunc.tracing.wrappers import layers_of
from tdfunc.transforms import traced_loops
from tdfunc.tree.pytrees import cloned_if_mutable, named_after

P = ParamSpec("P")
R = TypeVar("R")


class _Kept(NamedTuple):
    """A saved tensor that cannot be computed again, with the plain tensor inside it and that one's version."""

    tensor: Tensor
    plain: Tensor
    version: int


class _Dropped(NamedTuple):
    """A saved tensor by its position among those to compute again, with the level and dim of each `vmap` around it."""

    position: int
    mapped: list[tuple[int, int]]


class _Tape(Recorder):
    """Records operations on real tensors. It keeps only what cannot be computed again: inputs and random draws."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[Buffer, Tensor] = {}
        #: The tensors from outside, which must still have these versions when they are read again.
        self._versions: dict[Buffer, tuple[Tensor, int]] = {}
        self._wanted: list[View] = []
        self._recomputed: dict[int, Tensor] = {}

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _adopt(self, x: Tensor) -> Buffer:
        size = x.untyped_storage().nbytes() // x.itemsize
        buffer = Buffer(x.dtype, x.device, (size,), (1,))
        self._kept[buffer] = x.new_empty(0).set_(x.untyped_storage(), 0, (size,), (1,))
        if not x.is_inference():
            self._versions[buffer] = x, _torch.version_of(x)
        self.bind(x, buffer)
        return buffer

    def _before_write(self, x: Tensor) -> None:
        if (buffer := self.buffer_of(x)) in self._kept:
            self._kept[buffer] = self._kept[buffer].clone()
            self._versions.pop(buffer, None)

    def _own(self, x: Tensor, buffer: Buffer) -> Tensor:
        if is_plain_tensor(x) and fills_its_storage(x) and not x.is_conj():  # or else it is adopted when it is used
            self.bind(x, buffer)
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = declaring_its_writes(op, args)
        if (
            op.namespace == "profiler"
            or draws(op, args, kwargs)
            or not all(map(is_plain_tensor, tensors_among([args, kwargs])))
        ):
            return self._run_unrecorded(op, args, kwargs)
        return self.record(op, args, kwargs)

    def _run_unrecorded(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What such an operation makes or writes counts as a tensor from outside, and so is kept."""
        for x in filter(is_plain_tensor, written_tensors(op, args, kwargs)):
            self._before_write(x)
            self.forget(x)
        return op(*args, **kwargs)

    def pack(self, x: Tensor) -> _Kept | _Dropped:
        """What autograd keeps in place of `x`."""
        layers = list(layers_of(x))
        plain = layers[-1][1]
        buffer = self.buffer_of(plain) if is_plain_tensor(plain) else None
        if buffer is None or buffer in self._kept or any(layer.requires_grad for _, layer in layers[1:]):
            # Without its own history, or an output would keep its own autograd node alive.
            bare = x.detach() if len(layers) == 1 else _torch.as_saved(layers[1][1])
            return _Kept(bare, bare if len(layers) == 1 else plain, _torch.version_of(plain))
        self._wanted.append(self.view(plain))
        mapped = [(level, _torch.mapped_dim_of(layer)) for level, layer in layers if _torch.is_batched(layer)]
        return _Dropped(len(self._wanted) - 1, mapped[::-1])

    def unpack(self, packed: _Kept | _Dropped) -> Tensor:
        """The inverse of `pack`. The first call computes all that was dropped, and each call frees its own tensor."""
        if isinstance(packed, _Kept):
            _check_unchanged(packed.plain, packed.version)
            return packed.tensor
        with _torch.without_transforms():
            if packed.position not in self._recomputed:
                self._recomputed = dict(enumerate(self._replay()))
            x = self._recomputed.pop(packed.position)
            for level, dim in packed.mapped:
                x = _torch.add_batch_dim(x, dim, level)
        return _torch.as_saved(x) if packed.mapped else x

    def _replay(self) -> list[Tensor]:
        steps, needed = pruned([step for step in self.steps if step.results], self._wanted)
        for buffer in needed & self._versions.keys():
            _check_unchanged(*self._versions[buffer])
        with _torch.plain_kernels():
            return Replay(steps, self._wanted)(dict(self._kept))


def _check_unchanged(x: Tensor, version: int) -> None:
    if _torch.version_of(x) != version:
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} that a checkpointed function read has been changed in place, so its "
            "gradient cannot be computed. Change a clone(), or do so after the backward pass."
        )


def checkpoint(fn: Callable[P, R]) -> Callable[P, R]:
    """Make `fn` keep only its inputs for the backward pass, and compute the rest again there.

    >>> block = tdfunc.checkpoint(lambda x: x.sin().exp().sum())
    >>> tdfunc.vmap(tdfunc.grad(block))(torch.zeros(2, 3))
    tensor([[1., 1., 1.],
            [1., 1., 1.]])

    It works under `vmap`, `grad`, `jit` and `.backward()`, with closed-over tensors. Random draws are the same in both
    passes. Outside `jit`, a gradient that is itself differentiated by another transform saves no memory.

    Args:
        fn: Any function of pytrees, such as a call of one block of a deep model.

    Returns:
        A function with the same arguments, results and gradients.
    """

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return fn(*args, **kwargs)
        if context.is_tracing():
            try:
                return traced_loops.once(lambda: fn(*cloned_if_mutable(args), **cloned_if_mutable(kwargs)))
            except CannotLoop:
                return fn(*args, **kwargs)
        if _torch.is_forward_mode():  # the replay would give values without their tangents
            return fn(*args, **kwargs)
        tape, outer = _Tape(), context.current.is_checkpointing
        context.current.is_checkpointing = True
        try:
            with _torch.saving_with(tape.pack, tape.unpack), tape:
                return fn(*args, **kwargs)
        finally:
            context.current.is_checkpointing = outer

    return named_after(fn, checkpointed)
