from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ... import _validate
from ..._compat import Message
from ..._ledger._account import Unavailable
from ..._policy._builtin import BuiltIn, fired
from ..._policy._record import StopRecord, Verdict
from ._line import ON_THE_PRIMARY
from ._link import DEFAULT_PREFIX, DEFAULT_TIMEOUT, Client, Link, OnError, as_text, client_for_loading, positive_seconds
from ._listener import Listener, channel

#: A request that is only for the runs going on is stored as honoured already, which every release understands.
_NOBODY = "nobody"
# ARGV: the request's id, its life in ms, the channel, and who has honoured it, if anyone.
# The key is never deleted on the way: in a cluster's migrating slot, it could not be written again.
_REQUEST = """
local old = redis.call('HMGET', KEYS[1], 'request', 'honoured_by')
-- One that still waits for a run will stop those that are going on too.
local covered = ARGV[4] and old[1] and not old[2]
if old[1] ~= ARGV[1] and not covered then
  redis.call('HSET', KEYS[1], 'request', ARGV[1], 'life_ms', ARGV[2], 'honoured_by', ARGV[4] or '')
  if not ARGV[4] then redis.call('HDEL', KEYS[1], 'honoured_by') end
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return redis.call('PUBLISH', ARGV[3], KEYS[1])
"""
_PEEK = f"""{ON_THE_PRIMARY}
return redis.call('HGET', KEYS[1], 'request') or ''
"""
# ARGV: the request's id, so that a retry cannot take a newer one.
_WITHDRAW = "return redis.call('HGET', KEYS[1], 'request') == ARGV[1] and redis.call('DEL', KEYS[1]) or 0"
# ARGV: the run's id. An honoured request stays, for the other runs that were going on when it was made.
_CHECK = f"""{ON_THE_PRIMARY}
local request = redis.call('HGET', KEYS[1], 'request')
if not request then return '- - 0' end
redis.call('HSETNX', KEYS[1], 'honoured_by', ARGV[1])
local fields = redis.call('HMGET', KEYS[1], 'honoured_by', 'life_ms')
return string.format('%s %s %d', request, fields[1], (fields[2] or 0) - redis.call('PTTL', KEYS[1]))
"""
_NO_REQUEST = "-"
_REMEMBERED_REQUESTS = 1024


