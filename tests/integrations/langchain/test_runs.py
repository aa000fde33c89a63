"""What is particular to LangChain and LangGraph. Only the model is scripted."""

import asyncio
import copy
import operator
import pickle
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from typing import Annotated, TypedDict

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NO_ANSWER, NOT_RUN
from stopwhen.messages import BaseChatMessage, ThoughtEvent, ToolCallExecutionEvent, text_of
from support import NOTHING_MAY_SKIP, let_others_run

if not NOTHING_MAY_SKIP:
    pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support.builders.langchain import GO, THREAD, kinds, ping
from support.custom import veto
from support.drivers import Call, Model, Reply
from support.drivers.langchain import LangChainThread, LangGraphThread, Scripted, before_stand_in, run_graph, unanswered


def other() -> str:
    """Answer at once."""
    return "other"


class Spy:
    def __init__(self):
        self.seen = []
        self.policy = sw.FunctionalTermination(self.seen.extend)

    @property
    def chat(self):
        return [(m.source, text_of(m)) for m in self.seen if isinstance(m, BaseChatMessage)]

    @property
    def results(self):
        events = [m for m in self.seen if isinstance(m, ToolCallExecutionEvent)]
        return sorted((result.name, result.content) for event in events for result in event.content)


def agent(policy, *steps, tools=(ping, other), before=(), after=(), arguments=None, **options):
    model = Model(*steps)
    middleware = [*before, TerminationMiddleware(policy), *after]
    scripted = Scripted(script=model, arguments=arguments or {})
    return create_agent(scripted, list(tools), middleware=middleware, **options), model


@pytest.mark.parametrize(
    ("policy", "before"),
    [
        (sw.MaxMessageTermination(1), ["human"]),
        (sw.MaxMessageTermination(3), ["human", "ai", "tool", "ai", "tool"]),
        (veto(), ["human", "ai", "tool"]),
    ],
    ids=["input", "count", "veto"],
)
async def test_a_stop_without_an_answer_ends_on_a_neutral_marked_message(run, policy, before):
    graph, _ = agent(policy, Call("ping"), checkpointer=InMemorySaver())
    state, stop = await run(graph, recursion_limit=len(before) + (len(before) == 1))
    assert stop and list(state) == ["messages"] and kinds(state) == before and graph.get_state(THREAD).next == ()
    last = state["messages"][-1]
    assert (last.type, last.text, last.response_metadata) == ("ai", NO_ANSWER, {"stopwhen_stopped": "true"})


async def test_a_stop_on_an_answer_adds_nothing(run):
    state, stop = await run(agent(sw.MaxMessageTermination(2), "end")[0])
    assert stop and [message.text for message in state["messages"]] == ["go", "end"]


@pytest.mark.parametrize("decision", ["approve", "reject"])
@pytest.mark.parametrize("nested", [False, True])
async def test_an_interrupt_and_its_resumption_show_each_message_once(run, decision, nested):
    spy, saver = Spy(), InMemorySaver()
    review = mw.HumanInTheLoopMiddleware({"ping": True})
    steps = Reply("May I?", [Call("ping"), Call("other")]), "end"
    graph, _ = agent(spy.policy, *steps, after=[review], checkpointer=None if nested else saver)
    if nested:
        graph = StateGraph(MessagesState).add_node("inner", graph).add_edge(START, "inner").compile(saver)
    await run(graph)
    assert graph.get_state(THREAD).interrupts
    await run(graph, Command(resume={"decisions": [{"type": decision}]}))
    assert spy.chat == [("user", "go"), ("assistant", "May I?"), ("assistant", "end")]
    assert [name for name, _ in spy.results] == ["other", "ping"]
    assert (("ping", "pong") in spy.results) == (decision == "approve")


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_a_stop_on_a_reviewed_call_asks_neither_the_model_nor_the_reviewer_again(run, decision):
    policy = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallExecutionEvent) for m in batch))
    review = mw.HumanInTheLoopMiddleware({"ping": True})
    graph, model = agent(policy, Call("ping"), after=[review], checkpointer=InMemorySaver())
    await run(graph)
    state, stop = await run(graph, Command(resume={"decisions": [{"type": decision}]}))
    assert stop and len(model.requests) == 1 and kinds(state) == ["human", "ai", "tool"]
    assert graph.get_state(THREAD).next == ()


