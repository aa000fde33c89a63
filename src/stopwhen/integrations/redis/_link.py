"""What a budget or a button holds of Redis: a client, a name, and what to do in an outage."""

from __future__ import annotations

import asyncio
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, TypeVar
from urllib.parse import quote

from redis.asyncio import BlockingConnectionPool, ConnectionPool, Redis, RedisCluster

from ... import _validate
from ..._context import Variable, new_variable
from ..._ledger._account import Unavailable
from ..._run._bridge import is_shared_loop
from ..._warn import warn
from ._cluster import ClusterLines, check_usable, twin_of
from ._line import PoolLine

_Result = TypeVar("_Result")
Client = Redis | RedisCluster
OnError = Literal["stop", "continue"]

FORMAT = "v1"
DEFAULT_PREFIX = "stopwhen"
DEFAULT_TIMEOUT = 2.0

logger = logging.getLogger("stopwhen")
_twins: weakref.WeakKeyDictionary[Client, dict[object, Client]] = weakref.WeakKeyDictionary()
_loading_client: Variable[Client | None] = new_variable("stopwhen_redis_client", default=None)


@contextmanager
def loading_with(client: Client) -> Iterator[None]:
    """Give `client` to the Redis conditions that are loaded in the block. A config never holds a connection."""
    with _loading_client.holding(client):
        yield


def client_for_loading() -> Client:
    client = _loading_client.get()
    if client is None:
        raise ValueError(
            "A config holds no Redis connection. Load it inside "
            "`with stopwhen.integrations.redis.loading_with(client):`."
        )
    return client


class Link:
    def __init__(self, client: Client, name: str, prefix: str, timeout: float, on_error: OnError) -> None:
        if not isinstance(client, Client):
            # Only the type: a URL or a client's repr may hold a password.
            kind = type(client)
            raise TypeError(
                f"client must be a redis.asyncio.Redis or RedisCluster, got a {kind.__module__}.{kind.__name__}. "
                "Pass redis.asyncio.Redis.from_url(...)."
            )
        self.client = client
        self.name = _validate.text("name", name)
        self.prefix = _validate.text("prefix", prefix)
        if isinstance(client, RedisCluster):
            check_usable(prefix)
        self.timeout = positive_seconds("timeout", timeout)
        if on_error not in ("stop", "continue"):
            raise ValueError(f"on_error must be 'stop' or 'continue', got {on_error!r}.")
        self.on_error = on_error
        self._failed_at: float | None = None
        self._warned = False

    @property
    def can_have_twins(self) -> bool:
        client = self.client
        return not isinstance(client, Redis) or type(client.connection_pool) in (ConnectionPool, BlockingConnectionPool)

    def client_here(self) -> Client:
        """A client is tied to one event loop, so synchronous runs and `with stop_when` get a twin of the user's."""
        client = self.client
        if not (is_shared_loop() and self.can_have_twins):
            return client
        loop, twins = asyncio.get_running_loop(), _twins.setdefault(client, {})
        if loop not in twins:
            twin = twins[loop] = _twin_of_one(client) if isinstance(client, Redis) else twin_of(client)
            weakref.finalize(client, loop.call_soon_threadsafe, lambda: loop.create_task(twin.aclose()))
        return twins[loop]

    def lines(self) -> PoolLine | ClusterLines:
        client = self.client_here()
        return PoolLine.of(client) if isinstance(client, Redis) else ClusterLines.of(client)

    def seems_hung(self, key: str) -> bool:
        lines = self.lines()
        return lines.seems_hung if isinstance(lines, PoolLine) else lines.seems_hung(key)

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
        lines = self.lines()
        try:
            reply = await lines.run(script, (len(keys), *keys, *arguments), self.timeout, see_through=see_through)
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


def _twin_of_one(client: Redis) -> Redis:
    pool = client.connection_pool
    return Redis.from_pool(ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs))


def positive_seconds(argument: str, value: float) -> float:
    if not 0 < _validate.limit(argument, value) < float("inf"):
        raise ValueError(f"{argument} must be above 0 and finite, got {value!r}. Pass seconds.")
    return float(value)


def as_text(reply: bytes | str | None) -> str | None:
    return reply.decode() if isinstance(reply, bytes) else reply
