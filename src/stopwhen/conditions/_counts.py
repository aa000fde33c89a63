from collections.abc import Sequence

from .. import _validate
from .._kinds import IS_CHAT
from ..base import StopRecord
from ..base._builtin import BuiltIn
from ..messages import Message


class MaxMessageTermination(BuiltIn, module=__package__):
    """Stop after a number of chat messages, the task included.

    With `include_agent_event`, events such as tool calls count too.
    """

    _message_count = 0
    _include_agent_event = False

    def __init__(self, max_messages: int, include_agent_event: bool = False) -> None:
        self._max_messages = _validate.limit("max_messages", max_messages)
        self._include_agent_event = _validate.flag("include_agent_event", include_agent_event)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        count = self._message_count
        for message in messages:
            if IS_CHAT[type(message)] or self._include_agent_event:
                count += 1
        self._message_count = count
        if count < self._max_messages:
            return None
        reason = f"Maximum number of messages {self._max_messages} reached, current message count: {count}"
        return self._stop(reason, limit=self._max_messages, observed=count)

    def _gauge(self) -> tuple[float, float, str]:
        return self._message_count, self._max_messages, "messages"

    def _reached(self) -> bool:
        return self._message_count >= self._max_messages

    def _clear(self) -> None:
        self._message_count = 0
