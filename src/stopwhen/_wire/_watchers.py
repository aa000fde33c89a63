"""The runs that a model call is made in."""

from __future__ import annotations

from typing import Any, cast

from .._context import Variable, new_variable
from .._ledger._calls import Call
from .._ledger._ledger import enclosing
from .._run._block import BlockRun
from .._run._bridge import Loop
from .._run._handle import entered
from .._run._lanes import asking
from .._run._life_cycle import LifeCycle
from .._run._refusal import Refusal, refusal
from .._run._span import current, finders, runs_around
from .._run._streams import Stream
from .._warn import warn
from ._conversations import Conversations
from .apis import Reading

#: The `stop_when` blocks that the running code was started in, outermost first.
blocks: Variable[tuple[Conversations, ...]] = new_variable("stopwhen_blocks", default=())
#: All that says whose work the running code is.
CONTEXT: tuple[Variable[Any], ...] = (current, blocks, entered, asking, enclosing)


def may_be_watched() -> bool:
    """All that a request outside any run pays for."""
    return current.get() is not None or bool(asking.get() or (finders and runs_around()))


class Watchers:
    def __init__(self, chain: list[LifeCycle], runs: list[LifeCycle], loop: Loop) -> None:
        #: All the runs around the call, innermost first, and those of them that the wire counts it for.
        self._chain, self.runs = chain, runs
        self.blocks = blocks.get()
        #: The call, if its run may give it as a last one.
        self.own_call: Call | None = None
        span, is_a_conditions = current.get(), bool(asking.get())
        #: The driver's call that this one is an attempt at, if any.
        self.call = None if span is None or is_a_conditions else span.open_call(loop)
        self.driver = span._run() if span is not None and self.call else None
        #: The run whose tool makes the call, if any.
        self._tools_owner = span._run() if span is not None and span.is_tool else None
        self.source = span.source if span is not None and self.call else None
        is_told = is_a_conditions or (span is not None and self.call is not None and span.narrates)
        #: The blocks that learn from the wire what was said.
        self.audience = [] if is_told else [block for block in self.blocks if not block.run.closed]
        if self.call is None:
            self.source = self.speaker()

    @staticmethod
    def here(loop: Loop) -> Watchers | None:
        nearest = [*(cast(LifeCycle, run) for ref in asking.get()[::-1] if (run := ref())), *runs_around()]
        chain = list(dict.fromkeys(run for near in nearest for run in (near, *near._outers) if not run.closed))
        runs = list(dict.fromkeys(run for near in chain if near.is_metered for run in (near, *near._outers)))
        if runs or any(block.run.bars_leftovers for block in blocks.get()):
            return Watchers(chain, [run for run in runs if not run.closed], loop)
        return None

    def speaker(self) -> str:
        return self._chain[0].speaker if self._chain else "assistant"

    def steered_run(self) -> LifeCycle | None:
        if self.call is not None:
            return self.driver if self.call.output_tools is not None else None
        nearest = next((run for run in self._chain if run.may_be_metered), None)
        is_aside = nearest is self._tools_owner or bool(asking.get())
        return None if nearest is None or nearest.steers_itself or is_aside else nearest

    def _bars(self, run: LifeCycle) -> bool:
        return run.is_spent() or (run.bars_others() and not run.is_last(self.own_call))

    def _refusing(self) -> LifeCycle | None:
        ended = (block.run for block in self.blocks if block.run.bars_leftovers)
        return next((run for run in (*self.runs, *ended) if self._bars(run)), None)

    def refuse_if_spent(self) -> None:
        if self._refusing() is not None:
            raise self.refusal(started=False)

    def refuse_if_spent_or_cut(self) -> None:
        """For a call that waits, where no alarm may reach it."""
        if cut := next((run for run in self._chain if run.is_cut(ask_servers=False) and run.stopped), None):
            raise self.refusal(started=False, by=cut)
        self.refuse_if_spent()

    @property
    def is_integrated(self) -> bool:
        """Whether the nearest run has a driver, which ends it gracefully at a refusal."""
        return bool(self._chain) and self._chain[0].may_be_metered and not isinstance(self._chain[0], BlockRun)

    def stream(self, source: str) -> Stream:
        return Stream(() if asking.get() else self.runs, source)

    def refusal(self, *, started: bool, by: LifeCycle | None = None) -> Refusal:
        """The runs inside the one that refuses are stopped first, so that their drivers end them gracefully."""
        cut = (block.run for block in self.blocks if block.run.was_cut)
        refusing = by or next(cut, None) or self._refusing()
        assert refusing is not None
        if refusing.doubts_answer:
            refusing.revise(False)
        error = refusing.refusal = refusal(refusing.reason_to_end, started=started)
        for run in self._chain:
            if refusing in run._outers or refusing.closed:
                run.heed(refusing)
                run.refusal = error
        return error

    def warn_of_parser(self, reading: Reading, error: Exception) -> None:
        """Only the error's class is named, since its text may quote a prompt."""
        if self.runs and not any(run.has_warned_of_wire for run in self.runs):
            for run in self.runs:
                run.has_warned_of_wire = True
            warn(
                f"A call of the {reading.title} API could not be read ({type(error).__name__}). It went through, but "
                "conditions may miss what it said, and its tokens may be an estimate. Upgrade stopwhen, and check "
                "that the server follows that API."
            )
