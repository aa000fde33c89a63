"""What is particular to Pydantic AI, through each of its entry points."""

import asyncio
import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import threading

import pytest

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED, NO_ANSWER, NOT_RUN
from stopwhen.messages import ToolCallExecutionEvent, ToolCallRequestEvent, text_of
from support import NOTHING_MAY_SKIP, eventually

if not NOTHING_MAY_SKIP:
    pytest.importorskip("pydantic_ai")

from pydantic_ai import (
    Agent,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    PromptedOutput,
    RunContext,
    TextOutput,
    Tool,
    ToolFailed,
    capture_run_messages,
)
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolReturnPart,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from stopwhen.integrations.pydantic_ai import Stopped, TerminationCapability
from support.builders.pydantic_ai import Invoice, Setup, call, ping
from support.drivers.pydantic_ai import MODES, parts_of, texts_of, unanswered

PRESSED = "External termination requested"
STOPPED = Stopped(NO_ANSWER)
STREAMED = ("stream", "events", "handler", "iter_stream")


def length(text: str) -> int:
    return len(text)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


async def test_a_stop_gives_a_false_output_and_only_the_real_messages(mode):
    setup = Setup(sw.MaxMessageTermination(3), [call("ping")])
    output = await setup.run(mode)
    assert isinstance(output, Stopped) and not output and output == "I had to stop before I could finish."
    assert texts_of(setup.messages) == ["go", "pong", "pong"] and len(setup.responses) == 2
    assert len({message.run_id for message in setup.messages}) == 1
    assert setup.chat == [("user", "go"), ("clerk", "pong"), ("clerk", "pong")]

    stored = ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(setup.messages))
    setup.replies = [["end"]]
    assert await setup.run(mode, None, message_history=stored) == "end"
    assert setup.chat == [("clerk", "end")]


async def test_a_stop_on_the_input_keeps_the_prompts(mode):
    setup = Setup(sw.MaxMessageTermination(1), ["end"], system_prompt="Be brief.")
    assert isinstance(await setup.run(mode), Stopped) and setup.calls == 0
    assert [part.content for part in parts_of(setup.messages)] == ["Be brief.", "go"]


async def test_other_kinds_of_input():
    setup = Setup(None, [ThinkingPart("hm"), "end"])
    await setup.run("plain", ["Look", BinaryContent(b"x", media_type="image/png"), "here"])
    assert [text_of(message) for message in setup.seen] == ["Look\nhere", "hm", "end"]
    await setup.run("plain", None, message_history=[*setup.messages, ModelRequest.user_text_prompt("from a UI")])
    assert setup.chat == [("user", "from a UI"), ("clerk", "end")]


async def test_stream_text_of_a_stopped_run_is_neutral():
    setup = Setup(sw.MaxMessageTermination(2), [call("ping")])
    async with setup.agent.run_stream("go") as result:
        (text,) = [text async for text in result.stream_text()]
    assert text == STOPPED and repr(text).startswith("Stopped('I had")


@pytest.mark.parametrize("output_type", [bool, Invoice, PromptedOutput(Invoice), TextOutput(length)])
async def test_a_typed_run_without_an_output_raises_with_its_messages(mode, output_type):
    setup = Setup(sw.MaxMessageTermination(2), [call("ping")])
    with pytest.raises(sw.Interrupted, match="Maximum number of messages 2") as caught:
        await setup.run(mode, output_type=output_type)
    assert texts_of(caught.value.messages) == ["go", "pong"] and not unanswered(caught.value.messages)
    assert caught.value.last_stop == setup.handle.last_stop


async def test_a_typed_run_that_allows_none_gives_none(mode):
    setup = Setup(sw.MaxMessageTermination(2), [call("ping")], output_type=Invoice | None)
    assert await setup.run(mode) is None and setup.stop


async def test_a_union_with_str_gives_stopped():
    setup = Setup(sw.MaxMessageTermination(2), [call("ping")], output_type=[Invoice, str])
    assert isinstance(await setup.run("plain"), Stopped)


async def test_stopped_output_gets_the_record(mode):
    stops = []
    setup = Setup(sw.MaxMessageTermination(2), [call("ping")], output_type=Invoice | None, stopped_output=stops.append)
    assert await setup.run(mode) is None and stops == [setup.stop]


