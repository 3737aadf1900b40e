"""Letting a module that uses `torch.utils.checkpoint` run under transforms, by keeping its activations after all.

torch would run the checkpointed part again during the backward pass, when the transform that its tensors belong to has
ended. Without the second run, results are the same, and only the saving of memory is lost.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from tdfunc import _torch
from tdfunc.transforms.rerouting import rerouted_under_transforms


def _run_once(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """Stands in for the reentrant kind of checkpoint."""
    return function(*args)


def run_without_checkpoints(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` such that the checkpoints and other saved-tensor hooks that it opens do nothing."""
    module = sys.modules.get("torch.utils.checkpoint")
    with _torch.ignoring_new_saved_tensors_hooks():
        with rerouted_under_transforms(module.CheckpointFunction, _run_once) if module else contextlib.nullcontext():
            return fn(*args, **kwargs)
