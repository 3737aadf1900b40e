"""Functional modules, ensembles and key-routed modules."""

# ruff: noqa: F401  (the private names are the paths under which pickles find these objects)

from tdfunc._public import publish as _publish
from tdfunc.modules.call import call, call_with_state, with_parameters
from tdfunc.modules.ensemble import Ensemble
from tdfunc.modules.initialize import init
from tdfunc.modules.parameters import buffers, parameters
from tdfunc.mutable.params import ParamsList as _ParamsList
from tdfunc.mutable.params import ParamsTuple as _ParamsTuple
from tdfunc.mutable.params import TensorDictParams
from tdfunc.nn.distributions import (
    AddStateIndependentNormalScale,
    CompositeDistribution,
    Delta,
    NormalParamExtractor,
    OneHotCategorical,
    TruncatedNormal,
)
from tdfunc.nn.probabilistic import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential
from tdfunc.nn.routed import (
    EnsembleModule,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictModuleWrapper,
    WrapModule,
    _drop_unselected,
    dispatch,
)
from tdfunc.nn.sequential import TensorDictSequential, _Function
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
    "with_parameters",
]

_publish(globals(), __all__)
_publish(globals(), ["_Function", "_ParamsList", "_ParamsTuple", "_drop_unselected"])
