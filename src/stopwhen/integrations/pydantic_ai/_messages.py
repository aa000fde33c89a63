"""Pydantic AI's messages, reported to a `Run` in our vocabulary."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)

from ..._compat import FunctionCall, FunctionExecutionResult, RequestUsage, TextMessage, ToolCallExecutionEvent
from ..._run._responses import NOT_RUN, with_attachments
from ..._run._run import Run

_NOT_ERRORS = ("success", "skipped")


def trimmed(response: ModelResponse, *, keep_calls: bool = False) -> ModelResponse:
    """A cut response as a provider accepts it in a history: its text, and the whole parts that led up to it."""
    returned = {part.tool_call_id for part in response.parts if isinstance(part, NativeToolReturnPart)}
    parts: list[ModelResponsePart] = []
    keep = False
    for part in reversed(response.parts):
        if isinstance(part, TextPart):
            keep = bool(part.content.strip())
        elif isinstance(part, ToolCallPart):
            keep = keep_calls
        elif isinstance(part, NativeToolCallPart | NativeToolReturnPart):
            keep = bool(parts) and part.tool_call_id in returned
        elif not isinstance(part, ThinkingPart):  # thinking stays or goes with the part after it
            keep = bool((response.text or "").strip())
        if keep:
            parts.insert(0, part)
    # Without its id, nobody asks the provider to go on from a response that it never finished.
    return replace(response, parts=parts, state="interrupted", provider_response_id=None)


def trim_earlier_cut(history: Sequence[ModelMessage]) -> None:
    """`run_stream` records a cut final response where no hook reaches it, so that falls to the next run."""
    last = next((message for message in reversed(history) if isinstance(message, ModelResponse)), None)
    if last is not None and last.state == "incomplete":
        vars(last).update(vars(trimmed(last, keep_calls=True)))


def failure(call: ToolCallPart, text: str) -> ToolReturnPart:
    return ToolReturnPart(call.tool_name, text, call.tool_call_id, outcome="failed")


def _user_message(prompts: Iterable[str | Sequence[UserContent]]) -> TextMessage:
    items = [item for prompt in prompts for item in ([prompt] if isinstance(prompt, str) else prompt)]
    texts = [item if isinstance(item, str) else item.content for item in items if isinstance(item, str | TextContent)]
    return TextMessage(source="user", content="\n".join(texts))


def _prompts(parts: Iterable[object]) -> list[str | Sequence[UserContent]]:
    return [part.content for part in parts if isinstance(part, UserPromptPart)]


class Reporter:
    def __init__(self, run: Run) -> None:
        self.source = "assistant"
        self._run = run
        #: The latest response's calls without a result.
        self._calls: list[FunctionCall] = []
        #: The results of its other calls.
        self._answers: dict[str, ToolReturnPart] = {}
        self._enqueued: set[str] = set()

    async def task(self, prompt: str | Sequence[UserContent] | None, request: ModelRequest | None) -> None:
        """Without a prompt, the input is that of the request which ends the history, as UI adapters pass it."""
        prompts = [prompt] if prompt is not None else _prompts(request.parts if request else ())
        if prompts:
            await self._run.add_messages([_user_message(prompts)])

    async def enqueued(self, ctx: RunContext[Any], *, only_asap: bool) -> None:
        for pending in list(ctx.pending_messages or ()):
            if pending.enqueue_id not in self._enqueued and (pending.priority == "asap" or not only_asap):
                self._enqueued.add(pending.enqueue_id)
                if prompts := _prompts(part for message in pending.messages for part in message.parts):
                    await self._run.add_messages([_user_message(prompts)])

    async def response(self, response: ModelResponse) -> None:
        usage = RequestUsage(response.usage.input_tokens, response.usage.output_tokens)
        if response.state in ("incomplete", "interrupted") and not (usage.prompt_tokens or usage.completion_tokens):
            # Usage comes last in a stream, so here its absence is no reason for a spend limit to warn.
            if response.text:
                await self._run.add_messages([TextMessage(source=self.source, content=response.text)])
            return
        if self._calls:  # another capability rejected the previous response, so they will get no results
            await self._run.may_continue()
        calls = [
            FunctionCall(call.tool_call_id, call.args_as_json_str(), call.tool_name) for call in response.tool_calls
        ]
        self._calls, self._answers = list(calls), {}
        await self._run.add_response(
            response.text,
            tool_calls=calls,
            usage=usage,
            model=response.model_name,
            source=self.source,
            thought=response.thinking,
        )

    async def results(self, parts: Sequence[object]) -> None:
        resumed = []
        # The `content` of a `ToolReturn` comes as a prompt, which does not say whose it is.
        extra = [item for prompt in _prompts(parts) for item in ([prompt] if isinstance(prompt, str) else prompt)]
        for part in parts:
            if isinstance(part, ToolReturnPart):
                attached = (getattr(item, "data", item) for item in (*part.files, *extra))
                text = with_attachments(part.model_response_str(wrap_if_error=False), attached)
                failed = part.outcome not in _NOT_ERRORS
                if not await self._result(part.tool_call_id, text, failed):
                    resumed.append(
                        FunctionExecutionResult(
                            call_id=part.tool_call_id, name=part.tool_name, content=text, is_error=failed
                        )
                    )
        if resumed:  # a turn of their own, so that they can stop the run before its first model call
            await self._run.add_messages([ToolCallExecutionEvent(source=self.source, content=resumed)])

    async def _result(self, call_id: str, text: str, failed: bool) -> bool:
        """False if the latest response has no such call."""
        for index, call in enumerate(self._calls):
            if call.id == call_id:
                del self._calls[index]
                self._answers[call_id] = ToolReturnPart(
                    call.name, text, call_id, outcome="failed" if failed else "success"
                )
                await self._run.add_tool_result(call_id, text, is_error=failed)
                return True
        return False

    async def watch_tool(self, call: ToolCallPart, execution: Awaitable[Any]) -> Any:
        """`run_stream` keeps the results of its last response out of every hook's sight, so take them as they come."""
        try:
            value = await execution
        except (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError) as error:
            await self._result(call.tool_call_id, str(error), True)
            raise
        content = value.return_value if isinstance(value, ToolReturn) else value
        await self._result(call.tool_call_id, ToolReturnPart(call.tool_name, content).model_response_str(), False)
        return value

    def missing_results(self, history: Sequence[ModelMessage]) -> ModelRequest:
        """`run_stream` puts the results of its last response only in its result, which an error takes away."""
        calls = history[-1].tool_calls if history and isinstance(history[-1], ModelResponse) else []
        return ModelRequest([self._answers.get(call.tool_call_id) or failure(call, NOT_RUN) for call in calls])

    async def streamed_output(self, call_id: str | None) -> None:
        if call_id is not None:
            await self._result(call_id, "Final result processed.", False)
