"""`wrap_up` and `nudge` in Pydantic AI, on a model in this process."""

import asyncio
import json

import pytest

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NOT_RUN, stopped_subagent
from stopwhen.messages import ToolCallRequestEvent
from support import NOTHING_MAY_SKIP
from support.notes import notes_in

if not NOTHING_MAY_SKIP:
    pytest.importorskip("pydantic_ai")

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelHTTPError,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    Tool,
    ToolOutput,
    WebSearchTool,
)
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from stopwhen.integrations.pydantic_ai import Stopped, TerminationCapability
from support.builders.pydantic_ai import Invoice, Setup, call, ping
from support.drivers.pydantic_ai import MODES, Scripted, run_in, texts_of, unanswered

LAST, NOTE = "Answer now.", "Try another way."
PAY = Tool(lambda: "paid", name="pay", requires_approval=True)
DEFERS = {"tools": [ping, PAY], "output_type": [str, DeferredToolRequests]}
pytestmark = pytest.mark.parametrize("mode", MODES)
outputs = pytest.mark.parametrize("kind", [ToolOutput, NativeOutput, PromptedOutput])


class Recording(Scripted):
    def __init__(self, script):
        super().__init__(script)
        self._profile, self.asked = {"supports_json_schema_output": True}, []
        #: Each call's instructions, the notes at its end, and its tool choice.
        self.told = []

    @classmethod
    def supported_native_tools(cls):
        return frozenset({WebSearchTool})

    async def request(self, messages, settings, parameters):
        self.record(messages, settings, parameters)
        return await super().request(messages, settings, parameters)

    def request_stream(self, messages, settings, parameters, run_context=None):
        self.record(messages, settings, parameters)
        return super().request_stream(messages, settings, parameters)

    def record(self, messages, settings, parameters):
        self.asked.append((settings or {}, parameters))
        instructions = [part.content for part in parameters.instruction_parts or ()]
        notes = notes_in(messages[-1].parts[-1].content)
        self.told.append((*instructions, *notes, (settings or {}).get("tool_choice")))


def recorded(policy, *replies, **options):
    setup = Setup(policy, *replies, **options)
    setup.model = setup.agent.model = Recording(setup.script)
    return setup


def tools(count):
    return sw.MaxToolCallTermination(count)


def typed(kind, total):
    return call("final_result", {"total": total}) if kind is ToolOutput else json.dumps({"total": total})


async def test_the_instructions_come_after_the_users_and_are_not_kept(mode):
    policy, search = tools(1).nudge(NOTE) | tools(2).wrap_up(LAST), NativeTool(WebSearchTool())
    setup = recorded(policy, [call("ping")], [call("ping")], ["end"], instructions="Hi.", capabilities=[search])
    assert await setup.run(mode) == "end" and setup.stop.wrapped_up
    assert setup.model.told == [("Hi.", None), ("Hi.", NOTE, None), ("Hi.", LAST, "none")]
    assert [len(parameters.native_tools) for _, parameters in setup.model.asked] == [1, 1, 0]
    stored = ModelMessagesTypeAdapter.dump_json(setup.messages).decode()
    assert LAST not in stored and NOTE not in stored and "tool_choice" not in stored


@outputs
async def test_the_answer_is_typed_and_validated(mode, kind):
    setup = recorded(tools(1).wrap_up(LAST), [call("ping")], [typed(kind, 3)], output_type=kind(Invoice))
    setup.agent.output_validator(lambda invoice: Invoice(total=invoice.total + 1))
    assert await setup.run(mode) == Invoice(total=4)
    assert setup.stop.wrapped_up and setup.model.told[1][-2:] == (LAST, "none") and not unanswered(setup.messages)


@outputs
async def test_a_typed_answer_needs_no_last_call(mode, kind):
    setup = recorded(sw.TokenUsageTermination(1).wrap_up(), [typed(kind, 3)], output_type=kind(Invoice))
    assert await setup.run(mode) == Invoice(total=3)
    assert setup.calls == 1 and setup.stop.wrapped_up is False


@outputs
@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize("fault", ["invalid", "rejected", "prose", "tool", "unknown tool", "nothing"])
async def test_a_last_reply_that_is_no_answer_leaves_an_ordinary_stop(mode, kind, retries, fault):
    def reject(invoice):
        raise ModelRetry("No.")

    replies = {"invalid": [typed(kind, "x")], "rejected": [typed(kind, 3)], "prose": ["Well."], "nothing": []}
    replies |= {"tool": [call("ping")], "unknown tool": [call("guess")]}
    options = {"output_type": kind(Invoice), "retries": retries, "stopped_output": lambda stop: stop.wrapped_up}
    setup = recorded(tools(1).wrap_up(), [call("ping")], replies[fault], **options)
    setup.agent.output_validator(reject)
    assert await setup.run(mode) is False
    assert (setup.calls, setup.stop.wrapped_up, unanswered(setup.messages)) == (2, False, set())
    assert texts_of(setup.messages).count("pong") == 1


@pytest.mark.parametrize("start", [[], ["So far"]])
async def test_a_last_call_that_fails_raises_nothing(mode, start):
    async def fail():
        raise ModelHTTPError(500, "model")

    setup = recorded(tools(1).wrap_up(), [call("ping")], [*start, fail])
    assert isinstance(await setup.run(mode), Stopped)
    assert setup.stop.wrapped_up is False and texts_of(setup.messages)[:2] == ["go", "pong"]


