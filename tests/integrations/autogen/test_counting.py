import asyncio
import functools
import types

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.base import Response
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool

import stopwhen as sw
from stopwhen.messages import RequestUsage, ToolCallSummaryMessage
from stopwhen.testing import replay
from support import say
from support.agents import Custom, diamond, speakers, total
from support.scripted import HANG, TEAM_TYPES, Call, Scripted, agent, build_team, manager_script


async def ping() -> str:
    return "pong"


def layouts():
    """Each gives a team that never ends by itself, and adds every client that it makes to `models`."""

    def member(models, name, *steps, **options):
        models.append(Scripted(*steps))
        return AssistantAgent(name, models[-1], **options)

    def of_kind(kind):
        def build(models, policy):
            models.append(Scripted(manager_script(kind, ["a", "b"])))
            return build_team(kind, [member(models, "a"), member(models, "b")], policy, manager=models[0])

        return build

    def around(make):
        return lambda models, policy: RoundRobinGroupChat(
            [make(models), member(models, "z")], termination_condition=policy
        )

    def inner(models):
        return of_kind("selector")(models, sw.MaxMessageTermination(3))

    def society(models):
        team = inner(models)
        models.append(Scripted())
        return SocietyOfMindAgent("society", team, models[-1])

    def delegating(make_tool):
        return around(lambda m: member(m, "boss", Call("helper", {"task": "x"}), tools=[make_tool(m)]))

    def tool_with_client(models):
        models.append(model := Scripted())

        async def ask() -> str:
            return (await model.create([])).content

        return member(models, "a", Call("ask"), tools=[ask])

    return {kind: of_kind(kind) for kind in TEAM_TYPES} | {
        "tool_loop": around(lambda m: member(m, "a", Call("ping"), tools=[ping], max_tool_iterations=25)),
        "streamed": around(lambda m: member(m, "a", model_client_stream=True)),
        "nested": around(inner),
        "nested_supervised": around(lambda m: sw.supervise(inner(m))),
        "society": around(society),
        "agent_tool": delegating(lambda m: AgentTool(member(m, "helper"))),
        "team_tool": delegating(lambda m: TeamTool(inner(m), "helper", "")),
        "tool_with_client": around(tool_with_client),
    }


LAYOUTS = layouts()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("calls", [1, 2, 5, 12])
async def test_a_cap_allows_exactly_its_calls(layout, calls):
    models, cap = [], sw.TokenUsageTermination(100 * calls)
    team = sw.supervise(LAYOUTS[layout](models, cap))
    for run in (1, 2):
        result = await team.run(task="go")
        assert sum(model.started for model in models) == calls * run
        assert result.stop_reason.startswith(f"Token usage limit reached, total token count: {100 * calls},")
        assert total(team.last_usage) == 100 * calls


async def test_the_reply_that_spends_the_budget_is_kept():
    team = sw.supervise(build_team("round_robin", [agent("a"), agent("b")], sw.TokenUsageTermination(200)))
    assert speakers(await team.run(task="go")) == ["user", "a", "b"]


async def test_parallel_branches_and_the_final_node_are_counted():
    team = sw.supervise(diamond(*(agent(name) for name in "abcd"), sw.TokenUsageTermination(400)))
    result = await team.run(task="go")
    assert "total token count: 400," in result.stop_reason and speakers(result)[-1] == "d"


async def test_every_condition_sees_every_branch():
    async def later(messages):
        await asyncio.sleep(0.005)
        return "slow branch"

    policy = sw.TextMentionTermination("STOP")
    team = sw.supervise(diamond(agent("a"), agent("b", later), agent("c", "STOP"), agent("d"), policy))
    result = await team.run(task="go")
    assert result.stop_reason == "Text 'STOP' mentioned"
    assert speakers(result) == ["user", "a", "c", "b"], "a call in flight is paid for, so its reply is kept"
    assert speakers(await team.run()) == ["d"]


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "nested_supervised"])
async def test_other_conditions_get_the_batches_of_a_plain_team(layout):
    async def batches(wrap):
        seen = []

        def record(messages):
            seen.append([(message.type, message.source, message.models_usage) for message in messages])
            return len(seen) == 4

        await wrap(LAYOUTS[layout]([], sw.FunctionalTermination(record) | sw.TimeoutTermination(60))).run(task="go")
        return seen

    assert await batches(sw.supervise) == await batches(lambda team: team)


