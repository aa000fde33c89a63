"""Put the notes, and a wrap-up's ban on tools, into the arguments of one call of a model client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autogen_core.models import LLMMessage, UserMessage

from ..._ledger._calls import Call
from ..._run._live_run import LiveRun


def steered(
    runs: Sequence[LiveRun], own: LiveRun, call: Call | None, args: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    for run in runs:
        steering, notes = run.steerer.steer(call, is_own=run is own), run.steerer.notes
        if not (steering or notes.texts):
            continue
        if args:
            args = (notes.added_to(args[0], steering.text, _note, repr), *args[1:])
        else:
            options = {**options, "messages": notes.added_to(options["messages"], steering.text, _note, repr)}
        if steering.is_last and options.get("tools"):
            options = {**options, "tool_choice": "none"}
    return args, options


def _note(text: str) -> LLMMessage:
    return UserMessage(content=text, source="system")
