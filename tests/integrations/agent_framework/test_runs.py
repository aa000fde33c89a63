"""What is particular to Microsoft Agent Framework. Only the model is scripted."""

import asyncio
import copy
import json
import pickle
import subprocess
import sys
import warnings

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN
from stopwhen.messages import BaseChatMessage, HandoffMessage, ToolCallExecutionEvent, ToolCallRequestEvent, text_of
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agent_framework_orchestrations")

import agent_framework as af
from agent_framework_orchestrations import AgentRequestInfoResponse, MagenticBuilder, SequentialBuilder

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination
from support.builders.agent_framework import (
    PER_CALL,
    Delegating,
    agent,
    choose,
    group,
    handoff,
    hanging,
    payment,
    requests,
    run,
    said,
    spy,
)
from support.drivers import Call, Reply
from support.drivers.agent_framework import Client, answer, finish, output_messages, texts_of, unanswered_in


@pytest.fixture(params=["plain", "stream"])
def mode(request):
    return request.param


@pytest.fixture(params=[{}, PER_CALL], ids=["per-run-history", "per-call-history"])
def history(request):
    return request.param


def chat(seen):
    return [(message.source, text_of(message)) for message in seen if isinstance(message, BaseChatMessage)]


def results(seen):
    return [result for message in seen if isinstance(message, ToolCallExecutionEvent) for result in message.content]


def leftovers():
    scheduled = getattr(asyncio.get_running_loop(), "_scheduled", ())  # uvloop does not show its timers
    timers = [timer for timer in scheduled if not timer.cancelled()]
    return [*timers, *(asyncio.all_tasks() - {asyncio.current_task()})]


class HungStream(Client):
    """Its first stream hangs in the middle of a tool call."""

    closed = False

    async def updates(self, messages, options):
        if self.closed:
            async for update in super().updates(messages, options):
                yield update
            return
        try:
            call = af.Content.from_function_call("half", "ping", arguments='{"a')
            yield af.ChatResponseUpdate(role="assistant", contents=[af.Content.from_text("Let me"), call])
            await asyncio.Event().wait()
        finally:
            self.closed = True


class Service(Client):
    """Stores the history itself, as the Responses API does."""

    STORES_BY_DEFAULT = True

    def __init__(self, script):
        super().__init__(script)
        self.stored, self.begun = {None: []}, 0

    async def respond(self, messages, options, name=None):
        so_far = [*self.stored[options.get("conversation_id")], *messages]
        response = await super().respond(so_far, options)
        response.conversation_id = name or f"response_{len(self.stored)}"
        self.stored[response.conversation_id] = [*so_far, *(af.Message(m.role, m.contents) for m in response.messages)]
        return response

    async def updates(self, messages, options):
        self.begun += 1
        name = f"response_{self.begun}"
        yield af.ChatResponseUpdate(conversation_id=name)
        (message,) = (await self.respond(messages, options, name)).messages
        yield af.ChatResponseUpdate(role="assistant", contents=message.contents, conversation_id=name)


# One agent


async def test_a_session_keeps_exactly_what_happened(mode, history):
    policy = sw.MaxMessageTermination(2) | sw.TextMentionTermination("halt")
    worker = agent("worker", Call("ping"), "end", policy=policy, **history)
    session = worker.create_session()
    response, _ = await run(worker, mode, "first", session=session)
    assert [message.role for message in response.messages] == ["assistant", "tool"] and response.text == ""
    assert response.usage_details["input_token_count"] == 60
    assert (await run(worker, mode, "halt", session=session))[0].messages == []
    await run(worker, mode, "third", session=session)
    assert requests(worker)[-1].texts == ["first", "pong", "halt", "third"]


async def test_of_parallel_calls_one_is_cut_and_one_finishes(mode, history):
    handle, (seen, watch) = sw.RunHandle(), spy()
    both = Reply(calls=[Call("ping"), Call("hang")])
    worker = agent("worker", both, "end", policy=watch, tools=[hanging(handle)], **history)
    session = worker.create_session()
    response, stop = await run(worker, mode, "first", session=session, handle=handle)
    assert stop and texts_of(response.messages) == ["pong", INTERRUPTED]
    assert [(result.name, result.is_error) for result in results(seen)] == [("ping", False), ("hang", True)]
    await run(worker, mode, "again", session=session)
    assert requests(worker)[-1].texts == ["first", "pong", INTERRUPTED, "again"]


