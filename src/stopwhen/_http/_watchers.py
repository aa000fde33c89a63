"""Find the runs that a model call is made in, and ask whether they let the call be sent."""

from __future__ import annotations

from .._context import Variable, new_variable
from .._ledger._calls import Call
from .._ledger._ledger import enclosing
from .._run._live_run import LiveRun
from .._run._refusal import Refusal
from .._run._span import current, finders, role_in, runs_around
from .._run._state import Kind, Role
from .._run._threads import CONTEXT
from .._warn import warn
from ._conversations import Conversations
from .apis import Reading

#: The `stop_when` blocks that the running code was started in, outermost first.
blocks: Variable[tuple[Conversations, ...]] = new_variable("stopwhen_blocks", default=())
CONTEXT.update({blocks: (), enclosing: None})


def may_be_watched() -> bool:
    """Say whether the running code may be part of a run. A request outside any run pays only for this check."""
    return current.get() is not None or bool(finders and runs_around())


class Watchers:
    """The runs and blocks around one model call, as the caller's context shows them."""

    def __init__(self, chain: list[LiveRun], runs: list[LiveRun], leftover_of: list[LiveRun]) -> None:
        #: All the live runs around the call, innermost first, and those of them that count it.
        self._chain, self.runs = chain, runs
        #: The blocks that have ended, and still refuse the work that they left running.
        self._leftover_of = leftover_of
        self.blocks = [turns for turns in blocks.get() if not turns.block.run.state.is_closed]
        span = self._span = current.get()
        #: Whether a run that has no task of its own to cancel may cut the call.
        self.may_be_cut = any(run.loop is None for run in runs)
        #: Whether the call is a condition's, or gives no reply.
        self._is_aside = span is not None and bool(span.asking)
        #: The driver's call that this one is an attempt at, if any, and that driver's run.
        self.drivers_call = None if span is None else span.open_call()
        self.driver = span.run if span is not None and self.drivers_call else None
        #: The call, whether a driver has opened it or not.
        self.call = self.drivers_call or Call()
        #: The run whose tool makes the call, if any.
        self._tools_owner = span.run if span is not None and span.is_tool else None
        self._source = self.speaker() if span is None or self.drivers_call is None else span.source
        is_told = self._is_aside or (span is not None and self.drivers_call is not None and span.narrates)
        #: The blocks that learn from HTTP what was said.
        self.audience = [] if is_told else self.blocks
        #: False for a request that may well be an app's own, such as one that saves a transcript after the stop.
        self.may_refuse = True

    @staticmethod
    def here() -> Watchers | None:
        """Give the watchers of the running code's calls, or None if no run wants to know of them."""
        chain: list[LiveRun] = []
        counting: list[LiveRun] = []
        for near in runs_around():
            chain += [run for run in (near, *near.parents.runs) if not (run.state.is_closed or run in chain)]
        for near in chain:
            if near.watches_http and near not in counting:
                counting += [run for run in chain if run not in counting and (run is near or run in near.parents.runs)]
        leftover_of = [turns.block.run for turns in blocks.get() if turns.block.holds_leftover_work()]
        if counting or leftover_of:
            return Watchers(chain, counting, leftover_of)
        return None

    def set_aside(self) -> None:
        """Treat the call as one without a reply, such as an embedding: no driver's, no message, and never steered."""
        self.drivers_call, self.driver, self.call, self.audience, self._is_aside = None, None, Call(), [], True

    def speaker(self) -> str:
        """Give the agent that is running in the nearest run, or else the one that spoke last."""
        if not self._chain:
            return "assistant"
        meter = self._chain[0].meter
        return (meter.find_speaker and meter.find_speaker()) or meter.speaker

    @property
    def source(self) -> str:
        """The agent whose call it is."""
        return self._source or self.speaker()

    @property
    def is_integrated(self) -> bool:
        """Whether the nearest run has a driver, which ends it gracefully at a refusal."""
        return bool(self._chain) and self._chain[0].kind in (Kind.DRIVER, Kind.EDGE)

    @property
    def is_a_check(self) -> bool:
        return self._span is not None and bool(self._span.checks)

    def is_in_urgent_tool(self) -> bool:
        """Say whether the call is nested work of a driver's run that has time only for its last call."""
        roles = {} if self._span is None else self._span.roles
        nested = (ref() for ref, role in roles.items() if role is Role.NESTED)
        return any(run and run.kind is Kind.DRIVER and run.state.is_urgent and run is not self.driver for run in nested)

    def steered_run(self) -> LiveRun | None:
        """Give the run whose agent makes the call. None for a call such as a tool's or a condition's."""
        if self.drivers_call is not None:
            return self.driver if self.drivers_call.output_tools is not None else None
        nearest = next((run for run in self._chain if run.kind is not Kind.REPORTED), None)
        is_aside = nearest is self._tools_owner or self._is_aside
        return None if nearest is None or nearest.kind is Kind.DRIVER or is_aside else nearest

    def _may_send_in(self, run: LiveRun) -> bool:
        role = role_in(run)
        if run.state.last_call is self.call:
            role = Role.OWN
        elif role is Role.OWN and self.drivers_call is None:
            role = Role.HOOK  # it is made in the span of the agent's call, beside that call
        return run.state.may_send(role, self.call)

    def _refusing(self) -> LiveRun | None:
        """Give the innermost run that refuses the call, if any does."""
        refusing = [run for run in self.runs if not self._may_send_in(run)] or self._leftover_of
        return refusing[0] if refusing else None

    def refuse_if_barred(self) -> None:
        """Raise `Interrupted` if a run refuses the call."""
        if self.may_refuse and self._refusing() is not None:
            raise self.refusal(started=False)

    def refuse_if_barred_or_cut(self) -> None:
        """Raise `Interrupted` if a run refuses the call or is past a deadline. A timer may miss a waiting call."""
        if cut := next((run for run in self._chain if run.check_cut() and run.stopped), None):
            raise self.refusal(started=False, by=cut)
        self.refuse_if_barred()

    def refusal(self, *, started: bool, by: LiveRun | None = None) -> Refusal:
        """Make the error for the call, and first stop the runs inside the refusing one, so that they end gracefully."""
        cut = (run for run in reversed(self.runs) if run.state.is_cut and run.stopped)
        refusing = by or next(cut, None) or self._refusing()
        assert refusing is not None
        if refusing.steerer.doubts_answer:
            refusing.settle(is_answered=False)
        error = refusing.refuse(started=started)
        for run in self._chain:
            if refusing in run.parents.runs or refusing.state.is_closed:
                run.parents.take_refusal(refusing, error)
        return error

    def warn_of_parser(self, reading: Reading, error: Exception) -> None:
        """Warn, once in each run, that a call could not be read.

        The error's text is left out: it may quote a prompt.
        """
        if self.runs and not any(run.meter.has_unread_call for run in self.runs):
            for run in self.runs:
                run.meter.has_unread_call = True
            warn(
                f"A call of the {reading.title} API could not be read ({type(error).__name__}). It went through, but "
                "conditions may miss what it said, and its tokens may be an estimate. Upgrade stopwhen, and check "
                "that the server follows that API."
            )
