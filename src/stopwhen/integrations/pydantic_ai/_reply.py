"""Follow the agent's model call, and cut its reply."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from pydantic_ai import ModelRequestNode, RunContext
from pydantic_ai.messages import AgentStreamEvent, FinalResultEvent, ModelResponse, TextPart

from ..._ledger._calls import Call
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._span import Span
from ..._run._state import Role
from ..._run._streams import add_chunk, wants_chunks
from . import _internals as internals
from ._messages import chunk_of, marked, trimmed


class Reply:
    """How far the reply to the agent's latest model call has come."""

    def __init__(self, run: DrivenRun, source: str) -> None:
        self._run, self._source = run, source
        #: The node that is running, if it is a model request.
        self.node: ModelRequestNode[Any, Any] | None = None
        #: The model call, until its response has come.
        self.call: Call | None = None
        #: Whether the response has come, until its node ends.
        self.has_come = False
        #: Whether the stop has left no reply that could be the output. The run then ends.
        self.is_cut = False
        #: Whether the reply is a text that a hard cap has cut short. It may still be the output.
        self.is_cut_short = False
        #: The text of the chunk at which a condition cut the stream.
        self._withheld = ""

    def marked(self, response: ModelResponse) -> ModelResponse:
        return marked(response, sent=self.call.cut_text if self.call else None, withheld=self._withheld)

    async def stop_at_cap(self, ctx: RunContext[Any]) -> None:
        """Let the hard cap that has shortened the reply stop the run.

        Half a text is no typed output, and to ask for another would use up a retry. So a typed reply counts as cut.
        """
        self.is_cut_short = not await self._run.may_call_model()
        self.is_cut |= self.is_cut_short and not internals.may_output_str(ctx)

    async def until_cut(
        self, ctx: RunContext[Any], events: AsyncIterator[AgentStreamEvent], opening: Span
    ) -> AsyncIterator[AgentStreamEvent]:
        """Pass on a model's stream until a cut, which keeps the text so far and raises nothing in the reader."""
        opening.stop_cutting()
        call = opening.call
        assert call is not None
        own_call = Call() if wants_chunks(self._run) else None  # the agent's other policies share the real one
        latest, ends_in_text = None, False
        while True:
            reading = self._run.work(Role.HOOK, cuttable=not self.has_come)
            reading.call, reading.source = call, self._source  # the first read may send the request
            try:
                with reading:
                    event = await anext(events)
                if own_call is not None and not call.is_in_http:
                    self._show(own_call, event)
            except StopAsyncIteration:
                if call.cut_text is not None and not self.has_come:
                    await self.stop_at_cap(ctx)
                break
            except Exception as error:
                is_stop = isinstance(error, Interrupted) and self._run.is_ending  # and not another policy's
                if not (is_stop or (self._run.steerer.is_last(call) and self._run.has_refused(error))):
                    raise
                self.is_cut = not self.has_come
                break
            ends_in_text |= isinstance(event, FinalResultEvent) and isinstance(getattr(latest, "part", None), TextPart)
            latest = event
            yield event
        # If a call is the final result, `run_stream` raises when it finds that call gone.
        self._edit_streamed(call.cut_text, keep_calls=not ends_in_text)

    def _show(self, call: Call, event: AgentStreamEvent) -> None:
        """Show a chunk to the conditions. If one cuts the stream there, the reply does not keep that chunk."""
        text, kind = chunk_of(event)
        try:
            add_chunk(self._run, call, text, kind, self._source)
        except Interrupted:
            self._withheld = text if kind == "text" else ""
            raise

    def _edit_streamed(self, sent: str | None, *, keep_calls: bool) -> None:
        """Mark the final response of a stream that has ended early, and trim it if it was cut."""
        is_cut, withheld = self.is_cut, self._withheld

        def edit(response: ModelResponse) -> ModelResponse:
            response = marked(response, sent=sent, withheld=withheld)
            return trimmed(response, keep_calls=keep_calls) if is_cut else response

        if self.node is not None and (is_cut or sent is not None):
            internals.edit_streamed(self.node, edit)
