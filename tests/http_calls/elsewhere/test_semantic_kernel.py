"""`as_predicate` in Semantic Kernel's two kinds of group chat."""

import pytest
from openai import AsyncOpenAI
from semantic_kernel.agents import (
    AgentGroupChat,
    ChatCompletionAgent,
    GroupChatOrchestration,
)
from semantic_kernel.agents.runtime import InProcessRuntime
from semantic_kernel.connectors.ai.open_ai import OpenAIChatCompletion

import stopwhen as sw
from support.chats import STOPS, assert_stops_each_chat, run_recipe
from support.server import Server

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def members(client):
    service = OpenAIChatCompletion(ai_model_id="gpt-4o", async_client=client)
    return [ChatCompletionAgent(name=name, description=name, service=service) for name in ("writer", "critic")]


async def with_a_strategy(server, should_stop):
    Strategy = run_recipe("semantic_kernel", should_stop=should_stop)["Strategy"]
    async with AsyncOpenAI(base_url=server.url, api_key="unused") as client:
        chat = AgentGroupChat(members(client), termination_strategy=Strategy(maximum_iterations=12))
        await chat.add_chat_message("Write.")
        async for _ in chat.invoke():
            pass


async def with_a_manager(server, should_stop):
    Manager = run_recipe("semantic_kernel", should_stop=should_stop)["Manager"]
    async with AsyncOpenAI(base_url=server.url, api_key="unused") as client:
        (runtime := InProcessRuntime()).start()
        result = await GroupChatOrchestration(members(client), Manager(max_rounds=12)).invoke("Write.", runtime)
        await result.get(timeout=60)
        await runtime.stop_when_idle()


@STOPS
@pytest.mark.parametrize("chat", [with_a_strategy, with_a_manager])
async def test_a_group_chat_stops(chat, policy, replies, calls, reason):
    await assert_stops_each_chat(chat, policy, replies, calls, reason)


async def test_a_condition_on_tools_is_refused():
    with Server("More.") as server, pytest.raises(ValueError, match="stop_when"):
        await with_a_strategy(server, sw.as_predicate(sw.MaxToolCallTermination(2)))
