"""The base class of every API's parser, and the values that the parsers share."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
_OPENAIS_OWN = re.compile(r"(?:^|[/:])(?:gpt-\d|chatgpt|o\d)")
#: The types of the tools that the caller runs. Any other is the provider's own.
_CALLERS_TOOLS = (
    "function",
    "custom",
    "namespace",
    "computer",
    "bash",
    "text_editor",
    "memory",
    "local",
    "apply_patch",
)
#: The keys by which a request asks for the provider's own work without naming a tool.
_PROVIDERS_WORK = ("web_search_options", "mcp_servers", "plugins")


class Asked(NamedTuple):
    """A tool call in a request's history. Its arguments are JSON, as text or parsed."""

    id: str | None
    name: str | None
    arguments: object


class Result(NamedTuple):
    """A tool's result in a request's history."""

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
    """A text that grows piece by piece. A list of the pieces would keep an object for each."""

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
    """A tool call in a response, as far as it has come."""

    id: str | None = None
    name: str = ""
    arguments: Text = field(default_factory=Text)


class Reading:
    """One call as its API's parser reads it: the request, and the response as far as that has come."""

    name: ClassVar[str]
    title: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    #: The least that it takes as an output limit and as a thinking budget, and whether the limit must be the greater.
    least_output, least_thinking, needs_room_to_think = 1, 1024, True
    #: The key of the request's conversation.
    messages_key = "messages"
    #: Whether we know the API, and so can add to its requests, and expect to read its responses.
    is_known = True
    #: False for a call such as an embedding's, which is spend and no message.
    is_reply = True
    #: Whether it may be an app's own request, which only its response can tell.
    is_in_doubt = False

    def __init__(self, path: str, request: Json) -> None:
        self.request = request
        #: The request as it was given, which is quicker to search.
        self.body: bytes | str = b""
        self._is_at_a_streams_path = "stream" in path.rpartition("/")[2].lower()
        self.model: str | None = request.get("model")
        self.id: str | None = None
        self.text, self.thought = Text(), Text()
        #: Output that is billed and that conditions do not get, such as further choices.
        self.unshown = Text()
        self.tools: dict[object, Tool] = {}
        #: The usage, in the provider's own form.
        self.usage: dict[str, Any] = {}
        self.tier: str | None = None
        #: Whether the model has finished, and whether the response has nothing more to give.
        self.is_finished = self.is_closed = False
        self.has_error = False
        #: Whether the reply has ended at its output limit.
        self.is_at_limit = False
        #: Whether the provider is to write the reply later, where we will not see it.
        self.is_deferred = False
        self.on_arguments: Callable[[str], None] | None = None

    @staticmethod
    def is_call(request: Json) -> bool:
        """Say whether a request at one of the API's paths has the keys of a model call."""
        raise NotImplementedError

    def take(self, event: Json) -> None:
        """Read a whole response, or one event of a stream."""
        raise NotImplementedError

    def tokens(self) -> tuple[int | None, int | None]:
        """Give all input, cached or not, and all output, reasoning included.

        A count is None if the provider gave none.
        """
        raise NotImplementedError

    def units(self) -> dict[str, Any]:
        """Give the counts of cached input and of the provider's own tools, by genai-prices' names."""
        raise NotImplementedError

    def further_steps(self) -> list[Reading]:
        """List the billed steps that `tokens` leaves out, such as a compaction, each with its own model and usage."""
        return []

    def reported_cost(self) -> float | None:
        """Give the dollars that the provider says it has charged. With the user's own key, it charges only a fee."""
        cost = self.usage.get("cost")
        if isinstance(cost, dict):  # Perplexity's
            cost = cost.get("total_cost")
        if ticks := self.usage.get("cost_in_usd_ticks"):  # xAI's
            cost = ticks / 10**10
        if self.usage.get("is_byok"):
            upstream = (self.usage.get("cost_details") or {}).get("upstream_inference_cost")
            return (cost or 0) + upstream if upstream else None
        may_be_free = "is_byok" in self.usage or self._asked_for.endswith(":free")  # to others, 0 means unknown
        is_meant = isinstance(cost, int | float) and (0 < cost < 10**6 or (cost == 0 and may_be_free))
        return cost if is_meant else None

    @property
    def is_claude(self) -> bool:
        return "claude" in self._asked_for.lower()

    @property
    def is_openais_own(self) -> bool:
        return bool(_OPENAIS_OWN.search(self._asked_for))

    @property
    def _asked_for(self) -> str:
        return str(self.request.get("model") or self.model)

    @property
    def is_false_alarm(self) -> bool:
        """Whether the response has shown that the request was an app's own, and no model call."""
        return False

    def is_streamed(self) -> bool:
        return bool(self.request.get("stream"))

    def runs_on_if_left(self) -> bool:
        """Say whether the provider finishes the reply, and bills it, if the caller hangs up."""
        return not (self.is_streamed() or self._is_at_a_streams_path)

    def streams_lines(self) -> bool:
        """Say whether a response that begins as JSON is a stream, with one event on each line."""
        return False

    def messages(self) -> list[Json]:
        """Give the request's conversation, oldest first."""
        return items(self.request.get(self.messages_key))

    def system(self) -> object:
        """Give the instructions, by which one agent is told from another."""
        return self.request.get("system")

    def is_from_model(self, message: Json) -> bool:
        """Say whether one of the `messages` is part of a reply."""
        return message.get("role") in ("assistant", "model")

    def ends_in_prefill(self) -> bool:
        """Say whether the last message is the start of the reply, which the model is to go on with."""
        return any(self.is_from_model(last) and (self.is_claude or last.get("prefix")) for last in self.messages()[-1:])

    def offers(self, tool: str) -> bool:
        """Say whether the model may call a tool of that name."""
        return tool in parts_of([self.request.get(key) for key in ("tools", "functions", "toolConfig")])

    def history(self) -> Iterator[Asked | Result]:
        """Yield the request's tool calls and results, newest first."""
        raise NotImplementedError

    def opening(self) -> object:
        """Give all that comes before the first reply, which the conversation's later requests repeat.

        Saved states know a conversation by a checksum of this, so its shape in each API is a stored format.
        """
        return self.system(), self.first_messages()

    def first_messages(self) -> list[Json]:
        return list(itertools.takewhile(lambda message: not self.is_from_model(message), self.messages()))

    def follows(self) -> str | None:
        """Give the id of the response that the request goes on from, if any."""
        return None

    def forces_a_tool(self) -> bool:
        raise NotImplementedError

    def tool_definitions(self) -> list[Json]:
        return items(self.request.get("tools"))

    def tool_names(self) -> list[str | None]:
        return [tool.get("function", tool).get("name") for tool in self.tool_definitions()]

    def may_add_input(self) -> bool:
        """Say whether the provider may do work of its own, such as a search, whose cost no request bounds."""
        kinds = (str(tool.get("type") or "function") for tool in self.tool_definitions())
        asks_for_search = any(self.request.get(key) is not None for key in _PROVIDERS_WORK)
        return asks_for_search or not all(kind.startswith(_CALLERS_TOOLS) for kind in kinds)

    def asks_for_typed_answer(self) -> bool:
        """Say whether the request forces its only tool, whose call nobody will answer."""
        return len(self.tool_names()) == 1 and self.forces_a_tool()

    def limit_keys(self) -> list[Path]:
        """List the places where the output limit may be. Ours is added at the first."""
        raise NotImplementedError

    def thinking_keys(self) -> list[Path]:
        return [("thinking", "budget_tokens")]

    def choice_keys(self) -> list[Path]:
        """List the places where the request may ask for several replies."""
        return []

    def hidden_input(self) -> int:
        """Give the number of tokens that the provider adds to the request."""
        return CLAUDES_TOOL_PROMPT if self.is_claude and self.has_tools() else 0

    def has_tools(self) -> bool:
        return bool(self.request.get("tools"))

    def price_context(self) -> Json:
        """Give what selects a variant of the price, as the request asks for it."""
        return self.request

    def costliest_input_units(self) -> list[str]:
        """List the units that the request's whole input may be billed as."""
        if self.is_openais_own:  # whose newer models write their cache unasked
            return ["cache_write_tokens"]
        body = self.body if isinstance(self.body, bytes) else self.body.encode(errors="replace")
        if b'"cache_control"' not in body and b'"cachePoint"' not in body:
            return []
        return ["cache_write_tokens", "cache_write_1h_tokens"] if b'"1h"' in body else ["cache_write_tokens"]

    def output_kinds(self) -> list[str]:
        """List what the reply may have besides text, such as "audio" or "image"."""
        return [str(kind).lower() for kind in self.request.get("modalities") or ()]

    def noted(self, message: Json, note: str) -> list[Json]:
        """Give what stands for one of the `messages` if a note follows it, in a form that the API takes."""
        return [message, {"role": "user", "content": note}]

    @property
    def takes_note_from_user(self) -> bool:
        """Whether a note that a driver has added as a user's message is in such a form already."""
        return self.is_claude

    def with_tools(self, request: Json, tools: list[Json]) -> Json:
        return {**request, "tools": tools}

    def without_tools(self, request: Json) -> Json | None:
        """Forbid the tools, and keep their definitions. Gives None if the API has no way to."""
        return {**request, "tool_choice": "none"} if request.get("tools") else request

    def with_only(self, request: Json, names: Sequence[str]) -> Json:
        """Allow only those tools, as far as the API can without a change to their definitions."""
        raise NotImplementedError

    def asks_for_format(self) -> bool:
        """Say whether the request asks for a reply in a fixed format, such as JSON."""
        raise NotImplementedError

    def _take_counts(self, usage: Json | None) -> None:
        """Take a stream's counts so far. A count that is null leaves the earlier one standing."""
        self.usage.update((key, value) for key, value in (usage or {}).items() if value is not None)

    def is_plain_text(self) -> bool:
        """Say whether the reply is text that can be used as far as it has come."""
        return bool(self.text.strip()) and not (self.tools or self.asks_for_format() or self.asks_for_typed_answer())

    def listen(self, hear: Callable[[Kind | None, str], None] | None) -> None:
        """Have each further piece of the reply passed to `hear`, or with None to nobody."""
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
        """Add up those counts of the usage. Gives None if the first is missing."""
        if self.usage.get(first) is None:
            return None
        return sum(whole(self.usage.get(name) or 0) for name in (first, *others))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def followed_by(content: Any, text: str) -> object:
    """Add a text to the end of a message's content, which is a string, a list of blocks, or None."""
    if isinstance(content, list):
        return [*content, {"type": "text", "text": text}]
    return f"{content}\n\n{text}" if content else text


def items(value: Any) -> list[Json]:
    """List the objects in a JSON list. Any other value, such as a plain string, has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def identity_of(value: object) -> object:
    """Give a message's texts and ids, which stay the same while a caller moves its marks for the cache."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "type", "cache_control", "cachePoint")]
    if isinstance(value, list):
        return "".join(str(identity_of(item)) for item in value)
    return value


def words_in(value: object) -> Iterator[str]:
    """Yield the texts of messages, in their order, without their roles, types and ids."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from words_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "type", "name", "cache_control") and not key.lower().endswith("id"):
                yield from words_in(item)


def _text_in(part: Any) -> str | None:
    if not isinstance(part, dict):
        return as_text(part)
    return as_text(part["json"]) if "json" in part else part.get("text")
