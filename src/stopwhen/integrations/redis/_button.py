"""A stop button that any process can press."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import _validate
from ..._compat import Message
from ..._ledger._account import Unavailable
from ..._policy._builtin import BuiltIn
from ..._policy._copy import rehearsing
from ..._policy._record import Answer, Reason
from ..._policy._reset import Done
from ..._policy._state import state_of
from ..._policy._traits import Traits
from ...conditions._external import PRESS_WAITS_SECONDS
from ._link import DEFAULT_PREFIX, DEFAULT_TIMEOUT, Client, Link, OnError, as_text, client_for_loading, positive_seconds
from ._listener import Listener, channel
from ._scripts import ON_THE_PRIMARY

#: The `honoured_by` of a request that waits for no run, or has waited long enough.
_NOBODY = "nobody"
#: How long a request is kept for the runs that were going on. A plain team does not ask until its turn is over.
_KEPT_SECONDS = 24 * 3600
# Gives the request's id, who has honoured it, and its age in ms. One without `waits_ms` waits as long as it lives.
_READ = f"""
local function read()
  local fields = redis.call('HMGET', KEYS[1], 'request', 'honoured_by', 'life_ms', 'waits_ms')
  local age = (fields[3] or 0) - redis.call('PTTL', KEYS[1])
  local has_waited = fields[4] and age > tonumber(fields[4])
  return fields[1], fields[2] or (has_waited and '{_NOBODY}'), age
end
"""
# Store a request and publish it.
# ARGV: the request's id, its life in ms, the channel, and how many ms it waits for a run.
# The key is never deleted on the way: in a cluster's migrating slot, it could not be written again.
_REQUEST = f"""{_READ}
local old, honoured_by, age = read()
local waits = tonumber(ARGV[4])
if old ~= ARGV[1] then
  if old and not honoured_by then
    -- One that is still waiting for a run goes on doing so.
    local fields = redis.call('HMGET', KEYS[1], 'waits_ms', 'life_ms')
    waits = math.max(waits, (fields[1] or fields[2] or 0) - age)
  end
  local life = math.max(tonumber(ARGV[2]), waits)
  redis.call('HSET', KEYS[1], 'request', ARGV[1], 'life_ms', life, 'waits_ms', waits, 'honoured_by', '{_NOBODY}')
  if waits > 0 then redis.call('HDEL', KEYS[1], 'honoured_by') end
  redis.call('PEXPIRE', KEYS[1], life)
end
return redis.call('PUBLISH', ARGV[3], KEYS[1])
"""
_PEEK = f"""{ON_THE_PRIMARY}
return redis.call('HGET', KEYS[1], 'request') or ''
"""
# Delete a request. ARGV: its id, so that a retry cannot take a newer one.
_WITHDRAW = "return redis.call('HGET', KEYS[1], 'request') == ARGV[1] and redis.call('DEL', KEYS[1]) or 0"
# Read the request, and mark it as honoured by this run if it is by no other. ARGV: the run's id.
# An honoured request stays, for the other runs that were going on when it was made.
_CHECK = f"""{ON_THE_PRIMARY}{_READ}
local request, honoured_by, age = read()
if not request then return '- - 0' end
honoured_by = honoured_by or ARGV[1]
redis.call('HSETNX', KEYS[1], 'honoured_by', honoured_by)
return string.format('%s %s %d', request, honoured_by, age)
"""
_NO_REQUEST = "-"
_REMEMBERED_REQUESTS = 1024


async def request_stop(
    client: Client,
    name: str,
    *,
    only_if_running: bool = False,
    expires_in: float = PRESS_WAITS_SECONDS,
    prefix: str = DEFAULT_PREFIX,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Stop every run that watches `name`, or else the next one to start within `expires_in` seconds.

    Raise `expires_in` to cancel a job that is still in a queue. With `only_if_running`, no run that starts later is
    stopped, and a request that is already waiting goes on doing so. A run that starts within about a round trip of the
    request may be taken for one that was running, or with `only_if_running` for one that was not.

    Raises ConnectionError if Redis has not taken the request within `timeout` seconds.
    """
    link = Link(client, name, prefix, timeout, "stop")
    waits_ms = math.ceil(positive_seconds("expires_in", expires_in) * 1000)
    if _validate.flag("only_if_running", only_if_running):
        waits_ms = 0
    await link.run(_REQUEST, [link.key("stop")], [os.urandom(12).hex(), _KEPT_SECONDS * 1000, channel(link), waits_ms])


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
    """Give what all the runs of this process know of a request's age."""
    return _Sighting()


