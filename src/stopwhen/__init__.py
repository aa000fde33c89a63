"""Composable termination conditions for teams of LLM agents."""

from ._warn import StopwhenWarning
from .base import AndTerminationCondition, OrTerminationCondition, StopRecord, TerminatedException, TerminationCondition
from .conditions import (
    ExternalTermination,
    FunctionalTermination,
    FunctionCallTermination,
    HandoffTermination,
    MaxMessageTermination,
    SourceMatchTermination,
    StopMessageTermination,
    TextMentionTermination,
    TextMessageTermination,
    TimeoutTermination,
    TokenUsageTermination,
)
from .supervision import supervise

__all__ = [
    "supervise",
    "TerminationCondition",
    "TerminatedException",
    "AndTerminationCondition",
    "OrTerminationCondition",
    "StopRecord",
    "StopwhenWarning",
    "ExternalTermination",
    "FunctionCallTermination",
    "FunctionalTermination",
    "HandoffTermination",
    "MaxMessageTermination",
    "SourceMatchTermination",
    "StopMessageTermination",
    "TextMentionTermination",
    "TextMessageTermination",
    "TimeoutTermination",
    "TokenUsageTermination",
]
