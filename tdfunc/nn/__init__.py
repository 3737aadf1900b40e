"""Functional modules, ensembles and key-routed modules."""

from tdfunc._public import publish as _publish
from tdfunc.modules.call import call, call_with_state
from tdfunc.modules.ensemble import Ensemble
from tdfunc.modules.state import buffers, parameters
from tdfunc.mutable.params import TensorDictParams
from tdfunc.nn.probabilistic import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
)
from tdfunc.nn.routed import TensorDictModule, TensorDictModuleBase
from tdfunc.nn.routed_ensemble import EnsembleModule
from tdfunc.nn.sequential import TensorDictSequential
from tdfunc.nn.settings import InteractionType, interaction_type, set_interaction_type, set_skip_existing, skip_existing

__all__ = [
    "Ensemble",
    "EnsembleModule",
    "InteractionType",
    "NormalParamExtractor",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "TensorDictModule",
    "TensorDictModuleBase",
    "TensorDictParams",
    "TensorDictSequential",
    "buffers",
    "call",
    "call_with_state",
    "interaction_type",
    "parameters",
    "set_interaction_type",
    "set_skip_existing",
    "skip_existing",
]

_publish(globals(), __all__)
