"""Find the agent that owes a team's answer, give it one more turn, and tell a `TeamTool` when there is no answer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from autogen_agentchat.base import Response, TaskResult, Team

from ..._compat import BaseChatMessage, HandoffMessage, Message, TextMessage, ToolCallSummaryMessage
from ..._run._responses import CUT, stopped_subagent
from . import _internals
from ._discovery import discover

#: An agent's seat, after those of the inner teams that it sits in.
Path = Sequence[_internals.Seat]


def is_answer(message: Message) -> bool:
    if isinstance(message, TextMessage):
        return bool(message.content.strip())
    return isinstance(message, BaseChatMessage) and not isinstance(message, ToolCallSummaryMessage | HandoffMessage)


class Workers:
    """Workers are the agents whose turns have ended without an answer, and whom no later turn has answered for."""

    def __init__(self) -> None:
        self.has_begun = False
        self.paths: list[Path] = []

    def begin_turn(self) -> list[Path]:
        """Give the unanswered work that a new turn has heard of. A parallel branch may add more meanwhile."""
        self.has_begun = True
        return self.paths

    def add(self, *paths: Path) -> None:
        """Add one participant's paths, in place of its earlier ones."""
        self.paths = [*(path for path in self.paths if path[0] is not paths[0][0]), *paths]

    def answered(self, heard: Sequence[Path]) -> None:
        self.paths = [path for path in self.paths if not any(path is other for other in heard)]

    def latest(self) -> Path | None:
        """Give the latest worker that can go on from where it was: an agent with a model and a context of its own."""
        for path in reversed(self.paths):
            agent = path[-1].participant
            if not isinstance(agent, Team) and _internals.own_context(agent) is not None and discover([agent]).clients:
                return path
        return None


class LastSeat(_internals.Seat):
    """The last seat holds a wrap-up's extra turn.

    No manager asks for that turn, so neither `max_turns` nor a graph's end is in its way.
    """

    def __init__(self, path: Path, emit: Callable[[Message], None]) -> None:
        vars(self).update(vars(path[-1]))
        self._path, self._emit = path, emit

    async def show(self, message: Message) -> None:
        if not self.can_show(message):
            raise ValueError(f"Message type {type(message)} is not registered.")
        self._emit(message)

    async def pass_on(self, messages: Sequence[Message]) -> None:
        for seat in self._path:
            await seat.pass_on(messages)

    async def hand_in(self, reply: Response | TaskResult) -> None:
        assert isinstance(reply, Response)
        self.clear_inbox()
        await self.pass_on([reply.chat_message])


_stopped: weakref.WeakValueDictionary[int, TaskResult] = weakref.WeakValueDictionary()


def tell_tools_of_stop(result: TaskResult) -> None:
    """Mark a result as stopped, so that a `TeamTool` which shows it says so, and why.

    A team cannot know that it is in a tool, so the text of all such tools is wrapped, for good. Other results pass
    through.
    """
    _stopped[id(result)] = result
    _wrap_text_of_tools()


@functools.cache
def _wrap_text_of_tools() -> None:
    original = _internals.TaskRunnerTool.return_value_as_string

    @functools.wraps(original)
    def as_string(self: Any, value: TaskResult) -> str:
        is_stopped = _stopped.get(id(value)) is value
        return original(self, _told_as_stopped(value, _internals.runner_name(self)) if is_stopped else value)

    _internals.TaskRunnerTool.return_value_as_string = as_string  # type: ignore[method-assign]


def _told_as_stopped(result: TaskResult, name: str) -> TaskResult:
    """Put the stop reason into a result's last message, unless that is an answer.

    A `TeamTool` drops the stop reason, and may show its agent only the last message.
    """
    messages, note = list(result.messages), stopped_subagent(result.stop_reason or "")
    last = messages[-1] if messages else None
    if not isinstance(last, BaseChatMessage) or last.source == "user":
        messages.append(TextMessage(source=name, content=note))
    elif CUT in last.metadata or not is_answer(last):
        messages[-1] = TextMessage(source=last.source, content=f"{last.to_model_text()}\n\n{note}")
    return TaskResult(messages=messages, stop_reason=result.stop_reason)