@pytest.mark.parametrize(
    "make",
    [lambda: sw.MaxMessageTermination(2), lambda: sw.TokenUsageTermination(1), lambda: sw.MaxToolCallTermination(1)],
)
async def test_an_output_that_coincides_with_a_stop_is_kept(mode, make):
    setup = Setup(make(), [call("final_result", {"total": 7}), call("ping")], output_type=Invoice)
    assert await setup.run(mode) == Invoice(total=7) and setup.stop
    assert not unanswered(setup.messages)


async def test_an_output_tool_is_a_tool_call(mode):
    def down():
        raise ToolFailed("down")

    reply = [call("final_result", {"total": 7}), call("ping"), call("down")]
    setup = Setup(None, reply, output_type=Invoice, tools=[ping, down], end_strategy="exhaustive")
    await setup.run(mode)
    assert sorted((result.name, result.content, result.is_error) for result in setup.results) == [
        ("down", "down", True),
        ("final_result", "Final result processed.", False),
        ("ping", "pong", False),
    ]
    assert len(setup.chat) == 2


async def test_retries_and_invalid_calls_are_tool_errors(mode):
    def flaky():
        raise ModelRetry("try later")

    def add(number: int):
        return number

    replies = [call("flaky")], [call("add", {"number": "x"})], [call("unknown")], ["end"]
    setup = Setup(sw.ToolErrorTermination(3), *replies, tools=[flaky, add], retries=5)
    assert isinstance(await setup.run(mode), Stopped) and setup.calls == 3
    assert [result.is_error for result in setup.results] == [True] * 3
    assert setup.results[0].content == "try later" and "valid integer" in setup.results[1].content


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "stream"])  # run_stream has no output retries
async def test_an_invalid_output_is_a_tool_error_and_never_the_output(mode):
    reply = [call("final_result", {"total": "many"})]
    setup = Setup(sw.ToolErrorTermination(2), reply, output_type=Invoice, retries=5, stopped_output=lambda stop: None)
    assert await setup.run(mode) is None and setup.calls == 2 and not unanswered(setup.messages)


async def test_deferred_tools(mode):
    approved = sw.FunctionCallTermination("pay")
    tools = [ping, Tool(lambda: "paid", name="pay", requires_approval=True)]
    setup = Setup(approved, [call("ping"), call("pay")], tools=tools, output_type=[str, DeferredToolRequests])
    requests = await setup.run(mode)
    assert setup.stop is None and [result.name for result in setup.results] == ["ping"] and len(setup.chat) == 2

    answers = DeferredToolResults(approvals={requests.approvals[0].tool_call_id: True})
    output = await setup.run(mode, None, message_history=setup.messages, deferred_tool_results=answers)
    assert isinstance(output, Stopped) and approved in setup.stop and setup.calls == 1
    assert [(event.source, event.content[0].content) for event in setup.seen] == [("clerk", "paid")]
    assert not unanswered(setup.messages)


async def test_a_denied_call_is_a_tool_error():
    tools = [Tool(ping, requires_approval=True)]
    setup = Setup(None, [call("ping")], ["end"], tools=tools, output_type=[str, DeferredToolRequests])
    answers = DeferredToolResults(approvals={(await setup.run("plain")).approvals[0].tool_call_id: False})
    await setup.run("plain", "Do not.", message_history=setup.messages, deferred_tool_results=answers)
    assert [result.is_error for result in setup.results] == [True]
    assert setup.chat == [("user", "Do not."), ("clerk", "end")]


async def test_of_parallel_calls_the_finished_one_is_kept(mode):
    finished = asyncio.Event()

    async def quick():
        finished.set()
        return "done"

    async def slow():
        await finished.wait()
        await setup.press_and_hang()

    setup = Setup(None, [call("slow"), call("quick")], tools=[slow, quick], retries=0)
    assert await setup.run(mode) == STOPPED
    returns = [(part.content, part.outcome) for part in parts_of(setup.messages, ToolReturnPart)]
    assert returns == [(INTERRUPTED, "failed"), ("done", "success")]


@pytest.fixture
def block():
    """Holds its thread for the rest of the test, which fails if a run has waited for that."""
    release, gave_up = threading.Event(), []
    yield lambda: release.wait(20) or gave_up.append(True)
    release.set()
    assert not gave_up


async def test_a_run_does_not_wait_for_a_tool_in_a_thread(mode, block):
    def blocking():
        setup.handle.stop()
        block()

    setup = Setup(None, [call("blocking")], tools=[blocking])
    assert await setup.run(mode) == STOPPED and texts_of(setup.messages) == ["go", INTERRUPTED]


