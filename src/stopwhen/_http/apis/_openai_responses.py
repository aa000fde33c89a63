"""OpenAI's Responses API."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ._reading import Asked, Json, Path, Reading, Result, as_text, items

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
#: The provider's own tools that have a fee, each with its unit.
_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "image_generation_call": "generated_images",
    "code_interpreter_call": "code_containers",
}
_ARGUMENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class OpenAIResponses(Reading):
    name = "responses"
    title = "Responses"
    suffixes = ("/responses", "/responses/compact")
    messages_key = "input"
    least_output = 16

    def __init__(self, path: str, request: Json) -> None:
        super().__init__(path, request)
        self._fees: dict[object, str] = {}
        self._is_compaction = path.endswith("/compact")

    @staticmethod
    def is_call(request: Json) -> bool:
        has_input = not {"input", "instructions", "previous_response_id", "conversation"}.isdisjoint(request)
        return ("model" in request and has_input) or isinstance(request.get("prompt"), dict)  # which names its model

    def limit_keys(self) -> list[Path]:
        return [] if self._is_compaction else [("max_output_tokens",)]

    def noted(self, message: Json, note: str) -> list[Json]:
        return [message, {"role": "system" if self.is_openais_own else "user", "content": note}]

    def with_only(self, request: Json, names: Sequence[str]) -> Json:
        tools, is_forced = [{"type": "function", "name": name} for name in names], self.forces_a_tool()
        if len(tools) == 1 and is_forced:
            return {**request, "tool_choice": tools[0]}
        allowed = {"type": "allowed_tools", "mode": "required" if is_forced else "auto", "tools": tools}
        return {**request, "tool_choice": allowed} if self.is_openais_own else request

    def runs_on_if_left(self) -> bool:
        return bool(self.request.get("background")) or super().runs_on_if_left()

    def asks_for_format(self) -> bool:
        return ((self.request.get("text") or {}).get("format") or {}).get("type") not in (None, "text")

    def take(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self.text.add(event["delta"])
        elif kind in _THOUGHTS:
            self.thought.add(event["delta"])
        elif kind == "response.output_item.done":
            tap, self.on_arguments = self.on_arguments, None  # its arguments have been streamed
            self._take_call(event["item"])
            self.on_arguments = tap
        elif kind == "error":
            self.has_error = True
        elif kind is None or kind in _ENDINGS:
            self._take_response(event.get("response", event))
        elif kind == "response.created":
            self.model = event["response"].get("model") or self.model
        elif kind.endswith(".delta"):
            if kind in _ARGUMENTS and self.on_arguments is not None:
                self.on_arguments(event["delta"])
            self.unshown.add(as_text(event.get("delta")))

    def _take_response(self, response: Json) -> None:
        self.model, self.id = response.get("model") or self.model, response.get("id")
        self.tier = response.get("service_tier")
        self.usage, self.has_error = response.get("usage") or {}, bool(response.get("error"))
        self.is_finished = self.is_closed = True
        self.is_deferred = response.get("status") in ("queued", "in_progress")
        self.is_at_limit = (response.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        self.listen(None)
        self.unshown.clear()
        if (output := response.get("output")) and response.get("object") != "response.compaction":  # that is history
            self.text.clear()
            self.thought.clear()
            for item in output:
                self._take_call(item)
                into = self.thought if item.get("type") == "reasoning" else self.text
                for part in (*items(item.get("summary")), *items(item.get("content"))):
                    into.add(part.get("text") or part.get("refusal"))

    def _take_call(self, item: Json) -> None:
        if call := _call_in(item):
            self.add_tool(call.id, call.id, call.name or "", call.arguments)
        elif item.get("type", "").endswith("_output"):  # the provider has run that call itself
            self.tools.pop(item.get("call_id"), None)
        # To open or read a page that was found is free.
        elif item.get("type") in _FEES and (item.get("action") or {}).get("type", "search") == "search":
            self._fees[item.get("id")] = _FEES[item["type"]]

    def tokens(self) -> tuple[int | None, int | None]:
        return self.total("input_tokens"), self.total("output_tokens")

    def units(self) -> dict[str, Any]:
        details = self.usage.get("input_tokens_details") or {}
        parts = {
            "cache_read_tokens": details.get("cached_tokens"),
            "cache_write_tokens": details.get("cache_write_tokens"),
            "output_reasoning_tokens": (self.usage.get("output_tokens_details") or {}).get("reasoning_tokens"),
        }
        return {**parts, **Counter(self._fees.values())}

    def messages(self) -> list[Json]:
        given = self.request.get("input")
        return [{"role": "user", "content": given}] if isinstance(given, str) else items(given)

    def system(self) -> object:
        first = [message for message in self.messages()[:1] if message.get("role") in ("system", "developer")]
        return self.request.get("instructions"), first

    def is_from_model(self, message: Json) -> bool:
        return message.get("role") == "assistant" or message.get("type", "").endswith(("_call", "reasoning"))

    def history(self) -> Iterator[Asked | Result]:
        for item in reversed(items(self.request.get("input"))):
            if item.get("type", "").endswith("_call_output"):
                output = item.get("output")
                content = [output] if isinstance(output, dict) else output  # a screenshot
                yield Result(item.get("call_id") or item.get("id"), None, content, item.get("status") == "failed")
            elif call := _call_in(item):
                yield call

    def opening(self) -> object:
        given, template = self.request.get("input"), self.request.get("prompt")
        opening = self.request.get("instructions"), given if isinstance(given, str) else self.first_messages()
        return (template, *opening) if template else opening

    def follows(self) -> str | None:
        return self.request.get("previous_response_id")

    def forces_a_tool(self) -> bool:
        choice = self.request.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = choice.get("mode")
        return choice == "required" or isinstance(choice, dict)


def _call_in(item: Json) -> Asked | None:
    """Give the call that an item is. Most of the provider's own tools have no `call_id`."""
    kind = item.get("type", "")
    if not (kind.endswith("_call") and item.get("call_id")):
        return None
    arguments = next((item[key] for key in ("arguments", "input", "action", "operation") if key in item), "")
    return Asked(item["call_id"], item.get("name") or kind.removesuffix("_call"), arguments)
