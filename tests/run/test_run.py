import asyncio
import gc

import anyio
import pytest

import stopwhen as sw
from stopwhen._run._driven import DrivenRun
from stopwhen.messages import FunctionCall, RequestUsage, StopMessage
from support import say
from support.custom import STYLES

CALL = FunctionCall("1", "{}", "search")


async def test_what_each_kind_of_response_counts_as():
    batches = []
    async with sw.Run(sw.FunctionalTermination(lambda batch: batches.append([m.type for m in batch])), "go") as run:
        await run.add_response("hi", thought="hmm")
        for options in ({}, {"text": "Looking."}, {"handoff_to": "billing"}):
            await run.add_response(tool_calls=[CALL], **options)
            await run.add_tool_result("1", "found")
        await run.add_tool_result("from an earlier run", "found", name="search")
        await run.add_messages([say()])
        await run.add_response(tool_calls=[CALL])
    tools = ["ToolCallRequestEvent", "ToolCallExecutionEvent"]
    assert batches == [
        ["TextMessage"],
        ["ThoughtEvent", "TextMessage"],
        [*tools, "ToolCallSummaryMessage"],
        [*tools, "TextMessage"],
        [*tools, "HandoffMessage"],
        ["ToolCallExecutionEvent", "TextMessage"],
        ["ToolCallRequestEvent", "ToolCallSummaryMessage"],
    ]


async def test_a_cut_call_cleans_up_and_ends_the_block_quietly(held_clock):
    cleaned = []

    async def hang():
        try:
            held_clock.skip_an_hour()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async with sw.Run(sw.TimeoutTermination(0.005)) as run:
        await run.call(hang)
    assert run.stopped and cleaned
    with pytest.raises(RuntimeError, match="not going on"):
        await run.may_continue()


async def test_an_error_at_an_alarm_reaches_the_call():
    class Faulty(sw.TerminationCondition):
        mid_turn, checks = True, 0

        def check(self, messages):
            self.checks += 1
            self.check_again()
            if self.checks == 2:
                raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        async with sw.Run(Faulty()) as run:
            await run.call(asyncio.sleep, 3600)


async def test_a_run_that_was_dropped_stops_polling():
    checks = []

    class Polling(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            checks.append(True)
            self.check_again(0.001)

    await sw.Run(Polling()).__aenter__()
    gc.collect()
    await asyncio.sleep(0.02)
    assert len(checks) == 1


async def test_a_response_without_usage_warns():
    with pytest.warns(sw.StopwhenWarning, match="no token usage") as caught:
        policy = sw.TokenUsageTermination(10)
        for _ in range(2):
            async with sw.Run(policy) as run:
                await run.add_response("hi")
    assert len(caught) == 1


async def test_a_handle_keeps_the_outer_runs_record():
    with sw.RunHandle() as handle:
        async with sw.Run(sw.TokenUsageTermination(10)) as outer:
            async with sw.Run(sw.MaxMessageTermination(1), "go") as inner:
                assert inner.stopped and handle.last_stop is None
            await outer.add_response("hi", usage=RequestUsage(5, 5))
    assert handle.last_stop is outer.last_stop and handle.progress() is None


@pytest.mark.parametrize("style", STYLES)
def test_from_synchronous_code(style):
    run = DrivenRun(style() | sw.TimeoutTermination(60), blocking=True)
    run.wait(run.start())
    assert run.wait(run.may_continue())
    run.wait(run.add_response("stop", call=None))
    assert not run.wait(run.may_continue())
    run.wait(run.close())


def test_on_trio_the_error_says_what_to_do():
    with pytest.raises(RuntimeError, match="needs asyncio"):
        anyio.run(sw.Run(sw.ExternalTermination()).__aenter__, backend="trio")


async def test_after_this_turn_means_now_between_turns():
    for by_handle in (True, False):
        button = sw.ExternalTermination()
        with sw.RunHandle() as handle:
            async with sw.Run(button, "go") as run:
                (handle.stop if by_handle else button.set)(after_turn=True)
                assert not await run.may_continue()


async def test_handoffs_and_stop_messages():
    async with sw.Run(sw.HandoffTermination("billing") & sw.StopMessageTermination()) as run:
        await run.add_response(handoff_to="billing")
        await run.add_messages([StopMessage(content="enough", source="billing")])
    assert run.last_stop.reason == "Handoff to billing from assistant detected., Stop message received"


@pytest.mark.parametrize("arguments", [{"tool_calls": [{"id": "1"}]}, {"usage": {"prompt_tokens": 1}}])
async def test_a_providers_own_types_are_refused_at_the_call(arguments):
    async with sw.Run(sw.ExternalTermination()) as run:
        with pytest.raises(TypeError, match=f"{next(iter(arguments))} must be"):
            await run.add_response("hi", **arguments)