async def test_a_hung_stream_is_cut_and_its_half_call_is_answered(history):
    worker = agent("worker", "end", policy=sw.MaxMessageTermination(9), client=HungStream, **history)
    session = worker.create_session()
    with sw.RunHandle() as handle:
        stream = worker.run("first", stream=True, session=session)
        async for _ in stream:
            asyncio.get_running_loop().call_soon(handle.stop)
    response = await stream.get_final_response()
    assert handle.last_stop and worker.client.closed and texts_of(response.messages) == ["Let me", NOT_RUN]
    await run(worker, "stream", "again", session=session)
    assert requests(worker)[-1].texts == ["first", "Let me", NOT_RUN, "again"]


@pytest.mark.parametrize("where", ["between", "model", "tool", "input"])
async def test_a_service_that_stores_the_history_gets_what_the_stop_held_back(mode, history, where):
    handle = sw.RunHandle()
    hang = hanging(handle)
    steps, texts = {
        "between": ([Reply("halt", [Call("ping")])], ["first", "halt", "pong"]),
        "model": ([Call("ping"), hang], ["first", "pong"]),
        "tool": ([Call("hang")], ["first", INTERRUPTED]),
        "input": ([], ["halt"]),
    }[where]
    policy = sw.TextMentionTermination("halt")
    worker = agent("worker", *steps, KeyError("boom"), "end", policy=policy, tools=[hang], client=Service, **history)
    session = worker.create_session()
    assert (await run(worker, mode, texts[0], session=session, handle=handle))[1]
    session = af.AgentSession.from_dict(json.loads(json.dumps(session.to_dict())))
    with pytest.raises(KeyError, match="boom"):
        await run(worker, "plain", "lost", session=session)
    await run(worker, mode, "again", session=session)
    await run(worker, mode, "more", session=session)
    assert requests(worker)[-1].texts == [*texts, "again", "end", "more"]


async def test_history_that_the_caller_passes_is_not_input(mode):
    seen, watch = spy()
    messages = [af.Message(role, [text]) for role, text in [("user", "old"), ("assistant", "older"), ("user", "new")]]
    await run(agent("worker", "end", policy=watch), mode, messages)
    assert chat(seen) == [("user", "new"), ("worker", "end")]


class Verdict(BaseModel):
    ok: bool


@pytest.mark.parametrize("interim", ["Let me check.", '{"ok": false}'])
@pytest.mark.parametrize(("limit", "value"), [(2, None), (3, Verdict(ok=True))])
async def test_a_typed_value_comes_only_from_a_final_reply(mode, interim, limit, value):
    worker = agent("worker", Reply(interim, [Call("ping")]), '{"ok": true}', policy=sw.MaxMessageTermination(limit))
    response, stop = await run(worker, mode, "go", options={"response_format": Verdict})
    assert stop and response.value == value


async def test_every_kind_of_tool_error_is_an_error_and_a_stop_at_the_frameworks_limit_adds_no_reply(mode):
    async def strict(number: int) -> str:
        """Need an argument."""

    seen, watch = spy()
    steps = [Call("fail"), Call("unknown"), Call("strict")]
    worker = agent("worker", *steps, policy=watch | sw.ToolErrorTermination(3), tools=[strict])
    response, stop = await run(worker, mode, "go")
    assert [(result.name, result.is_error) for result in results(seen)] == [(step.name, True) for step in steps]
    assert stop and response.text == "" and len(requests(worker)) == 3


async def test_an_approved_call_is_reported_in_the_run_that_makes_it(mode, history):
    pay = af.tool(lambda: "paid", name="pay", approval_mode="always_require")
    worker = agent("worker", Call("pay"), "end", policy=sw.FunctionCallTermination("pay"), tools=[pay], **history)
    session = worker.create_session()
    response, stop = await run(worker, mode, "go", session=session)
    assert stop is None
    approval = af.Message("user", [response.user_input_requests[0].to_function_approval_response(True)])
    assert (await run(worker, mode, approval, session=session))[1]
    await run(worker, mode, "again", session=session)
    assert requests(worker)[-1].texts == ["go", "paid", "again"]


