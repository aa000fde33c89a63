"""Talk to Redis within a time limit, over few connections, without ever repeating what it or its client said."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeVar, cast
from urllib.parse import quote
from weakref import WeakKeyDictionary

from redis import exceptions
from redis.asyncio import Redis

from ... import _validate
from ..._run._interrupt import Interrupter
from ..._warn import warn
from ...conditions._account import Unavailable

_Result = TypeVar("_Result")
OnError = Literal["stop", "continue"]

FORMAT = "v1"
DEFAULT_PREFIX = "stopwhen"
DEFAULT_TIMEOUT = 2.0
FAILURES = (exceptions.RedisError, OSError, asyncio.TimeoutError)
_MAX_CONNECTIONS = 8
_RETRY_PAUSE = 0.05

logger = logging.getLogger("stopwhen")
_loading_client: ContextVar[Redis | None] = ContextVar("stopwhen_redis_client", default=None)


class _Shared(NamedTuple):
    """What all the checks on one client share."""

    loop: asyncio.AbstractEventLoop
    slots: asyncio.Semaphore
    digests: dict[str, str]


_clients: WeakKeyDictionary[Redis, _Shared] = WeakKeyDictionary()


@contextmanager
def loading_with(client: Redis) -> Iterator[None]:
    """Give `client` to the Redis conditions that are loaded in the block. A config never holds a connection."""
    token = _loading_client.set(client)
    try:
        yield
    finally:
        _loading_client.reset(token)


def client_for_loading() -> Redis:
    client = _loading_client.get()
    if client is None:
        raise ValueError(
            "A config holds no Redis connection. Load it inside "
            "`with stopwhen.integrations.redis.loading_with(client):`."
        )
    return client


async def within(seconds: float, work: Callable[[], Awaitable[_Result]]) -> _Result:
    """`asyncio.wait_for` without its task, and firm with code that swallows one cancellation."""
    interrupter = Interrupter()
    timer = asyncio.get_running_loop().call_later(seconds, interrupter.interrupt)
    try:
        with interrupter.block():
            return await work()
    finally:
        timer.cancel()
    raise asyncio.TimeoutError


class Link:
    def __init__(self, client: Redis, name: str, prefix: str, timeout: float, on_error: OnError) -> None:
        if not isinstance(client, Redis):
            # Only the type: a URL or a client's repr may hold a password.
            kind = type(client)
            raise TypeError(
                f"client must be a redis.asyncio.Redis, got a {kind.__module__}.{kind.__name__}. "
                "Pass redis.asyncio.Redis.from_url(...)."
            )
        self.client = client
        self.name = _validate.text("name", name)
        self.prefix = _validate.text("prefix", prefix)
        self.timeout = positive_seconds("timeout", timeout)
        if on_error not in ("stop", "continue"):
            raise ValueError(f"on_error must be 'stop' or 'continue', got {on_error!r}.")
        self.on_error = on_error
        self._failed_at: float | None = None
        self._warned = False

    def key(self, kind: str) -> str:
        return f"{self.prefix}:{FORMAT}:{kind}:{{{quote(self.name, safe='', errors='surrogatepass')}}}"

    @property
    def is_down(self) -> bool:
        return self._failed_at is not None

    @property
    def may_skip(self) -> bool:
        """A run that goes on without Redis should not wait out the timeout at every check."""
        recent = self._failed_at is not None and time.monotonic() - self._failed_at < self.timeout
        return recent and self.on_error == "continue"

    async def run(self, script: str, keys: list[str], arguments: list[Any]) -> Any:
        """One round trip. Every script is safe to run twice, so a lost connection is retried until the timeout."""
        problem = "no answer"

        async def attempt() -> Any:
            nonlocal problem
            while True:
                try:
                    return await self._evaluate(script, len(keys), *keys, *arguments)
                except exceptions.AuthenticationError:
                    raise
                except (exceptions.ConnectionError, exceptions.TimeoutError, OSError) as error:
                    problem = type(error).__name__
                await asyncio.sleep(_RETRY_PAUSE)

        try:
            reply = await within(self.timeout, attempt)
        except asyncio.TimeoutError:
            problem = f"{problem} for {self.timeout:g} s"
        except FAILURES as error:
            problem = type(error).__name__
        else:
            self._failed_at = None
            return reply
        self._failed_at = time.monotonic()
        raise Unavailable(f"Redis is unavailable ({problem})")

    async def run_or_go_on(self, work: Callable[[], Awaitable[_Result]], consequence: str) -> _Result | None:
        """Apply `on_error`: raise, or give None with one warning for each outage."""
        if self.may_skip:
            return None
        try:
            result = await work()
        except Unavailable as error:
            if self.on_error == "stop":
                raise
            if not self._warned:
                self._warned = True
                warn(f"{error}, and the run goes on because of on_error='continue'. {consequence}")
            return None
        self._warned = False
        return result

    async def _evaluate(self, script: str, *arguments: Any) -> Any:
        shared, execute = self._shared(), cast(Any, self.client).execute_command
        async with shared.slots:
            if script in shared.digests:
                with suppress(exceptions.NoScriptError):  # the server has restarted
                    return await execute("EVALSHA", shared.digests[script], *arguments)
            reply = await execute("EVAL", script, *arguments)
        shared.digests[script] = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        return reply

    def _shared(self) -> _Shared:
        loop = asyncio.get_running_loop()
        shared = _clients.get(self.client)
        if shared is None or shared.loop is not loop:
            # One connection of a small pool is left for the listener.
            size = min(_MAX_CONNECTIONS, max(1, self.client.connection_pool.max_connections - 1))
            shared = _clients[self.client] = _Shared(loop, asyncio.Semaphore(size), {})
        return shared

    def options(self) -> dict[str, Any]:
        return {"name": self.name, "prefix": self.prefix, "timeout": self.timeout, "on_error": self.on_error}

    def shown_options(self) -> list[str]:
        defaults = {"prefix": DEFAULT_PREFIX, "timeout": DEFAULT_TIMEOUT, "on_error": "stop"}
        return [f"{key}={value!r}" for key, value in self.options().items() if defaults.get(key, value) != value]

    def __deepcopy__(self, memo: object) -> Link:
        return self


def positive_seconds(argument: str, value: float) -> float:
    if not 0 < _validate.limit(argument, value) < float("inf"):
        raise ValueError(f"{argument} must be above 0 and finite, got {value!r}. Pass seconds.")
    return float(value)


def as_text(reply: bytes | str | None) -> str | None:
    return reply.decode() if isinstance(reply, bytes) else reply