async def test_a_vetoed_call_is_not_offered_for_review(run):
    review = mw.HumanInTheLoopMiddleware({"ping": True})
    graph, _ = agent(veto(), Call("ping"), after=[review], checkpointer=InMemorySaver())
    state, stop = await run(graph)
    assert stop and texts(state)[-1] == NOT_RUN and graph.get_state(THREAD).next == ()


class Answer(BaseModel):
    value: int


@pytest.mark.parametrize("step", [Call("ping"), Call("Answer")])
async def test_a_stopped_run_has_no_structured_response(run, step):
    options = {"response_format": ToolStrategy(Answer), "checkpointer": InMemorySaver()}
    arguments = {"value": 1}
    graph, _ = agent(sw.MaxMessageTermination(2), Call("Answer"), step, arguments={"Answer": arguments}, **options)
    assert (await run(graph))[0]["structured_response"] == Answer(value=1)
    arguments["value"] = "not a number"
    state, stop = await run(graph)
    assert stop and state["structured_response"] is None and not unanswered(state["messages"])


async def test_a_return_direct_tool_is_seen(run):
    graph, _ = agent(sw.FunctionCallTermination("ping"), Call("ping"), tools=[tool(ping, return_direct=True)])
    state, stop = await run(graph)
    assert stop and state["messages"][-1].content == "pong"


@pytest.mark.parametrize("hands_off", [False, True])
async def test_a_tool_that_returns_a_command(run, hands_off):
    def act(runtime: ToolRuntime) -> Command:
        """Update the state."""
        update = {"messages": [*runtime.state["messages"], ToolMessage("acted", tool_call_id=runtime.tool_call_id)]}
        return Command(update=update, **({"goto": "billing", "graph": Command.PARENT} if hands_off else {}))

    spy, handoff = Spy(), sw.HandoffTermination("billing")
    inner, _ = agent(spy.policy | handoff | sw.MaxMessageTermination(2), Call("act"), tools=[act], name="desk")
    builder = StateGraph(MessagesState).add_node("desk", inner).add_node("billing", lambda state: {})
    _, stop = await run(builder.add_edge(START, "desk").compile())
    assert (handoff in stop) == hands_off and spy.results == [("act", "acted")]
    assert [source for source, _ in spy.chat] == ["user", "desk"]


@pytest.mark.parametrize("side", ["before", "after"])
async def test_retries_count_once(run, side):
    def broken() -> str:
        """Raise."""
        raise OSError("down")

    spy = Spy()
    retries = [mw.ModelRetryMiddleware(initial_delay=0), mw.ToolRetryMiddleware(initial_delay=0)]
    policy = spy.policy | sw.ToolErrorTermination(1)
    graph, model = agent(policy, OSError("busy"), Call("broken"), tools=[broken], **{side: retries})
    state, stop = await run(graph)
    assert stop and len(model.requests) == len(spy.chat) == 2 and kinds(state) == ["human", "ai", "tool"]


@pytest.mark.parametrize("source", ["user", "assistant"])
async def test_retries_cannot_swallow_a_conditions_error(run, source):
    faulty = sw.FunctionalTermination(lambda batch: batch[-1].source == source and {}["boom"])
    graph, model = agent(faulty, "end", before=[mw.ModelRetryMiddleware(initial_delay=0)])
    with pytest.raises(KeyError, match="boom"):
        await run(graph)
    assert len(model.requests) == (source == "assistant")


@pytest.mark.parametrize("side", ["before", "after"])
async def test_summarising_changes_no_count_and_ends_with_the_stop(run, side):
    summaries = Model("summary")
    summarise = mw.SummarizationMiddleware(Scripted(script=summaries), trigger=("messages", 4), keep=("messages", 2))
    graph, model = agent(sw.MaxMessageTermination(5), Call("ping"), **{side: [summarise]})
    assert (await run(graph))[1] and len(model.requests) == 4 and len(summaries.requests) == 2


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("mode", ["plain", "stream"])
async def test_a_button_cuts_a_summary_and_the_history_stays_whole(mode, side):
    handle = sw.RunHandle()

    async def hang(request):
        handle.stop()
        await asyncio.Event().wait()

    summarise = mw.SummarizationMiddleware(Scripted(script=Model(hang)), trigger=("messages", 3), keep=("messages", 2))
    graph, model = agent(sw.MaxMessageTermination(9), Call("ping"), **{side: [summarise]})
    with handle:
        state = await asyncio.wait_for(run_graph(graph, GO, mode), 20)
    assert texts(state) == ["go", "", "pong"] and len(model.requests) == 1


