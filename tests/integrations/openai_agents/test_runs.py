"""What is particular to the OpenAI Agents SDK. Only the model is scripted."""

import asyncio
import contextlib
import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN
from stopwhen.messages import BaseChatMessage, HandoffMessage, ThoughtEvent, ToolCallRequestEvent, text_of
from support import NOTHING_MAY_SKIP
from support import server as wire

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
import openai
from agents import Agent, GuardrailFunctionOutput, RunConfig, function_tool, testing
from openai.types import responses

from stopwhen.integrations.openai_agents import TerminationRunner
from support.builders.openai_agents import Spy, agent_of, built_in, calls, computer, hanging, ping, run, typing
from support.custom import never, veto
from support.drivers import Call, Model, Reply
from support.drivers.openai_agents import ScriptedModel, run_in, texts_of, unanswered_in


async def assert_nothing_is_left():
    for _ in range(20):
        await asyncio.sleep(0)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    timers = getattr(asyncio.get_running_loop(), "_scheduled", ())  # uvloop does not show them
    assert [timer for timer in timers if not timer.cancelled()] == []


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
    if not hasattr(broken, "failure_error_function"):
        pytest.skip("in this release a handoff's error ends the run")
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
        ("veto", ["first", "", NOT_RUN]),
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
    assert len(started) == 1 and texts_of(result.to_input_list())[-1] == NOT_RUN


@pytest.mark.parametrize("policy", [lambda: sw.MaxMessageTermination(2), veto], ids=["stop", "cut"])
async def test_a_stopped_run_resumes_from_its_state(mode, policy):
    agent = agent_of(Call("ping"), "end")
    first, _ = await run(mode, policy(), agent)
    second, stop = await run(mode, never(), agent, first.to_state())
    assert second.final_output == "end" and stop is None
    assert agent.model.script.requests[-1].texts == texts_of(first.to_input_list())


@pytest.mark.parametrize("how", ["handoff", "max_turns", "count", "cut"])
async def test_a_stop_keeps_what_a_handoff_filtered_from_the_model(mode, how):
    handle = sw.RunHandle()
    billing = agent_of(Call("ping"), hanging(handle), name="billing")
    forget = agents.handoff(billing, input_filter=lambda data: data.clone(pre_handoff_items=(), input_items=()))
    triage = agent_of(Reply("secret", [Call("ping")]), Call("transfer_to_billing"), handoffs=[forget])
    policy = {"count": sw.MaxMessageTermination(4), "cut": never()}.get(how, sw.HandoffTermination("billing"))
    max_turns = 2 if how == "max_turns" else 9
    result, stop = await run(mode, policy, triage, handle=handle, max_turns=max_turns)
    seen = ["go", "", "pong"] if how in ("count", "cut") else ["go"]
    assert stop and result.last_agent is billing and "secret" in texts_of(result.to_input_list())
    assert texts_of(result.to_input_list(mode="normalized")) == seen and result.max_turns == max_turns
    if how != "max_turns":
        billing.model = ScriptedModel(Model("end"))
        await run(mode, never(), triage, await agents.RunState.from_string(triage, result.to_state().to_string()))
        assert billing.model.script.requests[0].texts == seen


@pytest.mark.parametrize("how", ["count", "cut"])
async def test_a_stopped_plain_run_keeps_its_settings_and_streams_nothing(how):
    class Chained(ScriptedModel):
        stream_response = None

        async def get_response(self, *arguments, **options):
            await self.script.reply(SimpleNamespace(unanswered=()))
            return agents.ModelResponse([testing.function_call("ping", {}, call_id="1")], agents.Usage(), "first")

    handle = sw.RunHandle()
    agent = Agent("a", model=Chained(Model("", hanging(handle))), tools=[ping])
    policy, config = sw.MaxMessageTermination(2 if how == "count" else 9), RunConfig(reasoning_item_id_policy="omit")
    with handle:
        result = await TerminationRunner(policy).run(agent, "go", auto_previous_response_id=True, run_config=config)
    state = result.to_state().to_json()
    assert (state["previous_response_id"], state["auto_previous_response_id"]) == ("first", True)
    assert (state["reasoning_item_id_policy"], state["current_turn"], len(state["generated_items"])) == ("omit", 1, 2)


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


