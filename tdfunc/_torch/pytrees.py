"""Private names: pytrees and collation, in torch and optree."""

from typing import Any

import optree.registry
import torch.utils._pytree as torch_pytree  # noqa: F401
from torch._ops import HigherOrderOperator  # noqa: F401
from torch.utils.data._utils.collate import default_collate_fn_map  # noqa: F401

OPTREE_GLOBAL_NAMESPACE: Any = vars(optree.registry)["__GLOBAL_NAMESPACE"]
