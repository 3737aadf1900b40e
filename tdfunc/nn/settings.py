"""The two settings of key-routed modules. Each thread has its own."""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from tdfunc.core.node import Node
from tdfunc.keys import NestedKey, unravel_key
from tdfunc.tracing.context import SETTINGS

P = ParamSpec("P")
R = TypeVar("R")

#: The out key of an output that is thrown away.
IGNORED = "_"


class InteractionType(enum.StrEnum):
    """How a probabilistic module turns its distribution into a value.

    >>> tdfunc.nn.InteractionType("RANDOM")
    <InteractionType.RANDOM: 'random'>

    `DETERMINISTIC` is the distribution's `deterministic_sample` if it has one, else the mode of a distribution over
    finitely many values, else the mean.
    """

    MODE = "mode"
    MEDIAN = "median"
    MEAN = "mean"
    RANDOM = "random"
    DETERMINISTIC = "deterministic"

    @classmethod
    def from_str(cls, type_str: str) -> "InteractionType":
        """Look a member up by name.

        Args:
            type_str: Its name, in any case.

        Returns:
            The member.
        """
        return cls(type_str)

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return cls.__members__.get(str(value).upper())


class _Local(threading.local):
    def __init__(self) -> None:
        self.interaction: tuple[Any, ...] = (None,)
        self.skipping: tuple[Any, ...] = (False,)


#: For each setting, the values of this thread's open blocks, innermost last.
_local = _Local()


def interaction_type() -> InteractionType | None:
    """The value of the innermost `set_interaction_type` in this thread.

    >>> with tdfunc.nn.set_interaction_type("mean"):
    ...     print(tdfunc.nn.interaction_type())
    mean

    Returns:
        An `InteractionType`, or `None` outside any such block.
    """
    return _local.interaction[-1]


def skip_existing() -> bool | list[NestedKey]:
    """The value of the innermost `set_skip_existing` in this thread.

    >>> tdfunc.nn.skip_existing()
    False

    Returns:
        A bool or a list of keys. It is `False` outside any such block.
    """
    return _local.skipping[-1]


# `jit` traces again when these change.
SETTINGS.append(lambda: (interaction_type(), repr(skip_existing())))


def kept_outputs(module: Any, tree: Any) -> tuple[bool, list[NestedKey]]:
    """Whether a key-routed module need not run at all, and which of its outputs must stay as `tree` has them."""
    mode = skip_existing()
    if not mode:
        return False, []
    keys = [key for key in module.out_keys if key != IGNORED]
    kept = [key for key in keys if key in tree and key not in module.in_keys and (mode is True or key in mode)]
    return 0 < len(kept) == len(keys), [] if mode is True else kept


class set_interaction_type(contextlib.ContextDecorator):
    """Within a `with` block or a decorated function, make this thread's probabilistic modules sample in one way.

    >>> from torch.distributions import Exponential
    >>> policy = tdfunc.nn.ProbabilisticTensorDictModule(["rate"], ["wait"], distribution_class=Exponential)
    >>> with tdfunc.nn.set_interaction_type("mode"):
    ...     policy(torch.tensor(2.0))
    tensor(0.)

    Args:
        type: An `InteractionType` or its name. `None` leaves the choice to each module.
        thread_local: Accepted for tensordict's sake. The setting is always local to the thread.
    """

    def __init__(
        self, type: InteractionType | str | None = InteractionType.DETERMINISTIC, *, thread_local: bool = True
    ) -> None:
        self.type = type if type is None or isinstance(type, InteractionType) else InteractionType(type)

    def __enter__(self) -> None:
        _local.interaction = (*_local.interaction, self.type)

    def __exit__(self, *exception: Any) -> None:
        _local.interaction = _local.interaction[:-1]


class set_skip_existing:
    """Within a `with` block or a decorated function, make this thread's key-routed modules keep outputs that exist.

    >>> module = tdfunc.nn.TensorDictModule(torch.neg, ["x"], ["y"])
    >>> with tdfunc.nn.set_skip_existing(["y"]):
    ...     module(tdfunc.freeze({"x": 1, "y": 5}))["y"]
    tensor(5)

    A subclass with a `forward(self, tree)` of its own takes part if that is decorated with `set_skip_existing(None)`.

    Args:
        mode: With `True`, a module does not run if all its outputs exist. With a list of keys, those that exist are
            kept, and a module runs only if it has other outputs. An output that a module also reads is always
            computed. `None` changes nothing.
    """

    def __init__(self, mode: bool | Sequence[NestedKey] | None = True) -> None:
        if not (mode is None or isinstance(mode, (bool, list))):
            raise TypeError(f"set_skip_existing takes a bool or a list of keys, not {mode!r}. Put one key in a list.")
        self.mode = [unravel_key(key) for key in mode] if isinstance(mode, list) else mode

    def __enter__(self) -> None:
        _local.skipping = (*_local.skipping, skip_existing() if self.mode is None else self.mode)

    def __exit__(self, *exception: Any) -> None:
        _local.skipping = _local.skipping[:-1]

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with self:
                routed = len(args) > 1 and isinstance(args[1], Node) and hasattr(args[0], "out_keys")
                return args[1] if routed and kept_outputs(args[0], args[1])[0] else fn(*args, **kwargs)

        return decorated