@dataclass
class _Watch:
    """A watch holds what one run knows of the requests for its name."""

    run_id: str = field(default_factory=lambda: os.urandom(12).hex())
    began_at: float | None = None
    #: The request that an earlier run had honoured before this one's first check.
    old_request: str | None = None


class RedisExternalTermination(BuiltIn, module="stopwhen.integrations.redis"):
    """A stop button that any process presses with `await request_stop(client, name)`.

    A request cuts the turn in flight wherever `ExternalTermination` can. A plain AutoGen team sees it when the turn
    ends, if that is within a day. `client` is a `redis.asyncio.Redis` or `RedisCluster`, and keys begin with `prefix`.

    If Redis answers nothing for `timeout` seconds, the run stops, or with `on_error="continue"` goes on with a warning.
    """

    mid_turn = True
    traits = Traits(cuts=True, is_remote=True, is_asked_anew=True, follows_runs=True)
    not_in_config = ("client",)

    __listener: Listener | None = None
    __is_offline = False

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        prefix: str = DEFAULT_PREFIX,
        timeout: float = DEFAULT_TIMEOUT,
        on_error: OnError = "stop",
    ) -> None:
        self.__link = Link(client, name, prefix, timeout, on_error)
        self.__watch = _Watch()

    def check(self, messages: Sequence[Message]) -> Answer:
        """Ask Redis whether a stop has been requested for this run."""
        # Within a turn, the listener or the next model call brings a check of its own.
        return None if self.__is_offline or (messages and self.is_within_turn) else self.__ask()

    def reset(self) -> Done:
        """Forget the run. Its request stays in Redis for the other runs that were going on, and stops no later one."""
        self.__watch = _Watch()

    def start_run(self) -> None:
        """Note when the run began, and subscribe to requests if the run can be woken in mid-turn."""
        self.__watch = _Watch(began_at=time.monotonic())
        can_be_woken = state_of(self).waker is not None and not self.__is_offline
        self.__listener = Listener.join(self.__link, self) if can_be_woken else None

    async def end_run(self) -> None:
        """End this run's subscription."""
        listener, self.__listener = self.__listener, None
        if listener is not None:
            await listener.leave(self.__link, self)

    async def __ask(self) -> Reason | None:
        link = self.__link
        consequence = f"A stop request for {link.name!r} will not be seen until Redis is back."
        try:
            pressed = await link.with_on_error(self.__is_pressed, consequence)
        except Unavailable as error:
            return Reason(f"Stop requests for {link.name!r} could not be checked: {error}", unavailable=True)
        if pressed is None:
            self.check_again(link.timeout)
        return Reason("External termination requested", observed=link.name) if pressed else None

    async def __is_pressed(self) -> bool:
        """Say whether Redis has a request that this run is the first to honour, or that came after the run began.

        A slow reply leaves in doubt whether the request or the run came first. Redis is then asked again, and what
        doubt remains is settled for the stop, unless the request rules out later runs.
        """
        watch = self.__watch
        began_at = watch.began_at = watch.began_at or time.monotonic()
        for _ in range(2):
            asked_at = time.monotonic()
            reply = await self.__link.run(_CHECK, [self.__link.key("stop")], [watch.run_id])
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

    def __copy__(self) -> RedisExternalTermination:
        """Copy the button without its subscription. A replay's copy asks no server."""
        twin = super().__copy__()
        twin.__listener, twin.__is_offline = None, self.__is_offline or rehearsing.get()
        return twin

    def config_arguments(self) -> dict[str, Any]:
        return self.__link.options()

    @classmethod
    def _from_config(cls, config: Any) -> RedisExternalTermination:
        return cls(client_for_loading(), **dict(config))

    def __repr__(self) -> str:
        link = self.__link
        return f"{type(self).__name__}({', '.join(['...', repr(link.name), *link.shown_options()])})"
