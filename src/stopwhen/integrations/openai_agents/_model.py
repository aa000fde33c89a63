"""Watch a run's model calls, through a stand-in for each `Model` that has the same public methods."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from agents import Agent, Model, ModelBehaviorError, ModelResponse, Session, Usage
from agents import is_openai_responses_compaction_aware_session as sends_items_as_stored
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import Response, ResponseCompletedEvent, ResponseOutputMessage, ResponseOutputText

from ..._policy._chunks import Kind
from ..._run._bridge import running_loop
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._responses import CUT
from ..._run._span import Span, current, is_in_condition, role_in, runs_around
from ..._run._state import Role
from ..._run._steering import Steering
from ..._run._streams import add_chunk, wants_chunks
from ._items import field, usage_of
from ._server import Request, with_unsent_results

_PARAMETERS = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")
_KINDS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
    "response.function_call_arguments.delta": "tool_arguments",
    "response.custom_tool_call_input.delta": "tool_arguments",
}
_Send = Callable[[Request], Awaitable[ModelResponse]]
_Open = Callable[[Request], Any]


class WatchedModel:
    """Stands in for a model. `find_call` gives the call that the running code is making, or None to pass it on."""

    def __init__(self, model: Model, find_call: Callable[[], OwnCall | InnerCall | None]) -> None:
        self._model, self._find_call = model, find_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The model's own class, by which the SDK chooses some settings."""
        return type(self._model)

    def get_response(self, *arguments: Any, **named: Any) -> Awaitable[ModelResponse]:
        request, send = _split(self._model.get_response, arguments, named)
        call = self._find_call()
        return send(request) if call is None else call.get(send, request)

    def stream_response(self, *arguments: Any, **named: Any) -> AsyncIterator[Any]:
        request, open_stream = _split(self._model.stream_response, arguments, named)
        call = self._find_call()
        return open_stream(request) if call is None else call.stream(open_stream, request)


def _split(method: Callable[..., Any], arguments: tuple[Any, ...], named: Request) -> tuple[Request, _Open]:
    """Give a call's arguments by name, and a way to make the call with changed ones as the SDK would pass them."""
    positional = _PARAMETERS[: len(arguments)]

    def call(request: Request) -> Any:
        return method(*(request[name] for name in positional), **{name: request[name] for name in named})

    return {**dict(zip(positional, arguments, strict=True)), **named}, call


class OwnCall:
    """The agent's call for its next reply, with its retries.

    A reply that is cut still comes as a response, of its text so far, so that the SDK stores and streams that itself.
    """

    def __init__(self, run: DrivenRun, agent: Agent[Any], session: Session | None, *, keeps_text: bool) -> None:
        self._run, self._source, self._session, self._keeps_text = run, agent.name, session, keeps_text
        self._span_of_turn = current.get()
        self.span = run.model_call(Role.OWN, agent.name)
        self.was_cut = self._is_complete = False
        self.span.is_spared = lambda: self._is_complete
        self._steering: Steering | None = None
        self._streamed: list[str] = []

    def is_made_here_by(self, agent: Agent[Any]) -> bool:
        """Say whether the running code makes this call. A tool's or a guardrail's call is in another span."""
        return current.get() is self._span_of_turn and agent.name == self._source

    def _steered(self, request: Request) -> Request:
        """Give the request with the run's notes, and for a last call with a tool choice of none."""
        if self._steering is None:
            self._steering = self._run.steerer.steer(self.span.call)
        notes, given, settings = self._run.steerer.notes, request["input"], request["model_settings"]
        if not (self._steering or notes.texts):
            return request
        items = [_users_item(given)] if isinstance(given, str) else given
        if self._steering.is_last:  # providers refuse a tool choice without tools
            has_tools = request["tools"] or request["handoffs"] or request.get("prompt")
            settings = dataclasses.replace(settings, tool_choice="none" if has_tools else None)
        noted = notes.added_to(items, self._steering.text, _users_item, _identify)
        return {**request, "input": noted, "model_settings": settings}

    @property
    def _cut_text(self) -> str | None:
        """What HTTP has shown of a reply that a stop or a hard cap has ended early."""
        return None if self.span.call is None else self.span.call.cut_text

    async def get(self, send: _Send, request: Request) -> ModelResponse:
        try:
            with self.span:
                response = await with_unsent_results(lambda whole: self._send(send, whole), self._steered(request))
        except Exception as error:
            return ModelResponse(self._left_by_cut(error), Usage(), None)
        if self._cut_text is not None:
            mark(response.output, self._session)
        return response

    async def _send(self, send: _Send, request: Request) -> ModelResponse:
        """Send the request. A reply that a hard cap has cut short is a response, whichever API it comes from."""
        try:
            return await send(request)
        except ModelBehaviorError:
            if not (self._cut_text and self.span.call and self.span.call.attempt):
                raise
        # The Responses model raises on a reply at its output limit, which the chat model takes as an answer.
        billed = self.span.call.attempt.event().models_usage
        assert billed is not None
        spent, written = billed.prompt_tokens, billed.completion_tokens
        usage = Usage(requests=1, input_tokens=spent, output_tokens=written, total_tokens=spent + written)
        return ModelResponse([cut_message(self._cut_text, self._session)], usage, None)

    async def stream(self, open_stream: _Open, request: Request) -> AsyncIterator[Any]:
        events: Any = None

        async def first_event(whole: Request) -> Any:
            nonlocal events
            events = open_stream(whole)
            return await anext(events, None)

        try:
            with self.span:
                event = await with_unsent_results(first_event, self._steered(request))
            while event is not None:
                yield (shown := self._read(event))
                if shown is not event:
                    return
                with self.span:
                    event = await anext(events, None)
        except Exception as error:
            output = self._left_by_cut(error)
            yield _completed(Response.model_construct(id=FAKE_RESPONSES_ID, status="incomplete", output=output))
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()

    def _read(self, event: Any) -> Any:
        """Show an event to the conditions, and give what the SDK is to get. A capped reply ends as a completed one."""
        name = getattr(event, "type", "")
        self._is_complete |= name == "response.completed"
        if kind := _KINDS.get(name):
            if wants_chunks(self._run):
                add_chunk(self._run, self.span.call, event.delta, kind, self._source)
            if kind == "text":
                self._streamed.append(event.delta)
        elif name in ("response.completed", "response.incomplete") and self._cut_text is not None:
            mark(event.response.output, self._session)
            return event if name == "response.completed" else _completed(event.response)
        elif self.span.call is not None and not self.span.call.is_in_http:
            self._run.note_activity()
        return event

    def _left_by_cut(self, error: Exception) -> list[Any]:
        """Give the output that a refused or cut call leaves. Raises `error` if it is neither.

        If nothing is left, this raises a cancellation, which no retry policy is asked about.
        """
        if not ((isinstance(error, Interrupted) and self._run.is_ending) or self._run.has_refused(error)):
            raise error
        self.was_cut = True
        self._run.steerer.settle(is_answered=False)
        # HTTP holds back the last read of a reply that a cap has broken, so it may know more.
        streamed, read = "".join(self._streamed), self._cut_text or ""
        text = read if read.startswith(streamed) else streamed
        if not (self._keeps_text and text.strip()):
            raise asyncio.CancelledError from None
        return [cut_message(text, self._session)]


