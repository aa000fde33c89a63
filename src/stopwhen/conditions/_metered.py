from collections.abc import Iterable, Sequence
from typing import ClassVar
from weakref import ref

from .._compat import Message
from .._ledger._holds import Amount, Limits
from .._ledger._usage import cleaned
from .._warn import warn
from ._cap import Cap


class Metered(Cap):
    """A condition that counts reported usage, and says so when there is none to count."""

    mid_turn = _stopwhen_meters = True
    _stopwhen_fires_unprompted = False
    #: So that several limits in one policy give one warning between them.
    _stopwhen_last_warned_about: ClassVar["ref[Message] | None"] = None

    def _stopwhen_cap(self) -> tuple[Limits, Amount]:
        """Its limits, and what it has counted."""
        raise NotImplementedError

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
        if "usage" in self._stopwhen_warned:
            return
        self._stopwhen_warned.add("usage")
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
