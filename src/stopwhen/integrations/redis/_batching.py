"""Send the scripts of all the runs on a client in order, one of redis-py's pipelines at a time.

A call of its own for each script would exhaust the client's pool under load, and so pass a healthy server off as down.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import hashlib
import itertools
import math
import re
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from redis import exceptions
from redis.asyncio import Redis

from ..._ledger._account import Unavailable
from ..._run._interrupt import Interrupter
from ._scripts import TRY_AGAIN

_MAX_BATCH = 1000
_RETRY_PAUSE = 0.05
_TICK = 0.01
#: While other code holds the event loop, no answer can be read. At most this much of such a stall counts.
_LONGEST_TICK = 0.025
#: A connection is given up when a request times out after this much silence, though others would wait longer.
_DEAD_AFTER = 1.0

_REFUSALS = {
    "OOM|OutOfMemory": "out of memory",
    "NoPermission|NOPERM|ACL|user executing the script": "not permitted",
    "WRONGTYPE|hash value is not": "a key holds something else",
    "MISCONF": "it cannot write to its disk",
}

_batchers: weakref.WeakKeyDictionary[Redis, PoolBatcher] = weakref.WeakKeyDictionary()


def describe_error(said: str, otherwise: str) -> str:
    """Describe an error in fixed words, since what Redis or its client says may hold a password."""
    return next((words for pattern, words in _REFUSALS.items() if re.search(pattern, said)), otherwise)


@dataclass(eq=False, slots=True)
class _Request:
    script: str
    arguments: list[str]
    timeout: float
    #: The batcher's count of seconds waited when the request was made.
    since: float
    reply: asyncio.Future[Any]
    #: Whether a server has answered it with an error that a retry may cure.
    was_deferred: bool = False


class Batcher(ABC):
    """A batcher sends queued scripts in batches, and repeats each until it is answered or its time is up.

    Every script is safe to run twice. Only silence uses up a script's time: a wait behind requests that are being
    answered does not.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._requests: dict[_Request, None] = {}
        self._loaded: set[str] = set()
        self._sender: asyncio.Task[None] | None = None
        self._attempt = Interrupter()
        self._problem: str | None = None
        self._round_trip = math.inf
        self._ticking = False
        #: Seconds spent waiting for Redis, and their count at the last answer and at the start of this attempt.
        self._waited = self._answered_at = self._attempted_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    @property
    def seems_hung(self) -> bool:
        """Guess whether the server hangs, long before any timeout, allowing for the round trips of a new connection."""
        usual = 0 if self._round_trip == math.inf else self._round_trip
        return self._waited - self._answered_at > 0.2 + 5 * usual

    async def run(self, script: str, arguments: tuple[Any, ...], timeout: float, *, survives_cancel: bool) -> Any:
        """Run a script and give its reply, or raise `Unavailable`.

        With `survives_cancel`, the script is still sent if the caller is cancelled.
        """
        request = _Request(script, list(map(str, arguments)), timeout, self._waited, self._loop.create_future())
        self._requests[request] = None
        if self._sender is None or self._sender.done():  # it serves every run, so it takes the context of none
            self._sender = contextvars.Context().run(self._loop.create_task, self._send_all())
        if not self._ticking:
            self._tick_later()
        try:
            return await request.reply
        except asyncio.CancelledError:
            if request in self._requests and not survives_cancel:
                del self._requests[request]
                if not self._requests:
                    self._attempt.interrupt()
            raise

    async def _send_all(self) -> None:
        while self._requests:
            self._attempt, self._attempted_at = Interrupter(), self._waited
            with self._attempt.block():
                try:
                    if await self._exchange():
                        continue
                except exceptions.AuthenticationError as error:
                    self._fail_all(_unavailable(type(error).__name__))
                except (exceptions.ConnectionError, exceptions.TimeoutError, OSError, asyncio.TimeoutError) as error:
                    self._problem = type(error).__name__
                except exceptions.RedisError as error:
                    self._fail_all(_unavailable(type(error).__name__))
                except Exception as error:
                    self._fail_all(error)
                if self._requests:
                    await asyncio.sleep(_RETRY_PAUSE)

    @abstractmethod
    async def _exchange(self) -> bool:
        """Make one round trip, and say whether the next may follow at once."""

    def _batch(self) -> list[_Request]:
        return list(itertools.islice(self._requests, _MAX_BATCH))

    def _queue(self, batch: list[_Request], pipeline: Any) -> Any:
        for request in batch:
            is_loaded = request.script in self._loaded
            command = ("EVALSHA", _digest(request.script)) if is_loaded else ("EVAL", request.script)
            pipeline.execute_command(*command, *request.arguments)
            self._loaded.add(request.script)
        return pipeline

    def _take_reply(self, request: _Request, reply: Any, sent_at: float) -> bool:
        """Give a request its reply. Returns False if the server has told the request to try again."""
        if isinstance(reply, exceptions.NoScriptError):  # the server has restarted
            self._loaded.discard(request.script)
            return True
        if isinstance(reply, exceptions.ResponseError):
            kind = type(reply).__name__
            if any(code in f"{kind.upper()} {reply}" for code in TRY_AGAIN):
                self._problem, request.was_deferred = kind, True
                return False
            reply = _unavailable(describe_error(f"{kind} {reply}", kind))
        self._answered_at, self._problem = self._waited, None
        self._round_trip = min(self._round_trip, self._loop.time() - sent_at)
        self._end(request, reply)
        return True

    def _end(self, request: _Request, outcome: Any) -> None:
        self._requests.pop(request, None)
        if not request.reply.done():
            (request.reply.set_exception if isinstance(outcome, Exception) else request.reply.set_result)(outcome)

    def _fail_all(self, error: Exception) -> None:
        for request in list(self._requests):
            self._end(request, error)

    def _tick_later(self) -> None:
        self._ticking = True
        self._loop.call_later(_TICK, self._tick, self._loop.time(), context=contextvars.Context())

    def _tick(self, last: float) -> None:
        """Count the time spent waiting, fail the overdue requests, and give up a connection that seems dead."""
        self._ticking = False
        if not self._requests:
            return
        self._waited += min(self._loop.time() - last, _LONGEST_TICK)
        silence = self._waited - self._answered_at
        overdue = [
            request
            for request in self._requests
            if (request.was_deferred or silence >= request.timeout) and self._waited - request.since >= request.timeout
        ]
        for request in overdue:
            self._end(request, _unavailable(f"{self._problem or 'no answer'} for {request.timeout:g} s"))
        if overdue and (not self._requests or min(silence, self._waited - self._attempted_at) >= _DEAD_AFTER):
            self._attempt.interrupt()
        self._tick_later()


class PoolBatcher(Batcher):
    """A pool's batcher sends all of one client's scripts to a single server."""

    @staticmethod
    def of(client: Redis) -> PoolBatcher:
        loop, batcher = asyncio.get_running_loop(), _batchers.get(client)
        if batcher is None or batcher._loop is not loop:
            batcher = _batchers[client] = PoolBatcher(client, loop)
        return batcher

    def __init__(self, client: Redis, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._client: Redis = weakref.proxy(client)  # or its entry above would keep it alive

    async def _exchange(self) -> bool:
        batch, sent_at = self._batch(), self._loop.time()
        replies = await self._queue(batch, self._client.pipeline(transaction=False)).execute(raise_on_error=False)
        taken = [self._take_reply(request, reply, sent_at) for request, reply in zip(batch, replies, strict=True)]
        if not all(taken):  # the address may lead to another server by now
            await self._client.connection_pool.disconnect(inuse_connections=False)
        return all(taken)


def _unavailable(problem: str) -> Unavailable:
    return Unavailable(f"Redis is unavailable ({problem})")


@functools.cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
