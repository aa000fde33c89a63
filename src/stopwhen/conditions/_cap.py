"""What the limits on spend and on tool calls share."""

from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from .._compat import Message
from .._ledger._usage import cleaned
from .._policy._builtin import BuiltIn
from .._policy._state import state_of
from .._warn import warn

#: The messages that a limit has warned of, by their ids, so that several limits in one policy give one warning.
_warned_of: WeakValueDictionary[int, Message] = WeakValueDictionary()


class Cap(BuiltIn):
    """A cap is a limit that may be `hard`. A run then refuses the call that would pass it, and says so in `no_room`."""

    mid_turn = True
    _hard = False
    #: Why the run has ended short of the limit. The cap fires at its next check, with this in its reason.
    no_room = ""

    def with_no_room(self, reason: str) -> str:
        """Add `no_room` to a reason, if the run has set it."""
        return f"{reason.removesuffix('.')}. {self.no_room}" if self.no_room else reason


def has_usage(condition: BuiltIn, messages: Sequence[Message]) -> bool:
    """Say whether any message reports usage. Warns once of a report of no tokens, which would blind the condition."""
    reports = [(message, cleaned(message.models_usage)) for message in messages if message.models_usage is not None]
    for message, usage in reports:
        if not (usage.prompt_tokens or usage.completion_tokens):
            _warn_of_no_usage(condition, message)
    return bool(reports)


def _warn_of_no_usage(condition: BuiltIn, message: Message) -> None:
    warned = state_of(condition).warned
    is_news = "usage" not in warned and id(message) not in _warned_of
    warned.add("usage")
    if is_news:
        _warned_of[id(message)] = message
        warn(
            f"The model client of '{message.source}' reported no token usage, so token and cost limits cannot see its "
            "calls and may never fire. Make the client report usage (for streamed OpenAI replies, "
            'stream_options={"include_usage": True}), or add a MaxMessageTermination or a TimeoutTermination.'
        )


def nearest_to_limit(gauges: Iterable[tuple[float, float | None, str]]) -> tuple[float, float, str]:
    """Give the fullest of the gauges that have a limit. A gauge is what is used, its limit and its name."""
    limited = [(used, limit, name) for used, limit, name in gauges if limit is not None]
    return max(limited, key=lambda gauge: gauge[0] / gauge[1] if gauge[1] else 1)
