"""A history that was cut is one that the provider accepts, with the OpenAI Agents SDK's own models."""

import asyncio
import contextlib

import pytest

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN
from stopwhen.messages import ToolCallRequestEvent
from support import NOTHING_MAY_SKIP
from support.server import Reply, Server, call, events_of, search, think

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
import openai

from stopwhen.integrations.openai_agents import TerminationRunner
from support.custom import never
from support.drivers.openai_agents import MODELS, run_in

RICH = think(), "Looking.", search(), think(), call("quick"), call("slow")


class Conversation:
    def __init__(self, api, server, client, session):
        self.server, self.session, self.handle = server, session, sw.RunHandle()
        done = asyncio.Event()

        async def quick() -> str:
            return "quick result"

        async def slow() -> str:
            await done.wait()
            self.handle.stop()
            await asyncio.Event().wait()

        class Hooks(agents.AgentHooks):
            async def on_tool_end(self, *arguments):
                done.set()

        self.slow = agents.function_tool(slow)
        tools = [agents.function_tool(quick), self.slow, *([agents.WebSearchTool()] if api == "responses" else [])]
        self.agent = agents.Agent("a", model=MODELS[api]("gpt-4o", client), tools=tools, hooks=Hooks())

    async def run(self, mode, policy, input="go"):
        with self.handle:
            return await run_in(mode, TerminationRunner(policy), self.agent, input, session=self.session)

    async def go_on(self, result):
        """In each of the SDK's three ways."""
        runner, again = TerminationRunner(never()), {"role": "user", "content": "again"}
        self.server.script = [Reply("end")]
        for input, session in [([*result.to_input_list(), again], None), ([again], self.session)]:
            assert (await runner.run(self.agent, input, session=session)).final_output == "end"
        assert (await runner.run(self.agent, result.to_state())).final_output == "end"
        assert not self.server.rejected
        return [str(request) for request in self.server.accepted[-3:]]


@contextlib.asynccontextmanager
async def conversation(api, *steps):
    with Server.strict(*steps) as server, contextlib.closing(agents.SQLiteSession("test")) as session:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused", max_retries=0) as client:
            yield Conversation(api, server, client, session)


@pytest.mark.slow_rows
@pytest.mark.parametrize("api", MODELS)
async def test_a_cut_at_each_event_of_a_reply(api):
    async with conversation(api) as talk:
        for events in [None, *range(len(events_of(Reply(*RICH), api)))]:
            talk.handle, talk.server.script = sw.RunHandle(), [Reply(*RICH, hang_after=events or 0)]
            talk.server.hanging.clear()
            await talk.session.clear_session()
            running = asyncio.ensure_future(talk.run("plain" if events is None else "stream", never()))
            assert await asyncio.to_thread(talk.server.hanging.wait, 60)
            await asyncio.sleep(0.01)  # for the client to read what was sent
            talk.handle.stop()
            assert all("'go'" in request for request in await talk.go_on(await running))


@pytest.mark.parametrize("api", MODELS)
@pytest.mark.parametrize("mode", ["plain", "stream"])
@pytest.mark.parametrize("how", ["cut", "veto", "veto of a reply that ends in thought", "approved"])
async def test_a_stop_at_the_tools(api, mode, how):
    veto = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallRequestEvent) for m in batch))
    veto.mid_turn = True
    async with conversation(api, Reply(*RICH, *([think()] if "thought" in how else []))) as talk:
        input, talk.slow.needs_approval = "go", how == "approved"
        if how == "approved":
            paused = await talk.run(mode, never())
            input = paused.to_state()
            input.approve(paused.interruptions[0])
            talk.handle.stop()
        result = await talk.run(mode, veto if "veto" in how else never(), input)
        for request in await talk.go_on(result):
            assert "Looking." in request and (INTERRUPTED if how == "cut" else NOT_RUN) in request
            assert ("quick result" in request) == ("veto" not in how)


@pytest.mark.parametrize("api", MODELS)
@pytest.mark.parametrize("mode", ["plain", "stream"])
@pytest.mark.parametrize("usage", [None, (-5, -5), (None, None), (1.5, 2.0)])
async def test_odd_usage_does_what_it_does_without_us(api, mode, usage):
    async def outcome(runner):
        try:
            return (await run_in(mode, runner, talk.agent, "go")).final_output
        except (TypeError, ValueError) as error:
            return type(error)

    seen = []
    async with conversation(api, Reply("end", usage=usage)) as talk:
        ours = await outcome(TerminationRunner(sw.FunctionalTermination(seen.extend)))
        assert ours == await outcome(agents.Runner)
    counts = [count for m in seen if m.models_usage for count in vars(m.models_usage).values()]
    assert bool(counts) == (ours == "end") and all(type(count) is int and count >= 0 for count in counts)