async def test_after_agent_hooks_run_and_cannot_restart_a_stopped_run(run):
    calls = []

    @mw.after_agent(can_jump_to=["model"])
    def insist(state, runtime):
        calls.append(len(state["messages"]))
        return {"jump_to": "model"}

    graph, model = agent(sw.MaxMessageTermination(2), Call("ping"), after=[insist])
    assert (await run(graph))[1] and calls == [4] and len(model.requests) == 1


async def test_a_subagent_has_its_own_run(run):
    inner, inner_model = agent(sw.MaxMessageTermination(4), Call("ping"))

    def delegate() -> str:
        """Ask the subagent."""
        return inner.invoke(GO)["messages"][-1].content

    graph, model = agent(sw.MaxMessageTermination(3), Call("delegate"), tools=[delegate])
    _, stop = await run(graph)
    assert stop.reason.endswith("count: 3") and (len(model.requests), len(inner_model.requests)) == (2, 6)


async def test_a_cut_keeps_the_results_of_parallel_calls():
    handle, done = sw.RunHandle(), asyncio.Event()

    async def quick() -> str:
        """Answer at once."""
        done.set()
        return "quick"

    async def hang() -> str:
        """Ask for the stop, then hang."""
        await done.wait()
        await let_others_run()
        handle.stop()
        await asyncio.Event().wait()

    graph, _ = agent(sw.MaxMessageTermination(9), Reply(calls=[Call("quick"), Call("hang")]), tools=[quick, hang])
    with handle:
        state = await graph.ainvoke(GO)
    assert [(m.status, m.content) for m in state["messages"][2:4]] == [("success", "quick"), ("error", INTERRUPTED)]


@pytest.mark.parametrize("ending", ["error", "recursion", "cancel", "abandon"])
async def test_no_ending_leaves_a_timer_or_task(ending):
    @mw.after_model
    async def disturb(state, runtime):
        if ending == "error":
            raise KeyError("boom")
        if ending == "cancel":
            task.cancel()
            await asyncio.Event().wait()

    async def consume():
        stream = graph.astream(GO, {"recursion_limit": 4})
        async for _ in stream:
            if ending == "abandon":
                assert handle.progress() is not None
                await stream.aclose()

    graph, _ = agent(sw.TimeoutTermination(3600), Call("ping"), after=[disturb])
    with sw.RunHandle() as handle:
        task = asyncio.ensure_future(consume())
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    expected = {"error": KeyError, "recursion": GraphRecursionError, "cancel": asyncio.CancelledError}
    assert isinstance(outcome, expected.get(ending, type(None)))
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    assert handle.progress() is None
    timers = getattr(asyncio.get_running_loop(), "_scheduled", ())  # uvloop does not show them
    assert [timer for timer in timers if not timer.cancelled()] == []


async def test_reasoning_is_a_thought_and_not_text():
    spy = Spy()
    reply = AIMessage([{"type": "reasoning", "reasoning": "Hmm."}, {"type": "text", "text": "Yes."}])
    graph = create_agent(GenericFakeChatModel(messages=iter([reply])), middleware=[TerminationMiddleware(spy.policy)])
    await graph.ainvoke(GO)
    assert [m.content for m in spy.seen if isinstance(m, ThoughtEvent)] == ["Hmm."] and spy.chat[-1][1] == "Yes."


