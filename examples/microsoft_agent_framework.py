"""A Microsoft Agent Framework agent. The model is scripted, and calls one tool for ever."""

import asyncio
from itertools import count

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
)
from shared_policy import policy

from stopwhen import RunHandle
from stopwhen.integrations.agent_framework import TerminationMiddleware

call_ids = count()


class ScriptedClient(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    """Stands in for `OpenAIChatClient`."""

    async def _inner_get_response(self, **request):
        call = Content.from_function_call(f"call_{next(call_ids)}", "order_status", arguments="{}")
        usage = {"input_token_count": 60, "output_token_count": 40}
        return ChatResponse(messages=[Message("assistant", [call])], usage_details=usage, model="gpt-4o")


async def order_status() -> str:
    """Look up the order."""
    return "No such order."


async def main():
    agent = Agent(ScriptedClient(), name="support", tools=[order_status], middleware=[TerminationMiddleware(policy)])
    with RunHandle() as handle:
        await agent.run("Where is my order?")
    print(handle.last_stop)


if __name__ == "__main__":
    asyncio.run(main())
