"""One run of an agent from `create_agent`.

A stop leaves the agent's loop by rewriting where a step goes next, just before LangGraph commits that step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse, ToolCallRequest
from langchain.agents.structured_output import StructuredOutputError
from langchain_core.messages import AIMessage, ToolCall, ToolMessage, convert_to_messages
from langgraph.types import Command, Send

from ..._compat import AnyCondition
from ..._ledger._calls import Call
from ..._run._interrupt import Interrupted
from ..._run._responses import INTERRUPTED
from ..._run._span import Span
from ..._run._state import Role
from ..._run._streams import is_watched
from ._internals import Invocation, value_at
from ._messages import STOPPED, failure, last_response, latest_results, open_calls, stand_in
from ._replies import ReplyWatcher
from ._run import GraphRun

ToolResult = ToolMessage | Command[Any]
#: The roles of the model calls in other middleware's hooks.
_ROLES = {"before_model": Role.HOOK, "after_model": Role.CHECK, "after_agent": Role.CHECK}


class AgentRun(GraphRun):
    """The run behind the middleware's hooks. It sees responses and tool results, and no other message of the state."""

    def __init__(self, policy: AnyCondition, key: str, *, blocking: bool) -> None:
        super().__init__(policy, key, blocking=blocking)
        #: Results of this step's synchronous tools. They wait for the caller's thread, where plain conditions belong.
        self.from_workers: list[tuple[str, ToolResult]] = []
        #: `after_model` hooks would act on calls that have been answered, for example by asking to approve them.
        self._skips_after_model = False
        #: Whether the messages end with one that callers can read as the answer.
        self._has_last_message = False
        #: Whether this step has refused a `return_direct` tool, which has no way back to the model.
        self._has_refused_direct_tool = False
        #: Whether the hard caps have room for this step's tool calls: by id until a task takes one, and then by task.
        self._room_by_id: dict[str | None, list[bool]] = {}
        self._room_by_task: dict[str, bool] = {}

    async def begin(self, invocation: Invocation) -> None:
        invocation.before_each_commit(lambda: self._end_step(invocation))
        messages = invocation.committed(self.key)
        if not invocation.is_resumed:
            await self.add_input(messages)
        elif invocation.answers_interrupt:
            # A reviewer's rejections reach no tool hook.
            for result in latest_results(messages):
                self.expect(result.tool_call_id, result.name)
            await self.catch_up(messages)

    def _end_step(self, invocation: Invocation) -> None:
        """Report the step's synchronous tools, and turn the graph towards its end or a last call if one is due."""
        self._room_by_id, self._room_by_task = {}, {}
        if self.from_workers:
            self.run.wait(self.catch_up(()))
        if self.run.stopped:
            # A model step answers invalid calls and gives the last message, even if it calls no model.
            target = "model" if self.invalid_calls or self._owes_last_message else invocation.agents_exit
            invocation.divert_agent(target, at_once=self._skips_after_model)
            if target == "model":
                invocation.allow_one_more_step()
        elif self._skips_after_model and self.run.is_wrapping_up:
            invocation.divert_agent(invocation.towards_model(), at_once=True)
        if self._has_refused_direct_tool and self.run.is_ending:
            invocation.go_to("model" if self.run.stopped else invocation.towards_model())
        self._skips_after_model = self._has_refused_direct_tool = False

    def around(self, invocation: Invocation, node: str) -> Span:
        """Give the span of a node. A hook may need a model to prepare a call, or to check its reply."""
        role = _ROLES.get(node.rpartition(".")[2])
        return self.run.work(role, cuttable=self.cuts_hooks and node.endswith(".before_model"))

    def withheld(self, invocation: Invocation, node: str, messages: Sequence[Any]) -> list[AIMessage]:
        response, after = last_response(messages)
        if node == "model" and (response is None or after):  # middleware around ours has lost the step's reply
            return [stand_in()]
        is_check = node == "model" or _ROLES.get(node.rpartition(".")[2]) is Role.CHECK
        if not is_check or response is None or after or response.tool_calls:
            return []
        return [stand_in(id=response.id)] if self.has_responded else []

    def route_after_refusal(self, invocation: Invocation, node: str) -> str | None:
        if node.endswith(".after_agent"):
            return None
        if self.run.is_wrapping_up and node != "model":
            return invocation.towards_model(node)
        # The model's step calls no model now, and clears `structured_response`.
        return invocation.agents_exit if node == "model" else "model"

    async def catch_up(self, messages: Sequence[Any]) -> None:
        while self.from_workers:
            await self.after_tool(*self.from_workers.pop(0))
        if self.run.turns.unanswered:  # other middleware can answer a call in the tool's place
            await self.add_results(latest_results(messages))

    async def may_call_model(self, invocation: Invocation, request: ModelRequest[Any]) -> bool:
        await self.join(invocation)
        await self.catch_up(request.state["messages"])
        return await self.run.may_continue()

    async def was_cut_off(self, error: Exception, watcher: ReplyWatcher) -> bool:
        """Say whether a model call's error is the stop's doing. A reply that a cap has shortened may fail to parse."""
        if isinstance(error, StructuredOutputError) and watcher.was_cut_short:
            await self.run.may_call_model()
        elif not isinstance(error, Interrupted):
            return False
        self.run.give_up_answer()
        return self.run.stopped

    def no_response(self, kept: Sequence[AIMessage] = ()) -> ModelResponse[Any]:
        """Stand in for the response to a refused or cut call.

        What is `kept` of a reply passes the `after_model` hooks, which may be guardrails. The caller keeps nothing if a
        `wrap_model_call` is listed after ours, because that has not seen the text.
        """
        self._skips_after_model, self.invalid_calls = not kept, {}
        # A hook checks the last message, so nothing follows a cut text but for a parent, which reads only that.
        last = self.notice(kept) or ([stand_in()] if self._owes_last_message and not kept else [])
        self._has_last_message = self.run.stopped
        return ModelResponse(result=[*kept, *last])

    @property
    def _owes_last_message(self) -> bool:
        """Whether the run has stopped without an AI message at its end, which is where callers read the answer."""
        return self.run.last_stop is not None and not self._has_last_message

    async def after_model(
        self, request: ModelRequest[Any], response: ModelResponse[Any], call: Call | None
    ) -> ModelResponse[Any]:
        """Report a response, settle a wrap-up that it answers, and refuse its tool calls if none may run."""
        is_typed = response.structured_response is not None
        for message in response.result:
            if isinstance(message, AIMessage) and STOPPED not in message.response_metadata:
                await self.add_response(message, call)
            elif isinstance(message, ToolMessage) and is_typed:
                self.run.accept_output(message.tool_call_id)
        # LangChain answers a call of the `response_format` tool itself, and does not mark a failure as one.
        await self.add_results(response.result, failed=not is_typed)
        reply, _ = last_response(response.result)
        is_last = self.run.steerer.is_last(call)
        self.run.begin_checks()  # those of middleware that is listed before ours
        self._has_last_message = is_typed or (reply is not None and not (reply.tool_calls or self.invalid_calls))
        if is_last and (request.response_format is not None or reply is None or STOPPED in reply.response_metadata):
            self.run.steerer.settle(is_answered=is_typed)
        elif is_typed or (reply is not None and not reply.tool_calls):
            self.run.give_up_answer()  # it has just given one
        if self.run.turns.unanswered and (self.is_cut() or self.run.state.is_urgent or (is_last and not is_typed)):
            # Answered here, so that an interrupt and its resumption cannot run them after all.
            self._skips_after_model = True
            return ModelResponse([*response.result, *await self.refuse_unanswered()], response.structured_response)
        return response

    async def before_tool(self, invocation: Invocation, request: ToolCallRequest) -> str:
        """Expect a tool call's result, and give the call's id."""
        await self.join(invocation)
        self.expect(request.tool_call["id"], request.tool_call["name"])
        if is_watched(self.run):  # for a subagent without a policy. The tool gets this very config.
            request.runtime.config.update(ReplyWatcher(self.run).added_to(request.runtime.config))
        return request.tool_call["id"] or ""

    async def may_call_tool(self, invocation: Invocation, call: ToolCall) -> bool:
        """Say whether a synchronous tool may start. Its span cannot be cut, so that does not look for a cut itself."""
        return not (self.is_cut() or self.run.state.is_urgent) and self.has_room_for(invocation, call)

    def has_room_for(self, invocation: Invocation, call: ToolCall) -> bool:
        """Say whether the hard caps let a call run. A step's first task asks for all, in the response's order."""
        if invocation.task not in self._room_by_task:
            response, _ = last_response(messages := invocation.committed(self.key))
            if not self._room_by_task:
                # Calls that finished before a pause have no result in the state yet.
                waiting = {*(one.id for one in self.run.turns.unanswered), *self.left_open}
                for one in open_calls(messages):
                    if (one["id"] or "") in waiting:
                        self._room_by_id.setdefault(one["id"], []).append(self.may_start(response, one))
            given = self._room_by_id.get(call["id"])
            self._room_by_task[invocation.task] = given.pop(0) if given else self.may_start(response, call)
        return self._room_by_task[invocation.task]

    def refuse(self, invocation: Invocation, request: ToolCallRequest) -> ToolMessage:
        """Give the error result of a call that was refused or cut."""
        call_id, task = request.tool_call["id"] or "", request.runtime.execution_info
        self._has_refused_direct_tool |= bool(getattr(request.tool, "return_direct", False))
        # A tool that has run as far as its `interrupt()` may have taken effect.
        result = INTERRUPTED if task and invocation.was_paused(task.task_id) else self.run.unfinished_result(call_id)
        return failure(result, call_id, request.tool_call["name"])

    async def after_tool(self, call_id: str, result: object) -> None:
        """Report a tool's result, which may be inside a `Command`. A command to the parent graph is a handoff."""
        messages: list[Any] = []
        for part in result if isinstance(result, list) else [result]:
            if isinstance(part, Command):
                update = value_at(part.update, "messages")
                messages += convert_to_messages(update) if isinstance(update, list) else [update]
                targets = [part.goto] if isinstance(part.goto, str | Send) else part.goto
                if part.graph == Command.PARENT and targets:
                    target = targets[0].node if isinstance(targets[0], Send) else str(targets[0])
                    self.run.turns.hand_off(call_id, target)
            else:
                messages.append(part)
        # A command may carry the whole history, in which an id can recur.
        own = [message for message in messages if getattr(message, "tool_call_id", None) == call_id]
        await self.add_results(own[-1:])
