"""Report Pydantic AI's prompts, responses and tool results to a run."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextContent,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.result import FinalResult

from ..._compat import FunctionCall, TextMessage
from ..._ledger._calls import Call
from ..._ledger._reported import pydantic_ais_usage
from ..._run._driven import DrivenRun
from ..._run._responses import with_attachments
from ._messages import failure

#: Pydantic AI's own answer to a call of an output tool.
_PROCESSED = "Final result processed."


class Reporter:
    """Reports one run's messages. The policy sees no system prompt, native tool or retry feedback on text."""

    def __init__(self, run: DrivenRun, source: str) -> None:
        self._run, self._source = run, source
        #: The results of the latest response's calls.
        self._answers: dict[str, ToolReturnPart] = {}
        self._enqueued: set[str] = set()

    async def task(self, prompt: str | Sequence[UserContent] | None, request: ModelRequest | None) -> None:
        """Report the input. Without a prompt, that is in the request which ends the history, as UI adapters pass it."""
        await self._from_user([prompt] if prompt is not None else _prompts(request.parts if request else ()))

    async def _from_user(self, prompts: Sequence[str | Sequence[UserContent]]) -> None:
        if prompts:
            texts = [item for item in _items(prompts) if isinstance(item, str | TextContent)]
            await self._run.add_task("\n".join(text if isinstance(text, str) else text.content for text in texts))

    async def enqueued(self, ctx: RunContext[Any], *, only_asap: bool) -> None:
        """Report the prompts from `ctx.enqueue`, each of them once."""
        for pending in list(ctx.pending_messages or ()):
            if pending.enqueue_id not in self._enqueued and (pending.priority == "asap" or not only_asap):
                self._enqueued.add(pending.enqueue_id)
                await self._from_user(_prompts(part for message in pending.messages for part in message.parts))

    async def response(self, response: ModelResponse, call: Call | None = None) -> None:
        """Report a response. Without `call`, as for a second attempt, the agent's policies know it by the response."""
        usage = pydantic_ais_usage(vars(response.usage), vars(response))
        if response.state in ("incomplete", "interrupted") and not (usage.prompt_tokens or usage.completion_tokens):
            # Usage comes last in a stream, so here its absence is no reason for a spend limit to warn.
            if call is not None and call.attempt is not None:  # the HTTP layer has an estimate
                await self._run.add_usage(usage, model=response.model_name, source=self._source, call=call)
            if response.text:
                await self._run.add_messages([TextMessage(source=self._source, content=response.text)])
            return
        if self._run.turns.unanswered:  # another capability rejected the previous response, so they will get no results
            await self._run.may_continue()
        call = call or self._run.meter.call_behind(response, usage, made_inside=False)
        call.attach(response)
        self._answers = {}
        await self._run.add_response(
            response.text,
            tool_calls=[FunctionCall(c.tool_call_id, c.args_as_json_str(), c.tool_name) for c in response.tool_calls],
            usage=usage,
            model=response.model_name,
            source=self._source,
            thought=response.thinking,
            call=call,
        )

    async def results(self, parts: Sequence[object]) -> None:
        """Report the tool results among a request's parts."""
        # The `content` of a `ToolReturn` comes as a prompt, which does not say whose it is.
        extra = _items(_prompts(parts))
        for part in parts:
            if isinstance(part, ToolReturnPart):
                attached = (getattr(item, "data", item) for item in (*part.files, *extra))
                self._run.turns.expect(part.tool_call_id, part.tool_name, self._source)
                await self._result(part, with_attachments(part.model_response_str(wrap_if_error=False), attached))

    async def _result(self, part: ToolReturnPart, text: str) -> None:
        self._answers[part.tool_call_id] = part
        await self._run.add_tool_result(part.tool_call_id, text, is_error=part.outcome not in ("success", "skipped"))

    async def watch_tool(self, call: ToolCallPart, execution: Awaitable[Any]) -> Any:
        """Report a tool's result as it comes. `run_stream` hides those of its last response from every hook."""
        try:
            value = await execution
        except (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError) as error:
            await self._result(failure(call, str(error)), str(error))
            raise
        content = value.return_value if isinstance(value, ToolReturn) else value
        part = ToolReturnPart(call.tool_name, content, call.tool_call_id)
        await self._result(part, part.model_response_str())
        return value

    def missing_results(self, history: Sequence[ModelMessage]) -> ModelRequest:
        """Give the results that the history lacks. `run_stream` has the last ones only in its result."""
        last = history[-1] if history else None
        calls = last.tool_calls if isinstance(last, ModelResponse) else []
        if isinstance(last, ModelRequest) and last.state == "interrupted" and len(history) > 1:  # a tool step failed
            answered = {getattr(part, "tool_call_id", None) for part in last.parts}
            asked = (part for part in history[-2].parts if isinstance(part, ToolCallPart))
            calls = [call for call in asked if call.tool_call_id not in answered]
        answer, excuse = self._answers.get, self._run.unfinished_result
        return ModelRequest([answer(call.tool_call_id) or failure(call, excuse(call.tool_call_id)) for call in calls])

    async def streamed_output(self, final: FinalResult[Any]) -> None:
        """Report the result of the output tool's call, which `run_stream` hides from every hook."""
        if final.tool_name and final.tool_call_id:
            await self._result(ToolReturnPart(final.tool_name, _PROCESSED, final.tool_call_id), _PROCESSED)


def _items(prompts: Iterable[str | Sequence[UserContent]]) -> list[UserContent]:
    return [item for prompt in prompts for item in ([prompt] if isinstance(prompt, str) else prompt)]


def _prompts(parts: Iterable[object]) -> list[str | Sequence[UserContent]]:
    return [part.content for part in parts if isinstance(part, UserPromptPart)]
