from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _validate
from .._compat import Message
from .._policy._builtin import BuiltIn, fired
from .._policy._chunks import Kind, Listener
from .._policy._record import StopRecord
from .._policy._state import conversation
from ._repetition import Repetition
from ._stutter import Stutter

_MOST_CONVERSATIONS = 256
_EXCERPT = 60


@dataclass
class _Conversations:
    """A run is one conversation. A `stop_when` block may hold many, whose steps do not repeat each other."""

    #: The latest to be heard comes last.
    seen: dict[str, Repetition] = field(default_factory=dict)

    def current(self) -> Repetition:
        name = str(conversation.get() or "")
        seen = self.seen.pop(name) if name in self.seen else Repetition()
        self.seen[name] = seen
        if len(self.seen) > _MOST_CONVERSATIONS:
            del self.seen[next(iter(self.seen))]
        return seen


class LoopTermination(BuiltIn, module="stopwhen.conditions"):
    """Stop a run that has ceased to make progress.

    It takes `repeats` repeated actions close together, or as many steps in a row that bring nothing new. Calls of
    `ignore_tools`, such as one that polls, never count. A streamed reply that keeps repeating itself is cut.
    """

    mid_turn = _stopwhen_listens = True
    _stopwhen_fires_unprompted = False
    _stopwhen_state: _Conversations
    _ignore_tools: list[str] | None = None

    def __init__(self, repeats: int = 3, *, ignore_tools: str | Iterable[str] | None = None) -> None:
        self._repeats = _validate.count("repeats", repeats, least=2)
        self._ignore_tools = _validate.optional_names("ignore_tools", ignore_tools or None)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls._stopwhen_overrides & {"check", "__call__"}:
            owner = next(parent for parent in cls.__mro__ if "mid_turn" in vars(parent))
            cls.mid_turn &= owner is not LoopTermination  # its own code expects whole turns, unless it says otherwise
            cls._stopwhen_listens = hasattr(cls, "check_chunk")  # and has the last word on every stop

    def _stopwhen_rule(self, messages: Sequence[Message]) -> StopRecord | None:
        seen = self._stopwhen_state.current()
        seen.see(messages, self._repeats, self._ignore_tools or ())
        if (count := seen.in_a_row) >= self._repeats:
            summary, repeated = f"no progress in {seen.stale_steps} steps", tuple(seen.parties.values())
        elif (count := len(seen.near_repeats)) >= self._repeats:
            summary = f"{count} of the last {len(seen.near)} steps were repeats"
            repeated = tuple(dict.fromkeys(seen.near_repeats))
        else:
            return None
        # What was saved has lost its excerpt.
        repeated = tuple(one for one in repeated if not any(other.startswith(f"{one}, ") for other in repeated))
        reason = f"Loop detected, {summary}: {'; '.join(repeated)}"
        return fired(self, reason, limit=self._repeats, observed=count, repeated=repeated)

    def _stopwhen_listen(self, source: str) -> Listener:
        stutters: defaultdict[Kind, Stutter] = defaultdict(Stutter)

        def listen(kind: Kind | None, text: str) -> StopRecord | None:
            if kind is None or (unit := stutters[kind].feed(text)) is None:
                return None
            repeated = f"{unit[:_EXCERPT]!r}{'...' * (len(unit) > _EXCERPT)}"
            reason = f"Loop detected, the {kind.replace('_', ' ')} of '{source}' kept repeating {repeated}"
            return fired(self, reason, limit=self._repeats, observed=self._repeats, repeated=(repeated,))

        return listen

    def _stopwhen_stored(self, state: _Conversations) -> _Conversations:
        return _Conversations({name: seen.without_excerpts() for name, seen in state.seen.items()})

    def _stopwhen_gauge(self) -> tuple[float, float, str]:
        counts = (max(seen.in_a_row, len(seen.near_repeats)) for seen in list(self._stopwhen_state.seen.values()))
        return max(counts, default=0), self._repeats, "repeats"
