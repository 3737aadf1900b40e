"""Modules that read their inputs from a tree by key, and write their outputs into it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

import torch
from torch.nn import Module, Parameter

from tdfunc._torch import MODULES, RESET_PARAMETERS
from tdfunc.core.crossing import crossed
from tdfunc.core.edit import find
from tdfunc.core.traverse import batch_of
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey, as_path, unravel_key
from tdfunc.modules.copies import independent_copy
from tdfunc.modules.ensemble import Ensemble, refuse_gradient_hooks
from tdfunc.modules.parameters import distinct, module_tensors
from tdfunc.mutable.facade import Mutable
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
        """Call `reset_parameters` on every layer that has it. It raises if that leaves all parameters as they are.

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
        if not resets and any(x.requires_grad for x in self.parameters()):
            raise RuntimeError(f"no layer of {self._label()} has reset_parameters. Define it where the parameters are.")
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

    def _hands_out_trees(self, tree: Tree) -> bool:
        """Whether a step on `tree` may give a user's code a part of it as a mutable tree, and not only tensors."""
        return any([isinstance(find(tree, as_path(key)), Tree) for key in self.in_keys])

    def _working_copy(self, tree: Tree, target: Tree | None = None) -> Any:
        """A mutable tree for a step to write into. No write into it, or later into `target`, changes a frozen tree."""
        crosses = target is not None and target._frozen != tree._frozen
        return tree.thaw(copy=crosses or (tree._frozen and self._hands_out_trees(tree)))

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
        result = self._run(self._working_copy(tree, target))
        if target is None:
            target = tree
            if batch_of(result) != batch_of(tree):  # an ensemble or several samples: keep the expanded inputs
                target = result.select(*[key for key in tree.keys(True, True) if key in result])
                target = target.freeze(copy=False) if tree._frozen else target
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


# Key-routed modules that wrap a function or another module.


class _Forwarding(TensorDictModuleBase):
    """Reads the public attributes that it lacks from the module that it wraps."""

    #: The attribute that holds the wrapped module.
    _wrapped: ClassVar[str]

    def __getattr__(self, name: str) -> Any:
        inner = self.__dict__.get(MODULES, {}).get(self._wrapped)
        if name == self._wrapped and inner is not None:
            return inner
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not hasattr(inner, name):
                raise
            return getattr(inner, name)


