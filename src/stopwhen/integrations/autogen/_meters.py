"""Wrappers for model clients, tools and code executors. Outside a supervised run, each is the original call."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext
from typing import Any

from autogen_core.models import CreateResult
from autogen_core.tools import StaticWorkbench, TextResultContent, ToolResult

from ..._compat import BaseAgentEvent, BaseChatMessage, ModelClientStreamingChunkEvent
from ..._context import Variable, new_variable
from ..._ledger._usage import cleaned
from ..._policy._chunks import parts_of_reply
from ..._run._interrupt import Interrupted
from ..._run._responses import NOT_RUN
from ..._run._span import Span, current
from ..._run._state import Role
from ..._run._streams import add_chunk, add_whole_reply, wants_chunks
from . import _internals
from ._cancelling import shielded_mcp_command
from ._discovery import Reach
from ._mending import CODE
from ._patches import Patches, Wrapper
from ._scope import Scope, acting_agent, current_scope
from ._steering import steered

_Stream = AsyncGenerator[Any, None]

#: A client may call another, or its own `create` from `create_stream`. Only the outermost call counts.
#: This lists the clients that the call has reached so far.
_in_model_call: Variable[list[object] | None] = new_variable("stopwhen_in_model_call", default=None)


def install(patches: Patches, reach: Reach) -> None:
    """Wrap the model clients, workbenches, tools and code executors in `reach`."""
    for client in reach.clients:
        patches.wrap(client, "create", _create)
        patches.wrap(client, "create_stream", _create_stream)
    for workbench in reach.workbenches:
        patches.wrap(workbench, "call_tool", _call_tool)
        patches.wrap(workbench, "call_tool_stream", _call_tool_stream)
        if not isinstance(workbench, StaticWorkbench):
            patches.wrap(workbench, "list_tools", _list_tools)
    for tool in (*reach.tools, *reach.runner_tools):
        patches.wrap(tool, "run_json", _run_tool)
        patches.wrap(tool, "run_json_stream", _run_tool_stream)
    for executor in reach.executors:
        patches.wrap(executor, "execute_code_blocks", _run_code)
    for tool in reach.runner_tools:
        patches.wrap(tool, "run", _run_agent)
        patches.wrap(tool, "run_stream", _run_agent_stream)


def report_waits_for_people(patches: Patches, reach: Reach) -> None:
    """Wrap the functions in which agents wait for a person, so that an idle limit does not count the wait."""
    for agent in reach.agents:
        if found := _internals.asks_a_person_in(agent):
            name, is_awaited = found
            patches.wrap(agent, name, _await_person if is_awaited else _wait_for_person)


def _in_a_run(metered: Callable[..., Any]) -> Wrapper:
    """Make a wrapper that calls `metered` with the current scope, or outside a run calls the original."""

    def call(owner: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        return original(*args, **kwargs) if scope is None else metered(scope, owner, original, args, kwargs)

    return call


async def _each_with(
    scope: Scope, variable: Variable[Any], value: Any, stream: _Stream, span: AbstractContextManager[Any]
) -> _Stream:
    """Read a stream with a variable set for each step, since a generator shares its consumer's context."""
    async with aclosing(stream):
        while True:
            with scope.cuttable(), span, variable.holding(value):
                try:
                    item = await anext(stream)
                except StopAsyncIteration:  # the span would take it for a failure
                    return
            yield item


# Waits for a person.


