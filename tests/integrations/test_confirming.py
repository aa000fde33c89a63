"""`confirmed_by` in every framework, on its real clients, with its own policy or under a block's."""

import json
import threading

import pytest

import stopwhen as sw
from support import needs
from support.drivers import agent_on
from support.server import Reply, Server, call
from support.tables import chats, owners

WORK = call("work")
HELLO = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


def hello(server):
    import httpx

    return httpx.post(f"{server.url}/chat/completions", json=HELLO).json()["choices"][0]["message"]["content"]


@chats
@owners
async def test_a_person_is_asked_at_each_limit_before_more_is_spent(name, api, mode, owner):
    server, asked_at = Server.metered(WORK), []

    def person(stop, messages):
        asked_at.append(len(server.requests))
        return len(asked_at) == 3 and "Enough"

    policy = sw.TokenUsageTermination(1).confirmed_by(person)
    async with agent_on(server, name, api, mode, policy, owner) as agent:
        assert not (await agent.run("Work.")).unanswered
    assert (asked_at, server.calls, agent.handle.last_stop.reason) == ([1, 2, 3], 3, "Enough")


@chats
@owners
async def test_nobody_is_asked_about_spend_after_the_answer(name, api, mode, owner):
    policy = sw.TokenUsageTermination(1).confirmed_by(lambda stop, messages: 1 / 0) | sw.KeywordTermination("DONE")
    async with agent_on(Server.metered("DONE"), name, api, mode, policy, owner) as agent:
        assert (await agent.run("Work.")).texts[-1] == "DONE"
    assert "Verdict" in agent.handle.last_stop.reason


@needs("httpx")
@chats
async def test_a_judge_sees_the_tools_and_its_calls_are_spend(name, api, mode):
    shown = []
    with Server("No") as judge:

        def ask(stop, messages):
            shown[:] = messages
            return hello(judge) == "Yes"

        policy = sw.MaxToolCallTermination(1).confirmed_by(ask) | sw.MaxToolCallTermination(3)
        server, block = Server.metered(WORK), sw.stop_when(sw.TokenUsageTermination(10**6))
        async with block, agent_on(server, name, api, mode, policy) as agent:
            await agent.run("Work.")
    assert (server.calls, judge.calls, block.usage.calls) == (3, 2, 5)
    assert [message.type for message in shown].count("ToolCallExecutionEvent") == 2


@chats
async def test_a_button_ends_the_wait_for_an_answer(name, api, mode):
    button, has_ended = sw.ExternalTermination(), threading.Event()

    def person(stop, messages):
        button.set()
        return has_ended.wait(20)

    policy = sw.MaxToolCallTermination(1).confirmed_by(person) | button
    async with agent_on(server := Server.metered(WORK), name, api, mode, policy) as agent:
        await agent.run("Work.")
    has_ended.set()
    assert server.calls == 1 and agent.handle.last_stop.source == "ExternalTermination"


@chats
async def test_a_confirmed_stop_may_wrap_up(name, api, mode):
    policy = sw.MaxToolCallTermination(1).confirmed_by(lambda stop, messages: True).wrap_up()
    async with agent_on(Server.metered(WORK, "The answer"), name, api, mode, policy) as agent:
        assert (await agent.run("Work.")).texts[-1] == "The answer" and agent.handle.last_stop.wrapped_up


@needs("httpx")
def test_a_deadline_is_asked_about_while_a_call_hangs():
    answers = iter([False, True])
    policy = sw.TimeoutTermination(0.1).confirmed_by(lambda stop, messages: next(answers))
    with Server(Reply("Never", hang_after=0)) as server, pytest.raises(sw.Interrupted), sw.stop_when(policy):
        hello(server)
    assert next(answers, None) is None


@needs("httpx")
def test_it_goes_on_after_a_pause():
    asked_at, saved = [], None
    with Server("Fine.") as server:
        policy = sw.MaxMessageTermination(2).confirmed_by(lambda stop, messages: asked_at.append(server.calls))
        for _ in range(5):
            with sw.stop_when(policy, resume=saved) as handle:
                hello(server)
            saved = json.loads(json.dumps(handle.save_state()))
    assert asked_at == [2, 4] and handle.progress().used == 2 and "Fine" not in json.dumps(saved)


@needs("httpx")
def test_a_confirmed_stop_stands_after_a_pause():
    answers = iter(["Enough"])
    policy = sw.MaxMessageTermination(1).confirmed_by(lambda stop, messages: next(answers, False))
    with Server("Fine.") as server:
        with sw.stop_when(policy) as handle:
            hello(server)
        with pytest.raises(sw.Interrupted, match="Enough"), sw.stop_when(policy, resume=handle.save_state()):
            hello(server)
    assert server.calls == 1
