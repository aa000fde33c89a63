"""What every API's parser gives."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ..._ledger._usage import whole
from ..._run._responses import with_attachments

Json = Mapping[str, Any]


class Asked(NamedTuple):
    """A tool call in a request's history. Its arguments are JSON, as text or parsed."""

    id: str | None
    name: str | None
    arguments: object


class Result(NamedTuple):
    id: str | None
    name: str | None
    content: object
    failed: bool = False

    def text(self) -> str:
        if not isinstance(self.content, list):
            return as_text(self.content)
        texts = map(_text_in, self.content)
        attachments = (part for part in self.content if _text_in(part) is None)
        return with_attachments("\n".join(filter(None, texts)), attachments)


class Text(bytearray):
    """Grows by the text alone, where a list would keep an object for each piece."""

    def add(self, piece: str | None) -> None:
        if piece:
            self.extend(piece.encode(errors="surrogatepass"))

    def __str__(self) -> str:
        if 0xED not in self:
            return self.decode()
        # A stream may split a surrogate pair.
        return self.decode(errors="surrogatepass").encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@dataclass
class Tool:
    id: str | None = None
    name: str = ""
    arguments: Text = field(default_factory=Text)


class Reading:
    """One call: its request, and its response as far as that has come."""

    name: ClassVar[str]
    title: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, path: str, request: Json) -> None:
        self.request = request
        self.model: str | None = request.get("model")
        self.id: str | None = None
        self.text, self.thought = Text(), Text()
        #: Output that is billed and that conditions do not get, such as further choices.
        self.unshown = Text()
        self.tools: dict[object, Tool] = {}
        #: As the provider gave it.
        self.usage: dict[str, Any] = {}
        self.tier: str | None = None
        #: Whether the model has finished, and whether the response has nothing more to give.
        self.is_finished = self.is_closed = False
        self.has_error = False

    @staticmethod
    def is_call(request: Json) -> bool:
        raise NotImplementedError

    def take(self, event: Json) -> None:
        """A whole response, or one event of a stream."""
        raise NotImplementedError

    def tokens(self) -> tuple[int | None, int | None]:
        """All input, cached or not, and all output, reasoning included. None where the provider has not said."""
        raise NotImplementedError

    def units(self) -> dict[str, Any]:
        """The cached input and the provider's own tools, by genai-prices' names."""
        raise NotImplementedError

    def history(self) -> Iterator[Asked | Result]:
        """The request's tool calls and results, newest first."""
        raise NotImplementedError

    def opening(self) -> object:
        """The start of the conversation, which its later requests repeat."""
        raise NotImplementedError

    def follows(self) -> str | None:
        """The id of the response that the request goes on from."""
        return None

    def asks_for_typed_answer(self) -> bool:
        """Whether the request forces its only tool, whose call nobody will answer."""
        raise NotImplementedError

    def add_tool(self, key: object, call_id: str | None, name: str, arguments: object) -> None:
        tool = self.tools[key] = Tool(call_id, name)
        tool.arguments.add(as_text(arguments))

    def total(self, first: str, *others: str) -> int | None:
        if self.usage.get(first) is None:
            return None
        return sum(whole(self.usage.get(name) or 0) for name in (first, *others))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def items(value: Any) -> list[Json]:
    """The objects in what may be a list of them, or a plain string."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def up_to_first_user(messages: Any) -> object:
    if not isinstance(messages, list):
        return messages
    first = next((index for index, item in enumerate(messages) if item.get("role") == "user"), 0)
    return messages[: first + 1]


def _text_in(part: Any) -> str | None:
    if not isinstance(part, dict):
        return as_text(part)
    return as_text(part["json"]) if "json" in part else part.get("text")
