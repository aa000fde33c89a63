"""The contract, the composites and the stop record. Mirrors `autogen_agentchat.base`."""

from .._compat import Component, ComponentModel
from ._combinators import OnlyFromTermination as OnlyFromTermination
from ._combinators import ThenTermination as ThenTermination
from ._combinators import TimesTermination as TimesTermination
from ._condition import TerminatedException, TerminationCondition
from ._operators import AndTerminationCondition, OrTerminationCondition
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
