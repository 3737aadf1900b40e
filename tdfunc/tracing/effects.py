"""Checks and callbacks: Python code that runs on real values, for each member of the running `vmap`s.

Eagerly it runs at once. In a trace it becomes a step of the graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tdfunc import _torch
from tdfunc.graph import operations
from tdfunc.graph.steps import Branch, Buffer, Call, Case, Origin, View
from tdfunc.tracing import context
from tdfunc.tracing.refusals import user_line
from tdfunc.tracing.wrappers import Kind, Transforms, at_level, kind_of


class Place(NamedTuple):
    """Where something happened: the user's line, and the position in each `vmap` and loop, outermost first."""

    origin: Origin
    member: tuple[int, ...]
    step: tuple[int, ...]

    def __str__(self) -> str:
        numbers = [(word, each) for word, each in [("member", self.member), ("step", self.step)] if each]
        words = [f"{word} {each[0] if len(each) == 1 else each}" for word, each in numbers]
        return f"{'in ' * bool(words)}{', '.join(words)}{', ' * bool(words)}at\n  {self.origin}"


def any_member(flags: Tensor) -> Tensor:
    """Whether any element of a boolean is true for any member of the `vmap`s that map it. The result is not mapped."""
    tracer = None if torch.compiler.is_compiling() else context.current.tracer
    if tracer is None:
        with _torch.without_transforms():
            return at_level(flags, 0).any()
    view = tracer.plain_view(flags)
    return tracer.tensor_for(tracer.add(operations.any_member, (view,), Buffer(torch.bool, flags.device, (), ())))


def only_present(flag: Tensor) -> Tensor:
    """`flag`, but false for the members that sit out the running code."""
    present = context.present_members()
    return flag if present is None else flag & present


def emit(effect: operations.Effect, views: Sequence[View], origin: Origin, only_if: Tensor | None = None) -> None:
    """Append a call of Python to the running trace. `only_if` is a boolean that is not mapped and has no dims."""
    tracer = context.current.tracer
    assert tracer is not None
    call = Call(effect, tuple(views), {}, [], origin=origin)
    if only_if is None:
        tracer.steps.append(call)
    else:
        tracer.steps.append(Branch(tracer.plain_view(only_if), [Case([], []), Case([call], [])], [], origin))


@contextlib.contextmanager
def _as_ordinary_code() -> Iterator[None]:
    """A block that sees none of the transforms, loops and modes around it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch.outside_modes())
        for name, value in vars(type(context.current)()).items():
            stack.enter_context(context.setting(name, value))
        yield


def for_each_member(
    kind: Literal["callback", "failure"],
    visit: Callable[[Place, list[Tensor]], object],
    tensors: Sequence[Tensor],
    wanted: Tensor | None = None,
    origin: Origin | None = None,
) -> None:
    """Call `visit(place, values)` for each member that is there, with a copy of its own values of `tensors`.

    Args:
        kind: As for `operations.Effect`.
        visit: Is called in the order of the members.
        tensors: Any tensors of the running code.
        wanted: A boolean that says which members to visit. Its dims, if it has any, count as further members, and
            lead the shapes of `tensors`.
        origin: The line to give, if not the running one.
    """
    origin, transforms, offsets = origin or user_line(), Transforms(), dict(context.current.vmaps)
    chosen = only_present(torch.ones((), dtype=torch.bool, device="cpu") if wanted is None else wanted)
    tensors = [x.detach() for x in (chosen, *tensors)]
    levels = frozenset().union(*[kind_of(x).mapped for x in tensors])
    if levels or kind == "callback":  # what fails for all members alike is no member's fault
        levels |= offsets.keys() & transforms.sizes.keys()
    first_members = [offsets.get(level, 0) for level in sorted(levels)] + [0] * chosen.ndim
    steps = context.current.steps
    known_steps = [step if isinstance(step, int) else None for step in steps]
    count = len(tensors)

    def run(*given: Tensor) -> None:
        with _as_ordinary_code():
            counters = iter(given[count:])
            step = tuple([int(next(counters)) if known is None else known for known in known_steps])
            for position in map(tuple, given[0].nonzero().tolist()):
                member = tuple([first + own for first, own in zip(first_members, position, strict=True)])
                visit(Place(origin, member, step), [x[position].clone() for x in given[1:count]])

    plains = transforms.unwrap(tensors, [Kind(levels)] * count)[0] + [x for x in steps if isinstance(x, Tensor)]
    if (tracer := context.current.tracer) is None:
        run(*plains)
    else:
        only_if = None if wanted is None and context.present_members() is None else any_member(chosen)
        emit(operations.Effect(kind, run), list(map(tracer.plain_view, plains)), origin, only_if)


def fail_if(
    is_bad: Tensor,
    error: Callable[[Place, list[Tensor]], BaseException],
    tensors: Sequence[Tensor] = (),
    origin: Origin | None = None,
) -> None:
    """Raise `error(place, values)` for the first member that `is_bad`. The arguments are `for_each_member`'s."""
    if is_bad.is_meta or (not context.is_tracing() and not any_member(is_bad)):
        return

    def fail(place: Place, values: list[Tensor]) -> None:
        raise error(place, values)

    for_each_member("failure", fail, tensors, is_bad, origin)


def require(valid: Tensor | bool, error_type: type[Exception], message: str, **values: Tensor) -> None:
    """Raise unless all of `valid` is true, whether eagerly, under transforms or inside `jit`.

    The error names the user's line, the member and the step. With `values`, the message is a format for them.
    """
    valid = torch.as_tensor(valid)
    if torch.compiler.is_compiling():
        _torch.assert_on_device(_torch.is_all_true(valid), message)
        return

    def error(place: Place, own: list[Tensor]) -> Exception:
        text = message.format(**{name: x.tolist() for name, x in zip(values, own, strict=True)}) if values else message
        return error_type(f"{text} This happened {place}" if place.member or place.step or is_traced else text)

    is_traced = context.is_tracing()
    fail_if(~valid.all(), error, list(values.values()))
