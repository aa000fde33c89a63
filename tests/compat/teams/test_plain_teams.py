import json

import pytest
from autogen_agentchat import teams
from autogen_agentchat.agents import UserProxyAgent

import stopwhen as sw
from support import AUTOGEN_07, needs_autogen_07
from support.custom import STYLES, WithComponent
from support.scripted import TEAM_TYPES, Call, agent, build_team

# AutoGen 0.4.5 reads deprecated pydantic attributes.
pytestmark = [] if AUTOGEN_07 else [pytest.mark.filterwarnings("ignore::DeprecationWarning")]
KINDS = [pytest.param(kind, marks=[needs_autogen_07] if kind == "graph" else []) for kind in TEAM_TYPES]


@pytest.mark.parametrize("kind", KINDS)
async def test_every_team_type_stops_and_resets(kind):
    approved = sw.TextMentionTermination("APPROVE")
    policy = approved | sw.MaxMessageTermination(20)
    handoffs = {"handoffs": ["critic"]} if kind == "swarm" else {}
    writer = agent("writer", Call("transfer_to_critic") if handoffs else "a draft", **handoffs)
    team = build_team(kind, [writer, agent("critic", "again", "APPROVE")], policy)
    result = await team.run(task="write")
    assert result.stop_reason == "Text 'APPROVE' mentioned"
    assert result.messages[-1].content == "APPROVE"
    assert approved in policy.last_stop and not policy.terminated


async def test_a_second_run_goes_on_where_the_first_stopped():
    team = build_team("round_robin", [agent(name) for name in "abc"], sw.MaxMessageTermination(3))
    assert [m.source for m in (await team.run(task="go")).messages] == ["user", "a", "b"]
    assert [m.source for m in (await team.run()).messages] == ["c", "a", "b"]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("combined", [False, True])
async def test_every_subclass_style_in_a_team(style, combined):
    policy = style() & sw.MaxMessageTermination(1) if combined else style()
    team = build_team("round_robin", [agent("a"), agent("b", "stop")], policy)
    for _ in range(2):
        result = await team.run(task="go")
        assert result.stop_reason.endswith("saw stop") and len(result.messages) == 3
    await team.reset()


async def test_a_tool_call_stops_a_team():
    def submit() -> str:
        return "sent"

    team = build_team("round_robin", [agent("a", Call("submit"), tools=[submit])], sw.FunctionCallTermination("submit"))
    assert (await team.run(task="go")).stop_reason == "Function 'submit' was executed."


def test_every_argument_survives_a_teams_config():
    policy = (
        sw.TextMentionTermination("x", sources=["a"])
        | (sw.TokenUsageTermination(max_total_token=5) & sw.MaxMessageTermination(3, True) & WithComponent("halt"))
        | sw.TimeoutTermination(5)
    )
    team = teams.RoundRobinGroupChat([UserProxyAgent("a")], termination_condition=policy)
    loaded = teams.RoundRobinGroupChat.load_component(json.loads(team.dump_component().model_dump_json()))
    assert repr(loaded._termination_condition) == repr(policy)
