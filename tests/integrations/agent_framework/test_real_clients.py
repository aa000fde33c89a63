"""Microsoft Agent Framework with its real clients, against a server that refuses what the providers refuse."""

import asyncio
import json

import pytest

import stopwhen as sw
from stopwhen._http._models import _model_at
from stopwhen._run._responses import NOT_RUN
from support import NOTHING_MAY_SKIP
from support.server import Reply, Server, call, search, think

if not NOTHING_MAY_SKIP:
    for module in ("agent_framework_orchestrations", "agent_framework_anthropic", "agent_framework_openai"):
        pytest.importorskip(module)

import agent_framework as af
from agent_framework_orchestrations import GroupChatBuilder, HandoffBuilder

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination
from support.cut_streams import RICH, cuts, sdk_client, text_sent
from support.drivers.agent_framework import answer, finish, output_messages, real_client

APIS = [("anthropic", None), ("responses", False), ("responses", True), ("chat", None)]
pytestmark = pytest.mark.parametrize(("api", "store"), APIS)
both_modes = pytest.mark.parametrize("mode", ["plain", "stream"])


class Chat:
    """One conversation, which keeps its history in the way that `kind` names."""

    def __init__(self, kind, api, store, sdk, policy):
        client = real_client(api, "model", sdk)
        self.kind, self.jobs, self.last, self.messages = kind, [], None, []
        options = {
            "tools": [self.work],
            "default_options": {} if store is None else {"store": store},
            "require_per_service_call_history_persistence": kind in ("per-call", "handoff"),
        }
        if kind in ("group", "handoff"):
            agent, other = (af.Agent(client, name=name, **options) for name in ("worker", "other"))
            if kind == "handoff":
                builder = HandoffBuilder(participants=[agent, other]).with_start_agent(agent)
            else:
                builder = GroupChatBuilder(
                    participants=[agent],
                    selection_func=lambda state: "worker",
                    termination_condition=lambda conversation: conversation[-1].text == "Done.",
                    output_from="all",
                )
            self.workflow = with_termination(builder.build(), policy)
        else:
            self.agent = af.Agent(client, middleware=[TerminationMiddleware(policy)], **options)
            self.session = self.agent.create_session()

    async def work(self, job: str = "") -> str:
        self.jobs.append(job)
        return "worked"

    async def say(self, mode, text):
        if self.kind == "by-hand":
            self.messages.append(af.Message("user", [text]))
            reply = (await finish(self.agent, mode, self.messages)).messages
            self.messages += reply
        elif self.kind in ("group", "handoff"):
            given = (
                {"responses": answer(self.last, text)} if self.kind == "handoff" and self.last else {"message": text}
            )
            self.last = await finish(self.workflow, mode, **given)
            reply = [message for message in output_messages(self.last) if message.author_name == "worker"]
        else:
            reply = (await finish(self.agent, mode, text, session=self.session)).messages
        return "".join(content.text for message in reply for content in message.contents if content.type == "text")


@pytest.mark.slow_rows
@pytest.mark.parametrize(
    ("kind", "stride"), [("session", 1), ("per-call", 7), ("by-hand", 9), ("group", 11), ("handoff", 13)]
)
async def test_a_stream_cut_at_any_event_keeps_its_text_and_the_conversation_goes_on(api, store, kind, stride):
    if store and kind == "by-hand":
        store = False  # without a session, nothing names the stored conversation
    replies = cuts(api)[::stride]
    with Server.strict(*(step for reply in replies for step in (reply, "Done."))) as server:
        async with sdk_client(api, server, lambda: handle.stop()) as sdk:
            for reply in replies:
                chat = Chat(kind, api, store, sdk, sw.MaxMessageTermination(9))
                with sw.RunHandle() as handle:
                    assert await chat.say("stream", "Start.") == text_sent(reply, api)
                assert handle.last_stop and not chat.jobs
                assert await chat.say("plain", "Go on.") == "Done.", reply.hang_after
                sent = json.dumps(server.accepted[-1])
                assert "Start." in sent and text_sent(reply, api)[:9] in sent
    assert not server.rejected


@both_modes
@pytest.mark.parametrize("kind", ["session", "per-call", "group", "handoff"])
async def test_a_reply_without_a_price_is_kept_and_its_tool_is_not_run(api, store, kind, mode):
    with Server.strict(Reply(*RICH), Reply("Done.", model="priced")) as server:
        async with sdk_client(api, server) as sdk:
            chat = Chat(kind, api, store, sdk, sw.CostTermination(5, prices={"priced": (1, 1)}))
            with pytest.raises(ValueError, match="price"):
                await chat.say(mode, "Start.")
            _model_at.cache_clear()  # or the model would be refused, since it has had no price
            assert await chat.say(mode, "Go on.") == "Done." and not chat.jobs
    sent = json.dumps([server.accepted[-1], server.rules.stored.get(server.accepted[-1].get("previous_response_id"))])
    assert "One. Two." in sent and sent.count(NOT_RUN) == 1


@both_modes
async def test_the_providers_own_tools_are_no_tool_calls(api, store, mode):
    with Server.strict(Reply(think(), search(), "Found.")) as server, sw.RunHandle() as handle:
        async with sdk_client(api, server) as sdk:
            assert await Chat("session", api, store, sdk, sw.MaxToolCallTermination(1)).say(mode, "Look.") == "Found."
    assert handle.last_stop is None


@both_modes
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("usage", [(None, 600), (0.5, 600), (-5000, 600)])
async def test_odd_usage_counts_as_whole_tokens_from_zero(api, store, mode, usage):
    with Server.strict(Reply(call("work"), usage=usage)) as server, sw.RunHandle() as handle:
        async with sdk_client(api, server) as sdk:
            await Chat("session", api, store, sdk, sw.TokenUsageTermination(1200)).say(mode, "Start.")
    assert handle.last_stop and len(server.accepted) == 2


@pytest.mark.parametrize("kind", ["session", "group", "handoff"])
async def test_a_cancelled_stream_ends_at_once(api, store, kind):
    with Server.strict(Reply("One. Two.", hang_after=3)) as server:
        async with sdk_client(api, server, lambda: task.cancel()) as sdk:
            task = asyncio.ensure_future(Chat(kind, api, store, sdk, sw.TimeoutTermination(600)).say("stream", "Go."))
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(server.client_left.wait)