class TensorDictModule(_Forwarding):
    """Routes the entries of a tree to a module or function, and its outputs back.

    >>> layer = tdfunc.nn.TensorDictModule(torch.nn.Linear(4, 2), in_keys=["obs"], out_keys=[("next", "h")])
    >>> layer(tdfunc.freeze({"obs": torch.ones(3, 4)}, [3]))["next", "h"].shape, layer(obs=torch.ones(4)).shape
    (torch.Size([3, 2]), torch.Size([2]))

    Args:
        module: Any callable. Its public attributes can be read through this one.
        in_keys: The key of each positional argument, or a dict from keyword to key.
        out_keys: A key for each output, or `"_"` to drop it. A mapping that has all these keys is read by key.
        inplace: With `False` or `"empty"`, return a new tree that has only the outputs.
        out_to_in_map: With `False`, a dict as `in_keys` leads from key to keyword.
        method: The name of a method of `module` to call in its place.
        method_kwargs: Keyword arguments for every call.
        strict: With `False`, pass `None` for a missing input. With `True`, raise. The default is `True`, until
            `tdfunc.compat.install()` makes it `False`, as in tensordict.
    """

    _wrapped = "module"
    # The defaults are here too, for instances from older pickles.
    method: str | None = None
    method_kwargs: Mapping[str, object] = {}
    strict = True

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Keys | Mapping[str, NestedKey] | Mapping[NestedKey, str],
        out_keys: Keys,
        *,
        inplace: InPlace = True,
        out_to_in_map: bool | None = None,
        method: str | None = None,
        method_kwargs: Mapping[str, object] | None = None,
        strict: bool | None = None,
    ) -> None:
        super().__init__()
        if not callable(module if method is None else getattr(module, method)):
            raise TypeError(f"TensorDictModule wraps a module or a function, not a {type(module).__name__}.")
        if inplace not in (True, False, "empty", None):
            raise ValueError(f'inplace is True, False or "empty", not {inplace!r}.')
        self.module, self.inplace, self.out_keys = module, inplace, out_keys
        self.method, self.method_kwargs = method, dict(method_kwargs or {})
        if strict is not None:
            self.strict = strict
        self._keywords: list[Any] | None = None
        if isinstance(in_keys, Mapping):
            sides = list(in_keys), list(in_keys.values())
            self._keywords, in_keys = sides[::-1] if out_to_in_map is False else sides
        self.in_keys = as_keys(in_keys)

    def _label(self) -> str:
        return f"{type(self).__name__}({getattr(self.module, '__name__', type(self.module).__name__)})"

    def _call(self, inputs: Sequence[object]) -> Any:
        fn = self.module if self.method is None else getattr(self.module, self.method)
        if self._keywords is None:
            return fn(*inputs, **self.method_kwargs)
        return fn(**dict(zip(self._keywords, inputs, strict=True)), **self.method_kwargs)

    def _step(self, tree: Mutable, kept: list[NestedKey]) -> Mutable:
        absent, keys = [key for key in self.in_keys if key not in tree], self._out_keys
        if absent and self.strict:
            raise self._missing(tree, absent[0])
        try:
            output = self._call([None if key in absent else tree[key] for key in self.in_keys])
        except Exception as error:
            if absent:
                raise self._missing(tree, absent[0]) from error
            raise
        if isinstance(output, (dict, Tree)) and all([key in output for key in keys if key != IGNORED]):
            if isinstance(output, Tree):
                output = crossed(output.select(*[key for key in keys if key != IGNORED]), tree)
            values = [None if key == IGNORED else output[key] for key in keys]
        else:
            values = list(output) if isinstance(output, tuple) else [] if output is None and not keys else [output]
        if len(values) != len(keys):
            raise MismatchError(
                f'{self._label()} gave {len(values)} outputs for the out_keys {keys}. Give each a key, or "_".'
            )
        return write(tree, list(zip(keys, values, strict=True)), kept)


class TensorDictModuleWrapper(_Forwarding):
    """Stands in for a key-routed module, with its keys and attributes. Subclass it to change `forward`.

    >>> class Halved(tdfunc.nn.TensorDictModuleWrapper):
    ...     def forward(self, tree):
    ...         return self.td_module(tree / 2)
    >>> Halved(tdfunc.nn.TensorDictModule(torch.neg, ["x"], ["y"]))(tdfunc.freeze({"x": 4}))["y"]
    tensor(-2.)

    Args:
        td_module: The module to wrap.
    """

    _wrapped = "td_module"

    def __init__(self, td_module: Module) -> None:
        super().__init__()
        self.td_module = td_module

    def _declared_out_keys(self) -> list[NestedKey]:
        return self.__dict__.get("_out_keys", self.td_module.out_keys)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped module.

        Args:
            args: Its positional arguments.
            kwargs: Its keyword arguments.

        Returns:
            Its result.
        """
        return self.td_module(*args, **kwargs)


class WrapModule(TensorDictModuleBase):
    """A function from tree to tree, as a key-routed module.

    >>> step = tdfunc.nn.WrapModule(lambda tree: tree.set("y", -tree["x"]), in_keys=["x"], out_keys=["y"])
    >>> tdfunc.nn.TensorDictSequential(step)(x=torch.tensor(2))
    tensor(-2)

    Args:
        func: The function.
        inplace: Update the input with the function's result, and return that.
        in_keys: The keys that it reads, for a sequence to go by. They are not checked.
        out_keys: The keys that it writes.
    """

    def __init__(
        self,
        func: Callable[[Any], Tree],
        *,
        inplace: bool = False,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__()
        self.func, self.inplace = func, inplace
        self.in_keys, self.out_keys = as_keys(in_keys or []), out_keys or []

    def forward(self, tensordict: Tree) -> Tree:  # type: ignore[override]
        """Call the function.

        Args:
            tensordict: Its argument.

        Returns:
            Its result, or with `inplace` the updated input.
        """
        result = self.func(tensordict)
        return tensordict.update(result) if self.inplace and result is not tensordict else result


# Calling a function of a tree with plain tensors.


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


# An ensemble of freshly initialized copies of a key-routed module.


def _fresh(module: Module) -> Module:
    """A copy whose trainable parameters are drawn anew."""
    originals, copies = distinct(module_tensors(module)).values(), {}
    for x in originals:
        copies[id(x)] = Parameter(x.detach().clone(), x.requires_grad) if isinstance(x, Parameter) else x.clone()
    member = independent_copy(module, dict(copies)).apply(reset_layer)
    for x in originals:
        if isinstance(x, Parameter) and not x.requires_grad:
            copies[id(x)].copy_(x)
    return member


def _refuse_alike_members(stacked: Module) -> None:
    """Parameters that are one or two constants, as a norm's are, may start alike if they are reset or others differ."""
    trained = {name: x for name, x in stacked.named_parameters() if x.requires_grad and x.numel() and not x.is_meta}
    alike = [name for name, x in trained.items() if torch.equal(x[0], x[1])]
    others_differ = len(alike) < len(trained)

    def is_meant(name: str) -> bool:
        is_reset = _initializer(stacked.get_submodule(name.rpartition(".")[0])) is not None
        return (is_reset or others_differ) and len(trained[name][0].unique()) <= 2

    if alike := [name for name in alike if not is_meant(name)]:
        raise ValueError(
            f"all members would start with the same {alike}, which no reset_parameters draws anew. Define that method, "
            "or build the members yourself for nn.Ensemble."
        )


