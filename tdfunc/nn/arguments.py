"""Calling a function of a tree with plain tensors."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tdfunc.keys import NestedKey, as_path
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.base import as_keys
from tdfunc.nn.settings import IGNORED
from tdfunc.tree.base import Tree


class dispatch:
    """Let a function or method whose first argument is a tree also take that tree's entries as arguments.

    >>> class Scale(tdfunc.nn.TensorDictModuleBase):
    ...     in_keys, out_keys = [("obs", "x")], ["y"]
    ...     @tdfunc.nn.dispatch
    ...     def forward(self, tensordict):
    ...         return tensordict.set("y", 2 * tensordict["obs", "x"])
    >>> Scale()(obs_x=torch.tensor(2))
    tensor(4)

    A call with entries returns the output, or a tuple of several. Arguments that are not entries are passed on.

    Args:
        separator: Joins the parts of a nested key into an argument's name.
        source: The input keys, or the name of the attribute that holds them.
        dest: The output keys, or the name of the attribute that holds them.
        auto_batch_size: Give the tree the longest batch size that fits the entries. Otherwise it has none.
    """

    def __new__(cls, separator: Any = "_", *args: Any, **kwargs: Any) -> Any:
        return cls()(separator) if callable(separator) else super().__new__(cls)  # `@dispatch`, with no brackets

    def __init__(
        self,
        separator: str | Callable[..., Any] = "_",
        source: str | Sequence[NestedKey] = "in_keys",
        dest: str | Sequence[NestedKey] = "out_keys",
        auto_batch_size: bool = True,
    ) -> None:
        self.separator, self.source, self.dest, self.auto_batch_size = str(separator), source, dest, auto_batch_size

    def _has_tree(self, args: Sequence[object], kwargs: Mapping[str, object], name: str) -> bool:
        return isinstance(args[0] if args else kwargs.get(name), Tree)

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        names = list(inspect.signature(fn).parameters)
        is_method = names[:1] == ["self"]
        if len(names) <= is_method:
            raise TypeError(f"dispatch needs a function that takes a tree, and {fn.__name__} takes nothing.")
        if not is_method and (isinstance(self.source, str) or isinstance(self.dest, str)):
            raise TypeError(f"{fn.__name__} is not a method, so give dispatch lists of keys as source and dest.")

        @functools.wraps(fn)
        def dispatched(*args: Any, **kwargs: Any) -> Any:
            owner, given = args[:is_method], list(args[is_method:])
            if self._has_tree(given, kwargs, names[is_method]):
                return fn(*args, **kwargs)
            entries = {}
            for key in dict.fromkeys(_keys(owner, self.source)):
                name = self.separator.join(as_path(key))
                if given and name in kwargs:
                    raise TypeError(f"{fn.__name__} got {name!r} both by position and by name.")
                if given or name in kwargs:
                    entries[key] = given.pop(0) if given else kwargs.pop(name)
            result = fn(*owner, TensorDict(entries, "auto" if self.auto_batch_size else None), *given, **kwargs)
            outputs = tuple([result[key] for key in _keys(owner, self.dest) if key != IGNORED])
            return outputs[0] if len(outputs) == 1 else outputs

        return dispatched


def _keys(owner: Sequence[object], keys: str | Sequence[NestedKey]) -> list[NestedKey]:
    return as_keys(list(getattr(owner[0], keys) if isinstance(keys, str) else keys))
