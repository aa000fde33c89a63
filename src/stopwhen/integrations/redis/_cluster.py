"""Send scripts to a Redis Cluster, with a batcher for each node, so that one node's outage spares the others' names.

Redis runs no script on several keys while their slot migrates, so a budget waits for the migration to end. A button has
one key, and works throughout.
"""

from __future__ import annotations

import asyncio
import inspect
import weakref
from typing import Any

import redis
from redis import exceptions
from redis.asyncio import RedisCluster, SSLConnection
from redis.asyncio.cluster import ClusterNode

from ._batching import Batcher

#: The batchers that belong to no node: one waits for the map of slots, and one follows redirections, which is slow.
_MAPPING, _FOLLOWING = "mapping", "following"
_REDIRECTED = object()

_routers: weakref.WeakKeyDictionary[RedisCluster, ClusterRouter] = weakref.WeakKeyDictionary()


def check_usable(prefix: str) -> None:
    """Raise unless redis-py is new enough for a cluster, and `prefix` leaves all the keys of a name in one slot."""
    if not hasattr(RedisCluster, "pubsub"):
        raise TypeError(
            f"client is a RedisCluster, which needs redis-py 8.0 or later, and this is {redis.__version__}. "
            "Run `pip install --upgrade redis`."
        )
    if prefix.partition("{")[2].startswith("}"):
        raise ValueError(f"prefix {prefix!r} would scatter one name's keys over a cluster. Take out the '{{}}'.")


def clone_cluster_client(client: RedisCluster) -> RedisCluster:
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


class ClusterRouter:
    """A router gives each script to the batcher of the node that has the script's first key."""

    @staticmethod
    def of(client: RedisCluster) -> ClusterRouter:
        loop, router = asyncio.get_running_loop(), _routers.get(client)
        if router is None or router._loop is not loop:
            router = _routers[client] = ClusterRouter(client, loop)
        return router

    def __init__(self, client: RedisCluster, loop: asyncio.AbstractEventLoop) -> None:
        self._client: RedisCluster = weakref.proxy(client)  # or its entry above would keep it alive
        self._loop = loop
        self._batchers: dict[str, _NodeBatcher] = {}

    def seems_hung(self, key: str) -> bool:
        detours = (self._batcher(_MAPPING), self._batcher(_FOLLOWING))
        return self._batcher_for(key).seems_hung or any(one.seems_hung and one.is_busy for one in detours)

    async def run(self, script: str, arguments: tuple[Any, ...], timeout: float, *, survives_cancel: bool) -> Any:
        key = arguments[1]
        if owner_of(self._client, key) is None:
            await self._batcher(_MAPPING).run("", (), timeout, survives_cancel=False)
        reply = await self._batcher_for(key).run(script, arguments, timeout, survives_cancel=survives_cancel)
        if reply is _REDIRECTED:
            reply = await self._batcher(_FOLLOWING).run(script, arguments, timeout, survives_cancel=survives_cancel)
        return reply

    def _batcher_for(self, key: str) -> _NodeBatcher:
        owner = owner_of(self._client, key)
        return self._batcher(_FOLLOWING if owner is None else owner.name)

    def _batcher(self, name: str) -> _NodeBatcher:
        if name not in self._batchers:
            self._batchers[name] = _NodeBatcher(self._client, name, self._loop)
        return self._batchers[name]


class _NodeBatcher(Batcher):
    """A node's batcher sends the scripts for one node, or does the job of `_MAPPING` or `_FOLLOWING`."""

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
                self._take_reply(request, None, self._loop.time())
            return True
        if was_cut and self.seems_hung:
            # We gave up before redis-py did, so it has not looked for a replica that took over.
            await self._client.nodes_manager.initialize(last_failed_node_name=self._name)
        batch, sent_at = self._batch(), self._loop.time()
        pipeline = self._queue(batch, self._client.pipeline())
        replies = await pipeline.execute(raise_on_error=False, allow_redirections=self._name == _FOLLOWING)
        may_go_on = True
        for request, reply in zip(batch, replies, strict=True):
            if self._name != _FOLLOWING and isinstance(reply, exceptions.AskError | exceptions.TryAgainError):
                reply = _REDIRECTED  # a MovedError is an AskError
            if _is_transient(reply):
                self._problem, request.was_deferred, may_go_on = type(reply).__name__, True, False
            else:
                may_go_on &= self._take_reply(request, reply, sent_at)
        return may_go_on


def _is_transient(reply: object) -> bool:
    """Say whether a reply is an error that a failover or the end of a migration cures."""
    if isinstance(reply, exceptions.ResponseError):
        return isinstance(reply, exceptions.ClusterError) or "non local key" in str(reply)
    return isinstance(reply, Exception)
