"""Hard caps, watched streams and cut replies, in what is particular to the OpenAI Agents SDK."""

import asyncio
import contextlib
import json
import warnings

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import CUT, INTERRUPTED, NOT_RUN
from support import NOTHING_MAY_SKIP
from support.server import Raw, Server, essay

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
import openai
from agents import Agent, function_tool, testing
from openai.types import responses

from stopwhen.integrations.openai_agents import TerminationRunner
from support.builders.openai_agents import agent_of, built_in, calls, computer, hanging, run, typing
from support.drivers import Call, Model, Reply
from support.drivers.openai_agents import MODELS, ScriptedModel, cut_texts_of, texts_of

modes = pytest.mark.parametrize("mode", ["plain", "stream"])
apis = pytest.mark.parametrize("api", MODELS)


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: now[0])
    return now


class Streaming(ScriptedModel):
    """Streams its pieces, and calls those that are functions. Then it answers, unless the run has been cut."""

    def __init__(self, *pieces, kind="output_text"):
        super().__init__(Model("Done"))
        self.pieces, self.kind, self.closed = pieces, kind, False

    async def stream_response(self, *arguments, **options):
        try:
            for piece in self.pieces:
                if callable(piece):
                    piece()
                else:
                    yield responses.ResponseTextDeltaEvent.model_construct(
                        type=f"response.{self.kind}.delta", delta=piece
                    )
                for _ in range(5):
                    await asyncio.sleep(0)
            async for event in super().stream_response(*arguments, **options):
                yield event
        finally:
            await asyncio.sleep(0)
            self.closed = True


class Outputs(ScriptedModel):
    """The SDK's own scripted model cannot stream every kind of call."""

    def __init__(self, *outputs):
        super().__init__(None)
        self.outputs = list(outputs)

    async def output(self, items):
        return self.outputs.pop(0)


class NoSecret(sw.TerminationCondition):
    def check_chunk(self, chunk):
        return f"A secret in {chunk.kind}" if "sk-1" in chunk.recent else None


class Answer(BaseModel):
    text: str


def guardrail(checked):
    def check(context, agent, output):
        checked.append(output)
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    return agents.OutputGuardrail(check)


def counted(name, ran, **options):
    async def work() -> str:
        await asyncio.sleep(0)
        ran.append(name)
        return f"{name} done"

    return function_tool(work, name_override=name, **options)


@contextlib.asynccontextmanager
async def model_on(server, api):
    with server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused", max_retries=0) as client:
            yield MODELS[api]("gpt-4o", client)


@apis
@pytest.mark.parametrize("output_type", [None, Answer])
async def test_streamed_text_is_kept_but_is_no_final_output_and_any_api_accepts_it(api, output_type, session):
    handle = sw.RunHandle()
    model = Streaming("The first ", "half ", handle.stop, "unseen")
    agent = Agent("a", model=model, output_type=output_type)
    with handle:
        result = TerminationRunner(sw.MaxMessageTermination(9)).run_streamed(agent, "go", session=session)
        told = [event.item async for event in result.stream_events() if event.type == "run_item_stream_event"]
    assert (result.final_output, len(told)) == (None, 1) and told == result.new_items
    assert cut_texts_of(result.to_input_list()) == cut_texts_of(await session.get_items()) == ["The first half "]

    async with model_on(server := Server.strict("end"), api) as agent.model:
        agent.output_type, again = None, {"role": "user", "content": "again"}
        state = await agents.RunState.from_string(agent, result.to_state().to_string())
        for input, store in [([*result.to_input_list(), again], None), ([again], session), (state, None)]:
            later = await agents.Runner.run(agent, input, session=store)
            assert later.final_output == "end" and cut_texts_of(later.to_input_list()) == ["The first half "]
            assert "The first half " in (sent := json.dumps(server.accepted[-1])) and CUT not in sent


def cut_in(place, handle):
    """An agent that is stopped there, and the texts that its session should then have."""
    if place == "reply":
        return Agent("a", model=Streaming("The first half ", handle.stop)), ["go", "The first half "]
    tool, _ = built_in("function", hanging(handle), "1")
    return agent_of(Reply("Wait.", calls=[Call(tool.name)]), tools=[tool]), ["go", "Wait.", "", INTERRUPTED]


cuts = pytest.mark.parametrize(("mode", "place"), [("stream", "reply"), ("stream", "tool"), ("plain", "tool")])