class EnsembleModule(TensorDictModuleBase):
    """An `Ensemble` of copies of a key-routed module, each initialized anew by its layers' `reset_parameters`.

    >>> critic = tdfunc.nn.TensorDictModule(torch.nn.Linear(4, 1), ["obs"], ["q"])
    >>> tdfunc.nn.EnsembleModule(critic, 3)(tdfunc.TensorDict(obs=torch.ones(5, 4), batch_size=5)).batch_size
    torch.Size([3, 5])

    It returns a new tree, whose first batch dim goes over the copies. Frozen parameters keep their values. It raises
    if no layer resets any of the trainable ones, or for any that were random once and that no layer draws again.

    Args:
        module: The key-routed module, which is left as it is.
        num_copies: The number of members.
        expand_input: Whether all share the input. Otherwise its first batch dim goes over them.
        chunk_size: As for `Ensemble`.
        vectorize: As for `Ensemble`.

    Attributes:
        ensemble: The `Ensemble`.
    """

    def __init__(
        self,
        module: Module,
        num_copies: int,
        expand_input: bool = True,
        *,
        chunk_size: int | None = None,
        vectorize: bool = True,
    ) -> None:
        super().__init__()
        if not hasattr(module, "in_keys"):
            raise TypeError(f"a {type(module).__name__} has no in_keys. Wrap it in TensorDictModule, or use Ensemble.")
        self.in_keys, self.out_keys = list(module.in_keys), list(module.out_keys)  # type: ignore[arg-type]
        refuse_gradient_hooks(module)
        members = [_fresh(module) for _ in range(num_copies)]
        in_dims = None if expand_input else 0
        self.ensemble = Ensemble(members, in_dims=in_dims, chunk_size=chunk_size, vectorize=vectorize)
        self.training = module.training
        if num_copies > 1:
            _refuse_alike_members(self.ensemble.stacked)

    def _hands_out_trees(self, tree: Tree) -> bool:
        return True

    def _gather(self, args: Sequence[object], kwargs: Mapping[str, object]) -> TensorDict:
        tree = super()._gather(args, kwargs)
        if self.ensemble.in_dims == 0:
            tree.batch_size = [len(self.ensemble)]
        return tree

    def _step(self, tree: Mutable, kept: list[NestedKey]) -> Mutable:
        return self.ensemble(tree)
