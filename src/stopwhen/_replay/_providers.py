"""The providers' message lists, read by the HTTP parsers. AG2's are OpenAI's, with a name on each."""

from __future__ import annotations

import re

from pydantic.alias_generators import to_camel

from .._compat import FunctionCall
from .._http._metering import usage_of
from .._http.apis import Json, OpenAIChat, Reading, Result
from .._http.apis._anthropic import Anthropic
from .._http.apis._bedrock import Bedrock
from .._http.apis._gemini import Gemini
from .._http.apis._openai_responses import OpenAIResponses
from .._http.apis._reading import items
from ._formats import Format, Misread, keyed_parts_in, parts_in, role_of
from ._turns import Turns

#: The kinds of parts. A provider's own tools are known, and are no tool calls.
OPENAIS_PARTS = {
    *("text", "input_text", "output_text", "refusal"),
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video_url", "file", "input_file"),
}
_ONLY_ANTHROPICS = {
    *("tool_use", "tool_result", "thinking", "redacted_thinking", "document", "search_result", "container_upload"),
    *("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "compaction", "fallback", "tool_addition", "tool_removal"),
    *(f"{tool}_tool_result" for tool in ("web_search", "web_fetch", "advisor", "tool_search", "mcp")),
    *(f"{kind}code_execution_tool_result" for kind in ("", "bash_", "text_editor_")),
}
ANTHROPICS_PARTS = {"text", "image", *_ONLY_ANTHROPICS}
_GEMINIS_PARTS = {
    *("text", "functioncall", "functionresponse", "inlinedata", "filedata", "thoughtsignature"),
    *("executablecode", "codeexecutionresult", "toolcall", "toolresponse"),
}
_BEDROCKS_PARTS = {
    *("text", "tooluse", "toolresult", "reasoningcontent", "image", "document", "video", "audio"),
    *("cachepoint", "guardcontent", "citationscontent", "searchresult"),
}
_REPLY_KEYS = {"content", "tool_calls", "function_call", "refusal", "audio"}
_SPEAKS_OF_CALLS = re.compile(r"(tool|function).?(calls?|uses?|invocations)", re.IGNORECASE)


def text_in(content: object) -> str:
    return Result(None, None, content).text()


def _kinds_in(record: Json) -> set[object]:
    return {part.get("type") for part in items(record.get("content"))}


def _add_chat_message(record: Json, turns: Turns) -> None:
    if "choices" in record:
        _add_response(OpenAIChat("", {}), record, turns)
        return
    role = role_of(record, "system", "developer", "user", "assistant", "tool", "function")
    if not isinstance(record.get("content"), str | None):
        parts_in(record, "content", OPENAIS_PARTS)
    if role in ("tool", "function"):
        for result in record.get("tool_responses") or [record]:  # AG2 has all of a reply's results in one message
            turns.add_result(result.get("tool_call_id"), result.get("name"), text_in(result["content"]))
    elif role == "assistant" or record.get("tool_calls"):
        _check_reply(record)
        # AG2 writes the missing text beside a tool call as "None".
        said = {**record, "content": None} if record.get("tool_calls") and record.get("content") == "None" else record
        _add_response(OpenAIChat("", {}), {"choices": [{"message": said}], **record}, turns, name=record.get("name"))
    elif role == "user":
        turns.add_task(text_in(record["content"]), record.get("name"))


def _check_reply(record: Json) -> None:
    if not _REPLY_KEYS & record.keys():
        raise KeyError("content")
    is_empty = not any(map(record.get, _REPLY_KEYS))
    for key in record.keys() - _REPLY_KEYS:
        if record[key] and is_empty and key in ("text", "message", "value", "output", "response"):
            raise Misread(f"its text is under {key!r}, and not under 'content'")
        if record[key] and _SPEAKS_OF_CALLS.fullmatch(key):
            raise Misread(f"its tool calls are under {key!r}, and not under 'tool_calls'")
    for index, call in enumerate(record.get("tool_calls") or ()):
        if not (call.get("function") or call.get("custom") or {}).get("name"):
            raise Misread(f"tool_calls[{index}] lacks a 'function' with a 'name'")
        for key in ("result", "output", "response"):
            if call.get(key) is not None:
                raise Misread(f"tool_calls[{index}] has its result under {key!r}, and not in a message of its own")


def _is_responses_item(record: Json) -> bool:
    kind = str(record.get("type"))
    is_item = kind in ("reasoning", "compaction") or kind.startswith("mcp_") or kind.endswith(("_call", "_call_output"))
    return is_item or record.get("object") == "response" or "output_text" in _kinds_in(record)


def _add_responses_item(record: Json, turns: Turns) -> None:
    if str(record.get("type")).endswith("_call_output"):
        _add_results(OpenAIResponses("", {"input": [{**record, "output": record["output"]}]}), turns)
    elif record.get("object") == "response":
        _add_response(OpenAIResponses("", {}), record, turns)
    else:
        if "role" in record:
            parts_in(record, "content", OPENAIS_PARTS)
        _add_response(OpenAIResponses("", {}), {"output": [record]}, turns, goes_on=True)


def _is_anthropics(record: Json) -> bool:
    is_whole_response = record.get("type") == "message" and record.get("role") == "assistant"
    is_marked = is_whole_response or bool(_kinds_in(record) & _ONLY_ANTHROPICS)
    return is_marked and isinstance(record.get("content"), list) and record.get("role") != "tool"


def _add_anthropics(record: Json, turns: Turns) -> None:
    parts = parts_in(record, "content", ANTHROPICS_PARTS)
    if role_of(record, "user", "assistant") == "assistant":
        _add_response(Anthropic("", {}), record, turns)
    elif not _add_results(Anthropic("", {"messages": [record]}), turns):
        turns.add_task(text_in(parts))


def _is_geminis(record: Json) -> bool:
    return "candidates" in record or ("parts" in record and not any("type" in one for one in items(record["parts"])))


def _add_geminis(record: Json, turns: Turns) -> None:
    content = record["candidates"][0]["content"] if "candidates" in record else record
    parts = keyed_parts_in(content, "parts", _GEMINIS_PARTS)
    if role_of({"role": content.get("role") or "user"}, "user", "model", "tool", "function") == "model":
        about = {to_camel(key): value for key, value in record.items()}  # the SDK also saves in snake case
        usage = {to_camel(key): value for key, value in (about.get("usageMetadata") or {}).items()}
        response = {**about, "usageMetadata": usage, "candidates": [{"content": {"parts": parts}}]}
        # A chat that streams keeps each chunk as a content.
        _add_response(Gemini("", {}), response, turns, goes_on="candidates" not in record)
    elif not _add_results(Gemini("", {"contents": [{"parts": parts}]}), turns):
        turns.add_task(text_in(parts))


def _is_bedrocks(record: Json) -> bool:
    is_whole_response = "stopReason" in record and "output" in record
    return is_whole_response or ("role" in record and _kinds_in(record) == {None})


def _add_bedrocks(record: Json, turns: Turns) -> None:
    message = record["output"]["message"] if "output" in record else record
    parts = keyed_parts_in(message, "content", _BEDROCKS_PARTS)
    if role_of(message, "user", "assistant") == "assistant":
        _add_response(Bedrock("", {}), {"usage": record.get("usage"), "output": {"message": {"content": parts}}}, turns)
    elif not _add_results(Bedrock("", {"messages": [{"content": parts}]}), turns):
        turns.add_task(text_in(parts))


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


#: The first that a message is like reads it.
FORMATS = (
    Format("an item of OpenAI's Responses API", _is_responses_item, _add_responses_item),
    Format("an Anthropic message", _is_anthropics, _add_anthropics),
    Format("a Gemini content", _is_geminis, _add_geminis),
    Format("a Bedrock Converse message", _is_bedrocks, _add_bedrocks),
    Format(
        "an OpenAI chat message",
        lambda one: "choices" in one or ("role" in one and "parts" not in one),
        _add_chat_message,
    ),
)