async def test_a_last_call_does_not_wait_for_a_tool_in_a_thread(mode, block):
    button = sw.ExternalTermination()

    def blocking():
        button.set()
        block()

    setup = Setup(button.wrap_up(), [call("blocking")], ["The answer"], tools=[blocking])
    assert await setup.run(mode) == "The answer" and setup.stop.wrapped_up


async def test_a_run_does_not_wait_for_a_history_processor_in_a_thread(mode, block):
    def blocking(messages):
        setup.handle.stop()
        block()
        return messages

    setup = Setup(None, ["end"], capabilities=[ProcessHistory(blocking)])
    assert await setup.run(mode) == STOPPED and setup.calls == 0


@pytest.mark.parametrize("has_policy", [False, True])
async def test_a_run_does_not_wait_for_the_thread_of_an_agent_in_its_tool(has_policy, block):
    button = sw.ExternalTermination()

    def blocking():
        button.set()
        block()

    inner = Setup(None, [call("blocking")], tools=[blocking])
    helper = inner.agent if has_policy else Agent(inner.agent.model, tools=[blocking])

    async def ask() -> str:
        return (await helper.run("go")).output

    assert await Setup(button, [call("ask")], tools=[ask]).run("plain") == STOPPED


async def test_a_users_own_cancel_waits_for_a_thread_as_it_does_without_a_policy():
    async def waits(capabilities):
        began, release = threading.Event(), threading.Event()

        def blocking():
            began.set()
            release.wait(20)

        model = Setup(None, [call("blocking")]).agent.model
        running = asyncio.create_task(Agent(model, tools=[blocking], capabilities=capabilities).run("go"))
        await eventually(began.is_set)
        running.cancel()
        _, pending = await asyncio.wait([running], timeout=0.5)
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await running
        return bool(pending)

    assert await waits([TerminationCapability(sw.ExternalTermination())]) == await waits([])


@pytest.mark.parametrize("fallback", [False, True])
async def test_a_cut_model_call_leaves_no_response(mode, fallback):
    setup = Setup(None, [call("ping")], [lambda: setup.press_and_hang()])
    model = FallbackModel(setup.agent.model, setup.agent.model) if fallback else None
    assert await setup.run(mode, model=model) == STOPPED
    assert len(setup.responses) == 1 and isinstance(setup.messages[-1], ModelRequest) and setup.calls == 2


