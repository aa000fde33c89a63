"""Put a run's responses and tool results together into the batches that conditions get. Nothing here waits."""

from __future__ import annotations

from .._compat import FunctionCall, FunctionExecutionResult, Message, ToolCallExecutionEvent
from ._responses import Response, tool_result


class TurnBuilder:
    """Collects turns. A turn is one response and its tool results, and is open until each call has a result."""

    def __init__(self) -> None:
        self._open: list[Response] = []
        #: The calls that an earlier run asked for and this one answers, each with its source.
        self._expected: dict[str, tuple[FunctionCall, str]] = {}
        #: Their results, by source. They are judged together, like any others.
        self._earlier_results: dict[str, list[FunctionExecutionResult]] = {}
        #: Events that belong to no response of this run. They join the next batch.
        self._strays: list[Message] = []
        self._answered: set[str] = set()

    @property
    def has_loose_events(self) -> bool:
        return bool(self._strays or self._earlier_results)

    @property
    def unanswered(self) -> list[FunctionCall]:
        """The tool calls that have no result yet."""
        own = [call for response in self._open for call in response.unanswered]
        return own + [call for call, _ in self._expected.values()]

    def open(self, response: Response) -> None:
        self._open.append(response)
        self._answered.clear()

    def expect(self, call_id: str, name: str, source: str) -> None:
        """Note that this run will answer a call that an earlier one asked for. Does nothing for a known call."""
        if call_id not in self._answered and all(call.id != call_id for call in self.unanswered):
            self._expected[call_id] = FunctionCall(call_id, "", name), source

    def hand_off(self, call_id: str | None, target: str) -> None:
        """Note that a call has handed the conversation over, before its result. None stands for any open call."""
        for response in self._open:
            if call_id is None or any(call.id == call_id for call in response.unanswered):
                response.handoff_to = target

    def accept_output(self, call_id: str | None) -> None:
        """Note that a call's arguments are the run's typed answer."""
        for response in self._open:
            response.output = next((call.arguments for call in response.calls if call.id == call_id), response.output)

    def add_result(self, call_id: str, content: str, *, is_error: bool) -> Response | None:
        """Take the result of an unanswered call, and give its response if that ends the turn."""
        for response in self._open:
            for call in response.unanswered:
                if call.id == call_id:
                    self._answered.add(call_id)
                    response.unanswered.remove(call)
                    response.results.append(tool_result(call, content, is_error))
                    if response.unanswered:
                        return None
                    self._open.remove(response)
                    return response
        if call_id in self._expected:
            self._answered.add(call_id)
            call, source = self._expected.pop(call_id)
            self.add_earlier_result(call, source, content, is_error=is_error)
        return None

    def add_earlier_result(self, call: FunctionCall, source: str, content: str, *, is_error: bool) -> None:
        self._earlier_results.setdefault(source, []).append(tool_result(call, content, is_error))

    def take_earlier_results(self) -> list[Message]:
        results, self._earlier_results = self._earlier_results, {}
        return [ToolCallExecutionEvent(source=source, content=own) for source, own in results.items()]

    def add_strays(self, events: list[Message]) -> None:
        self._strays += events

    def take_strays(self) -> list[Message]:
        strays, self._strays = self._strays, []
        return strays

    def give_up_next(self) -> Response | None:
        """End the oldest open turn without its missing results, and give its response."""
        self._expected.clear()
        return self._open.pop(0) if self._open else None
