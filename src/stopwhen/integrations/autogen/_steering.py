"""Put the notes, and a wrap-up's ban on tools, into the arguments of one call of a model client."""

from __future__ import annotations

from typing import Any

from autogen_core.models import LLMMessage, UserMessage

from ..._ledger._calls import Call
from ._scope import ScopedRun


def steered(run: ScopedRun, call: Call | None, args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Give the arguments of an agent's own call, with the notes of its team and of those that the team sits in.

    The llama.cpp and Semantic Kernel clients may ignore `tool_choice`, and it leaves a model's built-in search on.
    """
    for engine in run.steering:
        steering, notes = engine.steerer.steer(call, is_own=engine is run.engine), engine.steerer.notes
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