@pytest.mark.parametrize("reducer", ["add_messages", "add"])
async def test_one_edge_sees_every_node_of_a_graph_once(run, reducer):
    class Plain(TypedDict):
        messages: Annotated[list, operator.add]

    spy = Spy()
    builder = StateGraph(MessagesState if reducer == "add_messages" else Plain)
    builder.add_node("write", lambda state: {"messages": [{"role": "assistant", "content": "draft", "name": "writer"}]})
    builder.add_node("review", lambda state: {"messages": [("user", "again")]})
    builder.add_node("wrap_up", lambda state: {"messages": [("ai", "bye")]})
    builder.add_edge(START, "write").add_edge("write", "review")
    edge = unless_stopped(spy.policy | sw.MaxMessageTermination(5), "write", on_stop="wrap_up")
    graph = builder.add_conditional_edges("review", edge).compile(InMemorySaver())
    for _ in range(2):
        spy.seen.clear()
        state, stop = await run(graph, {"messages": [("user", "go")]})
        assert stop and spy.chat[:5] == [("user", "go"), *[("writer", "draft"), ("user", "again")] * 2]
    assert len(state["messages"]) == 12


@pytest.mark.parametrize("ids", ["all", "first", "second", "none"])
async def test_an_edge_takes_no_given_history_for_news(run, ids):
    spy = Spy()
    history = [
        {"role": role, "content": text, **({"id": place} if ids in ("all", place) else {})}
        for place, role, text in [("first", "user", "again"), ("second", "assistant", "draft"), ("third", "user", "go")]
    ]
    builder = StateGraph(MessagesState).add_node("write", lambda state: {"messages": [("ai", "draft")]})
    builder.add_node("review", lambda state: {"messages": [("user", "again")]}).add_edge("write", "review")
    edge = unless_stopped(spy.policy | sw.MaxMessageTermination(3), "write")
    await run(
        builder.add_conditional_edges(START, edge).add_conditional_edges("review", edge).compile(),
        {"messages": history},
    )
    assert spy.chat == [("user", "go"), ("assistant", "draft"), ("user", "again")]


async def test_a_node_with_a_timeout_hides_the_graph():
    inner, model = agent(sw.MaxMessageTermination(4), Call("ping"))

    async def node(state):
        return await inner.ainvoke(state)

    edge = unless_stopped(sw.TokenUsageTermination(100), "node")
    builder = StateGraph(MessagesState).add_node("node", node, timeout=3600).add_conditional_edges(START, edge)
    with pytest.raises(RuntimeError, match="cannot be enforced"):
        await builder.add_conditional_edges("node", edge).compile().ainvoke(GO)
    assert len(model.requests) == 1  # the edges' limit holds inside it all the same


async def test_an_edge_only_before_the_tools_still_stops(run):
    model = Scripted(script=Model(Call("ping")))
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([ping]))
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", unless_stopped(sw.MaxMessageTermination(2), tools_condition), ["tools", END])
    state, stop = await run(builder.compile())
    assert stop and kinds(state) == ["human", "ai", "tool", "ai", "tool"] and state["messages"][-1].status == "error"


async def test_an_edge_without_messages_says_so(run):
    builder = StateGraph(MessagesState).add_node("node", lambda state: {})
    builder.add_conditional_edges(START, unless_stopped(sw.MaxMessageTermination(2), "node", messages_key="chat"))
    with pytest.raises(ValueError, match=r"'chat'.*messages_key"):
        await run(builder.compile())


async def test_a_langgraph_that_cannot_be_followed_says_so(run, monkeypatch):
    monkeypatch.setattr("langgraph._internal._constants.CONFIG_KEY_CALL", "moved")
    graph, model = agent(sw.MaxMessageTermination(2), "end")
    with pytest.raises(RuntimeError, match="cannot be enforced"):
        await run(graph)
    assert not model.requests


@pytest.mark.parametrize("mode", [None, "updates", "values"])
@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("mid_turn", [False, True])
def test_a_plain_predicate_runs_in_the_callers_thread(build, mode, calls, mid_turn):
    def second_results(batch):
        rows = [(1,) for message in batch if isinstance(message, ToolCallExecutionEvent)]
        database.executemany("insert into results values (?)", rows)
        return database.execute("select count(*) from results").fetchone() == (2,)

    condition = sw.FunctionalTermination(second_results)
    condition.mid_turn = mid_turn
    graph, model = build(condition, Reply(calls=[Call("ping")] * calls))
    with closing(sqlite3.connect(":memory:")) as database, sw.RunHandle() as handle:
        database.execute("create table results (n)")
        list(graph.stream(GO, THREAD, stream_mode=mode)) if mode else graph.invoke(GO, THREAD)
    assert handle.last_stop and len(model.requests) == 2 and texts(graph.get_state(THREAD).values)[-1] == "pong"


