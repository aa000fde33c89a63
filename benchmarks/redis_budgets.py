"""A budget check beside a bare INCRBY, the delay of a remote stop, and how one shared budget ends, hard or not."""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

from redis.asyncio import Redis

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, request_stop
from support import say
from support.redis_server import RedisServer
from support.scripted import HANG, agent, build_team
from support.sdks import connected
from support.server import Server, essay

PROCESSES, RUNS, LIMIT = 8, 200, 200_000
HARD_LIMIT = 500_000


async def check_cost(client):
    batch = [say(tokens=(60, 40))]
    daily = RedisBudget(client, "speed", max_usd=10**6, period=timedelta(days=1))
    for label, condition in (
        ("tokens", sw.BudgetTermination(RedisBudget(client, "speed", 10**15))),
        ("dollars a day, own prices", sw.BudgetTermination(daily, "m", prices={"m": (2.5, 10)})),
        ("dollars a day, genai-prices", sw.BudgetTermination(daily, "gpt-4o")),
    ):
        await compare(label, partial(client.incrby, "n", 100), partial(condition, batch))


async def compare(label, incrby, check):
    async def seconds(call):
        start = time.perf_counter()
        for _ in range(300):
            await call()
        return (time.perf_counter() - start) / 300

    rounds = [(await seconds(incrby), await seconds(check)) for _ in range(21)]
    bare = statistics.median(pair[0] for pair in rounds)
    ratio = statistics.median(pair[1] / pair[0] for pair in rounds)
    print(f"a check that charges {label}: {ratio:.2f}x an INCRBY of {bare * 1e6:.0f} µs (target 2x)")


def press(url):
    async def main():
        async with Redis.from_url(url) as client:
            await client.ping()
            sent = time.monotonic()  # one clock for all processes
            await request_stop(client, "job")
        return sent

    return asyncio.run(main())


async def remote_stop(client, url, pool):
    delays = []
    for _ in range(100):
        stuck = agent("a", HANG)
        team = sw.supervise(build_team("round_robin", [stuck], RedisExternalTermination(client, "job")))
        run = asyncio.ensure_future(team.run(task="go"))
        await stuck._model_client.hanging.wait()
        sent = asyncio.wrap_future(pool.submit(press, url))
        await run
        returned = time.monotonic()
        delays.append(returned - await sent)
    p95 = statistics.quantiles(delays, n=20)[-1]
    print(f"from another process's request to the run's return: {p95 * 1000:.1f} ms at p95 (target 50 ms)")


def spend(url, barrier):
    async def reply(messages):
        await asyncio.sleep(0.2)
        return "more"

    async def main():
        async with Redis.from_url(url) as client:
            policy = sw.BudgetTermination(RedisBudget(client, "shared", LIMIT, timeout=30))
            agents = [agent("a", reply) for _ in range(RUNS // PROCESSES)]
            teams = [sw.supervise(build_team("round_robin", [member], policy.fresh())) for member in agents]
            await asyncio.gather(*(team.run(task="go") for team in teams))
        return sum(member._model_client.started for member in agents)

    barrier.wait()
    return asyncio.run(main())


async def overshoot(client, url, pool, barrier):
    calls = sum(
        await asyncio.gather(*(asyncio.wrap_future(pool.submit(spend, url, barrier)) for _ in range(PROCESSES)))
    )
    charged = (await RedisBudget(client, "shared", LIMIT).status()).tokens
    print(
        f"{PROCESSES} processes, {RUNS} runs, a budget of {LIMIT // 100} calls: {calls} made, "
        f"{charged // 100} charged, {calls - LIMIT // 100} over (at most {RUNS - 1} can be in flight)"
    )


def spend_hard(url, model_url, name, options, barrier):
    async def run(policy, sdk):
        with contextlib.suppress(sw.Interrupted):
            async with sw.stop_when(policy.fresh()):
                while True:
                    await sdk.client.chat.completions.create(model=sdk.model, messages=[sdk.user("Write.")], **options)

    async def main():
        async with Redis.from_url(url) as client, connected("chat", "async", SimpleNamespace(url=model_url)) as sdk:
            policy = sw.BudgetTermination(RedisBudget(client, name, HARD_LIMIT, timeout=30), hard=True)
            barrier.wait()
            await asyncio.gather(*(run(policy, sdk) for _ in range(RUNS // PROCESSES)))

    asyncio.run(main())


async def hard_cap(client, url, pool, barrier):
    for name, options in (("max_tokens=1000", {"max_tokens": 1000}), ("no output limit", {})):
        with Server.metered(essay(400), seconds=0.05) as model:
            work = partial(spend_hard, url, model.url, name, options, barrier)
            await asyncio.gather(*(asyncio.wrap_future(pool.submit(work)) for _ in range(PROCESSES)))
        charged = (await RedisBudget(client, name, HARD_LIMIT).status()).tokens
        print(
            f"{PROCESSES} processes, {RUNS} runs, hard=True, {name}: the server billed {model.tokens} of {HARD_LIMIT} "
            f"tokens, {model.tokens / HARD_LIMIT:.3%} (target 90% to 100%), in {model.calls} calls, "
            f"up to {model.most_at_once} at once; {charged} charged"
        )


async def main():
    spawn = multiprocessing.get_context("spawn")
    with (
        RedisServer(durable=False) as server,
        ProcessPoolExecutor(PROCESSES, spawn) as pool,
        spawn.Manager() as manager,
    ):
        async with Redis.from_url(server.url) as client:
            await check_cost(client)
            await remote_stop(client, server.url, pool)
            await overshoot(client, server.url, pool, manager.Barrier(PROCESSES))
            await hard_cap(client, server.url, pool, manager.Barrier(PROCESSES))


if __name__ == "__main__":
    asyncio.run(main())
