"""`wrap_up`, `nudge` and `notify` in the OpenAI Agents SDK, on its own scripted model."""

import asyncio
import itertools

import pytest
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN
from support import NOTHING_MAY_SKIP, let_others_run
from support.notes import notes_in
from support.server import Server, until_told
from support.server import call as wire_call

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
from agents import Agent, GuardrailFunctionOutput, ModelSettings, RunConfig, function_tool, testing
from openai.types import responses

from stopwhen.integrations.openai_agents import TerminationRunner
from support.builders.openai_agents import Spy, ping, run
from support.custom import never, veto
from support.drivers import agent_on
from support.drivers.openai_agents import run_in, texts_of

LAST, NOTE = "Answer now.", "Try another way."
_ids = itertools.count()


class Answer(BaseModel):
    found: int


def ask(*names):
    return [testing.function_call(name, {}, call_id=f"call_{next(_ids)}") for name in names]


def say(text):
    return [testing.assistant_message(text)]


def agent_of(*steps, name="assistant", tools=(ping,), **fields):
    return Agent(name, instructions="Be brief.", model=testing.ScriptedModel(steps), tools=list(tools), **fields)


def told(agent):
    """Give each call's instructions, the notes at its end, and its tool choice."""
    return [(call.system_instructions, *notes_of(call), call.model_settings.tool_choice) for call in agent.model.calls]


def notes_of(call):
    return notes_in(call.input[-1].get("content"))


def after(count):
    return sw.MaxToolCallTermination(count, hard=False)


def pressing(button):
    @function_tool
    async def hang() -> str:
        await let_others_run()  # parallel calls finish first
        button.set()
        await asyncio.Event().wait()

    return hang


@function_tool(needs_approval=True)
async def pay() -> str:
    return "paid"


async def approved(agent, result):
    state = await agents.RunState.from_string(agent, result.to_state().to_string())
    for item in state.get_interruptions():
        state.approve(item)
    return state


async def test_a_typed_answer_is_checked_and_stored(mode, session):
    check = agents.OutputGuardrail(lambda context, agent, output: GuardrailFunctionOutput(output, False))
    agent = agent_of(ask("ping"), say('{"found": 1}'), output_type=Answer, output_guardrails=[check])
    result, stop = await run(mode, after(1).wrap_up(LAST), agent, session=session)
    assert result.final_output == result.output_guardrail_results[0].output.output_info == Answer(found=1)
    assert stop.wrapped_up and await session.get_items() == result.to_input_list()
    assert LAST not in str(result.to_input_list())


@pytest.mark.parametrize(
    "reply",
    [say("not JSON"), say(""), ask("pay"), ask("unknown"), ask("transfer_to_other"), RuntimeError("down")],
    ids=["invalid", "empty", "approval", "unknown tool", "handoff", "error"],
)
async def test_a_failed_last_call_is_an_ordinary_stop(mode, session, reply):
    agent = agent_of(ask("ping"), reply, tools=[ping, pay], output_type=Answer, handoffs=[agent_of(name="other")])
    result, stop = await run(mode, after(1).wrap_up(), agent, session=session)
    assert (result.final_output, result.interruptions, result.last_agent, stop.wrapped_up) == (None, [], agent, False)
    assert await session.get_items() == result.to_input_list() and len(told(agent)) == 2


