"""Key-routed modules in a row."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from torch.nn import Module, ModuleDict, ModuleList

from tdfunc.core.traverse import batch_of
from tdfunc.keys import NestedKey, as_path
from tdfunc.mutable.facade import Mutable
from tdfunc.nn.routed import InPlace, Keys, TensorDictModule, TensorDictModuleBase, WrapModule, as_keys
from tdfunc.nn.settings import IGNORED
from tdfunc.tree.base import Tree

#: A key-routed module, or a function from tree to tree.
Step: TypeAlias = Callable[..., Any]


class _Function(Module):
    """A function from tree to tree, as a step."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"a step is a module or a function, not a {type(fn).__name__}.")
        self.fn = fn

    def forward(self, tree: Any) -> Any:
        return self.fn(tree)


def _keys(step: Step, side: str) -> list[NestedKey]:
    return [key for key in as_keys(list(getattr(step, side, []))) if key != IGNORED]


def _overlaps(key: NestedKey, keys: Sequence[NestedKey]) -> bool:
    """Whether `key` is one of `keys`, or lies above or below one."""
    return any(all(a == b for a, b in zip(as_path(key), as_path(other), strict=False)) for other in keys)


def _writes_unknown_keys(step: Step) -> bool:
    """Whether a step is, or contains, a function that does not say what it writes."""
    if isinstance(step, TensorDictSequential):
        return step._selected is None and any([_writes_unknown_keys(inner) for inner in step])
    return not hasattr(step, "out_keys") or (isinstance(step, WrapModule) and not step.out_keys)


def _as_step(step: Step) -> Module:
    return step if isinstance(step, Module) else _Function(step)


def sequence_keys(steps: Iterable[Step]) -> tuple[list[NestedKey], list[NestedKey]]:
    """The keys that `steps` read before any of them has written them, and the keys that they write."""
    reads: list[NestedKey] = []
    writes: list[NestedKey] = []
    for step in steps:
        reads += [key for key in _keys(step, "in_keys") if not _overlaps(key, writes)]
        writes = [key for key in writes if key not in _keys(step, "out_keys")] + _keys(step, "out_keys")
    return list(dict.fromkeys(reads)), writes


def _can_be_cut(step: Step) -> bool:
    """Whether a step is a sequence that does nothing but run its own steps."""
    return isinstance(step, TensorDictSequential) and type(step).forward is TensorDictModuleBase.forward


