"""A block's `wrap_up`, `nudge` and `notify`, over plain SDK code."""

import asyncio
import contextlib
import json

import pytest

import stopwhen as sw
from support import eventually, needs
from support.sdks import EVERY_WAY, REQUIRED, connected
from support.server import Reply, Server, call, essay, until_told

pytestmark = needs(*REQUIRED, "genai_prices")
UNSIGNED = [way for way in EVERY_WAY if way[0] != "anthropic on bedrock"]
FORBIDDING = [way for way in UNSIGNED if way[0] != "bedrock"]
LAST, NOTE = "Answer now.", "Try another way."
SEARCH = call("search", query="rain")


def after(calls):
    return sw.MaxMessageTermination(calls)


@contextlib.asynccontextmanager
async def block(policy, *script, name="chat", mode="async", resume=None, **options):
    with Server.metered(*script or [until_told(SEARCH)]) as server:
        async with connected(name, mode, server, **options) as sdk:
            sdk.server = server
            async with sw.stop_when(policy, resume=resume) as sdk.handle:
                yield sdk


def carrying(server, text):
    return [request.number for request in server.served if text in request]


@pytest.mark.parametrize(("name", "mode"), FORBIDDING)
async def test_the_last_call_has_the_instruction_and_no_tools(name, mode):
    async with block((limit := after(3)).wrap_up(LAST), name=name, mode=mode) as sdk:
        assert (await sdk.work("Go")).text == "The answer"
        with pytest.raises(sw.Interrupted):
            await sdk.ask("More")
    assert (sdk.server.calls, carrying(sdk.server, LAST)) == (4, [3])
    assert sdk.handle.last_stop.wrapped_up and limit in sdk.handle.last_stop


@pytest.mark.parametrize(("name", "why"), [("bedrock", "no way to forbid tools"), ("anthropic on bedrock", "signed")])
async def test_where_tools_cannot_be_forbidden_it_is_a_plain_stop_with_a_warning(name, why):
    with pytest.warns(sw.StopwhenWarning, match=why), pytest.raises(sw.Interrupted) as stopped:
        async with block(after(2).wrap_up(), name=name, mode="sync") as sdk:
            await sdk.work("Go")
    assert sdk.server.calls == 2 and not stopped.value.last_stop.wrapped_up


async def test_code_that_has_its_answer_makes_no_extra_call():
    async with block(after(2).wrap_up(), SEARCH, "Done") as sdk:
        await sdk.work("Go")
    assert sdk.server.calls == 2 and sdk.handle.last_stop.wrapped_up is False


async def test_a_block_that_starts_fired_makes_no_call():
    budget = sw.Budget(10)
    await budget.charge(tokens=10)
    async with block(after(1).wrap_up()) as sdk:
        await sdk.work("Go")
    for policy, resume in ((sw.BudgetTermination(budget), None), (after(0), None), (after(1), sdk.handle.save_state())):
        with pytest.raises(sw.Interrupted):
            async with block(policy.wrap_up(), resume=resume) as again:
                await again.work("Go")
        assert not again.server.requests and not again.handle.last_stop.wrapped_up


async def test_a_plain_stop_at_the_same_time_wins():
    with pytest.raises(sw.Interrupted):
        async with block(after(2).wrap_up() | after(2)) as sdk:
            await sdk.work("Go")
    assert sdk.server.calls == 2 and not sdk.handle.last_stop.wrapped_up


@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_a_plain_stop_during_the_last_call_cuts_it(mode):
    button = sw.ExternalTermination()
    with pytest.raises(sw.Interrupted, match="External"):
        async with block(after(1).wrap_up() | button, SEARCH, Reply("Never", hang_after=0), mode=mode) as sdk:
            working = asyncio.ensure_future(sdk.work("Go"))
            await eventually(sdk.server.hanging.is_set)
            button.set()
            await working
    assert button in sdk.handle.last_stop and not sdk.handle.last_stop.wrapped_up


async def test_under_and_it_wraps_up_when_both_have_fired():
    async with block(after(1).wrap_up(LAST) & after(3)) as sdk:
        await sdk.work("Go")
    assert carrying(sdk.server, LAST) == [3] and sdk.handle.last_stop.wrapped_up


