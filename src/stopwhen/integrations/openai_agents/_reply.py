"""One model call's reply as it arrives, and what is kept of it at a cut."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from agents import Agent, ModelBehaviorError, ModelResponse
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import ResponseCompletedEvent, ResponseOutputMessage, ResponseOutputText

from ..._policy._chunks import Kind
from ..._run._driven import DrivenRun
from ..._run._responses import CUT
from ..._run._span import Span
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


def cut_message(text: str) -> ResponseOutputMessage:
    """Without the provider's id, which it would refuse without the reasoning that came before."""
    part = ResponseOutputText(type="output_text", text=text, annotations=[])
    message = ResponseOutputMessage(
        id=FAKE_RESPONSES_ID, type="message", role="assistant", status="incomplete", content=[part]
    )
    _mark([message])
    return message


def _mark(output: Iterable[Any]) -> None:
    """The SDK stores `provider_data`, and takes it out of every request."""
    for item in output:
        if isinstance(item, ResponseOutputMessage):
            setattr(item, "provider_data", {**(field(item, "provider_data") or {}), CUT: "true"})  # noqa: B010


class Reply:
    """`give_up` is told when the stop refuses or cuts the call."""

    def __init__(self, run: DrivenRun, span: Span, agent: Agent[Any], give_up: Callable[[], None]) -> None:
        self._run, self._span, self.agent, self._give_up = run, span, agent, give_up
        self.task = asyncio.current_task()
        self.call = span.expect_call(self.task, agent.name)
        self._streamed: list[str] = []

    @property
    def text(self) -> str:
        """The wire holds back the last read of a reply that a cap has broken, which may have the end of its text."""
        streamed, read = "".join(self._streamed), self.call.cut_text or ""
        return read if read.startswith(streamed) else streamed

    def _begin(self) -> None:
        """With `ModelSettings.timeout`, each attempt has a task of its own."""
        self.task = asyncio.current_task()
        self._span.expect_call(self.task, self.agent.name)
        self._span.call = self.call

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
            return ModelResponse([cut_message(self.call.cut_text)], internals.usage_behind(error), None)
        if self.call.cut_text is not None:
            _mark(response.output)
        return response

    async def stream(self, attempt: Callable[[], AsyncIterator[Any]]) -> AsyncIterator[Any]:
        self._begin()
        events, is_watched = attempt(), self._run.watches_streams
        try:
            async for event in events:
                name = getattr(event, "type", "")
                if kind := _KINDS.get(name):
                    if is_watched:
                        self._run.add_chunk(self.call, event.delta, kind, self.agent.name)
                    if kind == "text":
                        self._streamed.append(event.delta)
                elif name in ("response.completed", "response.incomplete") and self.call.cut_text is not None:
                    _mark(event.response.output)
                    if name == "response.incomplete":
                        yield ResponseCompletedEvent.model_construct(**{**vars(event), "type": "response.completed"})
                        return
                elif is_watched and not self.call.was_tried:
                    self._run.stir()
                yield event
        except Exception as error:
            self._end_if_refused(error)
            raise
        finally:
            if isinstance(events, AsyncGenerator):
                await events.aclose()
