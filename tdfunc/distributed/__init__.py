"""Collectives and checkpoints for trees, on `torch.distributed`.

Every rank of the group makes the same call. Arguments are left as they were, results are outside autograd's graph, and
what one rank refuses is raised on all of them.
"""

from tdfunc._public import publish as _publish
from tdfunc.distributed.checkpoints import load_checkpoint, save_checkpoint
from tdfunc.distributed.collectives import all_gather, all_reduce, broadcast, recv, scatter, send
from tdfunc.distributed.sharding import shard

__all__ = [
    "all_gather",
    "all_reduce",
    "broadcast",
    "load_checkpoint",
    "recv",
    "save_checkpoint",
    "scatter",
    "send",
    "shard",
]

_publish(globals(), __all__)
