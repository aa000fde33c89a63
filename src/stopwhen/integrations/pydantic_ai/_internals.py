"""All that the integration needs from Pydantic AI beyond its public interface."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime, timezone
from typing import Any

from pydantic_ai import ModelRequestNode, RunContext
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse

from ..._context import Variable
from ..._run._driven import DrivenRun
from ..._run._span import current
from ..._run._state import Role
from .._extras import Feature

_Feature = functools.partial(Feature, "pydantic-ai-slim", "2.82.*")
_DEPS = {"pydantic_ai:RunContext": "_output_submitter", "pydantic_ai._agent_graph:_GraphOutputSubmitter": "deps"}

CUTS = _Feature(
    "to cut a stream or a tool",
    {"pydantic_ai:ModelRequestNode": "_attempt_stream", "pydantic_ai._utils": "_abandon_on_cancel"},
)
SPEND = _Feature(
    "to limit what a stream's instructions and validators spend",
    {
        **_DEPS,
        "pydantic_ai._agent_graph:GraphAgentDeps": "get_instructions output_validators",
        "pydantic_ai._output:OutputValidator": "validate",
    },
)
# Without these three, the public interface gives a plainer answer.
COMPACTED_HISTORY = _Feature(
    "to add to the full history of a compacted run",
    {
        "pydantic_ai:RunContext": "_appended_messages",
        "pydantic_ai._appended_messages:AppendedMessages": "append replace",
    },
)
OUTPUT_TYPES = _Feature(
    "to read the output type that one run was given",
    {
        **_DEPS,
        "pydantic_ai._agent_graph:GraphAgentDeps": "output_schema",
        "pydantic_ai._output:OutputSchema": "allows_none text_processor",
        "pydantic_ai._output": "TextOutputProcessor",
    },
)
PARENTS = _Feature(
    "to tell a parent without a policy of a stop", {"pydantic_ai._run_context": "get_current_run_context"}
)


def is_in_a_tool() -> bool:
    """Say whether a run that starts here is part of another agent's tool call."""
    if not PARENTS:
        return (span := current.get()) is not None and span.is_tool
    from pydantic_ai._run_context import get_current_run_context

    around = get_current_run_context()
    return around is not None and around.tool_call_id is not None


class _OnceCut:
    """A flag that is true from the run's cut on. Any other cancel waits for a thread, as it would without a policy."""

    def __init__(self, run: DrivenRun, before: object) -> None:
        self._runs = weakref.WeakSet([run, *run.parents.live()])  # tasks keep their context
        self._before = before

    def __bool__(self) -> bool:
        return bool(self._before) or any(
            (run.stopped and run.state.is_cut) or run.state.is_urgent for run in self._runs
        )


def leaving_threads_at_cut(run: DrivenRun) -> AbstractContextManager[None]:
    """Let a cut leave a tool's thread behind. From 4.17, anyio holds off the cancel unless this flag is true."""
    if not CUTS:
        return nullcontext()
    from pydantic_ai._utils import _abandon_on_cancel

    flag = Variable[Any](_abandon_on_cancel)
    return flag.holding(_OnceCut(run, flag.get()))


def _append(ctx: RunContext[Any], message: ModelMessage) -> None:
    message.run_id = message.run_id or ctx.run_id
    message.conversation_id = message.conversation_id or ctx.conversation_id
    if COMPACTED_HISTORY:  # such a run has a second, full history, which is the one that a conversation store saves
        ctx._appended_messages.append(ctx.messages, message)
    else:
        ctx.messages.append(message)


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
    """Take the empty response that stood in for a refused stream out of the history."""
    if ctx.messages and isinstance(ctx.messages[-1], ModelResponse) and not ctx.messages[-1].parts:
        empty = ctx.messages.pop()
        if COMPACTED_HISTORY:
            ctx._appended_messages.replace(empty, None)


def edit_streamed(node: ModelRequestNode[Any, Any], edit: Callable[[ModelResponse], ModelResponse]) -> None:
    """Edit the final response of `run_stream`, which comes straight from the model's stream, past every hook."""
    if CUTS and (stream := node._attempt_stream) is not None:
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
    if not OUTPUT_TYPES:
        return ctx.agent is not None and ctx.agent.output_type is str
    processor = ctx._output_submitter.deps().output_schema.text_processor  # type: ignore[union-attr]
    return type(processor).__name__ == "TextOutputProcessor"


def may_output_none(ctx: RunContext[Any]) -> bool:
    """Say whether None is a valid output."""
    return bool(OUTPUT_TYPES and ctx._output_submitter.deps().output_schema.allows_none)  # type: ignore[union-attr]


def wrap_unhooked(
    ctx: RunContext[Any], around: Callable[[Role, Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
) -> None:
    """Wrap what a stream does outside every hook: resolving instructions, and validating its text.

    `around` gets the work's role, the result to give if the work is refused, and the work. Model calls that a toolset
    makes while it lists its tools, or the caller's code in its `async with` block, stay uncounted.
    """

    def instructions(get: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Awaitable[Any]:
        return around(Role.HOOK, (None, frozenset()), functools.partial(get, *arguments, **options))

    def validate(check: Callable[..., Awaitable[Any]], output: Any, ctx: RunContext[Any], **options: Any) -> Any:
        # Only the whole output has a right to its check. A stream may have any number of partial ones.
        role = Role.HOOK if ctx.partial_output else Role.CHECK
        return around(role, "", functools.partial(check, output, ctx, **options))

    deps: Any = ctx._output_submitter.deps()  # type: ignore[union-attr]
    deps.get_instructions = functools.partial(instructions, deps.get_instructions)
    deps.output_validators = list(map(copy.copy, deps.output_validators))
    for validator in deps.output_validators:
        vars(validator)["validate"] = functools.partial(validate, validator.validate)
