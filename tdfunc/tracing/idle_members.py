"""Code that only some members of a `vmap` take: a case of a branch, or a step of a loop that others have left.

`vmap` runs it for all of them, and the results of the idle members are dropped. So that they have no other effect:

- No gradient of theirs leaves the block, since it may be NaN.
- An operation that can fail on its values gets harmless ones from them.
- What it caches is forgotten at its end, since no gradient of theirs would pass through that.
- Loops, checks and callbacks ask `context.present_members`.
- The block may not write into a tensor from outside, which would change it for all members.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.distributions.utils import lazy_property
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc import _torch
from tdfunc.core.packed import own_views
from tdfunc.graph.steps import map_arguments, tensors_among
from tdfunc.tracing import context, scope
from tdfunc.tracing.refusals import user_line
from tdfunc.tracing.wrappers import Kind, Transforms, at_level, kind_of, layers_of

#: Functions that use a tensor as an object, and not for its values.
_ABOUT_TENSORS = frozenset(
    "__set__ __len__ __hash__ __repr__ size dim numel stride is_floating_point is_complex is_contiguous grad backward "
    "register_hook retain_grad requires_grad_ detach".split()
)
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag"})

# The operations that can fail on values, by the start of their names, less any leading underscores.
#: The integers among their arguments are indices, apart from the first argument.
_INDEXING = (
    *("getitem", "setitem", "index", "select", "narrow", "gather", "scatter", "take", "put"),
    *("nll_loss", "cross_entropy", "max_unpool"),
)
#: Here that is one too.
_LOOKUPS = ("embedding", "one_hot", "bincount")
_DIVISIONS = ("div", "floor_divide", "floordiv", "ifloordiv", "rfloordiv", "remainder", "fmod", "mod", "imod", "rmod")
#: No fixed value is harmless for these, so idle members borrow the arguments of one that is there.
_PARTIAL = (
    *("linalg_", "cholesky", "inverse", "svd", "lu", "pinverse", "matrix_power"),
    *("binary_cross_entropy", "gaussian_nll_loss", "multi_margin_loss", "multilabel_margin_loss"),
    *("multinomial", "bernoulli", "normal", "poisson", "binomial"),
)
_NEVER_FAIL = ("linalg_vector_norm", "linalg_norm", "linalg_cross", "normalize", "mode")


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def can_fail(func: Any) -> bool:
    """Whether one of torch's functions may raise because of an index or a divisor."""
    return _name_of(func).startswith((*_INDEXING, *_LOOKUPS, *_DIVISIONS))


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "").lstrip("_")
    return "" if name.startswith(_NEVER_FAIL) else name