@_in_a_run
def _wait_for_person(scope: Scope, agent: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with scope.run.engine.waiting_for_person():
        return original(*args, **kwargs)


@_in_a_run
async def _await_person(scope: Scope, agent: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with scope.run.engine.waiting_for_person():
        return await original(*args, **kwargs)


# Model clients.


def _model_call(scope: Scope, *, is_own: bool) -> Span:
    return scope.run.engine.model_call(Role.OWN if is_own else None, acting_agent.get() or scope.name, cuttable=False)


@contextmanager
def _keeping_cut_text(scope: Scope, span: Span) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if span.call is not None and span.call.cut_text:
            scope.reply_was_cut(span.call.cut_text)
        raise


@contextmanager
def _calling(scope: Scope, *, is_own: bool) -> Iterator[None]:
    scope.is_calling |= is_own
    try:
        with scope.in_flight():
            yield
    finally:
        scope.is_calling &= not is_own


def _is_cache(client: object) -> bool:
    return any(kind.__name__ == "ChatCompletionCache" for kind in type(client).__mro__)


async def _keep_out_of_caches(scope: Scope, clients: list[object]) -> None:
    """Refuse a reply that a hard cap has cut short, which a cache would serve to later runs as if it were whole."""
    span, engine = current.get(), scope.run.engine
    is_short = span is not None and span.call is not None and span.call.cut_text is not None
    if is_short and any(map(_is_cache, clients)) and not await engine.may_call_model():
        raise Interrupted(str(engine.last_stop))


@_in_a_run
async def _create(scope: Scope, client: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if outer := _in_model_call.get():
        outer.append(client)
        result = await original(*args, **kwargs)
        await _keep_out_of_caches(scope, outer)
        return result
    clients, is_own = [client], scope.is_own_call(kwargs)
    with scope.cuttable():
        await scope.before_model_call(is_own=is_own)
        async with scope.ending_at_a_refusal():
            with _calling(scope, is_own=is_own):
                with _model_call(scope, is_own=is_own) as span, _keeping_cut_text(scope, span):
                    if is_own:
                        args, kwargs = steered(scope.run, span.call, args, kwargs)
                    with _in_model_call.holding(clients):
                        result = await original(*args, **kwargs)
                await _report(scope, result, clients, kwargs, span)
    return result


@_in_a_run
def _create_stream(scope: Scope, client: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (outer := _in_model_call.get()):
        return _metered_stream(scope, client, original, args, kwargs)
    is_behind_cache = any(map(_is_cache, outer))
    outer.append(client)
    return _stream_behind_cache(scope, outer, original, args, kwargs) if is_behind_cache else original(*args, **kwargs)


async def _metered_stream(scope: Scope, client: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> _Stream:
    clients, is_own, engine = [client], scope.is_own_call(kwargs), scope.run.engine
    await scope.before_model_call(is_own=is_own)
    span = _model_call(scope, is_own=is_own)
    engine.watch_http(needs_usage=True)  # OpenAI's API reports a stream's usage only on request
    with span:
        if is_own:
            args, kwargs = steered(scope.run, span.call, args, kwargs)
    with _in_model_call.holding(clients):  # a wrapper may return its inner client's stream
        stream = original(*args, **kwargs)
    scope.streams_from_client, is_watched = True, wants_chunks(engine)
    async with scope.ending_at_a_refusal(), aclosing(_each_with(scope, _in_model_call, clients, stream, span)) as items:
        with _calling(scope, is_own=is_own), _keeping_cut_text(scope, span):
            async for item in items:
                if isinstance(item, CreateResult):
                    await _report(scope, item, clients, kwargs, span)
                elif is_watched and isinstance(item, str):
                    add_chunk(engine, span.call, item, source=span.source)
                yield item


async def _stream_behind_cache(
    scope: Scope, clients: list[object], original: Any, args: Any, kwargs: dict[str, Any]
) -> _Stream:
    async with aclosing(original(*args, **kwargs)) as items:
        async for item in items:
            if isinstance(item, CreateResult):
                await _keep_out_of_caches(scope, clients)
            yield item


async def _report(
    scope: Scope, result: CreateResult, clients: list[object], options: dict[str, Any], span: Span
) -> None:
    """Show a model's whole reply to the conditions, and count its usage."""
    assert span.call is not None
    text, calls = (result.content, []) if isinstance(result.content, str) else (None, result.content)
    parts = parts_of_reply(result.thought, text, [call.arguments for call in calls])
    add_whole_reply(scope.run.engine, span.call, parts, span.source or scope.run.engine.meter.speaker)
    if span.call.cut_text is not None and isinstance(result.content, str):
        scope.reply_was_cut(result.content)
    if span.call.attempt is not None and not result.usage.prompt_tokens:  # the client was not shown it
        result.usage = cleaned(span.call.attempt.event().models_usage or result.usage)
    # The flag alone proves nothing: AutoGen's scripted client sets it on every reply.
    span.call.is_free = result.cached and _is_cache(clients[-1])
    await scope.after_model_call(result, _internals.model_name(clients[0], options), span.call)


# Workbenches, tools and code executors.


async def _protect_session(scope: Scope, workbench: Any) -> None:
    session = await _internals.mcp_session_of(workbench)
    if session is not None and not scope.run.is_over:
        scope.run.patches.wrap(session, "call", shielded_mcp_command)


@_in_a_run
async def _list_tools(scope: Scope, workbench: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # AssistantAgent runs tools in tasks that it never cancels, so each signs in here.
    with scope.cuttable(), scope.in_flight():
        scope.refuse_if_cut()
        await _protect_session(scope, workbench)
        return await original(*args, **kwargs)


def _refusal(scope: Scope, args: Any, kwargs: dict[str, Any]) -> ToolResult | None:
    """Give the error result for a call that a tool limit has no room for, or None if the call may run."""
    if not scope.tools.is_refused(kwargs.get("call_id")):
        return None
    name = args[0] if args else kwargs["name"]
    result = ToolResult(name=name, result=[TextResultContent(content=NOT_RUN)], is_error=True)
    _note_result(scope, result, kwargs)
    return result


@_in_a_run
async def _call_tool(scope: Scope, workbench: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if refusal := _refusal(scope, args, kwargs):
        return refusal
    with scope.cuttable(), scope.in_flight(is_tool=True):
        await scope.before_tool_call(kwargs.get("call_id"))
        await _protect_session(scope, workbench)
        result = await original(*args, **kwargs)
    _note_result(scope, result, kwargs)
    return result


@_in_a_run
async def _call_tool_stream(scope: Scope, workbench: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> _Stream:
    if refusal := _refusal(scope, args, kwargs):
        yield refusal
        return
    with scope.cuttable(), scope.in_flight(is_tool=True):
        await scope.before_tool_call(kwargs.get("call_id"))
        async with aclosing(original(*args, **kwargs)) as items:
            async for item in items:
                _note_result(scope, item, kwargs)
                yield item


async def _before_tool(scope: Scope, call_id: str | None) -> None:
    if call_id is not None and call_id not in scope.tools.entered:
        scope.tools.started[call_id] = False  # a workbench starts its tool a step of the event loop later
    await scope.before_tool_call(call_id)
    scope.tools.entered.add(call_id)


@_in_a_run
async def _run_tool(scope: Scope, tool: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if scope.tools.is_refused(kwargs.get("call_id")):
        return NOT_RUN
    await _before_tool(scope, kwargs.get("call_id"))
    return await original(*args, **kwargs)


@_in_a_run
async def _run_tool_stream(scope: Scope, tool: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> _Stream:
    if scope.tools.is_refused(kwargs.get("call_id")):
        yield NOT_RUN
        return
    await _before_tool(scope, kwargs.get("call_id"))
    async with aclosing(original(*args, **kwargs)) as items:
        async for item in items:
            yield item


@_in_a_run
async def _run_code(scope: Scope, executor: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    await scope.before_tool_call(CODE)
    return await original(*args, **kwargs)


def _note_result(scope: Scope, result: object, kwargs: dict[str, Any]) -> None:
    if isinstance(result, ToolResult) and kwargs.get("call_id"):
        scope.tool_finished(kwargs["call_id"], result.name, result.to_text(), result.is_error)


@_in_a_run
async def _run_agent(scope: Scope, tool: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with acting_agent.holding(_internals.runner_name(tool)):
        return await original(*args, **kwargs)


@_in_a_run
async def _run_agent_stream(scope: Scope, tool: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> _Stream:
    """Show the conditions an inner agent's events as they come.

    The workbench holds each event back until the next, which would be too late for a limit.
    """
    name, stream = _internals.runner_name(tool), original(*args, **kwargs)
    async with aclosing(_each_with(scope, acting_agent, name, stream, nullcontext())) as items:
        async for item in items:
            if isinstance(item, BaseAgentEvent | BaseChatMessage) and type(item) is not ModelClientStreamingChunkEvent:
                for outer in scope.live():
                    await outer.notice(item)
            yield item
