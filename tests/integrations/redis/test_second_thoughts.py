"""Requests that are only for the runs going on, and requests that are withdrawn."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisExternalTermination, request_stop, withdraw_stop
from support import eventually, needs_autogen_07
from support.builders.redis import PRESSED, hang, hanging

KEY = "stopwhen:v1:stop:{job}"


async def click(client):
    await request_stop(client, "job", only_if_running=True)


async def may_run(client):
    async with sw.Run(RedisExternalTermination(client, "job", timeout=30), "go") as run:
        return await run.may_continue() and await run.may_continue()


async def test_a_double_click_stops_the_runs_going_on_and_no_later_one(client):
    for _ in range(3):
        runs = await hanging(client, *[RedisExternalTermination(client, "job", timeout=30)] * 2)
        await asyncio.sleep(0.05)  # a run younger than a round trip may be spared
        await click(client)
        assert await asyncio.gather(*runs) == [PRESSED] * 2
        await click(client)
        assert await may_run(client)


@pytest.mark.parametrize("delay", [0, 0.02])
async def test_a_run_that_starts_right_after_it_is_spared(client, relay, far_client, delay):
    relay.delay = delay
    for _ in range(5 if delay else 200):
        await click(client)
        assert await may_run(far_client)


async def test_it_reaches_a_run_whose_first_check_is_still_on_its_way(client, relay, far_client):
    relay.asking.clear()
    run = asyncio.ensure_future(hang(RedisExternalTermination(far_client, "job", timeout=60), []))
    await asyncio.sleep(1)
    await click(client)
    relay.asking.set()
    assert await run == PRESSED


async def test_it_leaves_a_waiting_request_waiting_and_gives_way_to_one(client):
    for order in ((False, True), (True, False)):
        for only_if_running in order:
            await request_stop(client, "job", only_if_running=only_if_running)
        assert [await may_run(client), await may_run(client)] == [False, True]


async def test_it_is_stored_as_a_request_that_was_honoured(client):
    """Format v1, so that workers of every release pass it over in a later run."""
    await click(client)
    stored = await client.hgetall(KEY)
    assert stored.pop(b"request") and stored == {b"life_ms": b"86400000", b"waits_ms": b"0", b"honoured_by": b"nobody"}
    assert 0 < await client.ttl(KEY) <= 86400


async def test_a_withdrawn_request_stops_no_run_that_has_not_seen_it(client):
    await withdraw_stop(client, "job")
    seen, unseen = (RedisExternalTermination(client, "job") for _ in range(2))
    assert await unseen([]) is None
    await request_stop(client, "job")
    await request_stop(client, "job", prefix="other")
    assert await seen([])
    await withdraw_stop(client, "job")
    assert seen.terminated and await unseen([]) is None and await may_run(client)
    assert await client.keys() == [b"other:v1:stop:{job}"]
    await click(client)
    assert await unseen([])


async def test_a_late_withdrawal_leaves_a_newer_request(client, relay, far_client):
    await withdraw_stop(far_client, "job")
    await request_stop(client, "job")
    relay.answering.clear()
    await client.config_resetstat()
    withdrawal = asyncio.ensure_future(withdraw_stop(far_client, "job", timeout=60))

    async def has_looked():
        return "cmdstat_hget" in await client.info("commandstats")

    await eventually(has_looked)
    await request_stop(client, "job")
    relay.answering.set()
    await withdrawal
    assert not await may_run(client)


@needs_autogen_07
@pytest.mark.parametrize("supervised", [False, True])
async def test_in_a_team(client, supervised):
    from support.scripted import agent, build_team

    clicks = [1]

    async def click_in_the_first_run(messages):
        if messages and messages[-1].source == "a" and clicks:
            clicks.clear()
            await click(client)
        return False

    policy = sw.FunctionalTermination(click_in_the_first_run) | RedisExternalTermination(client, "job", timeout=30)
    team = build_team("round_robin", [agent("a", "more")], policy | sw.MaxMessageTermination(5))
    team = sw.supervise(team) if supervised else team
    assert (await team.run(task="go")).stop_reason == PRESSED
    for task in ("again", None):
        await click(client)
        assert (await team.run(task=task)).stop_reason.startswith("Maximum")
    await request_stop(client, "job")
    await withdraw_stop(client, "job")
    assert (await team.run(task="again")).stop_reason.startswith("Maximum")


async def test_bad_input_and_an_outage(server, client):
    with pytest.raises(TypeError, match="only_if_running must be a bool, got 'no'"):
        await request_stop(client, "job", only_if_running="no")
    with pytest.raises(ValueError, match="name must not be empty"):
        await withdraw_stop(client, "")
    server.kill()
    with pytest.raises(ConnectionError, match="unavailable"):
        await withdraw_stop(client, "job", timeout=0.05)


@needs_autogen_07
@pytest.mark.parametrize("supervised", [False, True])
async def test_after_a_failed_run_a_plain_team_needs_a_reset(client, supervised):
    from support.scripted import agent, build_team

    failures = [1]

    def fail_once(messages):
        return bool(messages and messages[-1].source == "a" and failures and failures.pop() / 0)

    policy = RedisExternalTermination(client, "job", timeout=30) | sw.FunctionalTermination(fail_once)
    policy |= sw.MaxMessageTermination(5)
    team = build_team("round_robin", [agent("a", "more")], policy)
    team = sw.supervise(team) if supervised else team
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        await team.run(task="go")
    if not supervised:
        await policy.reset()
    await click(client)
    assert (await team.run(task="again")).stop_reason.startswith("Maximum")
