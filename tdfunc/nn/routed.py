"""Modules that read their inputs from a tree by key, and write their outputs back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch.nn import Module

from tdfunc._torch import MODULES
from tdfunc.core.edit import find
from tdfunc.core.node import Node
from tdfunc.core.traverse import batch_of
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, as_path, unravel_key
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.settings import IGNORED, kept_outputs
from tdfunc.tree.base import Tree


def as_keys(keys: Any) -> list[NestedKey]:
    """A list of keys, from a list or from one key."""
    return [unravel_key(key) for key in ([keys] if isinstance(keys, (str, tuple)) else keys)]


def _drop_unselected(module: "TensorDictModuleBase", args: Any, output: Any) -> Any:
    unwanted = [key for key in module._out_keys if key not in module.out_keys and key not in module.in_keys]
    if not isinstance(output, Tree):
        return output
    return output.exclude(*unwanted) if output._frozen else output.exclude(*unwanted, inplace=True)  # type: ignore[call-arg]


class TensorDictModuleBase(Module):
    """The base of modules that take a tree and return one. A subclass sets `in_keys` and `out_keys`, and has `forward`.

    >>> class Double(tdfunc.nn.TensorDictModuleBase):
    ...     in_keys, out_keys = ["x"], ["y"]
    ...     def forward(self, tree):
    ...         return tree.set("y", 2 * tree["x"])
    >>> tdfunc.nn.TensorDictSequential(Double())(x=torch.tensor(2))
    tensor(4)
    """

    in_keys: list[NestedKey]
    inplace: bool | str = True
    _out_keys: list[NestedKey]
    _selected: list[NestedKey] | None = None
    _hooked = False
    _may_remove = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(vars(cls).get("out_keys"), list):  # it would hide the property
            cls._out_keys = as_keys(cls.out_keys)
            del cls.out_keys

    @property
    def out_keys(self) -> list[NestedKey]:
        """The keys that a call writes."""
        return self._out_keys if self._selected is None else self._selected

    @out_keys.setter
    def out_keys(self, keys: Sequence[NestedKey]) -> None:
        self._out_keys, self._selected = as_keys(keys), None

    def select_out_keys(self, *out_keys: NestedKey) -> Self:
        """From now on, write only these outputs. Returns the module itself."""
        keys = as_keys(list(out_keys))
        if unknown := [key for key in keys if key not in self._out_keys]:
            raise KeyError(f"{type(self).__name__} does not write {unknown}. Select among {self._out_keys}.")
        if type(self).forward is not TensorDictModuleBase.forward and not self._hooked:
            self.register_forward_hook(_drop_unselected)
            self._hooked = True
        self._selected = keys
        return self

    def reset_out_keys(self) -> Self:
        """Undo `select_out_keys`. Returns the module itself."""
        self._selected = None
        return self

    def extra_repr(self) -> str:
        return f"in_keys={getattr(self, 'in_keys', None)}, out_keys={getattr(self, 'out_keys', None)}"

    def _label(self) -> str:
        return type(self).__name__

    def _read(self, tree: Any, key: NestedKey) -> Any:
        if key not in tree:
            raise KeyError(
                f"{self._label()} with in_keys {self.in_keys} did not find {key!r}. The keys present are "
                f"{list(tree.keys(True, True))}."
            )
        return tree[key]

    def _step(self, tree: Any, kept: list[NestedKey]) -> Any:
        """Write all outputs but those `kept` into a mutable tree, and return it or one with another batch size."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def _written(self, tree: Any) -> list[NestedKey]:
        """The keys to take from the result of `_step`."""
        return [key for key in self.out_keys if key != IGNORED and key in tree]

    def _run(self, tree: Any) -> Any:
        done, kept = kept_outputs(self, tree)
        return tree if done else self._step(tree, kept)

    def _gather(self, args: Sequence[Any], kwargs: dict[str, Any]) -> TensorDict:
        """Plain arguments as a tree with no batch dims."""
        keys = list(dict.fromkeys(self.in_keys))
        by_name = {"_".join(as_path(key)): key for key in keys[len(args) :]}
        if len(args) > len(keys) or any([name not in by_name for name in kwargs]):
            raise TypeError(
                f"{self._label()} takes a tree, or a value for each of {keys}, but got {len(args)} by position and "
                f"{list(kwargs)} by name. The name of a nested key is its parts joined by underscores."
            )
        return TensorDict(dict(zip(keys, args, strict=False)) | {by_name[name]: x for name, x in kwargs.items()})

    def forward(self, *args: Any, tensordict_out: Any = None, **kwargs: Any) -> Any:
        """Run on a tree, or on a value for each of `in_keys`.

        A mutable tree is written into and returned; a frozen one gives a new tree. With `tensordict_out`, the outputs
        go there instead. Plain values give the outputs themselves.
        """
        if not args and isinstance(kwargs.get("tensordict"), Tree):
            args = (kwargs.pop("tensordict"),)
        if not args or not isinstance(args[0], Tree):
            result = self._run(self._gather(args, kwargs))
            if tensordict_out is not None:
                return tensordict_out.update({key: result.get(key) for key in self._written(result)})
            values = tuple([result[key] for key in self.out_keys if key != IGNORED])
            return values[0] if len(values) == 1 else values
        tree, target = args[0], args[1] if len(args) == 2 else tensordict_out
        if kwargs or len(args) > 2 or not (target is None or isinstance(target, Tree)):
            raise TypeError(f"given a tree, {self._label()} takes only tensordict_out. Put other inputs in the tree.")
        if target is None and not tree._frozen and self._selected is None and self.inplace is True:
            return self._run(tree)
        result = self._run(tree.thaw())
        if target is None:
            target = tree
            if batch_of(result) != batch_of(
                tree
            ):  # an ensemble or several samples; what stays are the inputs, expanded
                target = result.select(*[key for key in tree.keys(True, True) if key in result])
                target = target.freeze() if tree._frozen else target
            elif self._may_remove and self._selected is None and self.inplace is True:  # as from a mutable tree
                gone = [key for key in tree.keys(True) if key not in result]
                target = tree.exclude(*gone) if gone else tree
            target = target if self.inplace is True else target._rekeyed()
        return target.update({key: find(result, as_path(key)) for key in self._written(result)})