class TensorDictSequential(TensorDictModule):
    """Runs key-routed modules one after another. `in_keys` are those that no earlier step writes.

    >>> Step = tdfunc.nn.TensorDictModule
    >>> net = tdfunc.nn.TensorDictSequential(Step(torch.neg, ["x"], ["h"]), Step(torch.abs, ["h"], ["y"]))
    >>> net.in_keys, net.out_keys, net(tdfunc.freeze({"x": 2}))["y"]
    (['x'], ['h', 'y'], tensor(2))

    Args:
        modules: The steps, or one list or dict of them. A function from tree to tree is a step too.
        partial_tolerant: Pass over the steps whose inputs are missing.
        selected_out_keys: Write only these outputs.
        inplace: With `True`, write the outputs into the input, whatever the steps return. With `False` or `"empty"`,
            return a new tree that has only the outputs. By default, return what the last step returns.
    """

    module: Any
    _may_remove = True

    def __init__(
        self,
        *modules: Step | list[Any] | Mapping[str, Step],
        partial_tolerant: bool = False,
        selected_out_keys: Sequence[NestedKey] | None = None,
        inplace: InPlace = None,
    ) -> None:
        given: Any = modules
        if len(modules) == 1 and isinstance(modules[0], (list, Mapping, ModuleList, ModuleDict)):
            given = modules[0]
        steps: Module
        if isinstance(given, (Mapping, ModuleDict)):
            steps = ModuleDict({name: _as_step(step) for name, step in given.items()})
        else:
            steps = ModuleList([_as_step(step) for step in given])
        super().__init__(steps, [], [], inplace=inplace)
        self.partial_tolerant = partial_tolerant
        self._find_keys()
        if selected_out_keys is not None:
            self.select_out_keys(*selected_out_keys)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_keywords" not in state and state.get("inplace") is True:  # older pickles spell the default this way
            state = state | {"inplace": None}
        super().__setstate__(state)

    def __getattr__(self, name: str) -> Any:
        return Module.__getattr__(self, name)  # the list's own methods would change the steps but not the keys

    def _label(self) -> str:
        return type(self).__name__

    def _find_keys(self) -> None:
        self.in_keys, self._out_keys = sequence_keys(self)
        if self._selected is not None:
            self._selected = [key for key in self._selected if key in self._out_keys]

    def insert(self, index: int, step: Step) -> Self:
        """Add a step, and update `in_keys` and `out_keys`.

        Args:
            index: The position that it will have.
            step: A key-routed module, or a function from tree to tree.

        Returns:
            The sequence itself.
        """
        if isinstance(self.module, ModuleDict):
            raise TypeError("the steps of this sequence have names. Add one with sequence[name] = step.")
        self.module.insert(index, _as_step(step))
        self._find_keys()
        return self

    def append(self, step: Step) -> Self:
        """Add a step at the end, and update `in_keys` and `out_keys`.

        Args:
            step: A key-routed module, or a function from tree to tree.

        Returns:
            The sequence itself.
        """
        return self.insert(len(self), step)

    def extend(self, steps: Iterable[Step]) -> Self:
        """Add steps at the end, and update `in_keys` and `out_keys`.

        Args:
            steps: Key-routed modules, or functions from tree to tree.

        Returns:
            The sequence itself.
        """
        for step in list(steps):
            self.append(step)
        return self

    def _slot(self, index: int | str) -> int | str:
        return list(self.module)[index] if isinstance(self.module, ModuleDict) and isinstance(index, int) else index

    def __setitem__(self, index: int | str, step: Step) -> None:
        self.module[self._slot(index)] = _as_step(step)
        self._find_keys()

    def __delitem__(self, index: int | str) -> None:
        del self.module[self._slot(index)]
        self._find_keys()

    def _steps(self) -> list[Any]:
        return list(self.module.values() if isinstance(self.module, ModuleDict) else self.module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._steps())

    def __len__(self) -> int:
        return len(self.module)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._subsequence({i: self[i] for i in range(len(self))[index]})
        return self.module[index] if isinstance(index, str) else self._steps()[index]

    def _kind(self, steps: list[Any]) -> Callable[..., "TensorDictSequential"]:
        """The class for a part of this sequence. A subclass may have another constructor, so it is not `type(self)`."""
        return TensorDictSequential

    def _subsequence(self, chosen: Mapping[int, Step]) -> "TensorDictSequential":
        """A sequence with this one's options. `chosen` has its steps, by their positions in this one."""
        steps: Any = [chosen[i] for i in sorted(chosen)]
        kind = self._kind(steps)
        if isinstance(self.module, ModuleDict):
            steps = {self._slot(i): chosen[i] for i in sorted(chosen)}
        return kind(steps, partial_tolerant=self.partial_tolerant, inplace=self.inplace)

    def _cut_to(self, chosen: Mapping[int, Step]) -> "TensorDictSequential":
        """What stands for this sequence inside another, when only the `chosen` steps are to run."""
        if len(chosen) == len(self) and all(step is self[i] for i, step in chosen.items()):
            return self
        part = self._subsequence(chosen)
        if self._selected is not None:
            part.select_out_keys(*[key for key in self._selected if key in part.out_keys])
        return part

    def _runnable(self, inputs: Sequence[NestedKey]) -> dict[int, Step]:
        """The steps that can run from `inputs`, by position."""
        available, chosen = list(inputs), {}
        for i, step in enumerate(self):
            if _can_be_cut(step) and (inner := step._runnable(available)):
                step = step._cut_to(inner)
            if all(_overlaps(key, available) for key in _keys(step, "in_keys")):
                chosen[i] = step
                available += _keys(step, "out_keys")
        return chosen

    @staticmethod
    def _needed(steps: Mapping[int, Any], outputs: Sequence[NestedKey]) -> dict[int, Step]:
        """Those of `steps` on which `outputs` depend. A function may write anything, so it is always needed."""
        needed, chosen = list(outputs), {}
        for i, step in reversed(list(steps.items())):
            wanted = [key for key in _keys(step, "out_keys") if _overlaps(key, needed)]
            if wanted and _can_be_cut(step):
                step = step._cut_to(step._needed(dict(enumerate(step)), wanted))
            if wanted or _writes_unknown_keys(step):
                chosen[i] = step
                needed += _keys(step, "in_keys")
        return chosen

    def select_subsequence(self, in_keys: Keys | None = None, out_keys: Keys | None = None) -> "TensorDictSequential":
        """The steps that lead from some inputs to some outputs. Sequences among the steps are cut down too.

        Args:
            in_keys: The keys that will be present. By default, all of this sequence's inputs.
            out_keys: The keys that are wanted. By default, all that can be computed.

        Returns:
            A new sequence, which shares its steps with this one.
        """
        inputs = self.in_keys if in_keys is None else as_keys(in_keys)
        outputs = self._out_keys if out_keys is None else as_keys(out_keys)
        runnable = self._runnable(inputs)
        available = inputs + sequence_keys(runnable.values())[1]
        lacking = [] if out_keys is None else [key for key in outputs if not _overlaps(key, available)]
        chosen = self._needed(runnable, outputs)
        if lacking or not chosen:
            raise ValueError(
                f"no steps lead from {inputs} to {lacking or out_keys or 'any output'}. "
                f"The sequence reads {self.in_keys} and writes {self._out_keys}."
            )
        return self._subsequence(chosen)

    def _written(self, tree: Tree) -> list[NestedKey]:
        if _writes_unknown_keys(self):
            return list(tree.keys())
        return super()._written(tree)

    def _hands_out_trees(self, tree: Tree) -> bool:
        return any(
            [type(step).forward is not TensorDictModuleBase.forward or step._hands_out_trees(tree) for step in self]
        )

    def _through(self, steps: list[Any], tree: Any) -> Any:
        for step in steps:
            if not self.partial_tolerant or all([key in tree for key in _keys(step, "in_keys")]):
                tree = step(tree)
                if not isinstance(tree, Tree):
                    raise TypeError(
                        f"a step returned a {type(tree).__name__}, not a tree. Wrap it in TensorDictModule."
                    )
                tree = tree.thaw() if tree._frozen else tree
        return tree

    def _step(self, tree: Mutable, kept: list[NestedKey]) -> Mutable:
        if self.inplace is not True:
            return self._through(self._steps(), tree)
        for step in self._steps():
            result = self._through([step], tree)
            if batch_of(result) != batch_of(tree):  # the outputs of an ensemble do not fit into its input
                tree = result
            elif result is not tree:
                tree.update(result)
        return tree
