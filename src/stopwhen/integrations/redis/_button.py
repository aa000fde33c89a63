from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from redis.asyncio import Redis

from ...base import StopRecord
from ...base._builtin import BuiltIn
from ...base._condition import Verdict
from ...conditions._account import Unavailable
from ...messages import Message
from ._link import DEFAULT_PREFIX, DEFAULT_TIMEOUT, Link, OnError, as_text, client_for_loading, positive_seconds
from ._listener import Listener, channel

# ARGV: the request's id, its life in ms, the channel.
_REQUEST = """
if redis.call('HGET', KEYS[1], 'request') ~= ARGV[1] then
  redis.call('DEL', KEYS[1])
  redis.call('HSET', KEYS[1], 'request', ARGV[1], 'life_ms', ARGV[2])
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return redis.call('PUBLISH', ARGV[3], KEYS[1])
"""
# ARGV: the run's id. An honoured request stays, for the other runs that were going on when it was made.
_CHECK = """
local request = redis.call('HGET', KEYS[1], 'request')
if not request then return '- - 0' end
redis.call('HSETNX', KEYS[1], 'honoured_by', ARGV[1])
local fields = redis.call('HMGET', KEYS[1], 'honoured_by', 'life_ms')
return string.format('%s %s %d', request, fields[1], (fields[2] or 0) - redis.call('PTTL', KEYS[1]))
"""
_NO_REQUEST = "-"


async def request_stop(
    client: Redis, name: str, *, expires_in: float = 300, prefix: str = DEFAULT_PREFIX, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """Stop every run that watches `name`, or else the next one to start within `expires_in` seconds.

    Raises ConnectionError if Redis has not taken the request within `timeout` seconds.
    """
    link = Link(client, name, prefix, timeout, "stop")
    life = math.ceil(positive_seconds("expires_in", expires_in) * 1000)
    await link.run(_REQUEST, [link.key("stop")], [os.urandom(12).hex(), life, channel(link)])


class RedisExternalTermination(BuiltIn, module=__package__):
    """A stop button that any process presses with `await request_stop(client, name)`.

    A check ends within `timeout` seconds. If Redis has not answered by then, the run stops, or with
    `on_error="continue"` goes on with a warning.
    """

    mid_turn = True
    _may_wait = True
    _stored_as: ClassVar = {"client": None}
    _kept_in_copies = ("_link", "_listener")
    _listener: Listener | None = None
    _offline = False
    _began_at: float | None = None
    _run_id: str | None = None
    #: The request that an earlier run had honoured before this one's first check.
    _old_request: str | None = None

    def __init__(
        self,
        client: Redis,
        name: str,
        *,
        prefix: str = DEFAULT_PREFIX,
        timeout: float = DEFAULT_TIMEOUT,
        on_error: OnError = "stop",
    ) -> None:
        self._link = Link(client, name, prefix, timeout, on_error)

    def _arguments(self) -> dict[str, Any]:
        return self._link.options()

    def _rule(self, messages: Sequence[Message]) -> Verdict:
        # Within a turn, the listener or the next model call brings a check of its own.
        return None if self._offline or (messages and self._stopwhen.within_turn) else self._ask()

    async def _ask(self) -> StopRecord | None:
        link = self._link
        run_id = self._run_id = self._run_id or os.urandom(12).hex()
        running_ms = 0 if self._began_at is None else (time.monotonic() - self._began_at) * 1000
        consequence = f"A stop request for {link.name!r} will not be seen until Redis is back."
        try:
            reply = await link.run_or_go_on(lambda: link.run(_CHECK, [link.key("stop")], [run_id]), consequence)
        except Unavailable as error:
            return self._stop(f"Stop requests for {link.name!r} could not be checked: {error}", unavailable=True)
        if reply is None:
            self.check_again(link.timeout)
            return None
        request, honoured_by, age_ms = (as_text(reply) or "").split()
        # A first check may come late in a run, as in the second half of a `then`.
        made_in_this_run = int(age_ms) + 1 < running_ms and request != _NO_REQUEST
        if self._old_request is None and honoured_by != run_id and not made_in_this_run:
            self._old_request = request
        if request in (_NO_REQUEST, self._old_request):
            return None
        return self._stop("External termination requested", observed=link.name)

    def _clear(self) -> None:
        self._run_id = self._old_request = self._began_at = None

    def _copy_from(self, original: RedisExternalTermination) -> None:
        self._listener = None

    def _begin_run(self, *, is_copy: bool) -> None:
        self._began_at = time.monotonic()
        if self._stopwhen.waker is not None:
            self._listener = Listener.join(self._link, self)

    async def _end_run(self, *, is_copy: bool) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            await listener.leave(self._link, self)

    def _rehearse(self) -> None:
        self._offline = True

    @classmethod
    def _from_config(cls, config: Any) -> RedisExternalTermination:
        return cls(client_for_loading(), **dict(config))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(['...', repr(self._link.name), *self._link.shown_options()])})"
