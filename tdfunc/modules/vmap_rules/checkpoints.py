"""Letting a module that uses `torch.utils.checkpoint` run under transforms, by keeping its activations after all.

torch would run the checkpointed part again during the backward pass, when the transform that its tensors belong to has
ended. Without the second run, results are the same, and only the saving of memory is lost.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from tdfunc import _torch
from tdfunc.transforms.rerouting import rerouted_under_transforms


def _run_once(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """Stands in for the reentrant kind of checkpoint."""
    return function(*args)


def _save_nothing(*inputs: Any) -> torch.Tensor:
    """A result with no history makes the other kind run its function without hooks."""
    return torch.empty(0)


def run_without_checkpoints(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` such that the checkpoints and other saved-tensor hooks that it opens do nothing."""
    module = sys.modules.get("torch.utils.checkpoint")
    with _torch.ignoring_new_saved_tensors_hooks(), contextlib.ExitStack() as blocks:
        for name, stand_in in [("CheckpointFunction", _run_once), (_torch.CHECKPOINT_INPUT_SAVER, _save_nothing)]:
            if hasattr(module, name):
                blocks.enter_context(rerouted_under_transforms(getattr(module, name), stand_in))
        return fn(*args, **kwargs)
