import asyncio

import pytest
from redis.asyncio import Redis

import stopwhen as sw
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, request_stop, withdraw_stop
from support import eventually
from support.drivers import MODEL_NAME, Call, Model, installed

CASES = [pytest.param(kind, mode, id=f"{kind.__name__}-{mode}") for kind in installed() for mode in kind.modes]


def ping() -> str:
    """Answer at once."""
    return "pong"


@pytest.fixture
async def own_client(server, kind, mode):
    """A client for the runs alone, because a synchronous entry point uses it on another event loop."""
    client = Redis.from_url(server.url)
    yield client
    writers = [connection._writer for connection in client.connection_pool._available_connections]
    loop = next((writer._loop for writer in writers if writer), asyncio.get_running_loop())
    if loop.is_running():
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(client.aclose(), loop))
    else:
        await asyncio.to_thread(loop.run_until_complete, client.aclose())


@pytest.mark.parametrize(("kind", "mode"), CASES)
async def test_a_budget_spans_runs(client, own_client, kind, mode):
    budget = RedisBudget(own_client, "acme", max_usd=0.3, timeout=30)
    model = Model(Call("ping"), "end", Call("ping"))
    driver = kind(sw.BudgetTermination(budget, MODEL_NAME, prices={MODEL_NAME: (1000, 1000)}), model, [ping])
    for calls, stopped in ((2, False), (3, True), (3, True)):
        with sw.RunHandle() as handle:
            await driver.run("go", mode)
        assert (len(model.requests), handle.last_stop is not None) == (calls, stopped)
    assert (await RedisBudget(client, "acme", 1).status()).tokens == 300


@pytest.mark.parametrize(("kind", "mode"), CASES)
@pytest.mark.parametrize("only_if_running", [False, True])
async def test_a_remote_stop(server, client, own_client, kind, mode, only_if_running):
    async def press_and_hang(request):
        other = Redis.from_url(server.url)
        try:
            await request_stop(other, "job", only_if_running=only_if_running)
        finally:
            await other.aclose()
        await asyncio.sleep(3600 if mode in kind.cuts_model_in else 0)
        return Call("ping")

    model = Model(Call("ping"), press_and_hang, "end")
    driver = kind(RedisExternalTermination(own_client, "job", timeout=30), model, [ping])
    with sw.RunHandle() as handle:
        outcome = await driver.run("go", mode)
        assert handle.last_stop.reason == "External termination requested" and len(model.requests) == 2
        await request_stop(client, "job", only_if_running=only_if_running)
        if not only_if_running:
            await withdraw_stop(client, "job")
        assert "end" in (await driver.run("again", mode, outcome)).texts and handle.last_stop is None


@pytest.mark.parametrize(("kind", "mode"), [case for case in CASES if case.values[1] in case.values[0].cuts_model_in])
async def test_a_hung_server_holds_up_no_button(server, client, own_client, kind, mode):
    budgets, button = [RedisBudget(own_client, name, 1000, timeout=3600) for name in "ab"], sw.ExternalTermination()

    async def freeze(request):
        server.freeze()
        return Call("ping")

    async def press_once_charged():
        await eventually(lambda: budgets[0].unwritten[0])
        button.set()

    policy = button | RedisExternalTermination(own_client, "job", timeout=3600)
    driver = kind(policy | sw.BudgetTermination(budgets[0]) | sw.BudgetTermination(budgets[1]), Model(freeze), [ping])
    with sw.RunHandle() as handle:
        await asyncio.gather(driver.run("go", mode), press_once_charged())
    assert handle.last_stop.reason == "External termination requested"
    assert [budget.unwritten for budget in budgets] == [(100, 0)] * 2
    server.thaw()
    if mode == "sync":  # the client's event loop may run only during a run
        await kind(sw.BudgetTermination(budgets[0]) | sw.BudgetTermination(budgets[1]), Model("end"), []).run(
            "go", mode
        )
    await eventually(lambda: not any(budget.unwritten[0] for budget in budgets) and len(asyncio.all_tasks()) == 1)
    spent = 200 if mode == "sync" else 100
    assert [(await RedisBudget(client, name, 1).status()).tokens for name in "ab"] == [spent] * 2
