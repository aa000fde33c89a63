"""Put responses and tool results together into the turns that an integration would have reported."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from pydantic import TypeAdapter

from .._compat import FunctionCall, Message, RequestUsage, TextMessage
from .._run._responses import Response, tool_result

_as_time = TypeAdapter(datetime).validate_python


class Turns:
    def __init__(self, *, has_begun: bool = False) -> None:
        self.messages: list[Message] = []
        self.places: list[int] = []
        #: Of the record that is being read.
        self.place = 0
        self.time: object = None
        self.is_dated = True
        #: The framework's name for the run that is being read, and the messages with which later runs begin.
        self.run_id: object = None
        self.starts: list[int] = []
        #: The place of the first user message that follows an answer, where no `run_id` says what it belongs to.
        self.follow_up: int | None = None
        #: The place of the first tool result that answers no call.
        self.stray_result: int | None = None
        self._has_begun = has_begun
        self._lone_result: str | None = None
        self._response: Response | None = None
        #: The latest record that belongs to it.
        self._latest: tuple[int, object] = (0, None)

    def _add(self, messages: Sequence[Message], place: int, time: object) -> None:
        for message in messages:
            self.is_dated &= time is not None and hasattr(message, "created_at")
            self.messages.append(
                message.model_copy(update={"created_at": _as_time(time)}) if self.is_dated else message
            )
            self.places.append(place)

    def begin_run(self, run_id: object) -> None:
        self.end_response()
        self.run_id = run_id
        self.starts.append(len(self.messages))

    def add_task(self, text: str, name: str | None = None) -> None:
        """Add a message of the role `user`. After the task, one with a name is another agent's, as in a group chat."""
        if name and name != "user" and self._has_begun:
            self.add_response(text, source=name)
            return
        if self._response and self.run_id is None and self.follow_up is None:
            self.follow_up = self.place
        self.end_response()
        self._add([TextMessage(source="user", content=text)], self.place, self.time)
        self._has_begun = True

    def add_response(
        self,
        text: str,
        calls: Sequence[FunctionCall] = (),
        *,
        thought: str = "",
        usage: RequestUsage | None = None,
        model: str | None = None,
        source: str | None = None,
        goes_on: bool = False,
    ) -> None:
        """One that `goes_on` is an item of the response before it, unless that has had a result."""
        earlier, self._has_begun = self._response, True
        if not (goes_on and earlier is not None and not earlier.results):
            self.end_response()
            earlier = self._response = Response(source or "assistant", "", [], usage, model, "", None)
        earlier.text, earlier.thought = earlier.text + text, (earlier.thought or "") + thought
        earlier.calls, self._latest = [*earlier.calls, *calls], (self.place, self.time)

    def add_result(
        self, call_id: str | None, name: str | None, text: str, *, is_error: bool = False, is_output: bool = False
    ) -> None:
        """Add a tool's result. With `is_output`, its call was accepted as the run's typed answer.

        One without an id answers the first open call of its name, or else the first of all.
        """
        if self._response is None:  # its call is in a part of the history that was not saved
            self._lone_result = text
            return
        response = self._response
        if not response.events:
            self._add(response.opening(), *self._latest)
        named = [call for call in response.unanswered if call.name == name] or response.unanswered
        call = next(
            (call for call in (response.unanswered if call_id else named) if call_id in (None, "", call.id)), None
        )
        if call is None and self.stray_result is None:
            self.stray_result = self.place
        if call is not None:
            response.unanswered.remove(call)
            response.output = call.arguments if is_output else response.output
            response.results.append(tool_result(call, text, is_error))
            self._latest = self.place, self.time

    def end_response(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            if not response.events:
                self._add(response.opening(), *self._latest)
            if response.calls:
                self._add(response.ending(), *self._latest)

    def take_finished(self) -> list[Message]:
        """Give the messages of the turns that are over, and forget them. One with tool calls ends at their results."""
        response = self._response
        if response is not None and (not response.calls or (response.events and not response.unanswered)):
            self.end_response()
        count = len(self.messages) - len(self._response.events if self._response else ())
        finished, self.messages, self.places = self.messages[:count], self.messages[count:], self.places[count:]
        lone_result, self._lone_result = self._lone_result, None
        if lone_result is not None and not (finished or self._response):  # all that shows of a handoff without words
            return [TextMessage(source="assistant", content=lone_result)]
        return finished
