"""Gemini's generateContent, on the developer API and on Vertex AI. Requests may spell keys in either case."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any
from urllib.parse import unquote

from ._reading import Asked, Json, Path, Reading, Result, as_text, items

# Vertex AI's older client asks for enums as numbers.
_MODALITIES = {1: "TEXT", 2: "IMAGE", 3: "VIDEO", 4: "AUDIO", 5: "DOCUMENT"}
_TRAFFIC_TYPES = {1: "ON_DEMAND", 2: "PROVISIONED_THROUGHPUT", 3: "ON_DEMAND_PRIORITY", 4: "ON_DEMAND_FLEX"}
_AT_THE_LIMIT = ("MAX_TOKENS", 2)


class Gemini(Reading):
    name = "gemini"
    title = "Gemini"
    suffixes = (":generateContent", ":streamGenerateContent")
    messages_key, takes_note_from_user = "contents", True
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

    def price_context(self) -> Json:
        return {"service_tier": _tier(_either(self.request, "serviceTier", "service_tier"))}

    def output_kinds(self) -> list[str]:
        config = _either(self.request, "generationConfig", "generation_config") or {}
        kinds = _either(config, "responseModalities", "response_modalities") or ["IMAGE"]  # as an image model may
        return [str(_MODALITIES.get(kind, kind)).lower() for kind in kinds]

    def noted(self, message: Json, note: str) -> list[Json]:
        return [message, {"role": "user", "parts": [{"text": note}]}]

    def without_tools(self, request: Json) -> Json | None:
        """Forbid the functions. A calling mode is rejected without any, and beside a cached content."""
        if _either(request, "cachedContent", "cached_content"):
            return None
        return _with_calling(request, {"mode": "NONE"}) if _functions_in(request) else request

    def with_only(self, request: Json, names: Sequence[str]) -> Json:
        return _with_calling(request, {"mode": "ANY", "allowedFunctionNames": list(names)})

    def asks_for_format(self) -> bool:
        config = _either(self.request, "generationConfig", "generation_config") or {}
        return _either(config, "responseMimeType", "response_mime_type") not in (None, "text/plain")

    def take(self, event: Json) -> None:
        self.model = event.get("modelVersion") or self.model
        self._take_counts(event.get("usageMetadata"))
        for details in self.usage.values():
            for detail in items(details):
                detail["modality"] = _MODALITIES.get(detail.get("modality"), detail.get("modality"))  # type: ignore[index, arg-type]
        self.tier = _tier(self.usage.get("serviceTier") or self.usage.get("trafficType"))
        if event.get("error"):
            self.has_error = True
        for candidate in event.get("candidates") or ():
            self._take_candidate(candidate)

    def _take_candidate(self, candidate: Json) -> None:
        if candidate.get("finishReason"):
            self.is_finished = True
            self.is_at_limit |= candidate["finishReason"] in _AT_THE_LIMIT
        if grounding := candidate.get("groundingMetadata"):
            self._queries.update(filter(None, grounding.get("webSearchQueries") or ()))
        for part in (candidate.get("content") or {}).get("parts") or ():
            if (own := part.get("toolCall")) and own.get("toolType") == "GOOGLE_SEARCH_WEB":
                self._queries.update(filter(None, (own.get("args") or {}).get("queries") or ()))
            elif candidate.get("index"):
                self.unshown.add(as_text(part.get("text") or part.get("functionCall")))
            elif (call := _either(part, "functionCall", "function_call")) and call.get("name"):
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
        return {
            "cache_read_tokens": self.usage.get("cachedContentTokenCount"),
            "output_reasoning_tokens": self.usage.get("thoughtsTokenCount"),
            "web_searches": searches,
        }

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

    def forces_a_tool(self) -> bool:
        config = _either(self.request, "toolConfig", "tool_config") or {}
        return (_either(config, "functionCallingConfig", "function_calling_config") or {}).get("mode") == "ANY"

    def tool_names(self) -> list[str | None]:
        return [function.get("name") for function in _functions_in(self.request)]

    def may_add_input(self) -> bool:
        kinds = {kind for tool in self.tool_definitions() for kind in tool}
        return not kinds <= {"functionDeclarations", "function_declarations"}


def _functions_in(request: Json) -> list[Json]:
    declared = (_either(tool, "functionDeclarations", "function_declarations") for tool in items(request.get("tools")))
    return [function for functions in declared for function in items(functions)]


def _with_calling(request: Json, calling: Json) -> Json:
    key = "tool_config" if "tool_config" in request else "toolConfig"
    others = {name: value for name, value in (request.get(key) or {}).items() if name != "function_calling_config"}
    return {**request, key: {**others, "functionCallingConfig": calling}}


def _tier(given: Any) -> str | None:
    return given and str(_TRAFFIC_TYPES.get(given, given)).lower().removeprefix("on_demand_")


def _either(value: Json, camel: str, snake: str) -> Any:
    return value.get(camel) or value.get(snake)
