"""Making torch's own samplers draw from a key.

Each sampler has a stand-in, which works above vmap, so members can have keys of their own. A dispatch mode sees every
operator that really runs, and refuses any that would still read a generator.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.random.arguments import as_single_key
from tdfunc.random.keying import split
from tdfunc.tracing.context import HiddenState, current, opened
from tdfunc.tracing.stand_in_table import Function, stand_in, standing_in
from tdfunc.tracing.wrappers import at_level

_UNMAPPED = (
    "inside vmap, random.use cannot fill a tensor in place that all members share. Draw a new tensor, as torch.rand "
    "and dropout with inplace=False do, or fill one that torch.empty made inside the block."
)


class KeyStream(HiddenState):
    """The key of a `use` block. Each draw splits it, takes the second half, and leaves the first for the next draw."""

    def __init__(self, key: Tensor) -> None:
        super().__init__(key)
        self.guard = _RefuseGenerators(self)
        #: The memory that the last draw in place could not write into, if that is still alive.
        self._unwritten: Callable[[], object] | None = None
        self._vmap_levels = _torch.vmap_levels()
        self._checkpoints = weakref.WeakSet([holder for holder, _ in _torch.running_checkpoints()])

    def next_key(self, device: torch.device) -> Tensor:
        """The key for one draw."""
        if _torch.vmap_levels() > self._vmap_levels:
            raise RuntimeError(
                "a draw inside vmap cannot follow a random.use that was opened outside it. Give each member a key from "
                "random.split, and open random.use inside the mapped function."
            )
        for holder, name in _torch.running_checkpoints():
            if holder not in self._checkpoints:
                self._checkpoints.add(holder)
                setattr(holder, name, functools.partial(_repeat, getattr(holder, name), self.value))
        self.value, key = split(self.value).unbind(-2)
        return key.to(device)

    def write(self, target: Tensor, drawn: Tensor) -> Tensor:
        """Finish a draw in place.

        Under vmap, a tensor that the members share cannot hold their draws. If it is only a temporary, as in
        `torch.zeros(3).normal_()`, nobody can tell that a new tensor is returned instead.
        """
        try:
            return target.copy_(drawn)
        except RuntimeError as error:
            if "vmap" not in str(error):
                raise
        drawn = drawn.to(target.dtype)
        self._unwritten = weakref.ref(at_level(target, 0).untyped_storage())
        return drawn

    def check_writes(self) -> None:
        """Raise if the tensor that `write` took for a temporary is still in use."""
        unwritten, self._unwritten = self._unwritten, None
        if unwritten is not None and unwritten() is not None:
            raise RuntimeError(_UNMAPPED)


def _repeat(fn: Function, key: Tensor, *args: Any) -> Any:
    """Call `fn`, drawing from `key`. torch's checkpoint restores only the global generator to run a part again."""
    with use(key):
        return fn(*args)


def stream_in_use() -> Any:
    """The `KeyStream` of the innermost `use` block, or `None` outside all of them."""
    return next((state for state in reversed(current.hidden) if isinstance(state, KeyStream)), None)


def keyed() -> bool:
    """Inside `random.use`."""
    return stream_in_use() is not None


def draw_with(sampler: Function, *functions: Any) -> None:
    """Make `sampler` the stand-in for `functions` inside `use`. It takes the stream, and then the call's arguments."""
    for function in functions:
        stand_in(function, when=keyed)(functools.partial(_draw, function, sampler))


def _draw(function: Any, sampler: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_draw)(function, sampler, _, *args, **kwargs)
    if kwargs.pop("generator", None) is not None or any([isinstance(x, torch.Generator) for x in args]):
        raise RuntimeError(
            f"{function.__name__} was given a generator, so it cannot draw from the key of random.use. Leave the "
            "generator out, or draw outside the block."
        )
    stream, out = stream_in_use(), kwargs.pop("out", None)
    stream.check_writes()
    with _torch.suspended(stream.guard):
        if out is None:
            return sampler(stream, *args, **kwargs)
        if function in (torch.rand, torch.randn, torch.randint, torch.randperm):
            kwargs = {"dtype": out.dtype, "device": out.device} | kwargs
        drawn = sampler(stream, *args, **kwargs)
        return stream.write(out if out.shape == drawn.shape else out.resize_(drawn.shape), drawn)


@stand_in(torch.empty, torch.empty_like, Tensor.new, Tensor.new_empty, when=keyed)
def new_for_each_member(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Call a factory, and map its result as the key is, so that it can be filled with a draw for each member."""
    empty, key = original(*args, **kwargs), stream_in_use().value
    if not _torch.is_vmapped(key) or not empty.numel() or empty.requires_grad:
        return empty
    return empty + key.new_zeros((), dtype=empty.dtype, device=empty.device)


def _cannot_follow(operation: object) -> RuntimeError:
    return RuntimeError(
        f"{operation} draws random numbers, and cannot take them from the key of random.use. Call it outside the "
        "block, or write it with torch.rand, torch.randn or the functions of tdfunc.random."
    )


def _draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of an operator that is marked as random really is. Attention without dropout is not, for one."""
    given = _torch.named_arguments(op, args, kwargs)
    if given.get("train") is False or given.get("training") is False or "softmax" in op.__name__:
        return False
    return given.get("dropout_p", given.get("dropout", 1)) != 0


class _RefuseGenerators(_torch.TorchDispatchMode):
    """Raises before an operator reads a generator."""

    supports_higher_order_operators = True
    transparent_to_jit = True

    def __init__(self, stream: KeyStream) -> None:
        super().__init__()
        self._stream = weakref.proxy(stream)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would load its compiler at the first operator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._stream.check_writes()
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and _draws(op, args, kwargs):
            raise _cannot_follow(op)
        return op(*args, **kwargs)


@contextlib.contextmanager
def use(key: Tensor) -> Iterator[None]:
    """A block in which torch's own sampling draws from `key`, which makes unchanged torch code pure.

    That covers dropout, attention, `torch.rand` and its kin, `torch.distributions` and the initializers of modules, in
    this thread only. No global generator is read or advanced: a draw that cannot follow the key raises.

    >>> def noisy(key, x):
    ...     with tdfunc.random.use(key):
    ...         return torch.nn.functional.dropout(x, 0.5)
    >>> keys, x = tdfunc.random.split(tdfunc.random.key(0), 3), torch.ones(6)
    >>> torch.equal(tdfunc.vmap(noisy, (0, None))(keys, x)[2], noisy(keys[2], x))
    True

    Args:
        key: One key. Under `vmap`, open the block inside the mapped function.

    Returns:
        A context manager. Blocks may nest, and the innermost one counts.
    """
    stream = KeyStream(as_single_key(key, "random.use"))
    try:
        with opened(stream), standing_in(), _torch.in_this_thread(stream.guard):
            yield
    except RuntimeError as error:
        if "vmap: called random operation" in str(error):
            raise _cannot_follow("an operation in this block").with_traceback(error.__traceback__) from None
        raise
    stream.check_writes()


def key_in_use() -> Tensor | None:
    """A new key from the innermost `use` block, or `None` outside all of them."""
    stream = stream_in_use()
    return None if stream is None else stream.next_key(stream.value.device)
