"""What is particular to the OpenAI Agents SDK. Only the model is scripted."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED
from stopwhen.messages import (
    BaseChatMessage,
    HandoffMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    text_of,
)
from support import NOTHING_MAY_SKIP
from support.openai_server import OpenAIServer

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
import openai
from agents import Agent, GuardrailFunctionOutput, RunConfig, function_tool, testing
from openai.types import responses

from stopwhen.integrations.openai_agents import TerminationRunner
from stopwhen.integrations.openai_agents import _internals as internals

from .drivers import Call, Model, Reply
from .drivers.openai_agents import ScriptedModel, run_in, texts_of, unanswered_in


@pytest.fixture(params=["plain", "stream", "sync"])
def mode(request):
    return request.param


@pytest.fixture
def session():
    session = agents.SQLiteSession("test")
    yield session
    session.close()


@function_tool
async def ping() -> str:
    return "pong"


def agent_of(*steps, name="assistant", model="gpt-4o", tools=(), **fields):
    return Agent(name=name, model=ScriptedModel(Model(*steps), model), tools=[ping, *tools], **fields)


def calls(agent):
    return len(agent.model.script.requests)


def hanging(handle):
    """A step or tool that presses the button and never returns."""

    async def hang(request=None) -> str:
        await asyncio.sleep(0.02)  # parallel calls finish first
        handle.stop()
        await asyncio.Event().wait()

    return hang


async def run(mode, policy, agent, input="go", handle=None, **options):
    with handle or sw.RunHandle() as entered:
        result = await run_in(mode, TerminationRunner(policy), agent, input, **options)
    assert result.interruptions or not unanswered_in(result.to_input_list())
    return result, entered.last_stop


class Spy:
    def __init__(self):
        self.seen = []
        self.condition = sw.FunctionalTermination(self.seen.extend)

    def of(self, kind):
        return [message for message in self.seen if isinstance(message, kind)]

    @property
    def results(self):
        return {r.name: (r.content, r.is_error) for event in self.of(ToolCallExecutionEvent) for r in event.content}

    @property
    def spent(self):
        return [(m.source, m.metadata.get("model")) for m in self.seen if m.models_usage]


def never():
    return sw.MaxMessageTermination(99)


def veto():
    condition = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallRequestEvent) for m in batch))
    condition.mid_turn = True
    return condition


async def assert_nothing_is_left():
    for _ in range(20):
        await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()] == []


async def test_a_handoff_stops_before_its_target_starts(mode, session):
    billing = agent_of("paid", name="billing")
    triage = agent_of(Reply(calls=[Call("ping"), Call("transfer_to_billing")]), name="triage", handoffs=[billing])
    result, stop = await run(mode, sw.HandoffTermination("billing"), triage, session=session)
    assert stop.reason == "Handoff to billing from triage detected."
    assert result.last_agent is billing and calls(billing) == 0
    assert await session.get_items() == result.to_input_list()


async def test_sources_and_models_follow_the_agent(mode):
    spy = Spy()
    billing = agent_of("paid", name="billing", model="gpt-4o-mini")
    to_billing = agents.handoff(billing, tool_name_override="pay", input_filter=lambda data: data.clone(new_items=()))
    await run(mode, spy.condition, agent_of(Call("pay"), name="triage", handoffs=[to_billing]))
    assert [message.source for message in spy.of(BaseChatMessage)] == ["user", "triage", "billing"]
    assert spy.spent == [("triage", "gpt-4o"), ("billing", "gpt-4o-mini")]
    assert spy.results == {"pay": ('{"assistant": "billing"}', False)}


async def test_a_failed_handoff_is_an_error_and_no_handoff(mode):
    spy = Spy()
    broken = agents.handoff(agent_of(name="billing"), on_handoff=lambda _: 1 / 0)
    broken.failure_error_function = lambda context, error: "closed"
    await run(mode, spy.condition, agent_of(Call("transfer_to_billing"), "sorry", handoffs=[broken]))
    assert spy.results == {"transfer_to_billing": ("closed", True)} and not spy.of(HandoffMessage)


async def test_the_users_hooks_get_what_they_get_from_runner(mode):
    async def heard(runner):
        log = []

        class Own(agents.RunHooks):
            pass

        for name in [name for name in dir(Own) if name.startswith("on_")]:

            async def hook(self, *args, name=name, **kwargs):
                log.append((name, len(args), sorted(kwargs)))

            setattr(Own, name, hook)
        agent = agent_of(Call("ping"), Call("transfer_to_b"), handoffs=[agent_of("end", name="b")])
        await run_in(mode, runner, agent, "go", hooks=Own())
        return log

    ours = await heard(TerminationRunner(never()))
    assert ours == await heard(agents.Runner)
    assert {name for name, *_ in ours} == {name for name in dir(agents.RunHooks) if name.startswith("on_")}


@pytest.mark.parametrize(
    ("how", "history"),
    [
        ("input", ["first"]),
        ("count", ["first", "", "pong"]),
        ("model", ["first", "", "pong"]),
        ("veto", ["first", "", INTERRUPTED]),
        ("tool", ["first", "", "pong", "Wait.", "", "", "pong", INTERRUPTED]),
    ],
)
async def test_the_history_is_kept_and_not_counted_again(mode, session, how, history):
    handle = sw.RunHandle()
    hang = hanging(handle)

    async def slow() -> str:
        return await hang()

    second = hang if how == "model" else Reply("Wait.", [Call("ping"), Call("slow")])
    policies = {"input": sw.MaxMessageTermination(1), "count": sw.MaxMessageTermination(2), "veto": veto()}
    agent = agent_of(Call("ping"), second, tools=[function_tool(slow)])
    result, stop = await run(mode, policies.get(how, never()), agent, "first", handle, session=session)
    assert stop and result.final_output is None and result.last_agent is agent
    assert texts_of(result.to_input_list()) == history  # and so no reply was made up
    assert await session.get_items() == result.to_input_list() == result.to_input_list(mode="normalized")
    assert len(result.raw_responses) == result.context_wrapper.usage.requests
    await assert_nothing_is_left()

    spy, agent = Spy(), agent_of("end")
    await run(mode, spy.condition, agent, "second", session=session)
    assert agent.model.script.requests[0].texts == [*history, "second"]
    assert [text_of(message) for message in spy.seen] == ["second", "end"]


async def test_the_policy_and_the_stream_are_told_of_a_cut_call():
    handle, spy = sw.RunHandle(), Spy()

    async def slow() -> str:
        return await hanging(handle)()

    agent = agent_of(Reply(calls=[Call("ping"), Call("slow")]), tools=[function_tool(slow)])
    with handle:
        result = TerminationRunner(spy.condition).run_streamed(agent, "go")
    outputs = [
        event.item.output async for event in result.stream_events() if getattr(event, "name", "") == "tool_output"
    ]
    assert outputs == ["pong", INTERRUPTED] and result.is_complete and result.run_loop_exception is None
    assert spy.results == {"ping": ("pong", False), "slow": (INTERRUPTED, True)}


async def test_a_queued_tool_does_not_start_after_the_button(mode):
    handle, started = sw.RunHandle(), []

    async def press() -> str:
        started.append(True)
        handle.stop()
        return "pressed"

    agent = agent_of(Reply(calls=[Call("press"), Call("press")]), tools=[function_tool(press)])
    config = RunConfig(tool_execution=agents.ToolExecutionConfig(max_function_tool_concurrency=1))
    result, _ = await run(mode, never(), agent, handle=handle, run_config=config)
    assert len(started) == 1 and texts_of(result.to_input_list())[-1] == INTERRUPTED


@pytest.mark.parametrize("policy", [lambda: sw.MaxMessageTermination(2), veto], ids=["stop", "cut"])
async def test_a_stopped_run_resumes_from_its_state(mode, policy):
    agent = agent_of(Call("ping"), "end")
    first, _ = await run(mode, policy(), agent)
    second, stop = await run(mode, never(), agent, first.to_state())
    assert second.final_output == "end" and stop is None
    assert agent.model.script.requests[-1].texts == texts_of(first.to_input_list())


async def test_an_approved_call_counts_in_the_run_that_resumes_it(mode):
    @function_tool(needs_approval=True)
    async def refund() -> str:
        return "refunded"

    agent = agent_of(Call("refund"), "end", tools=[refund])
    policy = sw.FunctionCallTermination("refund")
    first, stop = await run(mode, policy, agent)
    assert stop is None
    state = first.to_state()
    state.approve(first.interruptions[0])
    second, stop = await run(mode, policy, agent, state)
    assert stop and calls(agent) == 1 and texts_of(second.to_input_list())[-1] == "refunded"


class Weather(BaseModel):
    city: str


async def test_a_stopped_run_has_no_typed_output(mode):
    result, _ = await run(mode, sw.MaxMessageTermination(2), agent_of(Call("ping"), output_type=Weather))
    assert result.final_output is None
    with pytest.raises(TypeError, match="no Weather: Maximum number of messages 2"):
        result.final_output_as(Weather)


async def test_an_answer_in_the_turn_of_the_stop_is_kept(mode):
    result, stop = await run(mode, sw.MaxMessageTermination(2), agent_of('{"city": "Oslo"}', output_type=Weather))
    assert stop and result.final_output_as(Weather) == Weather(city="Oslo")


async def test_a_tool_that_ends_the_run_is_seen_and_gives_the_output(mode):
    agent = agent_of(Call("ping"), tool_use_behavior="stop_on_first_tool")
    result, stop = await run(mode, sw.FunctionCallTermination("ping"), agent)
    assert stop and result.final_output == "pong"


async def test_each_kind_of_tool_error_is_an_error(mode):
    async def broken() -> str:
        raise OSError("down")

    async def endless() -> str:
        await asyncio.Event().wait()

    refuse = agents.tool_input_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("refused"))
    tools = [
        function_tool(broken),
        function_tool(broken, name_override="worded", failure_error_function=lambda context, error: "try later"),
        function_tool(broken, name_override="guarded", tool_input_guardrails=[refuse]),
        function_tool(endless, timeout=0.01),
    ]
    spy, names = Spy(), ["ping", "missing", *(tool.name for tool in tools)]
    agent = agent_of(Reply(calls=[Call(name) for name in names]), "end", tools=tools)
    await run(mode, spy.condition, agent, run_config={"tool_not_found_behavior": "return_error_to_model"})
    assert {name: failed for name, (_, failed) in spy.results.items()} == {name: name != "ping" for name in names}
    assert (spy.results["worded"][0], spy.results["guarded"][0]) == ("try later", "refused")


def test_a_tool_error_is_seen_with_tracing_on_and_without_autogen():
    code = """
