"""Functional modules, ensembles and key-routed modules."""

from tdfunc._public import publish as _publish
from tdfunc.modules.call import call, call_with_state
from tdfunc.modules.ensemble import Ensemble
from tdfunc.modules.initialize import init
from tdfunc.modules.state import buffers, parameters
from tdfunc.mutable.params import TensorDictParams
from tdfunc.nn.arguments import dispatch
from tdfunc.nn.base import TensorDictModuleBase
from tdfunc.nn.composite import CompositeDistribution
from tdfunc.nn.distributions import Delta, OneHotCategorical, TruncatedNormal
from tdfunc.nn.probabilistic import ProbabilisticTensorDictSequential
from tdfunc.nn.routed import TensorDictModule, TensorDictModuleWrapper, WrapModule
from tdfunc.nn.routed_ensemble import EnsembleModule
from tdfunc.nn.sampling import ProbabilisticTensorDictModule
from tdfunc.nn.scales import AddStateIndependentNormalScale, NormalParamExtractor
from tdfunc.nn.sequential import TensorDictSequential
from tdfunc.nn.settings import InteractionType, interaction_type, set_interaction_type, set_skip_existing, skip_existing

__all__ = [
    "AddStateIndependentNormalScale",
    "CompositeDistribution",
    "Delta",
    "Ensemble",
    "EnsembleModule",
    "InteractionType",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "TensorDictModule",
    "TensorDictModuleBase",
    "TensorDictModuleWrapper",
    "TensorDictParams",
    "TensorDictSequential",
    "TruncatedNormal",
    "WrapModule",
    "buffers",
    "call",
    "call_with_state",
    "dispatch",
    "init",
    "interaction_type",
    "parameters",
    "set_interaction_type",
    "set_skip_existing",
    "skip_existing",
]

_publish(globals(), __all__)