@pytest.mark.parametrize("button", ["handle", "condition"])
async def test_a_tool_that_is_approved_after_a_stop_is_not_run(mode, history, button):
    handle, condition, (pay, paid) = sw.RunHandle(), sw.ExternalTermination(), payment()
    worker = agent("worker", Call("pay"), "end", policy=condition, tools=[pay], **history)
    session = worker.create_session()
    response, _ = await run(worker, mode, "go", session=session)
    (handle.stop if button == "handle" else condition.set)()
    approval = af.Message("user", [response.user_input_requests[0].to_function_approval_response(True)])
    assert (await run(worker, mode, approval, session=session, handle=handle))[1] and not paid
    worker.middleware = [TerminationMiddleware(sw.MaxMessageTermination(9))]
    await run(worker, mode, "again", session=session)
    assert requests(worker)[-1].texts == ["go", NOT_RUN, "again"]


@pytest.mark.parametrize("name", ["ping", "pay"])
@pytest.mark.parametrize("client", [Client, Service])
async def test_a_vetoed_call_is_not_run_nor_put_up_for_approval(mode, history, name, client):
    veto = sw.FunctionalTermination(lambda batch: any(isinstance(event, ToolCallRequestEvent) for event in batch))
    veto.mid_turn = True
    worker = agent("worker", Call(name), "end", policy=veto, tools=[payment()[0]], client=client, **history)
    session = worker.create_session()
    response, stop = await run(worker, mode, "go", session=session)
    assert stop and texts_of(response.messages) == [NOT_RUN] and not response.user_input_requests
    await run(worker, mode, "again", session=session)
    assert requests(worker)[-1].texts == ["go", NOT_RUN, "again"]


async def test_a_tool_that_middleware_holds_until_after_a_stop_is_not_run(mode):
    @af.function_middleware
    async def ask_a_person(context, call_next):
        handle.stop()
        await call_next()

    handle = sw.RunHandle()
    worker = agent("worker", Call("ping"), policy=sw.MaxMessageTermination(9), middleware=[ask_a_person])
    assert texts_of((await run(worker, mode, "go", handle=handle))[0].messages) == [NOT_RUN]


async def test_a_conditions_error_comes_after_the_reply_is_streamed():
    error, streamed = KeyError("boom"), ""

    def check(batch):
        if any(message.source == "worker" for message in batch):
            raise error

    with pytest.raises(KeyError) as raised:
        async for update in agent("worker", "paid for", policy=sw.FunctionalTermination(check)).run("go", stream=True):
            streamed += update.text
    assert raised.value is error and streamed == "paid for"


@pytest.mark.parametrize("own_policy", [None, sw.MaxMessageTermination(9)])
async def test_a_job_that_a_tool_starts_outlives_the_run(mode, own_policy):
    jobs, waiting, over = [], asyncio.Event(), asyncio.Event()

    async def wait(request):
        waiting.set()
        await over.wait()
        return "finished"

    async def start() -> str:
        """Run the agent that is the caller's tool once more, in the background."""
        jobs.append(asyncio.ensure_future(helper.run("work")))
        await waiting.wait()
        return "started"

    seen, watch = spy()
    helper = agent("helper", Call("start"), wait, "found", policy=own_policy, tools=[start])
    policy = watch | sw.MaxMessageTermination(2)
    boss = agent("boss", Call("helper"), policy=policy, tools=[helper.as_tool()], client=Delegating)
    response, stop = await run(boss, mode, "go")
    before = list(seen)
    over.set()
    assert (await jobs[0]).text == "finished" and stop and texts_of(response.messages) == ["found"] and seen == before


class Echo(Client):
    """Holds nothing that cannot be pickled."""

    def __init__(self):
        super().__init__(None)

    async def contents(self, messages, options):
        if messages[-1].text == "copy":
            return [af.Content.from_function_call("1", "duplicate", arguments="{}")]
        return [af.Content.from_text("echo")]


