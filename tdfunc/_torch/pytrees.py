"""Private names: pytrees and collation, in torch and optree."""

from typing import Any

import optree.registry
import torch.utils._pytree as torch_pytree  # noqa: F401

from tdfunc._torch.lookup import private

HigherOrderOperator = private("torch._ops:HigherOrderOperator", "passing a tree to one of torch's operators")
default_collate_fn_map = private("torch.utils.data._utils.collate:default_collate_fn_map", "collating trees")
OPTREE_GLOBAL_NAMESPACE: Any = vars(optree.registry)["__GLOBAL_NAMESPACE"]
