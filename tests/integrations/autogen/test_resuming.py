"""What agents and inner teams are sent after a cut."""

import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken
from autogen_core.model_context import ChatCompletionContext, UnboundedChatCompletionContext
from autogen_core.models import FunctionExecutionResultMessage, UserMessage

import stopwhen as sw
from support.agents import Custom, HangsOnce, run_until
from support.scripted import HANG, Call, Scripted, agent


async def cut_then_resume(members, hanging, until):
    button = sw.ExternalTermination()
    policy = button | sw.TextMessageTermination(until)
    team = sw.supervise(RoundRobinGroupChat(members, termination_condition=policy))
    await run_until(team, hanging, button.set)
    return await team.run()


def heard(model):
    return [message.content for message in model.requests[-1] if isinstance(message, UserMessage)]


async def test_an_agent_that_delegates_gets_its_messages_again():
    model = Scripted(HANG, "done")
    helper = AssistantAgent("helper", model)

    async def delegate(messages):
        return (await helper.on_messages([messages[-1]], CancellationToken())).chat_message.content

    assert (await cut_then_resume([Custom("a", delegate)], model.hanging, "a")).messages[-1].content == "done"


async def test_what_an_inner_team_said_before_the_cut_reaches_the_others():
    stuck, editor = Scripted(HANG, "b done"), Scripted()
    inner = RoundRobinGroupChat(
        [agent("a", "finding"), AssistantAgent("b", stuck)], termination_condition=sw.SourceMatchTermination("b")
    )
    await cut_then_resume([inner, AssistantAgent("editor", editor)], stuck.hanging, "editor")
    assert heard(editor) == ["go", "finding", "b done"]


async def test_a_society_cut_in_its_summary_starts_its_inner_team_anew():
    inner, summary = Scripted("draft"), Scripted(HANG, "done")
    society = SocietyOfMindAgent("society", RoundRobinGroupChat([AssistantAgent("a", inner)], max_turns=1), summary)
    button = sw.ExternalTermination()
    team = sw.supervise(RoundRobinGroupChat([society], termination_condition=button, max_turns=1))
    await run_until(team, summary.hanging, button.set)
    await team.run()
    assert heard(inner) == ["go"]


async def test_a_context_with_storage_of_its_own():
    class Own(ChatCompletionContext):
        def __init__(self):
            self.rows = []

        async def add_message(self, message):
            self.rows.append(message)

        async def get_messages(self):
            return list(self.rows)

    hang, model = HangsOnce(), Scripted(Call("slow"), "done")
    await cut_then_resume([AssistantAgent("a", model, tools=[hang.tool()], model_context=Own())], hang.hanging, "a")
    assert heard(model) == ["go"]


@pytest.mark.parametrize("cut_at", ["go", "one", "two"])
async def test_a_context_that_was_cut_while_it_stored_its_messages_gets_each_once(cut_at):
    hanging = asyncio.Event()

    class Slow(UnboundedChatCompletionContext):
        async def add_message(self, message):
            if message.content == cut_at and not hanging.is_set():
                hanging.set()
                await asyncio.Event().wait()
            await super().add_message(message)

    last = AssistantAgent("c", model := Scripted("done"), model_context=Slow())
    await cut_then_resume([agent("a", "one"), agent("b", "two"), last], hanging, "c")
    assert heard(model) == ["go", "one", "two"]


async def test_a_helper_that_is_busy_in_another_team_is_left_alone():
    busy, release, stuck = asyncio.Event(), asyncio.Event(), Scripted(HANG, "done")

    async def slow() -> str:
        busy.set()
        await release.wait()
        return "real"

    expert = agent("expert", Call("slow"), tools=[slow])
    other = asyncio.ensure_future(RoundRobinGroupChat([expert], max_turns=1).run(task="other"))
    await busy.wait()
    await cut_then_resume([AssistantAgent("a", stuck, tools=[AgentTool(expert)])], stuck.hanging, "a")
    release.set()
    await other
    results = [m for m in await expert.model_context.get_messages() if isinstance(m, FunctionExecutionResultMessage)]
    assert [result.content[0].content for result in results] == ["real"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_spent_budget_lets_a_sibling_tool_finish(stream):
    async def save() -> str:
        await asyncio.sleep(0.01)
        return "saved"

    expert = Scripted()
    tools = [save, AgentTool(AssistantAgent("expert", expert, model_client_stream=stream))]
    boss = agent("a", [Call("save"), Call("expert", {"task": "x"})], tools=tools)
    result = await sw.supervise(RoundRobinGroupChat([boss], termination_condition=sw.TokenUsageTermination(100))).run(
        task="go"
    )
    assert [item.content for item in result.messages[-1].content] == ["saved"] and expert.started == 0
