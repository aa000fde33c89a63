"""Amazon Bedrock's Converse API. An event of a stream is given as {its type: its payload}."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from ._reading import Asked, Json, Path, Reading, Result, items


class Bedrock(Reading):
    name = "bedrock"
    title = "Bedrock Converse"
    suffixes = ("/converse", "/converse-stream")

    def __init__(self, path: str, request: Json) -> None:
        super().__init__(path, request)
        self.model = unquote(path.partition("/model/")[2].rpartition("/")[0])

    @staticmethod
    def is_call(request: Json) -> bool:
        return "messages" in request or "promptVariables" in request

    def limit_keys(self) -> list[Path]:
        return [("inferenceConfig", "maxTokens")]

    def thinking_keys(self) -> list[Path]:
        return [("additionalModelRequestFields", name, "budget_tokens") for name in ("thinking", "reasoning_config")]

    def price_context(self) -> Json:
        return {"service_tier": (self.request.get("serviceTier") or {}).get("type")}

    def noted(self, message: Json, note: str) -> list[Json]:
        """Add the note to the user's turn, or inside a tool's result: Llama and others take nothing beside one."""
        if message.get("role") != "user":
            return [message, {"role": "user", "content": [{"text": note}]}]
        *blocks, last = message["content"]
        if self.is_claude or "toolResult" not in last:
            return [{**message, "content": [*blocks, last, {"text": note}]}]
        result = {**last["toolResult"], "content": [*last["toolResult"]["content"], {"text": note}]}
        return [{**message, "content": [*blocks, {"toolResult": result}]}]

    def with_tools(self, request: Json, tools: list[Json]) -> Json:
        return {**request, "toolConfig": {**(request.get("toolConfig") or {}), "tools": tools}}

    def without_tools(self, request: Json) -> Json | None:
        """Forbid Claude's tools by its own field, which works if Converse's is left out.

        Converse has no such choice.
        """
        if "toolConfig" not in request:
            return request
        if not self.is_claude:
            return None
        fields = {**(request.get("additionalModelRequestFields") or {}), "tool_choice": {"type": "none"}}
        config = {key: value for key, value in request["toolConfig"].items() if key != "toolChoice"}
        return {**request, "toolConfig": config, "additionalModelRequestFields": fields}

    def with_only(self, request: Json, names: Sequence[str]) -> Json:
        if len(names) > 1 or not self.forces_a_tool():
            return request
        return {**request, "toolConfig": {**request["toolConfig"], "toolChoice": {"tool": {"name": names[0]}}}}

    def has_tools(self) -> bool:
        return "toolConfig" in self.request

    def asks_for_format(self) -> bool:
        return bool((self.request.get("outputConfig") or {}).get("textFormat"))

    def take(self, event: Json) -> None:
        self.is_at_limit |= event.get("messageStop", event).get("stopReason") == "max_tokens"
        if block := event.get("contentBlockDelta"):
            delta = block["delta"]
            self.text.add(delta.get("text"))
            self.thought.add((delta.get("reasoningContent") or {}).get("text"))
            tool = self.tools.get(block.get("contentBlockIndex"))
            (tool.arguments if tool else self.unshown).add((delta.get("toolUse") or {}).get("input"))
        elif block := event.get("contentBlockStart"):
            self._take_block(block.get("contentBlockIndex"), block.get("start") or {})
        elif "messageStop" in event:
            self.is_finished = True
        elif "output" in event or "metadata" in event:
            self.usage, self.is_closed = event.get("metadata", event).get("usage") or {}, True
            self.tier = (event.get("metadata", event).get("serviceTier") or {}).get("type")
            for index, block in enumerate(items(event.get("output", {}).get("message", {}).get("content"))):
                self._take_block(index, block)
        elif "error" in event:
            self.has_error = True

    def _take_block(self, index: object, block: Json) -> None:
        self.text.add(block.get("text"))
        self.thought.add(block.get("reasoningContent", {}).get("reasoningText", {}).get("text"))
        if (call := block.get("toolUse")) and call.get("type") != "server_tool_use":
            self.add_tool(index, call.get("toolUseId"), call["name"], call.get("input"))

    def tokens(self) -> tuple[int | None, int | None]:
        return self.total("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"), self.total("outputTokens")

    def units(self) -> dict[str, Any]:
        read, written = self.usage.get("cacheReadInputTokens"), self.usage.get("cacheWriteInputTokens")
        return {"cache_read_tokens": read, "cache_write_tokens": written}

    def history(self) -> Iterator[Asked | Result]:
        for message in reversed(items(self.request.get("messages"))):
            for block in reversed(items(message.get("content"))):
                if result := block.get("toolResult"):
                    yield Result(result.get("toolUseId"), None, result.get("content"), result.get("status") == "error")
                elif call := block.get("toolUse"):
                    yield Asked(call.get("toolUseId"), call.get("name"), call.get("input"))

    def forces_a_tool(self) -> bool:
        return not {"any", "tool"}.isdisjoint((self.request.get("toolConfig") or {}).get("toolChoice") or ())

    def tool_definitions(self) -> list[Json]:
        return items((self.request.get("toolConfig") or {}).get("tools"))

    def tool_names(self) -> list[str | None]:
        return [tool["toolSpec"].get("name") for tool in self.tool_definitions() if "toolSpec" in tool]

    def may_add_input(self) -> bool:
        return any("systemTool" in tool for tool in self.tool_definitions())
