"""Loops, branches and checkpoints inside `jit`: from pytrees to the flat lists of tensors that are traced."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tdfunc.core.node import Node
from tdfunc.core.packed import packed_as
from tdfunc.core.traverse import batch_of, replace_leaves, walk
from tdfunc.errors import MismatchError, show
from tdfunc.keys import Path
from tdfunc.leaves.column import Column
from tdfunc.leaves.constant import Constant, same_value
from tdfunc.leaves.entry import Entry
from tdfunc.tracing import context
from tdfunc.tracing.bodies import Schedule, TracedCase, trace_branch, trace_loop
from tdfunc.tracing.checks import any_member
from tdfunc.tracing.refusals import CannotLoop
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.tracer import Tracer
from tdfunc.tracing.wrappers import kind_of
from tdfunc.transforms.stacking import NUMBERS, clamped_dim, number_like, stack_outputs
from tdfunc.transforms.vmap import has_rows, mapped_dim
from tdfunc.tree.pytrees import (
    PyTree,
    cloned_if_mutable,
    describe,
    map_structure,
    refuse_hidden_tensors,
    zip_structures,
)

# Values that must keep their form: the carry of a compiled loop, and the results of two branches.

_MISSED = (
    " A parameter had no gradient, which the optimizer records in its state. "
    'Freeze it with optim.groups({..., "frozen": None}, label).'
)


class Leaves:
    """A pytree's leaves by path, those inside its trees included."""

    def __init__(self, value: PyTree) -> None:
        self.value = value
        self.by_path: dict[Path, Any] = {}
        #: How each tree and child is described in an error. Values of one form have equal texts.
        self._trees: dict[Path, str] = {}
        #: The paths of the trees and other leaves in the containers, in order.
        self.places: list[Path] = []
        zip_structures(self._collect, [value])

    def _collect(self, path: Path, leaf: Any) -> None:
        refuse_hidden_tensors(leaf)
        self.places.append(path)
        for place, entry in (
            [(path, leaf), *walk(leaf, path, branches=True)] if isinstance(leaf, Node) else [(path, leaf)]
        ):
            if isinstance(entry, Node):
                self._trees[place] = f"a tree with the batch size {list(batch_of(entry))}"
            else:
                self.by_path[place] = entry

    def rebuild(self, changes: dict[Path, Any], repack: bool = True) -> PyTree:
        """The pytree with some other leaves."""
        leaves = self.by_path | changes

        def fill(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaves[path]
            tree = replace_leaves(leaf, leaves, path)
            return packed_as(leaf, tree) if repack else tree

        return zip_structures(fill, [self.value])

    def _traced(self) -> Iterator[tuple[Path, Tensor | Column]]:
        for path, leaf in self.by_path.items():
            if isinstance(leaf, (Tensor, Column)):
                yield path, leaf
            elif isinstance(leaf, Entry) and not isinstance(leaf, Constant):
                raise CannotLoop("it carries ragged rows. Pad them first")

    def tensors(self, order: "Leaves | None" = None) -> list[Tensor]:
        """The tensors and the codes of columns, in the order in which `order` has them."""
        leaves = [self.by_path[path] for path, _ in (order or self)._traced()]
        return [leaf if isinstance(leaf, Tensor) else leaf._codes for leaf in leaves]

    def paths_of_tensors(self) -> list[Path]:
        return [path for path, _ in self._traced()]

    def with_tensors(self, tensors: Sequence[Tensor], repack: bool = True) -> PyTree:
        """The inverse of `tensors`."""
        pairs = zip(self._traced(), tensors, strict=True)
        return self.rebuild({path: x if isinstance(old, Tensor) else old._with(x) for (path, old), x in pairs}, repack)

    def numbers_as_tensors(self, other: "Leaves") -> dict[Path, Tensor]:
        """A tensor for each Python number here whose place in `other` has a tensor or another number."""
        changes = {}
        for path, leaf in self.by_path.items():
            theirs = other.by_path.get(path)
            if isinstance(leaf, NUMBERS) and isinstance(theirs, (Tensor, *NUMBERS)) and not same_value(leaf, theirs):
                changes[path] = number_like(leaf, torch.as_tensor(theirs))
        return changes

    def differs_only_in_tensors(self, other: "Leaves") -> bool:
        """For two values of the same form, whether one can be made from the other's `tensors`."""
        pairs = [(leaf, other.by_path[path]) for path, leaf in self.by_path.items()]
        return all([type(a) is type(b) and _hold_the_same(a, b) for a, b in pairs if not isinstance(a, Tensor)])

    def check_same_form(self, other: "Leaves", sides: tuple[str, str], *, same_values: bool) -> None:
        """Raise unless both have one structure, and tensors of one shape, dtype and device.

        Args:
            other: The other value.
            sides: What to call the two in an error.
            same_values: Whether constants must be equal too, and columns have one table, as in a graph.
        """
        ours, theirs = self._trees | self.by_path, other._trees | other.by_path
        for path in {**ours, **theirs}:
            a, b = [
                _form(side[path], path in trees, same_values) if path in side else "nothing"
                for side, trees in [(ours, self._trees), (theirs, other._trees)]
            ]
            if a != b or (same_values and not _hold_the_same(ours[path], theirs[path])):
                raise MismatchError(
                    f"{f'at {show(path)}: ' if path else ''}{sides[0]} has {a}, but {sides[1]} has "
                    f"{'another one' if a == b else b}. Give both the same structure, shapes and dtypes, and keep "
                    "what differs in tensors." + _MISSED * ("missed" in path)
                )
        zip_structures(lambda *_: None, [self.value, other.value])


def _form(leaf: Any, is_tree: bool, with_value: bool) -> str:
    if is_tree:
        return leaf
    if isinstance(leaf, Tensor):
        return describe(leaf) + ("" if leaf.is_cpu else f" on {leaf.device}")
    if isinstance(leaf, (Constant, Column)) and not with_value:
        return "Python values"
    return describe(leaf.data if isinstance(leaf, Constant) else leaf)


def _hold_the_same(a: Any, b: Any) -> bool:
    if isinstance(a, Column):
        return a._table is b._table and a.shape == b.shape
    if isinstance(a, Entry) and not isinstance(a, Constant):
        return False
    return isinstance(a, Tensor) or (a == b if isinstance(a, Constant) else same_value(a, b))


#: Takes a carry and a row, and gives the next carry and a value to stack.
Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


class _Retyped(BaseException):
    """Ends a first look at a body, which has shown what shapes and dtypes the numbers in its carry take."""

    def __init__(self, models: dict[Path, Tensor]) -> None:
        self.models = models


def _tracer() -> Tracer:
    assert context.current.tracer is not None
    return context.current.tracer


def _on_dims(fn: Callable[[Any], Any], value: PyTree) -> PyTree:
    """Apply an operation that trees and tensors both have to each of those in `value`, and to bare columns."""

    def apply(leaf: Any) -> Any:
        if isinstance(leaf, Column):
            return leaf._with(fn(leaf._codes))
        return fn(leaf) if has_rows(leaf) else leaf

    return map_structure(apply, value)


def _run(step: Step, init: PyTree, xs: PyTree, schedule: Schedule, verb: str) -> tuple[PyTree, Leaves, list[Tensor]]:
    """Record a loop over the first dim of `xs`. Gives the last carry, one step's `y`, and its tensors stacked."""
    tracer, first, hidden = _tracer(), Leaves(init), context.hidden_values()
    rows, row = Leaves(xs), Leaves(_on_dims(lambda leaf: leaf[0], xs))
    ys: list[Leaves] = []

    def body(carries: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        carry = cloned_if_mutable(first.with_tensors(carries[:count], repack=False))
        (carry, y), next_hidden = context.call_with_hidden(
            carries[count:], step, carry, row.with_tensors(x, repack=False)
        )
        after = Leaves(carry)
        if models := first.numbers_as_tensors(after):
            raise _Retyped(models)
        after = Leaves(after.rebuild(after.numbers_as_tensors(first), repack=False))
        first.check_same_form(after, (f"inside jit, {verb}'s first carry", "the next"), same_values=True)
        ys.append(Leaves(y))
        return after.tensors(first) + next_hidden, ys[-1].tensors()

    while True:
        count = len(first.tensors())
        try:
            finals, stacks = trace_loop(tracer, body, first.tensors() + hidden, rows.tensors(), schedule)
            break
        except _Retyped as retyped:  # those tensors were made inside the body, so make them again out here
            numbers = {
                path: torch.full(model.shape, first.by_path[path], dtype=model.dtype, device=model.device)
                for path, model in retyped.models.items()
            }
            first = Leaves(first.rebuild(numbers))
    context.set_hidden_values(finals[count:])
    return first.with_tensors(finals[:count]), ys[-1], stacks


def _is_mapped_and_tracked(x: Tensor) -> bool:
    kind = kind_of(x)
    return bool(kind.mapped) and kind.is_tracked


def scan(step: Step, init: PyTree, xs: PyTree, length: int, dim: int, reverse: bool) -> tuple[PyTree, PyTree]:
    """`tdfunc.scan` as one loop in the graph."""

    def step_with_numbers_as_tensors(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        carry, y = step(carry, x)
        return carry, map_structure(lambda leaf: torch.tensor(leaf) if isinstance(leaf, NUMBERS) else leaf, y)

    xs = _on_dims(lambda leaf: leaf.movedim(mapped_dim(leaf, dim)[1], 0), xs)
    carry, y, stacks = _run(step_with_numbers_as_tensors, init, xs, Schedule(length, reverse), "scan")
    # autograd follows a write into a view by strides, which under vmap is right only if the members come first.
    stacks = [x.clone(memory_format=torch.contiguous_format) if _is_mapped_and_tracked(x) else x for x in stacks]
    # Stacking `y` as the eager loop would tells the structure, batch sizes and names. Its values are not used.
    model = _on_dims(lambda leaf: leaf.unsqueeze(0).expand(length, *leaf.shape), y.with_tensors([x[0] for x in stacks]))
    ys = Leaves(model).with_tensors(stacks)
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


class Outcome(NamedTuple):
    """What the code of one case of a branch gave: its result, and the hidden states that it left."""

    result: Leaves
    hidden: list[Tensor]

    def tensors(self, order: "Outcome") -> list[Tensor]:
        return self.result.tensors(order.result) + self.hidden

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Outcome":
        count = len(tensors) - len(self.hidden)
        return Outcome(Leaves(self.result.with_tensors(tensors[:count])), list(tensors[count:]))


def outcome_of(fn: Callable[[], PyTree]) -> Outcome:
    result, hidden = context.call_with_hidden(context.hidden_values(), fn)
    return Outcome(Leaves(result), hidden)


def trace_case(fn: Callable[[], PyTree]) -> tuple[Scope, Outcome]:
    """Trace `fn` into steps of its own, which `one_of` or `only_if` then puts into the graph."""
    tracer = _tracer()
    with tracer.inside(Scope(tracer, tracer.scope)) as scope, tracer.users_code():
        outcome = outcome_of(fn)
        outcome.tensors(outcome)  # this gives up on what a graph cannot hold
    return scope, outcome


def one_of(index: Tensor, scopes: Sequence[Scope], outcomes: Sequence[Outcome]) -> Outcome:
    """The outcome of the one case that runs. `index` is not mapped, and the outcomes differ only in their tensors."""
    return outcomes[0].with_tensors(_branch(index, scopes, [outcome.tensors(outcomes[0]) for outcome in outcomes]))


def only_if(is_needed: Tensor, scope: Scope, outcome: Outcome) -> Outcome:
    """The outcome of a case that runs only if some member needs it. Otherwise it has zeros for what the case makes."""
    tracer, tensors = _tracer(), outcome.tensors(outcome)
    with tracer.inside(Scope(tracer, tracer.scope)) as skipped:
        zeros = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) if scope.owns(x) else x for x in tensors]
    return outcome.with_tensors(_branch(any_member(is_needed), [skipped, scope], [zeros, tensors]))


def _branch(index: Tensor, scopes: Sequence[Scope], tensors: Sequence[list[Tensor]]) -> list[Tensor]:
    """The tensors of the case that runs. One that all cases only hand on stays out of the graph's step."""
    computed = [i for i, x in enumerate(tensors[0]) if scopes[0].owns(x) or any([own[i] is not x for own in tensors])]
    cases = [TracedCase(scope, [own[i] for i in computed]) for scope, own in zip(scopes, tensors, strict=True)]
    results = dict(zip(computed, trace_branch(_tracer(), index, cases), strict=True))
    return [results.get(i, x) for i, x in enumerate(tensors[0])]


def once(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()` as a branch with one case, so that a backward pass computes it again."""
    scope, outcome = trace_case(fn)
    outcome = one_of(torch.zeros((), dtype=torch.int64), [scope], [outcome])
    context.set_hidden_values(outcome.hidden)
    return outcome.result.value
