"""Composable termination conditions for teams of LLM agents."""

from . import messages as messages
from ._ledger._totals import Usage
from ._parsing import parse_policy
from ._run._handle import RunHandle
from ._run._interrupt import Interrupted
from ._run._own_loop import Run
from ._warn import StopwhenWarning
from ._wire._stop_when import BlockHandle, stop_when
from .base import AndTerminationCondition, OrTerminationCondition, StopRecord, TerminatedException, TerminationCondition
from .conditions import (
    Budget,
    BudgetTermination,
    CostTermination,
    ExternalTermination,
    FunctionalTermination,
    FunctionCallTermination,
    HandoffTermination,
    IdleTermination,
    KeywordTermination,
    LoopTermination,
    MaxMessageTermination,
    MaxToolCallTermination,
    QuorumTermination,
    RegexTermination,
    SourceMatchTermination,
    StopMessageTermination,
    TextMentionTermination,
    TextMessageTermination,
    TimeoutTermination,
    TokenUsageTermination,
    ToolErrorTermination,
)
from .supervision import supervise

__all__ = [
    "supervise",
    "stop_when",
    "parse_policy",
    "BlockHandle",
    "Usage",
    "Run",
    "RunHandle",
    "Interrupted",
    "TerminationCondition",
    "TerminatedException",
    "AndTerminationCondition",
    "OrTerminationCondition",
    "StopRecord",
    "StopwhenWarning",
    "Budget",
    "BudgetTermination",
    "CostTermination",
    "ExternalTermination",
    "FunctionCallTermination",
    "FunctionalTermination",
    "HandoffTermination",
    "IdleTermination",
    "KeywordTermination",
    "LoopTermination",
    "MaxMessageTermination",
    "MaxToolCallTermination",
    "QuorumTermination",
    "RegexTermination",
    "SourceMatchTermination",
    "StopMessageTermination",
    "TextMentionTermination",
    "TextMessageTermination",
    "TimeoutTermination",
    "TokenUsageTermination",
    "ToolErrorTermination",
]
