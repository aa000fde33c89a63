import asyncio

import pytest

import stopwhen as sw
from stopwhen.integrations.redis import RedisExternalTermination, request_stop
from support import eventually, needs_autogen_07
from support.builders.redis import PRESSED, hanging


@needs_autogen_07
async def test_another_process_cuts_a_supervised_turn(server, client):
    from support.scripted import HANG, agent, build_team

    stuck = agent("a", HANG, "done")
    policy = RedisExternalTermination(client, "job", timeout=30) | sw.TextMentionTermination("done")
    team = sw.supervise(build_team("round_robin", [stuck], policy))
    run = asyncio.ensure_future(team.run(task="go"))
    await stuck._model_client.hanging.wait()
    await server.in_another_process('await request_stop(client, "job")')
    assert (await run).stop_reason == PRESSED
    assert (await team.run()).stop_reason == "Text 'done' mentioned"


async def test_a_request_waits_for_the_next_run_and_is_honoured_once(client):
    button = RedisExternalTermination(client, "job")
    for _ in range(2):
        await request_stop(client, "job")
        assert await button.check([]) == PRESSED
        await button.reset()
        assert await button([]) is None and await button.fresh()([]) is None


async def test_a_request_stops_every_run_that_was_going_on(client):
    buttons = [RedisExternalTermination(client, name) for name in ("job", "job", "jo*")]
    assert [await button([]) for button in buttons] == [None] * 3
    await request_stop(client, "job")
    assert [await button.check([]) for button in buttons] == [PRESSED, PRESSED, None]


async def test_many_waiting_runs_share_a_few_connections(client):
    runs = await hanging(client, *(RedisExternalTermination(client, f"job {i}", timeout=30) for i in range(200)))
    assert len(await client.client_list()) <= 10
    await request_stop(client, "job 7")
    assert await runs[7] == PRESSED and sum(run.done() for run in runs) == 1
    for index in range(200):
        await request_stop(client, f"job {index}")
    assert await asyncio.gather(*runs) == [PRESSED] * 200


@pytest.mark.parametrize("outage", ["restart", "dropped subscription"])
async def test_a_request_during_a_reconnect_is_not_lost(server, client, outage):
    (run,) = await hanging(client, RedisExternalTermination(client, "job", timeout=30))
    if outage == "restart":
        server.kill()
        await asyncio.sleep(0.05)
        server.start()
    else:
        await client.client_kill_filter(_type="pubsub")
    await request_stop(client, "job", timeout=30)
    assert await run == PRESSED


@pytest.mark.parametrize("outage", ["kill", "freeze"])
async def test_an_outage_stops_a_hung_run_and_says_why(server, client, outage):
    (run,) = await hanging(client, RedisExternalTermination(client, "job", timeout=0.5))
    getattr(server, outage)()
    assert (await run).startswith("Stop requests for 'job' could not be checked: Redis is unavailable")
    with pytest.raises(ConnectionError, match="unavailable"):
        await request_stop(client, "job", timeout=0.05)


async def test_a_run_that_goes_on_hears_a_request_after_the_outage(server, client, recwarn):
    (run,) = await hanging(client, RedisExternalTermination(client, "job", timeout=0.5, on_error="continue"))
    server.kill()
    await eventually(lambda: len(recwarn))
    server.start()
    await request_stop(client, "job", timeout=30)
    assert await run == PRESSED
    assert [warning.category for warning in recwarn] == [sw.StopwhenWarning]


async def test_a_request_that_another_run_honoured_first_reaches_a_late_check(client):
    policy = sw.TextMentionTermination("done").then(RedisExternalTermination(client, "job"))
    async with sw.Run(policy, "go") as run:
        await asyncio.sleep(0.05)
        await request_stop(client, "job")
        assert await RedisExternalTermination(client, "job")([])
        await run.add_response("done")
        assert not await run.may_continue()


async def age_the_request(client, seconds):
    (key,) = await client.keys()
    await client.pexpire(key, await client.pttl(key) - seconds * 1000)


@pytest.mark.parametrize(("options", "stops"), [({}, False), ({"expires_in": 300}, True)])
async def test_a_request_waits_two_seconds_for_a_run_unless_it_is_to_cancel_a_queued_job(client, options, stops):
    await request_stop(client, "job", **options)
    await age_the_request(client, 3)
    async with sw.Run(RedisExternalTermination(client, "job"), "go") as run:
        assert await run.may_continue() is not stops


async def test_a_request_that_was_stored_without_a_wait_waits_as_long_as_it_lives(client):
    await client.hset("stopwhen:v1:stop:{job}", mapping={"request": "abc", "life_ms": 300_000})
    await client.pexpire("stopwhen:v1:stop:{job}", 100_000)
    assert await RedisExternalTermination(client, "job").check([]) == PRESSED


@needs_autogen_07
async def test_a_plain_team_sees_a_request_after_a_turn_that_outlasts_its_wait(client):
    from support.scripted import agent, build_team

    async def long_turn(messages):
        await asyncio.sleep(0.02)
        await request_stop(client, "job", expires_in=0.001)
        await asyncio.sleep(0.02)
        return "ok"

    policy = RedisExternalTermination(client, "job") | sw.MaxMessageTermination(3)
    assert (await build_team("round_robin", [agent("a", long_turn)], policy).run()).stop_reason == PRESSED