async def test_a_last_call_is_retried_as_one_and_its_failure_leaves_an_ordinary_stop():
    async with block(
        after(1).wrap_up(LAST), lambda r: 500 if len(sdk.server.requests) == 2 else until_told(SEARCH)(r)
    ) as sdk:
        assert (await sdk.work("Go")).text == "The answer"
    with pytest.raises(sw.Interrupted, match="Maximum number") as stopped:
        async with block(after(1).wrap_up(), SEARCH, 500) as sdk:
            await sdk.work("Go")
    assert stopped.value.__cause__.status_code == 500 and not sdk.handle.last_stop.wrapped_up


async def test_a_model_that_calls_a_tool_all_the_same_gets_no_second_chance():
    with pytest.raises(sw.Interrupted):
        async with block(after(1).wrap_up(), SEARCH) as sdk:
            await sdk.work("Go")
    assert sdk.server.calls == 2 and not sdk.handle.last_stop.wrapped_up


@pytest.mark.parametrize(("name", "mode"), [way for way in FORBIDDING if "stream" not in way[1]])
async def test_at_a_deadline_a_call_that_hangs_is_sent_again_as_the_last(name, mode):
    button, script = sw.ExternalTermination(), until_told(Reply("Never", hang_after=0))
    async with block(button.wrap_up(LAST), script, name=name, mode=mode) as sdk:
        working = asyncio.ensure_future(sdk.work("Go"))
        await eventually(sdk.server.hanging.is_set)
        button.set()
        assert (await working).text == "The answer"
    assert carrying(sdk.server, LAST) == [1] and sdk.handle.last_stop.wrapped_up and sdk.handle.usage.calls == 2


@pytest.mark.parametrize("mode", ["sync", "async stream"])
async def test_the_last_call_is_cut_when_its_grace_is_over(mode):
    policy = sw.TimeoutTermination(0.05).wrap_up(grace=0.05)
    with pytest.raises(sw.Interrupted, match=r"Timeout of 0\.05"):
        async with block(policy, Reply("Never", hang_after=0), mode=mode) as sdk:
            await sdk.work("Go")
    assert not sdk.handle.last_stop.wrapped_up


