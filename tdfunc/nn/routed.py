"""Key-routed modules that wrap a function or another module."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch.nn import Module

from tdfunc._torch import MODULES
from tdfunc.errors import MismatchError
from tdfunc.keys import NestedKey
from tdfunc.mutable.base import Mutable
from tdfunc.nn.base import InPlace, Keys, TensorDictModuleBase, as_keys, write
from tdfunc.nn.base import _drop_unselected as _drop_unselected  # older pickles name it here
from tdfunc.nn.settings import IGNORED
from tdfunc.tree.base import Tree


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
        elif out_to_in_map is not None:
            warnings.warn("out_to_in_map has no effect unless in_keys is a dict.", stacklevel=2)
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
