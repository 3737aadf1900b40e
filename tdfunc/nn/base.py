"""The base of modules that read their inputs from a tree by key, and write their outputs back."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

from torch.nn import Module

from tdfunc._torch import RESET_PARAMETERS
from tdfunc.core.edit import find
from tdfunc.core.traverse import batch_of
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, as_path, unravel_key
from tdfunc.mutable.base import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.nn.settings import IGNORED, kept_outputs
from tdfunc.tree.base import Tree

#: One key, or several in a list.
Keys: TypeAlias = NestedKey | Iterable[NestedKey]
#: Where a call puts its outputs: `True` or `None` for the input, and otherwise a new tree.
InPlace: TypeAlias = bool | Literal["empty"] | None


def as_keys(keys: Keys) -> list[NestedKey]:
    """A list of keys, from a list or from one key."""
    return [unravel_key(key) for key in ([keys] if isinstance(keys, (str, tuple)) else keys)]


def suffixed(key: NestedKey, suffix: str) -> NestedKey:
    """`key` with `suffix` appended to its last part."""
    *parents, name = as_path(key)
    return unravel_key((*parents, name + suffix))


def _initializer(layer: Module) -> Callable[[Module], None] | None:
    return getattr(type(layer), "reset_parameters", None) or getattr(type(layer), RESET_PARAMETERS, None)


def reset_layer(layer: Module) -> None:
    """Draw a layer's parameters anew, if it has a method for that and is not frozen."""
    reset = _initializer(layer)
    if reset is not None and any(x.requires_grad for x in layer.parameters()):
        reset(layer)


