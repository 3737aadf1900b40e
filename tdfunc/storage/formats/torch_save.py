"""The files of `torch.save`, which are read into memory."""

import errno
import pickle
import struct
from collections.abc import Mapping
from typing import Any

import torch

from tdfunc.core.contents import holds_tensors
from tdfunc.core.node import Node, are_positions, as_sequence, by_position
from tdfunc.core.numbers import exact_numbers
from tdfunc.errors import KeyMismatchError, StoreError
from tdfunc.keys import check_depth
from tdfunc.leaves.constant import Constant
from tdfunc.storage.decode import Request
from tdfunc.storage.descriptions import converting, unreadable
from tdfunc.storage.formats.outline import rebuilt
from tdfunc.tree.frozen import freeze


def _entry(value: Any, depth: int = 1) -> Any:
    """A value of a checkpoint in the form from which `to_dict` gives it back to `load_state_dict`.

    Settings and counters stay Python values, except for the numbers that lie in a dict beside tensors.
    """
    check_depth(depth)
    if isinstance(value, Node):
        return value
    if not isinstance(value, Mapping):
        if type(value) not in (list, tuple) or not holds_tensors(value):
            return exact_numbers(value)
        items = {key: _item(item, depth + 1) for key, item in by_position(value).items()}
        return as_sequence(freeze(items), type(value))
    convert = _entry if holds_tensors(value) else _item
    entries = {key if isinstance(key, str) else str(key): convert(item, depth + 1) for key, item in value.items()}
    if len(entries) != len(value):
        raise KeyMismatchError(f"the keys {list(value)[:10]} are not distinct as strings. Use torch.load.")
    return as_sequence(freeze(entries), dict) if are_positions(value) else freeze(entries)


def _item(value: Any, depth: int) -> Any:
    return _entry(value, depth) if isinstance(value, Mapping) or holds_tensors(value) else Constant(value)


def open_torch(path: str, request: Request) -> Node:
    """The tree or the dict in a file, with its tensors on the CPU."""
    try:
        with open(path, "rb") as file:
            found = torch.load(file, map_location="cpu", weights_only=not request.allow_pickle)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError, struct.error) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # which is a seek before the start of the file
            raise
        if request.allow_pickle or "weights_only" not in str(error).lower():
            raise unreadable(path, str(error).splitlines()[0] if str(error) else "it ends too soon") from error
        raise StoreError(
            f"{path} cannot be read as tensors and plain values alone, and reading anything else can run any code. If "
            "torch.save wrote it and you trust whoever ran that, pass allow_pickle=True."
        ) from error
    if not isinstance(found, (Mapping, Node)):
        raise StoreError(f"{path} holds a {type(found).__name__}, and a tree is made from a dict. Use torch.load.")
    with converting(path):
        return rebuilt(_entry(found), request.build)
