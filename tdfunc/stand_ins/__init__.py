"""What replaces which of torch's functions under a transform, and when: a file for each family.

Importing a family adds its rows to the table in `tdfunc.tracing.stand_in_table`.
"""

from tdfunc.stand_ins import attention, autocast, indexing, layers, second_order, tensor_state, value_readers
from tdfunc.tracing.stand_in_table import standing_in

__all__ = [
    "attention",
    "autocast",
    "indexing",
    "layers",
    "second_order",
    "standing_in",
    "tensor_state",
    "value_readers",
]
