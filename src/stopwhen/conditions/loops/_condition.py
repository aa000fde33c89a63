"""Stop a run that goes round in circles. `_repetition.py` judges whole steps, and `_stutter.py` a stream."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from ... import _validate
from ..._compat import Message
from ..._policy._builtin import BuiltIn
from ..._policy._chunks import Chunk
from ..._policy._progress import Progress
from ..._policy._record import Answer, Reason
from ..._policy._reset import Done
from ..._policy._state import conversation
from ..._policy._traits import Traits
from ._repetition import Repetition, without_excerpt
from ._stutter import Stutter

_MOST_CONVERSATIONS = 256
_EXCERPT = 60


class LoopTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop a run that has ceased to make progress.

    It takes `repeats` repeated actions close together, or as many steps in a row that bring nothing new. A poll that
    finds its job pending gets 20 times as many. Calls of `ignore_tools` never count, and calls are compared without
    their `ignore_arguments`. A streamed reply that keeps repeating itself is cut.
    """

    mid_turn = True
    traits = Traits(needs_messages=True)
    _ignore_tools: list[str] | None = None
    _ignore_arguments: list[str] | None = None

    def __init__(
        self,
        repeats: int = 3,
        *,
        ignore_tools: str | Iterable[str] | None = None,
        ignore_arguments: str | Iterable[str] | None = None,
    ) -> None:
        self._repeats = _validate.count("repeats", repeats, least=2)
        self._ignore_tools = _validate.optional_names("ignore_tools", ignore_tools or None)
        self._ignore_arguments = _validate.optional_names("ignore_arguments", ignore_arguments or None)
        #: By conversation, the latest last. A `stop_when` block may hold many, whose steps do not repeat each other.
        self.__seen: dict[str, Repetition] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Give a subclass with a rule of its own whole turns and the last word, unless it asks for more itself."""
        super().__init_subclass__(**kwargs)
        if cls._stopwhen_overrides & {"check", "__call__"}:
            for name, switched_off in (("mid_turn", False), ("check_chunk", None)):
                if next(parent for parent in cls.__mro__ if name in vars(parent)) is LoopTermination:
                    setattr(cls, name, switched_off)

    def check(self, messages: Sequence[Message]) -> Answer:
        seen = self.__this_conversation()
        seen.see(messages, self._repeats, self._ignore_tools or (), self._ignore_arguments or ())
        if (count := seen.in_a_row) >= self._repeats:
            summary, repeated = f"no progress in {seen.stale_steps} steps", tuple(seen.parties.values())
        elif (count := len(seen.near_repeats)) >= self._repeats:
            summary = f"{count} of the last {len(seen.near)} steps were repeats"
            repeated = tuple(dict.fromkeys(seen.near_repeats))
        else:
            return None
        # What was saved has lost its excerpt.
        repeated = tuple(one for one in repeated if not any(other.startswith(f"{one}, ") for other in repeated))
        reason = f"Loop detected, {summary}: {'; '.join(dict.fromkeys(map(without_excerpt, repeated)))}"
        return Reason(reason, limit=self._repeats, observed=count, repeated=repeated)

    def check_chunk(self, chunk: Chunk) -> Reason | None:
        if "stutter" not in chunk.notes:
            chunk.notes["stutter"] = Stutter()
        if (unit := chunk.notes["stutter"].feed(chunk.text)) is None:
            return None
        reason = f"Loop detected, the {chunk.kind.replace('_', ' ')} of '{chunk.source}' kept repeating itself"
        excerpt = f"{unit[:_EXCERPT]!r}{'...' * (len(unit) > _EXCERPT)}"
        return Reason(reason, limit=self._repeats, observed=self._repeats, repeated=(excerpt,))

    def reset(self) -> Done:
        self.__seen = {}

    def progress(self) -> Progress:
        counts = (max(seen.in_a_row, len(seen.near_repeats)) for seen in list(self.__seen.values()))
        return replace(super().progress(), used=max(counts, default=0), limit=self._repeats, unit="repeats")

    def save_state(self) -> dict[str, Any]:
        seen = {name: one.without_excerpts() for name, one in self.__seen.items()}
        return {"seen": _as_json().dump_python(seen, mode="json")}

    def load_state(self, state: dict[str, Any]) -> None:
        self.__seen = _as_json().validate_python(state["seen"])

    def __this_conversation(self) -> Repetition:
        name = str(conversation.get() or "")
        seen = self.__seen[name] = self.__seen.pop(name) if name in self.__seen else Repetition()
        if len(self.__seen) > _MOST_CONVERSATIONS:
            del self.__seen[next(iter(self.__seen))]
        return seen


@functools.cache
def _as_json() -> TypeAdapter[dict[str, Repetition]]:
    return TypeAdapter(dict[str, Repetition])
