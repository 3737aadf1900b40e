"""What the alias does about tensordict's global switches, and about the parts that tdfunc lacks."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from tdfunc.nn import routed
from tdfunc.tracing.context import SETTINGS

# What the alias says about the parts of tensordict that tdfunc lacks.


def lacking(name: str) -> str:
    """The message for a name or an option that is missing."""
    return f"{name} is not part of tdfunc, which stands in for tensordict here. See docs/migration.md in tdfunc."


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
FUNCTIONS: dict[str, Callable[..., object]] = {
    **{switch.name: switch.read for switch in _PUBLIC},
    **{f"set_{switch.name}": switch.move for switch in _PUBLIC},
    "_set_dispatch_td_nn_modules": DISPATCH.move,
}


class dispatch(routed.dispatch):
    """`tdfunc.nn.dispatch`, which torchrl turns off to pass other pytrees through its transforms."""

    def _has_tree(self, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> bool:
        return super()._has_tree(args, kwargs, name) or not DISPATCH.read()
