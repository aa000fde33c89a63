"""Budgets and stop buttons that span processes, on redis-py's asyncio client."""

from .._extras import requires

with requires("redis", "redis"):
    import redis.asyncio  # noqa: F401

from ._budget import RedisBudget
from ._button import RedisExternalTermination, request_stop, withdraw_stop
from ._link import loading_with

__all__ = ["RedisBudget", "RedisExternalTermination", "request_stop", "withdraw_stop", "loading_with"]
