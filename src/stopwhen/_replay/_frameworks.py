"""LangChain's and Pydantic AI's dumps. They are read as JSON, so that neither need be installed."""

from __future__ import annotations

import dataclasses

from pydantic_core import to_jsonable_python

from .._compat import FunctionCall
from .._http.apis import Json, as_text
from .._http.apis._reading import items
from .._ledger._reported import langchains_usage, pydantic_ais_usage
from ._providers import text_in
from ._turns import Turns

_LANGCHAINS = {"human", "ai", "tool", "system", "AIMessageChunk"}
#: What each answers to the call of an output tool that it accepts. A record has no other mark of a typed answer.
_LANGCHAIN_ACCEPTS = "Returning structured response:"
_PYDANTIC_AI_ACCEPTS = "Final result processed."


def dumped(record: object) -> object:
    is_data = hasattr(record, "model_dump") or dataclasses.is_dataclass(record)
    return to_jsonable_python(record, fallback=str, bytes_mode="base64") if is_data else record


def is_theirs(record: Json) -> bool:
    return _is_pydantic_ais(record) or _in_langchains(record) is not None


def add(record: Json, turns: Turns) -> bool:
    if _is_pydantic_ais(record):
        _add_pydantic_ais(record, turns)
    elif (message := _in_langchains(record)) is not None:
        _add_langchains(message, turns)
    else:
        return False
    return True


def _in_langchains(record: Json) -> Json | None:
    """As `dumps`, `messages_to_dict` or `model_dump` give it."""
    message = record.get("kwargs") if record.get("lc") else record
    if not isinstance(message, dict) or str(message.get("type")) not in _LANGCHAINS or "role" in message:
        return None
    return {**message.get("data", message), "type": message["type"]}


def _add_langchains(message: Json, turns: Turns) -> None:
    kind, content = message["type"], message["content"]
    if kind == "human":
        turns.add_task(text_in(content))
    elif kind == "tool":
        text, failed = text_in(content), message.get("status") == "error"
        is_output = text.startswith(_LANGCHAIN_ACCEPTS)
        turns.add_result(message["tool_call_id"], None, text, is_error=failed, is_output=is_output)
    elif kind != "system":
        about, blocks = message.get("response_metadata") or {}, items(content)
        turns.add_response(
            content
            if isinstance(content, str)
            else "".join(b.get("text") or "" for b in blocks if b["type"] == "text"),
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
        return [part for part in message["parts"] if part["part_kind"] in kinds]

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