@pytest.fixture
async def storage():
    """A client of OpenAI's Conversations and compaction endpoints, and the items that it has sent to them."""
    sent = []

    def store(request):
        if request.body:
            sent.extend(request.body.get("items") or request.body["input"])
        return Raw({"object": "list", "data": sent, "output": [], "has_more": False})

    with Server(other=store) as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused", max_retries=0) as client:
            yield client, sent


def is_in_the_apis_form(items):
    return not any("provider_data" in item or item.get("id") == "__fake_id__" for item in items)


@cuts
async def test_a_conversations_session_gets_what_was_cut_in_the_apis_form(mode, place, storage):
    (client, sent), handle = storage, sw.RunHandle()
    agent, expected = cut_in(place, handle)
    session = agents.OpenAIConversationsSession(conversation_id="conv_1", openai_client=client)
    await run(mode, NoSecret(), agent, handle=handle, session=session)
    assert texts_of(sent) == expected and is_in_the_apis_form(sent)


@pytest.mark.parametrize(("mode", "by"), [("stream", "button"), ("stream", "cap"), ("plain", "cap")])
async def test_a_session_compacts_a_cut_reply_in_the_apis_form(mode, by, storage, session):
    (client, sent), handle = storage, sw.RunHandle()
    session = agents.OpenAIResponsesCompactionSession("test", session, client=client, compaction_mode="input")
    async with model_on(Server.metered(essay(5000)), "responses") as model:
        agent = Agent("a", model=model if by == "cap" else Streaming(essay(5000)[:50], handle.stop))
        result, _ = await run(mode, sw.TokenUsageTermination(1400, hard=True), agent, handle=handle, session=session)
    await session.run_compaction({"force": True})
    assert texts_of(sent) == texts_of(result.to_input_list()) and texts_of(sent)[1].startswith(essay(5000)[:50])
    assert is_in_the_apis_form(sent)

    agent.model = ScriptedModel(Model("Done"))
    state = await agents.RunState.from_string(agent, result.to_state().to_string())
    assert texts_of((await agents.Runner.run(agent, state)).to_input_list())[:2] == texts_of(sent)


@modes
@pytest.mark.parametrize("owner", ["run", "block"])
@pytest.mark.parametrize("limit", [100, 5000])
async def test_a_compaction_that_a_limit_refuses_is_skipped_and_the_answer_kept(mode, owner, limit, storage, session):
    (client, sent), spend = storage, sw.TokenUsageTermination(limit)
    options = {"client": client, "compaction_mode": "input", "should_trigger_compaction": lambda context: True}
    compacting = agents.OpenAIResponsesCompactionSession("test", session, **options)
    policy, block = (
        (spend, contextlib.nullcontext()) if owner == "run" else (sw.ExternalTermination(), sw.stop_when(spend))
    )
    async with model_on(Server.strict("The answer"), "responses") as model:
        with block:
            result, stop = await run(mode, policy, Agent("a", model=model), session=compacting)
    assert result.final_output == "The answer" and bool(stop) == (limit == 100)
    assert texts_of(await session.get_items() if stop else sent) == ["go", "The answer"] and bool(sent) != bool(stop)


@modes
async def test_a_button_cuts_a_compaction_and_the_answer_is_kept(mode, session):
    handle = sw.RunHandle()

    class Compacting:
        def __getattr__(self, name):
            return getattr(session, name)

        async def run_compaction(self, args=None):
            await hanging(handle)()

    async with model_on(Server.strict("The answer"), "responses") as model:
        running = run(mode, NoSecret(), Agent("a", model=model), handle=handle, session=Compacting())
        result, stop = await asyncio.wait_for(running, 20)
    assert stop and result.final_output == "The answer" and texts_of(await session.get_items()) == ["go", "The answer"]


@cuts
async def test_a_session_that_takes_the_runs_context_gets_it_with_what_was_cut(mode, place):
    handle, stored = sw.RunHandle(), {}

    class ByCustomer:
        session_id, session_settings = "test", None

        async def get_items(self, limit=None, *, wrapper=None):
            return []

        async def add_items(self, items, *, wrapper=None):
            stored.setdefault(wrapper and wrapper.context, []).extend(texts_of(items))

        pop_item = clear_session = get_items

    agent, expected = cut_in(place, handle)
    await run(mode, NoSecret(), agent, handle=handle, session=ByCustomer(), context="customer 7")
    assert stored == {"customer 7": expected}


async def test_blank_text_is_not_kept():
    handle = sw.RunHandle()
    result, _ = await run("stream", NoSecret(), Agent("a", model=Streaming("\n ", handle.stop)), handle=handle)
    assert not result.new_items


