"""One past run, in whatever form it was saved, as messages of our vocabulary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from .._compat import BaseAgentEvent, BaseChatMessage, Message, ToolCallExecutionEvent, ToolCallRequestEvent
from .._validate import shown
from .._warn import warn
from . import _autogen, _reading
from ._files import keys_of_messages
from ._turns import Turns

_REPR = re.compile(r"([A-Z][\w\[\]]*\()?\w+=")
_USE_INPUT_LIST = "is the OpenAI Agents SDK's own record. Pass result.to_input_list()"
#: What is easily taken for a run, by a key or an attribute that gives it away.
_MISTAKEN = {
    **dict.fromkeys(("to_input_list", "raw_item", "response_id", "model_responses"), _USE_INPUT_LIST),
    "all_messages_json": "is a Pydantic AI result. Pass result.all_messages()",
    "llm_context": "is the state of one AutoGen agent. Pass the TaskResult, or the save_state() of a team",
}


@dataclass
class Transcript:
    messages: list[Message]
    #: The place of each in the user's own list, and the length of that.
    places: list[int]
    length: int
    #: Whether they all say when they were made.
    is_dated: bool
    #: Of a conversation: see `Turns`.
    starts: Sequence[int] = ()
    follow_up: int | None = None

    def runs(self) -> Iterator[tuple[int, Transcript]]:
        """Each run of a conversation, after the place at which it begins. Its `length` is where it ends."""
        count = len(self.messages)
        starts = sorted({start for start in self.starts if 0 < start < count})
        for start, end in pairwise([0, *starts, count]):
            length = self.places[end] if end < count else self.length
            run = Transcript(self.messages[start:end], self.places[start:end], length, self.is_dated)
            yield start and self.places[start], run


def read(run: Any) -> Transcript:
    records = [_as_saved(record, f"messages[{index}]") for index, record in enumerate(_records_of(run))]
    if all(map(_autogen.is_like, records[:1])):
        messages = [_autogen.message_from(record, f"messages[{index}]") for index, record in enumerate(records)]
        saved = (record if isinstance(record, Mapping) else vars(record) for record in records)
        is_dated = all("created_at" in record for record in saved) and all(hasattr(m, "created_at") for m in messages)
        return Transcript(messages, list(range(len(records))), len(records), is_dated)
    turns = Turns()
    for turns.place, record in enumerate(records):
        _reading.add(record, turns, f"messages[{turns.place}]")
    turns.end_response()
    placed = zip(turns.messages, turns.places, strict=True)
    if not any(isinstance(message, ToolCallExecutionEvent) for message in turns.messages) and any(
        isinstance(message, ToolCallRequestEvent) and place < len(records) - 1 for message, place in placed
    ):
        if turns.stray_result is not None:
            raise ValueError(
                f"messages[{turns.stray_result}] is a tool result, but the reply before it has no call with its id."
            )
        warn(
            "A run has tool calls but none of their results, so conditions on tools may not stop it. "
            "Save the whole history, with the results."
        )
    return Transcript(turns.messages, turns.places, len(records), turns.is_dated, turns.starts, turns.follow_up)


def _records_of(run: Any) -> Iterable[object]:
    records = getattr(run, "messages", run)
    if isinstance(run, Mapping):
        states = run.get("agent_states")
        holders = states.values() if isinstance(states, Mapping) else [run]  # a team's manager has the whole thread
        threads = (holder.get("message_thread") for holder in holders if isinstance(holder, Mapping))
        keys = ["messages"] if "messages" in run else keys_of_messages(run)
        if len(keys) > 1:
            raise ValueError(f"messages has a list of messages under each of the keys {shown(keys)}. Pass one of them.")
        single = [key for key, value in run.items() if _reading.format_of(value)]
        if keys and (others := [key for key in (*keys_of_messages(run), *single) if key not in keys]):
            warn(f"A run also has messages under {shown(others)}, which are left out. Add them to {shown(keys[0])}.")
        records = next((thread for thread in threads if thread is not None), run[keys[0]] if keys else None)
    if isinstance(records, str | Mapping | BaseChatMessage | BaseAgentEvent) or not isinstance(records, Iterable):
        _refuse_mistaken(run, "messages")
        got = f"an object with the keys {shown(list(run))}" if isinstance(run, Mapping) else shown(run)
        raise TypeError(f"messages must be a TaskResult, a team's state, a list of messages, or their JSON, got {got}.")
    return records


def _as_saved(record: object, position: str) -> object:
    """Other frameworks' objects are read as their dumps are."""
    if isinstance(record, BaseChatMessage | BaseAgentEvent):
        return record
    saved = record if isinstance(record, Mapping) else _reading.dumped(record)
    if not _reading.format_of(saved):
        _refuse_mistaken(record, position)
    blocks = record.get("content") if isinstance(record, Mapping) and record.get("role") == "assistant" else None
    for part in blocks if isinstance(blocks, list) else [record]:
        if isinstance(part, str) and _REPR.match(part):
            raise ValueError(
                f"{position} has only the text of an object, as json.dump(default=str) writes it: {shown(part)}. "
                "Save it with default=pydantic_core.to_jsonable_python."
            )
    return saved


def _refuse_mistaken(value: object, position: str) -> None:
    for mark, problem in _MISTAKEN.items():
        if mark in value if isinstance(value, Mapping) else hasattr(value, mark):
            raise TypeError(f"{position} {problem}.")
