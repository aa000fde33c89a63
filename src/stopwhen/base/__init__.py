"""The contract, the composites and the stop record. Mirrors `autogen_agentchat.base`."""

from .._compat import Component, ComponentModel
from ._condition import TerminatedException, TerminationCondition
from ._operators import AndTerminationCondition, OrTerminationCondition
from ._record import Firing, StopRecord

__all__ = [
    "TerminationCondition",
    "TerminatedException",
    "AndTerminationCondition",
    "OrTerminationCondition",
    "StopRecord",
    "Firing",
    "Component",
    "ComponentModel",
]
