"""Hard caps, watched streams and cut replies, in what is particular to Microsoft Agent Framework."""

import asyncio
import contextlib
import json

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import CUT, NOT_RUN
from stopwhen._run._span import current
from support import NOTHING_MAY_SKIP
from support.server import Server, essay

if not NOTHING_MAY_SKIP:
    for module in ("agent_framework_orchestrations", "agent_framework_openai"):
        pytest.importorskip(module)

import agent_framework as af
import openai
from agent_framework_openai import OpenAIChatCompletionClient

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination
from support.builders.agent_framework import PER_CALL, agent, group, handoff
from support.drivers import Call, Model, Reply
from support.drivers.agent_framework import Client, answer, cut_texts_of, finish, output_messages, texts_of

modes = pytest.mark.parametrize("mode", ["plain", "stream"])
histories = pytest.mark.parametrize("history", [{}, PER_CALL], ids=["per-run", "per-call"])


class Streaming(Client):
    """Its first stream has these pieces, of which it calls those that are functions."""

    def __init__(self, *pieces):
        super().__init__(Model("Done"))
        self.pieces = list(pieces)

    async def updates(self, messages, options):
        pieces, self.pieces = self.pieces, []
        for piece in pieces:
            if callable(piece):
                piece()
            else:
                content = af.Content.from_text(piece) if isinstance(piece, str) else piece
                yield af.ChatResponseUpdate(role="assistant", contents=[content])
            for _ in range(5):
                await asyncio.sleep(0)
        async for update in super().updates(messages, options):
            yield update


class Database(af.HistoryProvider):
    """Shares no object with the run."""

    def __init__(self):
        super().__init__("database")
        self.rows = []

    async def get_messages(self, session_id, **options):
        return [af.Message.from_json(row) for row in self.rows]

    async def save_messages(self, session_id, messages, **options):
        self.rows += [message.to_json() for message in messages]


class NoSecret(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return f"A secret in {chunk.kind} after {chunk.recent!r}" if "sk-1" in chunk.recent else None


class Answer(BaseModel):
    text: str


def counted(name, ran, **options):
    async def work() -> str:
        await asyncio.sleep(0)
        ran.append(name)
        return f"{name} done"

    return af.tool(work, name=name, **options)


@histories
async def test_streamed_text_is_stored_with_its_mark_and_is_no_value(history):
    handle, database = sw.RunHandle(), Database()
    client, guard = Streaming('{"text": ', '"half ', handle.stop, "unseen"), TerminationMiddleware(NoSecret())
    worker = af.Agent(client, middleware=[guard], context_providers=[database], **history)
    with handle:
        options = {"session": worker.create_session(), "options": {"response_format": Answer}}
        response = await finish(worker, "stream", "go", **options)
    assert cut_texts_of(response.messages) == cut_texts_of(await database.get_messages(None)) == ['{"text": "half ']
    assert response.value is None


@pytest.mark.parametrize("policies", [1, 2])
@pytest.mark.parametrize(
    ("kind", "piece"),
    [
        ("text", af.Content.from_text),
        ("thinking", lambda text: af.Content.from_text_reasoning(text=text)),
        ("tool_arguments", lambda text: af.Content.from_function_call("1", "ping", arguments=text)),
    ],
)
async def test_a_condition_hears_a_client_in_this_process_once_and_before_the_user(kind, piece, policies):
    guards = [TerminationMiddleware(NoSecret()), TerminationMiddleware(sw.IdleTermination(600))][:policies]
    worker = af.Agent(Streaming(piece("It is sk"), piece("-123")), middleware=guards)
    with sw.RunHandle() as handle:
        response = await finish(worker, "stream", "go")
    assert handle.last_stop.reason == f"A secret in {kind} after 'It is sk-123'"
    assert cut_texts_of(response.messages) == ["It is sk"] * (kind == "text")
    assert "It is sk" not in response.to_json() or kind == "text"


async def test_a_member_with_a_policy_of_its_own_is_heard_by_both():
    for inner, outer in [(NoSecret(), sw.IdleTermination(600)), (sw.IdleTermination(600), NoSecret())]:
        member = af.Agent(Streaming("It is sk", "-123"), name="a", middleware=[TerminationMiddleware(inner)])
        result = await finish(
            with_termination(group(member, max_rounds=1, output_from="all").build(), outer), "stream", "go"
        )
        assert cut_texts_of(output_messages(result)) == ["It is sk"]


@pytest.mark.parametrize("build", [group, handoff])
async def test_a_workflow_outputs_the_cut_text_and_goes_on_from_a_checkpoint_with_it(build):
    storage, clients = af.InMemoryCheckpointStorage(), []

    def workflow(*pieces):
        clients.append(Streaming(*pieces))
        members = [af.Agent(clients[-1], name=name, **PER_CALL) for name in "ab"]
        built = build(*members, name="chat", checkpoint_storage=storage) if build is handoff else None
        built = built or build(*members, checkpoint_storage=storage)
        return with_termination(built.build(), NoSecret() | sw.MaxMessageTermination(2))

    first = workflow("It is sk", "-123")
    result = await finish(first, "stream", "go")
    assert cut_texts_of(output_messages(result)) == ["It is sk"]
    latest = await storage.get_latest(workflow_name=first.name)
    second = workflow()
    resumed = await finish(second, "stream", checkpoint_id=latest.checkpoint_id)
    await finish(second, "stream", **({"responses": answer(resumed, "on")} if build is handoff else {"message": "on"}))
    assert "It is sk" in clients[-1].script.requests[-1].texts


async def test_a_slow_stream_is_not_idle_nor_is_an_inner_agent_at_work(monkeypatch):
    clock = [0]
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: clock[0])

    def wait():
        clock[0] += 20

    inner = af.Agent(Streaming(*["word ", wait] * 5), name="ask").as_tool()
    client = Streaming(*["word ", wait] * 5, af.Content.from_function_call("1", "ask", arguments='{"task": "x"}'))
    worker = af.Agent(client, tools=[inner], middleware=[TerminationMiddleware(sw.IdleTermination(30))])
    with sw.RunHandle() as handle:
        await finish(worker, "stream", "go")
    assert (handle.last_stop, clock) == (None, [200])


