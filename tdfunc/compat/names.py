"""The names that exist only under the alias."""

import contextlib
import functools
import logging
import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tdfunc import nn
from tdfunc.compat import lacking
from tdfunc.core.edit import find
from tdfunc.core.index import indexed_batch, normalize
from tdfunc.core.traverse import walk
from tdfunc.errors import BadKeyError, MismatchError, show
from tdfunc.familiar import default_is_leaf, make_tensordict
from tdfunc.keys import NestedKey, Path, as_path, unravel_key
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.mutable.facade import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn import routed
from tdfunc.nn.distributions import PositiveScale
from tdfunc.nn.probabilistic import drawing_from
from tdfunc.tracing.context import SETTINGS
from tdfunc.tree.base import Tree
from tdfunc.tree.reading import MISSING
from tdfunc.typing import Device, Index


class Placeholder(type):
    """The type of a class that exists only so that importing it succeeds. Nothing is an instance of it."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(lacking(cls.__name__))

    def __getattr__(cls, name: str) -> NoReturn:
        raise AttributeError(lacking(f"{cls.__name__}.{name}"))


# tensordict's global switches. Most have one position in tdfunc, and refuse the other.


class _Blocks(threading.local):
    def __init__(self) -> None:
        #: For each switch, the positions of this thread's open blocks, innermost last.
        self.open: dict[str, list[bool]] = {}


_blocks = _Blocks()


class Switch:
    """A setting that is at `default`. If it is `movable`, a `with` block can move it for one thread."""

    def __init__(self, name: str, default: bool, movable: bool = False) -> None:
        self.name, self.default, self.movable = name, default, movable

    def read(self, nowarn: bool = False, allow_none: bool = False) -> bool:
        """The present position."""
        return (_blocks.open.get(self.name) or [self.default])[-1]

    def move(self, mode: bool = True, *, thread_local: bool = True) -> "_Block":
        """A context manager and decorator in which the position is `mode`."""
        if bool(mode) != self.default and not self.movable:
            raise NotImplementedError(lacking(f"set_{self.name}({mode})"))
        return _Block(self, bool(mode))


class _Block(contextlib.ContextDecorator):
    def __init__(self, switch: Switch, mode: bool) -> None:
        self.switch, self.mode = switch, mode

    def set(self) -> None:
        """Move the switch for the whole process, which is possible only if it stays where it is."""
        if self.mode != self.switch.default:
            raise NotImplementedError(lacking(f"set_{self.switch.name}({self.mode}).set()"))

    def unset(self) -> None:
        """There is nothing to undo."""

    def __enter__(self) -> None:
        _blocks.open.setdefault(self.switch.name, []).append(self.mode)

    def __exit__(self, *exception: object) -> None:
        _blocks.open[self.switch.name].pop()


AGGREGATE = Switch("composite_lp_aggregate", False, movable=True)
DISPATCH = Switch("dispatch_td_nn_modules", True, movable=True)
SETTINGS.append(lambda: (AGGREGATE.read(), DISPATCH.read()))
_PUBLIC = [
    AGGREGATE,
    Switch("lazy_legacy", False),
    Switch("list_to_stack", True),
    Switch("capture_non_tensor_stack", False),
    Switch("get_defaults_to_none", True),
]
#: The functions that read and move the switches, by tensordict's names.
_SWITCHES: dict[str, Callable[..., object]] = {
    **{switch.name: switch.read for switch in _PUBLIC},
    **{f"set_{switch.name}": switch.move for switch in _PUBLIC},
    "_set_dispatch_td_nn_modules": DISPATCH.move,
}


class dispatch(routed.dispatch):
    """`tdfunc.nn.dispatch`, which torchrl turns off to pass other pytrees through its transforms."""

    def _has_tree(self, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> bool:
        return super()._has_tree(args, kwargs, name) or not DISPATCH.read()


# Functions and classes.


def expand_right(tensor: Any, shape: Sequence[int]) -> Any:
    """Expand a tensor or a tree to `shape`, with the new dims last."""
    while tensor.ndim < len(shape):
        tensor = tensor.unsqueeze(-1)
    return tensor.expand(tuple(shape))


def expand_as_right(tensor: Any, dest: Any) -> Any:
    """Expand a tensor or a tree to the shape of `dest`, with the new dims last."""
    if dest.ndim < tensor.ndim or any([n not in (1, m) for n, m in zip(tensor.shape, dest.shape, strict=False)]):
        raise MismatchError(f"the shape {list(tensor.shape)} does not lead {list(dest.shape)}, so it cannot expand.")
    return expand_right(tensor, dest.shape)


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    intersection: bool = False,
    msg: str = "",
) -> bool:
    """Compare two trees as tensordict does: their entries, whatever their classes and batch sizes."""
    if not (isinstance(actual, Tree) and isinstance(expected, Tree)):
        raise TypeError(f"assert_close compares trees, not {type(actual).__name__} and {type(expected).__name__}.")
    ours, theirs = dict(walk(actual)), dict(walk(expected))
    if not intersection and ours.keys() != theirs.keys():
        raise KeyError(f"only one of the trees has the keys {sorted(ours.keys() ^ theirs.keys())}. {msg}")
    for path in [path for path in ours if path in theirs]:
        a, b = _comparable(actual, path), _comparable(expected, path)
        try:
            if isinstance(ours[path], (Constant, Column)):
                if not same_value(a, b):
                    raise AssertionError(f"{a!r} is not {b!r}.")
            else:
                torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
        except AssertionError as error:
            raise AssertionError(f"at {show(path)}: {error} {msg}") from None
    return True


def _comparable(tree: Tree, path: Path) -> object:
    """A tensor, or else nested lists with each row's value."""
    leaf, batch = find(tree, path), find(tree, path[:-1]).batch_size
    if isinstance(leaf, Tensor):
        return leaf.unbind() if leaf.is_nested else leaf
    return (Constant(leaf, batch) if isinstance(leaf, Constant) else leaf).tolist()


