import asyncio
import os

import pytest
from redis.asyncio import Redis

from support.redis_server import BINARY, PASSWORD, RedisServer, Relay


@pytest.fixture
def server():
    if not BINARY:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs redis-server: run `make redis`")
    with RedisServer() as running:
        yield running


@pytest.fixture
async def client(server, caplog):
    caplog.set_level("DEBUG", "stopwhen")
    connected = Redis.from_url(server.url)
    yield connected
    await connected.aclose()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert PASSWORD not in "".join(record.getMessage() for record in caplog.get_records("call"))


@pytest.fixture
async def relay(server, client):
    async with Relay(server) as running:
        yield running


@pytest.fixture
async def far_client(relay):
    connected = Redis.from_url(relay.url)
    yield connected
    await connected.aclose()
