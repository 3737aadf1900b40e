"""Key-routed modules in a row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch.nn import Module, ModuleDict, ModuleList

from tdfunc.keys import NestedKey, as_path
from tdfunc.nn.routed import TensorDictModuleBase, as_keys
from tdfunc.nn.settings import IGNORED
from tdfunc.tree.base import Tree


class _Function(Module):
    """A function from tree to tree, as a step."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"a step is a module or a function, not a {type(fn).__name__}.")
        self.fn = fn

    def forward(self, tree: Any) -> Any:
        return self.fn(tree)


def _keys(step: Any, side: str) -> list[NestedKey]:
    return [key for key in as_keys(list(getattr(step, side, []))) if key != IGNORED]


def _overlaps(key: NestedKey, keys: Sequence[NestedKey]) -> bool:
    """Whether `key` is one of `keys`, or lies above or below one."""
    return any(all(a == b for a, b in zip(as_path(key), as_path(other), strict=False)) for other in keys)


class TensorDictSequential(TensorDictModuleBase):
    """Runs key-routed modules one after another. `in_keys` are those that no earlier step writes.

    >>> Step = tdfunc.nn.TensorDictModule
    >>> net = tdfunc.nn.TensorDictSequential(Step(torch.neg, ["x"], ["h"]), Step(torch.abs, ["h"], ["y"]))
    >>> net.in_keys, net.out_keys, net(tdfunc.freeze({"x": 2}))["y"]
    (['x'], ['h', 'y'], tensor(2))

    Args:
        modules: The steps, or one list or dict of them. A function from tree to tree is a step too.
        partial_tolerant: Pass over the steps whose inputs are missing.
        selected_out_keys: As for `select_out_keys`.
        inplace: With `False` or `"empty"`, return a new tree that has only the outputs.
    """

    _may_remove = True

    def __init__(
        self,
        *modules: Any,
        partial_tolerant: bool = False,
        selected_out_keys: Sequence[NestedKey] | None = None,
        inplace: bool | str | None = None,
    ) -> None:
        super().__init__()
        given: Any = modules
        if len(modules) == 1 and isinstance(modules[0], (list, Mapping, ModuleList, ModuleDict)):
            given = modules[0]
        self.module: Any
        if isinstance(given, (Mapping, ModuleDict)):
            self.module = ModuleDict({k: m if isinstance(m, Module) else _Function(m) for k, m in given.items()})
        else:
            self.module = ModuleList([m if isinstance(m, Module) else _Function(m) for m in given])
        self.partial_tolerant, self.inplace = partial_tolerant, True if inplace is None else inplace
        self._find_keys()
        if selected_out_keys is not None:
            self.select_out_keys(*selected_out_keys)

    def _find_keys(self) -> None:
        reads: list[NestedKey] = []
        writes: list[NestedKey] = []
        for step in self:
            reads += [key for key in _keys(step, "in_keys") if not _overlaps(key, writes)]
            writes = [key for key in writes if key not in _keys(step, "out_keys")] + _keys(step, "out_keys")
        self.in_keys, self._out_keys = list(dict.fromkeys(reads)), writes

    def append(self, step: Any) -> Self:
        """Add a step at the end. Returns the sequence itself."""
        if isinstance(self.module, ModuleDict):
            raise TypeError("the steps of this sequence have names. Build a new one from a dict with all of them.")
        self.module.append(step if isinstance(step, Module) else _Function(step))
        self._find_keys()
        return self

    def _steps(self) -> list[Any]:
        return list(self.module.values() if isinstance(self.module, ModuleDict) else self.module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._steps())

    def __len__(self) -> int:
        return len(self.module)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._subsequence(range(len(self))[index])
        return self.module[index] if isinstance(index, str) else self._steps()[index]

    def _kind(self, steps: list[Any]) -> type["TensorDictSequential"]:
        """The class for some of the steps. A subclass may have another constructor, so it is not `type(self)`."""
        return TensorDictSequential

    def _subsequence(self, positions: Sequence[int]) -> "TensorDictSequential":
        steps: Any = [self[i] for i in positions]
        kind = self._kind(steps)
        if isinstance(self.module, ModuleDict):
            steps = {list(self.module)[i]: self[i] for i in positions}
        return kind(steps, partial_tolerant=self.partial_tolerant, inplace=self.inplace)

    def select_subsequence(self, in_keys: Any = None, out_keys: Any = None) -> "TensorDictSequential":
        """The steps that can run from `in_keys` and that `out_keys` need, in a sequence that shares them."""
        available, runnable = list(self.in_keys) if in_keys is None else as_keys(in_keys), []
        for i, step in enumerate(self):
            if all(_overlaps(key, available) for key in _keys(step, "in_keys")):
                runnable.append(i)
                available += _keys(step, "out_keys")
        needed, chosen = list(self._out_keys) if out_keys is None else as_keys(out_keys), []
        lacking = [] if out_keys is None else [key for key in needed if not _overlaps(key, available)]
        for i in reversed(runnable):
            if not hasattr(self[i], "out_keys") or any(_overlaps(key, needed) for key in _keys(self[i], "out_keys")):
                chosen.append(i)
                needed += _keys(self[i], "in_keys")
        if lacking or not chosen:
            raise ValueError(
                f"no steps lead from {in_keys or self.in_keys} to {lacking or out_keys or 'any output'}. "
                f"The sequence reads {self.in_keys} and writes {self._out_keys}."
            )
        return self._subsequence(chosen[::-1])

    def _written(self, tree: Any) -> list[NestedKey]:
        if self._selected is None and not all([hasattr(step, "out_keys") for step in self._steps()]):
            return list(tree.keys())  # a function may have written anything
        return super()._written(tree)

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

    def _step(self, tree: Any, kept: list[NestedKey]) -> Any:
        return self._through(self._steps(), tree)