@pytest.mark.parametrize("name", ["chat", "responses", "anthropic", "gemini"])
@pytest.mark.parametrize(("cap", "result"), [(1500, 5), (4000, 5), (4000, 300), (30_000, 5), (30_000, 300)])
async def test_under_a_hard_cap_it_starts_early_enough_for_a_whole_answer(name, cap, result):
    policy = sw.TokenUsageTermination(cap, hard=True).wrap_up()
    async with block(policy, until_told(SEARCH, answer := essay(min(900, cap // 20))), name=name) as sdk:
        assert (await sdk.work("Go", lambda _: f"{essay(result)} {sdk.server.calls}", most=200)).text == answer
    assert sdk.server.tokens <= cap and sdk.handle.last_stop.wrapped_up
    assert cap < 30_000 or sdk.server.tokens > 0.8 * cap


async def test_every_run_on_a_hard_budget_gets_its_answer():
    policy = sw.BudgetTermination(sw.Budget(max_usd=0.2), hard=True).wrap_up()

    async def run(sdk):
        async with sw.stop_when(policy):
            return (await sdk.work("Go", lambda _: str(essay(50)), most=200)).text

    with Server.metered(until_told(SEARCH, essay(100))) as server:
        async with connected("chat", "async", server) as sdk:
            assert await asyncio.gather(*(run(sdk) for _ in range(5))) == [essay(100)] * 5
    assert 2.5 * server.input_tokens + 10 * server.output_tokens <= 200_000


async def test_a_result_too_large_for_any_last_call_leaves_an_ordinary_stop():
    with pytest.raises(sw.Interrupted, match="would not fit"):
        async with block(sw.TokenUsageTermination(3000, hard=True).wrap_up()) as sdk:
            await sdk.work("Go", lambda _: str(essay(5000)))
    assert sdk.server.calls == 1 and not sdk.handle.last_stop.wrapped_up


@pytest.mark.parametrize(("name", "mode"), UNSIGNED)
@pytest.mark.parametrize(("repeat", "carried"), [(False, [0, 0, 1, 1, 1, 1]), (True, [0, 0, 1, 1, 2, 2])])
async def test_a_nudge_stays_where_it_was_put(name, mode, repeat, carried):
    async with block(after(2).nudge(NOTE, repeat=repeat), *[SEARCH] * 5, "Done", name=name, mode=mode) as sdk:
        assert (await sdk.work("Go")).text == "Done"
    assert [request.raw.decode().count(NOTE) for request in sdk.server.served] == carried
    assert sdk.handle.last_stop is None


async def test_a_nudge_is_no_progress_to_a_loop():
    with pytest.raises(sw.Interrupted, match="Loop detected"):
        async with block(sw.LoopTermination().nudge(NOTE) | sw.LoopTermination(6), SEARCH) as sdk:
            await sdk.work("Go")
    assert (carrying(sdk.server, NOTE), sdk.server.calls) == ([4, 5, 6], 7)


@pytest.mark.parametrize("is_async", [False, True])
async def test_notify_has_been_called_when_the_block_ends(is_async):
    heard = []

    async def hear(stop):
        await asyncio.sleep(0.01)
        heard.append(stop)

    async with block(sw.TokenUsageTermination(1).notify(hear if is_async else heard.append), "Fine") as sdk:
        await sdk.ask("One")
        await sdk.ask("Two")
    assert [stop.source for stop in heard] == ["TokenUsageTermination"] and sdk.handle.last_stop is None


async def test_what_has_acted_and_what_is_due_survive_a_saved_state():
    heard, budget, saved, notes = [], sw.Budget(1), None, []
    policy = sw.BudgetTermination(budget).notify(heard.append) | after(2).nudge(NOTE) | after(4).wrap_up(LAST)
    for _ in range(3):
        async with block(policy, "Fine", resume=saved) as sdk:
            for _ in range(1 + (len(notes) == 2) * 2):
                await sdk.ask("Hello")
        saved = json.loads(json.dumps(sdk.handle.save_state()))
        notes.append((carrying(sdk.server, NOTE), carrying(sdk.server, LAST)))
    assert (len(heard), notes) == (1, [([], []), ([], []), ([0, 1], [2])])


async def test_runs_that_fit_a_shared_budget_with_ease_are_not_wrapped_up():
    budget = sw.Budget(100_000)

    async def one():
        async with block(sw.BudgetTermination(budget, hard=True).wrap_up(LAST), SEARCH, SEARCH, "Done") as sdk:
            return (await sdk.work("Go", lambda _: asyncio.sleep(0.2, "found"))).text, carrying(sdk.server, LAST)

    assert await asyncio.gather(*(one() for _ in range(20))) == [("Done", [])] * 20


async def test_a_tools_own_call_takes_neither_the_note_nor_the_last_call():
    async def summarise(_):
        try:
            await sdk.client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Sum up."}])
        except sw.Interrupted:
            return "refused"
        return "found"

    def script(request):
        return "A summary" if "Sum up." in request else until_told(SEARCH)(request)

    async with block(after(1).nudge(NOTE) | sw.TokenUsageTermination(1000).wrap_up(LAST), script) as sdk:
        assert (await sdk.work("Go", summarise)).text == "The answer"
    helpers, steered = carrying(sdk.server, "Sum up."), carrying(sdk.server, NOTE)
    assert (
        helpers
        and steered[-1:] == carrying(sdk.server, LAST)
        and not {*helpers} & {*steered}
        and sdk.handle.last_stop.wrapped_up
    )


@pytest.mark.parametrize("chosen", ["report", "search"])
async def test_a_request_that_must_call_a_tool_keeps_them_and_is_answered_only_if_no_call_follows(chosen):
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("search", "report")]
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Go"}], "tool_choice": "required"}
    with contextlib.suppress(sw.Interrupted):
        async with block(after(1).wrap_up(LAST), SEARCH, call(chosen)) as sdk:
            for _ in range(5):
                reply = await sdk.client.chat.completions.create(**request, tools=tools)
                if reply.choices[0].message.tool_calls[0].function.name == "report":
                    break
    assert carrying(sdk.server, LAST) == [1] and sdk.server.served[-1].body["tool_choice"] == "required"
    assert sdk.handle.last_stop.wrapped_up is (chosen == "report")
