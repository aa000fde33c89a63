"""The runs in a file: one JSON document, or JSON Lines with a run or a message on each line."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from ._reading import dumped, format_of

_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANK = re.compile(r"[ \t\r\n]*")
#: Where an object keeps the messages of its run.
RUN_KEYS = ("messages", "message_thread", "agent_states")


class Found(NamedTuple):
    """A run, or the error that stands in its place. `place` is where it is among others, such as "line 3"."""

    place: str
    run: object


def is_run(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(key in value for key in RUN_KEYS) or bool(keys_of_messages(value))
    return isinstance(value, list | tuple) or hasattr(value, "messages")


def keys_of_messages(run: Mapping[str, object]) -> list[str]:
    """List the keys under which an object that is no message itself has a list of them."""
    if _seems_a_message(run) or {"output", "response_id"} <= run.keys():  # the second is a response of the Agents SDK
        return []
    return [key for key, value in run.items() if isinstance(value, list) and any(map(_seems_a_message, value[:1]))]


def _seems_a_message(value: object) -> bool:
    value = dumped(value)
    if not isinstance(value, dict):
        return False
    return (
        bool(format_of(value))
        or "role" in value
        or {"from", "value"} <= value.keys()
        or {"source", "type"} <= value.keys()
    )


def runs_in(source: Any) -> Iterator[Found]:
    """`source` is a path or several, an open file, JSON as text or bytes, or what that stands for."""
    with contextlib.ExitStack() as files:
        if isinstance(source, os.PathLike):
            source = files.enter_context(open(source, "rb"))
        elif hasattr(source, "read") and not isinstance(source, io.BufferedReader | io.TextIOWrapper):
            source = source.read()
        if isinstance(source, bytes):
            source = io.BufferedReader(io.BytesIO(source))
        if isinstance(source, io.BufferedReader):
            source = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "surrogateescape")
            files.callback(source.detach)
        if isinstance(source, str):
            source = io.StringIO(source, newline=None)
        yield from _in_lines(source) if isinstance(source, io.TextIOBase) else _in_value(source)


def _in_value(value: object) -> Iterator[Found]:
    value = list(value) if isinstance(value, Iterator | Set) else value
    if isinstance(value, list | tuple) and value and all(isinstance(item, os.PathLike) for item in value):
        for path in value:
            for place, run in runs_in(path):
                named = ValueError(f"{path}: {run}") if isinstance(run, ValueError) else run
                yield Found(f"{path}, {place}" if place else str(path), named)
    elif isinstance(value, list | tuple) and value and is_run(value[0]):
        yield from (Found(f"run {number}", run) for number, run in enumerate(value, 1))
    else:
        yield Found("", value)


def _in_lines(file: Iterable[str]) -> Iterator[Found]:
    numbered = enumerate((line.removeprefix("\ufeff") for line in file), 1)
    head: list[tuple[int, str]] = []
    starts: list[object] = []
    try:
        for number, line in numbered:
            head.append((number, line))
            starts += [_parsed(line, number)] if line.strip() else []
            if len(starts) == 2:
                break
        if not starts:
            raise ValueError("messages is empty text. Pass the JSON of a run, or of a list of messages.")
        lines = itertools.chain(head, numbered)
        if len(starts) == 1 and is_run(starts[0]):
            yield from _in_value(starts[0])
        elif _has_a_run_a_line(head, starts):
            starts.clear()
            yield from (Found(f"line {number}", _parsed(line, number)) for number, line in lines if line.strip())
        else:
            values = list(_documents("".join(line for _, line in lines), 1))
            yield from _in_value(values[0] if len(values) == 1 and not _is_message(values[0]) else values)
    except ValueError as error:  # in UTF-16, an undecodable byte is one too
        yield Found("", error)


def _has_a_run_a_line(head: list[tuple[int, str]], starts: list[object]) -> bool:
    """Also if the first of them is damaged. A list of runs that is spread over lines begins with a bare bracket."""
    first = next(line.strip() for _, line in head if line.strip())
    return is_run(starts[0]) or (isinstance(starts[0], ValueError) and is_run(starts[-1]) and first[-1] not in "[{,")


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and not is_run(value) and any(key in value for key in ("type", "role", "kind"))


def _parsed(line: str, number: int) -> object:
    try:
        values = list(_documents(line.rstrip(), number))
    except ValueError as error:
        return error
    return values[0] if len(values) == 1 else values


def _documents(text: str, first_line: int) -> Iterator[object]:
    if found := _UNDECODED.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise ValueError(f"messages is not UTF-8 at line {line}. Save it as JSON in UTF-8, and not compressed.")
    decoder, position = json.JSONDecoder(), 0
    try:
        while (position := _BLANK.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            yield value
    except json.JSONDecodeError as error:
        hint = " To read a file, pass a pathlib.Path." if re.fullmatch(r"[^\n{\[]*\.jsonl?", text) else ""
        raise ValueError(
            f"messages is not valid JSON at line {first_line + error.lineno - 1}, column {error.colno}: "
            f"{re.sub('( starting)? at$', '', error.msg)}.{hint}"
        ) from None
    except RecursionError:
        raise ValueError("messages nests its JSON too deeply to be a run. Pass a list of messages.") from None
