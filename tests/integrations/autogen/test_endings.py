import asyncio
import json
import os
import pathlib
import subprocess
import sys

import pytest
from autogen_agentchat import conditions as theirs
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import TaskResult, Team
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.ui import Console
from autogen_core import CancellationToken, SingleThreadedAgentRuntime

import stopwhen as sw
from stopwhen.messages import StopMessage
from support import eventually
from support.agents import Custom, HangsOnce, diamond, run_until, speakers
from support.custom import STYLES
from support.scripted import TEAM_TYPES, Call, Scripted, agent, build_team, manager_script


def three_messages(first, kind):
    limit = sw.MaxMessageTermination(3)
    return sw.supervise(build_team(kind, [first, agent("b")], limit)), limit


async def assert_runs_normally(team):
    result = await team.run(task="again")
    assert result.stop_reason == "Maximum number of messages 3 reached, current message count: 3"


@pytest.mark.parametrize("kind", TEAM_TYPES)
async def test_an_agents_error_reaches_the_caller(kind):
    team, _ = three_messages(agent("a", KeyError("boom"), "ok"), kind)
    with pytest.raises(RuntimeError, match="KeyError: 'boom'") as caught:
        await team.run(task="go")
    assert isinstance(caught.value.__cause__, KeyError) and team.last_stop is None
    await assert_runs_normally(team)


@pytest.mark.parametrize("kind", ["selector", "magentic"])
@pytest.mark.parametrize("calls_before", [0, 1, 3])
async def test_a_managers_error_reaches_the_caller(kind, calls_before):
    script = manager_script(kind, ["a", "b"])
    manager = Scripted(*[script] * calls_before, OSError("boom"), script)
    team = sw.supervise(build_team(kind, [agent("a"), agent("b")], sw.MaxMessageTermination(5), manager=manager))
    with pytest.raises((OSError, RuntimeError), match="boom"):
        await team.run(task="go")
    assert (await team.run(task="again")).stop_reason.endswith("current message count: 5")


@pytest.mark.parametrize("mid_turn", [False, True])
async def test_a_conditions_error_reaches_the_caller(mid_turn):
    class Faulty(sw.TerminationCondition):
        failed = False

        def check(self, messages):
            if not self.failed and any(message.source == "a" for message in messages):
                self.failed = True
                raise OSError("boom")

    Faulty.mid_turn = mid_turn
    team = sw.supervise(build_team("round_robin", [agent("a")], Faulty() | sw.MaxMessageTermination(3)))
    with pytest.raises(RuntimeError, match="boom"):
        await team.run(task="go")
    await assert_runs_normally(team)


@pytest.mark.parametrize("kind", TEAM_TYPES)
@pytest.mark.parametrize("how", ["token", "task", "aclose", "break"])
async def test_leaving_during_a_tool_call(kind, how):
    hang, token = HangsOnce(), CancellationToken()
    team, _ = three_messages(agent("a", Call("slow"), tools=[hang.tool()]), kind)
    if how == "token":
        with pytest.raises(asyncio.CancelledError):
            await run_until(team, hang.hanging, token.cancel, cancellation_token=token)
    elif how == "task":
        run = asyncio.ensure_future(team.run(task="go"))
        await hang.hanging.wait()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
    elif how == "aclose":
        stream = team.run_stream(task="go")
        await anext(stream)
        await hang.hanging.wait()
        await stream.aclose()
    else:
        async for _ in team.run_stream(task="go"):
            await hang.hanging.wait()
            break
    assert hang.cancelled or how == "break"
    await assert_runs_normally(team)


