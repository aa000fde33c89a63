from collections.abc import Sequence
from dataclasses import dataclass

from .. import _validate
from .._compat import Message
from .._kinds import IS_CHAT
from .._policy._builtin import BuiltIn, fired, in_state
from .._policy._record import StopRecord


@dataclass
class _Count:
    messages: int = 0


class MaxMessageTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop after a number of chat messages, the task included.

    With `include_agent_event`, events such as tool calls count too.
    """

    _stopwhen_state: _Count
    _message_count = in_state("messages")
    _include_agent_event = False

    def __init__(self, max_messages: float, include_agent_event: bool = False) -> None:
        self._max_messages = _validate.limit("max_messages", max_messages)
        self._include_agent_event = _validate.flag("include_agent_event", include_agent_event)

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        state = self._stopwhen_state
        count = state.messages
        for message in messages:
            if IS_CHAT[type(message)] or self._include_agent_event:
                count += 1
        state.messages = count
        if count < self._max_messages:
            return None
        reason = f"Maximum number of messages {self._max_messages} reached, current message count: {count}"
        return fired(self, reason, limit=self._max_messages, observed=count)

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        return self._stopwhen_state.messages, self._max_messages, "messages"

    def _stopwhen_reached(self) -> bool:
        return self._stopwhen_state.messages >= self._max_messages
