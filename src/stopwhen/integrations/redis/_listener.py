"""One subscription for all the runs that wait on a client. It only wakes them: the keys hold the truth."""

from __future__ import annotations

import asyncio
import contextlib
from weakref import WeakValueDictionary

from redis.asyncio.client import PubSub

from ..._run._interrupt import Interrupter
from ...base import TerminationCondition
from ._link import FAILURES, FORMAT, Link, as_text, within

_HEARTBEAT_SECONDS = 1.0
_RECONNECT_SECONDS = 0.1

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

    def _wake(self, only_key: str | None = None) -> None:
        for (key, _), condition in list(self._waiting.items()):
            if only_key in (None, key):
                condition.check_again()

    async def _listen(self) -> None:
        while self._waiting:
            pubsub = self._link.client.pubsub()
            with self._interrupter.block():
                with contextlib.suppress(*FAILURES):
                    await self._relay(pubsub)
                self._wake()  # each run finds out for itself whether Redis is gone
                await asyncio.sleep(_RECONNECT_SECONDS)
            with contextlib.suppress(*FAILURES):
                await pubsub.aclose()
        self._retire()

    async def _relay(self, pubsub: PubSub) -> None:
        async def subscribe() -> None:
            await pubsub.subscribe(channel(self._link))

        await within(self._link.timeout, subscribe)
        awaiting_heartbeat = False
        while self._waiting:
            limit = _HEARTBEAT_SECONDS + self._link.timeout
            message = await within(limit, lambda: pubsub.get_message(timeout=_HEARTBEAT_SECONDS))
            if message is None:
                if awaiting_heartbeat:
                    return
                awaiting_heartbeat = True
                await within(self._link.timeout, subscribe)  # subscribing again gets an answer in every protocol
            elif message["type"] == "message":
                self._wake(as_text(message["data"]))
            elif awaiting_heartbeat:
                awaiting_heartbeat = False
            else:  # newly subscribed: a request may have come in the meantime
                self._wake()
