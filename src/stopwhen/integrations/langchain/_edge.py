"""The conditional edge for a graph of the user's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import END, START
from langgraph.types import Send
from pydantic import ValidationError

from ..._compat import AnyCondition, TextMessage
from ..._run._coverage import warn_of_idle_conditions
from ..._run._driven import DrivenRun
from ..._run._responses import INTERRUPTED, NOT_RUN
from ..._run._span import Span, finders
from ..._run._state import Kind
from ..._validate import condition as checked
from ...conditions import HandoffTermination
from ._internals import EDGES, RUNS, Invocation, as_router, attached_here, is_state_update, value_at, write
from ._replies import ReplyWatcher
from ._run import STOPPED, GraphRun, last_response, open_calls


def unless_stopped(
    policy: AnyCondition,
    then: str | Callable[..., Any] | Runnable[Any, Any],
    *,
    on_stop: str = END,
    messages_key: str = "messages",
) -> Runnable[Any, Any]:
    """Give a path for `add_conditional_edges`: to `on_stop` once `policy` has fired, or else to `then`.

    `then` is a node's name or a routing function. A graph's edges that have the same policy object share one run.
    """
    checked("policy", policy)
    if not ((isinstance(then, str) and then) or callable(then) or isinstance(then, Runnable)):
        raise TypeError(f"then must be a node's name or a routing function, got {then!r}. Pass one, such as 'model'.")
    if not isinstance(on_stop, str) or not on_stop:
        raise TypeError(f"on_stop must be a node's name, got {on_stop!r}. Leave it out to end the graph.")
    if not isinstance(messages_key, str) or not messages_key:
        raise TypeError(f"messages_key must be a key of the state, got {messages_key!r}. Pass one, such as 'messages'.")
    RUNS.require()
    EDGES.require()
    warn_of_idle_conditions(policy, "a graph of your own", HandoffTermination)
    if _edge_runs not in finders:
        finders.append(_edge_runs)
    return _Edge(policy, then if isinstance(then, str) else as_router(then), on_stop, messages_key)


class _Edge(Runnable[Any, Any]):
    name = "unless_stopped"

    def __init__(self, policy: AnyCondition, then: str | Runnable[Any, Any], on_stop: str, key: str) -> None:
        self._policy, self._then, self._on_stop, self._key = policy, then, on_stop, key

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if is_state_update(config or {}):
            return self._on_stop if self._ends_update(input, config or {}) else self._route(input, config)
        edges = self._run(invocation := Invocation(config or {}), blocking=True)
        if not edges.run.wait(edges.may_pass(invocation, input)):
            return self._on_stop
        return edges.run.wait(edges.within_caps(invocation, input, self, self._route(input, config), self._on_stop))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if is_state_update(config or {}):
            return self._on_stop if self._ends_update(input, config or {}) else await self._aroute(input, config)
        edges = self._run(invocation := Invocation(config or {}), blocking=False)
        if not await edges.may_pass(invocation, input):
            return self._on_stop
        return await edges.within_caps(invocation, input, self, await self._aroute(input, config), self._on_stop)

    def _route(self, state: Any, config: RunnableConfig | None) -> Any:
        return self._then if isinstance(self._then, str) else self._then.invoke(state, config)

    async def _aroute(self, state: Any, config: RunnableConfig | None) -> Any:
        return self._then if isinstance(self._then, str) else await self._then.ainvoke(state, config)

    def _ends_update(self, state: Any, config: RunnableConfig) -> bool:
        """Refuse the open calls after an `update_state` that has dropped a hard cap's choice, and say whether
        it had.
        """
        if not isinstance(messages := value_at(state, self._key), list):
            return False
        is_capped = any(isinstance(one, ToolMessage) and one.content == NOT_RUN for one in last_response(messages)[1])
        if answers := _not_run(open_calls(messages)) if is_capped else []:
            write(config, self._key, answers)
        return bool(answers)

    def _run(self, invocation: Invocation, *, blocking: bool) -> _EdgeRun:
        edges = _EdgeRun.of(invocation, (id(self._policy), self._key), self._policy, self._key, blocking=blocking)
        edges.on_stop = self._on_stop
        return edges


class _EdgeRun(GraphRun):
    """An edge sees its node's messages before they are committed, when they may not have their final ids."""

    after_refusal = INTERRUPTED  # the node may have been running tools
    kind = Kind.EDGE

    def __init__(self, policy: AnyCondition, key: str, *, blocking: bool) -> None:
        super().__init__(policy, key, blocking=blocking)
        #: The step in which each node's edge first let a wrap-up pass.
        self._passed_owing: dict[str, int] = {}
        #: The run's tokens at the latest edge, if that let a note pass.
        self._usage_at_note: object = None
        self._has_skipped_tools = False
        #: That of the latest edge, and whether the graph has been sent there.
        self.on_stop, self._has_left = END, False
        #: The committed messages so far. Holding them keeps `id()` unique.
        self._known: dict[Hashable, object] = {}
        #: The messages that were reported before they were committed.
        self._early: Counter[Hashable] = Counter()
        self._tasks: set[str] = set()
        #: The open calls that the hard caps have room for. Several edges may see one.
        self._admitted: set[str | None] = set()
        self._responded_after_stop = False
        #: As of the last message or edge. The HTTP layer may stop the run on a response that no edge has seen yet.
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
            self._early.update(map(_mark, new[len(with_ids) :]))
        await self.add_input(given)

    def watch(self, config: RunnableConfig) -> tuple[RunnableConfig, Callable[[], Sequence[object]]]:
        watcher = ReplyWatcher(self.run)
        return watcher.added_to(config), watcher.kept

    def is_refusal(self, error: Exception) -> bool:
        """Also take a last reply that its node cannot parse for a refusal. HTTP has taken it for an answer."""
        is_in_last_call = self.run.steerer.has_sent_last_call and not self._has_left
        if is_in_last_call and isinstance(error, OutputParserException | ValidationError):
            self.run.steerer.settle(is_answered=False)
            return True
        return super().is_refusal(error)

    def around(self, invocation: Invocation, node: str) -> Span:
        """Give a node's span. While calls are open any node may be running tools, whose model calls are not steered."""
        is_tool = self.run.steerer.may_steer and bool(open_calls(invocation.committed(self.key)))
        return self.run.work(is_tool=is_tool)

    def way_out(self, invocation: Invocation, node: str) -> str | Send | None:
        if self.run.is_wrapping_up and invocation.is_tool_node(node, self.key) and not self._has_skipped_tools:
            return self._past_tools(node)
        self.run.give_up_answer()
        had_left, self._has_left = self._has_left, True
        return None if had_left or node == self.on_stop else self.on_stop

    def _past_tools(self, node: str) -> Send:
        """Run a `ToolNode` with no calls. Only its own edges know the way to the model."""
        self._has_skipped_tools = True
        return Send(node, {self.key: [AIMessage("")]})

    def _expect_unanswered(self, history: Sequence[BaseMessage]) -> None:
        """Expect results for the calls that the graph paused before, as for an approval."""
        response, after = last_response(history)
        if response is not None:
            self.note_invalid_calls(response)
            answered = {message.tool_call_id for message in after if isinstance(message, ToolMessage)}
            self.invalid = {key: name for key, name in self.invalid.items() if key not in answered}
            for call in response.tool_calls:
                if call["id"] not in answered:
                    self.expect(call["id"], call["name"])

    def _unknown(self, messages: Sequence[Any]) -> Sequence[Any]:
        start = len(messages)
        while start and _identity(messages, start - 1) not in self._known:
            start -= 1
        return messages[start:]

    async def catch_up(self, messages: Sequence[Any]) -> None:
        new = self._unknown(messages)
        for index, message in enumerate(new, len(messages) - len(new)):
            self._known[_identity(messages, index)] = message
        for message in convert_to_messages(new):
            mark = _mark(message)
            if self._early[mark]:
                self._early[mark] -= 1
            else:
                await self._add(message)

    async def may_pass(self, invocation: Invocation, state: object) -> bool:
        if not isinstance(messages := value_at(state, self.key), list):
            raise ValueError(
                f"The state has no list of messages at {self.key!r}, so the policy would see nothing. "
                "Pass their key as `messages_key`."
            )
        await self.join(invocation)
        await self.catch_up(invocation.committed(self.key))
        if invocation.task not in self._tasks:
            self._tasks.add(invocation.task)
            for message in convert_to_messages(self._unknown(messages)):
                self._early[_mark(message)] += 1
                await self._add(message)
        if self.run.turns.unanswered:
            if not (self._responded_after_stop or self.is_cut() or self.run.steerer.has_sent_last_call):
                return True
        elif await self.run.may_continue() and not self._waits_in_vain(invocation):
            self._usage_at_note = self.run.meter.usage if self.run.steerer.has_notes else None
            return True
        await self._leave(invocation, messages)
        return False

    def _waits_in_vain(self, invocation: Invocation) -> bool:
        """Say whether the graph has come full circle without the last call."""
        if not self.run.is_wrapping_up:
            return False
        return self._passed_owing.setdefault(str(invocation.node), invocation.step) != invocation.step

    async def _leave(self, invocation: Invocation, messages: Sequence[Any]) -> None:
        self._had_stopped = self._has_left = True
        answers: list[BaseMessage] = [*await self.refuse_unanswered()]
        self.run.give_up_answer()
        if self.owes_notice and self.on_stop == END and (answers or not _ends_with_answer(messages)):
            answers += self.notice()
        self._write(invocation, answers)

    def _write(self, invocation: Invocation, answers: Sequence[BaseMessage]) -> None:
        if answers:
            self._early.update(map(_mark, answers))
            invocation.write(self.key, answers)

    async def within_caps(self, invocation: Invocation, state: object, path: object, route: Any, on_stop: str) -> Any:
        """Give `route` if the hard caps have room for every open call. Only a `ToolNode` can be given some of them."""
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
            self._write(invocation, answers := _not_run(refused))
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
        missed_last_call = (
            bool(self._passed_owing) and self.run.is_wrapping_up and not self.run.steerer.has_sent_last_call
        )
        if missed_last_call or (self.run.steerer.has_notes and self._usage_at_note == self.run.meter.usage):
            self.run.steerer.warn_that_it_cannot(
                "an edge steers only its nodes' calls in HTTP. Use TerminationMiddleware."
            )
        if missed_last_call:
            self.run.give_up_answer()

    async def _add(self, message: BaseMessage) -> None:
        if isinstance(message, ToolMessage):
            self.invalid.pop(message.tool_call_id, None)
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


