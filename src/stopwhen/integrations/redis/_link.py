"""What a budget or a button holds of Redis: a client, a name, and what to do in an outage."""

from __future__ import annotations

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NoReturn, TypeVar
from urllib.parse import quote

from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis

from ... import _validate
from ..._ledger._account import Unavailable
from ..._run._bridge import is_shared_loop
from ..._warn import warn
from ._line import Line

_Result = TypeVar("_Result")
OnError = Literal["stop", "continue"]

FORMAT = "v1"
DEFAULT_PREFIX = "stopwhen"
DEFAULT_TIMEOUT = 2.0

logger = logging.getLogger("stopwhen")
_twins: weakref.WeakKeyDictionary[Redis, dict[object, Redis]] = weakref.WeakKeyDictionary()
_loading_client: ContextVar[Redis | None] = ContextVar("stopwhen_redis_client", default=None)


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

    def client_here(self) -> Redis:
        """A client is tied to one event loop, so synchronous runs and `with stop_when` get a twin of the user's."""
        pool = self.client.connection_pool
        if not is_shared_loop() or type(pool) not in (ConnectionPool, BlockingConnectionPool):
            return self.client
        loop, twins = asyncio.get_running_loop(), _twins.setdefault(self.client, {})
        if loop not in twins:
            own = ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs)
            twins[loop] = Redis(connection_pool=own)
            weakref.finalize(self.client, loop.call_soon_threadsafe, lambda: loop.create_task(own.disconnect()))
        return twins[loop]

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

    async def run(self, script: str, keys: list[str], arguments: list[Any], *, see_through: bool = False) -> Any:
        line = Line.of(self.client_here())
        try:
            reply = await line.run(script, (len(keys), *keys, *arguments), self.timeout, see_through=see_through)
        except Unavailable:
            self._failed_at = time.monotonic()
            raise
        self._failed_at = None
        return reply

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

    def options(self) -> dict[str, Any]:
        return {"name": self.name, "prefix": self.prefix, "timeout": self.timeout, "on_error": self.on_error}

    def shown_options(self) -> list[str]:
        defaults = {"prefix": DEFAULT_PREFIX, "timeout": DEFAULT_TIMEOUT, "on_error": "stop"}
        return [f"{key}={value!r}" for key, value in self.options().items() if defaults.get(key, value) != value]

    def __deepcopy__(self, memo: object) -> Link:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"Cannot pickle the Redis condition for {self.name!r}: its client is live, and may hold a password. "
            "Send `policy.dump_component()`, and load it inside `with loading_with(client):`."
        )


def positive_seconds(argument: str, value: float) -> float:
    if not 0 < _validate.limit(argument, value) < float("inf"):
        raise ValueError(f"{argument} must be above 0 and finite, got {value!r}. Pass seconds.")
    return float(value)


def as_text(reply: bytes | str | None) -> str | None:
    return reply.decode() if isinstance(reply, bytes) else reply
