"""Hard caps and watched streams in every framework, on its real clients, with its own policy or under a block's."""

import asyncio
import contextlib
import threading
import time
import warnings

import pytest

import stopwhen as sw
from support import eventually
from support.drivers import agent_on
from support.server import Pieces, Reply, Server, call, essay, think
from support.tables import cases, chat_streams, chats, owners, streams, ways

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated by its provider")
NOT_RUN = "Error: the run was stopped, so this tool call was not run."
CHANT = Pieces(["Well. ", *["I will ", "look into ", "that now. "] * 400])


def tokens(limit):
    return sw.TokenUsageTermination(limit, hard=True)


@ways
async def test_a_reply_that_a_cap_cuts_short_is_kept_and_marked(name, api, mode):
    async with agent_on(server := Server.metered(essay(5000)), name, api, mode, tokens(1400)) as agent:
        outcome = await agent.run("Write.")
        text = essay(5000)[: 4 * server.output_tokens]
        assert (len(server.requests), outcome.texts[-1], await agent.cut_texts()) == (1, text, [text])
        assert server.tokens <= 1400 and "cut short" in agent.handle.last_stop.reason


@ways
async def test_a_tool_call_that_a_cap_cuts_short_is_not_run_and_the_conversation_goes_on(name, api, mode):
    server = Server.metered(Reply("Let me see.", call("work", note=str(essay(5000)))), "Done", burst=True)
    async with agent_on(server, name, api, mode, tokens(1400)) as agent:
        outcome = await agent.run("Work.")
        assert (len(server.requests), agent.tool_runs, outcome.unanswered) == (1, 0, set())
        assert "Let me see." in outcome.texts and "cut short" in agent.handle.last_stop.reason
        assert (await agent.run("Go on.")).texts[-1] == "Done"


@pytest.mark.parametrize(("name", "api", "mode"), cases(apis=["responses", "anthropic", "gemini"]))
async def test_a_reply_that_is_cut_short_while_it_thinks_raises_nothing(name, api, mode):
    async with agent_on(server := Server.metered(think(essay(5000))), name, api, mode, tokens(1400)) as agent:
        await agent.run("Think.")
        assert len(server.requests) == 1 and "cut short" in agent.handle.last_stop.reason


@chats
@owners
async def test_a_call_that_does_not_fit_ends_the_run_with_its_messages(name, api, mode, owner):
    async with agent_on(server := Server.metered(call("work")), name, api, mode, tokens(1500), owner) as agent:
        outcome = await agent.run("Work.")
        assert server.tokens <= 1500 and "fit" in agent.handle.last_stop.reason
        assert outcome.texts.count("worked") >= agent.tool_runs > 1 and not outcome.unanswered


@chats
@owners
async def test_of_parallel_tool_calls_only_those_within_a_hard_cap_run(name, api, mode, owner):
    server, policy = Server.metered(Reply(*[call("work")] * 4), Reply(*[call("work")] * 20)), sw.MaxToolCallTermination
    async with agent_on(server, name, api, mode, cap := policy(6, hard=True), owner) as agent:
        outcome = await agent.run("Work.")
        assert (agent.tool_runs, server.calls, outcome.unanswered) == (6, 2, set())
        assert sum(text == NOT_RUN for text in outcome.texts) == 18
        assert agent.handle.last_stop[cap].observed == 6


@streams
async def test_a_reply_that_keeps_repeating_itself_is_cut_and_what_was_seen_is_kept(name, api, mode):
    server = Server.metered(Reply(CHANT, hang_after=600), "Done", drip=0.0005)
    async with agent_on(server, name, api, mode, sw.LoopTermination()) as agent:
        outcome = await agent.run("Write.")
        assert "kept repeating" in agent.handle.last_stop.reason
        assert CHANT.startswith(outcome.texts[-1]) and 20 < len(outcome.texts[-1]) < 2000
        assert await agent.cut_texts() == outcome.texts[-1:]
        await eventually(server.client_left.is_set)
        assert (await agent.run("Go on.")).texts[-1] == "Done"
        assert outcome.texts[-1].strip() in server.served[-1] or "previous_response_id" in server.served[-1].body


@chat_streams
@owners
async def test_tool_arguments_that_keep_repeating_are_cut_and_not_run(name, api, mode, owner):
    asked = {**call("work"), "arguments": Pieces(['{"note": "', *CHANT.pieces])}
    server = Server.metered("Unused", drip=0.0005)
    server.step_for = lambda request: Reply(asked, hang_after=600)
    async with agent_on(server, name, api, mode, sw.LoopTermination(), owner) as agent:
        outcome = await agent.run("Work.")
        assert "tool arguments" in agent.handle.last_stop.reason
        assert (agent.tool_runs, server.calls, outcome.unanswered) == (0, 1, set())