def _properties_being_cached() -> Iterator[tuple[object, str]]:
    """The cached properties whose code is running, such as the `probs` of a distribution, with their objects."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code is lazy_property.__get__.__code__:
            yield frame.f_locals["instance"], frame.f_locals["self"].wrapped.__name__
        elif frame.f_code is functools.cached_property.__get__.__code__:
            yield frame.f_locals["instance"], frame.f_locals["self"].attrname


class OnlySomeMembers(TorchFunctionMode):
    """The block. `is_present` is a boolean without dims."""

    def __init__(self, is_present: Tensor) -> None:
        super().__init__()
        self.is_present = is_present
        self._tracer, self._start, self._top = context.current.tracer, scope.now(), Transforms().top
        #: For each storage that the block has met, whether it was made in it.
        self._is_own = WeakIdKeyDictionary()
        #: Tensors from outside, with the versions that they must keep.
        self._versions: list[tuple[Tensor, int]] = []
        #: The objects that have cached a value which is right only for the members that are there, each with its name.
        self._cached: list[tuple[object, str]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with context.setting("only_some", self), own_views(), self:
                yield
        finally:
            for holder, name in self._cached:
                vars(holder).pop(name, None)
        if any(_torch.version_of(x) != version for x, version in self._versions):
            raise WriteByIdleMembers(
                "under vmap, a branch or a while_loop's body writes into a tensor that it was given or closes over, "
                f"which would change it for the members that sit out too:\n  {user_line()}\nWrite into a clone() and "
                "return that, or pass a TensorDict. For a module's buffers, use nn.call_with_state."
            )

    def _note(self, x: Tensor, is_own: bool) -> bool:
        """Whether `x` was made in this block. If its storage is new to the block, `is_own` says so."""
        plain = at_level(x, 0)
        if plain.layout != torch.strided or plain.is_inference():
            return is_own
        storage = plain.untyped_storage()
        if storage not in self._is_own:
            self._is_own[storage] = is_own
            if not is_own:
                self._versions.append((plain, _torch.version_of(plain)))
        return self._is_own[storage]

    def _admit(self, x: Tensor) -> Tensor:
        with _torch.without_function_modes():
            is_traced_here = self._tracer is not None and self._tracer.root.made_since(at_level(x, 0), self._start)
            if self._note(x, is_traced_here) or not torch.is_grad_enabled():
                return x
            kind = kind_of(x)
            if not kind.is_tracked or min(kind.tracked, default=0) > self._top:
                return x
        guarded = torch.where(self.is_present, x, x.detach())
        self._cached += _properties_being_cached()
        with _torch.without_function_modes():
            plain = at_level(guarded, 0)
            self._is_own[plain.untyped_storage()] = True
            self._versions.append((plain, _torch.version_of(plain)))
        return guarded

    def admit(self, x: Tensor) -> Tensor:
        """What the block uses for `x`, where that goes into none of torch's functions."""
        if not _torch.is_open(OnlySomeMembers):  # a backward pass
            return x
        with _torch.without_function_modes():
            is_known = not kind_of(x).is_tracked or self._is_own.get(at_level(x, 0).untyped_storage())
        if is_known:
            return x
        with _torch.only_up_to(max(self._top, next(layers_of(x))[0])):  # not inside a transform that is just starting
            return x.view_as(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _ABOUT_TENSORS or (name == "__get__" and func.__self__.__name__ not in _VIEW_ATTRIBUTES):
            return func(*args, **kwargs)
        args, kwargs = map_arguments(self._admit, Tensor, (args, kwargs))
        if context.current.only_some is self:  # an inner block has fewer members, and has seen to this
            args, kwargs = self._harmless(func, args, kwargs)
        result = func(*args, **kwargs)
        with _torch.without_function_modes():
            for x in tensors_among(result):
                self._note(x, is_own=True)
        return result

    def _harmless(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments of a call, with values for the idle members on which it cannot fail."""
        name = _name_of(func)
        if func is _torch.is_all_true:
            return (args[0] | ~self.is_present,), kwargs
        if name.startswith(_PARTIAL) and not name.endswith("_"):
            return map_arguments(self._borrowed, Tensor, (args, kwargs))
        if name.startswith(_LOOKUPS) or name.startswith(("rfloordiv", "rmod")):
            return map_arguments(self._integers(int(not name.startswith(_LOOKUPS))), Tensor, (args, kwargs))
        if name.startswith((*_INDEXING, *_DIVISIONS)):
            replace = self._integers(int(name.startswith(_DIVISIONS)))
            rest, named = map_arguments(replace, Tensor, (args[1:], kwargs))
            return (*args[:1], *rest), named | {key: kwargs[key] for key in ("input", "out") if key in kwargs}
        return args, kwargs

    def _integers(self, harmless: int) -> Callable[[Tensor], Tensor]:
        def replace(x: Tensor) -> Tensor:
            # What the members share fails for those that are there too.
            differs = _torch.is_vmapped(x) or not _torch.is_vmapped(self.is_present)
            return torch.where(self.is_present, x, harmless) if _is_integer(x) and differs else x

        return replace

    def _borrowed(self, x: Tensor) -> Tensor:
        """`x`, where each idle member has the values of the first one that is there."""
        levels = kind_of(self.is_present).mapped
        if levels.isdisjoint(kind_of(x).mapped):
            return x
        transforms, others = Transforms(), kind_of(x).mapped - levels
        [present], [values] = [
            transforms.unwrap([y.detach()], [Kind(levels | others)])[0] for y in (self.is_present, x)
        ]
        with _torch.only_up_to(0):
            first = present.flatten().to(torch.uint8).argmax().unsqueeze(0)
            borrowed = values.flatten(0, present.ndim - 1).index_select(0, first).squeeze(0)
        return torch.where(self.is_present, x, borrowed)


class WriteByIdleMembers(RuntimeError):
    """Such a block has written into a tensor from outside."""
