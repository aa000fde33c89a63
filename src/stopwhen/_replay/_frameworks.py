"""The frameworks' messages. They are read as JSON, so that no framework need be installed."""

from __future__ import annotations

from collections.abc import Sequence

from .._compat import FunctionCall
from .._http.apis import Json, as_text
from .._ledger._reported import langchains_usage, pydantic_ais_usage
from .._ledger._usage import detailed
from ._formats import Format, parts_in, role_of
from ._providers import ANTHROPICS_PARTS, OPENAIS_PARTS, text_in
from ._turns import Turns

_LANGCHAINS = {"human", "ai", "tool", "system", "AIMessageChunk"}
#: What each answers to the call of an output tool that it accepts. A record has no other mark of a typed answer.
_LANGCHAIN_ACCEPTS = "Returning structured response:"
_PYDANTIC_AI_ACCEPTS = "Final result processed."

#: LangChain's own blocks, and the providers', which it leaves as they are. Its tool calls are beside them.
_LANGCHAINS_PARTS = {
    *OPENAIS_PARTS,
    *ANTHROPICS_PARTS,
    *("reasoning", "reasoning_content", "text-plain", "video", "media", "non_standard", "cachePoint"),
    *("tool_call", "tool_call_chunk", "invalid_tool_call", "function_call", "custom_tool_call", "computer_call"),
    *("server_tool_call", "server_tool_call_chunk", "server_tool_result", "executable_code", "code_execution_result"),
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call"),
    *("mcp_list_tools", "mcp_approval_request", "tool_search_call", "tool_search_output"),
}
_PYDANTIC_AIS_PARTS = {
    *("text", "thinking", "tool-call", "tool-return", "user-prompt", "retry-prompt", "retry-feedback", "system-prompt"),
    *("builtin-tool-call", "builtin-tool-return", "file", "speech", "compaction", "capability", "instruction"),
    *("instruction-baseline", "instruction-digest", "instruction-delta", "capability-load-delta"),
    *("model-settings-delta", "tool-availability-delta"),
}
_HOSTED_TOOLS = ("code_interpreter", "image_generation", "mcp_server", "search", "shell", "computer")
_AGENT_FRAMEWORKS_PARTS = {
    *("text", "text_reasoning", "function_call", "function_result", "data", "uri", "error", "usage", "hosted_file"),
    *("function_approval_request", "function_approval_response", "oauth_consent_request", "hosted_vector_store"),
    *(f"{tool}_tool_{half}" for tool in _HOSTED_TOOLS for half in ("call", "result")),
    "shell_command_output",
}
_SEMANTIC_KERNELS_PARTS = {
    *("text", "reasoning", "function_call", "function_result", "image", "audio", "binary"),
    *("annotation", "file_reference", "streaming_annotation", "streaming_file_reference"),
}


def _in_langchains(record: Json) -> Json | None:
    """As `dumps`, `messages_to_dict` or `model_dump` give it."""
    message = record.get("kwargs") if record.get("lc") else record
    if not isinstance(message, dict) or str(message.get("type")) not in _LANGCHAINS or "role" in message:
        return None
    return {**message.get("data", message), "type": message["type"]}


def _add_langchains(record: Json, turns: Turns) -> None:
    message = _in_langchains(record) or {}
    kind, content = message["type"], message["content"]
    if kind == "human":
        turns.add_task(text_in(content), message.get("name"))
    elif kind == "tool":
        text, failed = text_in(content), message.get("status") == "error"
        is_output = text.startswith(_LANGCHAIN_ACCEPTS)
        turns.add_result(message["tool_call_id"], None, text, is_error=failed, is_output=is_output)
    elif kind != "system":
        given = [content] if isinstance(content, str) else content
        blocks = [{"type": "text", "text": one} if isinstance(one, str) else one for one in given]
        about, blocks = (
            message.get("response_metadata") or {},
            parts_in({"content": blocks}, "content", _LANGCHAINS_PARTS),
        )
        turns.add_response(
            _joined(blocks, "text"),
            [FunctionCall(c.get("id") or "", as_text(c["args"]), c["name"]) for c in message.get("tool_calls") or ()],
            thought="".join(as_text(block.get("thinking") or block.get("reasoning")) for block in blocks),
            usage=langchains_usage(message.get("usage_metadata"), about, blocks),
            model=about.get("model_name") or about.get("model"),
            source=message.get("name"),
        )


