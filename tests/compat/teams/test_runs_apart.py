"""Each run of a plain AutoGen team has its own state, whatever became of the others."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from autogen_agentchat import conditions as autogen
from autogen_core import CancellationToken

import stopwhen as sw
from support import AUTOGEN_07, needs_autogen_07
from support.custom import STYLES
from support.scripted import TEAM_TYPES, Call, agent, build_team

# AutoGen 0.4.5 reads deprecated pydantic attributes.
pytestmark = [] if AUTOGEN_07 else [pytest.mark.filterwarnings("ignore::DeprecationWarning")]
KINDS = [pytest.param(kind, marks=[needs_autogen_07] if kind == "graph" else []) for kind in TEAM_TYPES]
PRESSED = "External termination requested"


def one_agent(policy, *steps, **options):
    return build_team("round_robin", [agent("a", *steps)], policy, **options)


async def slowly(messages):
    await asyncio.sleep(0.001)
    return "ok"


def approved_and_signed():
    return (sw.TextMentionTermination("APPROVE") & sw.TextMentionTermination("SIGNED")) | sw.MaxMessageTermination(6)


@needs_autogen_07  # an earlier team does not end at an agent's error
@pytest.mark.parametrize("kind", KINDS)
async def test_an_approval_in_a_run_that_failed_approves_nothing_later(kind):
    policy = approved_and_signed()
    with pytest.raises(Exception, match="down"):
        await build_team(kind, [agent("a", OSError("down")), agent("b")], policy).run(task="APPROVE")
    team = build_team(kind, [agent(name, "SIGNED") for name in "ab"], policy)
    assert (await team.run(task="Again.")).stop_reason.startswith("Maximum number of messages 6")


@pytest.mark.parametrize("same_team", [True, False])
async def test_an_approval_in_a_run_that_was_cancelled_approves_nothing_later(same_team):
    token, policy = CancellationToken(), approved_and_signed()

    async def cancel(messages):
        token.cancel()
        return "Hm."

    team = one_agent(policy, cancel, "SIGNED")
    with contextlib.suppress(asyncio.CancelledError):
        await team.run(task="APPROVE", cancellation_token=token)
    team = team if same_team else one_agent(policy, "SIGNED")
    assert (await team.run(task="Again.")).stop_reason.startswith("Maximum number of messages 6")


@needs_autogen_07
async def test_our_part_of_autogens_composite_starts_clean():
    policy = autogen.TextMentionTermination("never") | sw.MaxMessageTermination(3)
    with pytest.raises(Exception, match="down"):
        await one_agent(policy, "ok", OSError("down")).run(task="go")
    assert len((await one_agent(policy).run(task="go")).messages) == 3


async def test_teams_that_run_at_once_on_one_policy_or_one_leaf_are_judged_apart():
    limit = sw.MaxMessageTermination(5)
    policy = limit | sw.TextMentionTermination("never")
    teams = [one_agent(shared, slowly) for shared in (policy, policy, limit, limit | sw.TimeoutTermination(99))]
    for _ in range(2):
        results = await asyncio.gather(*(team.run(task="go") for team in teams))
        assert [len(result.messages) for result in results] == [5] * 4


@pytest.mark.parametrize("style", STYLES)
async def test_so_are_those_under_a_custom_condition(style):
    policy = style() | sw.MaxMessageTermination(9)
    teams = [one_agent(policy, *[slowly] * turns, "stop") for turns in (1, 3)]
    assert [len(result.messages) for result in await asyncio.gather(*(t.run(task="go") for t in teams))] == [3, 5]


def test_so_are_teams_in_threads():
    policy = sw.MaxMessageTermination(8) | sw.TextMentionTermination("never")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: asyncio.run(one_agent(policy, slowly).run(task="go")), range(8))
    assert [len(result.messages) for result in results] == [8] * 8


async def test_the_users_own_object_runs_and_an_idle_teams_reset_leaves_it_alone():
    limit, seen = sw.MaxMessageTermination(4), []
    idle = one_agent(limit)
    await idle.run(task="first")  # AutoGen 0.4 resets only a team that has run

    async def step(messages):
        await asyncio.create_task(idle.reset())
        seen.append(limit.progress().used)
        return "ok"

    await one_agent(limit, step, max_turns=9).run(task="go")
    assert seen == [1, 2, 3]


async def test_last_stop_is_none_after_a_run_that_something_else_ended():
    approved = sw.TextMentionTermination("APPROVE")
    policy = approved | sw.MaxMessageTermination(9)
    team = one_agent(policy, "APPROVE", "No.", max_turns=2)
    await team.run(task="go")
    assert approved in policy.last_stop
    await team.run(task="go")
    assert policy.last_stop is None and approved.last_stop is None


def test_last_stop_follows_runs_in_event_loops_of_their_own():
    policy = sw.RegexTermination(r"draft \d")
    for draft in ("draft 1", "draft 2"):
        asyncio.run(one_agent(policy, draft).run(task="go"))
    assert policy.last_stop[policy].observed == "draft 2"


async def test_last_stop_raises_and_names_the_handle_where_it_cannot_tell_whose_run_is_meant():
    policy = sw.RegexTermination(r"secret \d")
    await asyncio.gather(*(one_agent(policy, slowly, f"secret {number}").run(task="go") for number in (1, 2)))
    with pytest.raises(RuntimeError, match="RunHandle"):
        _ = policy.last_stop


async def test_a_button_that_a_tool_presses_stops_that_team_alone():
    button = sw.ExternalTermination()
    policy = button | sw.MaxMessageTermination(9)

    async def give_up() -> str:
        button.set()
        return "pressed"

    presser = build_team("round_robin", [agent("a", Call("give_up"), tools=[give_up])], policy)
    other, mine = await asyncio.gather(one_agent(policy, slowly).run(task="go"), presser.run(task="go"))
    assert mine.stop_reason == PRESSED and len(other.messages) == 9


async def test_a_press_from_outside_stops_every_team_in_progress_and_an_idle_teams_next_run(monkeypatch):
    button = sw.ExternalTermination()
    teams = [one_agent(button, slowly) for _ in range(3)]
    runs = asyncio.gather(*(team.run(task="go") for team in teams))
    await asyncio.sleep(0.02)
    button.set()
    assert [result.stop_reason for result in await runs] == [PRESSED] * 3
    with monkeypatch.context() as long_ago:
        long_ago.setattr("stopwhen.conditions._external.monotonic", lambda: -1e9)
        button.set()
    assert len((await teams[0].run(task="go")).messages) == 1


async def test_a_handle_stops_its_own_team_at_the_next_check_and_has_each_record():
    policy, handle = sw.MaxMessageTermination(6), sw.RunHandle()

    async def press(messages):
        assert handle.progress().used == 1
        handle.stop()
        return "kept"

    async def request(own, *steps):
        with own:
            return await one_agent(policy, *steps).run(task="go")

    mine, other = await asyncio.gather(request(handle, press), request(others := sw.RunHandle(), slowly))
    assert (mine.stop_reason, mine.messages[-1].content, handle.last_stop.reason) == (PRESSED, "kept", PRESSED)
    assert len(other.messages) == 6 and policy in others.last_stop and others.stops == [others.last_stop]


@needs_autogen_07
@pytest.mark.parametrize("kind", ["round_robin", "selector", "swarm"])
async def test_a_team_goes_on_after_its_own_run_has_failed(kind):
    team = build_team(kind, [agent("a", OSError("down"), "ok"), agent("b")], sw.MaxMessageTermination(5))
    with pytest.raises(Exception, match="down"):
        await team.run(task="go")
    assert len((await team.run(task="go")).messages) == 5


async def test_a_handle_has_the_stop_of_our_condition_in_autogens_or():
    limit = sw.MaxMessageTermination(2)
    with sw.RunHandle() as handle:
        await one_agent(autogen.TextMentionTermination("never") | sw.TimeoutTermination(99) | limit).run(task="go")
    assert limit in handle.last_stop
