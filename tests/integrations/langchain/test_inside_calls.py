"""Watched streams, kept text and hard caps, with models in this process, pauses, typed output and subagents."""

import asyncio
import contextlib
import itertools
from typing import Any

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import CUT, NOT_RUN
from support import NOTHING_MAY_SKIP, needs
from support.drivers import Call, Model, Reply
from support.server import Pieces, Server, call, essay

if not NOTHING_MAY_SKIP:
    pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support.drivers.langchain import Scripted, before_stand_in, run_graph, unanswered

GO = {"messages": ["Go."]}
THREAD = {"configurable": {"thread_id": "1"}}
SECRET = ["The key ", "is sk", "-123", " indeed."]
HANG = object()


class Streaming(BaseChatModel):
    pieces: Any
    #: How each call was made.
    ways: list = []  # noqa: RUF012
    _llm_type = "streaming"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.ways.append("whole")
        return ChatResult(generations=[ChatGeneration(message=AIMessage("".join(self.pieces)))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        self.ways.append("streamed")
        for piece in itertools.takewhile(lambda piece: piece is not HANG, self.pieces):
            piece = piece() if callable(piece) else piece
            yield ChatGenerationChunk(message=AIMessageChunk(piece) if isinstance(piece, str) else piece)

    async def _astream(self, *arguments, **options):
        for chunk in self._stream(*arguments, **options):
            yield chunk
        if HANG in self.pieces:
            await asyncio.Event().wait()


class NoSecret(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return f"A secret in {chunk.kind}" if "sk-1" in chunk.recent else None


def agent(policy, model, tools=(), *middleware, **options):
    middleware = [TerminationMiddleware(policy), *middleware]
    return create_agent(model, list(tools), middleware=middleware, checkpointer=InMemorySaver(), **options)


def graph(policy, model, tools=(), *, tool_node=None, **options):
    builder = StateGraph(MessagesState).add_node("tools", tool_node or ToolNode(list(tools)))
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    for node in (START, "tools"):
        builder.add_conditional_edges(node, unless_stopped(policy, "model"))
    route = unless_stopped(policy, lambda state: tools_condition(state) == "tools")
    builder.add_conditional_edges("model", route, {True: "tools", False: END, END: END})
    return builder.compile(InMemorySaver(), **options)


both = pytest.mark.parametrize("build", [agent, graph])
streamed = pytest.mark.parametrize("mode", ["stream", "sync_stream"])
whole = pytest.mark.parametrize("mode", ["plain", "sync"])


def stored(app):
    return app.get_state(THREAD).values["messages"]


def cut(app):
    return [message.content for message in stored(app) if message.response_metadata.get(CUT) == "true"]


@both
@whole
async def test_a_condition_that_wants_chunks_does_not_make_a_call_stream(build, mode):
    await run_graph(app := build(NoSecret(), model := Streaming(pieces=SECRET)), GO, mode, THREAD)
    assert (model.ways, cut(app)) == (["whole"], [])


@both
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_reader_gets_the_kept_text_once_and_never_the_chunk_that_was_objected_to(build, is_async, caplog):
    app, options = build(NoSecret(), Streaming(pieces=SECRET)), {"stream_mode": "messages"}
    seen = [x async for x in app.astream(GO, THREAD, **options)] if is_async else [*app.stream(GO, THREAD, **options)]
    assert ["".join(chunk.text for chunk, _ in seen)] == cut(app) == ["The key is sk"]
    assert {chunk.id for chunk, _ in seen} == {stored(app)[-1].id}
    assert not caplog.records


@both
@pytest.mark.filterwarnings("ignore:.*stream_events.*is deprecated")
def test_a_stream_of_events_is_watched_too(build):
    app = build(NoSecret(), Streaming(pieces=SECRET))
    assert app.stream_events(GO, THREAD, version="v3").output["messages"][-1].content == "The key is sk"
    assert cut(app) == ["The key is sk"]


@both
@streamed
@pytest.mark.parametrize(
    ("kind", "piece"),
    [
        ("thinking", {"content": [{"type": "reasoning", "reasoning": "sk-1"}]}),
        ("tool_arguments", {"content": "", "tool_call_chunks": [{"name": "pay", "id": "1", "args": '{"a": "sk-1'}]}),
    ],
)
async def test_thinking_and_arguments_are_watched_and_blank_text_is_not_kept(build, mode, kind, piece):
    app = build(NoSecret(), Streaming(pieces=["\n", AIMessageChunk(**piece)]))
    with sw.RunHandle() as handle:
        await run_graph(app, GO, mode, THREAD)
    assert (handle.last_stop.reason, len(before_stand_in(stored(app)))) == (f"A secret in {kind}", 1)


@pytest.mark.parametrize("ending", [[HANG], []])
async def test_a_button_keeps_what_was_seen_under_the_agents_name(ending):
    app = agent(sw.MaxMessageTermination(9), Streaming(pieces=["The ", "first ", "half ", *ending]), name="writer")
    with sw.RunHandle() as handle:
        async for chunk, _ in app.astream(GO, THREAD, stream_mode="messages"):
            if chunk.content == "half ":
                handle.stop()
    assert [(message.name, message.content) for message in stored(app)[1:]] == [("writer", "The first half ")]


@streamed
async def test_retrying_middleware_does_not_call_again_and_text_that_it_has_not_seen_is_dropped(mode):
    retry = mw.ModelRetryMiddleware(initial_delay=0, jitter=False)
    await run_graph(app := agent(NoSecret(), model := Streaming(pieces=SECRET), (), retry), GO, mode, THREAD)
    assert (model.ways, len(before_stand_in(stored(app)))) == (["streamed"], 1)


async def test_a_reply_that_is_hidden_from_the_user_is_watched_but_not_kept():
    with sw.RunHandle() as handle:
        await run_graph(app := agent(NoSecret(), Streaming(pieces=SECRET, tags=["nostream"])), GO, "stream", THREAD)
    assert (handle.last_stop.reason, len(before_stand_in(stored(app)))) == ("A secret in text", 1)


async def test_after_model_hooks_see_the_kept_text():
    seen = []
    hook = mw.after_model(lambda state, runtime: seen.append(state["messages"][-1].content), name="check")
    await run_graph(agent(NoSecret(), Streaming(pieces=SECRET), (), hook), GO, "stream", THREAD)
    assert seen == ["The key is sk"]


@both
@streamed
async def test_a_slow_stream_is_not_idle(build, mode, monkeypatch):
    clock = [0]
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: clock[0])

    def slowly():
        clock[0] += 20
        return "word "

    with sw.RunHandle() as handle:
        await run_graph(build(sw.IdleTermination(30), Streaming(pieces=[slowly] * 4)), GO, mode, THREAD)
    assert handle.last_stop is None


@both
@streamed
@pytest.mark.parametrize("has_policy", [False, True])
async def test_a_subagents_stream_is_heard_once_and_is_no_reply_of_the_outer_agent(build, mode, has_policy):
    heard = []

    class Listening(NoSecret):
        def check_chunk(self, chunk):
            heard.append(chunk.text)
            return super().check_chunk(chunk)

    middleware = [TerminationMiddleware(sw.MaxMessageTermination(9))] * has_policy
    inner = create_agent(Streaming(pieces=SECRET), middleware=middleware)

    def ask() -> str:
        """Ask the other agent."""
        return inner.invoke(GO)["messages"][-1].content

    await run_graph(
        app := build(Listening(), Scripted(script=(model := Model(Call("ask"), "Done"))), [ask]), GO, mode, THREAD
    )
    assert heard == ["{}", *SECRET[:3]]  # the outer reply is not streamed, so its tool's arguments come as one chunk
    assert (cut(app), unanswered(stored(app)), len(model.requests)) == ([], set(), 1)


class Payer:
    """Asks for four payments in each response."""

    def __init__(self, *, asks=False):
        self.paid, self.model = [], Scripted(script=Model(lambda _: Reply(calls=[Call("pay") for _ in range(4)])))

        def pay(runtime: ToolRuntime) -> str:
            """Pay."""
            if asks and runtime.tool_call_id == runtime.state["messages"][1].tool_calls[1]["id"]:
                interrupt("Sure?")
            self.paid.append(runtime.tool_call_id)
            return "paid"

        self.tools = [pay]

    def check(self, app, count):
        asked = [call["id"] for message in stored(app) for call in getattr(message, "tool_calls", ())]
        answers = [message for message in stored(app) if isinstance(message, ToolMessage)]
        assert sorted(self.paid) == sorted(asked[:count])
        assert sorted(answer.tool_call_id for answer in answers) == sorted(asked)
        assert all((one.content, one.status) == (NOT_RUN, "error") for one in answers if one.content != "paid")


@contextlib.contextmanager
def capped(owner, count):
    cap = sw.MaxToolCallTermination(count, hard=True)
    with sw.stop_when(cap) if owner == "block" else sw.RunHandle() as handle:
        yield sw.ExternalTermination() if owner == "block" else cap
    assert handle.last_stop[cap].observed == count


owners = pytest.mark.parametrize("owner", ["run", "block"])


@both
@whole
@owners
@pytest.mark.parametrize("pauses", [[], ["tools"]])
async def test_the_first_calls_within_a_hard_cap_run(build, mode, owner, pauses):
    with capped(owner, 6) as policy:
        app = build(policy, (payer := Payer()).model, payer.tools, interrupt_before=pauses)
        for given in [GO, None, None] if pauses else [GO]:
            await run_graph(app, given, mode, THREAD)
    payer.check(app, 6)
    assert not app.get_state(THREAD).next


@whole
@owners
async def test_a_hard_cap_holds_across_approvals(mode, owner):
    with capped(owner, 6) as policy:
        app = agent(policy, (payer := Payer()).model, payer.tools, mw.HumanInTheLoopMiddleware({"pay": True}))
        for given in (GO, *[Command(resume={"decisions": [{"type": "approve"}] * 4})] * 2):
            await run_graph(app, given, mode, THREAD)
    payer.check(app, 6)


@whole
@owners
async def test_a_tool_that_pauses_keeps_its_one_place(mode, owner):
    with capped(owner, 3) as policy:
        app = agent(policy, (payer := Payer(asks=True)).model, payer.tools)
        for given in (GO, Command(resume=True)):
            await run_graph(app, given, mode, THREAD)
    payer.check(app, 3)


@whole
async def test_a_retried_tool_call_takes_one_place(mode):
    def twice(request, handler):
        if handler(request).content == "paid":
            payer.paid.remove(request.tool_call["id"])
        return handler(request)

    async def twice_async(request, handler):
        if (await handler(request)).content == "paid":
            payer.paid.remove(request.tool_call["id"])
        return await handler(request)

    retry = mw.wrap_tool_call(twice if mode == "sync" else twice_async)
    middleware = [retry, TerminationMiddleware(sw.MaxToolCallTermination(3, hard=True))]
    app = create_agent((payer := Payer()).model, payer.tools, middleware=middleware, checkpointer=InMemorySaver())
    await run_graph(app, GO, mode, THREAD)
    payer.check(app, 3)


@whole
@owners
async def test_a_tool_node_of_the_users_own_gets_all_calls_or_none(mode, owner):
    payer, cap = Payer(), sw.MaxToolCallTermination(6, hard=True)
    tools = ToolNode(payer.tools)
    with sw.stop_when(cap) if owner == "block" else sw.RunHandle() as handle:
        policy = sw.ExternalTermination() if owner == "block" else cap
        app = graph(policy, payer.model, tool_node=lambda state: tools.invoke(state))
        await run_graph(app, GO, mode, THREAD)
    payer.check(app, 4)
    assert "would not all fit" in handle.last_stop.reason


def test_an_update_of_the_state_does_not_lift_the_cap():
    policy = sw.MaxToolCallTermination(2, hard=True)
    app = graph(policy, (payer := Payer()).model, payer.tools, interrupt_before=["tools"])
    app.invoke(GO, THREAD)
    app.update_state(THREAD, {"messages": []})
    app.invoke(None, THREAD)
    payer.check(app, 0)


@both
def test_waiting_for_an_approval_is_not_idling(build, monkeypatch):
    clock = [0]
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: clock[0])
    app = build(sw.IdleTermination(30), (payer := Payer()).model, payer.tools, interrupt_before=["tools"])
    with sw.RunHandle() as handle:
        app.invoke(GO, THREAD)
        clock[0] = 1000
        app.invoke(None, THREAD)
    assert (handle.last_stop, len(payer.paid)) == (None, 4)


class Essay(BaseModel):
    text: str


@contextlib.asynccontextmanager
async def openai_on(server):
    from langchain_openai import ChatOpenAI
    from openai import DefaultHttpxClient

    # LangChain shares its default client among models with one address, which a later server may get.
    with server, DefaultHttpxClient() as http:
        model = ChatOpenAI(model="gpt-4o", base_url=server.url, api_key="none", stream_usage=True, http_client=http)
        yield model
        await model.root_async_client.close()


@needs("langchain_openai")
@pytest.mark.parametrize("mode", ["plain", "sync", "stream"])
@pytest.mark.parametrize("strategy", [ProviderStrategy(Essay), ToolStrategy(Essay, handle_errors=False)])
async def test_a_typed_answer_that_a_cap_cuts_short_raises_nothing(strategy, mode):
    text = Essay(text=essay(5000)).model_dump_json()
    server = Server.metered(call("Essay", text=str(essay(5000))) if isinstance(strategy, ToolStrategy) else text)
    async with openai_on(server) as model:
        app = agent(sw.TokenUsageTermination(1400, hard=True), model, response_format=strategy)
        with sw.RunHandle() as handle:
            state = await run_graph(app, GO, mode, THREAD)
    assert (state["structured_response"], len(server.requests), unanswered(stored(app))) == (None, 1, set())
    assert "cut short" in handle.last_stop.reason
    assert [text.startswith(kept) for kept in cut(app)] == [True] * isinstance(strategy, ProviderStrategy)


@needs("langchain_openai")
@both
async def test_a_chunk_over_http_is_heard_once(build):
    heard = []

    class Listening(sw.TerminationCondition):
        def check_chunk(self, chunk):
            heard.append(chunk.text)

    async with openai_on(Server.metered(Pieces(SECRET))) as model:
        await run_graph(build(Listening(), model), GO, "stream", THREAD)
    assert "".join(heard) == "".join(SECRET)


@needs("langchain_openai")
@both
async def test_a_blocks_button_keeps_what_a_synchronous_reader_has_seen(build):
    from support.server import Reply

    async with openai_on(Server.metered(Reply(Pieces(["The ", "first ", "half", "."]), hang_after=4))) as model:
        app = build(sw.MaxMessageTermination(9), model)
        with sw.stop_when(sw.MaxMessageTermination(9)) as handle:
            for chunk, _ in app.stream(GO, THREAD, stream_mode="messages"):
                if chunk.content == "half":
                    handle.stop()
    assert cut(app) == ["The first half"]
