"""Budgets and buttons on a real cluster of three nodes."""

import asyncio
import contextlib
import gc
import itertools
import os
import weakref
from decimal import Decimal
from functools import partial

import pytest
from redis.asyncio import RedisCluster
from redis.crc import key_slot

import stopwhen as sw
from stopwhen._ledger._holds import Need
from stopwhen._run._bridge import on_shared_loop
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, loading_with, request_stop, withdraw_stop
from support import eventually, needs
from support.budget_contract import CALL, BudgetContract
from support.builders.redis import PRESSED, hang, until_stopped
from support.drivers import Call, Model, installed
from support.redis_server import BINARY, PASSWORD, Cluster, Migration

pytestmark = pytest.mark.skipif(not hasattr(RedisCluster, "pubsub"), reason="needs redis-py 8")
_serial = itertools.count()
# Of the synchronous entry points, only LangChain's can use a client that belongs to another event loop.
CASES = [
    pytest.param(kind, mode, id=f"{kind.__name__}-{mode}")
    for kind in installed()
    for mode in kind.modes
    if mode != "sync" or kind.__module__.endswith("langchain")
]


@pytest.fixture(scope="module")
def cluster():
    if not BINARY:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs redis-server: run `make redis`")
    with Cluster() as running:
        yield running


@pytest.fixture
async def connect(cluster, caplog):
    caplog.set_level("DEBUG")
    clients = []

    def connected(**options):
        clients.append(RedisCluster.from_url(cluster.url, **options))
        return clients[-1]

    yield connected
    await eventually(lambda: len(asyncio.all_tasks()) == 1)
    for client in clients:
        await client.aclose()
    assert PASSWORD not in "".join(record.getMessage() for record in caplog.get_records("call"))


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def names(cluster):
    """One on each node, in a slot that no other test has."""
    taken = vars(cluster).setdefault("taken", set())

    def name_on(index):
        while True:
            slot = key_slot((name := f"name-{next(_serial)}").encode())
            if slot not in taken and 16384 * index // 3 <= slot < 16384 * (index + 1) // 3:
                taken.add(slot)
                return name

    return [name_on(index) for index in range(3)]


async def hanging(cluster, client, names, **options):
    started, options = [], {"timeout": 30, **options}
    runs = [asyncio.ensure_future(hang(RedisExternalTermination(client, name, **options), started)) for name in names]
    await eventually(
        lambda: len(started) == len(runs) and any(node.ask("PUBSUB", "CHANNELS") for node in cluster.nodes)
    )
    return runs


@contextlib.contextmanager
def down(cluster, node, outage):
    getattr(node, outage)()
    try:
        yield
    finally:
        node.start() if outage == "kill" else node.thaw()
        cluster.wait_until_whole()


class TestOnACluster(BudgetContract):
    @pytest.fixture
    def make(self, client, names):
        return partial(RedisBudget, client, names[1], timeout=30)


@pytest.mark.slow_rows
@pytest.mark.parametrize(
    "options", [{}, {"protocol": 2, "decode_responses": True}, {"protocol": 3, "max_connections": 3}], ids=str
)
async def test_a_crowd_with_a_name_on_each_node(cluster, connect, names, options):
    client = connect(**options)
    budgets = [RedisBudget(client, name, 10**9, period="month", timeout=30) for name in names]
    await asyncio.gather(*(sw.BudgetTermination(budget)([CALL]) for budget in budgets * 200))
    for node, name in zip(cluster.nodes, names, strict=True):
        assert node.ask("HGET", f"stopwhen:v1:budget:{{{name}}}:month@UTC:spent", "tokens") == "20000"
    runs = await hanging(cluster, client, names * 50)
    for name in names:
        await request_stop(client, name, timeout=30)
    assert await asyncio.gather(*runs) == [PRESSED] * 150