def _is_pydantic_ais(record: Json) -> bool:
    return record.get("kind") in ("request", "response") and "parts" in record


def _add_pydantic_ais(message: Json, turns: Turns) -> None:
    def parts(*kinds: str) -> list[Json]:
        return [part for part in known if part["part_kind"] in kinds]

    known = parts_in(message, "parts", _PYDANTIC_AIS_PARTS, "part_kind")
    is_new_run = message.get("run_id") not in (None, turns.run_id)
    results = [part for part in parts("tool-return", "retry-prompt") if part.get("tool_name")]
    for part in results:
        if not is_new_run:  # the wait for a deferred result is no time of the run that asked
            turns.time = part.get("timestamp")
        failed = part["part_kind"] == "retry-prompt" or part.get("outcome", "success") not in ("success", "skipped")
        text = as_text(part["content"])
        turns.add_result(part["tool_call_id"], None, text, is_error=failed, is_output=text == _PYDANTIC_AI_ACCEPTS)
    if is_new_run:
        turns.begin_run(message["run_id"])
    if message["kind"] == "response":
        turns.time = message.get("timestamp")
        turns.add_response(
            "\n\n".join(part["content"] for part in parts("text")),
            [
                FunctionCall(c["tool_call_id"], as_text(c.get("args")) or "{}", c["tool_name"])
                for c in parts("tool-call")
            ],
            thought="\n\n".join(part["content"] for part in parts("thinking")),
            usage=pydantic_ais_usage(message.get("usage") or {}, message),
            model=message.get("model_name"),
        )
        return
    for part in () if results and not is_new_run else parts("user-prompt"):
        turns.time = part.get("timestamp")
        turns.add_task(text_in(part["content"]))


def _add_agent_frameworks(message: Json, turns: Turns) -> None:
    parts, name = parts_in(message, "contents", _AGENT_FRAMEWORKS_PARTS), message.get("author_name")
    role, text = role_of(message, "system", "user", "assistant", "tool"), _joined(parts, "text")
    calls = [
        FunctionCall(part["call_id"], as_text(part.get("arguments")) or "{}", part["name"])
        for part in parts
        if part["type"] == "function_call" and not (part.get("informational_only") or part.get("hosted"))
    ]
    is_approval = any(part["type"].startswith("function_approval") for part in parts)
    if role == "assistant" and (text or calls or not is_approval):
        turns.add_response(text, calls, thought=_joined(parts, "text_reasoning"), source=name)
    results = [part for part in parts if part["type"] == "function_result"]
    for result in results:
        turns.add_result(result["call_id"], None, as_text(result.get("result")), is_error="exception" in result)
    if role == "user" and (text or not (results or is_approval)):
        turns.add_task(text, name)


def _add_semantic_kernels(message: Json, turns: Turns) -> None:
    known = parts_in(message, "items", _SEMANTIC_KERNELS_PARTS, "content_type")
    parts, name = [{**part, "type": part["content_type"]} for part in known], message.get("name")
    role, text = role_of(message, "system", "developer", "user", "assistant", "tool"), _joined(parts, "text")
    if role == "assistant":
        calls = [
            FunctionCall(part.get("id") or "", as_text(part.get("arguments")) or "{}", part["function_name"])
            for part in parts
            if part["type"] == "function_call"
        ]
        counts = (message.get("metadata") or {}).get("usage")
        usage = detailed(counts.get("prompt_tokens"), counts.get("completion_tokens")) if counts else None
        thought, model = _joined(parts, "reasoning"), message.get("ai_model_id")
        turns.add_response(text, calls, thought=thought, usage=usage, model=model, source=name)
    elif role == "user" and not text.startswith("Transferred to "):  # its group chat says so before each reply
        turns.add_task(text, name)
    for part in parts:
        if part["type"] == "function_result":
            turns.add_result(part.get("id"), part["function_name"], as_text(part["result"]))


def _joined(parts: Sequence[Json], kind: str) -> str:
    return "".join(part.get("text") or "" for part in parts if part["type"] == kind)


FORMATS = (
    Format("a Pydantic AI message", _is_pydantic_ais, _add_pydantic_ais),
    Format("a LangChain message", lambda one: _in_langchains(one) is not None, _add_langchains),
    Format("an Agent Framework message", lambda one: {"role", "contents"} <= one.keys(), _add_agent_frameworks),
    Format("a Semantic Kernel message", lambda one: {"role", "items"} <= one.keys(), _add_semantic_kernels),
)
