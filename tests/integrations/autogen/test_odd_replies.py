"""Usage that is no whole number, and replies on which a condition fails."""

import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.model_context import UnboundedChatCompletionContext

import stopwhen as sw
from stopwhen.messages import RequestUsage, TextMessage
from support.agents import Custom
from support.scripted import Call, Scripted


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # AutoGen's own, for a float
@pytest.mark.parametrize(("reported", "counted"), [((None, 5), (0, 5)), ((-500, 10), (0, 10)), ((1.5, 2.0), (2, 2))])
@pytest.mark.parametrize("through", ["client", "stream", "message", "copied usage"])
async def test_odd_usage_is_counted_in_whole_numbers_from_zero(reported, counted, through):
    model, budget = Scripted(tokens=reported), sw.Budget(1000)

    async def reply(messages):
        if through == "copied usage":
            await model.create([])
        return TextMessage(content="hello", source="a", models_usage=RequestUsage(*reported))

    is_custom = through in ("message", "copied usage")
    worker = Custom("a", reply) if is_custom else AssistantAgent("a", model, model_client_stream=through == "stream")
    team = sw.supervise(RoundRobinGroupChat([worker], termination_condition=sw.BudgetTermination(budget), max_turns=1))
    await team.run(task="go")
    assert repr(team.last_usage) == repr(RequestUsage(*counted)) and (await budget.status()).tokens == sum(counted)


class SlowContext(UnboundedChatCompletionContext):
    async def add_message(self, message):
        for _ in range(20):
            await asyncio.sleep(0)
        await super().add_message(message)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("inner", [False, True])
async def test_an_answer_that_a_slow_context_is_storing_at_a_cut_is_kept_whole(stream, inner):
    handle = sw.RunHandle()

    class Pressing(SlowContext):
        async def add_message(self, message):
            if message.source == "a":
                handle.stop()
                await asyncio.sleep(0.01)
            await super().add_message(message)

    worker = AssistantAgent("a", Scripted("paid"), model_client_stream=stream, model_context=Pressing())
    member = RoundRobinGroupChat([worker], max_turns=1) if inner else worker
    team = sw.supervise(RoundRobinGroupChat([member], termination_condition=sw.MaxMessageTermination(9), name="outer"))
    with handle:
        result = await team.run(task="go")
    assert [(message.content, message.metadata) for message in result.messages] == [("go", {}), ("paid", {})]
    assert [message.content for message in await worker.model_context.get_messages()] == ["go", "paid"]


class Faulty(sw.TerminationCondition):
    def __init__(self, mid_turn):
        self.mid_turn = mid_turn

    async def check(self, messages):
        await asyncio.sleep(0)
        if any(message.source == "a" for message in messages):
            raise OSError("house-7b")


POLICIES = {
    "no price": lambda: sw.CostTermination(1),
    "mid-turn": lambda: Faulty(True),
    "per turn": lambda: Faulty(False),
}


async def until_the_error(step, policy, stream, inner, **options):
    model, seen = Scripted(step, model="house-7b"), []
    worker = AssistantAgent("a", model, model_client_stream=stream, model_context=SlowContext(), **options)
    member = RoundRobinGroupChat([worker], max_turns=1) if inner else worker
    team = sw.supervise(RoundRobinGroupChat([member], termination_condition=POLICIES[policy](), name="outer"))
    with pytest.raises(RuntimeError, match="house-7b"):
        async for item in team.run_stream(task="go"):
            seen.append(item)
    assert model.started == 1
    thread = (await team.save_state())["agent_states"]["RoundRobinGroupChatManager"]["message_thread"]
    return seen, await worker.model_context.get_messages(), thread


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("inner", [False, True])
async def test_a_paid_reply_is_kept_before_a_conditions_error_is_raised(policy, stream, inner):
    seen, context, thread = await until_the_error("paid", policy, stream, inner)
    assert type(seen[-1]) is TextMessage
    assert seen[-1].content == context[-1].content == thread[-1]["content"] == "paid"


@pytest.mark.parametrize("policy", ["no price", "mid-turn"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("inner", [False, True])
async def test_its_tool_calls_are_answered_as_not_run(policy, stream, inner):
    ran = []

    async def refund() -> str:
        ran.append(True)
        return "refunded"

    seen, context, _ = await until_the_error(Call("refund"), policy, stream, inner, tools=[refund])
    assert seen[-1].content == context[-2].content and not ran
    assert "was not run" in context[-1].content[0].content