def write(tree: Any, outputs: Sequence[tuple[NestedKey, Any]], kept: list[NestedKey]) -> Any:
    """Set several keys of a mutable tree, all or none."""
    with tree._edit() as edit:
        for key, value in outputs:
            if key != IGNORED and key not in kept:
                edit.put(as_path(key), value)
    return tree


class TensorDictModule(TensorDictModuleBase):
    """Routes the entries of a tree to a module or function, and its outputs back.

    >>> layer = tdfunc.nn.TensorDictModule(torch.nn.Linear(4, 2), in_keys=["obs"], out_keys=[("next", "h")])
    >>> layer(tdfunc.freeze({"obs": torch.ones(3, 4)}, [3]))["next", "h"].shape, layer(obs=torch.ones(4)).shape
    (torch.Size([3, 2]), torch.Size([2]))

    Args:
        module: Any callable. Its public attributes can be read through this one.
        in_keys: The key of each positional argument, or a dict from keyword to key.
        out_keys: A key for each output, or `"_"` to drop it. A mapping that has all these keys is read by key.
        inplace: With `False` or `"empty"`, return a new tree that has only the outputs.
    """

    def __init__(self, module: Callable[..., Any], in_keys: Any, out_keys: Any, *, inplace: bool | str = True) -> None:
        super().__init__()
        if not callable(module):
            raise TypeError(f"TensorDictModule wraps a module or a function, not a {type(module).__name__}.")
        if inplace not in (True, False, "empty"):
            raise ValueError(f'inplace is True, False or "empty", not {inplace!r}.')
        self.module, self.inplace, self.out_keys = module, inplace, out_keys
        self._keywords = list(in_keys) if isinstance(in_keys, Mapping) else None
        self.in_keys = as_keys(list(in_keys.values()) if isinstance(in_keys, Mapping) else in_keys)

    def __getattr__(self, name: str) -> Any:
        inner = self.__dict__.get(MODULES, {}).get("module")
        if name == "module" and inner is not None:
            return inner
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not hasattr(inner, name):
                raise
            return getattr(inner, name)

    def _label(self) -> str:
        return f"{type(self).__name__}({getattr(self.module, '__name__', type(self.module).__name__)})"

    def _step(self, tree: Any, kept: list[NestedKey]) -> Any:
        inputs, keys = [self._read(tree, key) for key in self.in_keys], self._out_keys
        if self._keywords is None:
            output = self.module(*inputs)
        else:
            output = self.module(**dict(zip(self._keywords, inputs, strict=True)))
        if isinstance(output, (dict, Node)) and all([key in output for key in keys if key != IGNORED]):  # type: ignore[operator]
            values = [None if key == IGNORED else output[key] for key in keys]  # type: ignore[index]
        else:
            values = list(output) if isinstance(output, tuple) else [] if output is None and not keys else [output]
        if len(values) != len(keys):
            raise MismatchError(
                f'{self._label()} gave {len(values)} outputs for the out_keys {keys}. Give each a key, or "_".'
            )
        return write(tree, list(zip(keys, values, strict=True)), kept)