async def test_a_cut_before_the_request_is_sent(mode):
    class Slow(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await setup.press_and_hang()

    setup = Setup(None, ["end"], capabilities=[Slow()])
    assert await setup.run(mode) == STOPPED and setup.calls == 0 and setup.responses == []


@pytest.mark.parametrize("mode", STREAMED)
async def test_a_hung_stream_keeps_its_text(mode):
    setup = Setup(sw.TokenUsageTermination(999), ["So far", lambda: setup.press_and_hang()], ["end"])
    assert await setup.run(mode) == STOPPED
    assert texts_of(setup.messages) == ["go", "So far"] and setup.messages[-1].state != "complete"
    assert await setup.run(mode, message_history=setup.messages) == "end"


@pytest.mark.parametrize("mode", STREAMED)
@pytest.mark.parametrize("name", ["ping", "final_result"])
async def test_a_stream_that_hangs_in_a_tool_call(mode, name):
    replies = [call(name, '{"tot'), lambda: setup.press_and_hang()], [call("final_result", {"total": 1})]
    setup = Setup(None, *replies, output_type=Invoice, stopped_output=lambda stop: stop.reason)
    assert await setup.run(mode) == PRESSED and not unanswered(setup.messages)
    assert "pong" not in texts_of(setup.messages)
    assert await setup.run(mode, message_history=setup.messages) == Invoice(total=1)


@pytest.mark.parametrize("text", [[], ["So far"]])
async def test_one_of_two_policies_cuts_the_model(mode, text):
    button = sw.ExternalTermination()

    async def press_and_hang():
        button.set()
        await asyncio.Event().wait()

    for policies in ((button, sw.TokenUsageTermination(999)), (sw.TokenUsageTermination(999), button)):
        setup = Setup(policies[0], [*text, press_and_hang], capabilities=[TerminationCapability(policies[1])])
        assert await setup.run(mode) == STOPPED and all(response.parts for response in setup.responses)


async def test_a_model_without_usage_is_warned_of(mode, monkeypatch):
    monkeypatch.setattr("support.drivers.pydantic_ai.TOKENS", (0, 0))
    with pytest.warns(sw.StopwhenWarning, match="reported no token usage"):
        await Setup(sw.TokenUsageTermination(999), ["end"]).run(mode)


@pytest.mark.parametrize("debounce_by", [None, 0.001])
async def test_the_reader_of_a_hung_stream_gets_each_piece_once(debounce_by):
    setup = Setup(None, ["a", "b", asyncio.Event().wait])
    text = ""
    with sw.RunHandle() as handle:
        async with setup.agent.run_stream("go") as result:
            async for piece in result.stream_text(delta=True, debounce_by=debounce_by):
                if (text := text + piece) == "ab":
                    handle.stop()
            output = await result.get_output()
    assert text == "ab" and output == STOPPED and handle.last_stop.reason == PRESSED


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_between_the_steps_of_iter(stream):
    setup = Setup(None, ["end"])
    with sw.RunHandle() as handle:
        async with setup.agent.iter("go") as run:
            async for node in run:
                if Agent.is_model_request_node(node):
                    handle.stop()
                    if stream:
                        async with node.stream(run.ctx) as events:
                            assert [event async for event in events] == []
    assert run.result.output == STOPPED and setup.calls == 0 and len(run.result.all_messages()) == 1


def test_run_stream_sync():
    setup = Setup(sw.MaxMessageTermination(3), [call("ping")])
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        try:
            with sw.RunHandle() as handle, setup.agent.run_stream_sync("go") as result:
                assert result.get_output() == STOPPED and handle.last_stop and setup.calls == 2
        finally:
            asyncio.set_event_loop(None)


def veto():
    condition = sw.FunctionalTermination(lambda batch: any(isinstance(event, ToolCallRequestEvent) for event in batch))
    condition.mid_turn = True
    return condition


def with_approval(policy, *replies, tools=()):
    paid = []
    pay = Tool(lambda: paid.append(1) or "paid", name="pay", requires_approval=True)
    return Setup(policy, *replies, tools=[pay, *tools], output_type=[str, DeferredToolRequests]), paid


@pytest.mark.parametrize("button", ["handle", "condition"])
async def test_a_tool_that_is_approved_after_a_stop_is_not_run(mode, button):
    condition = sw.ExternalTermination()
    setup, paid = with_approval(condition, [call("pay")])
    answers = DeferredToolResults(approvals={(await setup.run(mode)).approvals[0].tool_call_id: True})
    with sw.RunHandle() as handle:
        (handle.stop if button == "handle" else condition.set)()
        output = await setup.run(mode, None, message_history=setup.messages, deferred_tool_results=answers)
    assert output == STOPPED and not paid and texts_of(setup.messages) == ["go", NOT_RUN]


async def test_a_vetoed_call_is_not_put_up_for_approval(mode):
    setup, _ = with_approval(veto(), [call("pay")])
    output = await setup.run(mode)
    assert output == (DeferredToolRequests() if mode == "stream" else STOPPED)
    assert texts_of(setup.messages) == ["go", NOT_RUN]


async def test_a_cut_leaves_no_call_deferred(mode):
    launched = asyncio.Event()

    async def launch():
        launched.set()
        raise CallDeferred

    async def slow():
        await launched.wait()
        await setup.press_and_hang()

    setup, _ = with_approval(None, [call("slow"), call("pay"), call("launch")], tools=[slow, launch])
    assert await setup.run(mode) == (DeferredToolRequests() if mode == "stream" else STOPPED)
    returns = {part.tool_name: part.content for part in parts_of(setup.messages, ToolReturnPart)}
    assert returns == {"slow": INTERRUPTED, "pay": NOT_RUN, "launch": INTERRUPTED}


async def test_after_a_spend_stop_tools_run_and_may_still_be_approved(mode):
    setup, _ = with_approval(sw.TokenUsageTermination(1), [call("ping"), call("pay")], tools=[ping])
    assert (await setup.run(mode)).approvals and setup.stop and texts_of(setup.messages) == ["go", "pong"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (["Let me see."], {}),
        ([], {"output_type": Invoice}),
        ([], {"stopped_output": lambda stop: pytest.fail("there was no stop")}),
    ],
)
async def test_a_conditions_error_comes_after_the_history_and_gives_no_output(mode, text, options):
    error = KeyError("boom")

    def check(batch):
        if any(isinstance(event, ToolCallExecutionEvent) for event in batch):
            raise error

    setup = Setup(sw.FunctionalTermination(check), [*text, call("ping")], **options)
    with capture_run_messages() as messages, pytest.raises(KeyError) as raised:
        await setup.run(mode)
    assert raised.value is error and texts_of(messages) == ["go", *text, "pong"] and setup.handle.last_stop is None


