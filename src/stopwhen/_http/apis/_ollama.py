"""Ollama's own chat API. Its messages are OpenAI's, but its calls need no ids, and its stream is a JSON text a line."""

from ._openai_chat import OpenAIChat
from ._reading import Json, Path, items


class Ollama(OpenAIChat):
    title = "Ollama"
    suffixes = ("/api/chat",)

    @staticmethod
    def is_call(request: Json) -> bool:
        return "model" in request and bool(items(request.get("messages")))  # without messages it loads the model

    def is_streamed(self) -> bool:
        return self.request.get("stream") is not False

    streams_lines = is_streamed

    def lacks_usage(self) -> bool:
        return False

    def limit_keys(self) -> list[Path]:
        return [("options", "num_predict")]

    def without_tools(self, request: Json) -> Json:
        """Leave the tools out. The API has no tool choice, and takes a history of calls without their definitions."""
        return {key: value for key, value in request.items() if key != "tools"}

    def asks_for_format(self) -> bool:
        return bool(self.request.get("format"))

    def take(self, event: Json) -> None:
        self.has_error |= "error" in event
        self.model, said = event.get("model") or self.model, event.get("message") or {}
        self.text.add(said.get("content"))
        self.thought.add(said.get("thinking"))
        for call in items(said.get("tool_calls")):
            self._take_call(call, is_whole=True)
        if event.get("done"):
            self.usage = {"prompt_tokens": event.get("prompt_eval_count"), "completion_tokens": event.get("eval_count")}
            self.is_finished = self.is_closed = True
            self.is_at_limit = event.get("done_reason") == "length"
