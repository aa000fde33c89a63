"""A store that is written at each model call, and only ever appends, gets each message once."""

import asyncio
from types import SimpleNamespace

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP, eventually, let_others_run
from support.server import Pieces, Reply, Server, call, essay, text

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agent_framework_openai")

import agent_framework as af
import openai
from agent_framework.openai import OpenAIChatCompletionClient

from stopwhen._run._responses import INTERRUPTED, NOT_RUN
from stopwhen.integrations.agent_framework import TerminationMiddleware
from support.drivers.agent_framework import cut_texts_of, finish, texts_of

modes = pytest.mark.parametrize("mode", ["plain", "stream"])
#: The stop comes from the only policy, or from the outer or the inner of two.
owners = pytest.mark.parametrize("owner", ["only", "outer", "inner"])


class Rows(af.HistoryProvider):
    """It presses the button during that write, and takes its time before it commits."""

    def __init__(self, button=None, at_write=None):
        super().__init__("rows")
        self.rows, self.button, self.at_write, self.writes = [], button, at_write, 0

    async def get_messages(self, session_id, **options):
        return [af.Message.from_json(row) for row in self.rows]

    async def save_messages(self, session_id, messages, **options):
        self.writes += 1
        for message in messages:
            self.rows.append(message.to_json())
            if self.writes == self.at_write:
                self.button.stop()
                await asyncio.sleep(0.02)

    async def texts(self):
        return [text for text in texts_of(await self.get_messages(None)) if text]


class Button(af.AgentMiddleware):
    """It belongs to the policies after it."""

    def __init__(self):
        self.handle = sw.RunHandle()

    async def process(self, context, call_next):
        with self.handle:
            await call_next()


async def ping() -> str:
    return "pong"


def agent_on(sdk, store, middleware, tool=ping):
    client, options = OpenAIChatCompletionClient("gpt-4o", async_client=sdk), {"context_providers": [store]}
    return af.Agent(
        client, tools=[tool], middleware=middleware, require_per_service_call_history_persistence=True, **options
    )


def guards(owner, button):
    first, second = (TerminationMiddleware(sw.MaxMessageTermination(99)) for _ in range(2))
    return {"only": [button, first], "outer": [button, first, second], "inner": [first, button, second]}[owner]


@modes
@owners
@pytest.mark.parametrize(("at_write", "stored"), [(1, ["go", NOT_RUN]), (2, ["go", "pong", "Done."])])
async def test_a_write_is_not_cut(mode, owner, at_write, stored):
    store = Rows((button := Button()).handle, at_write)
    with Server.strict(call("ping"), "Done.") as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as sdk:
            agent = agent_on(sdk, store, guards(owner, button))
            response = await finish(agent, mode, "go", session=(session := agent.create_session()))
            assert await store.texts() == stored
            # An outer policy takes the inner one for a check that was cut, and withholds the answer.
            assert stored[-1] in texts_of(response.messages) or owner == "outer"
            assert (await agent_on(sdk, store, []).run("again", session=session)).text == "Done."


@modes
@pytest.mark.parametrize("place", ["write", "tool", "model"])
@pytest.mark.parametrize("wraps_up", [False, True])
@pytest.mark.parametrize("has_policy", [False, True])
async def test_the_store_of_an_agent_in_a_tool_can_go_on_after_its_parents_stop(mode, place, wraps_up, has_policy):
    button = sw.ExternalTermination()
    store = Rows(SimpleNamespace(stop=button.set), at_write=1 if place == "write" else None)

    async def work() -> str:
        if place == "tool":
            button.set()
            await asyncio.Event().wait()
        return "worked"

    async def press_in_a_hung_call():
        await eventually(inner.hanging.is_set)
        button.set()

    second = Reply("Never.", hang_after=0) if place == "model" else "Done."
    with (
        Server.strict(call("work"), second, "Done.") as inner,
        Server.strict(call("ask", task="go"), "End.") as outer,
    ):
        async with openai.AsyncOpenAI(base_url=inner.url, api_key="unused") as sdk:
            helper = agent_on(sdk, store, [TerminationMiddleware(sw.MaxMessageTermination(99))] * has_policy, work)
            client = OpenAIChatCompletionClient("gpt-4o", async_client=sdk.with_options(base_url=outer.url))
            guard = TerminationMiddleware(button.wrap_up() if wraps_up else button)
            parent = af.Agent(client, tools=[helper.as_tool(name="ask")], middleware=[guard])
            running = [finish(parent, mode, "Ask."), *([press_in_a_hung_call()] if place == "model" else [])]
            response, *_ = await asyncio.wait_for(asyncio.gather(*running), 20)
            assert response.text == "End." * wraps_up
            assert await store.texts() == ["go", {"write": NOT_RUN, "tool": INTERRUPTED, "model": "worked"}[place]]
            assert (await agent_on(sdk, store, []).run("again")).text == "Done."


@owners
async def test_a_stop_while_the_reader_holds_an_update(owner):
    store, button = Rows(), Button()
    with Server.strict(call("ping"), text(Pieces(["One ", "two ", "three"])), "Done.") as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as sdk:
            agent = agent_on(sdk, store, guards(owner, button))
            async for update in agent.run("go", session=(session := agent.create_session()), stream=True):
                if update.text == "two ":
                    button.handle.stop()
                    await let_others_run()
            assert await store.texts() == ["go", "pong", "One two "]
            assert cut_texts_of(await store.get_messages(None)) == ["One two "]
            assert (await agent_on(sdk, store, []).run("again", session=session)).text == "Done."


@modes
async def test_the_users_message_is_stored_if_a_cap_refuses_the_first_call(mode):
    store = Rows()
    with Server.metered(essay(10)) as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as sdk:
            agent = agent_on(sdk, store, [TerminationMiddleware(sw.TokenUsageTermination(5, hard=True))])
            await finish(agent, mode, "go", session=agent.create_session())
    assert await store.texts() == ["go"] and not server.requests
