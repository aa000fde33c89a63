"""The stored format of a run's state, version 1. docs/resuming.md describes it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NoReturn

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from .._validate import shown

FORMAT, VERSION = "stopwhen.state", 1


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class SavedStop(_Part):
    reason: str
    source: str
    observed: int | float | None = None


class SavedNode(_Part):
    kind: str
    #: Places among the nodes, which come children first.
    children: list[NonNegativeInt] = []
    #: The condition's limit, kept to tell whether the user has changed that since.
    limit: int | float | None = None
    stop: SavedStop | None = None
    state: Any = None
    #: What a custom condition's `save_state` gave, and the nodes inside a composite that has code of its own.
    custom: Any = None
    inside: list[SavedNode] | None = None
    #: The plain attributes that a custom condition without `save_state` has changed.
    attributes: dict[str, Any] = {}


class SavedUsage(_Part):
    calls: NonNegativeInt
    input_tokens: NonNegativeInt
    output_tokens: NonNegativeInt
    usd: str | None
    estimated: bool
    cached_tokens: NonNegativeInt = 0
    reasoning_tokens: NonNegativeInt = 0


class SavedTurn(_Part):
    """A response whose tool calls have no results yet."""

    conversation: str
    #: The key by which its result is known, the id and the name of each call.
    calls: list[tuple[str, str, str]]
    has_ended: bool
    tokens: tuple[NonNegativeInt, NonNegativeInt] | None = None
    model: str | None = None


class Saved(_Part):
    """The whole state of a run. Its JSON has a checksum, so that a damaged state is refused."""

    nodes: list[SavedNode]
    usage: SavedUsage | None = None
    turns: list[SavedTurn] = []
    #: The conversation of each response that a later request may go on from. For a run, its own under "".
    conversations: dict[str, str] = {}

    def as_json(self) -> dict[str, Any]:
        body = json.loads(json.dumps(self.model_dump(exclude_defaults=True), allow_nan=False))
        return {"format": FORMAT, "version": VERSION, **body, "checksum": _checksum(body)}

    @staticmethod
    def from_json(data: object) -> Saved:
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            fix = "Parse it with json.loads first" if isinstance(data, str | bytes) else "Pass None to start anew"
            raise ValueError(f"resume is damaged, or is not what save_state() gave: got {_kind_of(data)}. {fix}.")
        version = data.get("version")
        if type(version) is int and version > VERSION:
            raise ValueError(
                f"resume has version {version}, which is newer than this release reads ({VERSION}). Upgrade stopwhen."
            )
        body = {key: value for key, value in data.items() if key not in ("format", "version", "checksum")}
        try:
            if version != VERSION or data.get("checksum") != _checksum(body):
                damaged("it has been changed since it was saved")
            return Saved.model_validate(body)
        except (ValidationError, TypeError, RecursionError):
            damaged("it does not have the fields of its version")


def damaged(how: str) -> NoReturn:
    raise ValueError(f"resume is damaged: {how}. Pass what save_state() gave, or None to start anew.") from None


def _kind_of(data: object) -> str:
    return f"a mapping with the keys {shown(list(data))}" if isinstance(data, Mapping) else f"a {type(data).__name__}"


def _checksum(body: object) -> int:
    """Compute a checksum that survives a store, which may reorder keys, write 1.0 as 1, and round the last digits."""
    plain = json.loads(json.dumps(body), parse_int=_rounded, parse_float=_rounded)
    return zlib.crc32(json.dumps(plain, sort_keys=True).encode())


def _rounded(number: str) -> str:
    return f"{float(number):.15g}"
