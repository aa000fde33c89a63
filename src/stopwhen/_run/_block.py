"""The run of a `stop_when` block. It has no driver: the wire and the runs inside it tell it what was said."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any

from .._compat import AnyCondition, Message, TextMessage
from .._ledger._calls import Call
from .._ledger._totals import Totals, Usage
from .._policy._node import Node
from .._policy._progress import Progress
from .._policy._record import Verdict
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
from ._responses import Response, without_usage
from ._shared import SharedRun

_TALLIES = (MaxMessageTermination, TokenUsageTermination, CostTermination, MaxToolCallTermination)


class BlockRun(SharedRun):
    """Once it has stopped for any reason, no call starts inside it."""

    may_answer = steers_itself = False

    def __init__(self, policy: AnyCondition, home: Loop, on_cut: Callable[[], None]) -> None:
        super().__init__(policy, home)
        self._tell_of_cut = on_cut
        leaves = self._plan.leaves
        #: They count a response at once. Its tools may run whole agents first, or never be answered.
        self._counters = {leaf for leaf in leaves if _is_stock(leaf, MaxMessageTermination)}
        self.tells_conversations_apart = any(isinstance(leaf.condition, LoopTermination) for leaf in leaves)
        self._totals = Totals(next(filter(None, (leaf.traits.pricing for leaf in leaves)), None))
        self._final_progress: Progress | None = None
        self._saver = Saver(self._plan)
        self._final_state: tuple[list[SavedNode], list[Exception]] | None = None
        #: They go on counting after a stop, so that their totals are whole if their limits are raised.
        self._tallies = [leaf for leaf in leaves if _is_stock(leaf, _TALLIES)]
        self._has_listened: set[Node] = set()
        self.was_cut = False

    @property
    def totals(self) -> Usage:
        with self._entering:
            over = (flight for flight in list(self.flights) if flight.is_over or self.closed)
            return self._totals.read(flight.event() for flight in over)

    def enter(self, event: Message, call: Call, *, is_unclaimed: bool = False) -> None:
        with self._entering:
            # A call that outlives the block stays among the flights, so that the totals get its final figures.
            if not (self.closed or self._ledger in call.counted_by or call.flight in self.flights):
                self._totals.add(event)
            super().enter(event, call, is_unclaimed=is_unclaimed)

    def progress(self) -> Progress:
        return self._final_progress or super().progress()

    async def _wind_up(self) -> None:
        with contextlib.suppress(Exception):  # a user's `progress` raises when it is asked for, and not here
            self._final_progress = super().progress()
        self._final_state = self._take_state()
        await super()._wind_up()

    def _take_state(self) -> tuple[list[SavedNode], list[Exception]]:
        problems: list[Exception] = []
        return self._saver.save(problems), problems

    def save(self) -> Saved:
        with self._lock:
            if not self.closed:
                self.collect()
                self._ask_without_waiting()
            nodes, problems = self._final_state or self._take_state()
            if problems:
                raise problems[0]
            usage = self.totals
            counts = {name: getattr(usage, name) for name in ("calls", "input_tokens", "output_tokens", "estimated")}
            return Saved(nodes=nodes, usage=SavedUsage(**counts, usd=None if usage.usd is None else repr(usage.usd)))

    async def resume(self, saved: Saved) -> None:
        if saved.usage is not None:
            self._totals.go_on_from(**dict(saved.usage))
        may_wrap_up, self.may_wrap_up = self.may_wrap_up, False
        await self.go_on_from(saved.nodes)
        self.may_wrap_up = may_wrap_up
        self._has_listened.update(leaf for leaf in self._tallies if leaf.record)
        self._has_listened.update(leaf for leaf in self._tallies if leaf.condition.progress().used)

    def _listening(self) -> list[Node]:
        active = self._plan.active
        self._has_listened.update(active)
        done = (leaf for leaf in self._tallies if leaf in self._has_listened and (leaf.record or self.stopped))
        return [*active, *(leaf for leaf in done if leaf not in active)]

    def _judge(self, leaf: Node, batch: Sequence[Message], within_turn: bool) -> Verdict:
        verdict = super()._judge(leaf, batch, within_turn)
        return verdict if leaf in self._plan.active or leaf not in self._tallies else None

    @property
    def has_calls(self) -> bool:
        return bool(self._totals.calls > self._totals.earlier_calls or self.flights)

    @property
    def bars_leftovers(self) -> bool:
        """Whether work that outlives it stays refused. Otherwise that is a background job, and on its own."""
        return self.stopped and (self.was_cut or self.refusal is not None)

    def is_spent(self) -> bool:
        return self.stopped and not self._is_served()

    def bars_others(self) -> bool:
        return self.owes_answer and not self._is_served()

    def hurry(self) -> None:
        if not self.is_hurried:
            super().hurry()
            self._tell_of_cut()

    def cut(self) -> None:
        if not self.was_cut and not self.closed:
            self.was_cut = True
            self._interrupter.interrupt()
            self._tell_of_cut()
            for flight in list(self.flights):
                flight.cut()

    async def hear_response(self, response: Response, speaker: Hashable, loop: Loop) -> None:
        await self._hear(self._open_turn(response), speaker, loop)

    async def hear_results(self, response: Response, ending: Sequence[Message], speaker: Hashable, loop: Loop) -> None:
        await self._hear(self._close_turn(response, ending), speaker, loop)

    async def hear_events(self, events: Sequence[Message], speaker: Hashable, loop: Loop, *, may_veto: bool) -> None:
        await self._hear(self.observe(_bare(events), may_veto=may_veto and self.may_veto), speaker, loop)

    async def hear_turn(
        self, batch: Sequence[Message], unobserved: Sequence[Message], speaker: Hashable, loop: Loop
    ) -> None:
        await self._hear(self.end_turn(batch, _bare(unobserved)), speaker, loop)

    async def _hear(self, step: Coroutine[Any, Any, None], speaker: Hashable, loop: Loop) -> None:
        with conversation.holding(speaker):
            await self.take(step, loop)

    async def count_reply(self, source: str, loop: Loop) -> None:
        if self._counters:
            await self.take(self._count([TextMessage(content="", source=source)]), loop)

    async def _count(self, batch: Sequence[Message]) -> None:
        await self._ask([(leaf, batch) for leaf in self._listening() if leaf in self._counters], within_turn=False)

    async def _open_turn(self, response: Response) -> None:
        events = response.events
        if not response.calls:
            own = dict.fromkeys(self._counters, events[:-1]) if response.is_counted else {}
            await self.end_turn(events, _bare(events), own)
            return
        await self.observe(_bare(events), may_veto=self.may_veto)
        if self._counters:
            reply = [] if response.is_counted else [TextMessage(content="", source=response.source)]
            await self._count([*events, *reply])

    async def _close_turn(self, response: Response, ending: Sequence[Message]) -> None:
        await self.end_turn([*response.events, *ending], ending, dict.fromkeys(self._counters, ending[:-1]))


def _is_stock(leaf: Node, kind: type | tuple[type, ...]) -> bool:
    return leaf.has_stock_rule and isinstance(leaf.condition, kind)


def _bare(events: Sequence[Message]) -> list[Message]:
    return list(map(without_usage, events))
