"""Wake the runs that watch a stop button when a request is published. The keys, not the messages, hold the truth."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from redis import exceptions
from redis.asyncio import RedisCluster
from redis.asyncio.client import PubSub

from ..._policy._condition import TerminationCondition
from ..._run._interrupt import Interrupter
from ._cluster import owner_of
from ._link import FORMAT, Link, as_text
from ._scripts import ON_THE_PRIMARY

_Result = TypeVar("_Result")

_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError, asyncio.TimeoutError)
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
    """A listener holds the one subscription of all the runs that share a client, a prefix and an event loop."""

    @staticmethod
    def join(link: Link, condition: TerminationCondition) -> Listener:
        """Have `condition` woken by the requests for its name, and start a listener if there is none."""
        place = (id(link.client), link.prefix, asyncio.get_running_loop())
        if place not in _listeners:
            _listeners[place] = (ClusterListener if isinstance(link.client, RedisCluster) else Listener)(link, place)
        listener = _listeners[place]
        listener._waiting[link.key("stop"), id(condition)] = condition
        return listener

    def __init__(self, link: Link, place: tuple[int, str, asyncio.AbstractEventLoop]) -> None:
        self._link, self._place = link, place
        # Weak, because a framework may drop a run without ending it.
        self._waiting: WeakValueDictionary[tuple[str, int], TerminationCondition] = WeakValueDictionary()
        self._interrupter = Interrupter()
        # It serves every run, and a connection would keep the context of the first alive.
        self._task = contextvars.Context().run(place[2].create_task, self._listen())
        self._task.add_done_callback(lambda _: self._retire())

    async def leave(self, link: Link, condition: TerminationCondition) -> None:
        """Stop waking `condition`. The last one to leave closes the subscription."""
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
            pubsub = None
            with self._interrupter.block():
                with contextlib.suppress(*_FAILURES):
                    pubsub = await _within(self._link.timeout, self._open)
                    await self._relay(pubsub)
                self._wake()  # each run finds out for itself whether Redis is gone
                await asyncio.sleep(_RECONNECT_SECONDS)
            if pubsub is not None:
                with contextlib.suppress(*_FAILURES):
                    if pubsub.connection is not None:  # a hung server would never confirm the end of TLS
                        await pubsub.connection.disconnect(nowait=True)
                    await pubsub.aclose()
        self._retire()

    async def _open(self) -> PubSub:
        return self._link.client_here().pubsub()

    async def _relay(self, pubsub: PubSub) -> None:
        """Subscribe and pass requests on, until nobody waits or the subscription seems dead."""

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

    def _keys(self) -> list[str]:
        return list({key for key, _ in self._waiting})

    async def _requests(self) -> dict[str, str | None]:
        keys = self._keys()
        requests = await self._link.run(_REQUESTS, keys, []) if keys else []
        return dict(zip(keys, map(as_text, requests), strict=True))

    def __deepcopy__(self, memo: object) -> Listener:
        return self


class ClusterListener(Listener):
    """A cluster's listener also polls the keys, since a node relays every request but not the other nodes' health.

    If the node with the subscription hangs, a request is up to 2 s plus `timeout` late.
    """

    async def _listen(self) -> None:
        polling = asyncio.ensure_future(self._poll())
        try:
            await super()._listen()
        finally:
            polling.cancel()
            await asyncio.wait([polling])

    async def _open(self) -> PubSub:
        client = self._link.client_here()
        assert isinstance(client, RedisCluster)
        await client.initialize()
        # A node that some run needs anyway, and maybe another one next time.
        owners = [owner for key in self._keys() if (owner := owner_of(client, key))]
        return client.pubsub(node=random.choice(owners or client.get_nodes()))

    async def _requests(self) -> dict[str, str | None]:
        return {}  # a wait for one node must not hold up the messages

    async def _poll(self) -> None:
        known: dict[str, str | None] = {}
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            keys = self._keys()
            requests = await asyncio.gather(*(self._look_at(key, known.get(key)) for key in keys))
            known = dict(zip(keys, requests, strict=True))

    async def _look_at(self, key: str, before: str | None) -> str | None:
        """Give the id of a key's request, and wake the key's runs if that is new or cannot be read."""
        request = None
        with contextlib.suppress(*_FAILURES):
            # Not `link.run`: the link is one name's, and its node may be well.
            batcher = self._link.batcher()
            (reply,) = await batcher.run(_REQUESTS, (1, key), self._link.timeout, survives_cancel=False)
            request = as_text(reply)
        if request is None or (request and request != before):
            self._wake({key})
        return request


async def _within(seconds: float, work: Callable[[], Awaitable[_Result]]) -> _Result:
    """Await `work`, or raise `TimeoutError` after `seconds`.

    Unlike `asyncio.wait_for`, this needs no task, and cancels again if the work swallows a cancellation.
    """
    interrupter = Interrupter()
    timer = asyncio.get_running_loop().call_later(seconds, interrupter.interrupt)
    try:
        with interrupter.block():
            return await work()
    finally:
        timer.cancel()
    raise asyncio.TimeoutError
