"""An agent of Pydantic AI on a scripted model."""

import asyncio
from itertools import count

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart

import stopwhen as sw
from stopwhen.integrations.pydantic_ai import TerminationCapability
from stopwhen.messages import BaseChatMessage, ToolCallExecutionEvent, text_of
from support.drivers.pydantic_ai import Scripted, run_in, unanswered

call_ids = count()


class Invoice(BaseModel):
    total: int


def ping() -> str:
    return "pong"


def call(name, arguments=None):
    return lambda: ToolCallPart(name, arguments or {}, f"call_{next(call_ids)}")


class Setup:
    """A real agent. Each reply is a list of text, parts, `call(...)` and async functions. The last one repeats."""

    def __init__(self, policy, *replies, tools=(ping,), capabilities=(), stopped_output=None, **options):
        self.replies, self.calls, self.seen, self.handle = replies, 0, [], sw.RunHandle()
        spy = sw.FunctionalTermination(self.seen.extend)
        capability = TerminationCapability(spy if policy is None else policy | spy, stopped_output=stopped_output)
        options.setdefault("name", "clerk")
        self.agent = Agent(Scripted(self.script), tools=tools, capabilities=[capability, *capabilities], **options)

    async def script(self, messages):
        assert not unanswered(messages)
        self.calls += 1
        for item in self.replies[min(self.calls, len(self.replies)) - 1]:
            item = item() if callable(item) else item
            if asyncio.iscoroutine(item):
                await item
            else:
                yield TextPart(item) if isinstance(item, str) else item

    async def press_and_hang(self):
        self.handle.stop()
        await asyncio.Event().wait()

    async def run(self, mode, task="go", **options):
        self.seen.clear()
        with sw.RunHandle() as self.handle:
            output, self.messages = await run_in(mode, self.agent, task, **options)
        self.stop = self.handle.last_stop
        return output

    @property
    def chat(self):
        return [(message.source, text_of(message)) for message in self.seen if isinstance(message, BaseChatMessage)]

    @property
    def results(self):
        return [result for event in self.seen if isinstance(event, ToolCallExecutionEvent) for result in event.content]

    @property
    def responses(self):
        return [message for message in self.messages if isinstance(message, ModelResponse)]