@pytest.mark.parametrize("ending", ["return_direct", "handoff"])
def test_a_runs_last_tool_result_is_judged_in_the_callers_thread(ending):
    @tool(return_direct=ending == "return_direct")
    def leave(runtime: ToolRuntime):
        """End the agent's run."""
        update = {"messages": [ToolMessage("left", tool_call_id=runtime.tool_call_id)]}
        return Command(update=update, goto="next", graph=Command.PARENT) if ending == "handoff" else "left"

    threads = []
    inner, _ = agent(
        sw.FunctionalTermination(lambda _: threads.append(threading.get_ident())), Call("leave"), tools=[leave]
    )
    builder = StateGraph(MessagesState).add_node("inner", inner).add_node("next", lambda state: {})
    builder.add_edge(START, "inner").compile().invoke(GO)
    assert threads == [threading.get_ident()] * 2


def test_bad_arguments():
    policy = sw.MaxMessageTermination(2)
    with pytest.raises(TypeError, match=r"policy must be .* got 'DONE'"):
        TerminationMiddleware("DONE")
    for name in ("policy", "then", "on_stop", "messages_key"):
        with pytest.raises(TypeError, match=rf"{name} must be .* got 5"):
            unless_stopped(**{"policy": policy, "then": "model", name: 5})
    with pytest.raises(RuntimeError, match="only while a graph runs"):
        unless_stopped(policy, "model").invoke({"messages": []})