KINDS = ["function", "shell", "apply_patch", "grammar"]
DONE = testing.assistant_message("end")


class Outputs(ScriptedModel):
    """Gives each list of output items in turn."""

    def __init__(self, *outputs):
        self.outputs, self.requests, self.model = outputs, [], "gpt-4o"

    async def output(self, items):
        assert not unanswered_in(items)
        self.requests.append(items)
        return list(self.outputs[len(self.requests) - 1])


def answers(items):
    """The text of each answer, by the id of its call."""
    found = [item for item in items if item.get("type", "").endswith("_call_output")]
    assert len(found) == len({item["call_id"] for item in found})
    outputs = {item["call_id"]: item["output"] for item in found}
    return {key: out[0]["stdout"] + out[0]["stderr"] if isinstance(out, list) else out for key, out in outputs.items()}


def approved(result):
    state = result.to_state()
    for item in result.interruptions:
        state.approve(item)
    return state


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("by", ["handle", "button", "deadline", "cut"])
async def test_a_stop_bars_or_cuts_a_call_that_was_approved_meanwhile(mode, session, name, by):
    handle, button, ran = sw.RunHandle(), sw.ExternalTermination(), []

    async def work(*arguments):
        ran.append(True)
        return await hanging(handle)()

    tool, call = built_in(name, work, needs_approval=True)
    model = Outputs([testing.function_call("ping", {}, call_id="0"), call], [DONE], [DONE])
    agent = Agent("a", model=model, tools=[ping, tool])
    paused, _ = await run(mode, button, agent, session=session)
    if by in ("handle", "button"):
        handle.stop() if by == "handle" else button.set()
    policy = sw.TimeoutTermination(0) if by == "deadline" else button
    result, stop = await run(mode, policy, agent, approved(paused), handle, session=session)
    assert stop and not result.interruptions and len(model.requests) == len(result.raw_responses) == 1
    assert answers(result.to_input_list()) == {"0": "pong", "1": INTERRUPTED if by == "cut" else NOT_RUN}
    assert await session.get_items() == result.to_input_list() == result.to_input_list(mode="normalized")

    restored = await agents.RunState.from_string(agent, result.to_state().to_string())
    assert (await run(mode, never(), agent, restored))[0].final_output == "end"
    assert (await run(mode, never(), agent, "again", session=session))[0].final_output == "end"
    assert all(answers(request) == answers(result.to_input_list()) for request in model.requests[1:])
    assert len(ran) == (by == "cut")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("resumed", [False, True])
async def test_a_cut_tells_finished_cut_and_waiting_calls_apart(mode, session, name, resumed):
    handle, ran = sw.RunHandle(), []

    async def work(*arguments):
        ran.append(True)
        return "done" if len(ran) == 1 else await hanging(handle)()

    tools, output = zip(*(built_in(name, work, key, needs_approval=resumed) for key in "123"), strict=True)
    agent, input = Agent("a", model=Outputs(output), tools=[tools[0]]), "go"
    config = RunConfig(tool_execution=agents.ToolExecutionConfig(max_function_tool_concurrency=1))
    if resumed:
        input = approved((await run(mode, never(), agent, session=session))[0])
    result, stop = await run(mode, never(), agent, input, handle, session=session, run_config=config)
    assert stop and len(ran) == 2
    assert answers(result.to_input_list()) == {"1": "done", "2": INTERRUPTED, "3": NOT_RUN}
    assert await session.get_items() == result.to_input_list() == result.to_input_list(mode="normalized")


