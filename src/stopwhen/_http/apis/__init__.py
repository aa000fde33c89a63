"""One pure parser for each provider API. A call is known by its path and its body's keys, never by its host."""

import json

from ._anthropic import Anthropic
from ._bedrock import Bedrock
from ._gemini import Gemini
from ._ollama import Ollama
from ._openai_chat import OpenAIChat
from ._openai_responses import OpenAIResponses
from ._other import Other
from ._reading import Asked, Json, Path, Reading, Result, as_text

__all__ = ["Asked", "Json", "Path", "OpenAIChat", "Reading", "Result", "as_text", "recognised", "is_known_path"]

_APIS: tuple[type[Reading], ...] = (OpenAIChat, OpenAIResponses, Anthropic, Gemini, Bedrock, Ollama)
_SUFFIXES = tuple(suffix for api in _APIS for suffix in api.suffixes)


def is_known_path(path: str) -> bool:
    """Say whether a POST to that path is so likely a model call that a streamed body is worth reading."""
    return path.endswith(_SUFFIXES)


def recognised(path: str, body: bytes | str) -> Reading | None:
    """Give the reading of a POST, or None if it is no model call."""
    may_be_other = Other.may_be_call(path, body)
    try:
        request = json.loads(body) if may_be_other or is_known_path(path) else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(request, dict):
        return None
    api = next((api for api in _APIS if path.endswith(api.suffixes) and api.is_call(request)), None)
    if api is None and not (may_be_other and Other.is_call_at(path, request)):
        return None
    reading = (api or Other)(path, request)
    reading.body = body
    return reading
