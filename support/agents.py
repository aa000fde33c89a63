"""Custom agents and helpers for supervised runs."""

import asyncio

from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow

from stopwhen import TerminationCondition
from stopwhen.messages import BaseChatMessage, HandoffMessage, TextMessage, ToolCallRequestEvent


class Custom(BaseChatAgent):
    """Replies with `await reply(messages)`, text or a message, and ignores its cancellation token."""

    produced_message_types = (TextMessage, HandoffMessage)

    def __init__(self, name, reply):
        super().__init__(name, "custom")
        self.reply = reply

    async def on_messages(self, messages, cancellation_token):
        reply = await self.reply(messages)
        if isinstance(reply, Response):
            return reply
        return Response(chat_message=TextMessage(content=reply, source=self.name) if isinstance(reply, str) else reply)

    async def on_reset(self, cancellation_token):
        pass


class HangsOnce:
    """`wait()` hangs the first time, and returns at once after that."""

    def __init__(self):
        self.hanging = asyncio.Event()
        self.cancelled = False

    async def wait(self, *ignored):
        if self.hanging.is_set():
            return "done"
        self.hanging.set()
        try:
            return await asyncio.Event().wait()
        finally:
            self.cancelled = True

    def tool(self):
        async def slow() -> str:
            return await self.wait()

        return slow


class Veto(TerminationCondition):
    mid_turn = True

    def check(self, messages):
        return "vetoed" if any(isinstance(message, ToolCallRequestEvent) for message in messages) else None


async def run_until(team, event, action, **options):
    """Run the team, and call `action` from another thread once `event` is set."""
    run = asyncio.ensure_future(team.run(**{"task": "go", **options}))
    waiting = asyncio.ensure_future(event.wait())
    await asyncio.wait([run, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    await asyncio.to_thread(action)
    return await run


def diamond(first, left, right, last, policy):
    builder = DiGraphBuilder()
    for member in (first, left, right, last):
        builder.add_node(member)
    builder.add_edge(first, left).add_edge(first, right).add_edge(left, last).add_edge(right, last)
    return GraphFlow(builder.get_participants(), builder.build(), termination_condition=policy)


def speakers(result):
    return [message.source for message in result.messages if isinstance(message, BaseChatMessage)]


def tokens(result):
    usages = [message.models_usage for message in result.messages if message.models_usage]
    return sum(usage.prompt_tokens + usage.completion_tokens for usage in usages)


def total(usage):
    return usage.prompt_tokens + usage.completion_tokens
