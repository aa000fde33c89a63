"""Pass on to a run the stops of what is around it: enclosing runs, `stop_when` blocks and handles."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from .._compat import Message
from .._policy._handles import Handle, entered
from ._bridge import Loop
from ._caps import ToolCap, admit_tool
from ._refusal import Refusal
from ._responses import Response
from ._span import current, is_in_condition, role_in, runs_around
from ._state import Kind, Phase, Role

if TYPE_CHECKING:
    from ._live_run import LiveRun


class Audience(Protocol):
    """A block, as the runs inside tell it what was said. `_block.py` has the class."""

    run: LiveRun

    def binds_caller(self) -> bool: ...

    async def on_response(self, response: Response, speaker: str, loop: Loop) -> None: ...

    async def on_results(self, response: Response, ending: Sequence[Message], speaker: str, loop: Loop) -> None: ...

    async def on_events(self, events: Sequence[Message], speaker: str, loop: Loop, *, may_veto: bool) -> None: ...

    async def on_turn(
        self, batch: Sequence[Message], unobserved: Sequence[Message], speaker: str, loop: Loop
    ) -> None: ...


class Parents:
    """The runs, blocks and handles around one run."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        #: All the enclosing runs at the run's start, innermost first, since the run may outlive the nearest.
        self.runs: list[LiveRun] = []
        self.handles: tuple[Handle, ...] = ()
        #: The blocks that are told what is said in the run. A run that is part of a condition tells none.
        self.audience: list[Audience] = []
        self._blocks: list[Audience] = []
        self._hosts: Sequence[LiveRun] = ()

    def join(self, inside: Iterable[LiveRun] | None, hosts: Sequence[LiveRun]) -> None:
        """Find what is around the run as it starts, and which blocks' last calls it is to make."""
        run, span = self._run, current.get()
        around = (outer for near in runs_around(inside) for outer in (near, *near.parents.runs))
        self.runs = [outer for outer in dict.fromkeys(around) if outer is not run and not outer.state.is_closed]
        for outer in self.runs:
            outer.has_seen_work = True
            outer.has_inner_runs |= run.kind is not Kind.BLOCK
        self._hosts, run.meter.outer = hosts, [outer.meter for outer in self.runs]
        self.handles = tuple(handle for handle in dict.fromkeys(entered.get()) if handle.binds_caller())
        for handle in self.handles:
            handle.attach(run, is_inner=span is not None and handle in span.handles)
        self._blocks = [handle.block for handle in self.handles if handle.block and handle.block.run is not run]
        self.audience = [] if is_in_condition() else self._blocks
        blocks = run.steerer.blocks = [block.run for block in self.audience if block.run in self.runs]
        answering = [outer for outer in self.runs if outer.kind in (Kind.DRIVER, Kind.EDGE)]
        if run.kind in (Kind.DRIVER, Kind.EDGE):
            run.steerer.answered_blocks = [b for b in blocks if not any(b in other.parents.runs for other in answering)]

    def leave(self) -> None:
        for handle in self.handles:
            handle.detach(self._run)
        self.runs, self.handles, self.audience, self._blocks, self._hosts = [], (), [], [], ()
        self._run.steerer.blocks = self._run.steerer.answered_blocks = ()

    def live(self) -> list[LiveRun]:
        """List the enclosing runs that have not ended."""
        return [outer for outer in self.runs if not outer.state.is_closed]

    def adopt_stops(self, *, within_turn: bool) -> None:
        """Take over the stop of a handle or a block. An urgent stop also cuts the run, or cancels its tools."""
        run = self._run
        for handle in self.handles:
            if (record := handle.pressed(within_turn=within_turn)) is not None:
                is_news = run.state.last_stop is None
                run.state.stop(record)
                if within_turn:
                    run.state.cut()
                run.react()
                if is_news and handle.is_first_to_hear():
                    run.announcer.log_stop()
        for block in self._blocks:
            outer = block.run
            if within_turn:
                outer.check_cut()  # its timer may not have rung yet
            if outer.state.phase is not Phase.RUNNING and block.binds_caller():
                self._adopt_stop_of(outer)

    def _adopt_stop_of(self, block: LiveRun) -> None:
        run = self._run
        if block.state.stopped:
            self.stop_if_parent_stopped(block, is_refused=role_in(block) is not Role.CHECK or block.state.is_cut)
            if block.state.is_cut:
                run.cut()
        elif block.state.is_urgent and block in run.steerer.answered_blocks:
            run.state.make_urgent()
            run.react()

    async def ask_about_spend(self) -> None:
        """Stop the run if an enclosing run lets no more calls start."""
        for outer in self.live():
            if not self._run.state.stopped:
                await outer.ask_about_spend(self._run.loop, before_call=True)
                self.stop_if_parent_stopped(outer)

    async def tell_of_usage(self) -> None:
        """Let the runs around this one judge the calls that have just been counted in them."""
        for outer in self.runs:
            if outer.meter.pending_usage:
                await outer.ask_about_spend(self._run.loop)
            if outer.state.error is not None and not outer.state.is_closed:
                self.stop_if_parent_stopped(outer)

    def stop_if_parent_stopped(self, outer: LiveRun, *, is_refused: bool = False) -> None:
        """Stop with the reason of `outer`, if that run would refuse this one's next call."""
        run, state = self._run, outer.state
        if state.phase is Phase.RUNNING:
            return
        span, role = current.get(), role_in(outer)
        is_answering = outer in run.steerer.answered_blocks or (span is not None and outer.steerer.is_last(span.call))
        if state.owes_answer and is_answering:
            return
        if is_refused or not state.may_send(Role.NESTED if role is Role.OWN else role):
            outer.has_ended_inner_run = True
            if state.error is not None:
                run.fail(state.error)
            elif state.record is not None:
                run.state.stop(state.record, on_spend=state.is_spent or state.is_cut)
                run.react()
        if outer in self._hosts and (owed := outer.steerer.owed) is not None:
            run.state.stop(owed)
            run.react()

    def take_refusal(self, outer: LiveRun, error: Refusal) -> None:
        """Stop with the reason of `outer`, which has refused or cut one of this run's calls."""
        self._run.refusal = error
        self.stop_if_parent_stopped(outer, is_refused=True)

    def admit_tool(
        self,
        name: str,
        source: str | None,
        key: Hashable = None,
        *,
        is_resumed: bool = False,
        heard_by: Sequence[LiveRun] | None = (),
    ) -> bool:
        """Say whether a tool may start, and take its place under each hard cap that will count its result.

        Those caps are the run's own, the blocks', and those of the runs in `heard_by`. With None, only the run's own
        count.
        """
        if not self._run.state.may_start_tool or self._run.steerer.has_sent_last_call:
            return False
        caps = self.tool_caps(name, source, heard_by)
        return not caps or admit_tool(caps, key, is_resumed=is_resumed)

    def tool_caps(self, name: str, source: str | None, heard_by: Sequence[LiveRun] | None = ()) -> list[ToolCap]:
        hearers = () if heard_by is None else (*self._run.steerer.blocks, *heard_by)
        runs = (self._run, *(outer for outer in self.runs if outer in hearers))
        return [cap for run in runs for cap in run.meter.caps.on_tool(name, source or self._run.meter.speaker)]

    async def share(self, events: Sequence[Message], *, may_veto: bool = False) -> None:
        """Tell the blocks what the run's mid-turn conditions are told."""
        for block in self.audience:
            await block.on_events(events, self._run.conversation, self._run.loop, may_veto=may_veto)

    async def share_turn(self, batch: Sequence[Message], unobserved: Sequence[Message]) -> None:
        """Tell the blocks of a whole turn."""
        for block in self.audience:
            await block.on_turn(batch, unobserved, self._run.conversation, self._run.loop)