async def test_a_plain_stop_cuts_the_last_call(mode):
    setup = recorded(tools(1).wrap_up())
    setup.replies = [[call("ping")], ["So far", setup.press_and_hang]]
    assert isinstance(await setup.run(mode), Stopped) and setup.stop.wrapped_up is False


async def test_a_fallback_model_is_told_the_same(mode):
    def fail(messages, info):
        raise ModelHTTPError(500, "model")

    async def fail_streaming(messages, info):
        yield fail(messages, info)

    setup = recorded(tools(1).nudge(NOTE) | tools(2).wrap_up(LAST), [call("ping")], [call("ping")], ["end"])
    setup.agent.model = FallbackModel(FunctionModel(fail, stream_function=fail_streaming), setup.model)
    assert await setup.run(mode) == "end"
    assert setup.model.told == [(None,), (NOTE, None), (LAST, "none")]


@pytest.mark.parametrize("action", ["nudge", "wrap_up"])
async def test_what_was_due_at_a_pause_is_done_once_after_it(mode, action):
    heard, limit = [], sw.TokenUsageTermination

    def build(*replies):
        return recorded(getattr(limit(1), action)(NOTE) | limit(1).notify(heard.append), *replies, **DEFERS)

    first, second = build([call("pay")]), build(["end"])
    (request,) = (await first.run(mode)).approvals
    stored = ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(first.messages))
    approval = DeferredToolResults(approvals={request.tool_call_id: True})
    assert await second.run(mode, None, message_history=stored, deferred_tool_results=approval) == "end"
    assert texts_of(second.messages) == ["go", "paid", "end"] and len(heard) == 1
    assert second.model.told == [(NOTE, "none" if action == "wrap_up" else None)]


async def test_no_call_of_the_last_reply_is_left_for_approval(mode):
    setup = recorded(tools(1).wrap_up(), [call("ping")], [call("pay")], **DEFERS)
    output = await setup.run(mode)
    assert output == DeferredToolRequests() if mode == "stream" else isinstance(output, Stopped)
    assert not unanswered(setup.messages) and setup.stop.wrapped_up is False


@pytest.mark.parametrize("cause", ["veto", "button"])
async def test_a_hurried_run_asks_for_no_approval(mode, cause):
    button = sw.ExternalTermination()
    veto = sw.FunctionalTermination(lambda batch: any(isinstance(event, ToolCallRequestEvent) for event in batch))
    veto.mid_turn = True

    async def hang():
        button.set()
        await asyncio.Event().wait()

    policy = (veto if cause == "veto" else button).wrap_up()
    setup = recorded(policy, [call("hang"), call("pay")], ["end"], **{**DEFERS, "tools": [hang, PAY]})
    output = await setup.run(mode)
    assert texts_of(setup.messages)[1:3] == [NOT_RUN if cause == "veto" else INTERRUPTED, NOT_RUN]
    # `run_stream` has handed over the deferred call as its result.
    assert (output, setup.stop.wrapped_up) == ((DeferredToolRequests(), False) if mode == "stream" else ("end", True))


async def test_an_enqueued_message_brings_no_call_after_an_answer(mode):
    def remind(ctx: RunContext):
        ctx.enqueue("One more thing.", priority="when_idle")

    setup = recorded(sw.TokenUsageTermination(200).wrap_up(), [call("remind")], ["end"], tools=[remind])
    assert await setup.run(mode) == "end" and (setup.calls, setup.stop.wrapped_up) == (2, False)


@pytest.mark.parametrize("counts", [(1, 9), (9, 1), (1, 1)])
async def test_two_policies_make_one_last_call(mode, counts):
    first, second = (tools(count).wrap_up(LAST) for count in counts)
    setup = recorded(first, [call("ping")], ["end"], capabilities=[TerminationCapability(second)])
    assert await setup.run(mode) == "end" and setup.model.told == [(None,), (LAST, "none")]
    assert counts[1] == 9 or second.last_stop.wrapped_up


@pytest.mark.parametrize("wraps_up", [False, True])
async def test_a_subagent_tells_a_parent_without_a_policy_why_it_stopped(mode, wraps_up):
    limit = tools(1)
    helper = recorded(limit.wrap_up() if wraps_up else limit, [call("ping")], ["found"])

    async def delegate():
        return await helper.run("plain" if mode == "sync" else mode)

    parent = Setup(None, [call("delegate")], ["end"])
    _, messages = await run_in(mode, Agent(Scripted(parent.script), tools=[delegate]), "go")
    assert texts_of(messages)[1] == ("found" if wraps_up else stopped_subagent(helper.stop.reason))


async def test_an_output_function_hands_on_no_reason(mode):
    helper = recorded(tools(1), [call("ping")])

    async def delegate(total: int) -> str:
        return await helper.run("plain")

    parent = Setup(None, [call("final_result", {"total": 1})], output_type=delegate)
    assert await parent.run(mode) == "I had to stop before I could finish."


async def test_the_parents_wrap_up_stops_a_subagent_and_is_not_told_to_it(mode):
    helper = recorded(None, [call("ping")])

    async def delegate():
        return (await helper.agent.run("help")).output

    parent = recorded(sw.TokenUsageTermination(300).wrap_up(LAST), [call("delegate")], ["end"], tools=[delegate])
    assert await parent.run(mode) == "end" and parent.stop.wrapped_up
    assert helper.model.told == [(None,), (None,)] and sum(isinstance(m, ModelResponse) for m in parent.messages) == 2
