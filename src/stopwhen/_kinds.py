"""Fast class tests for the checks' hot path: `isinstance` on a pydantic class costs more than a whole rule."""

from ._compat import (
    BaseChatMessage,
    HandoffMessage,
    StopMessage,
    TextMessage,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
)

_MAX_CLASSES = 1024


class _Subclasses(dict[type, bool]):
    """A cache of class tests, in which `table[type(message)]` is `isinstance(message, bases)`."""

    def __init__(self, *bases: type) -> None:
        self._bases = bases

    def __missing__(self, kind: type) -> bool:
        if len(self) >= _MAX_CLASSES:  # programs may create message classes without end
            self.clear()
        answer = self[kind] = issubclass(kind, self._bases)
        return answer


IS_CHAT = _Subclasses(BaseChatMessage)
IS_TEXT = _Subclasses(TextMessage)
IS_STOP = _Subclasses(StopMessage)
IS_HANDOFF = _Subclasses(HandoffMessage)
IS_TOOL_EVENT = _Subclasses(ToolCallRequestEvent, ToolCallExecutionEvent)