def _drop_unselected(module: "TensorDictModuleBase", args: Any, output: Any) -> Any:
    """A forward hook that applies `select_out_keys` to a subclass with a `forward` of its own."""
    unwanted = [key for key in module.out_keys_source if key not in module.out_keys and key not in module.in_keys]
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
    inplace: InPlace = True
    _out_keys: list[NestedKey]
    _selected: list[NestedKey] | None = None
    _before_selection: list[NestedKey] | None = None
    _hooked = False
    #: Whether `_step` may remove keys. They are then removed from the result for a frozen tree too.
    _may_remove = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(vars(cls).get("out_keys"), list):  # it would hide the property
            cls._out_keys = as_keys(vars(cls)["out_keys"])
            del cls.out_keys
        if isinstance(vars(cls).get("in_keys"), (list, tuple)):
            cls.in_keys = as_keys(list(cls.in_keys))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "in_keys" and isinstance(value, (str, list, tuple)):
            value = as_keys(value if isinstance(value, str) else list(value))
        super().__setattr__(name, value)

    @property
    def out_keys(self) -> list[NestedKey]:
        """The keys that a call writes."""
        return self._declared_out_keys() if self._selected is None else self._selected

    @out_keys.setter
    def out_keys(self, keys: Keys) -> None:
        self._out_keys, self._selected = as_keys(keys), None

    def _declared_out_keys(self) -> list[NestedKey]:
        return self._out_keys

    def _has_own_out_keys(self) -> bool:
        """Whether a subclass has replaced the `out_keys` property, which then knows nothing of a selection."""
        return type(self).out_keys is not TensorDictModuleBase.out_keys

    @property
    def out_keys_source(self) -> list[NestedKey]:
        """All output keys, whatever `select_out_keys` has chosen."""
        if self._has_own_out_keys():
            return self._before_selection or list(self.out_keys)
        return self._declared_out_keys()

    def select_out_keys(self, *out_keys: NestedKey) -> Self:
        """From now on, write only these outputs.

        Args:
            out_keys: Some of the module's output keys.

        Returns:
            The module itself.
        """
        keys = as_keys(list(out_keys))
        if unknown := [key for key in keys if key not in self.out_keys_source]:
            raise KeyError(f"{type(self).__name__} does not write {unknown}. Select among {self.out_keys_source}.")
        if type(self).forward is not TensorDictModuleBase.forward and not self._hooked:
            self.register_forward_hook(_drop_unselected)
            self._hooked = True
        if self._has_own_out_keys():
            self._before_selection, self.out_keys = self.out_keys_source, keys
        self._selected = keys
        return self

    def reset_out_keys(self) -> Self:
        """Undo `select_out_keys`.

        Returns:
            The module itself.
        """
        if self._before_selection is not None:
            self.out_keys, self._before_selection = self._before_selection, None
        self._selected = None
        return self

    def reset_parameters_recursive(self, parameters: TensorDict | None = None) -> TensorDict | None:
        """Call `reset_parameters` on every layer that has it. A warning says so if none does.

        Args:
            parameters: Tensors to reset in place of the module's own, as `from_module` gives them.

        Returns:
            `None`, or a tree that shares the memory of `parameters`, with their new values.
        """
        if parameters is not None:
            if parameters.ndim:
                raise MismatchError(
                    f"the parameters have the batch size {list(parameters.shape)}, so they belong to several modules. "
                    "Reset one row at a time."
                )
            with parameters.data.to_module(self):
                self.reset_parameters_recursive()
                return TensorDict.from_module(self)
        resets = [(reset, layer) for layer in self.modules() if (reset := _initializer(layer)) is not None]
        if not resets:
            warnings.warn(f"no layer of {self._label()} has reset_parameters, so nothing was reset.", stacklevel=2)
        for reset, layer in resets:
            reset(layer)
        return None

    def extra_repr(self) -> str:
        return f"in_keys={getattr(self, 'in_keys', None)}, out_keys={getattr(self, 'out_keys', None)}"

    def _label(self) -> str:
        return type(self).__name__

    def _missing(self, tree: Tree, key: NestedKey) -> KeyError:
        return KeyError(
            f"{self._label()} with in_keys {self.in_keys} did not find {key!r}. The keys present are "
            f"{list(tree.keys(True, True))}."
        )

    def _read(self, tree: Tree, key: NestedKey) -> Any:
        if key not in tree:
            raise self._missing(tree, key)
        return tree[key]

    def _step(self, tree: Mutable, kept: list[NestedKey]) -> Mutable:
        """Write all outputs but those `kept` into a mutable tree, and return it or one with another batch size."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def _written(self, tree: Tree) -> list[NestedKey]:
        """The keys to take from the result of `_step`."""
        return [key for key in self.out_keys if key != IGNORED and key in tree]

    def _run(self, tree: Any) -> Any:
        done, kept = kept_outputs(self, tree)
        return tree if done else self._step(tree, kept)

    def _gather(self, args: Sequence[object], kwargs: Mapping[str, object]) -> TensorDict:
        """Plain arguments as a tree with no batch dims."""
        keys = list(dict.fromkeys(self.in_keys))
        by_name = {"_".join(as_path(key)): key for key in keys[len(args) :]}
        if len(args) > len(keys) or any([name not in by_name for name in kwargs]):
            raise TypeError(
                f"{self._label()} takes a tree, or a value for each of {keys}, but got {len(args)} by position and "
                f"{list(kwargs)} by name. The name of a nested key is its parts joined by underscores."
            )
        return TensorDict(dict(zip(keys, args, strict=False)) | {by_name[name]: x for name, x in kwargs.items()})

    def forward(self, *args: Any, tensordict_out: Tree | None = None, **kwargs: Any) -> Any:
        """Run on a tree, or on a value for each of `in_keys`.

        Args:
            args: A tree, or the inputs in the order of `in_keys`.
            tensordict_out: The tree that takes the outputs, in place of the input.
            kwargs: Inputs by name. The name of a nested key is its parts joined by underscores.

        Returns:
            For a mutable tree, that tree with the outputs written into it, and for a frozen one a new tree. For plain
            values, the output itself, or a tuple of several.
        """
        if not args and isinstance(kwargs.get("tensordict"), Tree):
            args = (kwargs.pop("tensordict"),)
        if not args or not isinstance(args[0], Tree):
            result = self._run(self._gather(args, kwargs))
            if tensordict_out is not None:
                return tensordict_out.update({key: result.get(key) for key in self._written(result)})
            values = tuple([result[key] for key in self.out_keys if key != IGNORED])
            return values[0] if len(values) == 1 else values
        tree = args[0]
        target: Any = args[1] if len(args) == 2 and args[1] is not None else tensordict_out
        if kwargs or len(args) > 2 or not (target is None or isinstance(target, Tree)):
            raise TypeError(f"given a tree, {self._label()} takes only tensordict_out. Put other inputs in the tree.")
        in_place = self.inplace is True or self.inplace is None
        if target is None and not tree._frozen and self._selected is None and in_place:
            return self._run(tree)
        result = self._run(tree.thaw())
        if target is None:
            target = tree
            if batch_of(result) != batch_of(tree):  # an ensemble or several samples: keep the expanded inputs
                target = result.select(*[key for key in tree.keys(True, True) if key in result])
                target = target.freeze() if tree._frozen else target
            elif self._may_remove and self._selected is None and in_place:
                gone = [key for key in tree.keys(True) if key not in result]
                target = tree.exclude(*gone) if gone else tree
            target = target if in_place else target._rekeyed()
        return target.update({key: find(result, as_path(key)) for key in self._written(result)})


def write(tree: Mutable, outputs: Sequence[tuple[NestedKey, object]], kept: list[NestedKey]) -> Mutable:
    """Set several keys of a mutable tree, all or none."""
    outputs = [(key, value) for key, value in outputs if key != IGNORED and key not in kept]
    if not tree.is_locked and all([tree._fits(key, value) for key, value in outputs]):  # nothing can fail
        for key, value in outputs:
            tree.set(key, value)
        return tree
    with tree._edit() as edit:
        for key, value in outputs:
            edit.put(as_path(key), value)
    return tree
