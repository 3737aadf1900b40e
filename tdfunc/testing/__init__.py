"""Assertions and hypothesis strategies for code that uses trees. The strategies need the extra `testing`."""

from tdfunc._public import publish as _publish
from tdfunc.testing.assertions import assert_close
from tdfunc.testing.strategies import batch_sizes, indices, trees

__all__ = ["assert_close", "batch_sizes", "indices", "trees"]

_publish(globals(), __all__)