@pytest.mark.parametrize("timeout", [None, 600])
@pytest.mark.parametrize(
    ("event", "kind"),
    [("output_text", "text"), ("reasoning_summary_text", "thinking"), ("function_call_arguments", "tool_arguments")],
)
async def test_a_condition_cuts_a_model_in_this_process_before_the_chunk(event, kind, timeout):
    model = Streaming("It is sk", "-123", kind=event)
    agent = Agent("a", model=model, model_settings=agents.ModelSettings(timeout=timeout))
    result, stop = await run("stream", NoSecret(), agent)
    assert stop.reason == f"A secret in {kind}" and model.closed
    assert cut_texts_of(result.to_input_list()) == ["It is sk"] * (kind == "text")


@apis
async def test_text_that_a_condition_objects_to_is_not_kept_from_the_wire_either(api):
    async with model_on(Server.strict("sk-123 is the key."), api) as model:
        result, stop = await run("stream", NoSecret(), Agent("a", model=model))
    assert stop and not result.new_items


async def test_a_slow_stream_is_not_idle(clock):
    def wait():
        clock[0] += 20

    result, stop = await run("stream", sw.IdleTermination(30), Agent("a", model=Streaming(*["word ", wait] * 5)))
    assert (result.final_output, stop) == ("Done", None)


@modes
async def test_a_busy_inner_agent_is_not_idle(mode, clock):
    def slowly(request):
        clock[0] += 20
        return Call("ping") if clock[0] < 100 else "Found"

    outer = Agent("a", tools=[agent_of(slowly, name="inner").as_tool("ask", "Asks.")])
    outer.model = testing.ScriptedModel(
        [[testing.function_call("ask", {"input": "x"}, call_id="1")], [testing.assistant_message("Done")]]
    )
    result, stop = await run(mode, sw.IdleTermination(30), outer)
    assert (result.final_output, stop, clock) == ("Done", None, [100])


@modes
async def test_an_approval_callback_is_not_idle(mode, clock):
    async def ask(context, item):
        clock[0] += 1000
        return {"approve": True}

    tool, call = built_in("shell", lambda request: "listed", needs_approval=True, on_approval=ask)
    agent = Agent("a", model=Outputs([call], [testing.assistant_message("Done")]), tools=[tool])
    result, stop = await run(mode, sw.IdleTermination(30), agent)
    assert (result.final_output, stop) == ("Done", None)


@apis
@modes
@pytest.mark.parametrize("output_type", [None, Answer])
@pytest.mark.parametrize("timeout", [None, 600])
async def test_a_reply_that_a_cap_cuts_short_is_an_answer_only_as_checked_text(api, mode, output_type, timeout):
    checked, retried = [], []
    retry = agents.ModelRetrySettings(max_retries=3, policy=lambda context: retried.append(context) or True)
    settings = agents.ModelSettings(timeout=timeout, retry=retry, include_usage=True)
    async with model_on(server := Server.metered(essay(5000)), api) as model:
        agent = Agent(
            "a", model=model, model_settings=settings, output_type=output_type, output_guardrails=[guardrail(checked)]
        )
        result, stop = await run(mode, sw.TokenUsageTermination(1400, hard=True), agent)
    assert "cut short" in stop.reason and (len(server.requests), retried) == (1, [])
    assert cut_texts_of(result.to_input_list()) == checked == ([] if output_type else [result.final_output])
    assert result.final_output is None if output_type else essay(5000).startswith(result.final_output)
    assert output_type or result.context_wrapper.usage.total_tokens == server.tokens


@modes
async def test_runs_that_share_a_tool_each_have_their_own_cap(mode):
    ran = []
    tools = [counted(name, ran) for name in "abc"]
    agent = agent_of(Reply(calls=[Call(name) for name in "abc"]), tools=tools)
    done = await asyncio.gather(*(run(mode, sw.MaxToolCallTermination(n, hard=True), agent) for n in (1, 2)))
    assert [texts_of(result.to_input_list())[-3:] for result, _ in done] == [
        ["a done", NOT_RUN, NOT_RUN],
        ["a done", "b done", NOT_RUN],
    ]
    assert sorted(ran) == ["a", "a", "b"] and not any(tool.tool_input_guardrails for tool in tools)


