"""Gemini's generateContent, on the developer API and on Vertex AI. Requests may spell keys in either case."""

from collections.abc import Collection, Iterator
from itertools import product
from typing import Any
from urllib.parse import unquote

from ._reading import Asked, Json, Path, Reading, Result, as_text, items


class Gemini(Reading):
    name = "gemini"
    title = "Gemini"
    suffixes = (":generateContent", ":streamGenerateContent")
    least_thinking, needs_room_to_think = 512, False

    def __init__(self, path: str, request: Json) -> None:
        super().__init__(path, request)
        self.model = unquote(path.rpartition("/")[2].rpartition(":")[0])
        self._queries: set[str] = set()

    @staticmethod
    def is_call(request: Json) -> bool:
        return "contents" in request

    def _in_config(self, *keys: Path) -> list[Path]:
        config = "generation_config" if "generation_config" in self.request else "generationConfig"
        return [(config, *key) for key in keys]

    def limit_keys(self) -> list[Path]:
        return self._in_config(("maxOutputTokens",), ("max_output_tokens",))

    def thinking_keys(self) -> list[Path]:
        return self._in_config(*product(("thinkingConfig", "thinking_config"), ("thinkingBudget", "thinking_budget")))

    def choice_keys(self) -> list[Path]:
        return self._in_config(("candidateCount",), ("candidate_count",))

    def with_instruction(self, request: Json, text: str) -> Json:
        if _either(request, "cachedContent", "cached_content"):  # which allows no instruction beside its own
            return request
        key = "system_instruction" if "system_instruction" in request else "systemInstruction"
        given = request.get(key) or {}
        return {**request, key: {**given, "parts": [*items(given.get("parts")), {"text": text}]}}

    def without_tools(self, request: Json) -> Json | None:
        if _either(request, "cachedContent", "cached_content"):
            return None
        return _with_calling(request, {"mode": "NONE"}) if request.get("tools") else request

    def with_only(self, request: Json, names: Collection[str]) -> Json:
        return _with_calling(request, {"mode": "ANY", "allowedFunctionNames": list(names)})

    def asks_for_format(self) -> bool:
        config = _either(self.request, "generationConfig", "generation_config") or {}
        return _either(config, "responseMimeType", "response_mime_type") not in (None, "text/plain")

    def take(self, event: Json) -> None:
        self.model = event.get("modelVersion") or self.model
        self.usage.update(event.get("usageMetadata") or ())
        if tier := self.usage.get("serviceTier") or self.usage.get("trafficType"):
            self.tier = tier.lower().removeprefix("on_demand_")
        if event.get("error"):
            self.has_error = True
        for candidate in event.get("candidates") or ():
            if candidate.get("finishReason"):
                self.is_finished = True
                self.is_at_limit |= candidate["finishReason"] == "MAX_TOKENS"
            if grounding := candidate.get("groundingMetadata"):
                self._queries.update(filter(None, grounding.get("webSearchQueries") or ()))
            for part in (candidate.get("content") or {}).get("parts") or ():
                if candidate.get("index"):
                    self.unshown.add(as_text(part.get("text") or part.get("functionCall")))
                elif (call := part.get("functionCall")) and call.get("name"):
                    self.add_tool(len(self.tools), call.get("id"), call["name"], call.get("args"))
                else:
                    (self.thought if part.get("thought") else self.text).add(part.get("text"))

    def tokens(self) -> tuple[int | None, int | None]:
        if "promptTokenCount" not in self.usage:
            return None, None
        # A count of zero is left out.
        output = (self.total("candidatesTokenCount") or 0) + (self.total("thoughtsTokenCount") or 0)
        return self.total("promptTokenCount", "toolUsePromptTokenCount"), output

    def units(self) -> dict[str, Any]:
        # Before Gemini 3, a grounded prompt is billed once however many searches it took.
        is_early = (self.model or "").startswith(("gemini-1", "gemini-2"))
        searches = min(1, len(self._queries)) if is_early else len(self._queries)
        return {"cache_read_tokens": self.usage.get("cachedContentTokenCount"), "web_searches": searches}

    def messages(self) -> list[Json]:
        return items(self.request["contents"])

    def system(self) -> object:
        return _either(self.request, "systemInstruction", "system_instruction")

    def history(self) -> Iterator[Asked | Result]:
        for content in reversed(items(self.request["contents"])):
            for part in reversed(items(content.get("parts"))):
                if result := _either(part, "functionResponse", "function_response"):
                    given = result.get("response") or {}
                    text = next(iter(given.values())) if len(given) == 1 else given
                    parts = [as_text(text), *(result.get("parts") or ())]
                    yield Result(result.get("id"), result.get("name"), parts, bool(given.get("error")))
                elif call := _either(part, "functionCall", "function_call"):
                    yield Asked(call.get("id"), call.get("name"), call.get("args") or {})

    def opening(self) -> object:
        return self.system(), self.messages()[:1]

    def forces_a_tool(self) -> bool:
        config = _either(self.request, "toolConfig", "tool_config") or {}
        return (_either(config, "functionCallingConfig", "function_calling_config") or {}).get("mode") == "ANY"

    def tool_count(self) -> int:
        tools = items(self.request.get("tools"))
        return sum(len(_either(tool, "functionDeclarations", "function_declarations") or ()) for tool in tools)


def _with_calling(request: Json, calling: Json) -> Json:
    others = {key: value for key, value in request.items() if key != "tool_config"}
    return {**others, "toolConfig": {"functionCallingConfig": calling}}


def _either(value: Json, camel: str, snake: str) -> Any:
    return value.get(camel) or value.get(snake)
