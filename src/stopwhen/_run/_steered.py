"""A run among others: whose policies its model calls carry notes from, and give the last answer for."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Collection, Iterator, Sequence

from .._context import Variable, new_variable
from .._ledger._calls import Call
from .._policy._node import Node
from .._policy._record import StopRecord
from ._acting import Acting, Steering
from ._interrupt import Interrupted
from ._refusal import refusal_behind
from ._responses import Audience

_served: Variable[tuple[weakref.ref[Steered], ...]] = new_variable("stopwhen_served", default=())


class Steered(Acting):
    #: Whether it is a framework's run, and whether its driver calls `steer`. Where none does, the wire steers.
    may_answer = steers_itself = True
    #: The error of a last call that has failed.
    excused: BaseException | None = None
    #: Whether its last call chose among tools. If another call follows, that was not the output tool.
    doubts_answer = False
    _outers: Sequence[Steered]
    conversation: str
    audience: Sequence[Audience]

    def _blocks(self) -> list[Steered]:
        return [outer for outer in self._outers if outer in self.audience and not outer.closed]  # type: ignore[comparison-overlap]

    def answers_for(self) -> list[Steered]:
        """Itself, and the blocks in which it is the outermost run that can answer."""
        between = [run for run in self._outers if run.may_answer and not run.closed]
        return [self, *(block for block in self._blocks() if not any(block in run._outers for run in between))]

    def _owing(self) -> list[Steered]:
        return [run for run in (self.answers_for() if self._outers else (self,)) if run.owes_answer]

    @property
    def has_wrap_up(self) -> bool:
        """Whether it may ever have to make a last call."""
        return any(run._plan.wrap_ups for run in self.answers_for())

    @contextlib.contextmanager
    def serving_answer(self, *, is_serving: bool = True) -> Iterator[None]:
        """Around what prepares a model call or checks its answer. A wrap-up does not refuse the model calls in it.

        A tool inside such a block takes one that is not serving.
        """
        own = tuple(map(weakref.ref, self.answers_for()))
        others = tuple(run for run in _served.get() if run not in own)  # as another policy on the agent
        with _served.holding(others + own if is_serving else others):
            yield

    def _is_served(self) -> bool:
        is_on = self.owes_answer or (self.last_stop is not None and self.last_stop.wrapped_up and self.error is None)
        return is_on and not self._interrupter.interrupted and weakref.ref(self) in _served.get()

    @property
    def is_wrapping_up(self) -> bool:
        """Whether its next model call is its last, or that one is going on."""
        return not self.stopped and bool(self._owing())

    @property
    def is_ending(self) -> bool:
        """Whether an `Interrupted` from its work is its own doing."""
        return self.stopped or self.is_wrapping_up

    @property
    def has_begun_last_call(self) -> bool:
        return any(run.last_call is not None and run.last_call.has_begun for run in self.answers_for())

    @property
    def may_be_steered(self) -> bool:
        """If not, `steer` never has anything to say."""
        return bool(self._plan.steers or self.audience)

    def steer(self, call: Call | None, output_tools: Collection[str] = (), *, is_own: bool = True) -> Steering:
        """Ask just before each model call of the agent itself, and not for those of a selector or a sub-agent.

        Unless it `is_own`, the call is an inner team's, which takes notes but is never made the last on the wire.
        """
        assert call is not None
        call.output_tools = output_tools
        if not self.may_be_steered:
            return Steering()
        call.steered_in += (self.conversation,) if is_own else ()
        notes = self.take_all_notes()
        call.notes += notes
        texts = [action.traits.note or "" for action, _ in notes]
        last_calls = [run.last_call for run in self._owing() if run.last_call and run.last_call.call in (None, call)]
        for last in last_calls:
            last.call, last.has_begun = call, True
            texts.append(last.record.instruction or "")
        return Steering("\n\n".join(dict.fromkeys(texts)), bool(last_calls))

    def take_all_notes(self) -> list[tuple[Node, StopRecord]]:
        nudges = (action for run in (self, *self._blocks()) for action in run._plan.actions if action.traits.note)
        return [(action, record) for action in nudges for record in action.take_due()]

    def has_steering(self, call: Call) -> bool:
        """Whether `steer` would say anything."""
        if any(run.has_notes for run in (self, *self._blocks())):
            return True
        return any(run.last_call and run.last_call.call in (None, call) for run in self._owing())

    def give_back(self, call: Call) -> None:
        """It never reached the model."""
        for action, record in call.notes:
            action.due.append(record)
        call.notes = []
        for run in self._owing():
            if run.last_call is not None and run.last_call.call is call:
                run.last_call.call = None

    def warn_that_it_cannot_steer(self, why: str) -> None:
        for run in (self, *self._blocks()):
            run.cannot_steer(why)

    def is_last(self, call: Call | None) -> bool:
        return call is not None and any(run.last_call and run.last_call.call is call for run in self.answers_for())

    def conclude_wrap_up(self, *, is_answered: bool) -> None:
        """Stop, with or without the answer. Does nothing unless a wrap-up is due or has been made."""
        runs = [run for run in self.answers_for() if run.last_call is not None]
        for run in runs:
            run.end_wrap_up(is_answered=is_answered and self.has_begun_last_call)
        if runs and not self.closed:
            self._heed_handles(within_turn=False)
            self.revise(is_answered and self.has_begun_last_call)

    def has_refused(self, error: BaseException | None) -> bool:
        """Whether `error` is a call that its stop refused or cut, however that was wrapped, or a failed last call."""
        if error is None or error is self.excused:
            return error is not None
        if self.is_ending and refusal_behind(error, self.refusal) is not None:
            return True
        is_failing = self.is_wrapping_up and self.has_begun_last_call and not self.is_asking
        if not is_failing or not isinstance(error, Exception) or isinstance(error, Interrupted):
            return False
        logging.getLogger("stopwhen").warning("The last call of a wrap_up() has failed (%s).", type(error).__name__)
        self.conclude_wrap_up(is_answered=False)
        self.excused = error
        return True

    def give_way_to(self, outer: Steered) -> None:
        """Stop if `outer` is wrapping up, whatever for."""
        if outer.is_wrapping_up and (record := outer.reason_to_end) is not None:
            self._stop_with(record.replace(instruction=None))

    @property
    def reason_to_end(self) -> StopRecord | None:
        return self.last_stop or next((run.last_call.record for run in self._owing() if run.last_call), None)
