"""The built-in conditions. Mirrors `autogen_agentchat.conditions`."""

from ..base._operators import AndTermination, OrTermination
from ._counts import MaxMessageTermination
from ._external import ExternalTermination
from ._flow import HandoffTermination, SourceMatchTermination, StopMessageTermination, TextMessageTermination
from ._functional import FunctionalTermination
from ._spend import TokenUsageTermination
from ._text import TextMentionTermination
from ._time import TimeoutTermination
from ._tools import FunctionCallTermination

__all__ = [
    "AndTermination",
    "ExternalTermination",
    "FunctionCallTermination",
    "FunctionalTermination",
    "HandoffTermination",
    "MaxMessageTermination",
    "OrTermination",
    "SourceMatchTermination",
    "StopMessageTermination",
    "TextMentionTermination",
    "TextMessageTermination",
    "TimeoutTermination",
    "TokenUsageTermination",
]
