"""How calls share a hard budget. A test class adds a `budget` fixture, which makes one with a limit on tokens."""

import asyncio
import contextlib

import pytest

import stopwhen as sw

from . import eventually
from .sdks import connected
from .server import Reply, Server, essay, limit_of


async def ask(sdk, budget, text="Hello.", **options):
    async with sw.stop_when(sw.BudgetTermination(budget, hard=True)) as handle:
        sdk.reply = await sdk.client.chat.completions.create(model="gpt-5", messages=[sdk.user(text)], **options)
    return handle


class SharesAHardBudget:
    @pytest.mark.parametrize(("left", "share"), [(100_000, 16_384), (400_000, 49_990), (10**7, None)])
    async def test_a_call_without_a_limit_takes_a_share(self, budget, left, share):
        with Server.metered("Fine.", maximum=10**6) as server:
            async with connected("chat", "async", server) as sdk:
                await ask(sdk, budget(left))
        assert limit_of(server.served[0]) == (share and pytest.approx(share, abs=10))

    async def test_a_reply_that_reaches_its_share_says_to_set_a_limit(self, budget):
        with Server.metered(essay(17_000), maximum=10**6) as server:
            async with connected("chat", "async", server) as sdk:
                assert "Set an output limit" in (await ask(sdk, account := budget(100_000))).last_stop.reason
                assert (await ask(sdk, account, max_tokens=20_000)).last_stop is None

    async def test_a_stream_that_is_left_holds_nothing_after_its_block(self, budget):
        account = budget(10_000)
        with Server.metered(Reply("Never", hang_after=1), "Fine.") as server:
            async with connected("chat", "async", server) as sdk:
                await ask(sdk, account, stream=True)
                async with sdk.reply:
                    assert (await ask(sdk, account)).last_stop is None
        assert limit_of(server.served[1]) > 9000
        await asyncio.sleep(0)  # the stream's close has scheduled a task, which writes what it was charged
        await eventually(lambda: len(asyncio.all_tasks()) == 1)

    async def test_a_waiting_call_is_not_overtaken(self, budget):
        account = budget(10_000)

        async def small_calls():
            for _ in range(30):
                if not any("Large" in request for request in server.served):
                    await ask(sdk, account, max_tokens=20)

        with Server.metered("Fine.", seconds=0.05) as server:
            async with connected("chat", "async", server) as sdk:
                small = []
                for _ in range(3):
                    small.append(asyncio.ensure_future(small_calls()))
                    await eventually(lambda: server.calls >= len(small))
                with contextlib.suppress(sw.Interrupted):
                    await ask(sdk, account, "Large")
                await asyncio.gather(*small)
        assert ["Large" in request for request in server.served].index(True) < 30
