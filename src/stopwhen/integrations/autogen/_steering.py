"""Put a note, or the instruction to answer, into the arguments of one call of a model client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autogen_core.models import LLMMessage, SystemMessage

from ..._ledger._calls import Call
from ..._run._live_run import LiveRun


def steered(
    runs: Sequence[LiveRun], own: LiveRun, call: Call | None, args: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    for run in runs:
        if not (steering := run.steerer.steer(call, is_own=run is own)):
            continue
        if args:
            args = (_with_instruction(args[0], steering.text), *args[1:])
        else:
            options = {**options, "messages": _with_instruction(options["messages"], steering.text)}
        if steering.is_last and options.get("tools"):
            options = {**options, "tool_choice": "none"}
    return args, options


def _with_instruction(messages: Sequence[LLMMessage], text: str) -> list[LLMMessage]:
    """Add the text to the first system messages, wherever they are, since some clients reject a second one."""
    edited = list(messages)
    for index, message in enumerate(edited):
        following = edited[index + 1] if index + 1 < len(edited) else None
        if isinstance(message, SystemMessage) and not isinstance(following, SystemMessage):
            edited[index] = SystemMessage(content=f"{message.content}\n\n{text}")
            return edited
    return [SystemMessage(content=text), *edited]
