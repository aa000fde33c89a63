"""`as_predicate` in Microsoft Agent Framework's group chats and handoffs."""

import contextlib

import pytest

import stopwhen as sw
from stopwhen.testing import replay
from support import needs
from support.chats import STOPS, assert_stops_each_chat
from support.server import Reply, Server, call

pytestmark = needs("agent_framework_orchestrations", "agent_framework_openai")


@contextlib.asynccontextmanager
async def members(server, **options):
    from agent_framework import Agent
    from agent_framework.openai import OpenAIChatCompletionClient
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=server.url, api_key="unused") as sdk:
        client = OpenAIChatCompletionClient("gpt-4o", async_client=sdk)
        yield [Agent(client, name=name, **options) for name in ("writer", "critic")]


def group_of(agents, should_stop):
    from agent_framework.orchestrations import GroupChatBuilder

    def next_speaker(state):
        return agents[state.current_round % 2].name

    options = {"termination_condition": should_stop, "max_rounds": 30}
    return GroupChatBuilder(participants=agents, selection_func=next_speaker, **options).build()


async def group_chat(server, should_stop):
    async with members(server) as agents:
        await group_of(agents, should_stop).run("Write.")


async def handoffs(server, should_stop):
    from agent_framework.orchestrations import HandoffBuilder

    async with members(server, require_per_service_call_history_persistence=True) as agents:
        builder = HandoffBuilder(participants=agents, termination_condition=should_stop)
        await builder.with_start_agent(agents[0]).build().run("Write.")


@STOPS
async def test_a_group_chat_stops(policy, replies, calls, reason):
    await assert_stops_each_chat(group_chat, policy, replies, calls, reason)


@STOPS
async def test_agents_that_hand_off_to_each_other_stop(policy, replies, calls, reason):
    texts = [*replies, *replies[-1:] * 9]
    steps = [Reply(text, call(f"handoff_to_{('critic', 'writer')[n % 2]}")) for n, text in enumerate(texts)]
    await assert_stops_each_chat(handoffs, policy, steps, calls, reason)


async def test_each_run_of_one_workflow_has_the_whole_limit():
    with Server("More.") as server:
        async with members(server) as agents:
            workflow = group_of(agents, sw.as_predicate(sw.MaxMessageTermination(4)))
            for _ in range(2):
                await workflow.run("Write.")
    assert server.calls == 6


async def test_a_condition_on_tools_is_refused_where_the_history_has_none():
    with Server("More.") as server, pytest.raises(ValueError, match="with_termination"):
        await group_chat(server, sw.as_predicate(sw.MaxToolCallTermination(2)))
    assert not server.calls


async def test_a_condition_that_is_passed_directly_is_refused():
    with Server("More.") as server, pytest.raises(TypeError, match="as_predicate"):
        await group_chat(server, sw.MaxMessageTermination(4))


async def test_replay_reads_an_agents_messages():
    def search() -> str:
        return "Nothing."

    with Server(call("search"), call("search"), "Done.") as server:
        async with members(server, tools=[search]) as agents:
            response = await agents[0].run("Write.")
    for form in (response, response.to_json()):
        result = replay(sw.FunctionCallTermination("search").only_from("writer"), form)
        assert (result.index, result.messages_saved) == (1, 3)


async def test_handoffs_without_words_are_a_loop():
    should_stop = sw.as_predicate(sw.LoopTermination())
    with Server(*[call("handoff_to_critic"), call("handoff_to_writer")] * 9) as server:
        await handoffs(server, should_stop)
    assert server.calls < 12 and should_stop.last_stop.source == "LoopTermination"
