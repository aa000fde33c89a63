"""Add notes to a request, or make it the last call, where no driver has done so."""

from __future__ import annotations

from .._run._live_run import LiveRun
from ._edits import Edits
from ._watchers import Watchers
from .apis import Reading


class RequestSteerer:
    def __init__(self, reading: Reading, watchers: Watchers, edits: Edits) -> None:
        self._reading, self._edits, self._call, self._blocks = reading, edits, watchers.call, watchers.blocks
        self._is_drivers = watchers.drivers_call is not None
        self._run = watchers.steered_run()
        self._policies = [run for run in watchers.runs if run.conversation in self._call.steered_in]
        self._has_steered = False

    @property
    def run(self) -> LiveRun | None:
        """The run whose agent makes the call, or of two the one that wraps up. None for a call such as a tool's."""
        return next((run for run in self._policies if run.is_wrapping_up), self._run) if self._policies else self._run

    @property
    def is_last(self) -> bool:
        return (run := self.run) is not None and run.steerer.is_last(self._call)

    @property
    def has_become_last(self) -> bool:
        """Whether a wrap-up has come due since `steer`."""
        return (run := self.run) is not None and run.is_wrapping_up and not run.steerer.has_sent_last_call

    def steer(self) -> None:
        """Edit the request. A driver has asked before, but the policy may have fired since, as a hard cap does."""
        run, reading, call = self.run, self._reading, self._call
        if run is None or self._has_steered or not run.steerer.has_steering(call) or self._is_a_tools():
            return
        if self._is_drivers and self.is_last and not call.is_steered_in_http:
            return
        if not (reading.is_known and self._edits.are_allowed):
            self._give_up(run, "its requests are signed" if reading.is_known else "we do not know this API's requests")
            return
        tools = call.output_tools or ()
        steering = run.steerer.steer(call, tools)
        request = reading.with_instruction(self._edits.request, steering.text) if steering else self._edits.request
        if steering.is_last and tools:
            request = reading.with_only(request, tools)
        elif steering.is_last and not self._must_answer_by_tool():
            if (forbidding := reading.without_tools(request)) is None and not self._is_drivers:
                self._give_up(run, f"the {reading.title} API has no way to forbid tools in this call")
                return
            request = forbidding or request
        self._edits.request = request
        self._has_steered = call.is_steered_in_http = steering.is_last

    def _is_a_tools(self) -> bool:
        """Guess, where no driver says so: a tool's call has no sign of tools, and is made while a tool is running."""
        if self._is_drivers or not any(turns.awaits_results for turns in self._blocks):
            return False
        return not self._reading.has_tools() and next(self._reading.history(), None) is None

    def _must_answer_by_tool(self) -> bool:
        """Say whether no text would do. Only a driver knows which tool it is."""
        return self._reading.asks_for_typed_answer() if self._is_drivers else self._reading.forces_a_tool()

    def _give_up(self, run: LiveRun, why: str) -> None:
        run.give_up_answer()
        run.steerer.take_notes()
        run.steerer.warn_that_it_cannot(f"{why}. Add your framework's integration.")

    def note_failure(self) -> None:
        """Keep the steering for the SDK's next try, which looks like a new call."""
        if self.run is not None and not self._is_drivers:
            self.run.steerer.give_back(self._call)

    def note_reply(self) -> None:
        if self.run is not None and self.is_last and not self._is_drivers:
            reading, steerer = self._reading, self.run.steerer
            is_typed = bool(reading.tools) and reading.forces_a_tool()
            steerer.doubts_answer = is_typed and not reading.asks_for_typed_answer()
            steerer.settle(is_answered=is_typed or (bool(reading.text) and not reading.tools))
