"""Runs that wait for a Redis button or budget to stop them."""

import asyncio
import contextlib

import pytest

import stopwhen as sw
from support import eventually

PRESSED = "External termination requested"


async def hang(policy, started):
    async with sw.Run(policy, "go") as run:
        started.append(run)
        await run.call(asyncio.Event().wait)
    return run.last_stop.reason


async def hanging(client, *policies):
    started = []
    runs = [asyncio.ensure_future(hang(policy, started)) for policy in policies]

    async def all_listen():
        return len(started) == len(runs) and await client.pubsub_channels()

    await eventually(all_listen)
    return runs


async def until_stopped(form, policy, sdk):
    with pytest.raises(sw.Interrupted) as caught:
        async with contextlib.AsyncExitStack() as stack:
            block = sw.stop_when(policy)
            stack.enter_context(block) if form == "with" else await stack.enter_async_context(block)
            while True:
                await sdk.ask("Hi")
    return str(caught.value)
