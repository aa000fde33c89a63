"""`as_predicate` in Semantic Kernel's two kinds of group chat."""

import pytest
from openai import AsyncOpenAI
from semantic_kernel.agents import (
    AgentGroupChat,
    BooleanResult,
    ChatCompletionAgent,
    GroupChatOrchestration,
    RoundRobinGroupChatManager,
)
from semantic_kernel.agents.runtime import InProcessRuntime
from semantic_kernel.agents.strategies import TerminationStrategy
from semantic_kernel.connectors.ai.open_ai import OpenAIChatCompletion

from support.chats import STOPS, assert_stops_each_chat

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def members(client):
    service = OpenAIChatCompletion(ai_model_id="gpt-4o", async_client=client)
    return [ChatCompletionAgent(name=name, description=name, service=service) for name in ("writer", "critic")]


async def with_a_strategy(server, should_stop):
    class Strategy(TerminationStrategy):
        async def should_agent_terminate(self, agent, history):
            return should_stop(history)

    async with AsyncOpenAI(base_url=server.url, api_key="unused") as client:
        chat = AgentGroupChat(members(client), termination_strategy=Strategy(maximum_iterations=12))
        await chat.add_chat_message("Write.")
        async for _ in chat.invoke():
            pass


async def with_a_manager(server, should_stop):
    class Manager(RoundRobinGroupChatManager):
        async def should_terminate(self, chat_history):
            if should_stop(chat_history):
                return BooleanResult(result=True, reason=should_stop.last_stop.reason)
            return await super().should_terminate(chat_history)

    async with AsyncOpenAI(base_url=server.url, api_key="unused") as client:
        (runtime := InProcessRuntime()).start()
        result = await GroupChatOrchestration(members(client), Manager(max_rounds=12)).invoke("Write.", runtime)
        await result.get(timeout=60)
        await runtime.stop_when_idle()


@STOPS
@pytest.mark.parametrize("chat", [with_a_strategy, with_a_manager])
async def test_a_group_chat_stops(chat, policy, replies, calls, reason):
    await assert_stops_each_chat(chat, policy, replies, calls, reason)