import sys; sys.modules["autogen_agentchat"] = sys.modules["autogen_core"] = None
import agents, stopwhen as sw
from agents.testing import ScriptedModel, function_call
from stopwhen.integrations.openai_agents import TerminationRunner
agents.set_trace_processors([])  # nothing is exported
agents.set_tracing_disabled(False)
tool = agents.function_tool(lambda: 1 / 0, name_override="t", failure_error_function=lambda *_: "oops")
agent = agents.Agent("a", model=ScriptedModel([[function_call("t", {}, call_id="1")]]), tools=[tool])
with sw.RunHandle() as handle:
    TerminationRunner(sw.ToolErrorTermination(1)).run_sync(agent, "go")
print(bool(handle.last_stop))
"""
    done = python(code)
    assert done.stdout == "True\n", done.stderr


async def test_inner_agents_count_under_their_own_names_and_models(mode):
    def tool(name, model):
        inner = agent_of(*[Call("ping"), "found"] * 2, name=name, model=model)
        return inner.as_tool(name, name, parameters=NoArguments)

    spy = Spy()
    agent = agent_of(Reply(calls=[Call("a"), Call("b")]), tools=[tool("a", "cheap"), tool("b", "dear")])
    result, _ = await run(mode, spy.condition | sw.MaxMessageTermination(2), agent)
    assert sorted(spy.spent) == [("a", "cheap")] * 2 + [("assistant", "gpt-4o")] + [("b", "dear")] * 2
    assert result.context_wrapper.usage.total_tokens == 500 and spy.results["a"] == ("found", False)
    _, stop = await run(mode, sw.TokenUsageTermination(500), agent)
    assert "total token count: 500" in stop.reason and calls(agent) == 2


class NoArguments(BaseModel):
    pass


async def test_an_inner_agent_is_cut_and_its_tokens_still_count(mode):
    handle, spy = sw.RunHandle(), Spy()
    inner = agent_of(Call("ping"), hanging(handle), name="inner")
    agent = agent_of(Call("ask"), tools=[inner.as_tool("ask", "", parameters=NoArguments)])
    result, _ = await run(mode, spy.condition, agent, handle=handle)
    assert sorted(source for source, _ in spy.spent) == ["assistant", "inner"]
    assert result.context_wrapper.usage.total_tokens == 200 and spy.results == {"ask": (INTERRUPTED, True)}


@pytest.mark.parametrize(
    ("own", "override", "name"), [("gpt-4.1", None, "gpt-4.1"), ("gpt-4.1", "o3", "o3"), (None, None, None)]
)
async def test_a_model_that_is_given_by_name(mode, own, override, name):
    class Provider(agents.ModelProvider):
        def get_model(self, model_name):
            return ScriptedModel(Model("end"))

    spy = Spy()
    await run(mode, spy.condition, Agent("a", model=own), run_config=RunConfig(override, Provider()))
    assert spy.spent == [("a", name)]


async def test_hosted_calls_and_reasoning_are_reported(mode):
    action = {"type": "search", "query": "rain"}
    output = [
        responses.ResponseReasoningItem(id="r", type="reasoning", summary=[{"type": "summary_text", "text": "Hm."}]),
        responses.ResponseFunctionWebSearch(id="w", type="web_search_call", status="completed", action=action),
        testing.assistant_message("Wet."),
    ]

    class Hosted(ScriptedModel):
        async def output(self, items):
            return output

    spy = Spy()
    result, _ = await run(mode, spy.condition, Agent("a", model=Hosted(None)))
    assert spy.results == {"web_search": ("completed", False)} and result.final_output == "Wet."
    assert "rain" in spy.of(ToolCallRequestEvent)[0].content[0].arguments
    assert [text_of(m) for m in spy.of(ThoughtEvent | BaseChatMessage)] == ["go", "Hm.", "Wet."]


def built_in(name, work):
    """A tool that is no function tool, and a call of it."""
    fields = {"id": "item", "call_id": "1", "status": "completed"}
    if name == "shell":
        call = responses.ResponseFunctionShellToolCall(type="shell_call", action={"commands": ["ls"]}, **fields)
        return agents.ShellTool(executor=work), call
    if name == "apply_patch":
        operation = {"type": "delete_file", "path": "a.txt"}
        call = responses.ResponseApplyPatchToolCall(type="apply_patch_call", operation=operation, **fields)
        return agents.ApplyPatchTool(editor=SimpleNamespace(delete_file=work)), call
    call = responses.ResponseCustomToolCall(type="custom_tool_call", call_id="1", name=name, input="x")
    return agents.CustomTool(name=name, description="", on_invoke_tool=work), call


@pytest.mark.parametrize("name", ["shell", "apply_patch", "grammar"])
@pytest.mark.parametrize("how", ["finished", "veto", "cut"])
async def test_other_local_tools(name, how):
    handle, ran, spy = sw.RunHandle(), [], Spy()

    async def work(*arguments):
        ran.append(True)
        return await hanging(handle)() if how == "cut" else "done"

    tool, call = built_in(name, work)
    agent = Agent("a", model=testing.ScriptedModel([[call]]), tools=[tool])
    policy = spy.condition | (veto() if how == "veto" else sw.MaxToolCallTermination(1))
    result, stop = await run("plain", policy, agent, handle=handle)
    assert stop and bool(ran) == (how != "veto") and result.to_input_list()[-1]["type"] == f"{call.type}_output"
    assert spy.results == {"finished": {name: ("done", False)}, "veto": {}, "cut": {name: (INTERRUPTED, True)}}[how]


@pytest.mark.parametrize("mode", ["plain", "stream"])
async def test_a_cut_closes_a_real_clients_request(mode):
    handle, spy = sw.RunHandle(), Spy()
    with OpenAIServer({"tool": "ping"}, "HANG", "end") as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as client:
            model = agents.OpenAIChatCompletionsModel("local", client)
            agent = Agent("a", model=model, tools=[ping], model_settings=agents.ModelSettings(include_usage=True))
            first = asyncio.ensure_future(run(mode, spy.condition, agent, handle=handle))
            assert await asyncio.to_thread(server.hanging.wait, 20)
            handle.stop()
            result, stop = await first
            assert stop and spy.spent == [("a", "local")] and await asyncio.to_thread(server.client_left.wait, 20)
            assert (await run(mode, never(), agent, result.to_input_list()))[0].final_output == "end"


async def test_a_list_counts_as_its_last_user_message():
    spy = Spy()
    parts = [{"type": "input_text", "text": "new"}, {"type": "input_image", "file_id": "file"}]
    input = [{"role": "user", "content": "old"}, {"role": "user", "content": parts}, {"role": "system", "content": "x"}]
    await run("plain", spy.condition, agent_of("end"), input)
    assert [text_of(message) for message in spy.seen] == ["new", "end"]


async def test_max_turns_is_off_unless_it_is_given(mode):
    agent = agent_of(Call("ping"))
    assert (await run(mode, sw.MaxMessageTermination(13), agent))[1] and calls(agent) == 12
    assert (await run(mode, sw.MaxMessageTermination(3), agent, max_turns=2))[1]
    with pytest.raises(agents.MaxTurnsExceeded):
        await run(mode, never(), agent, max_turns=2)


async def trip(context, agent, value):
    await asyncio.sleep(0.01)
    return GuardrailFunctionOutput(None, tripwire_triggered=True)


async def test_guardrail_errors_reach_the_caller_though_the_policy_fired(mode):
    policy = sw.MaxMessageTermination(2) | sw.TimeoutTermination(60)
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        await run(mode, policy, agent_of(Call("ping"), input_guardrails=[agents.InputGuardrail(trip)]))
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        await run(mode, policy, agent_of("secret", output_guardrails=[agents.OutputGuardrail(trip)]))
    await assert_nothing_is_left()


@pytest.mark.parametrize("guard", ["input", "output"])
async def test_a_cut_gets_nothing_past_a_guardrail(mode, session, guard):
    handle = sw.RunHandle()

    async def slow() -> str:
        return await hanging(handle)()

    async def undecided(context, agent, value):
        await asyncio.Event().wait()

    kind = agents.InputGuardrail if guard == "input" else agents.OutputGuardrail
    fields = {f"{guard}_guardrails": [kind(undecided)], "tool_use_behavior": "stop_on_first_tool"}
    agent = agent_of(Reply(calls=[Call("ping"), Call("slow")]), tools=[function_tool(slow)], **fields)
    result, stop = await run(mode, never(), agent, handle=handle, session=session)
    assert stop and "pong" not in texts_of(result.to_input_list() + await session.get_items())
    await assert_nothing_is_left()


async def test_a_stream_that_is_closed_early_still_obeys_the_policy():
    agent = agent_of(Call("ping"))
    events = TerminationRunner(sw.MaxMessageTermination(4) | sw.TimeoutTermination(60)).run_streamed(agent, "go")
    events = events.stream_events()
    await anext(events)
    await events.aclose()
    assert calls(agent) == 3
    await assert_nothing_is_left()


@pytest.mark.parametrize("when", ["at once", "in flight"])
async def test_a_cancelled_stream_leaves_nothing(when):
    in_flight = asyncio.Event()

    async def hang(request):
        in_flight.set()
        await asyncio.Event().wait()

    with sw.RunHandle() as handle:
        result = TerminationRunner(sw.TimeoutTermination(60)).run_streamed(agent_of(hang), "go")
    if when == "in flight":
        await in_flight.wait()
    result.cancel()
    async for _ in result.stream_events():
        pass
    await assert_nothing_is_left()
    assert handle.progress() is None and handle.last_stop is None


@pytest.mark.parametrize("mode", ["plain", "stream"])
@pytest.mark.parametrize("ending", ["cancel", "cancel and cut", "model", "condition", "condition at the start"])
async def test_errors_and_cancels_leave_nothing(mode, ending):
    handle = sw.RunHandle()

    async def step(request):
        if ending == "model":
            raise KeyError("boom")
        if ending == "condition":
            return Call("ping")
        if ending == "cancel and cut":
            handle.stop()
        task.cancel()
        await asyncio.Event().wait()

    def faulty(batch):
        if ending == "condition at the start" or (ending == "condition" and len(batch) > 1):
            raise KeyError("boom")

    policy = sw.FunctionalTermination(faulty) | sw.TimeoutTermination(60)
    task = asyncio.ensure_future(run(mode, policy, agent_of(step), handle=handle))
    with pytest.raises(asyncio.CancelledError if "cancel" in ending else KeyError):
        await task
    for _ in range(20):
        await asyncio.sleep(0)
    await assert_nothing_is_left()
    assert handle.progress() is None


async def test_an_sdk_whose_plain_runs_cannot_be_cut_says_so(monkeypatch):
    monkeypatch.setattr(internals, "CAN_CUT_PLAIN_RUNS", False)
    monkeypatch.setattr(internals, "_LOOP", None)
    with pytest.warns(sw.StopwhenWarning, match="waits for the call in flight"):
        result, stop = await run("plain", sw.MaxMessageTermination(2), agent_of(Call("ping")))
    assert stop and texts_of(result.to_input_list()) == ["go", "", "pong"]


async def test_bad_arguments():
    with pytest.raises(TypeError, match="policy must be a termination condition, got 'DONE'"):
        TerminationRunner("DONE")
    runner = TerminationRunner(never())
    with pytest.raises(TypeError, match=r"hooks must be a RunHooks instance.*Agent\(hooks"):
        runner.run_streamed(agent_of("end"), "go", hooks=agents.AgentHooks())
    with pytest.raises(TypeError, match=r"input must be a string.*got 3"):
        await runner.run(agent_of("end"), 3)
    with pytest.raises(TypeError, match="sesion"):
        await runner.run(agent_of("end"), "go", sesion=None)
    with pytest.raises(RuntimeError, match=r"await runner\.run"):
        runner.run_sync(agent_of("end"), "go")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_importing_it_without_the_framework_says_what_to_install():
    done = python("import sys; sys.modules['agents'] = None; import stopwhen.integrations.openai_agents")
    assert "pip install 'openai-agents==0.28.*'" in done.stderr
