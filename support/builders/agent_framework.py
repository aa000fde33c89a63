"""Agents and workflows of Microsoft Agent Framework, on scripted models."""

import asyncio
import json

import agent_framework as af
from agent_framework_orchestrations import GroupChatBuilder, HandoffBuilder

import stopwhen as sw
from stopwhen.integrations.agent_framework import TerminationMiddleware
from support.drivers import Model
from support.drivers.agent_framework import Client, finish, output_messages

PER_CALL = {"require_per_service_call_history_persistence": True}


async def ping() -> str:
    """Answer at once."""
    return "pong"


async def fail() -> str:
    """Raise."""
    raise OSError("down")


def hanging(handle):
    async def hang(request=None) -> str:
        """Press the button, and never return."""
        handle.stop()
        await asyncio.Event().wait()

    return hang


def agent(name, *steps, policy=None, tools=(), middleware=(), client=Client, **options):
    guard = [] if policy is None else [TerminationMiddleware(policy)]
    tools = [ping, fail, *tools]
    return af.Agent(client(Model(*steps)), name=name, tools=tools, middleware=[*guard, *middleware], **options)


def requests(of):
    return of.client.script.requests


async def run(runnable, mode, *arguments, handle=None, **options):
    with handle or sw.RunHandle() as entered:
        return await finish(runnable, mode, *arguments, **options), entered.last_stop


def spy():
    seen = []
    return seen, sw.FunctionalTermination(seen.extend)


def said(result):
    return [(message.author_name, message.text) for message in output_messages(result) if message.text]


def group(*members, **options):
    if "orchestrator_agent" not in options:
        names = [getattr(member, "name", None) or member.id for member in members]
        options["selection_func"] = lambda state: names[state.current_round % len(names)]
    return GroupChatBuilder(participants=list(members), **options)


def handoff(*members, **options):
    return HandoffBuilder(participants=list(members), **options).with_start_agent(members[0])


def choose(name):
    return json.dumps({"terminate": False, "reason": "nobody said APPROVE", "next_speaker": name})


class Delegating(Client):
    async def contents(self, messages, options):
        (call,) = await super().contents(messages, options)
        call.arguments = '{"task": "help"}'
        return [call]


def payment():
    paid = []
    return af.tool(lambda: paid.append(1) or "paid", name="pay", approval_mode="always_require"), paid
