"""A module's initial parameters as a pure function of a key.

Initializers write in place, and may loop or branch on what they drew. So they run inside an operator, once for each
key, and vmap hands that operator all its keys. Inside jit, `make_module` is traced instead, if it can be.
"""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tdfunc import _torch
from tdfunc.core.traverse import from_paths
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.modules.parameters import distinct, module_tensors
from tdfunc.random.arguments import as_key
from tdfunc.random.redirect import new_for_each_member, stream_in_use, use
from tdfunc.tracing.context import current, is_tracing, setting
from tdfunc.tracing.refusals import CannotTrace
from tdfunc.tracing.stand_in_table import stand_in
from tdfunc.transforms.vmap import vmap
from tdfunc.tree.frozen import FrozenTensorDict


class _Local(threading.local):
    is_tracing_module = False


_local = _Local()
# A parameter that starts as zeros or ones may be drawn into afterwards.
stand_in(torch.zeros, torch.ones, torch.full, when=lambda: _local.is_tracing_module)(new_for_each_member)


@dataclasses.dataclass
class _Recipe:
    """A user's function, and what is known about the modules that it makes.

    Attributes:
        kinds: The dtype, shape and device of each parameter of the first module that was made.
        traced: Whether a graph may call the operator with this recipe later.
    """

    make_module: Callable[[], Module]
    trainable: bool
    default_device: torch.device
    kinds: dict[Path, tuple[torch.dtype, torch.Size, torch.device]] | None = None
    traced: bool = False

    def make(self, key: Tensor) -> tuple[list[Tensor], bool]:
        """The parameters of one module, and whether making it drew from `key`."""
        with use(key):
            stream = stream_in_use()
            start, module = stream.value, self.make_module()
        found = distinct(module_tensors(module, (_torch.PARAMETERS,)))
        found = {path: x for path, x in found.items() if x.requires_grad or not self.trainable}
        kinds = {path: (x.dtype, x.shape, x.device) for path, x in found.items()}
        self.kinds = kinds if self.kinds is None else self.kinds
        for path in self.kinds | kinds:
            if kinds.get(path) != self.kinds.get(path):
                raise MismatchError(f"make_module gave modules that differ at {show(path)}. Make them all alike.")
        # The next call may reset the same module.
        return [found[path].detach().clone() for path in self.kinds], stream.value is not start

    def draw(self, key: Tensor) -> list[Tensor]:
        """The parameters of one module, as real tensors."""
        with _torch.outside_modes(), setting("tracer", None), self.default_device:
            tensors, has_drawn = self.make(key)
            if not has_drawn and not all([x.is_meta or not x.any() or bool((x == 1).all()) for x in tensors]):
                raise ValueError(
                    "nn.init: make_module drew nothing from the key, so all keys would give the same weights. Make a "
                    "new module inside it, with torch's own initializers. For a module's present weights, use "
                    "nn.parameters."
                )
        return tensors

    def trace(self, keys: Tensor) -> list[Tensor]:
        """The parameters for a key or a batch of keys, as steps of the running trace."""
        if keys.ndim > 1:
            return vmap(self.trace)(keys)
        before, _local.is_tracing_module = _local.is_tracing_module, True
        try:
            tensors, has_drawn = self.make(keys)
        finally:
            _local.is_tracing_module = before
        if not has_drawn:
            raise CannotTrace("only the values can tell whether the weights should have been drawn")
        return tensors

    def allocate(self, keys: Tensor) -> list[Tensor]:
        """Empty tensors for a population."""
        if self.kinds is None:
            with _torch.outside_modes():
                key = torch.zeros(2, dtype=torch.int64, device="cpu")
            self.draw(key)
        kinds = (self.kinds or {}).values()
        return [keys.new_empty(keys.shape[:-1] + shape, dtype=dtype, device=device) for dtype, shape, device in kinds]


