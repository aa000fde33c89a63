from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar
from weakref import ref

from .._compat import Message
from .._ledger._usage import cleaned
from .._policy._builtin import BuiltIn
from .._warn import warn


class Metered(BuiltIn):
    """A condition that counts reported usage, and says so when there is none to count."""

    mid_turn = _stopwhen_meters = True
    _stopwhen_fires_unprompted = False
    _stopwhen_shared: ClassVar[tuple[str, ...]] = ("_stopwhen_warned",)
    #: So that several limits in one policy give one warning between them.
    _stopwhen_last_warned_about: ClassVar["ref[Message] | None"] = None

    @cached_property
    def _stopwhen_warned(self) -> list[bool]:
        """Shared with copies, because each run of an integration has its own."""
        return []

    def _stopwhen_copied(self, original: Any) -> None:
        super()._stopwhen_copied(original)
        self._stopwhen_warned = original._stopwhen_warned

    def _stopwhen_note_usage(self, messages: Sequence[Message]) -> bool:
        """Whether any of them reports usage."""
        found = False
        for message in messages:
            if message.models_usage is not None:
                found, usage = True, cleaned(message.models_usage)
                if not (usage.prompt_tokens or usage.completion_tokens):
                    self._stopwhen_warn_of_no_usage(message)
        return found

    def _stopwhen_warn_of_no_usage(self, message: Message) -> None:
        if self._stopwhen_warned:
            return
        self._stopwhen_warned.append(True)
        if Metered._stopwhen_last_warned_about is not None and Metered._stopwhen_last_warned_about() is message:
            return
        Metered._stopwhen_last_warned_about = ref(message)
        warn(
            f"The model client of '{message.source}' reported no token usage, so token and cost limits cannot see its "
            "calls and may never fire. Make the client report usage (for streamed OpenAI replies, "
            'stream_options={"include_usage": True}), or add a MaxMessageTermination or a TimeoutTermination.'
        )


def nearest_to_limit(gauges: Iterable[tuple[float, float | None, str]]) -> tuple[float, float, str]:
    limited = [(used, limit, unit) for used, limit, unit in gauges if limit is not None]
    return max(limited, key=lambda gauge: gauge[0] / gauge[1] if gauge[1] else 1)
