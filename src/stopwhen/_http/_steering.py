"""Add notes to a request, or make it the last call, as far as no driver has done so."""

from __future__ import annotations

from .._run._live_run import LiveRun
from .._run._steering import Steering
from ._edits import Edits
from ._request_notes import RequestNotes
from ._watchers import Watchers
from .apis import Json, Reading


class RequestSteerer:
    """Steers one request in HTTP."""

    def __init__(self, reading: Reading, watchers: Watchers, edits: Edits) -> None:
        self._reading, self._watchers, self._edits, self._call = reading, watchers, edits, watchers.call
        self._is_drivers = watchers.drivers_call is not None
        self._run = watchers.steered_run()
        #: The runs whose drivers have steered the call. There are several if one agent has several policies.
        self._policies = [run for run in watchers.runs if run.conversation in self._call.steered_in]
        self._texts: list[str] = []
        self._has_steered = False

    @property
    def run(self) -> LiveRun | None:
        """The run whose agent makes the call, or of two the one that wraps up. None for a call such as a tool's."""
        return next((run for run in self._policies if run.is_wrapping_up), self._run)

    @property
    def is_last(self) -> bool:
        return (run := self.run) is not None and run.steerer.is_last(self._call)

    @property
    def has_become_last(self) -> bool:
        """Whether a wrap-up has come due since `steer`."""
        return (run := self.run) is not None and run.is_wrapping_up and not run.steerer.has_sent_last_call

    def steer(self) -> None:
        """Edit the request. A driver may have steered it, but the policy may have fired since, as a hard cap does."""
        run, call = self.run, self._call
        if run is None or self._has_steered or not (run.steerer.may_steer or self._policies):
            return
        is_drivers_last = self._is_drivers and self.is_last and not call.is_steered_in_http
        has_news = not is_drivers_last and run.steerer.has_steering(call) and not self._is_made_by_a_tool()
        if not (self._reading.is_known and self._edits.are_allowed):
            if has_news:
                self._give_up(run, "its requests are signed" if self._reading.is_known else "we do not know this API")
            return
        drivers = [text for one in self._watchers.runs for text in one.steerer.notes.texts] if self._is_drivers else []
        notes = self._edits.notes = RequestNotes(self._reading, run.steerer, drivers)
        steering = run.steerer.steer(call, call.output_tools or ()) if has_news else Steering()
        self._texts += [steering.text] if steering else []
        if self._texts:
            notes.add("\n\n".join(self._texts))
        if is_drivers_last:
            self._restore_tools(run)
        elif steering.is_last:
            self._has_steered = call.is_steered_in_http = True
            self._forbid_tools(run, self._reading.request)
        elif self._is_drivers and run.steerer.has_wrap_up:
            run.steerer.tools_sent[self._watchers.source] = self._reading.tool_definitions(), self._reading.tool_names()

    def _restore_tools(self, run: LiveRun) -> None:
        """Put back the tools that a framework has forbidden by leaving them out. Claude's thinking is bound to them."""
        reading = self._reading
        tools, names = run.steerer.tools_sent.get(self._watchers.source, ([], []))
        if len(tools) > len(reading.tool_definitions()) or len(names) > len(reading.tool_names()):
            self._forbid_tools(run, reading.with_tools(reading.request, tools))
        elif not self._call.output_tools and reading.is_claude:  # on Bedrock, most frameworks know no way to
            self._forbid_tools(run, reading.request)

    def _forbid_tools(self, run: LiveRun, request: Json) -> None:
        reading = self._reading
        if self._call.output_tools:
            request = reading.with_only(request, list(self._call.output_tools))
        elif not self._must_answer_by_tool():
            if (forbidding := reading.without_tools(request)) is None and not self._is_drivers:
                self._give_up(run, f"the {reading.title} API has no way to forbid tools in this call")
            request = forbidding or request
        if request != reading.request:
            self._edits.with_tool_choice = request

    def _is_made_by_a_tool(self) -> bool:
        """Guess whether a tool makes the call, where no driver says: a tool is running, and the request shows none."""
        if self._is_drivers or not any(block.awaits_results for block in self._watchers.blocks):
            return False
        return not self._reading.has_tools() and next(self._reading.history(), None) is None

    def _must_answer_by_tool(self) -> bool:
        """Say whether the answer has to be a tool call. Only a driver knows which tool that is."""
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
        """End the wrap-up if this was its last call, and no driver will report that."""
        if self.run is not None and self.is_last and not self._is_drivers:
            reading, steerer = self._reading, self.run.steerer
            is_typed = bool(reading.tools) and reading.forces_a_tool()
            steerer.doubts_answer = is_typed and not reading.asks_for_typed_answer()
            steerer.settle(is_answered=is_typed or (bool(reading.text) and not reading.tools))