async def test_a_rejected_shell_call_does_not_get_its_neighbours_result(mode):
    handle = sw.RunHandle()
    tools, output = zip(*(built_in("shell", hanging(handle), key, needs_approval=True) for key in "12"), strict=True)
    agent = Agent("a", model=Outputs(output), tools=[tools[0]])
    paused, _ = await run(mode, never(), agent)
    state = paused.to_state()
    state.reject(paused.interruptions[0])
    state.approve(paused.interruptions[1])
    result, _ = await run(mode, never(), agent, state, handle)
    assert answers(result.to_input_list()) == {"1": NOT_RUN, "2": INTERRUPTED}


@pytest.mark.parametrize("second", ["computer", "function"])
async def test_a_computer_does_nothing_after_the_button(mode, second):
    handle, typed = sw.RunHandle(), []

    def on_type(text):
        typed.append(text)
        if second == "computer":
            handle.stop()

    tool, call = built_in("function", hanging(handle), "2")
    model = Outputs([typing("1"), typing("2") if second == "computer" else call])
    result, stop = await run(mode, never(), Agent("a", model=model, tools=[computer(on_type), tool]), handle=handle)
    screenshot = {"type": "computer_screenshot", "image_url": "data:image/png;base64,AAAA"}
    assert stop and typed == ["1"]
    assert answers(result.to_input_list()) == ({} if second == "computer" else {"1": screenshot, "2": INTERRUPTED})


@pytest.mark.parametrize("when", ["in the pause", "in the pause, for always", "before the pause"])
async def test_a_hosted_mcp_call_is_refused_after_a_stop(mode, session, when):
    fields = {"id": "mcp", "name": "refund", "arguments": "{}", "server_label": "shop"}
    request = responses.response_output_item.McpApprovalRequest(type="mcp_approval_request", **fields)
    model = Outputs([responses.ResponseReasoningItem(id="r", type="reasoning", summary=[]), request], [DONE])
    tool = agents.HostedMCPTool({"type": "mcp", "server_label": "shop", "server_url": "https://example.com"})
    agent, handle, input = Agent("a", model=model, tools=[tool]), sw.RunHandle(), "go"

    class Press(agents.RunHooks):
        async def on_llm_end(self, *arguments):
            handle.stop()

    if when != "before the pause":
        paused, _ = await run(mode, never(), agent, session=session)
        input = paused.to_state()
        input.approve(paused.interruptions[0], always_approve="always" in when)
        handle.stop()
    result, stop = await run(mode, never(), agent, input, handle, session=session, hooks=Press())
    assert stop and not result.interruptions and len(model.requests) == 1
    await run(mode, never(), agent, "again", session=session)
    _, thought, asked, answer, _ = model.requests[1]
    assert (thought["id"], asked["id"], answer["approve"], answer["reason"]) == ("r", "mcp", False, NOT_RUN)


@pytest.mark.parametrize("when", ["before", "during", "after"])
async def test_a_stop_reaches_an_inner_agent_that_paused(mode, when):
    handle, ran = sw.RunHandle(), []

    async def work():
        ran.append(True)
        return await hanging(handle)() if when == "during" else "done"

    tool, call = built_in("function", work, needs_approval=True)
    inner = Agent("inner", model=Outputs([call], [DONE]), tools=[tool])
    agent = agent_of(Call("ask"), tools=[inner.as_tool("ask", "", parameters=NoArguments)])
    paused, _ = await run(mode, never(), agent)
    if when == "before":
        handle.stop()
    result, stop = await run(mode, sw.FunctionCallTermination("ask"), agent, approved(paused), handle)
    assert stop and len(ran) == (when != "before") and calls(agent) == 1
    assert list(answers(result.to_input_list()).values()) == ["end" if when == "after" else INTERRUPTED]


