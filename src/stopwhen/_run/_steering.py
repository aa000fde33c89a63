"""Decide what a run's model calls are told: the notes of nudges, and a wrap-up's instruction to answer.

A run also speaks for the `stop_when` blocks around it. Every run passes on the blocks' notes, and the outermost run in
a block makes that block's last call.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .._ledger._calls import Call
from .._policy._node import Node
from .._policy._plan import Plan
from .._policy._record import StopRecord
from .._warn import warn
from ._notes import Notes
from ._state import RunState


@dataclass(frozen=True)
class Steering:
    """What to change in one model call. `text` is a note for the end of its request, and no part of the history."""

    text: str = ""
    #: If so, the model may use no tool but its output tool.
    is_last: bool = False

    def __bool__(self) -> bool:
        return bool(self.text)


class Steered(Protocol):
    """What a steerer needs of its run, and of a block's."""

    state: RunState
    plan: Plan
    steerer: Steerer
    conversation: str

    def settle(self, *, is_answered: bool) -> None: ...


class Steerer:
    """Steers the model calls of one run."""

    def __init__(self, run: Steered) -> None:
        self._run = run
        #: The runs of the blocks around it, and of those, the ones whose last call it makes.
        self.blocks: Sequence[Steered] = ()
        self.answered_blocks: Sequence[Steered] = ()
        #: The error of a last call that has failed.
        self.failure: BaseException | None = None
        #: Whether its last call chose among tools. If another call follows, that was not the output tool.
        self.doubts_answer = False
        self.notes = Notes()
        #: By agent, the tools of its latest request in HTTP, which its last call must repeat.
        self.tools_sent: dict[str, Any] = {}
        self._has_warned = False

    def _answered(self) -> list[Steered]:
        """List the run, and the live blocks whose last call it makes."""
        return [self._run, *(block for block in self.answered_blocks if not block.state.is_closed)]

    def _with_blocks(self) -> list[Steered]:
        """List the run, and all the live blocks around it."""
        return [self._run, *(block for block in self.blocks if not block.state.is_closed)]

    def _nudges(self) -> list[Node]:
        return [action for run in self._with_blocks() for action in run.plan.actions if action.traits.note]

    @property
    def may_steer(self) -> bool:
        """Whether `steer` can ever have anything to say."""
        return bool(self._run.plan.steers or self.blocks)

    @property
    def has_wrap_up(self) -> bool:
        """Whether the run may ever have to make a last call."""
        return any(run.plan.wrap_ups for run in self._answered())

    @property
    def has_notes(self) -> bool:
        """Whether a nudge of the run's own policy is due."""
        return any(action.due and action.traits.note for action in self._run.plan.actions)

    @property
    def owed(self) -> StopRecord | None:
        """The stop that waits for this run's last call, if one does."""
        if self._run.state.stopped:
            return None
        return next((run.state.record for run in self._answered() if run.state.owes_answer), None)

    @property
    def has_sent_last_call(self) -> bool:
        return any(run.state.has_sent_last_call for run in self._answered())

    def is_last(self, call: Call | None) -> bool:
        return call is not None and self.has_sent_last_call and any(r.state.last_call is call for r in self._answered())

    def has_steering(self, call: Call) -> bool:
        """Say whether `steer` would have anything for that call."""
        return self.may_steer and (
            any(run.steerer.has_notes for run in self._with_blocks())
            or any(run.state.wants_last_call(call) for run in self._answered())
        )

    def steer(self, call: Call | None, output_tools: Collection[str] = (), *, is_own: bool = True) -> Steering:
        """Give what the agent's next model call is to be told. A selector's or a sub-agent's call is not steered.

        Without `is_own`, the call is an inner team's, which takes notes but is never made the last in HTTP.
        """
        assert call is not None
        call.output_tools = output_tools
        if not self.may_steer:
            return Steering()
        call.steered_in += (self._run.conversation,) if is_own else ()
        notes = self.take_notes()
        call.notes += tuple(notes)
        instructions = [text for run in self._answered() if (text := run.state.take_last_call(call))]
        texts = dict.fromkeys([*(action.traits.note or "" for action, _ in notes), *instructions])
        return Steering("\n\n".join(texts), bool(instructions))

    def possible_texts(self) -> list[str]:
        """List all that the run could ever tell its model, in the order in which `steer` joins it."""
        nudges = (action.traits.note for action in self._nudges())
        wrap_ups = (node.condition.instruction for run in self._answered() for node in run.plan.wrap_ups)
        return list(dict.fromkeys(filter(None, (*nudges, *wrap_ups))))

    def take_notes(self) -> list[tuple[Node, StopRecord]]:
        return [(action, record) for action in self._nudges() for record in action.take_due()]

    def give_back(self, call: Call) -> None:
        """Keep a call's steering for the next call, because this one never reached the model."""
        for action, record in call.notes:
            action.due.append(record)
        call.notes = ()
        for run in self._answered():
            run.state.give_back(call)

    def settle(self, *, is_answered: bool) -> None:
        """End the wrap-ups that this run answers for, or correct whether they got their answer."""
        runs = [run for run in self._answered() if run.state.has_wrapped_up]
        is_answered = is_answered and self.has_sent_last_call
        for run in dict.fromkeys([*reversed(runs), self._run] if runs else []):
            run.settle(is_answered=is_answered)

    def note_failed_last_call(self, error: Exception) -> None:
        """End the wrap-up without an answer, because its last call has failed."""
        logging.getLogger("stopwhen").warning("The last call of a wrap_up() has failed (%s).", type(error).__name__)
        self.settle(is_answered=False)
        self.failure = error

    def warn_that_it_cannot(self, why: str, *, for_blocks: bool = True) -> None:
        """Warn, once for each run, that wrap-ups and nudges cannot work here."""
        for run in self._with_blocks() if for_blocks else [self._run]:
            if run.plan.steers and not run.steerer._has_warned:
                run.steerer._has_warned = True
                warn(f"A wrap_up() is a plain stop here, and a nudge() does nothing, because {why}")
