"""Any other API. A request is a model call if it names a model and carries a prompt, and is read by common field names.

An app's own request may have a `model` field too. So a key that could mean anything, such as `input` or `text`, is
taken for a prompt only at a path that speaks of a model's work. At any other, a request is in doubt until a response
from there has usage or a reply's text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ._openai_chat import OpenAIChat
from ._reading import Json, Path, items, words_in

_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/(.+)[:/][\w-]+$")
_GIVES_A_REPLY = re.compile(r"chat|complet|generat|invoke|predict|infer|interactions", re.IGNORECASE)
#: Such work is spend, and no message.
_GIVES_NO_REPLY = re.compile(r"embed|rerank|image|video|audio|speech|stability|canvas", re.IGNORECASE)
_IS_FREE = re.compile(r"count[_-]?tokens|token[_-]?count|tokeniz|input_tokens|moderation", re.IGNORECASE)

_PROMPTS = ("input", "inputs", "inputText", "message", "content", "contents", "text", "texts", "documents")
_BATCHES = ("instances", "requests", "textToImageParams")
_INPUT_TOKENS = (
    *("prompt_tokens", "input_tokens", "inputTokens", "inputTokenCount", "inputTextTokenCount", "promptTokenCount"),
    *("prompt_eval_count", "prompt_token_count", "input_token_count", "total_input_tokens"),
)
_OUTPUT_TOKENS = (
    *("completion_tokens", "output_tokens", "outputTokens", "outputTokenCount", "tokenCount"),
    *("eval_count", "generation_token_count", "generated_token_count", "total_output_tokens"),
)
_TEXTS = {"text", "content", "completion", "generation", "generated_text", "output", "outputText", "response", "value"}
#: The keys that lead to a reply's text.
_WRAPPERS = {"output", "outputs", "results", "generations", "completions", "choices", "data", "message", "content"}
_WRAPPERS |= {"delta", "contentBlockDelta"}
_ENDINGS = ("finish_reason", "stop_reason", "stopReason", "completionReason", "done_reason")
_AT_THE_LIMIT = ("length", "max_tokens")
_LIMITS = ("max_tokens", "max_new_tokens", "max_gen_len", "max_tokens_to_sample", "maxTokens", "maxTokenCount")
_SETTINGS = ("parameters", "inferenceConfig", "textGenerationConfig")


class Other(OpenAIChat):
    title = "model"
    is_known = False

    def __init__(self, path: str, request: Json) -> None:
        super().__init__(path, request)
        self.model = _model_of(path, request)
        self.is_reply = not _GIVES_NO_REPLY.search(path)
        self._makes_media = "embed" not in path.lower() and "rerank" not in path.lower()
        self.is_in_doubt = not _is_a_models_path(path)

    @staticmethod
    def may_be_call(path: str, body: bytes | str) -> bool:
        """Say, without parsing the body, whether a request may name a model."""
        names_one = '"model"' in body if isinstance(body, str) else b'"model"' in body
        return (names_one or bool(_MODEL_IN_PATH.search(path))) and not _IS_FREE.search(path)

    @staticmethod
    def is_call_at(path: str, request: Json) -> bool:
        inner = request["input"] if isinstance(request.get("input"), dict) else request
        has_prompt = bool(inner.get("prompt")) or any("role" in message for message in items(inner.get("messages")))
        if _is_a_models_path(path):
            given = [request[key] for key in (*_PROMPTS, *_BATCHES) if request.get(key)]
            # Only numbers are the features of an app's own predictor, or else the token ids of an embedding.
            has_prompt |= bool(given) if _GIVES_NO_REPLY.search(path) else any(words_in(given))
            return has_prompt and bool(_model_of(path, request))
        return has_prompt and isinstance(request.get("model"), str)

    @property
    def is_false_alarm(self) -> bool:
        is_echo = str(self.text) in words_in(dict(self.request))  # as when a transcript is saved
        return self.is_in_doubt and not self.usage and (is_echo or not self.text)

    def streams_lines(self) -> bool:
        return self.is_streamed()

    def may_add_input(self) -> bool:
        """Say whether the call makes images or speech, which no output limit bounds."""
        return not self.is_reply and self._makes_media

    def lacks_usage(self) -> bool:
        return False

    def limit_keys(self) -> list[Path]:
        """Give the limits that the request has. We cannot know where one would be added."""
        places: list[tuple[Path, Any]] = [((), self.request), *(((key,), self.request.get(key)) for key in _SETTINGS)]
        return [(*path, key) for path, place in places if isinstance(place, dict) for key in _LIMITS if place.get(key)]

    def messages(self) -> list[Json]:
        inner = self.request.get("input")
        return items((inner if isinstance(inner, dict) else self.request).get("messages"))

    def opening(self) -> object:
        return super().opening() if self.messages() else [self.request.get(key) for key in ("prompt", *_PROMPTS)]

    def take(self, event: Json) -> None:
        if not isinstance(event, dict):
            return
        self.model = event["model"] if isinstance(event.get("model"), str) and event["model"] else self.model
        self._take_usage(event)
        if self.is_reply:
            self._take_reply(event, is_piece=False)

    def _take_usage(self, event: Json) -> None:
        """Take the counts from wherever they are. Where there are several, what is billed wins."""
        found = sorted(_objects_in("", event), key=lambda named: named[0] == "billed_units")
        for _, place in found:
            for ours, names in (("prompt_tokens", _INPUT_TOKENS), ("completion_tokens", _OUTPUT_TOKENS)):
                if counts := [place[name] for name in names if isinstance(place.get(name), int | float)]:
                    self.usage[ours] = counts[0]
            if not (self.is_reply or self.usage) and place.get("total_tokens"):
                self.usage["prompt_tokens"] = place["total_tokens"]
            if (ending := next(filter(None, map(place.get, _ENDINGS)), "null")) != "null":
                self.is_finished, self.is_at_limit = True, str(ending).lower() in _AT_THE_LIMIT
        if self.usage and not self.is_reply:
            self.usage.setdefault("completion_tokens", 0)

    def _take_reply(self, part: Json, *, is_piece: bool) -> None:
        for key, value in part.items():
            if key == "tool_calls":
                for call in items(value if isinstance(value, list) else [value]):
                    self._take_call(call, is_whole=not (is_piece or self.is_streamed()))
            elif key in _TEXTS and isinstance(value, str):
                is_so_far = not is_piece and len(value) > len(self.text) // 4 and value.startswith(str(self.text))
                self.text.add(value.removeprefix(str(self.text)) if is_so_far else value)  # some streams repeat it all
            elif key in _WRAPPERS:
                inner = items(value if isinstance(value, list) else [value])
                for one in inner if key == "content" else inner[:1]:  # further choices are no part of the reply
                    self._take_reply(one, is_piece=is_piece or key == "delta")


def _is_a_models_path(path: str) -> bool:
    return bool(_GIVES_A_REPLY.search(path) or _GIVES_NO_REPLY.search(path))


def _model_of(path: str, request: Json) -> str | None:
    if isinstance(request.get("model"), str):
        return str(request["model"])
    named = _MODEL_IN_PATH.search(path)
    return named and unquote(named[1])


def _objects_in(name: str, value: object, depth: int = 4) -> Iterator[tuple[str, Json]]:
    """Yield the objects in a response, outermost first, each with its key. Of a list only the first item is read."""
    if isinstance(value, list):
        yield from _objects_in(name, value[0] if value else None, depth)
    elif isinstance(value, dict):
        yield name, value
        for key, inner in value.items() if depth else ():
            if not key.endswith("_details"):
                yield from _objects_in(key, inner, depth - 1)