@pytest.mark.parametrize("heard_by", ["the subscription", "the poll"])
async def test_a_request_from_another_client_stops_only_its_name(cluster, connect, names, monkeypatch, heard_by):
    if heard_by == "the poll":
        monkeypatch.setattr("stopwhen.integrations.redis._button.channel", lambda link: "elsewhere")
    else:
        monkeypatch.setattr("stopwhen.integrations.redis._listener._HEARTBEAT_SECONDS", 3600)
    client, other = connect(), connect()
    runs = await hanging(cluster, client, names)
    for index, name in enumerate(names):
        await request_stop(other, name, timeout=30)
        assert await runs[index] == PRESSED and sum(run.done() for run in runs) == index + 1
    await request_stop(other, names[0], only_if_running=True)
    await request_stop(other, names[1])
    await withdraw_stop(other, names[1])
    assert [await RedisExternalTermination(client, name)([]) for name in names] == [None] * 3


async def test_holds_on_each_node(cluster, connect, names):
    need = Need(input=100, least=1, most=500)
    for node, name in zip(cluster.nodes, names, strict=True):
        one, other = (RedisBudget(connect(), name, 1000, timeout=30) for _ in range(2))
        hold, key = await one._reserve(need, is_patient=True), f"stopwhen:v1:budget:{{{name}}}:0:holds"
        assert node.ask("HLEN", key) == 1 and await other._reserve(need, is_patient=True) is None
        receipt = one._charge(450, Decimal(0))
        hold.release()
        await eventually(lambda node=node, key=key: all("wait:" in field for field in node.ask("HKEYS", key)))
        hold = await other._reserve(need, is_patient=True)
        assert hold.output == (await receipt).tokens == 450
        hold.release()
        await other._settle()
        assert not node.ask("EXISTS", key)


async def test_a_budget_waits_out_the_migration_of_its_slot(cluster, client, names):
    budget, neighbour = (RedisBudget(client, name, 1000, timeout=30) for name in names[:2])
    await budget.charge(tokens=1)
    migration = Migration(cluster, names[0], *cluster.nodes[:2])
    charges = []
    for node, step in zip(cluster.nodes, (migration.move_keys, migration.finish), strict=False):
        node.ask("CONFIG", "RESETSTAT")
        charges.append(asyncio.ensure_future(budget.charge(tokens=10)))
        await eventually(lambda node=node: "errorstat_TRYAGAIN" in node.ask("INFO", "errorstats"))
        await neighbour.charge(tokens=1)
        assert not any(charge.done() for charge in charges)
        step()
    await asyncio.gather(*charges)
    assert (await budget.status()).tokens == 21
    assert cluster.nodes[1].ask("HGET", f"stopwhen:v1:budget:{{{names[0]}}}:0:spent", "tokens") == "21"


async def test_a_migration_that_never_ends_is_an_outage_and_loses_no_charge(cluster, client, names):
    await RedisBudget(client, names[0], 1000, timeout=30).charge(tokens=1)
    budget, migration = (
        RedisBudget(client, names[0], 1000, timeout=0.5),
        Migration(cluster, names[0], *cluster.nodes[:2]),
    )
    assert "Redis is unavailable" in await sw.BudgetTermination(budget).check([CALL])
    migration.finish()
    await eventually(lambda: budget.unwritten == (0, 0))
    assert (await RedisBudget(client, names[0], 1000, timeout=30).status()).tokens == 101


async def test_a_button_works_at_every_step_of_a_migration(cluster, connect, names):
    client, other, name = connect(), connect(), names[0]

    async def press():
        (run,) = await hanging(cluster, client, [name])
        await request_stop(other, name, timeout=30)
        assert await run == PRESSED

    await press()
    cluster.nodes[0].ask("CONFIG", "RESETSTAT")
    migration = Migration(cluster, name, cluster.nodes[0], cluster.nodes[2])
    for step in (migration.move_keys, migration.finish):
        await press()
        step()
    await press()
    errors = cluster.nodes[0].ask("INFO", "errorstats")
    assert "errorstat_ASK" in errors and "errorstat_MOVED" in errors