async def test_usage_that_an_agent_adds_up_itself_counts_once():
    model = Scripted()

    async def twice(messages):
        await model.create([])
        await model.create([])
        return say("sum", "a", tokens=(120 + 7, 80))

    team = sw.supervise(build_team("round_robin", [Custom("a", twice)], sw.MaxMessageTermination(3)))
    await team.run(task="go")
    assert team.last_usage == RequestUsage(254, 160)


async def test_an_agent_without_a_client_is_counted_from_its_messages_and_keeps_its_reply():
    async def reply(messages):
        return Response(chat_message=say("end", "a"), inner_messages=[say("step", "a", tokens=(60, 40))])

    result = await sw.supervise(build_team("round_robin", [Custom("a", reply)], sw.TokenUsageTermination(200))).run(
        task="go"
    )
    assert [message.content for message in result.messages] == ["go", "step", "end", "step", "end"]


async def test_a_streaming_agent_without_a_client_is_cut_at_the_cap():
    class Endless(Custom):
        async def on_messages_stream(self, messages, cancellation_token):
            while True:
                yield say("step", "a", tokens=(60, 40))

    result = await sw.supervise(build_team("round_robin", [Endless("a", None)], sw.TokenUsageTermination(200))).run(
        task="go"
    )
    assert len(result.messages) == 3


async def test_a_tool_condition_ends_a_tool_loop():
    model = Scripted(Call("ping"))
    worker = AssistantAgent("a", model, tools=[ping], max_tool_iterations=9)
    await sw.supervise(build_team("round_robin", [worker], sw.FunctionCallTermination("ping"))).run(task="go")
    assert model.started == 1


async def test_a_reply_that_needs_no_model_call_is_not_lost_to_a_tool_condition():
    team = build_team("round_robin", [agent("a", Call("ping"), tools=[ping])], sw.FunctionCallTermination("ping"))
    assert isinstance((await sw.supervise(team).run(task="go")).messages[-1], ToolCallSummaryMessage)


async def test_a_client_without_usage_warns_once():
    silent = AssistantAgent("a", Scripted(tokens=(0, 0)))
    team = sw.supervise(build_team("round_robin", [silent], sw.TokenUsageTermination(9) | sw.MaxMessageTermination(5)))
    with pytest.warns(sw.StopwhenWarning, match="'a' reported no token usage") as caught:
        await team.run(task="go")
        await team.run(task="go")
    assert len(caught) == 1


async def test_teams_that_share_a_client_do_not_affect_each_other():
    async def yielding(messages):
        await asyncio.sleep(0)
        return "ok"

    shared = Scripted(yielding)
    attributes = set(vars(shared))

    def team(policy):
        return build_team("round_robin", [AssistantAgent("a", shared)], policy)

    runs = [sw.supervise(team(sw.TokenUsageTermination(cap))) for cap in (200, 500)] + [
        team(sw.MaxMessageTermination(9))
    ]
    results = await asyncio.gather(*(run.run(task="go") for run in runs))
    assert [len(result.messages) for result in results] == [3, 6, 9]
    assert set(vars(shared)) == attributes