@modes
@histories
@pytest.mark.parametrize("options", [{}, {"response_format": Answer}], ids=["text", "typed"])
async def test_a_reply_that_a_cap_cuts_short_is_stored_with_a_mark_that_is_never_sent(mode, history, options):
    database, guard = Database(), TerminationMiddleware(sw.TokenUsageTermination(1400, hard=True))
    with Server.metered(essay(5000), "Done") as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused", max_retries=0) as sdk:
            client = OpenAIChatCompletionClient("gpt-4o", async_client=sdk)
            worker = af.Agent(client, context_providers=[database], **history)
            session = worker.create_session()
            response = await finish(worker, mode, "go", session=session, options=options, middleware=[guard])
            (text,) = cut_texts_of(response.messages)
            assert essay(5000).startswith(text) and response.value is None
            stored = await database.get_messages(None)
            is_stored_before_we_see_it = history and mode == "plain" and not options  # a documented limit
            assert stored[-1].text == text and cut_texts_of(stored) == ([] if is_stored_before_we_see_it else [text])
            await worker.run("on", session=session)
    assert text in (sent := json.dumps(server.served[-1].body)) and CUT not in sent


async def test_a_stream_gets_the_text_that_the_wire_held_back_with_a_broken_call():
    class Broken(Streaming):
        async def updates(self, messages, options):
            yield af.ChatResponseUpdate(role="assistant", contents=[af.Content.from_text("Let m")])
            current.get().call.cut_text = "Let me see."
            handle.stop()
            await asyncio.Event().wait()

    with sw.RunHandle() as handle:
        response = await finish(af.Agent(Broken(), middleware=[TerminationMiddleware(NoSecret())]), "stream", "go")
    assert cut_texts_of(response.messages) == ["Let me see."]


@modes
@histories
@pytest.mark.parametrize("owner", ["run", "block"])
async def test_the_cap_holds_across_an_approval(mode, history, owner):
    ran, cap = [], sw.MaxToolCallTermination(3, hard=True)
    tools = [counted("free", ran), counted("pay", ran, approval_mode="always_require")]
    policy, block = (cap, contextlib.nullcontext()) if owner == "run" else (sw.ExternalTermination(), sw.stop_when(cap))
    worker = agent("a", Call("free"), Reply(calls=[Call("pay")] * 4), policy=policy, tools=tools, **history)
    session = worker.create_session()
    with block:
        paused = await finish(worker, mode, "go", session=session)
        session = af.AgentSession.from_dict(json.loads(json.dumps(session.to_dict())))
        approvals = [request.to_function_approval_response(True) for request in paused.user_input_requests]
        response = await finish(worker, mode, af.Message("user", approvals), session=session)
    assert ran == ["free", "pay", "pay"] and texts_of(response.messages) == ["pay done"] * 2 + [NOT_RUN] * 2
    worker.client.script.steps = ["Done"]
    assert (await finish(worker, mode, "on", session=session)).text == "Done"


@modes
async def test_a_call_takes_one_place_with_two_policies_and_a_retry(mode):
    class Twice(af.FunctionMiddleware):
        async def process(self, context, call_next):
            await call_next()
            await call_next()

    middleware = [Twice(), *(TerminationMiddleware(sw.MaxToolCallTermination(3, hard=True)) for _ in "ab")]
    worker = agent("a", Reply(calls=[Call("ping")] * 4), middleware=middleware)
    with sw.stop_when(sw.MaxToolCallTermination(2, hard=True)):
        response = await finish(worker, mode, "go")
    assert texts_of(response.messages) == ["pong", "pong", NOT_RUN, NOT_RUN]


@modes
@pytest.mark.parametrize("limit", [1, 2])
async def test_a_handoff_past_the_cap_is_not_made(mode, limit):
    first = agent("a", Reply(calls=[Call("ping"), Call("handoff_to_b")]), "From a", **PER_CALL)
    members = handoff(first, agent("b", "From b", **PER_CALL))
    workflow = with_termination(members.build(), sw.MaxToolCallTermination(limit, hard=True))
    result = await finish(workflow, mode, "go")
    later = await finish(workflow, mode, responses=answer(result, "on"))
    assert texts_of(output_messages(later))[-1] == ("From a" if limit == 1 else "From b")
