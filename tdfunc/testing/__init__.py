"""Assertions, checks and hypothesis strategies for code that uses trees. The strategies need the extra `testing`."""

from tdfunc._public import publish as _publish
from tdfunc.testing.assertions import assert_close
from tdfunc.testing.checks import check_grads, check_jit, check_vmap
from tdfunc.testing.strategies import batch_sizes, exact, indices, tensors, trees

__all__ = [
    "assert_close",
    "batch_sizes",
    "check_grads",
    "check_jit",
    "check_vmap",
    "exact",
    "indices",
    "tensors",
    "trees",
]

_publish(globals(), __all__)