def save(data: Any, *args: Any, **kwargs: Any) -> Any:
    """tensordict's `save`, which takes the arguments of `memmap` and returns the mapped tree."""
    return (data if isinstance(data, Mutable) else TensorDict(data)).memmap(*args, **kwargs)


def _unravel_key_to_tuple(key: object) -> Path:
    try:
        return as_path(key)
    except BadKeyError:
        return ()


def _unravel_key(key: NestedKey) -> NestedKey:
    """torchrl tells an index from a key by the empty tuple that it gives."""
    return () if isinstance(key, tuple) and not _unravel_key_to_tuple(key) else unravel_key(key)


def _getitem_batch_size(batch_size: Sequence[int], index: Index) -> torch.Size:
    return torch.Size(indexed_batch(normalize(index, tuple(batch_size)), tuple(batch_size)))


def _maybe_correct_neg_dim(dim: int, shape: Sequence[int] | None, ndim: int | None = None) -> int:
    return range(len(shape or ()) if ndim is None else ndim)[dim]


def _shape(value: Any) -> torch.Size:
    """The shape, with -1 where the rows of a jagged tensor differ."""
    return torch.Size([size if isinstance(size, int) else -1 for size in value.shape])


def _is_non_tensor(cls: type) -> bool:
    return issubclass(cls, (Constant, Column))


def _is_tensor(cls: type) -> bool:
    """torchrl tells this `is_leaf` from others by its identity."""
    return default_is_leaf(cls)


class _Scale(PositiveScale):
    def __init__(self, name: str) -> None:
        super().__init__(name, -math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return self._positive(x)


def biased_softplus(bias: float, min_val: float = 0.01) -> torch.nn.Module:
    """A softplus that is `bias` at zero, and never below `min_val`."""
    return _Scale(f"biased_softplus_{bias}_{min_val}")


def inv_softplus(bias: Tensor | float) -> Tensor | float:
    """The inverse of softplus."""
    value = torch.as_tensor(bias).expm1().clamp_min(1e-6).log()
    return value if isinstance(bias, Tensor) else value.item()


class CudaGraphModule:
    """Calls the module as it is, as tensordict's does where there is no GPU. No graph is captured."""

    def __init__(
        self,
        module: Callable[..., object],
        warmup: int = 2,
        in_keys: Sequence[NestedKey] | None = None,
        out_keys: Sequence[NestedKey] | None = None,
        device: Device | None = None,
    ) -> None:
        warnings.warn(
            "tdfunc captures no CUDA graph, so this module runs as it would unwrapped. For the speed, use "
            'torch.compile(module, mode="reduce-overhead").',
            stacklevel=2,
        )
        self.module = module
        self.in_keys = getattr(module, "in_keys", None) if in_keys is None else in_keys
        self.out_keys = getattr(module, "out_keys", None) if out_keys is None else out_keys

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)


EXTRAS: dict[str, object] = {
    **_SWITCHES,
    "Buffer": torch.nn.Buffer,
    "CudaGraphModule": CudaGraphModule,
    "NO_DEFAULT": MISSING,
    "PersistentTensorDict": Placeholder("PersistentTensorDict", (), {}),
    "TensorCollection": Tree,
    "TensorDictParams": nn.TensorDictParams,
    "assert_allclose_td": assert_close,
    "assert_close": assert_close,
    "biased_softplus": biased_softplus,
    "dispatch": dispatch,
    "expand_as_right": expand_as_right,
    "expand_right": expand_right,
    "expln": _Scale("expln"),
    "from_h5": TensorDict.from_h5,
    "from_pandas": TensorDict.from_pandas,
    "from_parquet": TensorDict.from_parquet,
    "inv_softplus": inv_softplus,
    "load": TensorDict.load_memmap,
    "logger": logging.getLogger("tensordict"),
    "make_tensordict": make_tensordict,
    "mappings": _Scale,
    "save": save,
    "unravel_key": _unravel_key,
    "unravel_key_to_tuple": _unravel_key_to_tuple,
    "_ACCEPTED_CLASSES": (Tensor, Tree),
    "_NESTED_TENSORS_AS_LISTS": _is_tensor,
    # torchrl maps over a prefix of its arguments in this block, so the trees stay whole as it is.
    "_exclude_td_from_pytree": contextlib.nullcontext,
    "_getitem_batch_size": _getitem_batch_size,
    "_is_non_tensor": _is_non_tensor,
    "_maybe_correct_neg_dim": _maybe_correct_neg_dim,
    "_set_skip_existing_None": functools.partial(nn.set_skip_existing, None),
    "_shape": _shape,
    "_unravel_key_to_tuple": _unravel_key_to_tuple,
    "_use_generator": drawing_from,
}
