"""A run that has ended is gone: it refuses nobody else, and keeps no memory, connection or thread."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from collections import Counter

import pytest

import stopwhen as sw
from support import needs, needs_autogen_07
from support.drivers import FRAMEWORKS, marks_for, on_server
from support.sdks import Chat, connected
from support.server import Server, call

pytestmark = needs("openai")
MODES = [pytest.param(name, mode, marks=marks_for(name)) for name, one in FRAMEWORKS.items() for mode in one.modes]


@pytest.fixture
def server():
    with Server("Fine.") as running:
        yield running


@pytest.fixture
async def sdk(server):
    async with connected("chat", "async", server) as opened:
        yield opened


def ours():
    """Count the live objects of this library's classes, and its threads."""
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    objects = Counter({kind: count for kind, count in kinds.items() if str(kind.__module__).startswith("stopwhen.")})
    return objects, sum(thread.name == "stopwhen" for thread in threading.enumerate())


def policy(budget):
    return sw.BudgetTermination(budget) | sw.TokenUsageTermination(200) | sw.TimeoutTermination(60)


async def assert_nothing_stays(run_once):
    """The first runs fill caches. Whatever each run keeps would then be there six times more."""
    for _ in range(2):
        await run_once()
    await asyncio.sleep(0.02)  # the shared loop drops the timers
    objects, threads = ours()
    for _ in range(6):
        await run_once()
    for pause in (0.02, 0.5, 5):  # the shared loop's thread may be slow to get its turn
        await asyncio.sleep(pause)
        later_objects, later_threads = ours()
        growing = {kind.__name__ for kind, more in (later_objects - objects).items() if more > 2}
        if growing <= {"Outcome"}:
            break
    assert growing <= {"Outcome"}  # `last_stop` keeps one for each live thread of a pool
    assert later_threads == threads


@pytest.mark.parametrize(("name", "mode"), MODES)
async def test_an_integrations_run_leaves_nothing(name, mode):
    with Server(call("work")) as server:
        async with on_server(name, "chat", mode, server, policy(sw.Budget(10**6))) as agent:
            if name == "autogen":  # whose adapter would open a connection for each run, and leave them all open
                agent.client = functools.cache(agent.client)

            async def run_once():
                await agent.run("Work.")
                agent.messages = ()  # each message of a history keeps its call's identity
                agent.build()

            await assert_nothing_stays(run_once)
    assert server.calls == 8 * 2


async def in_block(sdk, limits):
    with contextlib.suppress(sw.Interrupted), sw.stop_when(limits):
        while True:
            await sdk.ask("Hi")


async def in_async_block(sdk, limits):
    with contextlib.suppress(sw.Interrupted):
        async with sw.stop_when(limits):
            while True:
                await sdk.ask("Hi")


async def in_own_loop(sdk, limits):
    async with sw.Run(limits, "Hi") as run:
        while await run.may_continue():
            await run.add_response("Hi", usage=sw.messages.RequestUsage(60, 40))


async def in_plain_team(sdk, limits):
    from support.scripted import agent, build_team

    async def reply(messages):
        return (await sdk.ask("Hi")).text

    await build_team("round_robin", [agent("a", reply)], limits).run(task="Hi")


WAYS = [in_block, in_async_block, in_own_loop, pytest.param(in_plain_team, marks=needs_autogen_07)]


@pytest.mark.parametrize("way", WAYS)
async def test_no_other_way_in_leaves_anything_or_keeps_the_account(way, sdk):
    accounts = []

    async def run_once():
        accounts.append(weakref.ref(budget := sw.Budget(10**6)))
        await way(sdk, policy(budget))

    await assert_nothing_stays(run_once)
    # An open connection has the context of its last caller, and on uvloop that of its first.
    assert [account() for account in accounts[1:-1]] == [None] * 6


