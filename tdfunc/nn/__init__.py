"""Functional modules, ensembles and key-routed modules."""

from tdfunc.nn.calling import call, call_with_state
from tdfunc.nn.ensemble import Ensemble
from tdfunc.nn.params import TensorDictParams
from tdfunc.nn.probabilistic import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
)
from tdfunc.nn.routed import TensorDictModule, TensorDictModuleBase
from tdfunc.nn.routed_ensemble import EnsembleModule
from tdfunc.nn.sequential import TensorDictSequential
from tdfunc.nn.settings import (
    InteractionType,
    interaction_type,
    set_interaction_type,
    set_skip_existing,
    skip_existing,
)
from tdfunc.nn.state import buffers, parameters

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
