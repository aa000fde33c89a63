"""A record of a run without a limit, replayed, stops where a live run with that limit does."""

import dataclasses
import json

import pytest

import stopwhen as sw
from stopwhen.messages import TextMessage, ToolCallRequestEvent
from stopwhen.testing import replay
from support import needs
from support.drivers import ASIDE, marks_for, on_server
from support.sdks import REQUIRED, connected
from support.server import Reply, Server, call

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated by its provider")
SCRIPT = [*(Reply("Next.", call("work", step=step)) for step in ("look", "check", "refund", "mail")), "All done."]


class NoRefund(sw.TerminationCondition):
    mid_turn = True

    def check(self, messages):
        asked = (call for one in messages if isinstance(one, ToolCallRequestEvent) for call in one.content)
        return "A refund" if any("refund" in call.arguments for call in asked) else None


POLICIES = {
    "a veto": NoRefund,
    "tool calls": lambda: sw.MaxToolCallTermination(2),
    "tokens": lambda: sw.TokenUsageTermination(250),
    "dollars": lambda: sw.CostTermination(0.001),
    "a budget": lambda: sw.BudgetTermination(sw.Budget(150)),
    "text": lambda: sw.TextMentionTermination("All done"),
}


def of_langchain(agent):
    from langchain_core.load import dumps
    from langchain_core.messages import messages_to_dict

    messages = agent.messages
    dumped = [[message.model_dump() for message in messages], messages_to_dict(messages)]
    return [dumps({"messages": messages}), *map(json.dumps, dumped), {"messages": messages}]


def of_pydantic_ai(agent):
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    return [ModelMessagesTypeAdapter.dump_json(agent.messages), agent.messages]


async def live(name, policy, script=SCRIPT, **options):
    with Server(*script) as server, sw.RunHandle() as handle:
        async with on_server(name, "chat", "async", server, policy, **options) as agent:

            def work(step: str) -> str:
                """Does one step."""
                return step

            if not options:
                agent.tool = lambda: work
                agent.build()
            if name == "autogen":
                result = await agent.team.run(task="Go.")
                records = [result, result.model_dump_json(), json.dumps(await agent.team.save_state(), default=str)]
            else:
                await agent.run("Go.")
                records = {"langchain": of_langchain, "pydantic_ai": of_pydantic_ai}[name](agent)
    return records, handle.last_stop, server


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize("name", [pytest.param(n, marks=marks_for(n)) for n in ("autogen", "langchain", "pydantic_ai")])
async def test_the_same_reason_and_the_same_saving(name, policy):
    records, _, whole = await live(name, sw.TokenUsageTermination(10**6))
    _, stop, part = await live(name, policy())
    for record in records:
        result = replay(policy(), record)
        assert (result.reason, result.tokens_saved) == (stop.reason, whole.tokens - part.tokens)
        assert result.usd_saved == pytest.approx((whole.calls - part.calls) * 0.00055)


@pytest.mark.parametrize("name", [pytest.param("autogen", marks=marks_for("autogen"))])
async def test_a_user_can_assert_that_it_stops_before_the_refund(name):
    (result, *_), _, _ = await live(name, sw.ExternalTermination())
    for policy in (NoRefund(), sw.MaxToolCallTermination(2)):
        kept = result.messages[: replay(policy, result).index + 1]
        assert [part.content for one in kept if "Execution" in one.type for part in one.content] == ["look", "check"]


@pytest.mark.parametrize("name", [pytest.param("autogen", marks=marks_for("autogen"))])
@pytest.mark.parametrize("place", ["selector", "tool", "subagent"])
@pytest.mark.parametrize("calls", [1, 2, 3])
async def test_calls_that_no_message_reports_are_replayed_too(name, place, calls):
    def script(request):
        tools = request.body.get("tools")
        if ASIDE in request and (not tools or place == "selector"):
            return "assistant"
        return call("work", **dict.fromkeys(tools[0]["function"]["parameters"].get("properties", ()), "Go"))

    policy = sw.CostTermination(0.00055 * calls - 1e-9)
    (result, as_json, _), stop, _ = await live(name, policy, [script], place=place)
    assert replay(policy, result).reason == replay(policy, as_json).reason == stop.reason


@needs(*REQUIRED)
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize(
    "policy", [sw.LoopTermination(), sw.MaxToolCallTermination(2), sw.TextMentionTermination("Oslo")], ids=repr
)
async def test_a_providers_message_list_stops_where_a_block_does(api, policy):
    with Server(*[call("search", query="Oslo")] * 6, "Done") as server:
        async with connected(api, "sync", server) as sdk:
            await sdk.work("Go")
            body = server.served[-1].body
            server.served.clear()
            with pytest.raises(sw.Interrupted) as live_stop, sw.stop_when(policy):
                await sdk.work("Go")
    history = body.get("messages") or body["input"]
    result = replay(policy, json.dumps(history))
    assert (result.reason, result.index, result.messages) == (str(live_stop.value), 2 * server.calls, len(history))


@pytest.mark.skipif("metadata" not in TextMessage.model_fields, reason="this AutoGen's messages have no metadata")
def test_the_notes_on_a_runs_calls_open_as_they_were_stored():
    stored = {
        "type": "TextMessage",
        "source": "writer",
        "content": "Hi",
        "metadata": {
            "stopwhen_calls": '[{"source":"selector","tokens":[100,2],"model":"m","units":{"cache_read_tokens":80}}]',
            "stopwhen_calls_after": '[{"source":"selector","tokens":[10,1],"model":"m"}]',
        },
    }
    policy = sw.CostTermination(13.1, prices={"m": (100_000, 1_000_000, 10_000)}) | sw.TokenUsageTermination(113)
    result = replay(policy, [stored])
    assert result.index == 0 and dataclasses.astuple(result)[2:] == (0, 0, 0.0, 1)
    assert replay(sw.CostTermination(4.8, prices={"m": (100_000, 1_000_000, 10_000)}), [stored]).index == -1