@pytest.mark.parametrize("kind", ["agent", "group"])
@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
async def test_an_agent_can_be_copied_during_and_after_a_run(mode, kind, twin_of):
    twins, policy = [], sw.MaxMessageTermination(2) | sw.TimeoutTermination(600)

    async def duplicate() -> str:
        """Copy the agent, with its client and middleware."""
        twins.append(twin_of(worker))
        return "copied"

    worker = af.Agent(Echo(), name="worker", middleware=[TerminationMiddleware(policy)] if kind == "agent" else [])
    runnable = worker if kind == "agent" else with_termination(group(worker).build(), policy)
    await run(runnable, mode, "copy", tools=[duplicate])
    outcomes = [await run(twin, mode, "go") for twin in (*twins, twin_of(worker))]
    assert [(response.text, bool(stop)) for response, stop in outcomes] == [("echo", kind == "agent")] * 2


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("in_group", [False, True])
def test_an_exit_in_a_check_stays_what_it_is(mode, kind, in_group):
    def check(batch):
        if any(message.source == "worker" for message in batch):
            raise kind

    policy = sw.FunctionalTermination(check)
    worker = agent("worker", Call("ping"), policy=None if in_group else policy)
    with pytest.raises(kind):
        asyncio.run(finish(with_termination(group(worker).build(), policy) if in_group else worker, mode, "go"))


async def test_the_users_middleware_still_works(mode):
    log = []

    @af.agent_middleware
    async def on_agent(context, call_next):
        log.append("agent")
        await call_next()

    @af.chat_middleware
    async def on_chat(context, call_next):
        log.append("chat")
        await call_next()

    @af.function_middleware
    async def from_cache(context, call_next):
        context.result = "cached"

    seen, watch = spy()
    worker = agent("worker", Call("ping"), "end", policy=watch, middleware=[on_agent, on_chat, from_cache])
    await run(worker, mode, "go")
    assert log == ["agent", "chat", "chat"]
    assert chat(seen) == [("user", "go"), ("worker", "cached"), ("worker", "end")]


async def test_middleware_that_retries_the_agent_gets_a_new_run():
    @af.agent_middleware
    async def retry(context, call_next):
        try:
            await call_next()
        except KeyError:
            await call_next()

    middleware = [retry, TerminationMiddleware(sw.MaxMessageTermination(3))]
    worker = agent("worker", Call("ping"), KeyError("boom"), Call("ping"), middleware=middleware)
    assert (await run(worker, "plain", "go"))[1] and len(requests(worker)) == 2 + 2


async def test_a_stop_ends_middleware_that_loops_for_ever(mode):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the framework calls it experimental
        loop = af.AgentLoopMiddleware(lambda **state: True, max_iterations=None)
    worker = agent("worker", "one", "two", policy=sw.MaxMessageTermination(3), middleware=[loop])
    response, stop = await run(worker, mode, "go")
    assert stop and texts_of(response.messages) == ["one", "two"]


async def test_an_agent_used_as_a_tool_spends_the_runs_tokens_and_stops_with_it(mode):
    seen, watch = spy()
    helper = agent("helper", "found", Call("ping"), Call("ping"), "alone")
    policy = watch | sw.TokenUsageTermination(500)
    boss = agent("boss", Call("helper"), policy=policy, tools=[helper.as_tool()], client=Delegating)
    response, stop = await run(boss, mode, "go")
    assert stop and (len(requests(boss)), len(requests(helper))) == (2, 3) and not helper.middleware
    assert chat(seen) == [("user", "go"), ("boss", "found")] and texts_of(response.messages) == ["found", INTERRUPTED]
    assert sum(message.models_usage.prompt_tokens for message in seen if message.models_usage) == 2 * 60
    assert not unanswered_in(response.messages) and (await helper.run("go")).text == "alone"


# Group chat


