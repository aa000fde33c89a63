"""What every API's parser gives."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ..._ledger._estimate import parts_of
from ..._ledger._usage import whole
from ..._policy._chunks import Kind
from ..._run._responses import with_attachments

Json = Mapping[str, Any]
#: The keys that lead to a value in a request.
Path = tuple[str, ...]

#: The longest prompt that Anthropic documents adding for tools.
CLAUDES_TOOL_PROMPT = 530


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

    tap: Callable[[str], None] | None = None

    def add(self, piece: str | None) -> None:
        if piece:
            if self.tap is not None:
                self.tap(piece)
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
    #: The least that it takes as an output limit and as a thinking budget, and whether the limit must be the greater.
    least_output, least_thinking, needs_room_to_think = 1, 1024, True
    #: Whether we know the API, and so can add to its requests, and expect to read its responses.
    is_known = True
    #: False for a call such as an embedding's, which is spend and no message.
    is_reply = True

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
        #: Whether the reply has ended at its output limit.
        self.is_at_limit = False
        self.on_arguments: Callable[[str], None] | None = None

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

    @property
    def is_false_alarm(self) -> bool:
        """Whether the response has shown that the request was an app's own, and no model call."""
        return False

    def is_streamed(self) -> bool:
        return bool(self.request.get("stream"))

    def streams_lines(self) -> bool:
        """Say whether a response that begins as JSON is a stream, with one event on each line."""
        return False

    def messages(self) -> list[Json]:
        """Give the request's conversation, oldest first."""
        return items(self.request.get("messages"))

    def system(self) -> object:
        """Give the instructions, by which one agent is told from another."""
        return self.request.get("system")

    def is_models(self, message: Json) -> bool:
        """Say whether one of the `messages` is part of a reply."""
        return message.get("role") in ("assistant", "model")

    def offers(self, tool: str) -> bool:
        """Say whether the model may call a tool of that name."""
        return tool in parts_of([self.request.get(key) for key in ("tools", "functions", "toolConfig")])

    def history(self) -> Iterator[Asked | Result]:
        """The request's tool calls and results, newest first."""
        raise NotImplementedError

    def opening(self) -> object:
        """The start of the conversation, which its later requests repeat."""
        raise NotImplementedError

    def follows(self) -> str | None:
        """The id of the response that the request goes on from."""
        return None

    def forces_a_tool(self) -> bool:
        raise NotImplementedError

    def tool_count(self) -> int:
        return len(self.request.get("tools") or ())

    def asks_for_typed_answer(self) -> bool:
        """Whether the request forces its only tool, whose call nobody will answer."""
        return self.tool_count() == 1 and self.forces_a_tool()

    def limit_keys(self) -> list[Path]:
        """Where the output limit may be. We would add it at the first."""
        raise NotImplementedError

    def thinking_keys(self) -> list[Path]:
        return [("thinking", "budget_tokens")]

    def choice_keys(self) -> list[Path]:
        """Where it may ask for several replies."""
        return []

    def hidden_input(self) -> int:
        """The tokens that the provider adds to the request."""
        return CLAUDES_TOOL_PROMPT if "claude" in str(self.model) and self.has_tools() else 0

    def has_tools(self) -> bool:
        return bool(self.request.get("tools"))

    def dearest_input(self) -> list[str]:
        """The units that all its input may be billed as."""
        marks = [part for part in parts_of(self.request) if part in ("cache_control", "cachePoint", "1h")]
        if set(marks) <= {"1h"}:
            return []
        return ["cache_write_tokens", "cache_write_1h_tokens"] if "1h" in marks else ["cache_write_tokens"]

    def with_instruction(self, request: Json, text: str) -> Json:
        """In the voice of the system, and for this call alone."""
        raise NotImplementedError

    def without_tools(self, request: Json) -> Json | None:
        """Their definitions stay, since the history uses them. None if the API has no way to forbid them."""
        return {**request, "tool_choice": "none"} if request.get("tools") else request

    def with_only(self, request: Json, names: Collection[str]) -> Json:
        tools = [tool for tool in items(request.get("tools")) if tool.get("function", tool).get("name") in names]
        return {**request, "tools": tools} if tools else request

    def asks_for_format(self) -> bool:
        raise NotImplementedError

    def is_plain_text(self) -> bool:
        """Whether the reply can be used as far as it has come."""
        return bool(self.text.strip()) and not (self.tools or self.asks_for_format() or self.asks_for_typed_answer())

    def listen(self, hear: Callable[[Kind | None, str], None] | None) -> None:
        self.text.tap = hear and functools.partial(hear, "text")
        self.thought.tap = hear and functools.partial(hear, "thinking")
        self.unshown.tap = hear and functools.partial(hear, None)
        self.on_arguments = hear and functools.partial(hear, "tool_arguments")

    def add_tool(self, key: object, call_id: str | None, name: str, arguments: object) -> Tool:
        tool = self.tools[key] = Tool(call_id, name)
        tool.arguments.tap = self.on_arguments
        tool.arguments.add(as_text(arguments))
        return tool

    def total(self, first: str, *others: str) -> int | None:
        if self.usage.get(first) is None:
            return None
        return sum(whole(self.usage.get(name) or 0) for name in (first, *others))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def followed_by(content: Any, text: str) -> object:
    """`content` is a string, a list of blocks, or None."""
    if isinstance(content, list):
        return [*content, {"type": "text", "text": text}]
    return f"{content}\n\n{text}" if content else text


def items(value: Any) -> list[Json]:
    """The objects in what may be a list of them, or a plain string."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def words_in(value: object) -> Iterator[str]:
    """Yield the texts of messages, in their order, without their roles, types and ids."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from words_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "type", "name", "cache_control") and not key.lower().endswith("id"):
                yield from words_in(item)


def up_to_first_user(messages: Any) -> object:
    if not isinstance(messages, list):
        return messages
    first = next((index for index, item in enumerate(messages) if item.get("role") == "user"), 0)
    return messages[: first + 1]


def _text_in(part: Any) -> str | None:
    if not isinstance(part, dict):
        return as_text(part)
    return as_text(part["json"]) if "json" in part else part.get("text")