async def test_a_cut_graph_resumes_the_work_that_is_left_from_saved_state():
    hang, button, inputs = HangsOnce(), sw.ExternalTermination(), []

    async def slow(messages):
        inputs.append([message.source for message in messages])
        await asyncio.sleep(0.005)
        return await hang.wait()

    def build():
        return sw.supervise(diamond(agent("a"), Custom("b", slow), agent("c"), agent("d"), button))

    team = build()
    assert speakers(await run_until(team, hang.hanging, button.set)) == ["user", "a", "c"]
    restored = build()
    await restored.load_state(json.loads(json.dumps(await team.save_state())))
    for resumed in (team, restored):
        result = await resumed.run()
        assert (speakers(result), result.stop_reason) == (["b", "d"], "Digraph execution is complete")
        assert inputs[-1] == ["user", "a", "c"] and resumed.last_stop is None


async def test_an_error_in_one_branch_cuts_the_other():
    hang = HangsOnce()

    async def fail(messages):
        await hang.hanging.wait()
        raise OSError("boom")

    team = sw.supervise(diamond(agent("a"), agent("b", hang.wait), agent("c", fail, "ok"), agent("d"), None))
    with pytest.raises(RuntimeError, match="boom"):
        await team.run(task="go")
    assert sorted(speakers(await team.run())) == ["b", "c", "d"]


async def test_teams_that_share_a_policy_or_a_part_of_one_are_judged_apart():
    hang, button = HangsOnce(), sw.ExternalTermination()
    policy = button | sw.MaxMessageTermination(3)
    first = sw.supervise(build_team("round_robin", [agent("a", hang.wait)], policy))
    run = asyncio.ensure_future(first.run(task="go"))
    await hang.hanging.wait()
    with pytest.raises((RuntimeError, ValueError), match="already running"):
        await first.run(task="go")
    for shared, messages in ((policy, 3), (button | sw.MaxMessageTermination(2), 2)):
        team = build_team("round_robin", [agent("a")], shared)
        assert len((await team.run(task="go")).messages) == messages
        assert len((await sw.supervise(team).run(task="go")).messages) == messages
    with pytest.raises(RuntimeError, match=r"fresh\(\)"):
        await policy([])
    await assert_runs_normally(sw.supervise(build_team("round_robin", [agent("a")], policy.fresh())))
    button.set()
    assert (await run).stop_reason == "External termination requested"


async def test_it_is_used_like_the_team_that_went_in(capsys):
    plain = build_team("round_robin", [agent("a", "hello")], sw.MaxMessageTermination(9), max_turns=2)
    team = sw.supervise(plain)
    assert isinstance(team, Team) and team.name == plain.name and sw.supervise(team) is team
    result = await Console(team.run_stream(task="go", output_task_messages=False))
    assert isinstance(result, TaskResult) and "hello" in capsys.readouterr().out
    assert (speakers(result), result.stop_reason) == (["a", "a"], "Maximum number of turns 2 reached.")
    await team.reset()
    assert len((await plain.run(task="go")).messages) == 3
    with pytest.raises(ValueError, match="Task list cannot be empty"):
        await team.run(task=[])
    assert len((await team.run(task="go")).messages) == 3


@pytest.mark.parametrize("style", STYLES)
async def test_every_subclass_style(style):
    for policy in (style(), theirs.MaxMessageTermination(1) & style()):
        team = sw.supervise(build_team("round_robin", [agent("a"), agent("b", "stop")], policy))
        for _ in range(2):
            assert (await team.run(task="go")).stop_reason.endswith("saw stop") and policy in team.last_stop


async def test_a_limit_of_zero_ends_as_in_a_plain_team():
    team = sw.supervise(build_team("round_robin", [agent("a")], sw.MaxMessageTermination(0)))
    assert (await team.run(task="go")).stop_reason == "The group chat has already terminated."


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("ended", [False, True])
async def test_a_cancelled_stream_ends_at_once(supervised, ended):
    sent, token, hang = asyncio.Event(), CancellationToken(), HangsOnce()

    class Wordy(Scripted):
        async def create_stream(self, messages, **options):
            for _ in range(50):
                yield "word"
            sent.set()
            yield await self.create(messages)

    worker = AssistantAgent("a", Wordy("done" if ended or not supervised else hang.wait), model_client_stream=True)
    team = RoundRobinGroupChat([worker], max_turns=1)
    stream = (sw.supervise(team) if supervised else team).run_stream(task="go", cancellation_token=token)
    await anext(stream)
    await sent.wait()
    if ended:
        await eventually(lambda: len(asyncio.all_tasks()) == 1)
    token.cancel()
    with pytest.raises(asyncio.CancelledError):
        await anext(stream)


