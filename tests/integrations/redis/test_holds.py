"""`RedisBudget._reserve`, below the HTTP layer."""

import asyncio
import contextlib
import gc
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis import Redis as BlockingRedis
from redis.asyncio import ConnectionPool, Redis

import stopwhen as sw
from stopwhen._ledger._holds import Need
from stopwhen._run._bridge import on_shared_loop
from stopwhen.integrations.redis import RedisBudget, _holds
from support import eventually

KEY = "stopwhen:v1:budget:{acme}:0"
HOLDS, SPENT = f"{KEY}:holds", f"{KEY}:spent"
NEED = Need(input=100, least=1, most=500)
FREE = Decimal(0)


def acme(client, limit=1000, **options):
    return RedisBudget(client, "acme", limit, **{"timeout": 30, **options})


def reserve(budget, need=NEED, *, is_patient=True):
    return budget._reserve(need, is_patient=is_patient)


@pytest.fixture
def admin(server):
    with BlockingRedis.from_url(server.url, decode_responses=True) as connected:
        yield connected


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(_holds, "LEASE_SECONDS", 0.6)


@pytest.fixture
def no_keeper(monkeypatch):
    monkeypatch.setattr("stopwhen.integrations.redis._keeper.Keeper.wake", lambda self: None)


@pytest.fixture
async def relay(relay, admin):
    yield relay
    admin.client_kill_filter(_type="normal")  # the keeper's connection lasts as long as the client object


def held(admin):
    """Give the tokens that calls hold. The key also has the places of those that wait."""
    return sum(int(value.split()[1]) for name, value in admin.hgetall(HOLDS).items() if not name.startswith("wait:"))


def block_until(is_true):
    while not is_true():
        time.sleep(0.005)


def block_until_renewed_past_a_lease(admin):
    def expiry():
        return max((int(value.split()[0]) for value in admin.hvals(HOLDS)), default=0)

    first = expiry()
    block_until(lambda: expiry() > first + 1000 * _holds.LEASE_SECONDS)


async def end(budget, *holds):
    for hold in holds:
        hold.release()
    await budget._settle()


async def test_the_stored_layout(client, admin):
    """Format v1. Keys written like this must open in every later release."""
    now = admin.time()[0] * 1000
    admin.hset(HOLDS, mapping={"live": f"{now + 10**6} 700 0 600", "over": f"{now - 1} 200 0 100"})
    admin.hset(HOLDS, "ended", f"{now + 10**6} 0 0 0")
    budget = acme(client)
    hold = await reserve(budget, Need(100, 1, 500, Decimal("0.5"), Decimal("0.01")), is_patient=False)
    (mine,) = set(admin.hkeys(HOLDS)) - {"live", "ended"}
    expires, *amounts = map(int, admin.hget(HOLDS, mine).split())
    assert hold.output == 200 and amounts == [300, 2_500_000_000_000, 200] and expires >= now + 30_000
    assert 0 < admin.pttl(HOLDS) <= 30_000 and admin.keys() == [HOLDS]
    await end(budget, hold)


def picos(most):
    return st.integers(0, most).map(lambda count: Decimal(count).scaleb(-12))


_token_limits = st.sampled_from([0, 999.5, float("inf")]) | st.integers(0, 3000)
_usd_limits = picos(3000) | st.sampled_from([Decimal("1E+2"), Decimal("1E-9"), 0.07, float("inf")])
_needs = st.builds(Need, st.integers(0, 300), st.integers(0, 50), st.integers(0, 900), picos(300), picos(4))
_steps = st.one_of(
    st.tuples(st.just("reserve"), st.lists(st.tuples(_needs, st.booleans()), min_size=1, max_size=4)),
    st.tuples(st.just("charge"), st.tuples(st.integers(0, 400), picos(400))),
    st.tuples(st.just("release"), st.integers(0, 9)),
    st.tuples(st.just("limit"), st.tuples(st.just("max_total_token"), _token_limits)),
    st.tuples(st.just("limit"), st.tuples(st.just("max_usd"), _usd_limits)),
)