async def test_a_policy_that_is_slow_to_start_still_bars_an_approved_call(mode, session):
    class Slow(sw.TerminationCondition):
        mid_turn = True

        async def check(self, messages):
            for _ in range(200):
                await asyncio.sleep(0)
            handle.stop()

    handle = sw.RunHandle()
    tool, call = built_in("function", pytest.fail, needs_approval=True)
    agent = Agent("a", model=Outputs([call]), tools=[tool])
    state = approved((await run(mode, never(), agent, session=session))[0])
    result, _ = await run(mode, Slow(), agent, state, handle, session=session)
    assert answers(result.to_input_list()) == answers(await session.get_items()) == {"1": NOT_RUN}


async def test_a_barred_turn_that_output_guardrails_hold_back_reaches_the_session_whole(mode, session):
    handle = sw.RunHandle()
    tool, call = built_in("function", pytest.fail, needs_approval=True)
    fields = {"output_guardrails": [agents.OutputGuardrail(trip)], "tool_use_behavior": "stop_on_first_tool"}
    agent = Agent("a", model=Outputs([call]), tools=[tool], **fields)
    paused, _ = await run(mode, never(), agent, session=session)
    handle.stop()
    result, _ = await run(mode, never(), agent, approved(paused), handle, session=session)
    assert answers(result.to_input_list()) == {"1": NOT_RUN} and await session.get_items() == result.to_input_list()


async def test_input_that_was_added_in_the_pause_outlasts_a_stop(mode):
    handle = sw.RunHandle()
    tool, call = built_in("function", pytest.fail, needs_approval=True)
    agent = Agent("a", model=Outputs([call], [DONE]), tools=[tool])
    state = approved((await run(mode, never(), agent))[0])
    state.add_input("and hurry")
    handle.stop()
    result, _ = await run(mode, never(), agent, state, handle)
    await run(mode, never(), agent, result.to_state())
    assert texts_of(agent.model.requests[1]) == ["go", "", NOT_RUN, "and hurry"]


@pytest.mark.parametrize("where", ["model", "guardrail", "hook"])
@pytest.mark.parametrize("by", ["button", "deadline"])
async def test_no_tool_starts_after_a_stop_whose_alarm_has_not_rung(mode, where, by, clock):
    button = sw.ExternalTermination()

    def stop_if(here):
        if here == where and by == "button":
            button.set()
        elif here == where:
            clock.now += 3600

    class Own(agents.RunHooks):
        async def on_tool_start(self, *arguments):
            stop_if("hook")

    allow = agents.tool_input_guardrail(lambda data: stop_if("guardrail") or agents.ToolGuardrailFunctionOutput.allow())
    tool, _ = built_in("function", pytest.fail, tool_input_guardrails=[allow])
    agent = agent_of(lambda request: stop_if("model") or Call("function"), tools=[tool])
    policy = button | sw.TimeoutTermination(3600) | sw.TokenUsageTermination(100)
    result, stop = await run(mode, policy, agent, hooks=Own())
    assert stop and texts_of(result.to_input_list()) == ["go", "", NOT_RUN]


@pytest.mark.parametrize("reply", ["paid", Reply("paid", [Call("ping")])], ids=["answer", "call"])
async def test_a_paid_reply_is_kept_when_a_condition_raises(mode, session, reply):
    error, streamed = KeyError("boom"), []

    def faulty(batch):
        if any(message.models_usage for message in batch):
            raise error

    condition = sw.FunctionalTermination(faulty)
    condition.mid_turn = True
    runner, agent = TerminationRunner(condition), agent_of(reply)
    with pytest.raises(KeyError) as caught:
        if mode == "stream":
            result = runner.run_streamed(agent, "go", session=session)
            await asyncio.wait([result.run_loop_task])  # the slowest of readers
            async for event in result.stream_events():
                streamed += [event.item.to_input_item()] if event.type == "run_item_stream_event" else []
        else:
            await run_in(mode, runner, agent, "go", session=session)
    kept = ["paid"] if reply == "paid" else ["paid", "", NOT_RUN]
    assert caught.value is error and calls(agent) == 1 and texts_of(await session.get_items()) == ["go", *kept]
    assert texts_of(streamed) == (kept if mode == "stream" else [])


