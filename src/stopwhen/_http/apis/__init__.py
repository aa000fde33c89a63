"""One pure parser for each provider API. A call is known by its path and its body's keys, never by its host."""

import json

from ._anthropic import Anthropic
from ._bedrock import Bedrock
from ._gemini import Gemini
from ._openai_chat import OpenAIChat
from ._openai_responses import OpenAIResponses
from ._reading import Asked, Json, Path, Reading, Result, as_text

__all__ = ["Asked", "Json", "Path", "OpenAIChat", "Reading", "Result", "as_text", "recognised", "may_be_model_call"]

_APIS: tuple[type[Reading], ...] = (OpenAIChat, OpenAIResponses, Anthropic, Gemini, Bedrock)
_SUFFIXES = tuple(suffix for api in _APIS for suffix in api.suffixes)


def may_be_model_call(method: str, path: str) -> bool:
    return path.endswith(_SUFFIXES) and method.upper() == "POST"


def recognised(path: str, body: bytes | str) -> Reading | None:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        return None
    for api in _APIS:
        if path.endswith(api.suffixes) and isinstance(request, dict) and api.is_call(request):
            return api(path, request)
    return None