def _edge_runs() -> Iterator[DrivenRun]:
    """Yield the runs of the graphs whose nodes the running code is in. An edge has no hook around a node."""
    return (found.run for found in attached_here() if isinstance(found, _EdgeRun))


def _ends_with_answer(messages: Sequence[Any]) -> bool:
    return any(isinstance(last, AIMessage) for last in convert_to_messages(messages[-1:]))


def _not_run(calls: Sequence[ToolCall]) -> list[ToolMessage]:
    return [ToolMessage(NOT_RUN, tool_call_id=call["id"] or "", name=call["name"], status="error") for call in calls]


def _identity(messages: Sequence[Any], index: int) -> Hashable:
    # A plain reducer gives no ids, and lets a node append one object many times.
    return getattr(messages[index], "id", None) or (index, id(messages[index]))


def _mark(message: BaseMessage) -> Hashable:
    return message.type, str(message.text), getattr(message, "tool_call_id", None)


def _end_of(last_given: BaseMessage, messages: Sequence[Any]) -> int:
    """Find where the input ends in `messages`."""
    for end in range(len(messages), 0, -1):
        (message,) = convert_to_messages(messages[end - 1 : end])
        if message.id == last_given.id if last_given.id else _mark(message) == _mark(last_given):
            return end
    return len(messages)
