"""The base classes of all trees, put together from one mixin for each group of methods."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from tdfunc._torch import default_collate_fn_map
from tdfunc.core.construct import construct
from tdfunc.core.crossing import as_plain as as_plain
from tdfunc.core.edit import Edit
from tdfunc.core.sequence import add_sequence_types
from tdfunc.keys import as_path
from tdfunc.tree import dispatch, display, pickling, registration
from tdfunc.tree.arithmetic import Arithmetic
from tdfunc.tree.as_code import as_code
from tdfunc.tree.conversions import Converting
from tdfunc.tree.entries import Editing
from tdfunc.tree.reading import Reading
from tdfunc.tree.reductions import Reductions
from tdfunc.tree.shapes import Shaping
from tdfunc.tree.subscripts import Indexing
from tdfunc.typing import BatchSizeOrAuto, Device, DimNames

if TYPE_CHECKING:
    from tdfunc.mutable.tensordict import TensorDict


class Tree(Reading, Editing, Indexing, Shaping, Arithmetic, Reductions, Converting):
    """What frozen trees, `TensorDict` and tensorclasses have in common: every pure method.

    Use it in annotations and with `isinstance`. Every subclass is a pytree node.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        module = "tdfunc" if cls.__module__.startswith("tdfunc.") else cls.__module__
        registration.register(cls, f"{module}.{cls.__qualname__}")
        torch.serialization.add_safe_globals([cls])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return dispatch.torch_function(func, args, kwargs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce_tree(self)

    def __repr__(self) -> str:
        return display.to_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # or hypothesis would print a dataclass's fields
        is_for_hypothesis = type(printer).__module__.startswith("hypothesis")  # a failing example must run again
        display.to_printer(as_code(self) if is_for_hypothesis else repr(self), printer)

    def _repr_html_(self) -> str:
        return display.to_html(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return display.to_treescope(self, path, subtree_renderer)

    def thaw(self, copy: bool = True) -> "TensorDict":
        """Make a mutable tree with tensors of its own.

        >>> frozen = tdfunc.freeze({"x": [1, 2]}, [2])
        >>> td = frozen.thaw()
        >>> td["x"] += 1
        >>> frozen["x"], td["x"]
        (tensor([1, 2]), tensor([2, 3]))

        Gradients flow back through the copies, tied tensors stay tied, and a mapped leaf is not read into memory.

        Args:
            copy: With `False`, share the tensors. A write in place then changes this tree as well.

        Returns:
            A `TensorDict`.
        """
        from tdfunc.mutable.tensordict import TensorDict

        return as_plain(self, TensorDict, copy)


_ARGUMENTS: Any = dataclasses.make_dataclass(
    "Arguments", ["source", "batch_size", "device", "names"], init=False, eq=False, repr=False
)


class TensorDictBase(Tree):
    """A tree with free keys: a `FrozenTensorDict` or a `TensorDict`.

    It is a `Mapping`, except that `len` and iteration go over the first batch dim. It is also a dataclass whose fields
    are the constructor's arguments, because DDP and FSDP look for tensors only in dicts and dataclasses.

    Args:
        source: The entries, as for `tdfunc.freeze`.
        batch_size: The dims that lead every leaf, or `"auto"`.
        device: Where to move the tensors, now and when more are set.
        names: A name or `None` for each batch dim.
    """

    if not TYPE_CHECKING:
        __dataclass_fields__: ClassVar[Any] = _ARGUMENTS.__dataclass_fields__
        __dataclass_params__: ClassVar[Any] = _ARGUMENTS.__dataclass_params__

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if TensorDictBase in cls.__bases__:
            add_sequence_types(cls)

    def __init__(
        self,
        source: object = None,
        batch_size: BatchSizeOrAuto | None = None,
        device: Device | None = None,
        names: DimNames | None = None,
    ) -> None:
        construct(self, source, batch_size, names, device)

    @property
    def source(self) -> dict[str, Any]:
        """The top-level entries in a new dict, as the constructor takes them."""
        return self._data.copy()

    @source.setter
    def source(self, entries: dict[str, Any]) -> None:  # Lightning converts a dataclass by assigning every field
        if self._frozen:
            raise dataclasses.FrozenInstanceError(*self._frozen_error().args)
        with Edit(self, in_place=True) as edit:
            for key, value in entries.items():
                edit.put(as_path(key), value)
            edit.remove([(key,) for key in self._data if key not in entries])


Mapping.register(TensorDictBase)
registration.register_ragged()
if isinstance(default_collate_fn_map, dict):  # or this torch lacks it, and a `DataLoader` needs a `collate_fn`
    default_collate_fn_map[Tree] = dispatch.collate