async def request_stop(
    client: Client,
    name: str,
    *,
    only_if_running: bool = False,
    expires_in: float = 300,
    prefix: str = DEFAULT_PREFIX,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Stop every run that watches `name`, or else the next one to start within `expires_in` seconds.

    With `only_if_running`, no run that starts later is stopped.
    Raises ConnectionError if Redis has not taken the request within `timeout` seconds.
    """
    link = Link(client, name, prefix, timeout, "stop")
    life = math.ceil(positive_seconds("expires_in", expires_in) * 1000)
    honoured_by = [_NOBODY] if _validate.flag("only_if_running", only_if_running) else []
    await link.run(_REQUEST, [link.key("stop")], [os.urandom(12).hex(), life, channel(link), *honoured_by])


async def withdraw_stop(
    client: Client, name: str, *, prefix: str = DEFAULT_PREFIX, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Take back the stop request for `name`, if there is one. A run that has seen it stays stopped.

    Raises ConnectionError if Redis answers nothing for `timeout` seconds.
    """
    link = Link(client, name, prefix, timeout, "stop")
    if request := as_text(await link.run(_PEEK, [link.key("stop")], [])):
        await link.run(_WITHDRAW, [link.key("stop")], [request])


@dataclass
class _Sighting:
    #: The request had been made by this time on our clock. Each answer that shows it may move that back.
    made_by: float = math.inf


@functools.lru_cache(_REMEMBERED_REQUESTS)
def _sighting(request: str) -> _Sighting:
    return _Sighting()


@dataclass
class _Watch:
    run_id: str = field(default_factory=lambda: os.urandom(12).hex())
    #: The request that an earlier run had honoured before this one's first check.
    old_request: str | None = None


class RedisExternalTermination(BuiltIn, module="stopwhen.integrations.redis"):
    """A stop button that any process presses with `await request_stop(client, name)`.

    If Redis answers nothing for `timeout` seconds, the run stops, or with `on_error="continue"` goes on with a warning.
    """

    mid_turn = True
    _stopwhen_is_remote = _stopwhen_cuts = True
    _stopwhen_stored_as: ClassVar = {"client": None}
    _stopwhen_listener: Listener | None = None
    _stopwhen_offline = False
    _stopwhen_began_at: float | None = None
    _stopwhen_state: _Watch

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        prefix: str = DEFAULT_PREFIX,
        timeout: float = DEFAULT_TIMEOUT,
        on_error: OnError = "stop",
    ) -> None:
        self._stopwhen_link = Link(client, name, prefix, timeout, on_error)

    def _stopwhen_arguments(self) -> dict[str, Any]:
        return self._stopwhen_link.options()

    def _stopwhen_rule(self, messages: Sequence[Message]) -> Verdict:
        # Within a turn, the listener or the next model call brings a check of its own.
        return None if self._stopwhen_offline or (messages and self._stopwhen.within_turn) else self._stopwhen_ask()

    async def _stopwhen_ask(self) -> StopRecord | None:
        link = self._stopwhen_link
        consequence = f"A stop request for {link.name!r} will not be seen until Redis is back."
        try:
            pressed = await link.run_or_go_on(self._stopwhen_is_pressed, consequence)
        except Unavailable as error:
            return fired(self, f"Stop requests for {link.name!r} could not be checked: {error}", unavailable=True)
        if pressed is None:
            self.check_again(link.timeout)
        return fired(self, "External termination requested", observed=link.name) if pressed else None

    async def _stopwhen_is_pressed(self) -> bool:
        watch = self._stopwhen_state
        began_at = self._stopwhen_began_at = self._stopwhen_began_at or time.monotonic()
        # An answer that was slow leaves in doubt whether the request or the run came first. Then a second one is
        # asked for, and what doubt remains is settled for the stop, unless the request rules out later runs.
        for _ in range(2):
            asked_at = time.monotonic()
            reply = await self._stopwhen_link.run(_CHECK, [self._stopwhen_link.key("stop")], [watch.run_id])
            request, honoured_by, age_ms = (as_text(reply) or "").split()
            if request == _NO_REQUEST:
                watch.old_request = request
                return False
            age, seen = int(age_ms) / 1000, _sighting(request)
            seen.made_by = min(seen.made_by, time.monotonic() - max(0, age - 0.001))  # Redis counts whole ms
            if watch.old_request is not None or honoured_by == watch.run_id:
                return request != watch.old_request
            if seen.made_by <= began_at:
                watch.old_request = request
                return False
            if asked_at - age - 0.001 > began_at:
                return True
        if honoured_by == _NOBODY:
            watch.old_request = request
        return honoured_by != _NOBODY

    def _stopwhen_clear(self) -> None:
        super()._stopwhen_clear()
        self._stopwhen_began_at = None

    def _stopwhen_begin(self, *, is_copy: bool) -> None:
        # A copy that was made during a run holds that run's values.
        self._stopwhen_clear()
        self._stopwhen_began_at = time.monotonic()
        self._stopwhen_listener = None if self._stopwhen.waker is None else Listener.join(self._stopwhen_link, self)

    async def _stopwhen_end(self, *, is_copy: bool) -> None:
        listener, self._stopwhen_listener = self._stopwhen_listener, None
        if listener is not None:
            await listener.leave(self._stopwhen_link, self)

    def _stopwhen_rehearse(self) -> None:
        self._stopwhen_offline = True

    @classmethod
    def _from_config(cls, config: Any) -> RedisExternalTermination:
        return cls(client_for_loading(), **dict(config))

    def __repr__(self) -> str:
        link = self._stopwhen_link
        return f"{type(self).__name__}({', '.join(['...', repr(link.name), *link.shown_options()])})"
