"""Add notes to a request, or make it the last call, where no driver has done so."""

from __future__ import annotations

from .._ledger._calls import Call
from .._run._acting import Steering
from .._run._life_cycle import LifeCycle
from ._edits import Edits
from ._watchers import Watchers
from .apis import Reading


class Steerer:
    def __init__(self, reading: Reading, watchers: Watchers, edits: Edits, own: Call) -> None:
        self._reading, self._edits = reading, edits
        self._is_drivers = watchers.call is not None
        self.call = watchers.call or own
        self._run = watchers.steered_run()
        self._blocks = watchers.blocks
        self._policies = [run for run in watchers.runs if run.conversation in self.call.steered_in]
        self._has_steered = False

    @property
    def run(self) -> LifeCycle | None:
        """The run whose agent makes the call, or of two the one that wraps up. None for a call such as a tool's."""
        return next((run for run in self._policies if run.is_wrapping_up), self._run)

    @property
    def is_last(self) -> bool:
        return self.run is not None and self.run.is_last(self.call)

    @property
    def has_become_last(self) -> bool:
        """Whether a wrap-up has come due since `steer`."""
        run = self.run
        return run is not None and run.is_wrapping_up and not run.has_begun_last_call

    def steer(self) -> None:
        """A driver has asked before, but the policy may have fired since, as a hard cap does on seeing the request."""
        run, reading = self.run, self._reading
        if run is None or self._has_steered or not run.has_steering(self.call) or self._is_a_tools():
            return
        tools = self.call.output_tools or ()
        if self._is_drivers and self.is_last and not self.call.is_steered_on_wire:
            return
        if not self._edits.are_allowed:
            self._cannot("its requests are signed")
            return
        steering: Steering = run.steer(self.call, tools)
        request = reading.with_instruction(self._edits.request, steering.text) if steering else self._edits.request
        if steering.is_last and tools:
            request = reading.with_only(request, tools)
        elif steering.is_last and not self._must_answer_by_tool():
            if (forbidding := reading.without_tools(request)) is None and not self._is_drivers:
                self._cannot(f"the {reading.title} API has no way to forbid tools in this call")
                return
            request = forbidding or request
        self._edits.request, self._has_steered = request, steering.is_last
        self.call.is_steered_on_wire = steering.is_last

    def _is_a_tools(self) -> bool:
        """Where no driver says so, a tool's own call is one with no sign of tools, made while a tool is running."""
        reading = self._reading
        if self._is_drivers or not any(block.awaits_results for block in self._blocks):
            return False
        return not reading.has_tools() and next(reading.history(), None) is None

    def _must_answer_by_tool(self) -> bool:
        """Then no text would do. Only a driver knows which tool it is."""
        return self._reading.asks_for_typed_answer() if self._is_drivers else self._reading.forces_a_tool()

    def _cannot(self, why: str) -> None:
        assert self.run is not None
        self.run.conclude_wrap_up(is_answered=False)
        self.run.take_all_notes()
        self.run.warn_that_it_cannot_steer(f"{why}. Add your framework's integration.")

    def note_failure(self) -> None:
        """An SDK's next try looks like a new call."""
        if self.run is not None and not self._is_drivers:
            self.run.give_back(self.call)

    def note_reply(self) -> None:
        if self.run is not None and self.is_last and not self._is_drivers:
            reading = self._reading
            is_typed = bool(reading.tools) and reading.forces_a_tool()
            self.run.doubts_answer = is_typed and not reading.asks_for_typed_answer()
            self.run.conclude_wrap_up(is_answered=is_typed or (bool(reading.text) and not reading.tools))