def test_it_decides_as_a_budget_in_one_process_does(server, admin):
    async def compare(limits, already, steps):
        def raised(name, limit):
            return limit + already if name == "max_usd" and isinstance(limit, Decimal) else limit

        limits = {name: raised(name, limit) for name, limit in limits.items()}
        async with Redis.from_url(server.url) as client:
            local, remote = sw.Budget(**limits), RedisBudget(client, "acme", **limits, timeout=30)
            holds, receipts = [], [budget._charge(0, Decimal(already)) for budget in (local, remote)]
            for step, value in steps:
                if step == "reserve":
                    expected = [reserve(local, need, is_patient=patient) for need, patient in value]
                    got = await asyncio.gather(*(reserve(remote, need, is_patient=patient) for need, patient in value))
                    assert [hold and hold.output for hold in got] == [hold and hold.output for hold in expected]
                    holds += [pair for pair in zip(expected, got, strict=True) if pair[0]]
                elif step == "charge":
                    receipts += [budget._charge(*value) for budget in (local, remote)]
                elif step == "release" and holds:
                    for hold in holds[value % len(holds)]:
                        hold.release()
                elif step == "limit":
                    for budget in (local, remote):
                        await budget.set_limits(**{value[0]: raised(*value)})
            await end(remote, *(hold for _, hold in holds))
            assert await remote.status() == await local.status() and not held(admin)

    @settings(max_examples=200, deadline=None)
    @given(
        st.fixed_dictionaries({"max_total_token": _token_limits}, optional={"max_usd": _usd_limits})
        | st.fixed_dictionaries({"max_usd": _usd_limits}),
        st.sampled_from([0, 5_000_000]),
        st.lists(_steps, min_size=3, max_size=15),
    )
    def check(limits, already, steps):
        admin.flushall()
        asyncio.run(compare(limits, already, steps))

    check()


async def test_workers_wait_for_each_other_and_then_take_what_is_left(client):
    one, other = acme(client), acme(client)
    first = await reserve(one)
    assert first.output == 500 and await reserve(other) is None
    receipt = one._charge(450, FREE)
    first.release()
    await receipt
    second = await reserve(other)
    assert second.output == 450 and (await reserve(one, is_patient=False)).output == 0
    assert (await one.status()).tokens == 450
    await end(other, second)


@pytest.mark.parametrize("carrier", ["check", "reserve", "settle"])
async def test_a_release_shares_a_round_trip_with_its_charge(relay, far_client, admin, no_keeper, carrier):
    budget = acme(far_client)
    hold = await reserve(budget)
    relay.round_trips, receipt = 0, budget._charge(150, FREE)
    hold.release()
    result = await {"check": lambda: receipt, "reserve": lambda: reserve(budget), "settle": budget._settle}[carrier]()
    assert (relay.round_trips, admin.hget(SPENT, "tokens")) == (1, "150")
    assert held(admin) == (100 + result.output if carrier == "reserve" else 0)


@pytest.mark.parametrize("charges", [0, 1, 1200])
async def test_a_release_from_a_thread_lands_after_its_charges_while_the_loop_is_blocked(client, admin, charges):
    budget = acme(client, 10**6)
    hold = await reserve(budget)
    receipts = [budget._charge(1, FREE) for _ in range(charges)]
    for _ in range(2):
        threading.Thread(target=hold.release).start()
    block_until(lambda: not admin.exists(HOLDS))
    assert int(admin.hget(SPENT, "tokens") or 0) == charges
    await asyncio.gather(*receipts)
    assert (await budget.status()).tokens == charges


async def test_a_release_waits_for_a_charge_through_another_object(client, admin):
    holder, payer = acme(client), acme(client)
    hold = await reserve(holder)
    receipt = payer._charge(150, FREE)
    await end(holder, hold)
    assert (held(admin), admin.hget(SPENT, "tokens"), payer.unwritten) == (0, "150", (0, 0))
    assert (await receipt).tokens == 150


async def test_a_release_does_not_overtake_a_charge_that_is_on_its_way(relay, far_client, client, admin):
    budget = acme(far_client)
    hold = await reserve(budget)
    relay.asking.clear()
    relay.round_trips, check = 0, asyncio.ensure_future(budget._charge(150, FREE))
    await eventually(lambda: relay.round_trips)
    relay.asking, stuck = asyncio.Event(), relay.asking  # only the first connection stays held
    relay.asking.set()
    hold.release()
    await eventually(lambda: not admin.exists(HOLDS))
    assert admin.hget(SPENT, "tokens") == "150" and not check.done()
    stuck.set()
    assert (await check).tokens == 150


