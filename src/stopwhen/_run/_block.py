"""The run of a `stop_when` block, which has no driver: HTTP and the runs inside tell the block what was said."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Coroutine, Sequence
from typing import Any

from .._compat import AnyCondition, Message, TextMessage
from .._ledger._totals import Usage
from .._policy._node import Node
from .._policy._progress import Progress
from .._policy._saved import Saved, SavedNode, SavedUsage
from .._policy._saving import Saver
from .._policy._state import conversation
from ..conditions import (
    CostTermination,
    LoopTermination,
    MaxMessageTermination,
    MaxToolCallTermination,
    TokenUsageTermination,
)
from ._bridge import Loop
from ._coverage import warn_of_names_in_http
from ._handle import HandledRuns
from ._leftovers import Leftovers
from ._live_run import LiveRun
from ._responses import Response
from ._state import Kind
from ._stepping import SharedStepper
from ._threads import is_inherited

#: These go on counting after a stop, so that their totals are whole if a resumed block has higher limits.
_TALLIES = (MaxMessageTermination, TokenUsageTermination, CostTermination, MaxToolCallTermination)


class Block:
    """Shows a block's policy what is said inside the block. Once a block has stopped, no call starts inside it.

    In each method, `speaker` names a conversation and `loop` is the caller's event loop, or None if the caller blocks.
    """

    def __init__(self, policy: AnyCondition, loop: Loop, handle: HandledRuns) -> None:
        self._handle, self._policy = handle, policy
        self.run = run = LiveRun(
            policy,
            Kind.BLOCK,
            users_loop=loop,
            is_tally=lambda leaf: _is_stock(leaf, _TALLIES),
            on_urgent=handle.wake,
            on_cut=handle.wake,
        )
        assert isinstance(run.stepper, SharedStepper)
        self._take = run.stepper.take
        #: The message limits count a response at once, since its tools may run whole agents or never be answered.
        self._counters = {leaf for leaf in run.plan.leaves if _is_stock(leaf, MaxMessageTermination)}
        self._tool_counters = [leaf for leaf in run.plan.leaves if _is_stock(leaf, MaxToolCallTermination)]
        self._loop_finders = [leaf for leaf in run.plan.leaves if isinstance(leaf.condition, LoopTermination)]
        self.tells_conversations_apart = bool(self._loop_finders)
        self._has_checked_names = False
        self._saver = Saver(run.plan)
        self._final_progress: Progress | None = None
        self._final_state: tuple[list[SavedNode], list[Exception]] | None = None
        #: None unless the block has ended with a refusal or a cut. Other work that outlives it is a background job.
        self._leftovers: Leftovers | None = None

    async def start(self, saved: Saved | None, loop: Loop) -> None:
        """Start the run, and go on from a saved state if there is one."""
        await self._take(self._start(saved), loop)

    async def _start(self, saved: Saved | None) -> None:
        run = self.run
        await run.start()
        if saved is not None:
            if saved.usage is not None:
                run.meter.go_on_from(**dict(saved.usage))
            run.state.can_wrap_up = False  # a stop that it begins with has had its last call
            await run.evaluator.restore(saved.nodes)
            run.state.can_wrap_up = True

    async def close(self, loop: Loop, *, failed: bool) -> None:
        leaves_answer = not self.run.state.owes_answer
        await self._take(self.run.close(failed=failed, leaves_answer=leaves_answer, before_reset=self._keep), loop)

    def _keep(self) -> None:
        """Keep what the handle shows after the block, and note the work that the block leaves running."""
        with contextlib.suppress(Exception):  # a user's `progress` raises when it is asked for, and not here
            self._final_progress = self.run.progress()
        self._final_state, state = self._take_state(), self.run.state
        if state.stopped and (state.is_cut or self.run.refusal is not None):
            self._leftovers = Leftovers(self._handle)

    def binds_caller(self) -> bool:
        """Say whether the block's stop applies to the running code, which has the block's context."""
        if not self.run.state.is_closed:
            return True
        return self._leftovers is not None and not is_inherited(self._handle) and self._leftovers.include_caller()

    def holds_leftover_work(self) -> bool:
        """Say whether the block has ended, and the running code is work that its stop still refuses."""
        return self.run.state.is_closed and self.binds_caller()

    def usage(self) -> Usage:
        return self.run.meter.totals()

    def progress(self) -> Progress:
        return self._final_progress or self.run.progress()

    def _take_state(self) -> tuple[list[SavedNode], list[Exception]]:
        problems: list[Exception] = []
        return self._saver.save(problems), problems

    def save(self) -> Saved:
        run = self.run
        with run.stepper.lock:
            if not run.state.is_closed:
                run.meter.collect()
                run.evaluator.ask_without_waiting()
            nodes, problems = self._final_state or self._take_state()
            if problems:
                raise problems[0]
            usage = self.usage()
            counts = {name: getattr(usage, name) for name in SavedUsage.model_fields if name != "usd"}
            return Saved(nodes=nodes, usage=SavedUsage(**counts, usd=None if usage.usd is None else repr(usage.usd)))

    async def on_response(self, response: Response, speaker: str, loop: Loop) -> None:
        await self._take_for(self._open_turn(response), speaker, loop)

    async def on_results(self, response: Response, ending: Sequence[Message], speaker: str, loop: Loop) -> None:
        uncounted = dict.fromkeys(self._counters, ending[:-1])
        await self._take_for(self.run.end_turn([*response.events, *ending], ending, uncounted), speaker, loop)

    async def on_events(self, events: Sequence[Message], speaker: str, loop: Loop, *, may_veto: bool) -> None:
        await self._take_for(self.run.observe(events, may_veto=may_veto), speaker, loop)

    async def on_turn(self, batch: Sequence[Message], unobserved: Sequence[Message], speaker: str, loop: Loop) -> None:
        await self._take_for(self.run.end_turn(batch, unobserved), speaker, loop)

    async def _take_for(self, step: Coroutine[Any, Any, None], speaker: str, loop: Loop) -> None:
        if not self.tells_conversations_apart:
            await self._take(step, loop)
            return
        with conversation.holding(speaker):
            await self._take(step, loop)

    async def on_addition(self, text: str, speaker: str, loop: Loop) -> None:
        """Show the loop conditions what a request has added after a reply, such as the output of the reply's code.

        No other condition gets the text, since to those a block's messages are the model's.
        """
        await self._take_for(self._ask(self._loop_finders, [TextMessage(content=text, source="user")]), speaker, loop)

    async def count_tool_calls(self, calls: Sequence[tuple[str, str]], loop: Loop) -> None:
        """Count calls that the model has asked for, by their source and id, without waiting for their results."""

        async def count() -> None:
            for leaf in self._tool_counters:
                leaf.condition.count_unanswered(calls)
            await self._ask(self._tool_counters, [TextMessage(content="", source=calls[0][0])])

        if self._tool_counters and calls:
            await self._take(count(), loop)

    def warn_of_names(self) -> None:
        """Warn, once, of conditions that need names, unless a run inside the block may have given those."""
        if not (self._has_checked_names or self.run.has_inner_runs):
            self._has_checked_names = True
            warn_of_names_in_http(self._policy)

    async def count_reply(self, source: str, loop: Loop) -> None:
        """Count a reply that has begun as a message."""
        if self._counters:
            await self._take(self._ask(self._counters, [TextMessage(content="", source=source)]), loop)

    async def _ask(self, leaves: Collection[Node], batch: Sequence[Message]) -> None:
        evaluator = self.run.evaluator
        await evaluator.ask([(leaf, batch) for leaf in evaluator.listening() if leaf in leaves], within_turn=False)

    async def _open_turn(self, response: Response) -> None:
        """Show the policy a response. One without tool calls is a whole turn."""
        events = response.events
        if not response.calls:
            uncounted = dict.fromkeys(self._counters, events[:-1]) if response.is_counted else {}
            await self.run.end_turn(events, events, uncounted)
            return
        await self.run.observe(events, may_veto=True)
        if self._counters:
            reply = [] if response.is_counted else [TextMessage(content="", source=response.source)]
            await self._ask(self._counters, [*events, *reply])


def _is_stock(leaf: Node, kind: type | tuple[type, ...]) -> bool:
    """Say whether the leaf is a built-in of that kind whose rule no subclass has changed."""
    return leaf.has_stock_rule and isinstance(leaf.condition, kind)
