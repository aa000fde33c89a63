"""One subscription for all the runs that wait on a client. It only wakes them: the keys hold the truth."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from redis import exceptions
from redis.asyncio.client import PubSub

from ..._policy._condition import TerminationCondition
from ..._run._interrupt import Interrupter
from ._line import ON_THE_PRIMARY
from ._link import FORMAT, Link, as_text

_Result = TypeVar("_Result")

_FAILURES = (exceptions.RedisError, OSError, asyncio.TimeoutError)
_HEARTBEAT_SECONDS = 1.0
_RECONNECT_SECONDS = 0.1

# Gives the id of each key's request, or ''.
_REQUESTS = f"""{ON_THE_PRIMARY}
local requests = {{}}
for i, key in ipairs(KEYS) do
  local request = redis.pcall('HGET', key, 'request')
  requests[i] = type(request) == 'string' and request or ''
end
return requests
"""

_listeners: dict[tuple[int, str, asyncio.AbstractEventLoop], Listener] = {}


def channel(link: Link) -> str:
    return f"{link.prefix}:{FORMAT}:stop"


class Listener:
    @staticmethod
    def join(link: Link, condition: TerminationCondition) -> Listener:
        place = (id(link.client), link.prefix, asyncio.get_running_loop())
        if place not in _listeners:
            _listeners[place] = Listener(link, place)
        listener = _listeners[place]
        listener._waiting[link.key("stop"), id(condition)] = condition
        return listener

    def __init__(self, link: Link, place: tuple[int, str, asyncio.AbstractEventLoop]) -> None:
        self._link, self._place = link, place
        # Weak, because a framework may drop a run without ending it.
        self._waiting: WeakValueDictionary[tuple[str, int], TerminationCondition] = WeakValueDictionary()
        self._interrupter = Interrupter()
        self._task = asyncio.ensure_future(self._listen())
        self._task.add_done_callback(lambda _: self._retire())

    async def leave(self, link: Link, condition: TerminationCondition) -> None:
        self._waiting.pop((link.key("stop"), id(condition)), None)
        if not self._waiting:
            self._retire()
            self._interrupter.interrupt()
            await asyncio.wait([self._task], timeout=link.timeout)

    def _retire(self) -> None:
        if _listeners.get(self._place) is self:
            del _listeners[self._place]

    def _wake(self, only: set[str] | None = None) -> None:
        for (key, _), condition in list(self._waiting.items()):
            if only is None or key in only:
                condition.check_again()

    async def _listen(self) -> None:
        while self._waiting:
            pubsub = self._link.client_here().pubsub()
            with self._interrupter.block():
                with contextlib.suppress(*_FAILURES):
                    await self._relay(pubsub)
                self._wake()  # each run finds out for itself whether Redis is gone
                await asyncio.sleep(_RECONNECT_SECONDS)
            with contextlib.suppress(*_FAILURES):
                if pubsub.connection is not None:  # a hung server would never confirm the end of TLS
                    await pubsub.connection.disconnect(nowait=True)
                await pubsub.aclose()
        self._retire()

    async def _relay(self, pubsub: PubSub) -> None:
        async def subscribe() -> None:
            await pubsub.subscribe(channel(self._link))

        await _within(self._link.timeout, subscribe)
        awaiting_heartbeat = False
        known: dict[str, str | None] = {}
        while self._waiting:
            limit = _HEARTBEAT_SECONDS + self._link.timeout
            message = await _within(limit, lambda: pubsub.get_message(timeout=_HEARTBEAT_SECONDS))
            if message is None:
                if awaiting_heartbeat:
                    return
                awaiting_heartbeat = True
                await _within(self._link.timeout, subscribe)  # subscribing again gets an answer in every protocol
            elif message["type"] == "message":
                announced = as_text(message["data"]) or ""
                known.pop(announced, None)
                self._wake({announced})
            elif awaiting_heartbeat:
                awaiting_heartbeat = False
                # After a failover the subscription may be alive on a server that no request reaches.
                before, known = known, await self._requests()
                new = {key for key, request in known.items() if request and request != before.get(key)}
                if new & before.keys():
                    return
                self._wake(new)
            else:  # newly subscribed: a request may have come in the meantime
                self._wake()

    async def _requests(self) -> dict[str, str | None]:
        keys = list({key for key, _ in self._waiting})
        requests = await self._link.run(_REQUESTS, keys, []) if keys else []
        return dict(zip(keys, map(as_text, requests), strict=True))

    def __deepcopy__(self, memo: object) -> Listener:
        return self


async def _within(seconds: float, work: Callable[[], Awaitable[_Result]]) -> _Result:
    """`asyncio.wait_for` without its task, and firm with code that swallows one cancellation."""
    interrupter = Interrupter()
    timer = asyncio.get_running_loop().call_later(seconds, interrupter.interrupt)
    try:
        with interrupter.block():
            return await work()
    finally:
        timer.cancel()
    raise asyncio.TimeoutError
