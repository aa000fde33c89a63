"""Pydantic AI with its real models, against a server that refuses what the providers refuse."""

import asyncio
import json

import pytest

import stopwhen as sw
from stopwhen._http._models import _model_at
from stopwhen._run._responses import NOT_RUN
from support import NOTHING_MAY_SKIP
from support.server import Reply, Server

if not NOTHING_MAY_SKIP:
    for module in ("pydantic_ai", "anthropic", "openai"):
        pytest.importorskip(module)

from pydantic_ai import Agent, WebSearchTool, capture_run_messages
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.messages import TextPart

from stopwhen.integrations.pydantic_ai import TerminationCapability
from support.cut_streams import RICH, cuts, sdk_client, text_sent
from support.drivers.pydantic_ai import MODES, parts_of, real_model, run_in

pytestmark = [
    pytest.mark.parametrize(
        ("api", "store"), [("anthropic", False), ("responses", False), ("responses", True), ("chat", False)]
    ),
    pytest.mark.filterwarnings("ignore:Model .* is deprecated"),
]
STREAMED = ("stream", "events", "handler", "iter_stream")
ASYNC = [mode for mode in MODES if mode != "sync"]  # a client belongs to one loop


def agent_for(api, store, sdk, policy, jobs):
    async def work(job: str = "") -> str:
        jobs.append(job)
        return "worked"

    model = real_model(api, "claude-sonnet-4-6" if api == "anthropic" else "gpt-5", sdk)
    capabilities = [] if api == "chat" else [NativeTool(WebSearchTool())]
    capabilities += [] if policy is None else [TerminationCapability(policy)]
    settings = {"openai_previous_response_id": "auto"} if store else None
    return Agent(model, tools=[work], capabilities=capabilities, model_settings=settings)


@pytest.mark.slow_rows
@pytest.mark.parametrize(("mode", "stride"), [("stream", 1), ("events", 3), ("handler", 11), ("iter_stream", 13)])
async def test_a_stream_cut_at_any_event_keeps_its_text_and_the_conversation_goes_on(api, store, mode, stride):
    replies, jobs = cuts(api)[::stride], []
    with Server.strict() as server:
        async with sdk_client(api, server, lambda: handle.stop()) as sdk:
            agent = agent_for(api, store, sdk, sw.MaxMessageTermination(9), jobs)
            for reply in replies:
                server.script = [reply]
                with sw.RunHandle() as handle:
                    _, messages = await run_in(mode, agent, "Start.")
                assert handle.last_stop and not jobs
                assert "".join(part.content for part in parts_of(messages, TextPart)) == text_sent(reply, api)
                server.script = [Reply("Done.")]
                follower = agent if mode == "stream" else agent_for(api, store, sdk, None, jobs)
                assert (await follower.run("Go on.", message_history=messages)).output == "Done."
    assert not server.rejected


@pytest.mark.parametrize("mode", ASYNC)
@pytest.mark.parametrize("blocks", [RICH, RICH[-2:], RICH[:4]], ids=["text-and-call", "call", "text"])
async def test_a_reply_without_a_price_is_kept_and_its_tool_is_not_run(api, store, mode, blocks):
    jobs = []
    with Server.strict(Reply(*blocks, model="unknown"), Reply("Done.", model="priced")) as server:
        async with sdk_client(api, server) as sdk:
            agent = agent_for(api, store, sdk, sw.CostTermination(5, prices={"priced": (1, 1)}), jobs)
            with capture_run_messages() as messages, pytest.raises(ValueError, match="price"):
                await run_in(mode, agent, "Start.")
            _model_at.cache_clear()  # or the model would be refused, since it has had no price
            assert (await agent.run("Go on.", message_history=messages)).output == "Done." and not jobs
    assert messages[1].usage.output_tokens == 40 and bool(messages[1].text) == ("One. Two." in blocks)
    assert json.dumps(server.accepted[-1]).count(NOT_RUN) == (RICH[-1] in blocks)


@pytest.mark.parametrize("mode", STREAMED)
async def test_a_cancelled_stream_ends_at_once(api, store, mode):
    with Server.strict(Reply("One. Two.", hang_after=3)) as server:
        async with sdk_client(api, server, lambda: task.cancel()) as sdk:
            task = asyncio.ensure_future(
                run_in(mode, agent_for(api, store, sdk, sw.TimeoutTermination(600), []), "Go.")
            )
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(server.client_left.wait)