class InnerCall:
    """A call of an agent that runs inside the run without a policy of its own, such as an `as_tool()` agent."""

    def __init__(self, run: DrivenRun, source: str, model: str | None) -> None:
        self._run, self._source, self._model = run, source, model

    @staticmethod
    def belongs_to(run: DrivenRun) -> bool:
        """Say whether the running code's calls are this run's to report. HTTP sees those of other threads."""
        is_at_home = not run.state.is_closed and running_loop() is run.loop
        return is_at_home and not is_in_condition() and runs_around()[:1] == [run]

    async def _admit(self) -> Span:
        """Give the call's span, or raise the stop's refusal."""
        await self._run.may_call_model()
        if not self._run.state.may_send(role_in(self._run)):
            raise self._run.refuse(started=False)
        return self._run.model_call(None, self._source, cuttable=False, narrates=False)

    async def _refuse_if_cut_short(self, span: Span) -> None:
        """Raise the stop's refusal for a reply that a hard cap has ended, on which the Responses model would raise."""
        if span.call is not None and span.call.cut_text is not None and not await self._run.may_call_model():
            raise self._run.refuse(started=True) from None

    async def _report(self, usage: Any, span: Span) -> None:
        if usage is not None and not self._run.state.is_closed:
            self._run.note_activity()
            await self._run.add_usage(usage_of(usage), model=self._model, source=self._source, call=span.call)

    async def get(self, send: _Send, request: Request) -> ModelResponse:
        with await self._admit() as span:
            try:
                response = await send(request)
            except ModelBehaviorError:
                await self._refuse_if_cut_short(span)
                raise
        await self._report(response.usage, span)
        return response

    async def stream(self, open_stream: _Open, request: Request) -> AsyncIterator[Any]:
        span = await self._admit()
        async with aclosing(open_stream(request)) as events:
            while True:
                with span:
                    event = await anext(events, None)
                if event is None:
                    return
                if isinstance(event, ResponseCompletedEvent):
                    await self._report(event.response.usage, span)
                elif getattr(event, "type", "") == "response.incomplete":
                    await self._refuse_if_cut_short(span)
                yield event


def _users_item(text: str) -> Any:
    return {"role": "user", "content": text}


def _identify(item: Any) -> object:
    return field(item, "call_id"), field(item, "content")


def _completed(response: Response) -> ResponseCompletedEvent:
    return ResponseCompletedEvent.model_construct(type="response.completed", response=response, sequence_number=0)


def cut_message(text: str, session: Session | None) -> ResponseOutputMessage:
    """Make the message for a cut reply. The provider would refuse its own id without the reasoning before it."""
    part = ResponseOutputText(type="output_text", text=text, annotations=[])
    own_id = f"msg_{uuid4().hex}" if sends_items_as_stored(session) else FAKE_RESPONSES_ID
    message = ResponseOutputMessage(id=own_id, type="message", role="assistant", status="incomplete", content=[part])
    mark([message], session)
    return message


def mark(output: Iterable[Any], session: Session | None) -> None:
    """Mark messages as cut in `provider_data`, which the SDK stores and takes out of every model request.

    A compacting session gets no mark. It sends its items as they are stored, and the API knows neither that field nor a
    fake id. `OpenAIConversationsSession` drops the mark itself.
    """
    for item in () if sends_items_as_stored(session) else output:
        if isinstance(item, ResponseOutputMessage):
            setattr(item, "provider_data", {**(field(item, "provider_data") or {}), CUT: "true"})  # noqa: B010
