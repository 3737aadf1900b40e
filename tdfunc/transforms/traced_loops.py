"""Loops, branches and checkpoints inside `jit`: from pytrees to the flat lists of tensors that are traced."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.coded import Coded
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import same_value
from tdfunc.tracing import context
from tdfunc.tracing.bodies import Schedule, TracedCase, trace_branch, trace_loop
from tdfunc.tracing.effects import any_member
from tdfunc.tracing.flattening import first_difference, leaves_by_path, with_leaves
from tdfunc.tracing.refusals import CannotLoop
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.tracer import Tracer
from tdfunc.transforms.stacking import NUMBERS, clamped_dim, number_like, stack_outputs
from tdfunc.transforms.vmap import has_rows, mapped_dim
from tdfunc.tree.pytrees import PyTree, cloned_if_mutable, leaves_of, map_structure, refuse_hidden_tensors, tensors_of

R = TypeVar("R")
#: Takes a carry and a row, and gives the next carry and a value to stack.
Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

_MISSED = (
    " A parameter had no gradient, which the optimizer records in its state. "
    'Freeze it with optim.groups({..., "frozen": None}, label).'
)


def tensors_by_path(value: PyTree) -> dict[Path, Tensor]:
    """The tensors of a pytree, and the codes of its columns."""
    found = {}
    for path, leaf in leaves_by_path(value).items():
        if isinstance(leaf, (Tensor, Column)):
            found[path] = leaf if isinstance(leaf, Tensor) else leaf._codes
        else:
            refuse_hidden_tensors(leaf)
    return found


def tensors_like(model: PyTree, value: PyTree) -> list[Tensor]:
    """The tensors of `value`, in the order that they have in `model`."""
    own = tensors_by_path(value)
    return list(own.values()) if model is value else [own[path] for path in tensors_by_path(model)]


def with_tensors(model: PyTree, tensors: Iterable[Tensor], repack: bool = True) -> PyTree:
    """The inverse of `tensors_like`."""
    leaves = [(path, leaf) for path, leaf in leaves_by_path(model).items() if isinstance(leaf, (Tensor, Column))]
    changes = {
        path: x if isinstance(old, Tensor) else old._with(x) for (path, old), x in zip(leaves, tensors, strict=True)
    }
    return with_leaves(model, changes, repack=repack)


def numbers_as_tensors(value: PyTree, other: PyTree) -> dict[Path, Tensor]:
    """A tensor for each Python number in `value` whose place in `other` has a tensor or another number."""
    numbers = {path: leaf for path, leaf in leaves_by_path(value).items() if isinstance(leaf, NUMBERS)}
    others = leaves_by_path(other) if numbers else {}
    return {
        path: number_like(number, torch.as_tensor(others[path]))
        for path, number in numbers.items()
        if isinstance(others.get(path), (Tensor, *NUMBERS)) and not same_value(number, others[path])
    }


def require_same_form(ours: PyTree, theirs: PyTree, names: Sequence[str], *, values: bool) -> None:
    """Raise at the `first_difference`. `names` says what to call the two."""
    if (found := first_difference(ours, theirs, values=values)) is not None:
        raise MismatchError(
            f"{f'at {show(found.path)}: ' if found.path else ''}{names[0]} has {found.ours}, but {names[1]} has "
            f"{found.theirs}. Give both the same structure, shapes and dtypes, and keep what differs in tensors."
            + _MISSED
            * ("missed" in found.path)
        )


def _tracer() -> Tracer:
    assert context.current.tracer is not None
    return context.current.tracer


def _require_no_ragged_rows(value: PyTree) -> None:
    if any([isinstance(leaf, Coded) and not isinstance(leaf, Column) for leaf in leaves_by_path(value).values()]):
        raise CannotLoop("it carries ragged rows. Pad them first")


def keeping_state(what: str, fn: Callable[..., R]) -> Callable[..., R]:
    """`fn`, as the body of a loop or branch. A graph runs that without Python, so it must change no Python state."""
    if torch.compiler.is_compiling() or not context.is_tracing():
        return fn

    def watched(*args: PyTree) -> R:
        with _tracer().watch.unchanged_by(what, fn, *args):
            return fn(*args)

    return watched


# Loops


class _Retyped(BaseException):
    """Ends a first look at a body, which has shown what shapes and dtypes the numbers in its carry take."""

    def __init__(self, models: dict[Path, Tensor]) -> None:
        self.models = models


def _on_dims(fn: Callable[[Any], Any], value: PyTree) -> PyTree:
    """Apply an operation that trees and tensors both have to each of those in `value`, and to bare columns."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Column):
            return leaf._with(fn(leaf._codes))
        return fn(leaf) if has_rows(leaf) else leaf

    return map_structure(apply, value)


