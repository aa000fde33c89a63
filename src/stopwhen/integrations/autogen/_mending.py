"""Leave the model context of a cut turn in a shape that providers accept."""

from __future__ import annotations

from collections import deque

from autogen_core import FunctionCall
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage, UserMessage

from ..._compat import BaseChatMessage, FunctionExecutionResult, TextMessage
from ..._context import Variable, new_variable
from ..._run._responses import INTERRUPTED, NOT_RUN
from . import _internals
from ._discovery import Reach

#: Stands in for a call id: code blocks have none.
CODE = "<code>"
_GO_ON = "The run was stopped here. Go on."
#: The verdicts that admitted the running call, which may pass several workbenches on its way to its tool.
_admitted_by: Variable[deque[bool] | None] = new_variable("stopwhen_let_in_by", default=None)


class ToolLog:
    """A tool log holds what is known of one turn's tool calls, by call id."""

    def __init__(self) -> None:
        self.requested: set[str] = set()
        self.started: dict[str, bool] = {}
        #: The calls that got past their workbench, and into the tool itself.
        self.entered: set[str | None] = set()
        #: Results that the agent has not reported yet.
        self.results: dict[str, FunctionExecutionResult] = {}
        #: Whether the hard caps have room for each call. Some providers give several calls one id.
        self.verdicts: dict[str | None, deque[bool]] = {}

    def is_refused(self, call_id: str | None) -> bool:
        """Say whether a tool limit has no room for a call. One that a custom agent makes without its id always runs."""
        verdicts = self.verdicts.get(call_id)
        if not verdicts or _admitted_by.get() is verdicts:
            return False
        if has_room := verdicts.popleft():
            _admitted_by.set(verdicts)
        return not has_room

    def _unfinished(self, call_id: str, *, sees_every_start: bool) -> str:
        return INTERRUPTED if self.started.get(call_id, not sees_every_start) else NOT_RUN

    def _result(self, call: FunctionCall, *, sees_every_start: bool) -> FunctionExecutionResult:
        content = self._unfinished(call.id, sees_every_start=sees_every_start)
        unfinished = FunctionExecutionResult(call_id=call.id, name=call.name, content=content, is_error=True)
        return self.results.get(call.id, unfinished)

    async def answer_open_calls(
        self, context: ChatCompletionContext, reach: Reach, *, is_own: bool
    ) -> list[FunctionExecutionResult]:
        """Give each open tool call in `context` a result, and return those that had to be made up.

        A call that had finished gets its real result. The others get an error that says whether they had started.
        """
        stored = await _internals.stored_messages(context)
        if not stored or not isinstance(last := stored[-1], AssistantMessage):
            return []
        agent = next((agent for agent in reach.agents if _internals.own_context(agent) is context), None)
        # An agent of the user's own may have started a tool in a way that we do not see.
        sees_every_start = _internals.is_stock(agent)
        if isinstance(last.content, str):
            if CODE in self.requested and _internals.runs_code(agent):
                output = self._unfinished(CODE, sees_every_start=sees_every_start)
                await context.add_message(UserMessage(content=output, source=last.source))
        # A helper that this turn did not use may be in the middle of another team's call.
        elif is_own or any(call.id in self.requested for call in last.content):
            results = [self._result(call, sees_every_start=sees_every_start) for call in last.content]
            await context.add_message(FunctionExecutionResultMessage(content=results))
            await prompt_claude_to_go_on(agent, context)
            return [result for result in results if result.call_id not in self.results]
        return []


async def prompt_claude_to_go_on(agent: object, context: ChatCompletionContext) -> None:
    """Add a short user message after a tool's result, if the agent uses Claude's extended thinking.

    Claude goes on from a tool's result only with its signed thinking, which AutoGen does not keep.
    """
    if _internals.thinks_with_claude(agent):
        last = next(reversed(await _internals.stored_messages(context)), None)
        if isinstance(last, FunctionExecutionResultMessage):
            await context.add_message(UserMessage(content=_GO_ON, source="user"))


async def store_cut_reply(agent: object, reply: TextMessage) -> None:
    """Put a reply that was cut into its agent's context, unless the agent got as far as that."""
    if (context := _internals.own_context(agent)) is None:
        return
    last = next(reversed(await _internals.stored_messages(context)), None)
    if isinstance(last, AssistantMessage) and isinstance(last.content, str):
        streamed = reply.content[-len(last.content) :] if last.thought else reply.content  # thinking is streamed too
        if streamed == last.content:
            return
    await context.add_message(AssistantMessage(content=reply.content, source=reply.source))
    # Claude may refuse to go on from a text of its own.
    if _internals.speaks_with_claude(agent) or _internals.thinks_with_claude(agent):
        await context.add_message(UserMessage(content=_GO_ON, source="user"))


async def count_stored(inbox: list[BaseChatMessage], context: ChatCompletionContext) -> int:
    """Count the messages of its inbox that a cut agent has stored, which it does one by one."""
    if not inbox:
        return 0
    given, stored = [one.to_model_message() for one in inbox], await _internals.stored_messages(context)
    if given[-1] in stored:
        return len(inbox)
    return given.index(stored[-1]) + 1 if stored and stored[-1] in given else 0