class NoSecret(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return "A secret" if "sk-1" in chunk.recent else None


@chats
@pytest.mark.parametrize("patches", ["1", "0"])
async def test_a_guard_sees_each_reply_once_whether_it_is_streamed_or_not(name, api, mode, patches, monkeypatch):
    class Guard(NoSecret):
        def check_chunk(self, chunk):
            heard.append(chunk.text)
            return super().check_chunk(chunk)

    monkeypatch.setenv("STOPWHEN_PATCH", patches)
    heard, server = [], Server.metered(call("work"), call("work", key="sk-1"), "Done.")
    async with agent_on(server, name, api, mode, Guard()) as agent:
        await agent.run("Tell.")
    assert "".join(heard).replace(" ", "").startswith('{}{"key":"sk-1') and "".join(heard).count("key") == 1
    assert (agent.tool_runs, agent.handle.last_stop.reason) == (1, "A secret")


@chat_streams
@owners
async def test_a_custom_condition_cuts_a_stream_before_the_chunk_that_it_objects_to(name, api, mode, owner):
    server = Server.metered(Pieces(["The key ", "is sk", "-123", " indeed."]), drip=0.02)
    async with agent_on(server, name, api, mode, NoSecret(), owner) as agent:
        outcome = await agent.run("Tell.")
        assert "The key is sk".startswith(outcome.texts[-1]) and agent.handle.last_stop.reason == "A secret"


@pytest.mark.parametrize(
    ("name", "api", "mode"),
    [
        case
        for case in cases(apis=["chat"], streamed=True)
        if case.values[0] != "langgraph" and case.values[2] == "stream"
    ],
)
@pytest.mark.parametrize("patches", ["1", "0"])
async def test_a_stream_that_stalls_is_idle_and_its_text_is_kept(name, api, mode, patches, monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", patches)
    server = Server.metered(Reply(Pieces(["The ", "first ", "half", "."]), hang_after=4))
    async with agent_on(server, name, api, mode, sw.IdleTermination(30)) as agent:
        clock = [0.0]
        monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: clock[0])
        running = asyncio.ensure_future(agent.run("Write."))
        await eventually(server.hanging.is_set)
        await eventually(lambda: agent.seen() == "The first half")
        clock[0] = 31
        agent.policy.check_again()
        assert (await running).texts[-1:] == await agent.cut_texts() == ["The first half"]
        assert agent.handle.last_stop.reason == "Nothing happened for 30 seconds"


@chats
@pytest.mark.parametrize("by", ["deadline", "handle"])
async def test_a_hung_call_is_cut_in_every_mode(name, api, mode, by, clock):
    if (name, mode.startswith("sync")) == ("langgraph", False):
        pytest.skip("an edge cuts no node that is awaited")
    server = Server(Reply("Late.", hang_after=0))
    async with agent_on(server, name, api, mode, deadline := sw.TimeoutTermination(60)) as agent:
        run = asyncio.ensure_future(agent.run("Hello."))
        await eventually(server.hanging.is_set)
        if by == "handle":
            agent.handle.stop()
        else:
            clock.now += 61
            deadline.check_again()
        assert "Hello." in (await run).texts
        await eventually(server.client_left.is_set)
        assert agent.handle.last_stop.reason.startswith("Timeout" if by == "deadline" else "External")


@chat_streams
async def test_a_stream_that_is_cut_is_charged_also_where_http_does_not_show_it(name, api, mode, monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", "0")
    budget = sw.Budget(10**6)
    policy = sw.LoopTermination() | sw.BudgetTermination(budget)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sw.StopwhenWarning)  # that the cut reply has no usage
        async with agent_on(Server(CHANT), name, api, mode, policy) as agent:
            await agent.run("Write.")
            seen = len((await agent.cut_texts())[0])
    assert seen / 5 < (await budget.status()).tokens < seen


@chats
async def test_a_tools_thread_makes_no_call_after_a_cut(name, api, mode):
    if name == "langgraph":
        pytest.skip("an edge cuts no node")
    server = Server(call("work"), Reply("Late.", hang_after=0), "Too late.")
    async with agent_on(server, name, api, mode, sw.TokenUsageTermination(10**6), place="def tool") as agent:
        ask, has_ended = agent.ask_sync, threading.Event()

        def ask_again_after_any_error(place):
            for _ in range(2):
                with contextlib.suppress(sw.Interrupted):
                    ask(place)
                time.sleep(0.05)
            has_ended.set()

        agent.ask_sync = ask_again_after_any_error
        run = asyncio.ensure_future(agent.run("Work."))
        await eventually(server.hanging.is_set)
        agent.handle.stop()
        await run
        await eventually(has_ended.is_set)
        assert len(server.requests) == 2


@chats
async def test_a_tools_hung_call_gives_way_to_the_last_call(name, api, mode):
    if name == "langgraph":
        pytest.skip("an edge cuts no node")
    server, button = Server(call("work"), Reply("Late.", hang_after=0), "The answer."), sw.ExternalTermination()
    async with agent_on(server, name, api, mode, button.wrap_up(), place="def tool") as agent:
        run = asyncio.ensure_future(agent.run("Work."))
        await eventually(server.hanging.is_set)
        button.set()
        assert (await run).texts[-1] == "The answer." and agent.handle.last_stop.wrapped_up