def _run(step: Step, first: PyTree, xs: PyTree, schedule: Schedule, verb: str) -> tuple[PyTree, PyTree, list[Tensor]]:
    """Record a loop over the first dim of `xs`. Gives the last carry, one step's `y`, and its tensors stacked."""
    _require_no_ragged_rows((first, xs))
    hidden, row = context.hidden_values(), _on_dims(lambda leaf: leaf[0], xs)
    ys: list[PyTree] = []
    is_handed_on: list[bool] = []

    def body(carries: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        carry = cloned_if_mutable(with_tensors(first, carries[: len(init)], repack=False))
        (after, y), next_hidden = context.call_with_hidden(
            carries[len(init) :], step, carry, with_tensors(row, x, False)
        )
        _require_no_ragged_rows(y)
        if models := numbers_as_tensors(first, after):
            raise _Retyped(models)
        after = with_leaves(after, numbers_as_tensors(after, first), repack=False)
        require_same_form(first, after, (f"inside jit, {verb}'s first carry", "the next"), values=True)
        ys.append(y)
        nexts = tensors_like(first, after)
        is_handed_on[:] = [schedule.is_conditional or a is b for a, b in zip(carries, nexts, strict=False)]
        return nexts + next_hidden, tensors_like(y, y)

    while True:
        init = tensors_like(first, first)
        try:
            finals, stacks = trace_loop(_tracer(), body, init + hidden, tensors_like(xs, xs), schedule)
            break
        except _Retyped as retyped:  # those tensors were made inside the body, so make them again out here
            leaves = leaves_by_path(first)
            numbers = {
                path: torch.full(model.shape, leaves[path], dtype=model.dtype, device=model.device)
                for path, model in retyped.models.items()
            }
            first = with_leaves(first, numbers, repack=True)
    # An eager loop starts from a copy of its carry, apart from the frozen trees in it.
    frozen = {id(x) for leaf in leaves_of(first) if isinstance(leaf, Node) and leaf._frozen for x in tensors_of(leaf)}
    for start, final, may_be_start in zip(init, finals, is_handed_on, strict=False):
        if may_be_start and id(start) in frozen:
            _tracer().may_be_one(final, context.captured(start))
    context.set_hidden_values(finals[len(init) :])
    return with_tensors(first, finals[: len(init)]), ys[-1], stacks


def scan(step: Step, init: PyTree, xs: PyTree, length: int, dim: int, reverse: bool) -> tuple[PyTree, PyTree]:
    """`tdfunc.scan` as one loop in the graph."""

    def step_with_numbers_as_tensors(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        carry, y = step(carry, x)
        return carry, map_structure(lambda leaf: torch.tensor(leaf) if isinstance(leaf, NUMBERS) else leaf, y)

    xs = _on_dims(lambda leaf: leaf.movedim(mapped_dim(leaf, dim)[1], 0), xs)
    carry, y, stacks = _run(step_with_numbers_as_tensors, init, xs, Schedule(length, reverse), "scan")
    # Stacking `y` as the eager loop would tells the structure, batch sizes and names. Its values are not used.
    model = _on_dims(
        lambda leaf: leaf.unsqueeze(0).expand(length, *leaf.shape), with_tensors(y, [x[0] for x in stacks])
    )
    ys = with_tensors(model, stacks)
    ys = map_structure(lambda leaf: leaf if leaf is None or has_rows(leaf) else stack_outputs([leaf] * length), ys)
    return carry, _on_dims(lambda leaf: leaf.movedim(0, clamped_dim(dim, leaf.ndim - 1)), ys)


def while_loop(
    step: Callable[[Tensor, PyTree], tuple[Any, PyTree]], flag: Tensor, init: PyTree, max_steps: int | None
) -> tuple[Tensor, PyTree]:
    """Repeat `flag, carry = step(flag, carry)` for as long as `flag` is true for any member. Gives the last of both."""

    def body(carry: dict[str, Any], _: None) -> tuple[PyTree, None]:
        flag, value = step(carry["flag"], carry["carry"])
        flag = torch.as_tensor(flag)
        return {"any": any_member(flag), "flag": flag, "carry": value}, None

    first = {"any": any_member(flag), "flag": flag, "carry": init}
    last = _run(body, first, None, Schedule(max_steps, is_conditional=True), "while_loop")[0]
    return last["flag"], last["carry"]


# Branches


class Outcome(NamedTuple):
    """What the code of one case of a branch gave: its result, and the hidden states that it left."""

    result: PyTree
    hidden: list[Tensor]


def outcome_of(fn: Callable[[], PyTree]) -> Outcome:
    return Outcome(*context.call_with_hidden(context.hidden_values(), fn))


def finished(outcome: Outcome) -> PyTree:
    """The result of the outcome that counts."""
    context.set_hidden_values(outcome.hidden)
    return outcome.result


def trace_case(fn: Callable[[], PyTree]) -> tuple[Scope, Outcome]:
    """Trace `fn` into steps of its own, which `one_of` or `only_if` then puts into the graph."""
    tracer = _tracer()
    with tracer.inside(Scope(tracer, tracer.scope)) as scope, tracer.users_code():
        outcome = outcome_of(fn)
    _require_no_ragged_rows(outcome.result)
    return scope, outcome


def one_of(index: Tensor, scopes: Sequence[Scope], outcomes: Sequence[Outcome]) -> Outcome:
    """The outcome of the one case that runs. `index` is not mapped, and the outcomes differ only in their tensors."""
    return with_tensors(outcomes[0], _branch(index, scopes, [tensors_like(outcomes[0], each) for each in outcomes]))


def only_if(is_needed: Tensor, scope: Scope, outcome: Outcome) -> Outcome:
    """The outcome of a case that runs only if some member needs it. Otherwise it has zeros for what the case makes."""
    tracer, tensors = _tracer(), tensors_like(outcome, outcome)
    with tracer.inside(Scope(tracer, tracer.scope)) as skipped:
        zeros = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) if scope.owns(x) else x for x in tensors]
    return with_tensors(outcome, _branch(any_member(is_needed), [skipped, scope], [zeros, tensors]))


def _branch(index: Tensor, scopes: Sequence[Scope], tensors: Sequence[list[Tensor]]) -> list[Tensor]:
    """The tensors of the case that runs. One that all cases only hand on stays out of the graph's step."""
    computed = [i for i, x in enumerate(tensors[0]) if scopes[0].owns(x) or any([own[i] is not x for own in tensors])]
    cases = [TracedCase(scope, [own[i] for i in computed]) for scope, own in zip(scopes, tensors, strict=True)]
    results = dict(zip(computed, trace_branch(_tracer(), index, cases), strict=True))
    return [results.get(i, x) for i, x in enumerate(tensors[0])]


def once(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()` as a branch with one case, so that a backward pass computes it again."""
    scope, outcome = trace_case(fn)
    return finished(one_of(torch.zeros((), dtype=torch.int64), [scope], [outcome]))
