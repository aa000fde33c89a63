"""Anthropic's Messages API, also as Bedrock and Vertex AI serve it."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from ._reading import Asked, Json, Path, Reading, Result, as_text, items

_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Anthropic(Reading):
    name = "anthropic"
    title = "Anthropic Messages"
    suffixes = ("/messages", "/invoke", "/invoke-with-response-stream", ":rawPredict", ":streamRawPredict")
    takes_note_from_user = True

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
        names_a_model = "model" in request or "anthropic_version" in request
        return names_a_model and "messages" in request and "max_tokens" in request

    def limit_keys(self) -> list[Path]:
        return [("max_tokens",)]

    def noted(self, message: Json, note: str) -> list[Json]:
        """Add a block to the user's turn. Only some models take a system message, and some hosts none."""
        block = {"type": "text", "text": note}
        if message.get("role") != "user":
            return [message, {"role": "user", "content": [block]}]
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [{**message, "content": [*blocks, block]}]

    def with_only(self, request: Json, names: Sequence[str]) -> Json:
        """Name the tool if the request forces one anyway. A model that thinks cannot be forced."""
        if len(names) > 1 or not self.forces_a_tool():
            return request
        return {**request, "tool_choice": {**request["tool_choice"], "type": "tool", "name": names[0]}}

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
            self._take_counts(event.get("usage"))
            stop_reason = (event.get("delta") or {}).get("stop_reason")
            self.is_finished = True
            self.is_at_limit |= stop_reason == "max_tokens"
            # litellm neither reads on to `message_stop` nor closes the stream.
            self.is_closed = bool(event.get("usage") and stop_reason)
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
        return self.total(*_INPUT), self.total("output_tokens")

    def further_steps(self) -> list[Reading]:
        """List the compactions, an advisor's turns, and the tries of a model that declined before another answered."""
        steps, further = items(self.usage.get("iterations")), list[Reading]()
        in_totals = "fallback_message" if any(step.get("type") == "fallback_message" for step in steps) else "message"
        for step in steps:
            if step.get("type") != in_totals:
                reading = Anthropic("", {"model": step.get("model") or self.request.get("model") or self.model})
                reading.usage, reading.is_finished = dict(step), True
                further.append(reading)
        return further

    def units(self) -> dict[str, Any]:
        return {
            "cache_read_tokens": self.usage.get("cache_read_input_tokens"),
            "cache_write_tokens": self.usage.get("cache_creation_input_tokens"),
            "output_reasoning_tokens": (self.usage.get("output_tokens_details") or {}).get("thinking_tokens"),
            "web_searches": (self.usage.get("server_tool_use") or {}).get("web_search_requests"),
        }

    def history(self) -> Iterator[Asked | Result]:
        for message in reversed(self.request["messages"]):
            for block in reversed(items(message.get("content"))):
                if block.get("type") == "tool_result":
                    yield Result(block.get("tool_use_id"), None, block.get("content"), bool(block.get("is_error")))
                elif block.get("type") == "tool_use":
                    yield Asked(block.get("id"), block.get("name"), block.get("input"))

    def forces_a_tool(self) -> bool:
        choice = self.request.get("tool_choice") or {}
        return choice.get("type") in ("any", "tool")