async def test_a_failing_cancellation_callback_costs_neither_the_result_nor_later_callbacks(caplog):
    hang, button, called = HangsOnce(), sw.ExternalTermination(), []

    async def slow(cancellation_token: CancellationToken) -> str:
        cancellation_token.add_callback(lambda: 1 / 0)
        cancellation_token.add_callback(lambda: called.append(True))
        return await hang.wait()

    team = sw.supervise(build_team("round_robin", [agent("a", Call("slow"), tools=[slow])], button))
    assert (await run_until(team, hang.hanging, button.set)).stop_reason == "External termination requested"
    assert called and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("during", ["turn", "reset"])
async def test_a_cancel_does_not_wait_for_a_hung_reset(during):
    in_turn, in_reset, token = HangsOnce(), HangsOnce(), CancellationToken()

    class Stuck(sw.TerminationCondition):
        def check(self, messages):
            return None

        async def reset(self):
            await in_reset.wait()

    team = build_team("round_robin", [agent("a", in_turn.wait if during == "turn" else "ok")], Stuck(), max_turns=1)
    hanging = (in_turn if during == "turn" else in_reset).hanging
    with pytest.warns(sw.StopwhenWarning, match="did not return in time"), pytest.raises(asyncio.CancelledError):
        await run_until(sw.supervise(team), hanging, token.cancel, cancellation_token=token)


def test_exits_leave_as_from_a_plain_team():
    script = pathlib.Path(__file__).with_name("exits.py")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, check=True)
    outcomes = json.loads(output.stdout)
    assert outcomes["supervised"] == outcomes["plain"] == outcomes["under asyncio.run"]
    assert len(outcomes["plain"]) == 12
    assert all(outcome.split()[0] == case.split()[0] for case, outcome in outcomes["plain"].items())


def test_what_cannot_be_supervised_is_refused_at_once():
    with pytest.raises(TypeError, match="To supervise one agent"):
        sw.supervise(agent("a"))
    on_own_runtime = RoundRobinGroupChat([agent("a")], runtime=SingleThreadedAgentRuntime())
    for team in (on_own_runtime, RoundRobinGroupChat([on_own_runtime])):
        with pytest.raises(ValueError, match="Leave out `runtime=`"):
            sw.supervise(team)


def test_autogens_own_timeout_cannot_act_in_mid_turn_and_says_so():
    with pytest.warns(sw.StopwhenWarning, match="Import TimeoutTermination from stopwhen"):
        sw.supervise(build_team("round_robin", [agent("a")], theirs.TimeoutTermination(5)))


async def test_autogens_event_log_still_gets_every_message(caplog):
    hang, button = HangsOnce(), sw.ExternalTermination()
    team = sw.supervise(build_team("round_robin", [agent("a", "logged"), agent("b", hang.wait)], button))
    with caplog.at_level("INFO", "autogen_core.events"):
        assert speakers(await run_until(team, hang.hanging, button.set)) == ["user", "a"]
    assert any("output_topic" in line and "logged" in line for line in caplog.messages)


async def test_handoffs_and_stop_messages():
    swarm = build_team(
        "swarm", [agent("a", Call("transfer_to_user"), handoffs=["user"])], sw.HandoffTermination("user")
    )
    assert (await sw.supervise(swarm).run(task="go")).stop_reason == "Handoff to user from a detected."

    async def give_up(messages):
        return StopMessage(content="enough", source="a")

    team = sw.supervise(build_team("round_robin", [Custom("a", give_up)], sw.StopMessageTermination()))
    assert (await team.run(task="go")).stop_reason == "Stop message received"
