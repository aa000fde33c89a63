"""Watch the replies that chat models stream, for the conditions and for what a cut leaves of them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, CallbackManager
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from ..._context import Variable
from ..._ledger._calls import Call
from ..._policy._chunks import Kind
from ..._run._driven import DrivenRun
from ..._run._interrupt import Interrupted
from ..._run._refusal import Refusal, refusal_behind
from ..._run._responses import CUT
from ..._run._span import Span
from ..._run._state import Role
from ..._run._streams import add_chunk, wants_chunks
from ._messages import reasoning_of

_child_config = Variable(var_child_runnable_config)
#: By the type of an event's delta: its kind, and the key of its text.
_DELTAS: dict[str, tuple[Kind, str]] = {
    "text-delta": ("text", "text"),
    "reasoning-delta": ("thinking", "reasoning"),
    "tool-call-delta": ("tool_arguments", "args"),
}


@dataclass
class _Reply:
    """What one chat model call has given so far."""

    name: str | None
    #: The run's tokens when it was asked for.
    usage_before: object
    #: The call under which the conditions get its chunks.
    call: Call | None = None
    texts: list[str] = field(default_factory=list)
    #: A model may give both chunks and events. Only those that come first are read.
    last_chunk: BaseMessage | None = None
    has_events: bool = False
    id_of_events: str | None = None
    #: What the HTTP layer has of it, if that has cut it.
    cut_text: str | None = None
    #: Whether it answers the agent's conversation, and no question that middleware has asked.
    is_the_agents: bool = False


class ReplyWatcher(BaseCallbackHandler):
    """Shows the chunks of one task's model calls to the conditions, and keeps their text for a cut.

    It lacks the `tap_output_*` methods, which would make those calls stream.
    """

    run_inline = raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, run: DrivenRun) -> None:
        self._run, self._wants_chunks = run, wants_chunks(run)
        self._span: Span | None = None
        self._call: Call | None = None
        #: The last message of the agent's request, if it has one. A call that sends it is the agent's own.
        self._latest: Sequence[BaseMessage] = ()
        self._open: dict[UUID, _Reply] = {}
        #: The latest reply that is meant for the user.
        self._shown: _Reply | None = None
        #: The refusal that has ended one of the calls.
        self._error: Refusal | None = None
        self._has_answer = False

    def added_to(self, config: RunnableConfig) -> RunnableConfig:
        """Give the config with this watcher in place of any other, and first, to get a chunk before the user does."""
        given = config.get("callbacks")
        manager = given.copy() if isinstance(given, BaseCallbackManager) else CallbackManager.configure(given)
        for handlers in (manager.handlers, manager.inheritable_handlers):
            handlers[:] = [self, *(one for one in handlers if not isinstance(one, ReplyWatcher))]
        return {**config, "callbacks": manager}

    @contextmanager
    def watching(self, span: Span, history: Sequence[BaseMessage]) -> Iterator[None]:
        """Watch the replies within the span of the agent's call, whose request has that history."""
        self._span, self._call, self._latest = span, span.call, history[-1:]
        with _child_config.holding(self.added_to(_child_config.get() or {})):
            yield
        # Retrying middleware puts a message of its own in the place of a call that was cut.
        if self._error is not None and not self._has_answer:
            raise self._error

    @property
    def was_cut_short(self) -> bool:
        return self._call is not None and self._call.cut_text is not None

    def kept(self) -> list[AIMessage]:
        """Give the text of a cut reply. Providers refuse a blank message, unsigned thinking and half a tool call."""
        if (reply := self._shown) is None:
            return []
        text = "".join(reply.texts)
        # The HTTP layer's text of a stream ends with the chunk that a condition objected to.
        if not (text or any(run.state.is_cut_by_stream for run in (self._run, *self._run.parents.live()))):
            text = reply.cut_text or ""
        streamed_as = reply.id_of_events or (reply.last_chunk.id if reply.last_chunk else None)
        message = AIMessage(text, id=streamed_as, name=reply.name, response_metadata={CUT: "true"})
        return [message] if text.strip() else []

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any) -> None:
        # Refuse a retry, also of a model that the HTTP layer cannot refuse. Other handlers are then not told of it, and
        # Python may warn that LangChain's `ahandle_event` was never awaited.
        if self._error is not None:
            raise self._error
        reply = self._open[run_id] = _Reply((about.get("metadata") or {}).get("lc_agent_name"), self._run.meter.usage)
        reply.is_the_agents = any(latest is message for latest in self._latest for message in reversed(messages[0]))
        if self._span is not None and reply.is_the_agents:  # middleware that rejects a reply may ask for another
            self._span.restate(Role.OWN)
        if TAG_NOSTREAM not in (about.get("tags") or ()):
            self._shown = reply
            if self._call is not None:
                self._call.cut_text = None  # it was an earlier call's

    def on_llm_end(self, response: Any, *, run_id: UUID, **about: Any) -> None:
        if reply := self._open.pop(run_id, None):
            self._has_answer, reply.cut_text = True, self._call.cut_text if self._call else None
            if self._span is not None and reply.is_the_agents:  # later middleware now has it to check
                self._span.restate(Role.CHECK)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **about: Any) -> None:
        if (reply := self._open.pop(run_id, None)) and self._run.has_refused(error):
            self._error = refusal_behind(error, self._run.refusal)
            reply.cut_text = self._error.cut_text if self._error else None
            if error is self._run.steerer.failure:  # a last call that has failed is not repeated
                self._error = self._run.refuse(started=True)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **about: Any) -> None:
        reply, message = self._open.get(run_id), getattr(chunk, "message", None)
        if reply is None or reply.has_events:
            return
        content = token if message is None else message.content
        text = content if isinstance(content, str) else "" if message is None else str(message.text)
        if self._wants_chunks and not self._is_in_http(reply):
            if message is not None:
                if usage := getattr(message, "usage_metadata", None):
                    add_chunk(self._run, reply.call, "", source=reply.name, input_tokens=usage["input_tokens"])
                self._show(reply, reasoning_of(message) or "", "thinking")
                for piece in getattr(message, "tool_call_chunks", ()):
                    self._show(reply, piece["args"] or "", "tool_arguments")
            self._show(reply, text, "text")
        reply.texts.append(text)
        reply.last_chunk = message

    def on_stream_event(self, event: Mapping[str, Any], *, run_id: UUID, **about: Any) -> None:
        if (reply := self._open.get(run_id)) is None:
            return
        if event["event"] == "message-start":
            reply.id_of_events, reply.has_events = event.get("id") or None, not reply.texts
        elif reply.has_events and (delta := event.get("delta")) and delta.get("type") in _DELTAS:
            kind, key = _DELTAS[delta["type"]]
            if self._wants_chunks and not self._is_in_http(reply):
                self._show(reply, delta[key], kind)
            if kind == "text":
                reply.texts.append(delta[key])

    def _is_in_http(self, reply: _Reply) -> bool:
        """Say whether HTTP shows the reply's chunks, so that this watcher must not.

        Without a driver's call, any HTTP traffic of the run since the reply's start is taken for it. So a model in this
        process is not watched if an HTTP call overlaps its start.
        """
        if reply.call is None:
            reply.call, run = Call(), self._run
            has_traffic = bool(run.meter.attempts) or run.meter.usage != reply.usage_before
            reply.call.is_in_http = has_traffic if self._call is None else self._call.is_in_http
        return reply.call.is_in_http

    def _show(self, reply: _Reply, text: str, kind: Kind) -> None:
        if text:
            add_chunk(self._run, reply.call, text, kind, reply.name)


def _is_no_cut(record: logging.LogRecord) -> bool:
    """Say whether to keep a log record. LangChain logs whatever a handler raises, and a cut is no fault."""
    arguments = record.args if isinstance(record.args, tuple) else ()
    return not (arguments[:1] == (ReplyWatcher.__name__,) and str(arguments[-1]).startswith(Interrupted.__name__))


logging.getLogger(CallbackManager.__module__).addFilter(_is_no_cut)
