"""OpenAI's and Anthropic's message lists, read by the HTTP parsers."""

from __future__ import annotations

from .._compat import FunctionCall
from .._http._metering import usage_of
from .._http.apis import Json, OpenAIChat, Reading, Result
from .._http.apis._anthropic import Anthropic
from .._http.apis._openai_responses import OpenAIResponses
from .._http.apis._reading import items
from ._turns import Turns

_ANTHROPICS_BLOCKS = {"tool_use", "tool_result", "thinking"}


def is_theirs(record: Json) -> bool:
    return "role" in record or "choices" in record or record.get("object") == "response" or _is_item(record)


def _is_item(record: Json) -> bool:
    """Of the Responses API."""
    blocks = {block.get("type") for block in items(record.get("content"))}
    kind = str(record.get("type"))
    return kind == "reasoning" or kind.endswith(("_call", "_call_output")) or "output_text" in blocks


def add(record: Json, turns: Turns) -> bool:
    role, content = record.get("role"), record.get("content")
    is_anthropics = record.get("type") == "message" or any(b.get("type") in _ANTHROPICS_BLOCKS for b in items(content))
    if str(record.get("type")).endswith("_call_output"):
        _add_results(OpenAIResponses("", {"input": [record]}), turns)
    elif record.get("object") == "response":
        _add_response(OpenAIResponses("", {}), record, turns)
    elif _is_item(record):
        _add_response(OpenAIResponses("", {}), {"output": [record]}, turns, goes_on=True)
    elif role in ("tool", "function"):
        _add_results(OpenAIChat("", {"messages": [record]}), turns)
    elif role == "user":
        if not _add_results(Anthropic("", {"messages": [record]}), turns):
            turns.add_task(text_in(record["content"]))
    elif role == "assistant" and is_anthropics and isinstance(content, list):
        _add_response(Anthropic("", {}), record, turns)
    elif role == "assistant" or "choices" in record:
        _add_response(OpenAIChat("", {}), {"choices": [{"message": record}], **record}, turns, name=record.get("name"))
    else:
        return role in ("system", "developer")
    return True


def text_in(content: object) -> str:
    return Result(None, None, content).text()


def _add_results(reading: Reading, turns: Turns) -> bool:
    results = [item for item in reading.history() if isinstance(item, Result)]
    for result in reversed(results):
        turns.add_result(result.id, result.name, result.text(), is_error=result.failed)
    return bool(results)


def _add_response(
    reading: Reading, response: Json, turns: Turns, *, name: str | None = None, goes_on: bool = False
) -> None:
    reading.take(response)
    reading.is_finished = True
    turns.add_response(
        str(reading.text),
        [FunctionCall(tool.id or "", str(tool.arguments) or "{}", tool.name) for tool in reading.tools.values()],
        thought=str(reading.thought),
        usage=usage_of(reading, "") if reading.usage else None,
        model=reading.model or None,
        source=name,
        goes_on=goes_on,
    )