@pytest.mark.parametrize("outage", ["kill", "freeze"])
async def test_a_node_that_is_down_stops_only_its_own_names(cluster, connect, names, outage):
    client, other = connect(), connect()
    await other.initialize()
    lost, well = (RedisBudget(client, names[i], 1000, timeout=timeout) for i, timeout in ((2, 1), (0, 30)))
    await well.status()
    runs = await hanging(cluster, client, names[2:], timeout=1) + await hanging(cluster, client, names[:1])
    with down(cluster, cluster.nodes[2], outage):
        check = asyncio.ensure_future(sw.BudgetTermination(lost).check([CALL]))
        assert await sw.BudgetTermination(well)([CALL]) is None
        for reason in (await check, await runs[0]):
            assert "could not be checked: Redis is unavailable" in reason and PASSWORD not in reason
        assert lost.unwritten == (100, 0) and not runs[1].done()
        await request_stop(other, names[0], timeout=30)
        assert await runs[1] == PRESSED
    await eventually(lambda: lost.unwritten == (0, 0))
    assert (await RedisBudget(other, names[2], 1, timeout=30).status()).tokens == 100


async def test_a_hung_node_holds_up_no_button(cluster, client, names):
    budget, button = RedisBudget(client, names[1], 1000, timeout=3600), sw.ExternalTermination()
    with contextlib.ExitStack() as outage:
        policy = sw.BudgetTermination(budget) | RedisExternalTermination(client, names[1], timeout=3600) | button
        async with sw.Run(policy, "go") as run:
            outage.enter_context(down(cluster, cluster.nodes[1], "freeze"))
            asyncio.get_running_loop().call_later(0.05, button.set)
            await run.add_response("hi", usage=CALL.models_usage)
        assert run.last_stop.reason == PRESSED and budget.unwritten == (100, 0)
    assert (await budget.status()).tokens == 100


async def test_a_cluster_that_refuses_everything_is_waited_for(cluster, client, names):
    budget, node = RedisBudget(client, names[0], 1000, timeout=0.5), cluster.nodes[0]
    await client.initialize()
    node.ask("CONFIG", "SET", "cluster-require-full-coverage", "yes")
    node.ask("CLUSTER", "DELSLOTS", 0)
    try:
        await eventually(lambda: "cluster_state:fail" in node.ask("CLUSTER", "INFO"))
        assert "Redis is unavailable" in await sw.BudgetTermination(budget).check([CALL])
        patient = asyncio.ensure_future(RedisBudget(client, names[0], 1000, timeout=60).charge(tokens=1))
        await asyncio.sleep(0.1)
    finally:
        node.ask("CLUSTER", "ADDSLOTS", 0)
        node.ask("CONFIG", "SET", "cluster-require-full-coverage", "no")
        cluster.wait_until_whole()
    await patient
    await eventually(lambda: budget.unwritten == (0, 0))
    assert (await budget.status()).tokens == 101


@pytest.mark.parametrize("outage", ["kill", "freeze"])
async def test_a_charge_follows_a_failover(cluster, outage):
    with Cluster() as own:
        primary = own.nodes[2]
        replica = own.add_replica(primary)
        async with RedisCluster.from_url(own.url, socket_timeout=None) as client:
            budget = RedisBudget(client, "a", 1000, timeout=1)
            await RedisBudget(client, "a", 1000, timeout=30).charge(tokens=1)
            await eventually(lambda: replica.ask("DBSIZE") == 2)
            getattr(primary, outage)()
            assert "unavailable" in await sw.BudgetTermination(budget).check([CALL])
            replica.ask("CLUSTER", "FAILOVER", "TAKEOVER")
            await eventually(lambda: budget.unwritten == (0, 0) and len(asyncio.all_tasks()) == 1)
            assert replica.ask("HGET", "stopwhen:v1:budget:{a}:0:spent", "tokens") == "101"


