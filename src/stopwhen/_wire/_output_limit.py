"""Lower a request's output limit, and back off where the provider rejects ours."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ._models import Model
from .apis import Json, Path, Reading

_TOO_HIGH = re.compile(r"too (?:large|high|big)|exceed|maximum|at most|range|less than|greater than|larger than|[<>]")


class OutputLimit:
    """Amounts are for all the choices of a reply together."""

    def __init__(self, reading: Reading, model: Model) -> None:
        self._reading, self._model = reading, model
        self._users = _numbers_at(reading.request, reading.limit_keys())
        self._thinking = _numbers_at(reading.request, reading.thinking_keys())
        self._choices = max([1, *_numbers_at(reading.request, reading.choice_keys()).values()])
        #: The limit on the request that is on its way, if that is ours.
        self.ours: int | None = None
        #: What the provider said to a limit that we had added, before the request went without it.
        self._rejection: tuple[int, str] | None = None
        self._tried: list[Path] = []

    @property
    def most(self) -> int:
        return max(self._users.values(), default=self._model.maximum) * self._choices

    @property
    def least(self) -> int:
        must_think = self._thinking and self._reading.needs_room_to_think
        least = self._reading.least_thinking + 1 if must_think else self._reading.least_output
        return min(self.most, least * self._choices)

    @property
    def is_set(self) -> bool:
        return bool(self._users or self.ours)

    def _key(self) -> Path | None:
        keys = (key for key in self._reading.limit_keys() if key not in {*self._model.rejected_keys, *self._tried})
        return next(keys, None)

    def lower_to(self, output: int) -> bool:
        """False if the request has no place for a limit."""
        if self._users or self._key():
            self.ours = output // self._choices
        return self.ours is not None

    def applied(self, request: Json) -> Json:
        if self.ours is None:
            return request
        for key in self._users or filter(None, [self._key()]):
            request = _with(request, key, min(self.ours, self._users.get(key, self.ours)))
        for key, budget in self._thinking.items():
            if budget >= self.ours:  # which would leave nothing for the answer
                request = _with(request, key, min(budget, max(self._reading.least_thinking, self.ours // 2)))
        return request

    @property
    def may_be_at_fault(self) -> bool:
        """A user's own limit is never rejected for being lowered."""
        return self.ours is not None and not self._users

    def is_named_in(self, error: str) -> bool:
        return self.may_be_at_fault and ("token" in error.lower() or str(self.ours) in error)

    def back_off(self, error: str) -> None:
        """A model whose maximum is below our limit needs none. A server that does not know the key gets another."""
        assert self.ours is not None
        if not _is_too_high(error) and (key := self._key()):
            self._tried.append(key)
            if self._key():
                return
        self._rejection, self.ours = (self.ours, error), None

    def note_success(self) -> bool:
        """Only now is it known what the cause was. False if the reply has no limit that keeps it within the cap."""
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


def _numbers_at(request: Json, keys: Iterable[Path]) -> dict[Path, int]:
    found = {}
    for key in keys:
        value: Any = request
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        if isinstance(value, int | float) and value > 0:
            found[key] = int(value)
    return found


def _with(request: Json, key: Path, value: int) -> Json:
    return {**request, key[0]: _with(request.get(key[0]) or {}, key[1:], value) if key[1:] else value}
