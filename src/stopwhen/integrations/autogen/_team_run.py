"""One run of one team: a supervised team, or a plain one that runs inside its turns."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from typing import Any

import anyio
from autogen_agentchat.base import TaskResult
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import CancellationToken

from ..._compat import Message, RequestUsage, StopMessage
from ..._ledger._usage import cleaned
from ..._policy._record import ALREADY_TERMINATED, as_message
from ..._run._interrupt import GRACE_SECONDS, Interrupter
from ..._run._life_cycle import LifeCycle as PolicyRun
from ..._warn import warn
from ...conditions import ExternalTermination
from . import _internals, _meters, _scope
from ._discovery import Reach, discover
from ._patches import Patches
from ._turn import Turn

_Stream = AsyncGenerator[Message | TaskResult, None]

#: The teams that have a run in progress, which also keeps each run's task alive.
active_runs: dict[BaseGroupChat, TeamRun] = {}


class TeamRun:
    """The team's own stream is drained by a task that is never cancelled, so AutoGen always ends by its normal path."""

    def __init__(
        self, team: BaseGroupChat, run_stream: Callable[..., _Stream], options: dict[str, Any], *, supervised: bool
    ) -> None:
        if team in active_runs or _internals.is_running(team):
            raise ValueError(
                "The team is already running, it cannot run again until it is stopped. "
                "For a concurrent run, build another team with `policy.fresh()`."
            )
        self.parent = _scope.current_scope()
        if self.parent is not None:
            self.parent.refuse_if_cut()
        self._team, self._condition = team, _internals.policy_of(team)
        # A team without a policy gets one that never fires, so that a RunHandle can still stop it.
        self.policy = PolicyRun(self._condition or ExternalTermination(), self.cut) if supervised else None
        self.manager = _scope.Scope(self, _internals.manager_name(team))
        self.usage = RequestUsage(0, 0)
        self.unreported_usage: list[Message] = []
        self.stragglers: set[asyncio.Task[Any]] = set()
        #: From here on, a job that the run started is on its own. The policy is reset next.
        self.over = False
        self.finished = self.abandoned = False
        self._stubborn: list[str] = []
        self._error: BaseException | None = None
        self._interrupter = Interrupter()
        #: A turn that has ended is kept alive by its background jobs.
        self.turns: weakref.WeakSet[Turn] = weakref.WeakSet()
        self._checks: set[asyncio.Future[None]] = set()
        self._late_checks = Interrupter()
        self._reaches: dict[str, Reach] = {}
        self.patches = Patches()
        self._output: asyncio.Queue[Message | None] | None = None
        self._result: TaskResult | None = None
        self._token: CancellationToken | None = options.pop("cancellation_token", None)
        self._cancel_with(self._token)
        active_runs[team] = self
        if self.parent is not None:
            self.parent.inner_runs.add(self)
            self.parent.ran_inner_team = True
        self.task = asyncio.ensure_future(self._drive(lambda: run_stream(**options)))
        self.task.add_done_callback(lambda task: self._release())

    async def result(self) -> TaskResult:
        try:
            await asyncio.wait([self.task])
        finally:
            await self._abandon_if_running()
        return self._outcome()

    async def stream(self) -> _Stream:
        output = self._output = asyncio.Queue()
        try:
            while True:
                message = await output.get()
                if self._token is not None and self._token.is_cancelled():  # whatever the reader's backlog
                    self.fail(asyncio.CancelledError())
                    break
                if message is None:
                    break
                yield message
        finally:
            await self._abandon_if_running()
        yield self._outcome()

    async def _abandon_if_running(self) -> None:
        if not self.finished:
            self.abandoned = True
            self.cut()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self.task])

    def _outcome(self) -> TaskResult:
        if self._stubborn:
            warn(
                f"Code in the turn of '{self._stubborn[0]}' keeps catching CancelledError, so it is still running. "
                "Let CancelledError propagate."
            )
        if self.policy is not None and self.policy.error is not None:
            raise _internals.as_team_error(self.policy.error)
        if self._error is not None:
            raise self._error
        if self._result is None or (self._interrupter.interrupted and not (self.policy and self.policy.stop)):
            raise asyncio.CancelledError
        return self._result

    def _cancel_with(self, token: CancellationToken | None) -> None:
        if token is None:
            return
        loop, run = asyncio.get_running_loop(), weakref.ref(self)  # a token keeps its callbacks for good

        def cancel() -> None:
            alive = run()
            if alive is not None and not alive.finished:
                alive.fail(asyncio.CancelledError())

        def on_cancel() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(cancel)

        token.add_callback(on_cancel)

    @property
    def stopping(self) -> bool:
        return self._interrupter.interrupted or (self.policy is not None and self.policy.stop is not None)

    @property
    def condition_failed(self) -> bool:
        return self.policy is not None and self.policy.error is not None

    def cut(self) -> None:
        if not self.finished:
            self._interrupter.interrupt()
            if self.over and self.policy is not None:  # a slow reset is not waited for
                self.policy.interrupter.interrupt()
            for scope in (self.manager, *self.turns):
                if not scope.is_cut:
                    scope.cut()

    def cut_if_due(self) -> None:
        """Do not wait for word of a cancel, a button or a deadline to come through the event loop."""
        if self._token is not None and self._token.is_cancelled():
            self.fail(asyncio.CancelledError())
        elif self.policy is not None and self.policy.is_interrupted():
            self.cut()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self.cut()

    async def observe(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Show events to the mid-turn lane."""
        if self.policy is None or self.over:
            return
        self._checks.add(check := self.task.get_loop().create_future())
        try:
            with self._late_checks.block():
                await self.policy.observe(events, may_veto=may_veto)
        finally:
            self._checks.discard(check)
            check.set_result(None)

    async def _end_checks(self) -> None:
        """A background job may be in a check. A charge gets a moment to land, and the job goes on either way."""
        if self._checks:
            await asyncio.wait(self._checks, timeout=GRACE_SECONDS)
        if self._checks:
            self._late_checks.interrupt()
            await asyncio.wait(self._checks, timeout=GRACE_SECONDS)

    def count(self, usage: RequestUsage) -> None:
        usage = cleaned(usage)
        self.usage.prompt_tokens += usage.prompt_tokens
        self.usage.completion_tokens += usage.completion_tokens

    def give_up_on(self, name: str, tasks: set[asyncio.Task[Any]]) -> None:
        if tasks:
            self.stragglers |= tasks
            [self.manager, *self.manager.live()][-1].run._stubborn.append(name)

    @contextlib.contextmanager
    def cuttable(self) -> Iterator[None]:
        with self._interrupter.block() as block:
            yield
        if block.cut:
            raise asyncio.CancelledError

    async def manage(self, work: Callable[[], Awaitable[Any]]) -> Any:
        await self.manager.refuse_if_stopping()
        with self.cuttable():
            return await work()

    async def take_turn(self, seat: _internals.Seat) -> None:
        try:
            await self.manager.refuse_if_stopping()
        except asyncio.CancelledError:
            return
        try:
            name = seat.participant.name
            if name not in self._reaches:
                self._reaches[name] = self._meter([seat.participant])
            turn = Turn(self, seat, self._reaches[name])
            self.turns.add(turn)
            await turn.take()
        except Exception as error:
            self.fail(_internals.as_team_error(error))

    async def verdict(self, batch: Sequence[Message], *, is_task: bool) -> StopMessage | None:
        if self.policy is None:
            if self._condition is None or self.stopping:
                return None
            with self.cuttable():
                return await self._condition(batch)
        if is_task:  # each reply was checked in its own turn, where parallel branches are not hidden
            await self.policy.end_turn(batch, batch)
        return None if self.policy.stop is None else as_message(self.policy.stop)

    def _meter(self, roots: list[object]) -> Reach:
        reach = discover(roots)
        _meters.install(self.patches, reach)
        for team in reach.teams:
            if team not in (scope.run._team for scope in self.manager.live()):
                _internals.require_supervisable(team)
                self.patches.wrap(team, "run_stream", _as_inner_run)
        return reach

    async def _drive(self, open_stream: Callable[[], _Stream]) -> None:
        _scope.current.set(self.manager)
        _scope.acting_agent.set(None)
        try:
            try:
                await self._run_team(open_stream)
            finally:
                self.over = True
                await self._end_checks()
                if self.policy is not None:
                    await self.policy.close(hurry=self._interrupter.interrupted)
                elif self._condition is not None:
                    await self._condition.reset()
        except BaseException as error:
            self._error = self._error or error
        finally:
            self._release()

    async def _run_team(self, open_stream: Callable[[], _Stream]) -> None:
        if self.policy is not None:
            await self.policy.start()
            terminated = self.policy.plan.root.record is ALREADY_TERMINATED
        else:
            terminated = self._condition is not None and self._condition.terminated
        harness = _internals.Harness(self._team, self, terminated=terminated)
        try:
            await harness.attach()
            self._meter(_internals.manager_parts(self._team))
            async for item in open_stream():
                if isinstance(item, TaskResult):
                    self._result = item
                else:
                    self._emit(item)
        finally:
            harness.detach()
        if self._result is not None and self.policy is not None and self.policy.stop is not None and not terminated:
            # A team around this one would reject an event type that it does not know.
            extra = [] if _internals.inside_a_team() else self.unreported_usage
            for event in extra:
                self._emit(event)
            self._result = TaskResult(messages=[*self._result.messages, *extra], stop_reason=self.policy.stop.reason)

    def _emit(self, message: Message | None) -> None:
        if self._output is not None:
            self._output.put_nowait(message)

    def _release(self) -> None:
        if self.finished:
            return
        self.over = self.finished = True
        del active_runs[self._team]
        if self.policy is not None:
            self.policy.release()
        if self.parent is not None:
            self.parent.inner_runs.discard(self)
        self._emit(None)
        if self.stragglers:  # their model calls must go on being refused
            asyncio.gather(*self.stragglers, return_exceptions=True).add_done_callback(lambda _: self.patches.remove())
        else:
            self.patches.remove()


def _as_inner_run(team: BaseGroupChat, original: Callable[..., _Stream], /, **options: Any) -> _Stream:
    async def inner_run() -> _Stream:
        run = TeamRun(team, original, options, supervised=False)
        async with contextlib.aclosing(run.stream()) as items:
            async for item in items:
                yield item

    scope = _scope.current_scope()
    is_ours_to_drive = scope is not None and scope.run._team is not team
    return inner_run() if is_ours_to_drive else original(**options)
