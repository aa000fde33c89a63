"""What a stop needs from a Pydantic AI run's state. Two private attributes are read here, each with a fallback."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse


def _append(ctx: RunContext[Any], message: ModelMessage) -> None:
    message.run_id = message.run_id or ctx.run_id
    message.conversation_id = message.conversation_id or ctx.conversation_id
    # A compacted run has a second, full history, which is the one that a conversation store saves.
    full_history = getattr(ctx, "_appended_messages", None)
    if full_history is None:
        ctx.messages.append(message)
    else:
        full_history.append(ctx.messages, message)


def keep_request(ctx: RunContext[Any], request: ModelRequest) -> None:
    """A request joins the history only when it is sent, and this one holds the last tool results."""
    if request.parts:
        request.timestamp = request.timestamp or datetime.now(timezone.utc)
        _append(ctx, request)


def keep_enqueued(ctx: RunContext[Any]) -> None:
    """Move the messages of `ctx.enqueue` to the history, for the next run."""
    for pending in list(ctx.pending_messages or ()):
        if ctx.dequeue(pending.enqueue_id):
            for message in pending.messages:
                _append(ctx, message)


def drop_empty_response(ctx: RunContext[Any]) -> None:
    if ctx.messages and isinstance(ctx.messages[-1], ModelResponse) and not ctx.messages[-1].parts:
        response = ctx.messages.pop()
        full_history = getattr(ctx, "_appended_messages", None)
        if full_history is not None:
            full_history.replace(response, None)


def may_output_str(ctx: RunContext[Any]) -> bool:
    """Whether plain text is a valid output. `agent.output_type` would miss `run(output_type=...)`."""
    try:
        processor = ctx._output_submitter.deps().output_schema.text_processor  # type: ignore[union-attr]
    except AttributeError:
        return False  # a needless warning is better than a silent wrong type
    return type(processor).__name__ == "TextOutputProcessor"
