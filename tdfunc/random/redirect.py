"""Making torch's own samplers draw from a key.

A function mode replaces each sampler that has a stand-in. It works above vmap, so members can have keys of their own.
A dispatch mode sees every operator that really runs, and refuses any that would still read a generator.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tdfunc import _torch
from tdfunc.random.arguments import as_single_key
from tdfunc.random.keyed_layers import LAYERS
from tdfunc.random.keyed_samplers import INITIALIZERS, SAMPLERS, differentiable_dirichlet
from tdfunc.random.keying import KeyStream
from tdfunc.stand_ins.table import ReroutedFunction, body_of
from tdfunc.tracing.context import current, opened
from tdfunc.tree.base import Tree

_STAND_INS = SAMPLERS | LAYERS
_dirichlet = ReroutedFunction(_torch.DirichletFunction, differentiable_dirichlet)
#: These allocate memory that is about to be filled, perhaps with a draw for each member of a vmap.
_UNFILLED = {torch.empty, torch.empty_like, Tensor.new, Tensor.new_empty}


#: The Python functions that the mode intercepts, and that call samplers in turn.
_BODIES = {
    fn: body_of(fn)
    for fn in (
        *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
        *(functional.alpha_dropout, functional.feature_alpha_dropout, functional.rrelu),
        functional.multi_head_attention_forward,
    )
}


def _stand_in_for(func: Any) -> Callable[..., Any] | None:
    if type(func) is FunctionType and func.__name__ in INITIALIZERS and func is getattr(torch.nn.init, func.__name__):
        return INITIALIZERS[func.__name__]
    return _STAND_INS.get(func)


def _cannot_follow(operation: object) -> RuntimeError:
    return RuntimeError(
        f"{operation} draws random numbers, and cannot take them from the key of random.use. Call it outside the "
        "block, or write it with torch.rand, torch.randn or the functions of tdfunc.random."
    )


class _Redirect(TorchFunctionMode):
    """Calls the stand-ins."""

    def __init__(self, stream: KeyStream, guard: "_RefuseGenerators") -> None:
        super().__init__()
        self.stream, self.guard = stream, guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # some versions of torch.compile would trace this, and miss stand-ins
            return torch.compiler.disable(self._call)(func, types, args, kwargs or {})
        return self._call(func, types, args, kwargs or {})

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.stream.check_writes()
        if (stand_in := _stand_in_for(func)) is not None:
            if trees := [kind for kind in types if issubclass(kind, Tree)]:
                with self:  # a tree calls the function again for each leaf
                    return trees[0].__torch_function__(func, types, args, kwargs)
            with _torch.suspended(self.guard):
                return self._draw(func, stand_in, args, dict(kwargs))
        if func in _BODIES:
            with self:
                return _BODIES[func](*args, **kwargs)
        if func is Tensor.clamp_ and len(args) == 1 and kwargs.keys() == {"min"}:
            func = Tensor.clamp_min_  # `Gamma.rsample` calls this, and vmap has a rule only for the second name
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if "vmap: called random operation" in str(error):
                raise _cannot_follow(getattr(func, "__name__", func)) from None
            raise
        return self._for_members(func, args, result) if _torch.is_vmapped(self.stream.value) else result

    def _for_members(self, func: Any, args: Any, result: Any) -> Any:
        """Under vmap, prepare for a draw in place into what `func` returned."""
        if func in _UNFILLED and result.numel() and not result.requires_grad:
            return result + self.stream.value.new_zeros((), dtype=result.dtype, device=result.device)
        self.stream.note_result(result, args)
        return result

    def _draw(self, func: Any, stand_in: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.pop("generator", None) is not None or any([isinstance(x, torch.Generator) for x in args]):
            raise RuntimeError(
                f"{func.__name__} was given a generator, so it cannot draw from the key of random.use. Leave the "
                "generator out, or draw outside the block."
            )
        out = kwargs.pop("out", None)
        if out is None:
            return stand_in(self.stream, *args, **kwargs)
        if func in (torch.rand, torch.randn, torch.randint, torch.randperm):
            kwargs = {"dtype": out.dtype, "device": out.device} | kwargs
        drawn = stand_in(self.stream, *args, **kwargs)
        return self.stream.write(out if out.shape == drawn.shape else out.resize_(drawn.shape), drawn)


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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would load its compiler at the first operator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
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
    stream = KeyStream(as_single_key(key, "random.use"), use)
    guard = _RefuseGenerators()
    with opened(stream), _Redirect(stream, guard), _torch.in_this_thread(guard), _dirichlet:
        yield
    stream.check_writes()


def key_in_use() -> Tensor | None:
    """A new key from the innermost `use` block, or `None` outside all of them."""
    streams = [state for state in current.hidden if isinstance(state, KeyStream)]
    return streams[-1].next_key(streams[-1].value.device) if streams else None
