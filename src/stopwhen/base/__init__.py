"""The contract, the composites and the stop record. Mirrors `autogen_agentchat.base`."""

from .._compat import Component, ComponentModel
from ._adapter import TerminatedException
from ._composite import AndTerminationCondition, OrTerminationCondition
from ._composite import OnlyFromTermination as OnlyFromTermination
from ._composite import ThenTermination as ThenTermination
from ._composite import TimesTermination as TimesTermination
from ._condition import TerminationCondition
from ._progress import Progress
from ._record import Firing, StopRecord

# Then, Times and OnlyFrom are here only because stored configs name them.
__all__ = [
    "TerminationCondition",
    "TerminatedException",
    "AndTerminationCondition",
    "OrTerminationCondition",
    "StopRecord",
    "Firing",
    "Progress",
    "Component",
    "ComponentModel",
]