@pytest.mark.parametrize("tokens", [(59.5, 0), (-500, 60)])
async def test_odd_usage_counts_as_whole_tokens_from_zero(mode, tokens, monkeypatch):
    monkeypatch.setattr("support.drivers.pydantic_ai.TOKENS", tokens)
    setup = Setup(sw.TokenUsageTermination(120), [call("ping")])
    assert isinstance(await setup.run(mode), Stopped) and setup.calls == 2


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "sync"])
@pytest.mark.parametrize("own_policy", [False, True])
async def test_a_job_that_a_tool_starts_outlives_the_run(mode, own_policy):
    jobs, waiting, over = [], asyncio.Event(), asyncio.Event()

    async def wait():
        waiting.set()
        await over.wait()

    async def start():
        jobs.append(asyncio.ensure_future(job.run("work")))
        await waiting.wait()

    worker = Setup(sw.MaxMessageTermination(9), [wait, call("ping")], ["finished"])
    job = worker.agent if own_policy else Agent(worker.agent.model, tools=[ping])
    setup = Setup(sw.MaxMessageTermination(2), [call("start")], tools=[start])
    await setup.run(mode)
    seen, stop = list(setup.seen), setup.stop
    over.set()
    assert (await jobs[0]).output == "finished" and setup.seen == seen and stop and setup.handle.last_stop is stop


async def test_the_capability_can_be_copied_during_a_run():
    copies = []

    async def duplicate():
        copies.extend([copy.deepcopy(capability), pickle.loads(pickle.dumps(capability))])

    capability = TerminationCapability(sw.MaxMessageTermination(2) | sw.TimeoutTermination(600))
    await Agent("test", tools=[duplicate], capabilities=[capability]).run("go")
    outputs = [(await Agent("test", tools=[ping], capabilities=[twin]).run("go")).output for twin in copies]
    assert [type(output) for output in outputs] == [Stopped, Stopped]


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "sync"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.filterwarnings("ignore:coroutine '_GraphIterator")  # the exit ends the loop under the framework's tasks
def test_an_exit_in_a_check_stays_what_it_is(mode, kind):
    def check(batch):
        if any(message.source == "clerk" for message in batch):
            raise kind

    setup = Setup(sw.FunctionalTermination(check), ["end"])
    with pytest.raises(kind):
        asyncio.run(setup.run(mode))
    gc.collect()


async def test_a_veto_holds_after_text(mode):
    setup = Setup(veto(), ["Let me see.", call("ping")])
    await setup.run(mode)
    assert texts_of(setup.messages) == ["go", "Let me see.", NOT_RUN]


async def test_a_stopped_conversation_goes_on(mode):
    setup = Setup(sw.MaxMessageTermination(2), [call("ping")])
    first = await setup.agent.run("first")
    await setup.run(mode, "second", conversation=first.conversation)
    assert texts_of(setup.messages) == ["first", "pong", "second", "pong"]


async def test_a_plain_run_is_not_turned_into_a_stream():
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart("end")]))  # it cannot stream
    assert await Setup(None).run("plain", model=model) == "end"


async def test_an_agent_without_a_name_is_the_assistant():
    setup = Setup(None, ["end"], name=None)
    await setup.run("plain", infer_name=False)
    assert setup.chat[-1] == ("assistant", "end")


async def test_an_agent_in_a_tool_has_its_own_run(mode):
    inner = Setup(sw.MaxMessageTermination(3), [call("ping")], name="inner")

    async def delegate(ctx: RunContext):
        return (await inner.agent.run("sub", usage=ctx.usage)).output

    outer = Setup(sw.MaxMessageTermination(4), [call("delegate")], ["end"], tools=[delegate])
    assert await outer.run(mode) == "end" and outer.stop is None and inner.calls == 2
    assert [source for source, _ in outer.chat] == ["user", "clerk", "clerk"]
    assert outer.results[0].content.startswith("The agent was stopped before it finished: Maximum number of messages 3")


async def test_a_stop_cuts_an_agent_in_a_tool(mode):
    inner = Setup(None, [lambda: outer.press_and_hang()])

    async def delegate():
        return (await inner.agent.run("sub")).output

    outer = Setup(None, [call("delegate")], tools=[delegate])
    assert await outer.run(mode) == STOPPED and outer.calls == 1 and not unanswered(outer.messages)


