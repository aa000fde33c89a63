"""Anthropic's Messages API, also as Bedrock and Vertex AI serve it."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ..._ledger._usage import whole
from ._reading import Asked, Json, Path, Reading, Result, as_text, followed_by, items, up_to_first_user

_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Anthropic(Reading):
    name = "anthropic"
    title = "Anthropic Messages"
    suffixes = ("/messages", "/invoke", "/invoke-with-response-stream", ":rawPredict", ":streamRawPredict")

    def __init__(self, path: str, request: Json) -> None:
        super().__init__(path, request)
        #: Bedrock prices by the id in the path, which names the region too.
        self._is_on_bedrock = "/model/" in path and not path.endswith("/messages")
        if self._is_on_bedrock:
            self.model = unquote(path.partition("/model/")[2].rpartition("/")[0])
        elif self.model is None:
            self.model = unquote(path.rpartition("/")[2].rpartition(":")[0])

    @staticmethod
    def is_call(request: Json) -> bool:
        return (
            "messages" in request and "max_tokens" in request and ("model" in request or "anthropic_version" in request)
        )

    def limit_keys(self) -> list[Path]:
        return [("max_tokens",)]

    def with_instruction(self, request: Json, text: str) -> Json:
        return {**request, "system": followed_by(request.get("system"), text)}

    def without_tools(self, request: Json) -> Json:
        return {**request, "tool_choice": {"type": "none"}} if request.get("tools") else request

    def asks_for_format(self) -> bool:
        return bool(self.request.get("output_format") or (self.request.get("output_config") or {}).get("format"))

    def take(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            self.text.add(delta.get("text"))
            self.thought.add(delta.get("thinking"))
            tool = self.tools.get(event.get("index"))
            (tool.arguments if tool else self.unshown).add(delta.get("partial_json"))
        elif kind == "content_block_start":
            self._take_block(event.get("index"), event["content_block"])
        elif kind == "message_delta":  # its counts are totals so far
            self.usage.update((key, value) for key, value in (event.get("usage") or {}).items() if value is not None)
            self.is_finished = True
            self.is_at_limit |= (event.get("delta") or {}).get("stop_reason") == "max_tokens"
            # litellm neither reads on to `message_stop` nor closes the stream.
            self.is_closed = bool(event.get("usage") and (event.get("delta") or {}).get("stop_reason"))
        elif kind == "message_stop":
            self.is_closed = True
        elif kind == "error":
            self.has_error = True
        elif kind in ("message_start", "message", None):
            message = event.get("message", event)
            self.model = self.model if self._is_on_bedrock else message.get("model") or self.model
            self.is_at_limit = message.get("stop_reason") == "max_tokens"
            self.usage = dict(message.get("usage") or {})
            for index, block in enumerate(items(message.get("content"))):
                self._take_block(index, block)

    def _take_block(self, index: object, block: Json) -> None:
        if block.get("type") == "tool_use":
            self.add_tool(index, block.get("id"), block["name"], block.get("input") or None)
        elif block.get("type") in ("text", "thinking"):
            self.text.add(block.get("text"))
            self.thought.add(block.get("thinking"))
        else:
            self.unshown.add(as_text(block.get("input") or None))

    def tokens(self) -> tuple[int | None, int | None]:
        prompt, completion = self.total(*_INPUT), self.total("output_tokens")
        for step in items(self.usage.get("iterations")):
            if step.get("type") == "compaction":  # billed, and left out of the totals
                prompt = (prompt or 0) + sum(whole(step.get(name) or 0) for name in _INPUT)
                completion = (completion or 0) + whole(step.get("output_tokens") or 0)
        return prompt, completion

    def units(self) -> dict[str, Any]:
        return {"cache_read_tokens": self.usage.get(_INPUT[1]), "cache_write_tokens": self.usage.get(_INPUT[2])}

    def history(self) -> Iterator[Asked | Result]:
        for message in reversed(self.request["messages"]):
            for block in reversed(items(message.get("content"))):
                if block.get("type") == "tool_result":
                    yield Result(block.get("tool_use_id"), None, block.get("content"), bool(block.get("is_error")))
                elif block.get("type") == "tool_use":
                    yield Asked(block.get("id"), block.get("name"), block.get("input"))

    def opening(self) -> object:
        return self.request.get("system"), up_to_first_user(self.request["messages"])

    def forces_a_tool(self) -> bool:
        choice = self.request.get("tool_choice") or {}
        return choice.get("type") in ("any", "tool")
