"""`apply` and its variants."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from tdfunc.core.node import Node
from tdfunc.core.traverse import walk
from tdfunc.mutable.writable import Writable
from tdfunc.transforms.map import map_trees


def _lost_all(after: Any, before: Any) -> bool:
    return isinstance(after, Node) and isinstance(before, Node) and not walk(after) and bool(walk(before))


class Applying(Writable):
    """The methods that call a function on each leaf."""

    def apply(
        self,
        fn: Callable[..., Any],
        *others: Any,
        batch_size: Sequence[int] | None = None,
        device: Any = None,
        names: Sequence[str | None] | None = None,
        inplace: bool = False,
        filter_empty: bool | None = None,
    ) -> Self:
        """`tdfunc.map` as a method. Keys for which `fn` returns `None` are left out, and `others` may have more keys.

        Args:
            fn: Takes a tensor of this tree, and one from each of `others`.
            others: More trees.
            batch_size: The batch size of the result, if `fn` changes it.
            device: The device of the result.
            names: The dim names of the result.
            inplace: Write the results into this tree's tensors.
            filter_empty: Leave out the children that have no leaves: all, none, or by default those that lost theirs.
        """
        return self._apply_to_leaves(fn, others, None, batch_size, device, names, inplace, filter_empty)

    def named_apply(self, fn: Callable[..., Any], *others: Any, nested_keys: bool = False, **options: Any) -> Self:
        """As `apply`, with each leaf's own key, or with `nested_keys` its whole key, as the first argument of `fn`."""

        def named(path: tuple[str, ...], *leaves: Any) -> Any:
            return fn(path if nested_keys and len(path) > 1 else path[-1], *leaves)

        return self._apply_to_leaves(named, others, (), **options)

    def _apply_to_leaves(
        self,
        fn: Callable[..., Any],
        others: Sequence[Any],
        path: Any,
        batch_size: Any = None,
        device: Any = None,
        names: Any = None,
        inplace: bool = False,
        filter_empty: bool | None = None,
    ) -> Self:
        keys = [key for key, v in walk(self, branches=True) if not isinstance(v, Node) or not v._data] if others else []
        rest = [other.select(*keys) if isinstance(other, Node) else other for other in others]  # type: ignore[attr-defined]
        result = map_trees(fn, self, rest, path, batch_size, prune=True)
        if inplace:
            return self._write((), result, allocate=False)
        if filter_empty:
            result = result.select(*[key for key, _ in walk(result)])
        elif filter_empty is None and len(walk(result)) < len(walk(self)):
            result = result.exclude(
                *[path for path, child in walk(result, branches=True) if _lost_all(child, self.get(path))]
            )
        result = result if device is None else result.to(device)
        return result if names is None else result.rename(*names)

    def apply_(self, fn: Callable[..., Any], *others: Any) -> Self:
        """`apply` with `inplace=True`."""
        return self.apply(fn, *others, inplace=True)
