"""The built-in conditions. Mirrors `autogen_agentchat.conditions`."""

from .._ledger._account import Account, Budget, BudgetStatus
from .._policy import _actions as _actions  # registers wrap_up, nudge and notify
from .._policy._combinators import QuorumTermination
from .._policy._composite import AndTermination, OrTermination
from ._budget import BudgetTermination
from ._counts import MaxMessageTermination
from ._external import ExternalTermination
from ._flow import HandoffTermination, SourceMatchTermination, StopMessageTermination, TextMessageTermination
from ._functional import FunctionalTermination
from ._idle import IdleTermination
from ._keywords import ConsensusTermination, KeywordTermination
from ._spend import CostTermination, TokenUsageTermination
from ._text import RegexTermination, TextMentionTermination
from ._time import TimeoutTermination
from ._tools import FunctionCallTermination, MaxToolCallTermination, ToolErrorTermination
from .loops import LoopTermination

__all__ = [
    "Account",
    "AndTermination",
    "Budget",
    "BudgetStatus",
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
    "OrTermination",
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