@pytest.mark.parametrize("layout", ["direct", "agent_tool", "nested"])
@pytest.mark.parametrize("cap", [sw.MaxToolCallTermination(3, "fail"), sw.ToolErrorTermination(3, "fail")], ids=repr)
async def test_tool_caps_act_in_mid_turn(layout, cap):
    async def fail() -> str:
        raise OSError("down")

    model = Scripted(Call("fail"))
    worker = AssistantAgent("worker", model, tools=[fail], max_tool_iterations=25)
    member = {
        "direct": worker,
        "agent_tool": agent("boss", Call("worker", {"task": "x"}), tools=[AgentTool(worker)]),
        "nested": RoundRobinGroupChat([worker]),
    }[layout]
    result = await sw.supervise(build_team("round_robin", [member], cap)).run(task="go")
    assert model.started == 3 and sum(message.type == "ToolCallExecutionEvent" for message in result.messages) == 3


async def test_cost_uses_each_calls_own_model_in_mid_turn():
    cheap, dear = Scripted(model="gpt-4o-mini"), Scripted(Call("ping"), model="gpt-4o")
    members = [AssistantAgent("a", cheap), AssistantAgent("b", dear, tools=[ping], max_tool_iterations=25)]
    cost = sw.CostTermination(0.001, "gpt-4o-mini")
    await sw.supervise(build_team("round_robin", members, cost)).run(task="go")
    assert dear.started == 2 and cost.last_stop[cost].observed == pytest.approx(0.000033 + 2 * 0.00055)


async def test_then_waits_for_the_next_reply_when_its_first_part_fires_in_mid_turn():
    policy = sw.FunctionCallTermination("ping").then(sw.MaxMessageTermination(1))
    for wrap in (sw.supervise, lambda team: team):
        team = wrap(build_team("round_robin", [agent("a", Call("ping"), tools=[ping]), agent("b")], policy))
        assert speakers(await team.run(task="go")) == ["user", "a", "b"]


async def test_then_can_give_a_hung_turn_a_grace_period():
    button = sw.ExternalTermination()

    def press_and_hang(messages):
        button.set()
        return HANG

    team = sw.supervise(
        build_team("round_robin", [agent("a", press_and_hang)], button.then(sw.TimeoutTermination(0.01)))
    )
    assert (await team.run(task="go")).stop_reason == "External termination requested, Timeout of 0.01 seconds reached"


@pytest.mark.parametrize("layout", ["round_robin", "magentic", "tool_loop", "streamed", "agent_tool"])
async def test_replay_batches_as_a_team_does(layout):
    seen = []
    policy = sw.FunctionalTermination(lambda batch: seen.append([m.id for m in batch]) or len(seen) % 4 == 0)
    result = await LAYOUTS[layout]([], policy).run(task="go")
    assert replay(policy, result.model_dump_json()).messages_saved == 0
    assert seen[4:] == seen[:4]


GLOBAL_CLIENT = Scripted()
settings = types.ModuleType("settings")
settings.client = Scripted()


@functools.cache
def cached_client():
    return Scripted()


async def in_a_comprehension() -> str:
    return str([await GLOBAL_CLIENT.create([]) for _ in range(9)])


async def through_a_module() -> str:
    return str([await settings.client.create([]) for _ in range(9)])


async def through_a_cache() -> str:
    return str([await cached_client().create([]) for _ in range(9)])


@pytest.mark.parametrize(
    ("tool", "client"),
    [(in_a_comprehension, GLOBAL_CLIENT), (through_a_module, settings.client), (through_a_cache, cached_client())],
)
async def test_a_global_client_in_a_tool_is_counted(tool, client):
    team = build_team("round_robin", [agent("a", Call(tool.__name__), tools=[tool])], sw.TokenUsageTermination(300))
    await sw.supervise(team).run(task="go")
    assert client.started == 2


async def test_a_subclass_of_a_token_limit_gets_no_empty_batch():
    class Logging(sw.TokenUsageTermination):
        async def __call__(self, messages):
            assert messages[-1].source
            return await super().__call__(messages)

    assert speakers(await sw.supervise(build_team("round_robin", [agent("a")], Logging(200))).run(task="go")) == [
        "user",
        "a",
        "a",
    ]
