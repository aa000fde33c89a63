"""One run of a graph of the user's own, as its edges see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END, START
from langgraph.types import Send
from pydantic import ValidationError

from ..._compat import AnyCondition, TextMessage
from ..._run._responses import INTERRUPTED, NOT_RUN
from ..._run._span import Span
from ..._run._state import Kind
from ._internals import Invocation, value_at
from ._messages import STOPPED, failure, last_response, open_calls
from ._replies import ReplyWatcher
from ._run import GraphRun


class EdgeRun(GraphRun):
    """The run behind the edges that share a policy. It starts at the first of them.

    An edge sees its node's messages before they are committed, when they may not have their final ids. So a message is
    known by its content until then, and by its id afterwards.
    """

    after_refusal = INTERRUPTED  # the node may have been running tools
    kind = Kind.EDGE

    def __init__(self, policy: AnyCondition, key: str, *, blocking: bool) -> None:
        super().__init__(policy, key, blocking=blocking)
        #: The step in which each node's edge first let a wrap-up pass.
        self._wrap_up_steps: dict[str, int] = {}
        #: The run's tokens at the latest edge, if that let a note pass.
        self._usage_at_note: object = None
        self._has_skipped_tools = False
        #: The `on_stop` node of the latest edge, and whether the graph has been sent there.
        self.on_stop, self._has_left = END, False
        #: The committed messages so far. Holding them keeps `id()` unique.
        self._known: dict[Hashable, object] = {}
        #: The messages that were reported before they were committed.
        self._uncommitted: Counter[Hashable] = Counter()
        #: The tasks whose messages were reported. A node may have several edges.
        self._tasks: set[str] = set()
        #: The open calls that the hard caps have room for. Several edges may see one.
        self._admitted: set[str | None] = set()
        #: Whether the latest response was asked for after the stop, so that its tools must not run.
        self._responded_after_stop = False
        #: Whether it had stopped at the last message or edge. HTTP may stop it on a response that no edge has seen yet.
        self._had_stopped = False

    async def begin(self, invocation: Invocation) -> None:
        history = invocation.committed(self.key)
        given = [] if invocation.is_resumed else convert_to_messages(invocation.given(self.key))
        if given and invocation.node != START:
            history = history[: _end_of(given[-1], history)]
        self._had_stopped = self.run.stopped and not self.run.state.is_spent
        self._known = {_identity(history, index): message for index, message in enumerate(history)}
        if invocation.is_resumed:
            self._expect_unanswered(convert_to_messages(history))
            return
        if invocation.node == START:
            self._tasks.add(invocation.task)
            # Those that the thread already has replace their namesakes, and never show up as new.
            new = [message for message in given if message.id not in self._known]
            with_ids = list(takewhile(lambda message: message.id, new))
            self._known.update((message.id, message) for message in with_ids)
            self._uncommitted.update(map(_fingerprint, new[len(with_ids) :]))
        await self.add_input(given)

    def watch(self, config: RunnableConfig) -> tuple[RunnableConfig, Callable[[], Sequence[object]]]:
        watcher = ReplyWatcher(self.run)
        return watcher.added_to(config), watcher.kept

    def is_refusal(self, error: Exception) -> bool:
        """Say whether a node's error is the stop's doing, or a last reply that the node cannot parse.

        HTTP has taken such a reply for an answer, so this corrects the record.
        """
        is_in_last_call = self.run.steerer.has_sent_last_call and not self._has_left
        if is_in_last_call and isinstance(error, OutputParserException | ValidationError):
            self.run.steerer.settle(is_answered=False)
            return True
        return super().is_refusal(error)

    def around(self, invocation: Invocation, node: str) -> Span:
        """Give a node's span. While calls are open any node may be running tools, whose model calls are not steered."""
        is_tool = self.run.steerer.may_steer and bool(open_calls(invocation.committed(self.key)))
        return self.run.work(is_tool=is_tool)

    def route_after_refusal(self, invocation: Invocation, node: str) -> str | Send | None:
        if self.run.is_wrapping_up and invocation.is_tool_node(node, self.key) and not self._has_skipped_tools:
            return self._past_tools(node)
        self.run.give_up_answer()
        had_left, self._has_left = self._has_left, True
        return None if had_left or node == self.on_stop else self.on_stop

    def _past_tools(self, node: str) -> Send:
        """Give the route that runs a `ToolNode` with no calls, because only its own edges know the way to the model."""
        self._has_skipped_tools = True
        return Send(node, {self.key: [AIMessage("")]})

    def _expect_unanswered(self, history: Sequence[BaseMessage]) -> None:
        """Expect results for the calls that the graph paused before, as for an approval."""
        response, after = last_response(history)
        if response is not None:
            self.note_invalid_calls(response)
            answered = {message.tool_call_id for message in after if isinstance(message, ToolMessage)}
            self.invalid_calls = {key: name for key, name in self.invalid_calls.items() if key not in answered}
            for call in response.tool_calls:
                if call["id"] not in answered:
                    self.expect(call["id"], call["name"])

    def _after_known(self, messages: Sequence[Any]) -> Sequence[Any]:
        """Give the messages after the last one that is known as committed."""
        start = len(messages)
        while start and _identity(messages, start - 1) not in self._known:
            start -= 1
        return messages[start:]

    async def catch_up(self, messages: Sequence[Any]) -> None:
        new = self._after_known(messages)
        for index, message in enumerate(new, len(messages) - len(new)):
            self._known[_identity(messages, index)] = message
        for message in convert_to_messages(new):
            mark = _fingerprint(message)
            if self._uncommitted[mark]:
                self._uncommitted[mark] -= 1
            else:
                await self._add(message)

    async def may_pass(self, invocation: Invocation, state: object) -> bool:
        """Report the node's messages, and say whether the graph may go on. Open calls may pass, to be answered."""
        if not isinstance(messages := value_at(state, self.key), list):
            raise ValueError(
                f"The state has no list of messages at {self.key!r}, so the policy would see nothing. "
                "Pass their key as `messages_key`."
            )
        await self.join(invocation)
        await self.catch_up(invocation.committed(self.key))
        if invocation.task not in self._tasks:
            self._tasks.add(invocation.task)
            for message in convert_to_messages(self._after_known(messages)):
                self._uncommitted[_fingerprint(message)] += 1
                await self._add(message)
        if self.run.turns.unanswered:
            if not (self._responded_after_stop or self.is_cut() or self.run.steerer.has_sent_last_call):
                return True
        elif await self.run.may_continue() and not self._has_missed_last_call(invocation):
            self._usage_at_note = self.run.meter.usage if self.run.steerer.has_notes else None
            return True
        await self._leave(invocation, messages)
        return False

    def _has_missed_last_call(self, invocation: Invocation) -> bool:
        """Say whether the graph has come full circle without the last call."""
        if not self.run.is_wrapping_up:
            return False
        return self._wrap_up_steps.setdefault(str(invocation.node), invocation.step) != invocation.step

    async def _leave(self, invocation: Invocation, messages: Sequence[Any]) -> None:
        """Answer the open calls as not run, because the graph goes to `on_stop`."""
        self._had_stopped = self._has_left = True
        answers: list[BaseMessage] = [*await self.refuse_unanswered()]
        self.run.give_up_answer()
        if self.owes_notice and self.on_stop == END and (answers or not _ends_with_answer(messages)):
            answers += self.notice()
        self._write(invocation, answers)

    def _write(self, invocation: Invocation, answers: Sequence[BaseMessage]) -> None:
        """Add our own messages to the state, without taking them for the graph's when they are committed."""
        if answers:
            self._uncommitted.update(map(_fingerprint, answers))
            invocation.write(self.key, answers)

    async def within_caps(self, invocation: Invocation, state: object, path: object, route: Any, on_stop: str) -> Any:
        """Give `route` if the hard caps have room for every open call, and otherwise a narrower route or `on_stop`.

        Only a `ToolNode` can be sent some of the calls. Calls that `update_state` adds later pass no edge, so no cap
        refuses them.
        """
        messages = value_at(state, self.key)
        if route == END and self.run.is_wrapping_up:  # it has just given its answer
            await self._leave(invocation, messages)
            return on_stop
        if not self.run.turns.unanswered or route == END:
            return route
        if messages and not isinstance(messages[-1], BaseMessage):  # a plain reducer converts nothing
            messages = convert_to_messages(messages)
        response, _ = last_response(messages)
        calls = [call for call in open_calls(messages) if call["id"] not in self._admitted]
        verdicts = [(call, self.may_start(response, call)) for call in calls]
        refused = [call for call, has_room in verdicts if not has_room]
        self._admitted.update(call["id"] for call, has_room in verdicts if has_room)
        if not refused:
            return route
        admitted = [call for call in open_calls(messages) if all(call is not other for other in refused)]
        if (admitted or self.run.is_wrapping_up) and (node := invocation.tool_node_behind(path, route, self.key)):
            self._write(invocation, answers := not_run(refused))
            await self.add_results(answers)
            # It is checkpointed, so it holds after a pause.
            return Send(node, admitted) if admitted else self._past_tools(node)
        for cap in self.run.parents.tool_caps(refused[0]["name"], (response and response.name) or "assistant"):
            if cap.is_full:
                cap.end("The last response's calls would not all fit, so none was run.")
        await self._leave(invocation, messages)
        return on_stop

    def _check_steering(self) -> None:
        """Warn if the latest model call has not taken the note or the wrap-up that was due at the edge before it."""
        steerer = self.run.steerer
        missed_last_call = bool(self._wrap_up_steps) and self.run.is_wrapping_up and not steerer.has_sent_last_call
        if missed_last_call or (steerer.has_notes and self._usage_at_note == self.run.meter.usage):
            steerer.warn_that_it_cannot("an edge steers only its nodes' calls in HTTP. Use TerminationMiddleware.")
        if missed_last_call:
            self.run.give_up_answer()

    async def _add(self, message: BaseMessage) -> None:
        if isinstance(message, ToolMessage):
            self.invalid_calls.pop(message.tool_call_id, None)
            self.expect(message.tool_call_id, message.name)
            await self.add_results([message])
        elif isinstance(message, AIMessage) and STOPPED not in message.response_metadata:
            self._admitted.clear()
            self._check_steering()
            had_stopped, is_stopped_now = self._had_stopped, self.run.stopped
            if self.run.turns.unanswered:  # the graph went on without answering them
                await self.run.may_continue()
            self._responded_after_stop = had_stopped or (self.run.stopped and not is_stopped_now)
            stop = self.run.last_stop if self._has_left else None
            await self.add_response(message, None)
            if stop is not None and not stop.wrapped_up:  # a later node's message may be taken for a lost last reply
                self.run.steerer.settle(is_answered=False)
        elif isinstance(message, HumanMessage):
            await self.run.add_task(TextMessage(source=message.name or "user", content=str(message.text)))
        self._had_stopped = self.run.stopped


def _ends_with_answer(messages: Sequence[Any]) -> bool:
    return any(isinstance(last, AIMessage) for last in convert_to_messages(messages[-1:]))


def not_run(calls: Sequence[ToolCall]) -> list[ToolMessage]:
    return [failure(NOT_RUN, call["id"], call["name"]) for call in calls]


def _identity(messages: Sequence[Any], index: int) -> Hashable:
    """Identify a committed message. A plain reducer gives no ids, and lets a node append one object many times."""
    return getattr(messages[index], "id", None) or (index, id(messages[index]))


def _fingerprint(message: BaseMessage) -> Hashable:
    """Identify a message that may not have its final id yet."""
    return message.type, str(message.text), getattr(message, "tool_call_id", None)


def _end_of(last_given: BaseMessage, messages: Sequence[Any]) -> int:
    """Find where the input ends in `messages`."""
    for end in range(len(messages), 0, -1):
        (message,) = convert_to_messages(messages[end - 1 : end])
        if message.id == last_given.id if last_given.id else _fingerprint(message) == _fingerprint(last_given):
            return end
    return len(messages)
