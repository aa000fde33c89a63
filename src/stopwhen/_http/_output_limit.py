"""Lower a request's output limit, and back off where the provider rejects ours."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ._models import Model
from .apis import Json, Path, Reading

_TOO_LOW = re.compile(r"limit was reached|higher max_")
_UNKNOWN_KEY = re.compile(r"unsupported|unrecogni|unknown|unexpected|extra|not (?:permitted|allowed|supported)")
#: No hosted model has a lower maximum.
_LEAST_MAXIMUM = 4096
#: OpenAI and Groq count the limit toward the tokens of a minute, and give the figures.
_RATE = re.compile(r"limit:? (\d+), (?:used:? (\d+), )?requested:? ~?(\d+)")
#: A lower limit than this would cut ordinary replies short, so the caller had better wait.
_LEAST_WORTH_TRYING = 1024
#: A budget for thinking is lowered if it leaves less than this.
_ROOM_TO_ANSWER = 300
#: With these, "too large" is about the account, and does not mean that the model's own maximum is lower.
_ABOUT_AN_ALLOWANCE = (402, 403, 413, 429)
_TOO_HIGH = re.compile(r"too (?:large|high|big)|exceed|maximum|at most|range|less than|greater than|larger than|[<>]")


class OutputLimit:
    """The output limit of one request. Its amounts are for all the choices of a reply together."""

    def __init__(self, reading: Reading, model: Model) -> None:
        self._reading, self._model = reading, model
        self._users = _numbers_at(reading.request, reading.limit_keys(), least=0)  # 0 only fills Claude's cache
        self._thinking = _numbers_at(reading.request, reading.thinking_keys())
        self._choices = max([1, *_numbers_at(reading.request, reading.choice_keys()).values()])
        #: The limit on the request that is on its way, if that is ours.
        self.ours: int | None = None
        #: What the provider said to a limit that we had added, before the request went without it.
        self._rejection: tuple[int, str] | None = None
        self._tried: list[Path] = []
        #: Whether the provider would not answer within it.
        self.is_too_low = False

    @property
    def most(self) -> int:
        """The most output that the request allows, by the user's limit or else the model's maximum."""
        default = self._model.maximum if self._reading.is_reply else 1
        return max(1, max(self._users.values(), default=default)) * self._choices

    @property
    def is_ours_to_set(self) -> bool:
        """Whether the request has no limit of its own, and has a place for one."""
        return not self._users and self._key() is not None

    @property
    def least(self) -> int:
        """The lowest limit that the provider takes for this request."""
        must_think = self._thinking and self._reading.needs_room_to_think
        least = self._reading.least_thinking + 1 if must_think else self._reading.least_output
        return min(self.most, least * self._choices)

    @property
    def least_thinking(self) -> int:
        """The output that may go to thinking, however far the request's budget for that is lowered."""
        return min([self._reading.least_thinking, *self._thinking.values()]) if self._thinking else 0

    def _key(self) -> Path | None:
        keys = (key for key in self._reading.limit_keys() if key not in {*self._model.rejected_keys, *self._tried})
        return next(keys, None)

    def lower_to(self, output: int) -> bool:
        """Lower the request's output limit. Gives False if it has no place for one."""
        if self._users or self._key():
            self.ours = output // self._choices
        return self.ours is not None

    def applied(self, request: Json) -> Json:
        if self.ours is None:
            return request
        for key in self._users or filter(None, [self._key()]):
            request = _with(request, key, min(self.ours, self._users.get(key, self.ours)))
        for key, budget in self._thinking.items():
            if budget > self.ours - _ROOM_TO_ANSWER:
                request = _with(request, key, min(budget, max(self._reading.least_thinking, self.ours // 2)))
        return request

    def is_named_in(self, error: str) -> bool:
        return self.ours is not None and ("token" in error.lower() or str(self.ours) in error)

    def back_off(self, status: int, error: str) -> bool:
        """Change our limit after the provider's error, and say whether to send the request again.

        The limit is removed only if the provider says that it is the cause.
        """
        error = error.lower()
        self.is_too_low = self.ours is not None and bool(_TOO_LOW.search(error))
        if self.ours is None or self._users or self.is_too_low:  # a user's own is never rejected for being lowered
            return False
        if rate := _RATE.search(error):
            allowed, used, requested = (int(number or 0) for number in rate.groups())
            return self._lower(self.ours - (used + requested - allowed), least=_LEAST_WORTH_TRYING)
        is_named = self.is_named_in(error)
        if is_named and _UNKNOWN_KEY.search(error) and not _is_too_high(error) and (key := self._key()):
            self._tried.append(key)
            if self._key():
                return True
        elif not (is_named and _is_too_high(error) and status not in _ABOUT_AN_ALLOWANCE):
            least = _LEAST_WORTH_TRYING if is_named else _LEAST_MAXIMUM  # it may be above the maximum all the same
            return status != 401 and self._lower(max(least, self.ours // 2), least=least)
        self._rejection, self.ours = (self.ours, error), None  # a model whose maximum is lower needs none
        return True

    def _lower(self, limit: int, *, least: int) -> bool:
        assert self.ours is not None
        is_lower = least <= limit < self.ours
        self.ours = limit if is_lower else self.ours
        return is_lower

    def note_success(self) -> bool:
        """Remember what the provider had rejected, and say whether the reply has a limit that keeps to the cap."""
        if self._rejection is None or not _is_too_high(self._rejection[1]):
            self._model.rejected_keys.update(self._tried)
            return self._rejection is None
        limit, error = self._rejection
        numbers = [int(number) for number in re.findall(r"(?<![\w.-])\d{4,7}\b", error)]
        if "context" in error:  # the most that fits depends on the prompt, and may be all of that
            maximum = max(numbers, default=None)
        else:
            maximum = max((number for number in numbers if number < limit), default=limit - 1)
        self._model.maximum = min(self._model.maximum, maximum or self._model.maximum)
        return True


def _is_too_high(error: str) -> bool:
    return bool(_TOO_HIGH.search(error.lower()))


def _numbers_at(request: Json, keys: Iterable[Path], *, least: int = 1) -> dict[Path, int]:
    found = {}
    for key in keys:
        value: Any = request
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        if isinstance(value, int | float) and value >= least:
            found[key] = int(value)
    return found


def _with(request: Json, key: Path, value: int) -> Json:
    return {**request, key[0]: _with(request.get(key[0]) or {}, key[1:], value) if key[1:] else value}
