"""What the server is sent."""

from dataclasses import dataclass

APIS = ("chat", "responses", "anthropic", "gemini", "bedrock")
_ENDINGS = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "anthropic",
    "/invoke": "anthropic",
    "/invoke-with-response-stream": "anthropic",
    "enerateContent": "gemini",
    "/converse": "bedrock",
    "/converse-stream": "bedrock",
}


def api_at(path):
    return next((api for ending, api in _ENDINGS.items() if path.endswith(ending)), None)


@dataclass
class Request:
    api: str | None
    path: str
    headers: dict
    raw: bytes
    body: dict
    #: How many calls were served before it.
    number: int

    def __contains__(self, text):
        return text in self.raw.decode()

    @property
    def is_streamed(self):
        return bool(self.body.get("stream")) or "stream" in self.path.rpartition("/")[2].lower()