@modes
@pytest.mark.parametrize("name", ["shell", "apply_patch", "grammar"])
async def test_the_cap_holds_for_other_local_tools(mode, name):
    ran = []
    pairs = [built_in(name, lambda *_: ran.append(1) or "done", call_id=str(number)) for number in range(4)]
    agent = Agent("a", model=Outputs([call for _, call in pairs]), tools=[pairs[0][0]])
    result, stop = await run(mode, cap := sw.MaxToolCallTermination(2, hard=True), agent)
    assert (len(ran), stop[cap].observed) == (2, 2)
    assert [NOT_RUN in str(item) for item in result.to_input_list()[-4:]] == [False, False, True, True]


@modes
@pytest.mark.parametrize("limit", [1, 3])
async def test_computer_calls_past_the_cap_run_and_it_says_so_once(mode, limit):
    typed, cap = [], sw.MaxToolCallTermination(limit, hard=True)
    agent = Agent("a", model=Outputs([typing(key) for key in "123"]), tools=[computer(typed.append)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, stop = await run(mode, cap, agent)
    assert typed == list("123") and stop[cap].observed == 3
    assert ["was passed, by 3 calls" in str(warning.message) for warning in caught] == [True] * (limit == 1)


@modes
async def test_a_computer_call_takes_its_place_before_a_function_call(mode):
    ran = []
    model = Outputs([testing.function_call("own", {}, call_id="1"), typing("2")])
    agent = Agent("a", model=model, tools=[counted("own", ran), computer(ran.append)])
    await run(mode, sw.MaxToolCallTermination(1, hard=True), agent)
    assert ran == ["2"]


@modes
@pytest.mark.parametrize("limit", [1, 2])
async def test_a_handoff_takes_its_place_before_the_other_calls(mode, limit):
    other = agent_of("Hello", name="other")
    agent = agent_of(Reply(calls=[Call("ping"), Call("transfer_to_other")]), handoffs=[other])
    result, stop = await run(mode, sw.MaxToolCallTermination(limit, hard=True), agent)
    assert stop and result.last_agent is other and not calls(other)
    assert texts_of(result.to_input_list())[-2] == (NOT_RUN if limit == 1 else "pong")


@modes
async def test_a_call_that_was_not_run_is_no_final_output(mode):
    agent = agent_of(Reply(calls=[Call("ping"), Call("last")]), tools=[counted("last", [])])
    agent.tool_use_behavior = {"stop_at_tool_names": ["last"]}
    result, stop = await run(mode, sw.MaxToolCallTermination(1, hard=True), agent)
    assert stop and result.final_output is None


@modes
@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize("owner", ["run", "block"])
async def test_the_cap_holds_across_an_approval(mode, limit, owner, session):
    ran, cap = [], sw.MaxToolCallTermination(limit, hard=True)
    tools = [counted("free", ran), counted("pay", ran, needs_approval=True)]
    agent = agent_of(Reply(calls=[Call("free"), Call("pay"), Call("pay")]), tools=tools)
    policy, block = (cap, contextlib.nullcontext()) if owner == "run" else (sw.ExternalTermination(), sw.stop_when(cap))
    with block:
        paused, _ = await run(mode, policy, agent, session=session)
        assert len(paused.interruptions) == limit - 1  # nobody is asked about a call that has no room
        state = await agents.RunState.from_string(agent, paused.to_state().to_string())
        for request in state.get_interruptions():
            state.approve(request)
            await run(mode, policy, agent, state, session=session)
    assert (ran, calls(agent)) == (["free", "pay"][:limit], 1)
    assert texts_of(await session.get_items()).count(NOT_RUN) == 3 - limit


@modes
async def test_an_inner_agent_that_paused_keeps_its_place_under_the_cap(mode):
    ran = []
    pay = counted("pay", ran, needs_approval=True)
    inner = agent_of(Call("pay"), "Paid", name="inner", tools=[pay]).as_tool("ask", "Asks.")
    asked = [testing.function_call("own", {}, call_id="1"), testing.function_call("ask", {"input": "x"}, call_id="2")]
    agent = Agent("a", model=testing.ScriptedModel([asked]), tools=[inner, counted("own", ran, needs_approval=True)])
    paused, _ = await run(mode, sw.MaxToolCallTermination(2), agent)
    cap = sw.MaxToolCallTermination(1)
    state = paused.to_state()
    for request in state.get_interruptions():
        state.approve(request)
    result, stop = await run(mode, cap, agent, state)
    assert stop and ran == ["pay"] and {"Paid", NOT_RUN} <= set(texts_of(result.to_input_list()))
