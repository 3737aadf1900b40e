"""The files of `torch.save`, which are read into memory."""

import errno
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from tdfunc.core.contents import holds_tensors
from tdfunc.core.node import Node
from tdfunc.core.numbers import exact_numbers
from tdfunc.errors import KeyMismatchError, StoreError
from tdfunc.storage.codec.checks import damaged
from tdfunc.storage.formats.outline import rebuilt
from tdfunc.storage.formats.request import Request
from tdfunc.tree.frozen import freeze


def _with_string_keys(value: Any) -> Any:
    """An optimizer's state, for one, has integers as keys."""
    if type(value) in (list, tuple) and holds_tensors(value):
        return type(value)(map(_with_string_keys, value))
    if not isinstance(value, Mapping) or isinstance(value, Node):
        return value
    entries = {key if isinstance(key, str) else str(key): _with_string_keys(item) for key, item in value.items()}
    if len(entries) != len(value):
        raise KeyMismatchError(f"the keys {list(value)[:10]} are not distinct as strings. Use torch.load.")
    return entries


def open_torch(path: str, request: Request) -> Node:
    """The tree or the dict in a file, with its tensors on the CPU."""
    try:
        with open(path, "rb") as file:
            found = torch.load(file, map_location="cpu", weights_only=not request.allow_pickle)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # which is a seek before the start of the file
            raise
        if "GLOBAL" not in str(error) and "TorchScript" not in str(error):
            raise damaged(path, str(error).splitlines()[0] if str(error) else "it ends too soon") from error
        raise StoreError(
            f"{path} holds more than tensors and plain values, and reading those can run any code. If you trust "
            "whoever wrote it, pass allow_pickle=True."
        ) from error
    if not isinstance(found, (Mapping, Node)):
        raise StoreError(f"{path} holds a {type(found).__name__}, and a tree is made from a dict. Use torch.load.")
    tree = found if isinstance(found, Node) else freeze(exact_numbers(_with_string_keys(found)))
    return rebuilt(tree, request.build)
