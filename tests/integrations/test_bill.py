"""What a run is charged is the provider's bill: real frameworks and SDKs, against a server that keeps its own count."""

import asyncio
import contextlib

import pytest

import stopwhen as sw
from support import eventually
from support.bills import BILLS, Listener, charged_and_due
from support.drivers import ASIDE, FRAMEWORKS, marks_for, on_server
from support.server import Reply, Server, call

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated by its provider")

#: The details that a framework drops, so that with STOPWHEN_PATCH=0 a call is priced as if it had none of them.
DROPPED = {
    ("autogen", "chat"): ("cache", "tier"),
    ("autogen", "chat audio"): ("audio",),
    ("langchain", "gemini"): ("audio",),
    ("langgraph", "gemini"): ("audio",),
    ("openai_agents", "chat"): ("tier",),
    ("openai_agents", "chat audio"): ("audio",),
    ("openai_agents", "responses"): ("tier",),
    ("agent_framework", "chat", "plain"): ("tier",),
}
#: Code here holds the model's reply while it asks, so its refusal takes that reply along.
#: A reply that is paid for is still checked there.
CHECKS = (
    "parallel guardrail",
    "condition",
    "output guardrail",
    "output validator",
    "after_model",
    "after_agent",
    "after_run",
    "chat middleware",
    "agent middleware",
    "wrap_model_call",
    "after_model_request",
)


def case(name, *values, api="chat"):
    return pytest.param(name, *values, marks=marks_for(name, api))


MODES = [case(name, mode) for name, framework in FRAMEWORKS.items() for mode in framework.modes]
TABLE = [
    case(name, key, mode, api=bill.api)
    for name, framework in FRAMEWORKS.items()
    for key, bill in BILLS.items()
    for mode in framework.modes
    if bill.api in framework.clients
]
PLACES = [
    case(name, place, mode)
    for name, framework in FRAMEWORKS.items()
    for place in framework.places
    for mode in framework.modes
    if not (place == "def tool" and mode.startswith("sync"))  # there, that is the "tool"
]


@pytest.mark.parametrize(("name", "bill", "mode"), TABLE)
async def test_tokens_and_dollars_are_the_providers(name, bill, mode):
    charged, due = await charged_and_due(name, BILLS[bill], mode)
    assert charged == due