async def test_a_policy_for_one_run_adds_to_the_agents(mode):
    setup = Setup(sw.MaxMessageTermination(4), [call("ping")])
    for limit, calls in ((2, 1), (9, 3)):
        setup.calls = 0
        await setup.run(mode, capabilities=[TerminationCapability(sw.MaxMessageTermination(limit))])
        assert setup.calls == calls and texts_of(setup.messages) == ["go", *["pong"] * calls]


@pytest.mark.parametrize("priority", ["asap", "when_idle"])
async def test_enqueued_messages_are_seen_once_and_do_not_undo_a_stop(priority):
    async def note(ctx: RunContext):
        ctx.enqueue("and more", priority=priority)
        return "noted"

    setup = Setup(None, [call("note")], ["end"], tools=[note])
    await setup.run("plain")
    assert [text for source, text in setup.chat if source == "user"] == ["go", "and more"]

    setup = Setup(sw.MaxMessageTermination(2), [call("note")], tools=[note])
    assert isinstance(await setup.run("plain"), Stopped) and setup.calls == 1
    assert texts_of(setup.messages) == ["go", "noted", "and more"]


async def test_a_response_that_another_capability_rejects_is_counted():
    class Picky(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            raise ModelRetry("no")

    setup = Setup(sw.TokenUsageTermination(200), ["end"], capabilities=[Picky()], retries=5)
    assert isinstance(await setup.run("plain"), Stopped) and setup.calls == 2


async def test_a_cached_response_is_counted():
    class Cache(AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            return await handler(request_context) if ctx.run_step == 1 else ModelResponse([call("ping")()])

    setup = Setup(sw.MaxMessageTermination(4), [call("ping")], capabilities=[Cache()])
    assert isinstance(await setup.run("plain"), Stopped) and len(setup.responses) == 3 and setup.calls == 1


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "sync"])
@pytest.mark.parametrize("where", ["model", "tool"])
@pytest.mark.parametrize("ending", ["error", "cancel", "stop"])
async def test_no_timer_or_task_is_left(mode, where, ending):
    async def act():
        if ending == "error":
            raise KeyError("boom")
        (run.cancel if ending == "cancel" else setup.handle.stop)()
        await asyncio.Event().wait()

    before = asyncio.all_tasks()
    setup = Setup(sw.TimeoutTermination(600), [act if where == "model" else call("act")], tools=[act])
    run = asyncio.ensure_future(setup.run(mode))
    (outcome,) = await asyncio.gather(run, return_exceptions=True)
    assert isinstance(outcome, {"error": KeyError, "cancel": asyncio.CancelledError, "stop": Stopped}[ending])
    assert asyncio.all_tasks() == before and setup.handle.progress() is None
    assert [timer for timer in getattr(asyncio.get_running_loop(), "_scheduled", ()) if not timer.cancelled()] == []


async def test_leaving_iter_early_ends_the_run():
    setup = Setup(sw.TimeoutTermination(600), [call("ping")])
    with sw.RunHandle() as handle:
        async with setup.agent.iter("go") as run:
            await anext(run)
            assert handle.progress() is not None
    assert handle.progress() is None


def test_bad_arguments():
    async def later(stop):
        return None

    with pytest.raises(TypeError, match=r"policy must be a termination condition, got 'DONE'.*TextMention"):
        TerminationCapability("DONE")
    for value in (Invoice(total=0), later):
        with pytest.raises(TypeError, match=r"stopped_output must be a plain function, got .*lambda stop"):
            TerminationCapability(sw.MaxMessageTermination(1), stopped_output=value)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_without_the_framework_the_import_says_what_to_install():
    done = python("import sys; sys.modules['pydantic_ai'] = None; import stopwhen.integrations.pydantic_ai")
    assert "pip install 'pydantic-ai-slim" in done.stderr.splitlines()[-1]


def test_it_needs_no_autogen():
    done = python(
        "import sys; sys.modules.update(autogen_agentchat=None, autogen_core=None)\n"
        "import stopwhen as sw, pydantic_ai\n"
        "from stopwhen.integrations.pydantic_ai import TerminationCapability\n"
        "capability = TerminationCapability(sw.MaxMessageTermination(2))\n"
        "agent = pydantic_ai.Agent('test', tools=[lambda: 'pong'], capabilities=[capability])\n"
        "print(agent.run_sync('go').output)"
    )
    assert done.stdout.startswith(STOPPED), done.stderr