async def test_no_password_is_shown_and_a_config_loads(cluster, client, connect):
    policy = sw.BudgetTermination(RedisBudget(client, "acme", 5)) | RedisExternalTermination(client, "job")
    with loading_with(client):
        assert repr(sw.TerminationCondition.load_component(policy.dump_component())) == repr(policy)
    assert PASSWORD not in repr(policy) + policy.dump_component().model_dump_json()
    wrong = RedisCluster("127.0.0.1", cluster.nodes[0].port, password=PASSWORD + "-wrong")
    async with sw.Run(RedisExternalTermination(wrong, "job", timeout=3600)) as run:
        assert run.last_stop.reason.endswith("Redis is unavailable (AuthenticationError)")
    with pytest.raises(ConnectionError) as caught:
        await request_stop(wrong, "job")
    assert PASSWORD not in str(caught.value) and caught.value.__cause__ is None
    await wrong.aclose()


async def test_a_cluster_that_is_down_from_the_start(cluster, client):
    with down(cluster, cluster.nodes[0], "freeze"):
        async with sw.Run(RedisExternalTermination(client, "job", timeout=0.3)) as run:
            assert "Redis is unavailable" in run.last_stop.reason
    assert await RedisExternalTermination(client, "job", timeout=30)([]) is None


async def test_bad_input(client, monkeypatch):
    with pytest.raises(ValueError, match=r"prefix 'a\{\}' would scatter"):
        RedisBudget(client, "acme", 1, prefix="a{}")
    monkeypatch.delattr(RedisCluster, "pubsub")
    with pytest.raises(TypeError, match=r"needs redis-py 8\.0 or later"):
        RedisExternalTermination(client, "job")


@needs("openai")
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("form", ["with", "async with"])
async def test_in_a_block_on_a_client_that_the_program_uses_too(client, names, form, mode):
    from support.sdks import connected
    from support.server import Reply, Server

    budget = RedisBudget(client, names[0], 10**6, timeout=30)
    await budget.charge(tokens=1)
    policy = RedisExternalTermination(client, names[1], timeout=30) | sw.BudgetTermination(budget)
    with Server("Fine.", Reply("Slow.", hang_after=0)) as server:
        async with connected("chat", mode, server) as sdk:

            async def press():
                await eventually(server.hanging.is_set)
                await request_stop(client, names[1], only_if_running=True, timeout=30)

            assert (await asyncio.gather(until_stopped(form, policy, sdk), press()))[0] == PRESSED
    assert server.calls == 2 and (await budget.status()).tokens > 101


def ping() -> str:
    """Answer at once."""
    return "pong"


@pytest.mark.parametrize(("kind", "mode"), CASES)
async def test_in_every_integration(client, names, kind, mode):
    await client.initialize()
    policy = sw.BudgetTermination(RedisBudget(client, names[0], 200, timeout=30))
    model = Model(Call("ping"))
    with sw.RunHandle() as handle:
        await kind(policy | RedisExternalTermination(client, names[2], timeout=30), model, [ping]).run("go", mode)
    assert handle.last_stop.reason.endswith("spent: 200 of 200 tokens") and len(model.requests) == 2


async def test_a_twin_has_the_clients_settings_and_closes_with_it(cluster, names):
    remapped = []

    def remap(address):
        remapped.append(address)
        return address

    def twin_is_connected():
        return any("name=twin" in node.ask("CLIENT", "LIST") for node in cluster.nodes)

    client = RedisCluster.from_url(cluster.url, client_name="twin", address_remap=remap)
    on_shared_loop(RedisBudget(client, names[2], 1, timeout=30).status())
    assert remapped and twin_is_connected()
    gone = weakref.ref(client)
    del client
    await eventually(lambda: gc.collect() >= 0 and gone() is None)
    await eventually(lambda: not twin_is_connected())
