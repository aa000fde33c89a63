"""One model call's reply as it arrives, and what is kept of it at a cut."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any
from uuid import uuid4

from agents import Agent, ModelBehaviorError, ModelResponse, Session, is_openai_responses_compaction_aware_session
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseCompletedEvent, ResponseOutputMessage, ResponseOutputText

from ..._policy._chunks import Kind
from ..._run._driven import DrivenRun
from ..._run._responses import CUT
from ..._run._span import Span
from ..._run._streams import add_chunk, wants_chunks
from . import _internals as internals
from ._items import field

_KINDS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
    "response.function_call_arguments.delta": "tool_arguments",
    "response.custom_tool_call_input.delta": "tool_arguments",
}


def _sends_items_as_stored(session: Session | None) -> bool:
    """To have them compacted, with any fake id and `provider_data`, which the API does not know."""
    return is_openai_responses_compaction_aware_session(session)


def cut_message(text: str, session: Session | None) -> ResponseOutputMessage:
    """Make the message for a cut reply. The provider would refuse its own id without the reasoning before it."""
    part = ResponseOutputText(type="output_text", text=text, annotations=[])
    own_id = f"msg_{uuid4().hex}" if _sends_items_as_stored(session) else FAKE_RESPONSES_ID
    message = ResponseOutputMessage(id=own_id, type="message", role="assistant", status="incomplete", content=[part])
    _mark([message], session)
    return message


def _mark(output: Iterable[Any], session: Session | None) -> None:
    """Mark messages as cut in `provider_data`, which the SDK stores and takes out of every model request."""
    for item in () if _sends_items_as_stored(session) else output:
        if isinstance(item, ResponseOutputMessage):
            setattr(item, "provider_data", {**(field(item, "provider_data") or {}), CUT: "true"})  # noqa: B010


class Reply:
    """`give_up` is told when the stop refuses or cuts the call."""

    def __init__(
        self, run: DrivenRun, span: Span, agent: Agent[Any], session: Session | None, give_up: Callable[[], None]
    ) -> None:
        self._run, self._span, self.agent, self._session, self._give_up = run, span, agent, session, give_up
        self.task = asyncio.current_task()
        self.call = span.expect_call(self.task, agent.name)
        self._streamed: list[str] = []

    @property
    def text(self) -> str:
        """The reply so far. HTTP holds back the last read of a reply that a cap has broken, so it may know more."""
        streamed, read = "".join(self._streamed), self.call.cut_text or ""
        return read if read.startswith(streamed) else streamed

    def _begin(self) -> None:
        """Note the task of this attempt. With `ModelSettings.timeout`, each has its own."""
        self.task = asyncio.current_task()
        self._span.expect_call(self.task, self.agent.name, self.call)

    def _end_if_refused(self, error: Exception) -> None:
        if self._run.has_refused(error):
            self._give_up()
            raise asyncio.CancelledError from None  # which no retry policy is asked about

    async def get(self, attempt: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        self._begin()
        try:
            response = await attempt()
        except Exception as error:
            self._end_if_refused(error)
            if not (self.call.cut_text and isinstance(error, ModelBehaviorError)):
                raise
            # The Responses model raises on a reply at its output limit, which the chat model takes as an answer.
            return ModelResponse([cut_message(self.call.cut_text, self._session)], internals.usage_behind(error), None)
        if self.call.cut_text is not None:
            _mark(response.output, self._session)
        return response

    async def stream(self, attempt: Callable[[], AsyncIterator[Any]]) -> AsyncIterator[Any]:
        self._begin()
        events, is_watched = attempt(), wants_chunks(self._run)
        try:
            async for event in events:
                name = getattr(event, "type", "")
                if kind := _KINDS.get(name):
                    if is_watched:
                        add_chunk(self._run, self.call, event.delta, kind, self.agent.name)
                    if kind == "text":
                        self._streamed.append(event.delta)
                elif name in ("response.completed", "response.incomplete") and self.call.cut_text is not None:
                    _mark(event.response.output, self._session)
                    if name == "response.incomplete":
                        yield ResponseCompletedEvent.model_construct(**{**vars(event), "type": "response.completed"})
                        return
                elif is_watched and not self.call.is_in_http:
                    self._run.note_activity()
                yield event
        except Exception as error:
            self._end_if_refused(error)
            raise
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
