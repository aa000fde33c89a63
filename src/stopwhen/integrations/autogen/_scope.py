"""Whose work the running code is. Context variables carry that into every task that the work starts."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from autogen_core.models import CreateResult

from ..._compat import Message
from ..._run._responses import usage_event
from ._mending import ToolLog
from ._usage import Unreported

if TYPE_CHECKING:
    from ._team_run import TeamRun

current: ContextVar[Scope | None] = ContextVar("stopwhen_scope", default=None)
#: The agent behind an AgentTool, while it works within another agent's turn.
acting_agent: ContextVar[str | None] = ContextVar("stopwhen_acting_agent", default=None)
#: The tool calls that the running code is part of.
_enclosing_calls: ContextVar[tuple[object, ...]] = ContextVar("stopwhen_enclosing_calls", default=())


#: A custom condition's `check_again()` reaches its run through the event loop: a wake-up, a timer, a task.
_LOOP_STEPS_OF_AN_ALARM = 5


def current_scope() -> Scope | None:
    scope = current.get()
    if scope is None or not scope.run.over or asyncio.current_task() in scope.run.stragglers:
        return scope
    return next(scope.live(), None)  # a long-lived task has outlived the run that started it


class Scope:
    """The manager's work in one run. A `Turn` extends it."""

    def __init__(self, run: TeamRun, name: str) -> None:
        self.run = run
        self.name = name
        self.is_cut = False
        self.unreported = Unreported()
        self.inner_runs: set[TeamRun] = set()
        self.makes_model_calls = False
        self.ran_inner_team = False
        self.tools = ToolLog()
        #: While a model's response is on its way to the agent's context and stream.
        self.storing: asyncio.Future[None] | None = None
        self._in_flight: set[object] = set()
        self._waiting_for_quiet: list[asyncio.Event] = []
        #: This scope, then the turn that its team runs in, and so on outwards.
        self.chain: tuple[Scope, ...] = (self, *(run.parent.live() if run.parent else ()))

    def live(self, *, outer_only: bool = False) -> Iterator[Scope]:
        """The chain, without the runs that this work has outlived."""
        return (scope for scope in self.chain[outer_only:] if not scope.run.over)

    def cut(self) -> None:
        self.is_cut = True
        for inner in list(self.inner_runs):
            inner.cut()

    def cuttable(self) -> AbstractContextManager[Any]:
        """The current task is cancelled if this scope is cut during the block."""
        return self.run.cuttable()

    def _supervising(self) -> Iterator[Scope]:
        return (scope for scope in self.live() if scope.run.policy is not None)

    def _is_stopping(self) -> bool:
        return self.run.stopping

    def response_stored(self) -> None:
        if self.storing is not None:
            self.storing.set_result(None)
            self.storing = None

    def refuse_if_cut(self) -> None:
        if self.is_cut:
            raise asyncio.CancelledError

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """A model or tool call, which a gentle stop lets finish."""
        call, enclosing = object(), _enclosing_calls.get()
        for scope in self.chain:
            scope._in_flight.add(call)
        _enclosing_calls.set((*enclosing, call))
        try:
            yield
        finally:
            _enclosing_calls.set(enclosing)
            self._land([call])

    def _land(self, calls: Iterable[object]) -> None:
        for scope in self.chain:
            scope._in_flight.difference_update(calls)
            while scope._waiting_for_quiet and not scope._in_flight:
                scope._waiting_for_quiet.pop().set()

    async def refuse_if_stopping(self) -> None:
        """Start nothing new in a run that is stopping: cut the turn, once its other calls have finished."""
        for scope in reversed(list(self.live())):
            if scope.is_cut or scope._is_stopping():
                self._land(_enclosing_calls.get())
                if scope._in_flight and not scope.is_cut:
                    scope._waiting_for_quiet.append(quiet := asyncio.Event())
                    with self.cuttable():
                        await quiet.wait()
                if not scope.run.over:
                    scope.cut()
                    raise asyncio.CancelledError
        self.refuse_if_cut()

    async def before_model_call(self) -> None:
        self.response_stored()
        for scope in self.live():
            scope.makes_model_calls = True
            if not scope.run.stopping:
                await scope.run.observe(())
        await self.refuse_if_stopping()

    async def before_tool_call(self, call_id: str | None) -> None:
        """A gentle stop lets the tool start. A cut does not, nor one that is still on its way."""
        self.response_stored()
        if call_id is not None:
            self.tools.started.setdefault(call_id, False)
        if any(scope.run.policy is not None and scope.run.policy.may_veto for scope in self.live()):
            with self.cuttable():
                for _ in range(_LOOP_STEPS_OF_AN_ALARM):
                    await asyncio.sleep(0)
        for scope in self.live():
            scope.run.cut_if_due()
        self.refuse_if_cut()
        if call_id is not None:
            for scope in self.chain:
                scope.tools.started[call_id] = True

    async def after_model_call(self, result: CreateResult, model: str | None) -> None:
        source, usage = acting_agent.get() or self.name, result.usage
        self.storing = self.storing or asyncio.get_running_loop().create_future()
        if isinstance(result.content, list):
            self.tools.requested.update(call.id for call in result.content)
        for scope in self._supervising():
            scope.run.count(usage)
            if self is not self.run.manager:  # no message ever reports a manager's calls
                scope.unreported.add(source, usage, model)
        for scope in self._supervising():
            if scope.run.policy is not None and scope.run.policy.acts_in_mid_turn:
                await scope.run.observe([usage_event(source, usage, model)])

    def counted_once(self, message: Message) -> Message:
        """The message as the mid-turn lane sees it: without the usage that it has seen already."""
        if message.models_usage is None:
            return message
        usage = self.unreported.not_yet_counted(message.models_usage)
        if usage is not None:
            self.run.count(usage)
        return message if usage is message.models_usage else message.model_copy(update={"models_usage": usage})

    async def notice(self, message: Message) -> None:
        """An inner agent or team has produced a message, which may reach this scope's stream later."""

    def tool_finished(self, call_id: str, name: str, content: str, is_error: bool) -> None:
        """Note a result, in case the turn is cut before the agent gets it."""
