"""What the readers of other libraries' messages share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from .._http.apis import Json
from .._validate import shown
from ._turns import Turns


class Format(NamedTuple):
    """One library's way to write a message. `add` raises `Misread`, or KeyError for a key that is missing."""

    title: str
    is_like: Callable[[Json], bool]
    add: Callable[[Json, Turns], None]


class Misread(Exception):
    """A message has something that its reader does not understand. The text says what, in the format's words."""


def parts_in(message: Json, key: str, known: Collection[str], kind_key: str = "type") -> list[Json]:
    """Give the parts of a message, and refuse one of a kind that is not `known`, which would be read as empty."""
    parts = message[key]
    if not isinstance(parts, list | tuple):
        raise Misread(f"its {key!r} is no list")
    for index, part in enumerate(parts):
        if not isinstance(part, dict) or part.get(kind_key) not in known:
            got = f"has the {kind_key} {shown(part.get(kind_key))}" if isinstance(part, dict) else f"is {shown(part)}"
            raise Misread(f"{key}[{index}] {got}, which is not understood")
        if part[kind_key] == "text" and not {"text", "content"} & part.keys():
            raise Misread(f"{key}[{index}] lacks 'text'")
    return list(parts)


def keyed_parts_in(message: Json, key: str, known: Collection[str]) -> list[Json]:
    """Do the same for parts whose kind is the name of their field, which may be in camel case."""
    given = ({"text": part} if isinstance(part, str) else part for part in message[key])
    parts: list[Json] = [{name: value for name, value in part.items() if value is not None} for part in given]
    for index, part in enumerate(parts):
        if part and not any(name.replace("_", "").lower() in known for name in part):
            raise Misread(f"{key}[{index}] has the fields {shown(list(part))}, which are not understood")
    return parts


def role_of(message: Json, *known: str) -> str:
    if (role := message["role"]) not in known:
        raise Misread(f"its role is {shown(role)}, and not one of {list(known)}")
    return str(role)
