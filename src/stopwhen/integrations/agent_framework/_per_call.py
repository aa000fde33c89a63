"""Keep a cut from breaking or repeating the write of a history that is written at each model call.

That write happens inside the call. Every policy on the agent wraps the call, so what they know of it is kept in its
context.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import AsyncIterator
from typing import Any

from agent_framework import ChatContext, ChatResponse, ResponseStream

from ..._run._interrupt import Interrupted
from ..._run._span import Span

_STREAM, _HAS_ENDED = "stopwhen_stream", "stopwhen_stream_has_ended"


def spare_write(context: ChatContext, span: Span) -> None:
    """Keep a cut from cancelling the coming call once the model has answered, when only the write is left."""
    context.result = None  # middleware that retries passes the same context again
    context.metadata.update({_STREAM: None, _HAS_ENDED: False})
    ref = weakref.ref(context)  # tasks that outlive the call keep its span

    def has_answered() -> bool:
        call = ref()
        return call is not None and (call.metadata[_HAS_ENDED] or isinstance(call.result, ChatResponse))

    span.is_spared = has_answered


def watch_stream(context: ChatContext, stream: ResponseStream[Any, Any]) -> None:
    """Note the stream that writes the history, and when it ends. The innermost policy has it, and gets here first."""
    if (metadata := context.metadata).get(_STREAM, stream) is None:
        metadata[_STREAM] = stream
        with contextlib.suppress(RuntimeError):  # later middleware has begun to read it
            stream.with_result_gate(lambda _: metadata.update({_HAS_ENDED: True}), phase="before_transform")


@contextlib.asynccontextmanager
async def unwritten_if_cut(context: ChatContext) -> AsyncIterator[None]:
    """Close a cut stream with the error. Without one it would write what it has, unmarked and unfinished."""
    try:
        yield
    except Interrupted as error:
        if (stream := context.metadata.get(_STREAM)) is not None:
            await stream.close(error)
        raise
