"""The contract, the composites and the stop record. Mirrors `autogen_agentchat.base`."""

from ._compat import AnyCondition, Component, ComponentModel
from ._policy._actions import NudgeTermination as NudgeTermination
from ._policy._actions import WrapUpTermination as WrapUpTermination
from ._policy._chunks import Chunk
from ._policy._combinators import OnlyFromTermination as OnlyFromTermination
from ._policy._combinators import ThenTermination as ThenTermination
from ._policy._combinators import TimesTermination as TimesTermination
from ._policy._composite import AndTerminationCondition, OrTerminationCondition
from ._policy._condition import TerminationCondition
from ._policy._confirming import ConfirmedTermination as ConfirmedTermination
from ._policy._progress import Progress
from ._policy._record import Firing, Reason, StopRecord
from ._policy._styles import TerminatedException
from ._policy._traits import Traits

# The composites that methods build are here only because configs name them.
__all__ = [
    "TerminationCondition",
    "AnyCondition",
    "TerminatedException",
    "AndTerminationCondition",
    "OrTerminationCondition",
    "Reason",
    "Traits",
    "StopRecord",
    "Firing",
    "Progress",
    "Chunk",
    "Component",
    "ComponentModel",
]