@pytest.mark.parametrize(("name", "bill", "mode"), TABLE)
async def test_without_patching_they_are_as_exact_as_the_framework(name, bill, mode, monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", "0")
    dropped = DROPPED.get((name, bill, "stream" if "stream" in mode else "plain"), DROPPED.get((name, bill), ()))
    charged, due = await charged_and_due(name, BILLS[bill], mode, without=dropped)
    assert charged == due


@pytest.mark.parametrize("name", [case("openai_agents")])
async def test_the_agents_sdk_keeps_audio_in_its_raw_usage(name, monkeypatch):
    import agents

    monkeypatch.setenv("STOPWHEN_PATCH", "0")
    monkeypatch.setattr("support.drivers.openai_agents.SETTINGS", agents.ModelSettings(preserve_raw_usage=True))
    charged, due = await charged_and_due(name, BILLS["chat audio"], "async")
    assert charged == due


def conversation(request):
    """A tool call and an answer for each task, and an answer to each question on the side."""
    if ASIDE in request:
        return "assistant"  # a selector takes it for a name
    if request.body["messages"][-1]["role"] == "tool":
        return "Done"
    (tool,) = request.body["tools"]
    return call("work", **dict.fromkeys(tool["function"]["parameters"].get("properties", ()), "Go"))


async def run_on_budget(name, place, mode, calls):
    """Gives, for each call that was made, whether it was on the side."""
    budget, listener = sw.Budget(max_total_token=100 * calls), Listener()

    async def judge(messages):
        await agent.ask("condition") if not agent.blocks else agent.ask_sync("condition")
        return False

    policy = sw.BudgetTermination(budget) | listener | sw.FunctionalTermination(judge)
    with Server(conversation) as server:
        async with on_server(name, "chat", mode, server, policy, place=place) as agent:
            with sw.RunHandle() as handle:
                outcome = await agent.run("Hello")
            made, own = server.calls, [request for request in server.served if ASIDE not in request]
            assert made <= calls + 2 * (place in CHECKS)
            if not any(event.metadata.get("estimated") for event in listener.heard) or place != "parallel guardrail":
                assert (await budget.status()).tokens == server.tokens
                assert [type(event).__name__ for event in listener.heard] == ["ModelUsageEvent"] * made
            assert not outcome.unanswered
            assert "Hello" in outcome.texts
            assert ("Done" in outcome.texts) == (len(own) == 2)
            if made >= calls:
                assert "budget" in handle.last_stop.reason.lower()
                await budget.set_limits(max_total_token=10**6)
                agent.is_curious = False
                outcome = await agent.run("Go on")
            assert "Done" in outcome.texts and not outcome.unanswered
    return [ASIDE in request for request in server.served[:made]]


@pytest.mark.parametrize(("name", "place", "mode"), PLACES)
async def test_calls_on_the_side_count_once_and_a_budget_may_run_out_at_any_of_them(name, place, mode):
    aside = await run_on_budget(name, place, mode, 99)
    assert any(aside)
    # A refusal at the last stage of the conversation that has one, or in one mode at every stage.
    stages = {aside[:calls].count(False): calls for calls in range(1, len(aside)) if aside[calls]} or {0: 1}
    for calls in stages.values() if mode == "async" else [max(stages.values())]:
        assert len(await run_on_budget(name, place, mode, calls)) >= calls


@contextlib.asynccontextmanager
async def billed(name, mode, *script, budget=None, api="chat", edit=lambda sent: sent, **options):
    """An agent, with its `budget`, the usage events that a condition has `heard`, and its `handle`."""
    budget, listener = budget or sw.Budget(max_total_token=10**6), Listener()
    with Server(*script, edit=edit) as server, sw.RunHandle() as handle:
        async with on_server(name, api, mode, server, sw.BudgetTermination(budget) | listener, **options) as agent:
            agent.budget, agent.heard, agent.handle = budget, listener.heard, handle
            yield agent


async def spent(agent):
    return (await agent.budget.status()).tokens


def estimates(agent):
    return [event.metadata.get("estimated") for event in agent.heard]


@pytest.mark.parametrize(("name", "mode"), MODES)
async def test_a_refused_request_is_free_and_its_retry_is_not_sent_on_a_spent_budget(name, mode):
    def failing(request):
        attempt = len(agent.server.requests)
        if attempt == 3:  # another run has spent the rest meanwhile
            asyncio.run(agent.budget.set_limits(max_total_token=100))
        return 500 if attempt in (1, 3) else conversation(request)

    async with billed(name, mode, failing, retries=2) as agent:
        outcome = await agent.run("Hello")
        assert (len(agent.server.requests), await spent(agent), estimates(agent)) == (3, 100, [None])
        assert (outcome.texts[:2], outcome.unanswered) == (["Hello", "worked"], set())
        assert "Budget" in agent.handle.last_stop.reason
        await agent.budget.set_limits(max_total_token=1000)
        assert (await agent.run("Go on")).texts[-1] == "Done"


@pytest.mark.parametrize(("name", "mode"), [case for case in MODES if "stream" not in case.values[1]])
async def test_a_reply_that_the_framework_raises_on_is_charged(name, mode):
    choices = [] if name == "openai_agents" else [{"finish_reason": "stop"}]
    async with billed(name, mode, "Done", edit=lambda sent: {**sent, "choices": choices}) as agent:
        with pytest.raises(Exception):  # noqa: B017
            await agent.run("Hello")
        assert await spent(agent) == agent.server.tokens > 0


def reject_replies(agent):
    """The framework asks again for ever."""
    if hasattr(agent, "graph"):
        from langchain.agents.middleware import AgentMiddleware, ModelRetryMiddleware

        class Rejecting(AgentMiddleware):
            def wrap_model_call(self, request, handler):
                raise ValueError(handler(request))

            async def awrap_model_call(self, request, handler):
                raise ValueError(await handler(request))

        agent.build(ModelRetryMiddleware(max_retries=5, initial_delay=0, jitter=False, on_failure="error"), Rejecting())
    else:
        from pydantic_ai import ModelRetry

        @agent.agent.output_validator
        def reject(output):
            raise ModelRetry("Again")


@pytest.mark.parametrize(
    ("name", "mode"),
    [case("langchain", mode) for mode in FRAMEWORKS["langchain"].modes] + [case("pydantic_ai", "async")],
)
@pytest.mark.usefixtures("refused_retry")
async def test_rejected_replies_are_charged_and_end_with_the_budget(name, mode):
    async with billed(name, mode, "Wrong", budget=sw.Budget(max_total_token=200)) as agent:
        reject_replies(agent)
        assert "Hello" in (await agent.run("Hello")).texts
        assert (agent.server.calls, await spent(agent), estimates(agent)) == (2, 200, [None, None])
        assert "Budget" in agent.handle.last_stop.reason


@pytest.mark.parametrize(("name", "mode"), MODES)
async def test_a_reply_without_usage_is_charged_an_estimate(name, mode):
    async with billed(name, mode, Reply("Some words. " * 20, usage=None)) as agent:
        await agent.run("Hello")
        assert estimates(agent) == ["true"]
        assert 60 < await spent(agent) < 400


ENDINGS = [
    case(name, api, ending, api=api)
    for name, framework in FRAMEWORKS.items()
    for api in ("chat", "anthropic")
    for ending in ("cut", "abandoned")
    if api in framework.clients and (name, ending) != ("langgraph", "cut")  # an edge cuts no node
]


@pytest.mark.parametrize(("name", "api", "ending"), ENDINGS)
async def test_a_stream_that_ends_early_is_charged_an_estimate(name, api, ending):
    async with billed(name, "stream", Reply("Some words. " * 20, hang_after=3), api=api) as agent:
        running = asyncio.ensure_future(agent.run("Hello"))
        await eventually(agent.server.hanging.is_set)
        if ending == "cut":
            agent.handle.stop()
            await running
            assert estimates(agent) == ["true"]
        else:
            # Before Python 3.12, `wait_for` loses a cancel that meets a chunk, and LangChain reads with it.
            await eventually(lambda: len(agent.seen()) == (240 if api == "chat" else 120) or name != "langgraph")
            running.cancel()
            await asyncio.wait([running])
            if hasattr(agent, "result"):  # the Agents SDK's run outlives its reader
                agent.result.cancel()
        await eventually(lambda: spent(agent))
        assert await spent(agent) < 400


@pytest.mark.parametrize("patches", ["1", "0"])
@pytest.mark.parametrize(("name", "mode"), [case for case in MODES if case.values[0].startswith(("autogen", "lang"))])
async def test_a_hit_of_a_local_cache_is_free(name, mode, patches, monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", patches)
    async with billed(name, mode, "Done", caches=True) as agent:
        for _ in range(2):
            await agent.forget()
            assert (await agent.run("Hello")).texts[-1] == "Done"
        assert (agent.server.calls, await spent(agent), len(agent.heard)) == (1, 100, 1)


@pytest.mark.filterwarnings("ignore:.*(cost|pric)")  # Pydantic AI's own
@pytest.mark.parametrize(("name", "mode"), MODES)
async def test_a_model_without_a_price_matters_only_to_a_limit_in_dollars(name, mode):
    async with billed(name, mode, conversation, model="homemade") as agent:
        assert (await agent.run("Hello")).texts[-1] == "Done"
    async with billed(name, mode, "Done", model="homemade", budget=sw.Budget(max_usd=1)) as agent:
        with pytest.raises((ValueError, RuntimeError), match="No price is known for the model 'homemade'"):
            await agent.run("Hello")
        assert (agent.server.calls, await spent(agent)) == (1, 100)
        assert "Done" in await agent.kept()


@pytest.mark.parametrize("name", [case("langgraph")])
async def test_a_refused_node_leads_only_to_on_stop_where_a_refusal_ends_the_graph(name):
    from langgraph.graph import START, MessagesState, StateGraph

    from stopwhen.integrations.langchain import unless_stopped

    async with billed(name, "sync", "Fine", place="node") as agent:
        visited, builder = [], StateGraph(MessagesState)
        for node in ("check", "publish", "sorry"):
            builder.add_node(node, lambda state, node=node: visited.append(node) or agent.ask_sync("node"))
        edge = unless_stopped(sw.TokenUsageTermination(100), "check", on_stop="sorry")
        builder.add_conditional_edges(START, edge).add_edge("check", "publish").compile().invoke({"messages": "Hi"})
        assert (visited, agent.server.calls) == (["check", "sorry"], 1)


@pytest.mark.parametrize("name", [case("langchain")])
async def test_the_node_that_starts_an_agents_meter_is_not_in_its_updates(name):
    async with billed(name, "async", "Done") as agent:
        assert [list(update) async for update in agent.graph.astream({"messages": "Hi"})] == [["model"]]


@pytest.mark.parametrize("name", [case("pydantic_ai")])
@pytest.mark.parametrize("reader", ["stream_output", "stream_text"])
async def test_a_validator_is_refused_for_partial_output_without_an_error_and_checks_the_whole(name, reader):
    async with billed(name, "stream", "Done", place="output validator", budget=sw.Budget(100)) as agent:
        async with agent.agent.run_stream("Hello") as result:
            async for _ in getattr(result, reader)(debounce_by=None):
                pass
        assert result.all_messages()[-1].text == "Done"
        assert (agent.server.calls, await spent(agent)) == (4, 400)
