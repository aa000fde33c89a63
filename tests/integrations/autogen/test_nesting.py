"""Teams and runs inside each other count each call once."""

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import TeamTool

import stopwhen as sw
from support import say
from support.agents import Custom, speakers, total
from support.scripted import Call, Scripted, agent

WRAPS = {"plain": lambda team: team, "supervised": sw.supervise}


def team_of(member, policy, wrap="supervised", **options):
    return WRAPS[wrap](RoundRobinGroupChat([member], termination_condition=policy, **options))


def worker_on(model, kind):
    """One that is metered at its client, or known only by its messages."""
    calls = {"create": model.create}  # bound before the run, and so never metered

    async def reply(messages):
        await calls["create"]([])
        return say("ok", "worker", tokens=(60, 40))

    if kind == "messages":
        return Custom("worker", reply)
    return AssistantAgent("worker", model, model_client_stream=kind == "stream")


KINDS = ["client", "stream", "messages"]


async def spent(budget):
    return (await budget.status()).tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["participant", "society", "tool"])
@pytest.mark.parametrize("inner", WRAPS)
@pytest.mark.parametrize("outer", WRAPS)
async def test_nested_teams_charge_one_budget_once(outer, inner, place, kind):
    budget, model = sw.Budget(10_000), Scripted()
    boss = Scripted(Call("helper", {"task": "x"}) if place == "tool" else "summary", tokens=(4, 3))
    member = team_of(worker_on(model, kind), sw.BudgetTermination(budget), inner, max_turns=2, name="inner")
    if place == "society":
        member = SocietyOfMindAgent("society", member, boss)
    elif place == "tool":
        member = AssistantAgent("boss", boss, tools=[TeamTool(member, "helper", "")])
    members = [member, agent("z")]  # whose reply, with its usage, is the inner team's second task
    team = WRAPS[outer](RoundRobinGroupChat(members, termination_condition=sw.BudgetTermination(budget), max_turns=3))
    await team.run(task="go")
    assert model.finished == 4
    assert await spent(budget) == 500 + 7 * boss.finished
    if outer == "supervised":
        assert total(team.last_usage) == await spent(budget)


async def test_a_team_that_a_tool_builds_on_the_spot_charges_the_budget_once():
    budget, model = sw.Budget(10_000), Scripted()

    async def delegate() -> str:
        await team_of(AssistantAgent("b", model), sw.BudgetTermination(budget), "plain", max_turns=2).run(task="x")
        return "done"

    await team_of(agent("a", Call("delegate"), tools=[delegate]), sw.BudgetTermination(budget), max_turns=1).run(
        task="go"
    )
    assert await spent(budget) == 300


@pytest.mark.parametrize("kind", KINDS)
async def test_an_inner_team_counts_only_its_own_calls(kind):
    inner = team_of(worker_on(Scripted(), kind), sw.TokenUsageTermination(200), name="inner")
    outer = sw.supervise(RoundRobinGroupChat([agent("a"), inner], max_turns=2))
    assert speakers(await outer.run(task="go")) == ["user", "a", "worker", "worker"]
    assert (total(inner.last_usage), total(outer.last_usage)) == (200, 300)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_team_inside_a_run_ends_gracefully_at_that_runs_limit(kind):
    budget, model = sw.Budget(10_000), Scripted()
    team = team_of(worker_on(model, kind), sw.BudgetTermination(budget), max_turns=9)
    async with sw.Run(sw.TokenUsageTermination(300) | sw.BudgetTermination(budget)) as run:
        result = await run.call(team.run, task="go")
        await run.add_messages(result.messages)
        assert not await run.may_continue()
    assert speakers(result) == ["user", "worker", "worker", "worker"] and result.stop_reason == run.last_stop.reason
    assert (model.started, await spent(budget), total(team.last_usage)) == (3, 300, 300)


@pytest.mark.parametrize("metered", [False, True])
async def test_a_run_inside_a_team_ends_gracefully_at_that_teams_limit(metered):
    budget, model = sw.Budget(10_000), Scripted()
    create = model.create  # bound before the run, and so never metered

    async def loop() -> str:
        async with sw.Run(sw.BudgetTermination(budget) | sw.TokenUsageTermination(1000)) as run:
            while await run.may_continue():
                reply = await run.call(model.create if metered else create, [])
                await run.add_response("ok", usage=reply.usage)
        return run.last_stop.reason

    team = team_of(agent("a", Call("loop"), tools=[loop]), sw.TokenUsageTermination(400) | sw.BudgetTermination(budget))
    result = await team.run(task="go")
    assert result.messages[-1].content == result.stop_reason
    assert (model.started, await spent(budget), total(team.last_usage)) == (3, 400, 400)


async def test_usage_on_the_task_is_an_earlier_runs():
    seen = []

    class Watch(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            seen.extend(message.source for message in messages if message.models_usage)

    budget, task = sw.Budget(10_000), [say("before", "earlier", tokens=(600, 400))]
    policy = sw.BudgetTermination(budget) | sw.TokenUsageTermination(200) | sw.CostTermination(5) | Watch()
    team = team_of(AssistantAgent("a", Scripted(model="gpt-4o")), policy)
    result = await team.run(task=task)
    assert speakers(result) == ["earlier", "a", "a"] and total(result.messages[0].models_usage) == 1000
    assert (await spent(budget), total(team.last_usage), seen) == (200, 200, ["a", "a"])


async def test_an_agent_of_a_supervised_inner_team_is_a_known_source():
    inner = RoundRobinGroupChat([agent("writer")], name="inner", termination_condition=sw.MaxMessageTermination(2))
    outer = RoundRobinGroupChat([sw.supervise(inner)], termination_condition=sw.SourceMatchTermination("writer"))
    assert (await sw.supervise(outer).run(task="go")).stop_reason == "'writer' answered"
