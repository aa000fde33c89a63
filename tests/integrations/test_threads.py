"""From 4.17, anyio holds off a cancel until its thread ends. These are the ways in which a cut need not wait."""

import asyncio
import threading

import anyio
import pytest

import stopwhen as sw
from support import eventually, needs
from support.drivers import agent_on
from support.server import Server, call, until_told
from support.tables import cutting


async def abandoned(blocking):
    await anyio.to_thread.run_sync(blocking, abandon_on_cancel=True)


async def in_an_agent_with_a_policy(blocking):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    from stopwhen.integrations.pydantic_ai import TerminationCapability

    await Agent(TestModel(), tools=[blocking], capabilities=[TerminationCapability(sw.ExternalTermination())]).run("go")


@cutting
@pytest.mark.parametrize("run", [abandoned, pytest.param(in_an_agent_with_a_policy, marks=needs("pydantic_ai"))])
async def test_a_cut_does_not_wait_for_a_thread(name, api, mode, run):
    button, began, release, gave_up = sw.ExternalTermination(), threading.Event(), threading.Event(), []

    def blocking():
        began.set()
        release.wait(20) or gave_up.append(True)

    async with agent_on(Server.metered(until_told(call("work"))), name, api, mode, button) as agent:
        agent.ask_in_tool = lambda: run(blocking)
        running = asyncio.ensure_future(agent.run("Work."))
        await eventually(began.is_set)
        button.set()
        outcome = await running
        release.set()
    assert not gave_up and not outcome.unanswered and button in agent.handle.last_stop
