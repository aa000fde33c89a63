"""Send scripts to a Redis Cluster. redis-py routes them; a line for each node keeps one's trouble from the others."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from typing import Any

import redis
from redis import exceptions
from redis.asyncio import RedisCluster, SSLConnection
from redis.asyncio.cluster import ClusterNode

from ._line import Line

#: The lines that belong to no node: one waits for the map of slots, and one follows redirections, which is slow.
_MAPPING, _FOLLOWING = "mapping", "following"
_REDIRECTED = object()

_clusters: weakref.WeakKeyDictionary[RedisCluster, ClusterLines] = weakref.WeakKeyDictionary()


def check_usable(prefix: str) -> None:
    if not hasattr(RedisCluster, "pubsub"):
        raise TypeError(
            f"client is a RedisCluster, which needs redis-py 8.0 or later, and this is {redis.__version__}. "
            "Run `pip install --upgrade redis`."
        )
    if prefix.partition("{")[2].startswith("}"):
        raise ValueError(f"prefix {prefix!r} would scatter one name's keys over a cluster. Take out the '{{}}'.")


def twin_of(client: RedisCluster) -> RedisCluster:
    """Make a client with the same settings, and no connection in common."""
    nodes, settings = client.nodes_manager, client.connection_kwargs
    accepted = inspect.signature(RedisCluster.__init__).parameters
    return RedisCluster(
        startup_nodes=[ClusterNode(node.host, node.port) for node in list(nodes.startup_nodes.values())],
        dynamic_startup_nodes=getattr(nodes, "_dynamic_startup_nodes", True),
        require_full_coverage=nodes.require_full_coverage,
        address_remap=nodes.address_remap,
        ssl=issubclass(settings["connection_class"], SSLConnection),
        **{name: value for name, value in settings.items() if name in accepted},
    )


def owner_of(client: RedisCluster, key: str) -> ClusterNode | None:
    """Give the node that has the key, as far as the client knows."""
    try:
        return client.get_node_from_key(key)
    except exceptions.SlotNotCoveredError:
        return None


class ClusterLines:
    @staticmethod
    def of(client: RedisCluster) -> ClusterLines:
        loop, lines = asyncio.get_running_loop(), _clusters.get(client)
        if lines is None or lines._loop is not loop:
            lines = _clusters[client] = ClusterLines(client, loop)
        return lines

    def __init__(self, client: RedisCluster, loop: asyncio.AbstractEventLoop) -> None:
        self._client: RedisCluster = weakref.proxy(client)  # or its entry above would keep it alive
        self._loop = loop
        self._lines: dict[str, _NodeLine] = {}

    def seems_hung(self, key: str) -> bool:
        detours = (self._line(_MAPPING), self._line(_FOLLOWING))
        return self._line_for(key).seems_hung or any(line.seems_hung and line.is_busy for line in detours)

    async def run(self, script: str, arguments: tuple[Any, ...], timeout: float, *, see_through: bool) -> Any:
        key = arguments[1]
        if owner_of(self._client, key) is None:
            await self._line(_MAPPING).run("", (), timeout, see_through=False)
        reply = await self._line_for(key).run(script, arguments, timeout, see_through=see_through)
        if reply is _REDIRECTED:
            reply = await self._line(_FOLLOWING).run(script, arguments, timeout, see_through=see_through)
        return reply

    def _line_for(self, key: str) -> _NodeLine:
        owner = owner_of(self._client, key)
        return self._line(_FOLLOWING if owner is None else owner.name)

    def _line(self, name: str) -> _NodeLine:
        if name not in self._lines:
            self._lines[name] = _NodeLine(self._client, name, self._loop)
        return self._lines[name]


class _NodeLine(Line):
    def __init__(self, client: RedisCluster, name: str, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._client, self._name = client, name
        self._was_cut = False

    async def _exchange(self) -> bool:
        try:
            return await self._ask()
        except asyncio.CancelledError:
            self._was_cut = True
            raise
        except exceptions.RedisClusterException as error:  # which is no RedisError
            if isinstance(error.__cause__, exceptions.AuthenticationError):
                raise error.__cause__ from None
            self._problem = type(error).__name__
        except exceptions.ClusterError as error:
            self._problem = type(error).__name__
        return False

    async def _ask(self) -> bool:
        was_cut, self._was_cut = self._was_cut, False
        if self._name == _MAPPING:
            await self._client.initialize()
            for request in self._batch():
                self._take(request, None, self._loop.time())
            return True
        if was_cut and self.seems_hung:
            # We gave up before redis-py did, so it has not looked for a replica that took over.
            await self._client.nodes_manager.initialize(last_failed_node_name=self._name)
        batch, sent_at = self._batch(), self._loop.time()
        pipeline = self._queue(batch, self._client.pipeline())
        replies = await pipeline.execute(raise_on_error=False, allow_redirections=self._name == _FOLLOWING)
        fit = True
        for request, reply in zip(batch, replies, strict=True):
            if self._name != _FOLLOWING and isinstance(reply, exceptions.AskError | exceptions.TryAgainError):
                reply = _REDIRECTED  # a MovedError is an AskError
            if _may_pass(reply):
                self._problem, request.turned_away, fit = type(reply).__name__, True, False
            else:
                fit &= self._take(request, reply, sent_at)
        return fit


def _may_pass(reply: object) -> bool:
    """Say whether it is an error that a failover or the end of a migration cures."""
    if isinstance(reply, exceptions.ResponseError):
        return isinstance(reply, exceptions.ClusterError) or "non local key" in str(reply)
    return isinstance(reply, Exception)
