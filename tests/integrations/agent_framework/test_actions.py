"""`wrap_up` and `nudge` in Microsoft Agent Framework, on a client in this process. Each call costs 100 tokens."""

import json

import pytest

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN, stopped_subagent
from stopwhen.messages import ToolCallExecutionEvent, ToolCallRequestEvent
from support import NOTHING_MAY_SKIP

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agent_framework_orchestrations")

import agent_framework as af
from pydantic import BaseModel

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination
from support.builders.agent_framework import (
    PER_CALL,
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
from support.drivers import Call
from support.drivers.agent_framework import Client, answer, texts_of, unanswered_in
from support.notes import notes_in

LAST, NOTE = "Answer now.", "Try another way."
FREE, FINAL = (None, "auto"), (LAST, "none")
pytestmark = pytest.mark.parametrize("mode", ["plain", "stream"])
histories = pytest.mark.parametrize("history", [{}, PER_CALL], ids=["per-run-history", "per-call-history"])


class Invoice(BaseModel):
    total: int


class Recording(Client):
    def __init__(self, script):
        super().__init__(script)
        self.options, self.notes = [], []

    async def contents(self, messages, options):
        self.options.append(dict(options))
        self.notes.append("\n\n".join(notes_in(messages[-1].text)) or None)
        contents = await super().contents(messages, options)
        if contents and contents[0].name == "helper":
            contents[0].arguments = '{"task": "help"}'
        return contents


def member(name, *steps, **options):
    return agent(name, *steps, client=Recording, **options)


def told(of):
    """Give the note at the end of each request, and its tool choice."""
    return list(zip(of.client.notes, (options.get("tool_choice") for options in of.client.options), strict=True))


def tools(count):
    return sw.MaxToolCallTermination(count)


def tokens(count):
    return sw.TokenUsageTermination(count)


@histories
async def test_the_notes_come_last_and_only_a_history_of_whole_calls_keeps_them(mode, history):
    policy = tools(1).nudge(NOTE) | tools(3).wrap_up(LAST)
    worker = member("worker", *[Call("ping")] * 3, "end", policy=policy, instructions="Hi.", **history)
    session = worker.create_session()
    response, stop = await run(worker, mode, "go", session=session)
    assert response.text == "end" and stop.wrapped_up
    assert told(worker) == [FREE, (NOTE, "auto"), FREE, FINAL]
    assert {options["instructions"] for options in worker.client.options} == {"Hi."}
    await run(worker, mode, "again", session=session)
    texts = requests(worker)[-1].texts
    assert [text for text in texts if not notes_in(text)] == ["go", "pong", "pong", "pong", "end", "again"]
    assert notes_in("".join(texts)) == ([NOTE, LAST] if history else [])


@pytest.mark.parametrize(
    ("provider", "choice", "count"), [("gcp.gemini", "none", 2), ("anthropic", "none", 3), ("aws.bedrock", "auto", 3)]
)
async def test_each_provider_is_left_what_its_history_needs(mode, provider, choice, count):
    worker = member("worker", Call("ping"), "end", policy=tools(1).wrap_up(), tools=[{"type": "web_search"}])
    worker.client.OTEL_PROVIDER_NAME = provider
    await run(worker, mode, "go")
    assert (worker.client.options[1]["tool_choice"], len(worker.client.options[1]["tools"])) == (choice, count)


@pytest.mark.parametrize(("reply", "value"), [('{"total": 3}', Invoice(total=3)), ("Well.", None), (OSError(), None)])
async def test_the_answer_is_typed_or_there_is_none(mode, reply, value):
    worker = member("worker", Call("ping"), reply, policy=tools(1).wrap_up())
    response, stop = await run(worker, mode, "go", options={"response_format": Invoice})
    assert (response.value, stop.wrapped_up, len(requests(worker))) == (value, value is not None, 2)


@histories
async def test_no_call_of_the_last_reply_is_left_for_approval(mode, history):
    worker = member(
        "worker", Call("ping"), Call("pay"), "end", policy=tools(1).wrap_up(), tools=payment()[:1], **history
    )
    session = worker.create_session()
    response, stop = await run(worker, mode, "go", session=session)
    assert not (response.user_input_requests or stop.wrapped_up or unanswered_in(response.messages))
    await run(worker, mode, "again", session=session)
    assert [text for text in requests(worker)[-1].texts if not notes_in(text)] == ["go", "pong", NOT_RUN, "again"]


@histories
@pytest.mark.parametrize("name", ["ping", "pay", "external"])
async def test_after_a_veto_the_agent_answers_and_asks_nobody(mode, history, name):
    veto = sw.FunctionalTermination(lambda batch: any(isinstance(event, ToolCallRequestEvent) for event in batch))
    veto.mid_turn, (pay, paid) = True, payment()
    own = [pay, af.FunctionTool(name="external", description="Run by the caller.")]
    worker = member("worker", Call(name), "end", policy=veto.wrap_up(), tools=own, **history)
    response, stop = await run(worker, mode, "go", session=worker.create_session())
    assert texts_of(response.messages) == [NOT_RUN, "end"] and stop.wrapped_up and not paid
    assert pay.approval_mode == "always_require"


async def test_a_tool_that_was_cut_is_an_error(mode):
    class Button(sw.ExternalTermination):
        stop = sw.ExternalTermination.set

    button, (seen, watching) = Button(), spy()
    worker = member("worker", Call("hang"), "end", policy=button.wrap_up() | watching, tools=[hanging(button)])
    response, _ = await run(worker, mode, "go")
    assert texts_of(response.messages) == [INTERRUPTED, "end"] and response.messages[1].contents[0].exception
    assert [
        result.is_error for event in seen if isinstance(event, ToolCallExecutionEvent) for result in event.content
    ] == [True]


@histories
@pytest.mark.parametrize("action", ["nudge", "wrap_up"])
async def test_what_was_due_at_a_pause_is_done_once_after_it(mode, history, action):
    heard, (pay, paid) = [], payment()

    def build(step):
        policy = getattr(tokens(1), action)(NOTE) | tokens(1).notify(heard.append)
        return member("worker", step, policy=policy, tools=[pay], **history)

    first, second = build(Call("pay")), build("end")
    session = first.create_session()
    response, _ = await run(first, mode, "go", session=session)
    approval = af.Message("user", [response.user_input_requests[0].to_function_approval_response(True)])
    stored = af.AgentSession.from_dict(json.loads(json.dumps(session.to_dict())))
    response, _ = await run(second, mode, approval, session=stored)
    assert (response.text, paid, len(heard)) == ("end", [1], 1)
    assert told(second) == [(NOTE, "none" if action == "wrap_up" else "auto")]


@pytest.mark.parametrize("counts", [(1, 9), (9, 1), (1, 1)])
async def test_two_policies_make_one_last_call(mode, counts):
    policies = [tools(count).wrap_up(LAST) for count in counts]
    worker = member("worker", Call("ping"), "end", middleware=map(TerminationMiddleware, policies))
    assert (await run(worker, mode, "go"))[0].text == "end" and told(worker) == [FREE, FINAL]
    assert policies[counts.index(1)].last_stop.wrapped_up


async def test_in_a_group_chat_the_agent_at_work_answers(mode):
    writer, critic = member("writer", "draft"), member("critic", Call("ping"), "verdict")
    result, stop = await run(with_termination(group(writer, critic).build(), tools(1).wrap_up(LAST)), mode, "go")
    assert said(result) == [("writer", "draft"), ("critic", "verdict")] and stop.wrapped_up
    assert (told(writer), told(critic)) == ([FREE], [FREE, FINAL])


@pytest.mark.parametrize(("limit", "asked"), [(100, [FINAL]), (200, [FREE]), (300, [FREE])])
async def test_an_orchestrator_is_never_steered_and_a_reply_needs_no_last_call(mode, limit, asked):
    boss, writer = member("boss", choose("writer")), member("writer", "draft")
    workflow = with_termination(group(writer, orchestrator_agent=boss).build(), tokens(limit).wrap_up(LAST))
    result, stop = await run(workflow, mode, "go")
    assert said(result) == [("writer", "draft")] and told(writer) == asked and stop.wrapped_up is (limit == 100)
    assert set(told(boss)) == {FREE}


async def test_a_note_goes_to_the_next_speaker(mode):
    boss, writer = member("boss", choose("writer")), member("writer", "draft")
    policy = sw.MaxMessageTermination(2).nudge(NOTE) | sw.MaxMessageTermination(4)
    await run(with_termination(group(writer, orchestrator_agent=boss).build(), policy), mode, "go")
    assert told(writer)[:2] == [FREE, (NOTE, "auto")] and set(told(boss)) == {FREE}


@pytest.mark.parametrize(
    ("step", "speaker", "calls"),
    [(Call("ping"), "desk", 2), (Call("handoff_to_expert"), "expert", 2), ("end", "desk", 1)],
)
async def test_in_a_handoff_the_agent_whose_turn_it_is_answers(mode, step, speaker, calls):
    desk, expert = member("desk", step, "end", **PER_CALL), member("expert", "end", **PER_CALL)
    workflow = with_termination(handoff(desk, expert).with_autonomous_mode().build(), tokens(1).wrap_up(LAST))
    result, stop = await run(workflow, mode, "go")
    assert said(result) == [(speaker, "end")] and stop.wrapped_up is (calls == 2)
    assert [*told(desk), *told(expert)] == [FREE, FINAL][:calls]
    assert said((await run(workflow, mode, responses=answer(result, "more")))[0]) == [(speaker, "end")]


async def test_the_last_call_cannot_hand_off(mode):
    desk = member("desk", Call("ping"), Call("handoff_to_expert"), **PER_CALL)
    expert = member("expert", "end", **PER_CALL)
    result, stop = await run(with_termination(handoff(desk, expert).build(), tools(1).wrap_up()), mode, "go")
    assert not (requests(expert) or stop.wrapped_up or [event for event in result if event.type == "handoff_sent"])


@pytest.mark.parametrize("kind", [group, handoff])
async def test_a_workflow_wraps_up_after_an_approval(mode, kind):
    pay, paid = payment()
    desk, expert = member("desk", Call("pay"), "end", tools=[pay], **PER_CALL), member("expert", "no", **PER_CALL)
    workflow = with_termination(kind(desk, expert).build(), tokens(1).wrap_up(LAST))
    (request,) = (await run(workflow, mode, "go"))[0].get_request_info_events()
    responses = {request.request_id: request.data.to_function_approval_response(True)}
    result, stop = await run(workflow, mode, responses=responses)
    assert (said(result), told(desk), paid, stop.wrapped_up) == ([("desk", "end")], [FREE, FINAL], [1], True)


@pytest.mark.parametrize("parents", [None, tools(9)], ids=["no policy", "a policy"])
@pytest.mark.parametrize("wraps_up", [False, True])
async def test_a_subagent_tells_its_parent_why_it_stopped(mode, parents, wraps_up):
    limit = tools(1)
    helper = member("helper", Call("ping"), "found", policy=limit.wrap_up() if wraps_up else limit)
    boss = member("boss", Call("helper"), "end", policy=parents, tools=[helper.as_tool()])
    response, _ = await run(boss, mode, "go")
    assert texts_of(response.messages) == ["found" if wraps_up else stopped_subagent(limit.last_stop.reason), "end"]


async def test_a_group_chat_as_a_tool_says_why_it_stopped(mode):
    team = with_termination(group(member("writer", Call("ping"))).build(), limit := tools(1))
    boss = member("boss", Call("helper"), "end", tools=[team.as_agent(name="helper").as_tool()])
    response, _ = await run(boss, mode, "go")
    assert texts_of(response.messages) == [stopped_subagent(limit.last_stop.reason), "end"]


async def test_the_parents_wrap_up_stops_a_subagent_and_is_not_told_to_it(mode):
    helper = member("helper", Call("ping"))
    boss = member("boss", Call("helper"), "end", policy=tokens(300).wrap_up(LAST), tools=[helper.as_tool()])
    response, stop = await run(boss, mode, "go")
    assert texts_of(response.messages) == [INTERRUPTED, "end"] and stop.wrapped_up
    assert (told(helper), told(boss)) == ([FREE, FREE], [FREE, FINAL])
