"""OpenAI's chat completions, which Azure, vLLM, Ollama, llama.cpp and litellm speak too."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from ._reading import Asked, Json, Path, Reading, Result, as_text, followed_by, items


class OpenAIChat(Reading):
    name = "chat"
    title = "chat completions"
    suffixes: ClassVar[tuple[str, ...]] = ("/chat/completions",)
    _latest: object = None

    @staticmethod
    def is_call(request: Json) -> bool:
        return "messages" in request

    def lacks_usage(self) -> bool:
        """Say whether the request is for a stream, and does not ask for the stream's usage."""
        options = self.request.get("stream_options") or {}
        return isinstance(options, dict) and bool(self.request.get("stream")) and not options.get("include_usage")

    def limit_keys(self) -> list[Path]:
        """List both keys, the likelier first.

        OpenAI's reasoning models reject the old one, and others ignore the new.
        """
        keys: list[Path] = [("max_completion_tokens",), ("max_tokens",)]
        return keys if self.is_openais_own else keys[::-1]

    def noted(self, message: Json, note: str) -> list[Json]:
        """Add a system message for OpenAI's own models, and else add to the latest message.

        Many chat templates take a system message only as the first. Mistral's and Gemma's also reject a user's message
        after another, or after a tool's result.
        """
        if self.is_openais_own:
            return [message, {"role": "system", "content": note}]
        if self.is_claude or message.get("role") not in ("user", "tool"):
            return super().noted(message, note)
        return [{**message, "content": followed_by(message.get("content"), note)}]

    def with_only(self, request: Json, names: Sequence[str]) -> Json:
        tools, is_forced = [{"type": "function", "function": {"name": name}} for name in names], self.forces_a_tool()
        if len(tools) == 1 and is_forced:
            return {**request, "tool_choice": tools[0]}
        allowed = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required" if is_forced else "auto", "tools": tools},
        }
        return {**request, "tool_choice": allowed} if self.is_openais_own else request

    def choice_keys(self) -> list[Path]:
        return [("n",)]

    def asks_for_format(self) -> bool:
        return (self.request.get("response_format") or {}).get("type") not in (None, "text")

    def take(self, event: Json) -> None:
        self.model = event.get("model") or self.model
        self.usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self.usage
        self.tier = event.get("service_tier") or self.tier
        if event.get("error"):
            self.has_error = True
        if self.is_finished and event.get("usage") and not event.get("choices"):
            self.is_closed = True  # some callers stop reading here
        for choice in event.get("choices") or ():
            said = choice.get("delta") or choice.get("message") or {}
            self.is_at_limit |= choice.get("finish_reason") == "length"
            if choice.get("index"):
                self.unshown.add(as_text(said.get("content") or said.get("tool_calls")))
                continue
            if choice.get("finish_reason"):
                self.is_finished = True
            content = said.get("content") or said.get("refusal")
            if isinstance(content, list):
                content = "".join(part.get("text") or "" for part in items(content))
            self.text.add(content)
            if thought := said.get("reasoning_content") or said.get("reasoning"):
                self.thought.add(as_text(thought))
            for call in said.get("tool_calls") or ():
                self._take_call(call, is_whole="message" in choice)
            if legacy := said.get("function_call"):
                self._take_call({"index": 0, "function": legacy}, is_whole=False)

    def _take_call(self, call: Json, *, is_whole: bool) -> None:
        key = len(self.tools) if is_whole else call.get("index")
        known = self.tools.get(key)
        # Some servers give every call the same index, or none.
        if call.get("id") and (key is None or (known is not None and known.id not in (None, call["id"]))):
            key = call["id"]
        elif key is None or (isinstance(self._latest, str) and not call.get("id")):
            key = self._latest
        self._latest, given = key, call.get("function") or call.get("custom") or {}
        tool = self.tools.get(key) or self.add_tool(key, None, "", None)
        tool.id, tool.name = tool.id or call.get("id"), tool.name or given.get("name") or ""
        tool.arguments.add(as_text(given.get("arguments", given.get("input"))))

    def tokens(self) -> tuple[int | None, int | None]:
        prompt, completion = self.total("prompt_tokens"), self.total("completion_tokens")
        if prompt is not None and (total := self.total("total_tokens") or 0) > prompt:
            completion = max(completion or 0, total - prompt)  # xAI's reasoning shows only in the total
        return prompt, completion

    def units(self) -> dict[str, Any]:
        details = self.usage.get("prompt_tokens_details") or {}
        read = details.get("cached_tokens") or self.usage.get("prompt_cache_hit_tokens")  # DeepSeek's
        written = details.get("cache_write_tokens") or self.usage.get("cache_creation_input_tokens")  # litellm's
        reasoning = (self.usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        return {"cache_read_tokens": read, "cache_write_tokens": written, "output_reasoning_tokens": reasoning}

    def history(self) -> Iterator[Asked | Result]:
        for message in reversed(self.messages()):
            if message.get("role") in ("tool", "function"):
                name = message.get("name") or message.get("tool_name")
                yield Result(message.get("tool_call_id"), name, message.get("content"))
            for call in reversed(items(message.get("tool_calls"))):
                given = call.get("function") or call.get("custom") or {}
                yield Asked(call.get("id"), given.get("name"), given.get("arguments", given.get("input")))

    def opening(self) -> object:
        return self.first_messages()

    def system(self) -> object:
        return [message for message in self.messages()[:1] if message.get("role") in ("system", "developer")]

    def forces_a_tool(self) -> bool:
        choice = self.request.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = choice["allowed_tools"].get("mode")
        return choice == "required" or isinstance(choice, dict)
