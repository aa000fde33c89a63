"""The tie of a budget or a button to Redis: a client, a name, and what to do in an outage."""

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
from ._batching import PoolBatcher
from ._cluster import ClusterRouter, check_usable, clone_cluster_client

_Result = TypeVar("_Result")
Client = Redis | RedisCluster
OnError = Literal["stop", "continue"]

#: The version in the names of keys. Version 2 of their contents kept it.
FORMAT = "v1"
DEFAULT_PREFIX = "stopwhen"
DEFAULT_TIMEOUT = 2.0

logger = logging.getLogger("stopwhen")
_clones: weakref.WeakKeyDictionary[Client, dict[object, Client]] = weakref.WeakKeyDictionary()
_loading_client: Variable[Client | None] = new_variable("stopwhen_redis_client", default=None)


@contextmanager
def loading_with(client: Client) -> Iterator[None]:
    """Give `client` to the Redis budgets and buttons that are loaded in the block. A config holds no connection."""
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
    """A link checks the arguments that budgets and buttons share, runs their scripts, and remembers an outage."""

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
    def can_clone_client(self) -> bool:
        """Whether a second client can be made from this one's settings. With Sentinel or a custom pool it cannot."""
        client = self.client
        return not isinstance(client, Redis) or type(client.connection_pool) in (ConnectionPool, BlockingConnectionPool)

    def client_here(self) -> Client:
        """Give the client for the running event loop.

        A client is tied to one loop, so the library's own loops get a clone, which is closed when the user's client is
        collected. Synchronous runs and `with stop_when` use those loops.
        """
        client = self.client
        if not (is_shared_loop() and self.can_clone_client):
            return client
        loop, clones = asyncio.get_running_loop(), _clones.setdefault(client, {})
        if loop not in clones:
            clone = clones[loop] = _clone_client(client) if isinstance(client, Redis) else clone_cluster_client(client)
            weakref.finalize(client, loop.call_soon_threadsafe, lambda: loop.create_task(clone.aclose()))
        return clones[loop]

    def batcher(self) -> PoolBatcher | ClusterRouter:
        client = self.client_here()
        return PoolBatcher.of(client) if isinstance(client, Redis) else ClusterRouter.of(client)

    def seems_hung(self, key: str) -> bool:
        batcher = self.batcher()
        return batcher.seems_hung if isinstance(batcher, PoolBatcher) else batcher.seems_hung(key)

    def key(self, kind: str) -> str:
        """Give this name's key of one kind. The braces put all the keys of a name in one slot of a cluster."""
        return f"{self.prefix}:{FORMAT}:{kind}:{{{quote(self.name, safe='', errors='surrogatepass')}}}"

    @property
    def is_down(self) -> bool:
        return self._failed_at is not None

    async def run(self, script: str, keys: list[str], arguments: list[Any], *, survives_cancel: bool = False) -> Any:
        """Run a script and give its reply, or raise `Unavailable`. See `Batcher.run`."""
        batcher, command = self.batcher(), (len(keys), *keys, *arguments)
        try:
            reply = await batcher.run(script, command, self.timeout, survives_cancel=survives_cancel)
        except Unavailable:
            self._failed_at = time.monotonic()
            raise
        self._failed_at = None
        return reply

    async def with_on_error(self, work: Callable[[], Awaitable[_Result]], consequence: str) -> _Result | None:
        """Await `work`, and apply `on_error` if Redis is unavailable: raise, or give None and warn once an outage."""
        has_just_failed = self._failed_at is not None and time.monotonic() - self._failed_at < self.timeout
        if has_just_failed and self.on_error == "continue":  # or the run would wait out the timeout at every check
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


def _clone_client(client: Redis) -> Redis:
    pool = client.connection_pool
    return Redis.from_pool(ConnectionPool(connection_class=pool.connection_class, **pool.connection_kwargs))


def positive_seconds(argument: str, value: float) -> float:
    if not 0 < _validate.limit(argument, value) < float("inf"):
        raise ValueError(f"{argument} must be above 0 and finite, got {value!r}. Pass seconds.")
    return float(value)


def as_text(reply: bytes | str | None) -> str | None:
    return reply.decode() if isinstance(reply, bytes) else reply
