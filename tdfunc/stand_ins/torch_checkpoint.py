"""Letting a module that uses `torch.utils.checkpoint` run under transforms, by keeping its activations after all.

torch would run the checkpointed part again during the backward pass, when the transform that its tensors belong to has
ended. Without the second run, results are the same, and only the saving of memory is lost.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from tdfunc import _torch
from tdfunc.stand_ins.table import Rerouted, ReroutedFunction


def _run_once(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """Stands in for the reentrant kind of checkpoint."""
    return function(*args)


def _save_nothing(*inputs: Any) -> torch.Tensor:
    """A result with no history makes the other kind run its function without hooks."""
    return torch.empty(0)


_input_saver = getattr(torch.utils.checkpoint, _torch.CHECKPOINT_INPUT_SAVER, None)
_reentrant = ReroutedFunction(torch.utils.checkpoint.CheckpointFunction, _run_once)
_not_reentrant = contextlib.nullcontext() if _input_saver is None else ReroutedFunction(_input_saver, _save_nothing)


def run_without_checkpoints(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn` such that the checkpoints and other saved-tensor hooks that it opens do nothing."""
    with _torch.ignoring_new_saved_tensors_hooks(), _reentrant, _not_reentrant:
        return fn(*args, **kwargs)


def _leave_as_it_is(x: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    return x if requires_grad else x.requires_grad_(False)


def _run_hook(hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Rerouted({torch.Tensor.requires_grad_: _leave_as_it_is}):
        return hook(*args, **kwargs)


def allow_requires_grad(hooks: dict[int, Callable[..., Any]]) -> None:
    """Let the hooks of a copied layer call `requires_grad_()`, which transforms refuse, to no effect.

    transformers adds such a hook along with its checkpoints, since the reentrant kind needs an input with a gradient.
    """
    for key, hook in hooks.items():
        if "requires_grad_" in getattr(getattr(hook, "__code__", None), "co_names", ()):
            hooks[key] = functools.partial(_run_hook, hook)