async def test_a_group_chat_stops_gives_its_messages_and_goes_on(mode):
    seen, watch = spy()
    writer, critic = agent("writer", Call("ping"), "draft", "redraft"), agent("critic", "no", "yes")
    workflow = with_termination(group(writer, critic).build(), watch | sw.MaxMessageTermination(4))
    result, stop = await run(workflow, mode, "first")
    assert chat(seen) == [("user", "first"), ("writer", "pong"), ("writer", "draft"), ("critic", "no")]
    assert stop and said(result) == [("writer", "draft"), ("critic", "no")]
    seen.clear()
    result, stop = await run(workflow, mode, "second")
    assert said(result) == [("writer", "redraft"), ("critic", "yes"), ("writer", "redraft")]
    assert chat(seen) == [("user", "second"), *said(result)]
    assert requests(writer)[2].texts == ["first", "pong", "draft", "no", "second"]


async def test_replies_that_are_already_output_are_not_repeated(mode):
    builder = group(agent("writer", "draft"), agent("critic", "no"), output_from=["writer"])
    result, _ = await run(with_termination(builder.build(), sw.MaxMessageTermination(3)), mode, "go")
    assert said(result) == [("writer", "draft"), ("critic", "no")]


@pytest.mark.parametrize(("tokens", "turns"), [(300, 1), (400, 2)])
async def test_an_orchestrator_agent_counts_its_tokens_and_not_its_words(mode, tokens, turns):
    writer, boss = agent("writer", "draft"), agent("boss", choose("writer"))
    policy = sw.TokenUsageTermination(tokens) | sw.TextMentionTermination("APPROVE")
    workflow = with_termination(group(writer, orchestrator_agent=boss, output_from="all").build(), policy)
    result, stop = await run(workflow, mode, "go")
    assert stop.reason.startswith("Token") and len(requests(boss)) == 2
    assert "".join(texts_of(output_messages(result))) == "draft" * turns
    assert mode == "stream" or len(result.get_outputs()) == turns


async def test_an_orchestrator_agent_is_cut_quietly(mode, caplog):
    handle = sw.RunHandle()
    writer = agent("writer", "draft")
    boss = agent("boss", choose("writer"), hanging(handle), choose("writer"))
    workflow = with_termination(group(writer, orchestrator_agent=boss).build(), sw.MaxMessageTermination(3))
    result, stop = await run(workflow, mode, "first", handle=handle)
    assert stop and said(result) == [("writer", "draft")] and not caplog.records
    await run(workflow, mode, "second")
    assert requests(writer)[1].texts == ["first", "draft", "second"]


async def test_the_users_own_ending_still_works_and_the_agents_are_unchanged(mode):
    writer = agent("writer", "draft")
    builder = group(writer, termination_condition=lambda conversation: len(conversation) > 3)
    result, stop = await run(with_termination(builder.build(), sw.MaxMessageTermination(9)), mode, "go")
    assert stop is None and "termination condition" in said(result)[-1][1] and len(requests(writer)) == 3
    with_termination(builder.build(), sw.MaxMessageTermination(1))
    assert not writer.middleware and (await writer.run("alone")).text == "draft"


async def test_a_participant_may_have_a_policy_of_its_own(mode):
    poller = agent("poller", Call("ping"), policy=sw.MaxToolCallTermination(2) | sw.TokenUsageTermination(10**6))
    workflow = with_termination(group(poller, agent("critic", "no")).build(), sw.MaxMessageTermination(5))
    result, stop = await run(workflow, mode, "go")
    assert stop.reason.endswith("count: 5") and texts_of(output_messages(result)) == ["pong", "pong", "no", "pong"]


async def test_a_participant_that_cannot_be_watched_is_counted_with_a_warning():
    class Remote(af.BaseAgent):
        async def run(self, messages=None, **options):
            return af.AgentResponse(messages=[af.Message("assistant", ["hi"], author_name="remote")])

    with pytest.warns(sw.StopwhenWarning, match="participant 'remote'") as caught:
        workflow = with_termination(group(Remote(name="remote")).build(), sw.MaxMessageTermination(3))
    result, stop = await run(workflow, "plain", "go")
    assert stop and said(result) == [("remote", "hi")] * 2 and caught[0].filename == __file__


