"""Composable termination conditions for teams of LLM agents."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import messages as messages
from ._warn import StopwhenWarning
from .base import AndTerminationCondition, OrTerminationCondition, StopRecord, TerminatedException, TerminationCondition
from .conditions import (
    Budget,
    BudgetTermination,
    ConsensusTermination,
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

#: The names beyond the core, by their modules. Each is imported when it is first used, so the core loads none of them.
_LATER = {
    "BlockHandle": "._http._stop_when",
    "Interrupted": "._run._interrupt",
    "Run": "._run._own_loop",
    "RunHandle": "._run._handle",
    "Usage": "._ledger._totals",
    "as_predicate": "._replay._predicate",
    "parse_policy": "._parsing",
    "stop_when": "._http._stop_when",
    "supervise": ".supervision",
}

if TYPE_CHECKING:
    from . import supervision as supervision
    from ._http._stop_when import BlockHandle, stop_when
    from ._ledger._totals import Usage
    from ._parsing import parse_policy
    from ._replay._predicate import as_predicate
    from ._run._handle import RunHandle
    from ._run._interrupt import Interrupted
    from ._run._own_loop import Run
    from .supervision import supervise
else:

    def __getattr__(name):
        if name == "supervision":
            return import_module(".supervision", __name__)
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_LATER[name], __name__), name)
        return value

    def __dir__():
        return sorted({*globals(), *_LATER})


__all__ = [
    "supervise",
    "as_predicate",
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
    "ConsensusTermination",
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