async def stopped_request(sdk):
    """Gives a context that was copied in the block, as a server does when it resumes reading from a connection."""
    with contextlib.suppress(sw.Interrupted):
        async with sw.stop_when(sw.MaxMessageTermination(1)) as handle:
            inherited = contextvars.copy_context()
            await sdk.ask("Hi")
            handle.stop()
            await sdk.ask("Hi")
    return inherited


async def test_a_later_request_that_inherits_a_stopped_blocks_context_is_free(sdk, server):
    async def later_request():
        await sdk.ask("Hi")
        await asyncio.to_thread(lambda: asyncio.run(own_run()))
        return await own_run()

    async def own_run():
        async with sw.Run(sw.MaxMessageTermination(5), "Hi") as run:
            assert await run.may_continue()

    inherited = await stopped_request(sdk)
    await asyncio.sleep(0.01)  # the next request arrives
    await inherited.run(asyncio.create_task, later_request())
    assert server.calls == 2


@pytest.mark.parametrize("how", ["itself", "in tasks of its own", "in a thread", "in a new block"])
async def test_a_job_stays_refused_after_its_request_has_ended_but_not_in_a_new_block(sdk, server, how):
    request_has_ended, blocking = asyncio.Event(), Chat(server)

    async def job():
        await request_has_ended.wait()
        if how == "in a new block":
            async with sw.stop_when(sw.MaxMessageTermination(5)):
                return await sdk.ask("Hi")
        if how == "in a thread":
            return await asyncio.to_thread(blocking.ask_sync, "Hi")
        return await (sdk.ask("Hi") if how == "itself" else asyncio.create_task(sdk.ask("Hi")))

    async def request():
        with contextlib.suppress(sw.Interrupted):
            async with sw.stop_when(sw.MaxMessageTermination(1)):
                started = asyncio.create_task(job())
                while True:
                    await sdk.ask("Hi")
        return [started]

    (started,) = await asyncio.create_task(request())
    await asyncio.sleep(0.01)
    request_has_ended.set()
    with blocking.client, contextlib.nullcontext() if how == "in a new block" else pytest.raises(sw.Interrupted):
        await started
    assert server.calls == 1 + (how == "in a new block")


class Awaits(sw.TerminationCondition):
    async def check(self, messages):
        await asyncio.sleep(0)


def work_in_child(server):
    """Three calls outside any block, and then two under a limit that needs the shared loop."""
    sdk = Chat(server)
    for _ in range(3):
        sdk.ask_sync("Hi")
    with contextlib.suppress(sw.Interrupted), sw.stop_when(sw.MaxMessageTermination(2) | Awaits()):
        for _ in range(5):
            sdk.ask_sync("Hi")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_free_and_has_a_loop_of_its_own(server):
    sdk = Chat(server)
    with sdk.client, sw.stop_when(sw.MaxMessageTermination(1) | Awaits()):
        sdk.ask_sync("Hi")
        child = multiprocessing.get_context("fork").Process(target=work_in_child, args=[server])
        child.start()
    child.join()
    assert (child.exitcode, server.calls) == (0, 1 + 3 + 2)


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys; sys.modules["trio"] = None  # which cannot be imported under gevent
import asyncio, contextlib, gevent, httpx, stopwhen as sw

class Awaits(sw.TerminationCondition):
    async def check(self, messages):
        await asyncio.sleep(0.001)
        return "enough"

def request():
    with contextlib.suppress(sw.Interrupted), sw.stop_when(Awaits() | sw.TimeoutTermination(60)):
        for _ in range(3):
            httpx.post(sys.argv[1] + "/chat/completions", json={"model": "gpt-4o", "messages": []})

gevent.joinall([gevent.spawn(request) for _ in range(4)], raise_error=True)
gevent.spawn(asyncio.run, asyncio.sleep(0)).get()
"""


@needs("gevent", "httpx")
def test_under_gevent_no_greenlet_sees_our_event_loop(server):
    done = subprocess.run([sys.executable, "-c", UNDER_GEVENT, server.url], capture_output=True, text=True)
    assert (done.returncode, done.stderr, server.calls) == (0, "", 4)
