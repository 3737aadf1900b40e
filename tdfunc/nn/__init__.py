"""Functional modules, ensembles and key-routed modules."""

from tdfunc.nn.calling import call, call_with_state
from tdfunc.nn.state import buffers, parameters

__all__ = ["buffers", "call", "call_with_state", "parameters"]