async def test_the_users_errors_are_still_raised(mode):
    class Failing(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            if response.output[0].type == "message":
                raise KeyError("mine")

    with pytest.raises(KeyError):
        await run(mode, after(1).wrap_up(), agent_of(ask("ping"), say("Done")), hooks=Failing())
    trip = agents.OutputGuardrail(lambda *_: GuardrailFunctionOutput(None, True))
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        await run(mode, after(1).wrap_up(), agent_of(ask("ping"), say("Done"), output_guardrails=[trip]))


async def test_the_users_filter_and_tool_choice_hold_and_are_not_changed(mode):
    shared = agents.run.ModelInputData([{"role": "user", "content": "go"}], "Filtered.")
    config = RunConfig(call_model_input_filter=lambda _: shared, model_settings=ModelSettings(tool_choice="required"))
    agent = agent_of(ask("ping"), ask("ping"), say("Done"), reset_tool_choice=False)
    await run(mode, after(1).nudge(NOTE) | after(2).wrap_up(LAST), agent, run_config=config)
    assert told(agent) == [
        ("Filtered.", "required"),
        ("Filtered.", NOTE, "required"),
        ("Filtered.", LAST, "none"),
    ]
    assert (shared.instructions, config.model_settings.tool_choice) == ("Filtered.", "required")
    assert agent.model.last_call.tools == [ping]


async def test_an_agent_that_the_filter_runs_is_not_steered(mode):
    summariser = agent_of(say("a"), say("b"), tools=())

    async def summarise(data):
        await agents.Runner.run(summariser, "sum up")
        return data.model_data

    agent = agent_of(ask("ping"), say("Done"))
    await run(mode, after(1).wrap_up(LAST), agent, run_config=RunConfig(call_model_input_filter=summarise))
    assert told(summariser) == [("Be brief.", None)] * 2 and told(agent)[1] == ("Be brief.", LAST, "none")


async def test_concurrent_runs_of_one_agent_are_steered_apart():
    def reply(call):
        return say("".join(notes_of(call)) or "Free") if len(call.input) > 1 else ask("ping")

    agent = agent_of(*[testing.ModelStep.respond(reply)] * 4)
    ends = await asyncio.gather(run("plain", after(1).wrap_up(LAST), agent), run("stream", never(), agent))
    assert [result.final_output for result, _ in ends] == [LAST, "Free"]


@pytest.mark.parametrize(("turns", "output"), [(1, None), (2, "Done")])
async def test_the_last_call_is_one_of_max_turns(mode, turns, output):
    agent = agent_of(ask("ping"), say("Done"))
    result, stop = await run(mode, after(1).wrap_up(), agent, max_turns=turns)
    assert (result.final_output, stop.wrapped_up, len(told(agent))) == (output, bool(output), turns)


async def test_a_tool_result_that_is_the_answer_needs_no_last_call(mode):
    agent = agent_of(ask("ping"), tool_use_behavior="stop_on_first_tool")
    result, stop = await run(mode, after(1).wrap_up(), agent)
    assert (result.final_output, stop.wrapped_up) == ("pong", False)


async def test_after_a_handoff_its_target_answers(mode):
    billing = agent_of(say("Paid"), name="billing", tools=())
    result, stop = await run(mode, after(1).wrap_up(LAST), agent_of(ask("transfer_to_billing"), handoffs=[billing]))
    assert (result.final_output, stop.wrapped_up, told(billing)) == ("Paid", True, [("Be brief.", LAST, None)])


async def test_a_button_keeps_finished_results_and_leaves_nothing_to_approve(mode, session):
    button, spy = sw.ExternalTermination(), Spy()
    step = ask("ping", "hang", "pay", "transfer_to_other")
    agent = agent_of(step, say("Done"), tools=[ping, pressing(button), pay], handoffs=[agent_of(name="other")])
    result, stop = await run(mode, button.wrap_up() | spy.condition, agent, session=session)
    assert texts_of(result.to_input_list())[-5:] == ["pong", INTERRUPTED, NOT_RUN, NOT_RUN, "Done"]
    assert stop.wrapped_up and await session.get_items() == result.to_input_list()
    assert spy.results["hang"] == (INTERRUPTED, True)


async def test_a_button_cuts_a_shell_call(mode):
    button = sw.ExternalTermination()

    async def hang(request):
        button.set()
        await asyncio.Event().wait()

    shell = responses.ResponseFunctionShellToolCall(
        id="sh", call_id="sh", type="shell_call", status="completed", action={"commands": ["ls"]}
    )
    response = agents.ModelResponse([shell], agents.Usage(), None)
    step = response.output if mode != "stream" else testing.ModelStep.stream([completed(response.output)])
    agent = agent_of(step, say("Done"), tools=[agents.ShellTool(executor=hang)])
    result, stop = await run(mode, button.wrap_up(), agent)
    assert (result.final_output, stop.wrapped_up) == ("Done", True) and INTERRUPTED in str(result.to_input_list())


def completed(output):
    response = responses.Response.model_construct(id="response", output=output, usage=None)
    return responses.ResponseCompletedEvent.model_construct(type="response.completed", response=response)


async def test_a_veto_runs_no_tool_and_the_agent_answers(mode):
    agent = agent_of(ask("ping", "pay"), say("Done"), tools=[ping, pay], tool_use_behavior="stop_on_first_tool")
    result, stop = await run(mode, veto().wrap_up(), agent)
    assert texts_of(result.to_input_list())[-3:] == [NOT_RUN, NOT_RUN, "Done"] and stop.wrapped_up


async def test_what_was_due_at_a_pause_is_done_once_after_it(mode, session):
    heard = []

    def policy():
        return after(1).nudge(NOTE) | after(1).notify(heard.append) | after(1).wrap_up(LAST)

    agent = agent_of(ask("ping", "pay"), say("Done"), tools=[ping, pay])
    paused, _ = await run(mode, policy(), agent, session=session)
    result, stop = await run(mode, policy(), agent, await approved(agent, paused), session=session)
    assert texts_of(await session.get_items())[-3:] == ["pong", "paid", "Done"] and result.final_output == "Done"
    assert stop.wrapped_up and len(heard) == 1 and told(agent)[1] == ("Be brief.", NOTE, LAST, "none")


@pytest.mark.parametrize("behavior", ["run_llm_again", "stop_on_first_tool"])
@pytest.mark.parametrize("is_guarded", [False, True])
async def test_a_button_cuts_an_approved_call_and_the_agent_answers(mode, session, behavior, is_guarded):
    button = sw.ExternalTermination()
    (hang := pressing(button)).needs_approval = True
    agent = agent_of(ask("ping", "pay", "hang"), say("Done"), tools=[ping, pay, hang], tool_use_behavior=behavior)
    agent.output_guardrails = [agents.OutputGuardrail(lambda *_: GuardrailFunctionOutput(None, False))] * is_guarded
    paused, _ = await run(mode, button.wrap_up(), agent, session=session)
    result, stop = await run(mode, button.wrap_up(), agent, await approved(agent, paused), session=session)
    assert texts_of(result.to_input_list())[4:] == ["pong", "paid", INTERRUPTED, "Done"] and stop.wrapped_up
    assert await session.get_items() == result.to_input_list()
    assert texts_of(agent.model.last_call.input)[4:-1] == ["pong", "paid", INTERRUPTED]


async def test_a_block_and_a_run_share_one_last_call(mode):
    agent = agent_of(ask("ping"), say("Done"))
    async with sw.stop_when(after(1).wrap_up(NOTE)) as block:
        result = await run_in(mode, TerminationRunner(after(1).wrap_up(LAST)), agent, "go")
    assert result.final_output == "Done" and block.last_stop.wrapped_up
    assert told(agent)[1] == ("Be brief.", LAST, NOTE, "none")


@pytest.mark.parametrize("parent", [agents.Runner, TerminationRunner(never())], ids=["plain parent", "with a policy"])
@pytest.mark.parametrize("inner_mode", ["plain", "stream", "sync"])
@pytest.mark.parametrize(
    ("policy", "shape", "expected"),
    [
        (after(1), lambda output: output, "The agent was stopped before it finished: Maximum"),
        (after(1), str, "The agent was stopped before it finished"),
        (after(1), lambda output: output or "My own words", "My own words"),
        (after(1).wrap_up(), str, "Found"),
    ],
)
async def test_a_parent_is_told_that_its_sub_agent_was_stopped(parent, inner_mode, policy, shape, expected):
    @function_tool
    async def delegate():
        inner = agent_of(ask("ping"), say("Found"))
        return shape((await run_in(inner_mode, TerminationRunner(policy), inner, "job")).final_output)

    result = await parent.run(agent_of(ask("delegate"), say("Done"), tools=[delegate]), "go")
    assert texts_of(result.to_input_list())[2].startswith(expected)


@pytest.mark.parametrize("way", ["async", "async stream"])
@pytest.mark.parametrize("owner", ["run", "block"])
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("place", ["instructions", "input filter", "output guardrail"])
async def test_the_model_calls_that_serve_the_answer_are_not_refused(way, owner, hard, place):
    def script(request):
        return until_told(wire_call("work"), "The answer")(request) if "Work." in request else "Fine"

    policy = sw.TokenUsageTermination(3000 if hard else 1, hard=hard).wrap_up(LAST)
    async with agent_on(
        server := Server.metered(script), "openai_agents", "chat", way, policy, owner, place=place
    ) as a:
        await a.run("Work.")
    assert a.result.final_output == "The answer" and a.handle.last_stop.wrapped_up
    assert server.tokens <= 3000


@pytest.mark.parametrize("way", ["async", "async stream"])
async def test_a_tool_that_raises_the_refusal_is_answered_as_interrupted(way):
    server, policy = Server.metered(wire_call("work"), "Done"), sw.TokenUsageTermination(1).wrap_up()
    async with agent_on(server, "openai_agents", "chat", way, policy, place="tool") as agent:
        agent.agent.tools = [function_tool(agent.tool(), failure_error_function=None)]
        outcome = await agent.run("Work.")
    assert outcome.texts[-2:] == [INTERRUPTED, "Done"] and agent.handle.last_stop.wrapped_up


async def test_a_button_cuts_an_agent_as_a_tool_that_has_resumed(mode):
    button = sw.ExternalTermination()
    (hang := pressing(button)).needs_approval = True
    inner = agent_of(ask("hang"), name="inner", tools=[hang])
    step = [testing.function_call("delegate", {"input": "job"}, call_id="outer")]
    agent = agent_of(step, say("Done"), tools=[inner.as_tool("delegate", "")])
    paused, _ = await run(mode, button.wrap_up(LAST), agent)
    result, stop = await run(mode, button.wrap_up(LAST), agent, await approved(agent, paused))
    assert texts_of(result.to_input_list())[-2:] == [INTERRUPTED, "Done"] and stop.wrapped_up
    assert told(inner) == [("Be brief.", None)]
