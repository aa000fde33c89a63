"""One past run, in whatever form it was saved, as messages of our vocabulary."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._compat import BaseAgentEvent, BaseChatMessage, Message
from .._validate import shown
from . import _autogen, _frameworks, _providers
from ._turns import Turns


@dataclass
class Transcript:
    messages: list[Message]
    #: The place of each in the user's own list, and the length of that.
    places: list[int]
    length: int
    #: Whether they all say when they were made.
    is_dated: bool


def read(run: Any) -> Transcript:
    records = [_as_saved(record) for record in _records_of(run)]
    if not any(map(_is_foreign, records[:1])):
        messages = [_autogen.message_from(record, f"messages[{index}]") for index, record in enumerate(records)]
        saved = (record if isinstance(record, Mapping) else vars(record) for record in records)
        is_dated = all("created_at" in record for record in saved) and all(hasattr(m, "created_at") for m in messages)
        return Transcript(messages, list(range(len(records))), len(records), is_dated)
    turns = Turns()
    for turns.place, record in enumerate(records):
        try:
            if not (isinstance(record, Mapping) and (_frameworks.add(record, turns) or _providers.add(record, turns))):
                raise ValueError(f"messages[{turns.place}] is no message of the kind before it, got {shown(record)}.")
        except (AttributeError, KeyError, TypeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else "a field has another type"
            raise ValueError(f"messages[{turns.place}] is not a valid message: {problem}: {shown(record)}.") from None
    turns.end_response()
    return Transcript(turns.messages, turns.places, len(records), turns.is_dated)


def _records_of(run: Any) -> Iterable[object]:
    records = getattr(run, "messages", run)
    if isinstance(run, Mapping):
        states = run.get("agent_states")
        holders = states.values() if isinstance(states, Mapping) else [run]  # a team's manager has the whole thread
        threads = (holder.get("message_thread") for holder in holders if isinstance(holder, Mapping))
        records = next((thread for thread in threads if thread is not None), run.get("messages"))
    if isinstance(records, str | Mapping | BaseChatMessage | BaseAgentEvent) or not isinstance(records, Iterable):
        got = f"an object with the keys {shown(list(run))}" if isinstance(run, Mapping) else shown(run)
        raise TypeError(f"messages must be a TaskResult, a team's state, a list of messages, or their JSON, got {got}.")
    return records


def _as_saved(record: object) -> object:
    """Other frameworks' objects are read as their dumps are."""
    if isinstance(record, BaseChatMessage | BaseAgentEvent | Mapping):
        return record
    return _frameworks.dumped(record)


def _is_foreign(record: object) -> bool:
    return isinstance(record, Mapping) and (_frameworks.is_theirs(record) or _providers.is_theirs(record))