@pytest.mark.parametrize("also_stopped", [False, True])
async def test_a_cancelled_stream_gives_no_more_events(also_stopped):
    in_flight = asyncio.Event()

    async def slow() -> str:
        in_flight.set()
        await asyncio.Event().wait()

    agent = agent_of(Reply(calls=[Call("ping"), Call("ping"), Call("slow")]), tools=[function_tool(slow)])
    with sw.RunHandle() as handle:
        result = TerminationRunner(never()).run_streamed(agent, "go")
    events = result.stream_events()
    await anext(events)
    await in_flight.wait()
    if also_stopped:
        handle.stop()
    result.cancel()
    await asyncio.sleep(0)
    assert [event async for event in events] == []
    await assert_nothing_is_left()


@pytest.mark.parametrize("method", ["run", "run_streamed", "run_sync"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("at", ["user", "assistant"])
def test_ctrl_c_and_exit_in_a_check_stay_what_they_are(method, kind, at):
    def leave(batch):
        if batch[-1].source == at:
            raise kind

    runner, agent = TerminationRunner(sw.FunctionalTermination(leave)), agent_of(Call("ping"))
    with sw.RunHandle() as handle, pytest.raises(kind):
        if method == "run_sync":
            with contextlib.closing(asyncio.new_event_loop()) as loop:
                asyncio.set_event_loop(loop)
                try:
                    runner.run_sync(agent, "go")
                finally:
                    asyncio.set_event_loop(None)
                    assert not asyncio.all_tasks(loop)
        else:
            asyncio.run(run_in("plain" if method == "run" else "stream", runner, agent, "go"))
    assert calls(agent) == (at == "assistant") and handle.last_stop is None


@pytest.mark.parametrize("mode", ["plain", "stream"])
@pytest.mark.parametrize("has_policy", [False, True])
@pytest.mark.parametrize("begins", ["in the run", "after it"])
async def test_a_background_job_outlives_the_run(mode, has_policy, begins):
    begun, over, jobs, spy = asyncio.Event(), asyncio.Event(), [], Spy()

    async def wait(request):
        begun.set()
        await over.wait()
        return Call("ping")

    async def job():
        if begins == "after it":
            await wait(None)
        runner = TerminationRunner(sw.MaxMessageTermination(3)) if has_policy else agents.Runner
        return await run_in(mode, runner, agent_of(wait, Call("ping"), "end"), "job")

    async def launch() -> str:
        jobs.append(asyncio.ensure_future(job()))
        await begun.wait()
        return "launched"

    policy = spy.condition | sw.MaxMessageTermination(2)
    result, stop = await run(mode, policy, agent_of(Call("launch"), tools=[function_tool(launch)]))
    seen = list(spy.seen)
    over.set()
    assert texts_of((await jobs[0]).to_input_list()) == [
        "job",
        "",
        "pong",
        "",
        "pong",
        *([] if has_policy else ["end"]),
    ]
    assert spy.seen == seen and policy.last_stop is stop and result.context_wrapper.usage.requests == 1


async def test_copies_during_and_after_a_run(mode):
    policy, copies = sw.MaxMessageTermination(2) | sw.TimeoutTermination(60) | sw.ExternalTermination(), []
    runner = TerminationRunner(policy)

    def take_copies(usage):
        copies.extend([copy.deepcopy((runner, usage)), pickle.loads(pickle.dumps((runner, usage)))])

    class Own(agents.AgentHooks):
        async def on_llm_end(self, context, agent, response):
            take_copies(context.usage)

    inner = agent_of("found", name="inner", hooks=Own())
    agent = agent_of(Call("ask"), tools=[inner.as_tool("ask", "", parameters=NoArguments)])
    result = await run_in(mode, runner, agent, "go")
    take_copies(result.context_wrapper.usage)
    assert len(copies) == 4 and texts_of(result.to_input_list())[-1] == "found"
    if mode != "stream":  # whose result holds tasks, without us too
        assert copy.deepcopy(result).to_input_list() == result.to_input_list()
    for twin, usage in copies:
        assert usage.total_tokens > 0
        assert texts_of((await run_in(mode, twin, agent_of(Call("ping")), "go")).to_input_list()) == ["go", "", "pong"]


@pytest.mark.parametrize("mode", ["plain", "stream"])
async def test_a_cut_closes_a_real_clients_request(mode):
    handle, spy = sw.RunHandle(), Spy()
    with wire.Server.strict(wire.call("ping"), wire.Reply("Never.", hang_after=2), "end") as server:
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


@pytest.mark.parametrize(
    "policy",
    [
        sw.TextMentionTermination("DONE"),
        sw.MaxMessageTermination(13) & sw.TextMentionTermination("DONE"),
        sw.MaxToolCallTermination(13, "another"),
        sw.MaxMessageTermination(13).only_from("another"),
        sw.MaxMessageTermination(13).nudge("Hurry."),
    ],
    ids=repr,
)
async def test_the_sdk_keeps_its_ten_turns_unless_a_limit_alone_stops_the_run(mode, policy):
    agent = agent_of(Call("ping"))
    with pytest.raises(agents.MaxTurnsExceeded):
        await run(mode, policy | sw.ExternalTermination(), agent)
    assert calls(agent) == 10


async def test_under_such_a_limit_max_turns_is_off_unless_it_is_given(mode):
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


async def test_a_cut_gets_no_possible_output_past_an_output_guardrail(mode, session):
    handle = sw.RunHandle()

    async def slow() -> str:
        return await hanging(handle)()

    async def undecided(context, agent, value):
        await asyncio.Event().wait()

    fields = {"output_guardrails": [agents.OutputGuardrail(undecided)], "tool_use_behavior": "stop_on_first_tool"}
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
    assert "pip install 'openai-agents>=0.24,<1'" in done.stderr


async def test_a_rejected_call_gives_its_place_back_and_the_cap_still_stops_the_run(mode):
    paid = []
    pay = function_tool(lambda: paid.append(1) or "paid", name_override="pay", needs_approval=True)
    agent, cap = agent_of(Call("pay"), tools=[pay]), sw.MaxToolCallTermination(1)
    first, _ = await run(mode, cap, agent)
    state = first.to_state()
    state.reject(first.interruptions[0])
    second, _ = await run(mode, cap, agent, state)
    _, stop = await run(mode, cap, agent, approved(second))
    assert stop and (paid, calls(agent)) == ([1], 2)


async def test_a_cut_input_guardrail_keeps_a_tool_that_ran_and_is_not_skipped_afterwards(mode, session):
    handle = sw.RunHandle()

    async def undecided(context, agent, value):
        await hanging(handle)()

    agent = agent_of(Call("ping"), input_guardrails=[agents.InputGuardrail(undecided)])
    result, stop = await run(mode, never(), agent, handle=handle, session=session)
    assert stop and texts_of(result.to_input_list()) == texts_of(await session.get_items()) == ["go", "", "pong"]
    with pytest.raises(RuntimeError, match=r"before its input guardrails had passed.*to_input_list"):
        result.to_state()


async def test_the_error_of_a_refused_inner_agent_is_no_final_output(mode):
    inner = agent_of("found", name="inner").as_tool("ask", "", parameters=NoArguments)
    agent = agent_of(Call("ask"), tools=[inner], tool_use_behavior="stop_on_first_tool")
    result, stop = await run(mode, sw.TokenUsageTermination(100), agent)
    assert stop and result.final_output is None