async def test_a_reply_that_waits_for_approval_is_counted_once(mode):
    seen, watch = spy()
    builder = group(agent("writer", "draft"), agent("critic", "no")).with_request_info(agents=["writer"])
    workflow = with_termination(builder.build(), watch | sw.SourceMatchTermination("critic"))
    (request,) = (await run(workflow, mode, "go"))[0].get_request_info_events()
    assert (await run(workflow, mode, responses={request.request_id: AgentRequestInfoResponse.approve()}))[1]
    assert chat(seen) == [("user", "go"), ("writer", "draft"), ("critic", "no")]


async def test_a_workflow_used_as_an_agent_keeps_its_policy(mode):
    workflow = with_termination(group(agent("writer", "draft")).build(), sw.MaxMessageTermination(2))
    response, stop = await run(workflow.as_agent("team"), mode, "go")
    assert stop and response.text == "draft"


# Handoff


async def test_a_handoff_stops_the_run_and_the_target_takes_the_users_answer(mode):
    seen, watch = spy()
    triage = agent("triage", Call("handoff_to_refund_desk"), "welcome back", **PER_CALL)
    refunds = agent("refund desk", Call("handoff_to_triage"), **PER_CALL)
    workflow = with_termination(handoff(triage, refunds).build(), watch | sw.HandoffTermination("refund desk"))
    result, stop = await run(workflow, mode, "first")
    assert stop.reason == "Handoff to refund desk from triage detected." and not requests(refunds)
    seen.clear()
    result, stop = await run(workflow, mode, responses=answer(result, "order 7"))
    assert stop is None and requests(refunds)[0].texts == ["first", "order 7"]
    assert [source for source, _ in chat(seen)] == ["user", "refund desk", "triage"] and len(results(seen)) == 1
    assert [message.target for message in seen if isinstance(message, HandoffMessage)] == ["triage"]
    assert said(result) == [("triage", "welcome back")]


async def test_agents_that_hand_off_for_ever_are_stopped_and_can_go_on(mode):
    left, right = (
        agent("left", Call("handoff_to_right"), **PER_CALL),
        agent("right", Call("handoff_to_left"), **PER_CALL),
    )
    workflow = with_termination(handoff(left, right).build(), sw.MaxMessageTermination(4))
    result, _ = await run(workflow, mode, "first")
    assert (await run(workflow, mode, responses=answer(result, "second")))[1]
    assert (len(requests(left)), len(requests(right))) == (3, 3)


async def test_autonomous_mode_stops_and_goes_on(mode):
    seen, watch = spy()
    worker = agent("worker", "working", **PER_CALL)
    builder = handoff(worker, agent("other", "hi", **PER_CALL)).with_autonomous_mode()
    workflow = with_termination(builder.build(), watch | sw.MaxMessageTermination(4))
    result, stop = await run(workflow, mode, "first")
    assert stop and chat(seen) == [("user", "first"), *[("worker", "working")] * 3]
    assert (await run(workflow, mode, responses=answer(result, "second")))[1] and len(requests(worker)) == 6


async def test_a_handoffs_own_ending_still_works(mode):
    members = agent("worker", "bye", **PER_CALL), agent("other", "hi", **PER_CALL)
    builder = handoff(*members, termination_condition=lambda conversation: conversation[-1].text == "bye")
    result, stop = await run(with_termination(builder.build(), sw.MaxMessageTermination(9)), mode, "go")
    assert stop is None and said(result) == [("worker", "bye")] and not result.get_request_info_events()


@pytest.mark.parametrize("approve", [True, False])
async def test_a_workflow_that_resumes_from_a_tool_approval_is_under_the_policy(approve):
    seen, watch = spy()
    pay = af.tool(lambda: "paid", name="pay", approval_mode="always_require")
    worker = agent("worker", Call("pay"), Call("ping"), tools=[pay], **PER_CALL)
    builder = handoff(worker, agent("other", "hi", **PER_CALL))
    workflow = with_termination(builder.build(), watch | sw.MaxMessageTermination(3))
    (request,) = (await workflow.run("go")).get_request_info_events()
    if approve:
        await workflow.run(responses={request.request_id: request.data.to_function_approval_response(True)})
    else:
        await workflow.cancel_pending_requests([request.request_id])
    assert [result.name for result in results(seen)] == ["pay"] * approve + ["ping"]


# Endings and mistakes


