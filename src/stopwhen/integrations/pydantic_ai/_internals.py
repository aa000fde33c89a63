"""All that the integration needs from Pydantic AI beyond its public interface."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from datetime import datetime, timezone
from typing import Any

from pydantic_ai import ModelRequestNode, RunContext
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse

from ..._context import Variable
from ..._run._driven import DrivenRun
from ..._run._state import Role
from .._extras import require_private_names

PRIVATE_NAMES = {
    "pydantic_ai:RunContext": "_appended_messages _output_submitter",
    # What those two lead to.
    "pydantic_ai._appended_messages:AppendedMessages": "append replace",
    "pydantic_ai._agent_graph:_GraphOutputSubmitter": "deps",
    "pydantic_ai._agent_graph:GraphAgentDeps": "get_instructions output_schema output_validators",
    "pydantic_ai._output:OutputValidator": "validate",
    "pydantic_ai._output:OutputSchema": "allows_none text_processor",
    "pydantic_ai._output": "TextOutputProcessor",
    "pydantic_ai:ModelRequestNode": "_attempt_stream",
    "pydantic_ai.capabilities:AbstractCapability": "_has_prepare_model_request",
    "pydantic_ai._run_context": "get_current_run_context",
    "pydantic_ai._utils": "_abandon_on_cancel",
}


def check() -> None:
    require_private_names("pydantic-ai-slim", "2.82.*", PRIVATE_NAMES)


class LeavesSchemasAlone:
    """With a `prepare_model_request` hook, every tool's schema is copied for each request. Ours edits none."""

    _has_prepare_model_request = False


def is_in_a_tool() -> bool:
    from pydantic_ai._run_context import get_current_run_context  # after `check`

    around = get_current_run_context()
    return around is not None and around.tool_call_id is not None


class _OnceCut:
    """True only from the cut on, so that any other cancel waits for a thread as it would without a policy."""

    def __init__(self, run: DrivenRun, before: object) -> None:
        self._runs = weakref.WeakSet([run, *run.parents.live()])  # tasks keep their context
        self._before = before

    def __bool__(self) -> bool:
        return bool(self._before) or any(
            (run.stopped and run.state.is_cut) or run.state.is_urgent for run in self._runs
        )


def leaving_threads_at_cut(run: DrivenRun) -> AbstractContextManager[None]:
    """Let a cut leave a tool's thread behind. From 4.17, anyio holds off the cancel unless this flag is true."""
    from pydantic_ai._utils import _abandon_on_cancel  # after `check`

    flag = Variable[Any](_abandon_on_cancel)
    return flag.holding(_OnceCut(run, flag.get()))


def _append(ctx: RunContext[Any], message: ModelMessage) -> None:
    message.run_id = message.run_id or ctx.run_id
    message.conversation_id = message.conversation_id or ctx.conversation_id
    # A compacted run has a second, full history, which is the one that a conversation store saves.
    ctx._appended_messages.append(ctx.messages, message)


def keep_request(ctx: RunContext[Any], request: ModelRequest) -> None:
    """Add the request with the last tool results to the history, which it would join only when it is sent."""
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
        ctx._appended_messages.replace(ctx.messages.pop(), None)


def edit_streamed(node: ModelRequestNode[Any, Any], edit: Callable[[ModelResponse], ModelResponse]) -> None:
    """Edit the final response of `run_stream`, which comes straight from the model's stream, past every hook."""
    if (stream := node._attempt_stream) is not None:
        get = stream.get
        vars(stream)["get"] = lambda: edit(get())


def wrap_deferred_handlers(ctx: RunContext[Any], around: Callable[[], AbstractContextManager[None]]) -> None:
    """Wrap the handlers of deferred calls. With a hook of our own, `run_stream` would not end at such a call."""
    root: Any = ctx.root_capability
    handle = root.handle_deferred_tool_calls

    async def wrapped(*arguments: Any, **options: Any) -> Any:
        with around():
            return await handle(*arguments, **options)

    vars(root)["handle_deferred_tool_calls"] = wrapped


def may_output_str(ctx: RunContext[Any]) -> bool:
    """Say whether plain text is a valid output. `agent.output_type` would miss `run(output_type=...)`."""
    processor = ctx._output_submitter.deps().output_schema.text_processor  # type: ignore[union-attr]
    return type(processor).__name__ == "TextOutputProcessor"


def may_output_none(ctx: RunContext[Any]) -> bool:
    return bool(ctx._output_submitter.deps().output_schema.allows_none)  # type: ignore[union-attr]


def wrap_unhooked(
    ctx: RunContext[Any], around: Callable[[Role, Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
) -> None:
    """Wrap what a stream does outside every hook: resolving instructions, and validating its text.

    `around` also gets the result that stands for none.
    """

    def instructions(get: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Awaitable[Any]:
        return around(Role.HOOK, (None, frozenset()), functools.partial(get, *arguments, **options))

    def validate(check: Callable[..., Awaitable[Any]], output: Any, ctx: RunContext[Any], **options: Any) -> Any:
        """Only the whole output has a right to its check. A stream may have any number of partial ones."""
        role = Role.HOOK if ctx.partial_output else Role.CHECK
        return around(role, "", functools.partial(check, output, ctx, **options))

    deps: Any = ctx._output_submitter.deps()  # type: ignore[union-attr]
    deps.get_instructions = functools.partial(instructions, deps.get_instructions)
    deps.output_validators = list(map(copy.copy, deps.output_validators))
    for validator in deps.output_validators:
        vars(validator)["validate"] = functools.partial(validate, validator.validate)
