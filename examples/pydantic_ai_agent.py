"""A Pydantic AI agent. The model is scripted, and calls one tool for ever."""

import asyncio
import os

from pydantic_ai import Agent, ModelResponse, RequestUsage, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from shared_policy import policy

from stopwhen import RunHandle
from stopwhen.integrations.pydantic_ai import TerminationCapability

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")


async def poll(messages, info):
    """Stands in for "openai:gpt-4o"."""
    return ModelResponse([ToolCallPart("order_status", {})], usage=RequestUsage(input_tokens=60, output_tokens=40))


async def order_status() -> str:
    return "No such order."


agent = Agent(
    FunctionModel(poll, model_name="gpt-4o"), tools=[order_status], capabilities=[TerminationCapability(policy)]
)


async def main():
    with RunHandle() as handle:
        await agent.run("Where is my order?")
    print(handle.last_stop)


if __name__ == "__main__":
    asyncio.run(main())