@pytest.mark.parametrize("charges", [1, 600])
async def test_a_hold_stands_in_for_a_refused_charge(server, client, admin, charges):
    budget = acme(client)
    hold = await reserve(budget)
    admin.execute_command("ACL SETUSER default -hincrby")
    receipts = [budget._charge(600 // charges, FREE) for _ in range(charges)]
    await end(budget, hold)
    async with Redis.from_url(server.url) as other:
        assert held(admin) == 600 and await reserve(acme(other)) is None
    hold = await reserve(budget)
    assert hold.output == 300
    hold.release()
    admin.execute_command("ACL SETUSER default +hincrby")
    await eventually(lambda: not admin.exists(HOLDS) and len(asyncio.all_tasks()) == 1)
    assert (await receipts[0]).tokens == 600


async def test_a_script_that_is_sent_again_reserves_once(relay, far_client, admin):
    budget = acme(far_client)
    await budget.status()
    relay.answering.clear()
    asking = asyncio.ensure_future(reserve(budget))
    await eventually(lambda: held(admin))
    for connection in list(far_client.connection_pool._in_use_connections):
        connection._writer.transport.abort()
    relay.round_trips = 0
    relay.answering.set()
    hold = await asking
    assert hold.output == 500 and held(admin) == 600 and relay.round_trips
    await end(budget, hold)


@pytest.mark.parametrize("ticks", range(14))
async def test_a_cancel_at_any_moment_leaves_no_hold(client, admin, no_keeper, ticks):
    budget = acme(client)
    await budget.status()
    asking = asyncio.ensure_future(reserve(budget))
    for _ in range(ticks):
        await asyncio.sleep(0)
        admin.ping()
    asking.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        (await asking).release()
    await budget._settle()
    assert held(admin) == 0
    await eventually(lambda: len(asyncio.all_tasks()) == 1)


async def test_a_cancelled_request_that_arrives_after_its_release_holds_nothing(relay, far_client, admin):
    budget = acme(far_client)
    await budget.status()
    relay.asking.clear()
    relay.round_trips, asking = 0, asyncio.ensure_future(reserve(budget))
    await eventually(lambda: relay.round_trips)
    relay.asking, stuck = asyncio.Event(), relay.asking
    relay.asking.set()
    asking.cancel()
    await eventually(lambda: admin.exists(HOLDS))
    stuck.set()
    await budget.status()
    assert held(admin) == 0


async def test_a_hold_is_renewed_while_its_loop_is_blocked(client, admin, short_lease):
    budget = acme(client)
    hold = await reserve(budget)
    block_until_renewed_past_a_lease(admin)
    await end(budget, hold)
    assert held(admin) == 0


@pytest.mark.parametrize("run", [asyncio.run, on_shared_loop])
def test_a_hold_outlives_its_loop(server, admin, short_lease, run):
    budget = acme(client := Redis.from_url(server.url))

    async def ask():
        async with client:
            return await reserve(budget)

    hold = run(ask())
    block_until_renewed_past_a_lease(admin)
    budget._charge(150, FREE)
    hold.release()
    block_until(lambda: not held(admin) and admin.hget(SPENT, "tokens") == "150")


async def test_an_answer_that_was_read_too_late_is_asked_for_again(relay, far_client, client, admin, short_lease):
    budget = acme(far_client)
    await budget.status()
    relay.answering.clear()
    asking = asyncio.ensure_future(reserve(budget))
    await eventually(lambda: held(admin))
    await eventually(lambda: not held(admin))
    await acme(client).charge(tokens=700)
    relay.answering.set()
    hold = await asking
    assert hold.output == 200
    await end(budget, hold)


async def test_a_client_with_a_pool_of_its_own_kind_renews_on_its_own_loop(server, admin, short_lease):
    class Pool(ConnectionPool):
        async def get_connection(self, *args, **options):
            threads.add(threading.current_thread())
            return await super().get_connection(*args, **options)

    threads = set()
    async with Redis.from_pool(Pool.from_url(server.url)) as client:
        hold = await reserve(acme(client))
        await asyncio.to_thread(block_until_renewed_past_a_lease, admin)
        await asyncio.to_thread(hold.release)
        await eventually(lambda: not held(admin) and len(asyncio.all_tasks()) == 1)
    assert threads == {threading.current_thread()}


async def test_a_hold_that_is_dropped_expires_and_frees_its_budget(client, admin, short_lease):
    await reserve(budget := acme(client))
    alive = weakref.ref(budget)
    del budget
    await eventually(lambda: not admin.keys())
    await eventually(lambda: gc.collect() is None or alive() is None)


WORKER = """
import asyncio, sys, redis.asyncio
from stopwhen._ledger._holds import Need
from stopwhen.integrations.redis import RedisBudget, _holds
_holds.LEASE_SECONDS = 0.6
budget = RedisBudget(redis.asyncio.Redis.from_url(sys.argv[1]), "acme", 1000, timeout=30)
hold = asyncio.run(budget._reserve(Need(100, 1, 500), is_patient=True))
sys.stdin.read()
"""


async def test_a_killed_workers_hold_expires(server, client, admin):
    budget = acme(client)
    small = await reserve(budget, Need(1, 1, 1))  # which keeps the key alive
    with subprocess.Popen([sys.executable, "-c", WORKER, server.url], stdin=subprocess.PIPE) as worker:
        await eventually(lambda: held(admin) == 602)
        worker.kill()
    while (hold := await reserve(budget)) is None:
        await asyncio.sleep(0.01)
    assert hold.output == 500 and admin.hlen(HOLDS) == 2
    await end(budget, small, hold)


@pytest.mark.parametrize("period", [timedelta(days=1), "month"])
async def test_a_period_with_a_wrong_clock(client, admin, monkeypatch, period):
    monkeypatch.setattr("stopwhen.integrations.redis._budget._now_ms", lambda: 10**12)
    budget = acme(client, period=period)
    receipt = budget._charge(600, FREE)
    hold = await reserve(budget)
    assert hold.output == 300
    admin.delete(*admin.keys("*:spent"))  # as the period's end does
    second = await reserve(budget, Need(100, 1, 900), is_patient=False)
    assert second.output == 500
    await end(budget, hold, second)
    await receipt


@pytest.mark.parametrize(("outage", "cure"), [("kill", "start"), ("freeze", "thaw")])
async def test_an_outage_stops_a_call_and_leaves_no_hold(server, client, admin, outage, cure):
    await (budget := acme(client)).status()
    budget._link.timeout = 0.1
    getattr(server, outage)()
    for error in await asyncio.gather(reserve(budget), reserve(budget), return_exceptions=True):
        assert isinstance(error, ConnectionError) and "Redis is unavailable" in str(error)
    await budget._settle()
    getattr(server, cure)()
    await eventually(lambda: not budget._holds.has_releases)
    assert held(admin) == 0


async def test_with_continue_an_outage_goes_on_from_what_is_known(server, client, admin):
    budget = acme(client, 1500, on_error="continue")
    await budget.charge(tokens=100)
    first = await reserve(budget)
    budget._link.timeout = 0.1
    server.kill()
    with pytest.warns(sw.StopwhenWarning, match="goes on") as warned:
        second = await reserve(budget)
        assert second.output == 500 and await reserve(budget) is None
        receipt = budget._charge(400, FREE)
        first.release()
        third = await reserve(budget, is_patient=False)
        assert third.output == 300
    assert len(warned) == 1
    server.start()
    await eventually(lambda: not budget._holds.has_releases and budget.unwritten == (0, 0))
    await eventually(lambda: held(admin) == 1000)
    budget._link.timeout = 30
    assert (await budget.status()).tokens == (await receipt).tokens == 500
    await end(budget, second, third)


async def test_a_hold_that_redis_lost_comes_back(client, admin, short_lease):
    hold = await reserve(budget := acme(client))
    admin.flushall()
    await eventually(lambda: held(admin) == 600)
    await end(budget, hold)