@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        (["langchain"], "pip install 'langchain>=1.4,<2'"),
        (["autogen_agentchat", "autogen_core"], "count: 1"),
    ],
)
def test_without_a_package(missing, expected):
    program = f"""
import sys
sys.modules.update(dict.fromkeys({missing}))
from stopwhen.integrations.langchain import TerminationMiddleware
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
from stopwhen import MaxMessageTermination
policy = MaxMessageTermination(1)
create_agent(FakeListChatModel(responses=[]), middleware=[TerminationMiddleware(policy)]).invoke({GO})
print(policy.last_stop)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert expected in done.stdout + done.stderr


async def test_a_resumed_calls_result_comes_from_the_agent_that_asked(run):
    policy = sw.FunctionCallTermination("ping").only_from("clerk")
    review = mw.HumanInTheLoopMiddleware({"ping": True})
    graph, model = agent(policy, Call("ping"), "end", after=[review], checkpointer=InMemorySaver(), name="clerk")
    await run(graph)
    _, stop = await run(graph, Command(resume={"decisions": [{"type": "approve"}]}))
    assert stop and len(model.requests) == 1


def texts(state):
    return [message.content for message in before_stand_in(state["messages"])]


@pytest.fixture(params=[LangChainThread, LangGraphThread], ids=["middleware", "edges"])
def build(request):
    def build(policy, *steps, tools=(ping,)):
        driver = request.param(policy, Model(*steps), tools)
        return driver.graph, driver.model

    return build


@pytest.mark.parametrize("by", ["handle", "button", "deadline", "nothing"])
@pytest.mark.parametrize("pause", ["review", "breakpoint", "tool", "edge"])
async def test_a_call_that_was_approved_after_a_stop_does_not_start(run, pause, by):
    handle, button, refunds = sw.RunHandle(), sw.ExternalTermination(), []
    saver, model = InMemorySaver(), Scripted(script=Model(Call("refund"), "end"))

    def refund() -> str:
        """Refund."""
        if pause == "tool":
            interrupt("Sure?")
        refunds.append(True)
        return "refunded"

    def graph_with(policy):
        if pause != "edge":
            review = [mw.HumanInTheLoopMiddleware({"refund": True})] if pause == "review" else []
            options = {"interrupt_before": ["tools"] if pause == "breakpoint" else None, "checkpointer": saver}
            return create_agent(model, [refund], middleware=[TerminationMiddleware(policy), *review], **options)
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([refund]))
        builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        builder.add_node("review", lambda state: interrupt("Sure?") and {})
        builder.add_conditional_edges("model", tools_condition, {"tools": "review", END: END})
        for source, target in [(START, "model"), ("review", "tools"), ("tools", "model")]:
            builder.add_conditional_edges(source, unless_stopped(policy, target), [target, END])
        return builder.compile(saver)

    await run(graph_with(button | sw.TimeoutTermination(600)))
    {"handle": handle.stop, "button": button.set}.get(by, int)()
    graph = graph_with(button | sw.TimeoutTermination(0 if by == "deadline" else 600))
    answer = None if pause == "breakpoint" else Command(resume={"decisions": [{"type": "approve"}]})
    state, stop = await run(graph, answer, handle)
    if by == "nothing":
        assert stop is None and texts(state) == ["go", "", "refunded", "end"]
    else:
        assert stop and not refunds and texts(state) == ["go", "", INTERRUPTED if pause == "tool" else NOT_RUN]
        assert texts((await run(graph_with(sw.MaxMessageTermination(9))))[0])[-2:] == ["go", "end"] and not refunds


@pytest.mark.parametrize("by", ["button", "deadline", "veto", "tokens", "after_turn"])
async def test_which_stops_let_the_last_responses_tools_run(run, build, by, clock):
    button = sw.ExternalTermination()

    def reply(request):
        if by in ("button", "after_turn"):
            button.set(after_turn=by == "after_turn")
        clock.now += 3600 * (by == "deadline")
        return Call("ping")

    policy = sw.TokenUsageTermination(100) | button | sw.TimeoutTermination(3600)
    state, stop = await run(build(veto() if by == "veto" else policy, reply)[0])
    if by == "button" and texts(state) == ["go"]:  # it cut the model call, where that can be done
        assert stop and button in stop
    else:
        assert stop and texts(state) == ["go", "", "pong" if by in ("tokens", "after_turn") else NOT_RUN]


@pytest.mark.parametrize("by", ["button", "deadline"])
async def test_a_queued_tool_does_not_start_after_a_stop(run, by, clock):
    button, started = sw.ExternalTermination(), []

    def press() -> str:
        """Stop the run."""
        started.append(True)
        clock.now += 3600 * (by == "deadline")
        return button.set() if by == "button" else "late"

    graph, _ = agent(button | sw.TimeoutTermination(3600), Reply(calls=[Call("press")] * 2), tools=[press])
    state, stop = await run(graph, max_concurrency=1)
    assert stop and len(started) == 1 and texts(state)[-1] == NOT_RUN


@pytest.mark.parametrize("reply", ["paid", Reply("paid", [Call("ping")])], ids=["answer", "call"])
@pytest.mark.parametrize("method", ["stream", "astream"])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
async def test_a_paid_reply_is_kept_when_a_condition_raises(build, reply, method, durability):
    error, parts = KeyError("boom"), []

    def faulty(batch):
        if any(message.models_usage for message in batch):
            raise error

    condition = sw.FunctionalTermination(faulty)
    condition.mid_turn = True
    graph, model = build(condition, reply)
    stream = getattr(graph, method)(GO, THREAD, stream_mode=["updates", "values"], durability=durability)
    with pytest.raises(KeyError) as caught:
        if method == "stream":
            await asyncio.to_thread(parts.extend, stream)
        else:
            async for part in stream:
                parts.append(part)
    kept, last = ["go", "paid", *([] if reply == "paid" else [NOT_RUN])], dict(parts)
    assert caught.value is error and len(model.requests) == 1
    assert texts(graph.get_state(THREAD).values) == texts(last["values"]) == kept and "paid" in str(last["updates"])
    assert graph.get_state(THREAD).next == ()


@pytest.mark.parametrize("usage", [{"input_tokens": None, "output_tokens": -5}, {"input_tokens": 0.5}, {}, None])
async def test_odd_usage_harms_nothing(run, usage):
    spy, reply = Spy(), AIMessage("end")
    reply.usage_metadata = usage
    graph = create_agent(
        GenericFakeChatModel(messages=iter([reply]), disable_streaming=True),
        middleware=[TerminationMiddleware(spy.policy)],
    )
    assert texts((await run(graph))[0]) == ["go", "end"]
    counted = spy.seen[-1].models_usage
    assert (counted.prompt_tokens, counted.completion_tokens) == (usage == {"input_tokens": 0.5}, 0)


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("at", ["user", "assistant"])
def test_ctrl_c_and_exit_in_a_check_stay_what_they_are(build, method, kind, at):
    def leave(batch):
        if batch[-1].source == at:
            raise kind

    async def leave_later(batch):
        await asyncio.sleep(0)
        leave(batch)

    graph, model = build(sw.FunctionalTermination(leave if at == "user" else leave_later), Call("ping"))
    with sw.RunHandle() as handle, pytest.raises(kind):
        graph.invoke(GO, THREAD) if method == "invoke" else asyncio.run(graph.ainvoke(GO, THREAD))
    assert len(model.requests) == (at == "assistant") and handle.last_stop is None


@pytest.mark.parametrize("mode", ["plain", "stream"])
@pytest.mark.parametrize("has_policy", [False, True])
@pytest.mark.parametrize("begins", ["in the run", "after it"])
async def test_a_background_job_outlives_the_run(build, mode, has_policy, begins):
    begun, over, jobs, spy = asyncio.Event(), asyncio.Event(), [], Spy()

    async def wait(request):
        begun.set()
        await over.wait()
        return Call("ping")

    async def job():
        if begins == "after it":
            await wait(None)
        inner, _ = build(sw.MaxMessageTermination(3) if has_policy else None, wait, Call("ping"), "end")
        return await inner.ainvoke({"messages": "job"}, {"configurable": {"thread_id": "job"}})

    async def launch() -> str:
        """Start a job."""
        jobs.append(asyncio.ensure_future(job()))
        await begun.wait()
        return "launched"

    policy = spy.policy | sw.MaxMessageTermination(2)
    graph, _ = build(policy, Call("launch"), tools=[launch])
    await run_graph(graph, GO, mode, THREAD)
    seen, stop = list(spy.seen), policy.last_stop
    over.set()
    assert texts(await jobs[0]) == ["job", "", "pong", "", "pong", *([] if has_policy else ["end"])]
    assert stop and policy.last_stop is stop and spy.seen == seen
    assert texts(graph.get_state(THREAD).values) == ["go", "", "launched"]


async def test_copies_during_and_after_a_run(run):
    policy, copies = sw.MaxMessageTermination(2) | sw.TimeoutTermination(60) | sw.ExternalTermination(), []
    parts = TerminationMiddleware(policy), unless_stopped(policy, "model")

    def take_copies() -> str:
        """Copy."""
        copies.extend([copy.deepcopy(parts), pickle.loads(pickle.dumps(parts))])
        return "copied"

    graph = create_agent(Scripted(script=Model(Call("take_copies"))), [take_copies], middleware=parts[:1])
    state, _ = await run(graph)
    take_copies()
    assert len(copies) == 4 and pickle.loads(pickle.dumps(state)) == state
    for middleware, _ in copies:
        twin = create_agent(Scripted(script=Model(Call("ping"))), [ping], middleware=[middleware])
        assert texts((await run(twin))[0]) == ["go", "", "pong"]


async def test_update_state_goes_through_an_edge_without_a_run():
    builder = StateGraph(MessagesState).add_node("model", lambda state: {"messages": [AIMessage("hi")]})
    builder.add_conditional_edges(START, unless_stopped(sw.MaxMessageTermination(0), "model"), ["model", END])
    graph, config = builder.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    graph.update_state(config, {"messages": ["one"]}, START)
    await graph.aupdate_state(config, {"messages": ["two"]}, START)
    assert graph.get_state(config).next == ("model",)


async def test_a_refused_tool_that_returns_directly_gives_no_answer(run):
    direct = tool(return_direct=True)(ping)
    steps = Reply(calls=[Call("ping"), Call("ping")])
    state, stop = await run(agent(sw.MaxToolCallTermination(1), steps, tools=[direct])[0])
    assert stop and [message.text for message in state["messages"]][2:] == ["pong", NOT_RUN, NO_ANSWER]
