import dataclasses

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core.tools import FunctionTool, StaticWorkbench

import stopwhen as sw
from stopwhen._run._responses import NOT_RUN
from stopwhen.messages import HandoffMessage, ToolCallExecutionEvent
from support.scripted import Call, Scripted, agent, unanswered_calls

FIVE = [Call("work", {"number": number}) for number in range(5)]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def work(ran):
    async def work(number: int) -> str:
        ran.append(number)
        return "worked"

    return FunctionTool(work, "Works.")


def results(result):
    events = (message for message in result.messages if isinstance(message, ToolCallExecutionEvent))
    return [(one.content, one.is_error) for event in events for one in event.content]


def capped(limit, *members, kind=RoundRobinGroupChat):
    policy = sw.MaxToolCallTermination(limit, hard=True)
    return sw.supervise(kind(list(members), termination_condition=policy))


@pytest.mark.parametrize("place", ["tools", "workbench", "plain team", "supervised team"])
async def test_the_first_calls_run(place, work, ran):
    member = agent("a", FIVE, **{"workbench": StaticWorkbench([work])} if place == "workbench" else {"tools": [work]})
    member = RoundRobinGroupChat([member], name="inner") if "team" in place else member
    result = await capped(2, sw.supervise(member) if place == "supervised team" else member).run(task="go")
    assert ran == [0, 1] and results(result) == [("worked", False)] * 2 + [(NOT_RUN, True)] * 3
    assert "tool call count: 2" in result.stop_reason


async def test_an_agent_tools_calls_share_the_cap(work, ran):
    boss = agent("boss", Call("helper", {"task": "go"}), tools=[AgentTool(agent("helper", FIVE, tools=[work]))])
    result = await capped(3, boss).run(task="go")
    assert ran == [0, 1] and "tool calls 3 reached" in result.stop_reason


async def test_a_block_counts_an_inner_teams_call_once(work, ran):
    inner = RoundRobinGroupChat([agent("a", FIVE, tools=[work])], name="inner")
    with sw.stop_when(sw.MaxToolCallTermination(4, hard=True)):
        await capped(9, inner).run(task="go")
    assert ran == [0, 1, 2, 3]


async def test_calls_with_one_id_are_told_apart(work, ran):
    class OneId(Scripted):
        async def create(self, messages, **options):
            result = await super().create(messages)
            result.content = [dataclasses.replace(call, id="") for call in result.content]
            return result

    await capped(2, AssistantAgent("a", OneId(FIVE), tools=[work])).run(task="go")
    assert ran == [0, 1]


async def test_a_handoff_past_the_cap_does_not_happen(work):
    first = agent("a", [FIVE[0], Call("transfer_to_b")], tools=[work], handoffs=["b"])
    result = await capped(1, first, agent("b"), kind=Swarm).run(task="go")
    assert results(result) == [("worked", False), (NOT_RUN, True)]
    assert not any(isinstance(message, HandoffMessage) for message in result.messages)
    assert not unanswered_calls(await first.model_context.get_messages())


@pytest.mark.parametrize(
    "condition",
    [
        lambda: sw.TokenUsageTermination(9000, hard=True),
        lambda: sw.CostTermination(5, model="gpt-4o", hard=True),
        lambda: sw.IdleTermination(30),
    ],
)
async def test_a_plain_team_warns_once(condition):
    team = RoundRobinGroupChat([agent("a")], termination_condition=condition(), max_turns=3)
    with pytest.warns(sw.StopwhenWarning, match=r"Use supervise\(team\)") as caught:
        await team.run(task="go")
        await team.run(task="go")
    assert len(caught) == 1