#: An operator cannot take a Python function, so it takes a number under which to look it up here.
_recipes: dict[int, _Recipe] = {}
_numbers = itertools.count()


def _initialize(keys: Tensor, number: int) -> list[Tensor]:
    recipe = _recipes[number]
    with _torch.outside_modes():
        rows = keys.reshape(-1, 2).unbind()
    members = [recipe.draw(key) for key in rows]
    if not members:
        return recipe.allocate(keys)
    return [torch.stack(xs).contiguous().view(keys.shape[:-1] + xs[0].shape) for xs in zip(*members, strict=True)]


def _trace(keys: Tensor, number: int) -> list[Tensor]:
    _recipes[number].traced = True
    return _recipes[number].allocate(keys)


def _initialize_members(info: Any, in_dims: tuple[int, None], keys: Tensor, number: int) -> tuple[list[Tensor], int]:
    return torch.ops.tdfunc.initialize(keys.movedim(in_dims[0], 0), number), 0


_library = torch.library.Library("tdfunc", "FRAGMENT")
_library.define("initialize(Tensor keys, int number) -> Tensor[]")
_library.impl("initialize", _initialize, "CompositeExplicitAutograd")
torch.library.register_fake("tdfunc::initialize", _trace, lib=_library)
torch.library.register_vmap("tdfunc::initialize", _initialize_members, lib=_library)


def _run_operator(recipe: _Recipe, keys: Tensor) -> list[Tensor]:
    number = next(_numbers)
    _recipes[number] = recipe
    try:
        return torch.ops.tdfunc.initialize(keys, number)
    except (AssertionError, RuntimeError) as error:
        if "FakeTensor" in str(error) or "escaped" in str(error):
            raise RuntimeError(
                "nn.init runs make_module outside vmap and jit, so it cannot use a mapped or traced tensor. Apply that "
                "tensor to the parameters that nn.init returns."
            ) from error
        raise
    finally:
        if not recipe.traced:
            del _recipes[number]
        elif current.tracer is not None:  # a jitted function keeps its watch for as long as the graph
            weakref.finalize(current.tracer.watch, _recipes.pop, number)


def init(make_module: Callable[[], Module], key: Tensor, *, trainable: bool = False) -> FrozenTensorDict:
    """The parameters of a new module, whose initializers draw from `key`. It works under `vmap` and `jit` too.

    >>> keys = tdfunc.random.split(tdfunc.random.key(0), 3)
    >>> population = tdfunc.nn.init(lambda: torch.nn.Linear(4, 2), keys)
    >>> population.batch_size, population["weight"].shape
    (torch.Size([3]), torch.Size([3, 2, 4]))

    Args:
        make_module: Makes a new module, with the same shapes each time. It is called once for each key, outside any
            transform, so it cannot use mapped tensors. `jit` compiles it, unless an initializer reads what it drew.
        key: A key, or a batch of keys for a population. A member depends on its own key only.
        trainable: Leave out the parameters that have `requires_grad=False`.

    Returns:
        A tree with the keys that `nn.parameters` gives, whose batch size is that of `key`.
    """
    if isinstance(make_module, Module) or not callable(make_module):
        raise TypeError(
            f"nn.init takes a function that makes a module, such as lambda: Linear(4, 2), not a "
            f"{type(make_module).__name__}."
        )
    if torch.compiler.is_compiling():  # it cannot see what the operator learns about the module
        return torch.compiler.disable(init)(make_module, key, trainable=trainable)
    keys, recipe, tensors = as_key(key), _Recipe(make_module, trainable, torch.get_default_device()), None
    if is_tracing():
        with contextlib.suppress(Exception, CannotTrace):  # the operator raises again what is the user's own fault
            tensors = recipe.trace(keys)
    if tensors is None:
        tensors = _run_operator(recipe, keys)
    return from_paths(FrozenTensorDict, dict(zip(recipe.kinds or (), tensors, strict=True)), tuple(keys.shape[:-1]))
