"""The limit on messages."""

from collections.abc import Sequence
from dataclasses import replace

from .. import _validate
from .._compat import Message
from .._kinds import IS_CHAT
from .._policy._builtin import BuiltIn
from .._policy._progress import Progress
from .._policy._record import Answer, Reason
from .._policy._reset import Done


class MaxMessageTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop after a number of chat messages, the task included.

    With `include_agent_event`, events such as tool calls count too.
    """

    _include_agent_event = False

    def __init__(self, max_messages: float, include_agent_event: bool = False) -> None:
        self._max_messages = _validate.limit("max_messages", max_messages)
        self._include_agent_event = _validate.flag("include_agent_event", include_agent_event)
        self._message_count = 0

    def check(self, messages: Sequence[Message]) -> Answer:
        for message in messages:
            if IS_CHAT[type(message)] or self._include_agent_event:
                self._message_count += 1
        if self._message_count < self._max_messages:
            return None
        return Reason(
            f"Maximum number of messages {self._max_messages} reached, current message count: {self._message_count}",
            limit=self._max_messages,
            observed=self._message_count,
        )

    def reset(self) -> Done:
        self._message_count = 0

    @property
    def terminated(self) -> bool:
        """Whether the limit is reached. As in AutoGen, a limit of 0 is so from the start."""
        return self._message_count >= self._max_messages

    def progress(self) -> Progress:
        return replace(super().progress(), used=self._message_count, limit=self._max_messages, unit="messages")

    def save_state(self) -> dict[str, int]:
        return {"messages": self._message_count}

    def load_state(self, state: dict[str, int]) -> None:
        self._message_count = state["messages"]