def timed(kind, *steps, **options):
    policy = sw.TimeoutTermination(600)
    if kind == "agent":
        worker = agent("worker", *steps, policy=policy, **options)
        return worker, worker
    worker = agent("worker", *steps, **PER_CALL, **options)
    builder = group(worker, output_from="all") if kind == "group" else handoff(worker, agent("other", "hi", **PER_CALL))
    return worker, with_termination(builder.build(), policy)


@pytest.mark.parametrize("kind", ["agent", "group", "handoff"])
class TestNothingIsLeftBehind:
    async def test_after_an_error(self, kind, mode):
        with sw.RunHandle() as handle, pytest.raises(KeyError, match="boom"):
            await finish(timed(kind, Call("ping"), KeyError("boom"))[1], mode, "go")
        assert handle.progress() is None and leftovers() == []

    async def test_after_a_cancel(self, kind, mode):
        async def cancel() -> str:
            """Cancel the run."""
            task.cancel()
            await asyncio.Event().wait()

        task = asyncio.ensure_future(finish(timed(kind, Call("cancel"), tools=[cancel])[1], mode, "go"))
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.sleep(0)  # the framework's own generators close on the next pass
        assert leftovers() == []

    async def test_after_a_stream_is_closed_early(self, kind):
        worker, runnable = timed(kind, "end", client=HungStream)
        with sw.RunHandle() as handle:
            async with runnable.run("go", stream=True) as stream:
                async for item in stream:
                    if getattr(getattr(item, "data", item), "text", None):
                        assert handle.progress() is not None
                        break
        for _ in range(10):  # as above
            await asyncio.sleep(0)
        assert worker.client.closed and handle.progress() is None and leftovers() == []


async def test_mistakes_are_named():
    policy, writer = sw.MaxMessageTermination(3), agent("writer", "draft")
    with pytest.raises(TypeError, match=r"policy.*5"):
        TerminationMiddleware(5)
    with pytest.raises(TypeError, match=r"policy.*5"):
        with_termination(group(writer).build(), 5)
    with pytest.raises(TypeError, match=r"got GroupChatBuilder. Call .build\(\)"):
        with_termination(group(writer), policy)
    with pytest.raises(TypeError, match=r"got Agent.*TerminationMiddleware"):
        with_termination(writer, policy)
    with pytest.raises(ValueError, match="already has a policy"):
        with_termination(with_termination(group(writer).build(), policy), policy)
    for builder in (
        SequentialBuilder(participants=[writer]),
        MagenticBuilder(participants=[writer], manager_agent=writer),
    ):
        with pytest.raises(ValueError, match="GroupChatBuilder or HandoffBuilder"):
            with_termination(builder.build(), policy)


async def test_a_client_without_chat_middleware_is_refused():
    class Bare(af.BaseChatClient):
        async def _inner_get_response(self, **request):
            raise AssertionError("an unwatched model call")

    with pytest.raises(TypeError, match="Bare runs no chat middleware"):
        await af.Agent(Bare(), middleware=[TerminationMiddleware(sw.MaxMessageTermination(3))]).run("go")


def test_without_the_framework_the_import_says_what_to_install():
    code = "import sys; sys.modules['agent_framework'] = None; import stopwhen.integrations.agent_framework"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "pip install agent-framework-core 'agent-framework-orchestrations>=1.4,<2'" in done.stderr


def test_one_agent_needs_no_orchestrations():
    code = """
import asyncio, sys
sys.modules["agent_framework_orchestrations"] = None
import agent_framework as af, stopwhen as sw
from stopwhen.integrations.agent_framework import TerminationMiddleware

class Client(af.FunctionInvocationLayer, af.ChatMiddlewareLayer, af.BaseChatClient):
    async def _inner_get_response(self, **request):
        return af.ChatResponse(messages=[af.Message("assistant", [af.Content.from_function_call("1", "ping")])])

guard = TerminationMiddleware(sw.MaxMessageTermination(2))
agent = af.Agent(Client(), tools=[af.tool(lambda: "pong", name="ping")], middleware=[guard])
print(asyncio.run(agent.run("go")).messages[-1].contents[0].result)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == "pong\n", done.stderr
