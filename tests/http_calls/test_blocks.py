"""What a `stop_when` block promises, whatever the API."""

import asyncio
import contextvars
import gc
import pickle
import runpy
import sqlite3
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, suppress

import pytest

import stopwhen as sw
from stopwhen._run._span import current
from stopwhen.messages import RequestUsage
from support import eventually, needs
from support.sdks import Chat, connected
from support.server import Reply, Server, call

pytestmark = needs("openai")


@pytest.fixture
def server():
    with Server(lambda request: Reply("Slow.", hang_after=0) if "Hang" in request else "Fine.") as running:
        yield running


@pytest.fixture
def ask(server):
    sdk = Chat(server)
    with sdk.client:
        yield lambda text="Hi": sdk.ask_sync(text).text


@pytest.fixture
async def ask_async(server):
    async with connected("chat", "async", server) as sdk:
        yield lambda text="Hi": sdk.ask(text)


def until_stopped(ask):
    with pytest.raises(sw.Interrupted) as caught:
        for _ in range(20):
            ask()
    return caught.value


class Awaited(sw.TerminationCondition):
    """Fires at its third reply, and notes the loops that it ran on."""

    def __init__(self, note=lambda loop: None):
        self.note, self.replies = note, 0

    async def check(self, messages):
        await asyncio.sleep(0)
        self.note(asyncio.get_running_loop())
        self.replies += len(messages)
        return "third" if self.replies == 3 else None

    def reset(self):
        self.replies = 0


def test_the_handle_is_readable_before_during_and_after_and_the_policy_is_a_copy(ask):
    policy = sw.TokenUsageTermination(1000)
    handle = sw.stop_when(policy)
    assert isinstance(handle, sw.RunHandle) and handle.progress() is None and handle.usage.calls == 0
    with handle as entered:
        ask()
        assert entered is handle and handle.progress().used == handle.usage.total_tokens == 100
        ask()
    ask()
    assert (handle.progress().used, policy.progress().used, handle.last_stop) == (200, 0, None)
    assert (handle.usage.calls, handle.usage.input_tokens, handle.usage.output_tokens) == (2, 120, 80)
    with pytest.raises(RuntimeError, match="one block"), handle:
        pass


def test_a_bad_policy_is_refused_at_once():
    with pytest.raises(TypeError, match=r"policy must be .* got 0.5"):
        sw.stop_when(0.5)


@needs("genai_prices")
def test_dollars_need_no_limit_and_use_the_policys_own_prices(ask, server):
    with sw.stop_when(sw.MaxMessageTermination(9)) as listed:
        ask()
        with sw.stop_when(sw.CostTermination(5, prices={"gpt-4o": (1000, 2000)})) as own:
            ask()
    assert (listed.usage.usd, own.usage.usd) == (pytest.approx(2 * (60 * 2.5 + 40 * 10) / 1e6), pytest.approx(0.14))


def test_a_model_without_a_price_stops_only_a_limit_in_dollars_and_its_reply_is_kept(ask, server):
    server.script, replies = [Reply("Paid for.", model="unheard-of")], []
    with pytest.raises(ValueError, match=r"No price .* 'unheard-of'"):
        with sw.stop_when(sw.CostTermination(1, prices={"another": (1, 1)})):
            replies += [ask()]
            ask()
    with sw.stop_when(sw.TokenUsageTermination(1000)) as handle:
        ask(), ask()
    assert (handle.usage.calls, handle.usage.usd) == (2, None)
    assert replies == ["Paid for."] and server.calls == 3


def test_a_block_that_starts_fired_sends_nothing(ask, server):
    budget = sw.Budget(100)
    with sw.stop_when(sw.BudgetTermination(budget)):
        ask()
    for policy in (sw.BudgetTermination(budget), sw.MaxMessageTermination(0), sw.TimeoutTermination(0)):
        with pytest.raises(sw.Interrupted), sw.stop_when(policy):
            ask()
    assert len(server.requests) == 1


def test_catching_the_refusal_ends_the_block_normally_and_later_calls_stay_refused(ask, server):
    with sw.stop_when(sw.MaxMessageTermination(2)) as handle:
        first, second = until_stopped(ask), until_stopped(ask)
    assert first.last_stop is second.last_stop is handle.last_stop and len(server.requests) == 2
    assert getattr(first, "text", str(first)) == handle.last_stop.reason  # as litellm reads an error
    copy = pickle.loads(pickle.dumps(first))
    assert type(copy) is sw.Interrupted and copy.last_stop.reason == str(copy) == handle.last_stop.reason
    assert ask() == "Fine."


def handlers():
    import json

    import openai

    def bug(error):
        raise KeyError("a bug")

    def translated(error):
        raise RuntimeError(f"Stopped: {error}") from error

    def librarys_class(error):
        raise openai.OpenAIError(str(error)) from error

    def library_fails(error):
        openai.OpenAI(api_key="none", base_url="http://127.0.0.1:9").files.retrieve("")

    return [bug, translated, librarys_class, library_fails, lambda error: json.loads(str(error))]


@pytest.mark.parametrize("index", range(5))
def test_a_users_own_error_while_handling_ours_passes_unchanged(ask, index):
    with pytest.raises(Exception) as caught, sw.stop_when(sw.MaxMessageTermination(0)):
        try:
            ask()
        except sw.Interrupted as error:
            handlers()[index](error)
    assert not isinstance(caught.value, sw.Interrupted) and isinstance(caught.value.__context__, Exception)


@pytest.mark.parametrize(("folder", "leaves_as"), [("site-packages", sw.Interrupted), ("editable", RuntimeError)])
def test_only_an_installed_librarys_wrapper_is_taken_off(ask, tmp_path, folder, leaves_as):
    (source := tmp_path / folder / "framework.py").parent.mkdir()
    source.write_text("def wrap(error):\n    raise RuntimeError('The model failed') from error\n")
    with pytest.raises(leaves_as), sw.stop_when(sw.MaxMessageTermination(0)):
        runpy.run_path(str(source))["wrap"](until_stopped(ask))


@pytest.mark.skipif(not hasattr(asyncio, "TaskGroup"), reason="needs Python 3.11")
@pytest.mark.parametrize("with_a_bug", [False, True])
async def test_a_group_of_refusals_is_one_unless_it_holds_another_error(ask_async, with_a_bug):
    async def bug():
        raise KeyError("a bug")

    with pytest.raises(Exception) as caught:
        async with sw.stop_when(sw.MaxMessageTermination(0)), asyncio.TaskGroup() as group:
            for work in (ask_async, ask_async, *[bug] * with_a_bug):
                group.create_task(work())
    assert isinstance(caught.value, sw.Interrupted) != with_a_bug


@pytest.mark.parametrize("is_closed", [False, True])
async def test_the_block_of_a_generator_that_is_left_lasts_until_that_is_closed(ask_async, server, is_closed):
    async def replies():
        async with sw.stop_when(sw.MaxMessageTermination(1)):
            yield await ask_async()

    async with aclosing(replies()) as stream:
        await anext(stream)
        if is_closed:
            await stream.aclose()
        with suppress(sw.Interrupted):
            await ask_async()
    assert len(server.requests) == 1 + is_closed


def test_blocks_nest_and_an_account_pays_once(ask, server):
    budget = sw.Budget(10**6)
    with sw.stop_when(sw.MaxMessageTermination(5) | sw.BudgetTermination(budget)) as outer:
        ask()
        with sw.stop_when(sw.MaxMessageTermination(2) | sw.BudgetTermination(budget)) as inner:
            assert until_stopped(ask).last_stop is inner.last_stop
        assert outer.last_stop is None
        with sw.stop_when(sw.MaxMessageTermination(9)) as late:
            assert until_stopped(ask).last_stop is outer.last_stop is late.last_stop
    assert (outer.usage.calls, inner.usage.calls, late.usage.calls) == (5, 2, 2)
    assert asyncio.run(budget.status()).tokens == server.tokens == 500


def test_an_outer_deadline_cuts_a_call_in_an_inner_block(ask):
    with pytest.raises(sw.Interrupted, match="Timeout"), sw.stop_when(sw.TimeoutTermination(0.1)):
        with sw.stop_when(sw.MaxMessageTermination(9)):
            ask("Hang")


async def test_concurrent_blocks_on_one_client_stay_apart(ask_async, server):
    async def request(cap):
        with suppress(sw.Interrupted):
            async with sw.stop_when(sw.MaxMessageTermination(cap) if cap else sw.TimeoutTermination(0.1)) as handle:
                while True:
                    await ask_async("Hi" if cap else "Hang")
        return handle.usage.calls

    assert (await asyncio.gather(*map(request, range(8))))[1:] == list(range(1, 8))


def test_threads_share_one_block_exactly(ask, server):
    with sw.stop_when(sw.TokenUsageTermination(10**6) | sw.MaxMessageTermination(1000)) as handle:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: ask(), range(80)))
    assert [child.used for child in handle.progress().children] == [server.tokens, 80] and handle.usage.calls == 80


def test_an_executor_gets_only_our_context_and_only_for_that_task(ask):
    theirs = contextvars.ContextVar("theirs", default="unset")
    theirs.set("set")
    with ThreadPoolExecutor(1) as pool:
        with sw.stop_when(sw.MaxMessageTermination(0)):
            assert pool.submit(theirs.get).result() == "unset"
            assert isinstance(pool.submit(ask).exception(), sw.Interrupted)
        assert pool.submit(ask).result() == "Fine."


def test_a_plain_block_holds_over_several_event_loops(server):
    async def once():
        async with connected("chat", "async", server) as sdk:
            await sdk.ask("Hi")

    with sw.stop_when(Awaited()):
        assert str(until_stopped(lambda: asyncio.run(once()))) == "third"
    assert server.calls == 3


async def test_asynchronous_conditions_run_on_the_blocks_loop_also_for_a_worker_thread(ask, ask_async):
    loops = set()
    with pytest.raises(sw.Interrupted, match="third"):
        async with sw.stop_when(Awaited(lambda loop: loops.add(loop))) as handle:
            await ask_async()
            while True:
                await asyncio.get_running_loop().run_in_executor(None, ask)
    assert loops == {asyncio.get_running_loop()} and handle.usage.calls == 3


def test_plain_conditions_run_in_the_callers_thread(ask):
    with closing(sqlite3.connect(":memory:")) as database:
        with sw.stop_when(sw.FunctionalTermination(lambda batch: database.execute("select 1").fetchone())) as handle:
            ask()
    assert handle.last_stop is not None


async def test_a_synchronous_call_on_the_loop_of_an_asynchronous_block_is_capped_and_cut(ask, server):
    async with sw.stop_when(sw.TokenUsageTermination(300)):
        until_stopped(ask)
    assert server.calls == 3
    with pytest.raises(sw.Interrupted, match="Timeout"):
        async with sw.stop_when(sw.TimeoutTermination(0.1)):
            ask("Hang")


@pytest.mark.parametrize("through_a_worker", [False, True])
async def test_if_that_keeps_a_condition_waiting_it_says_so_and_does_not_hang(ask, through_a_worker, monkeypatch):
    monkeypatch.setattr("stopwhen._run._stepping._SILENT_SECONDS", 0.1)
    with pytest.warns(sw.StopwhenWarning, match="Use plain `with`") as caught, ThreadPoolExecutor(1) as pool:
        async with sw.stop_when(Awaited() | sw.TokenUsageTermination(400)) as handle:
            until_stopped((lambda: pool.submit(ask).result()) if through_a_worker else ask)
    assert len(caught) == 1 and handle.usage.calls == 4


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_judges_own_calls_are_counted_and_not_judged(ask, ask_async, server, is_async):
    async def judge_async(batch):
        await ask_async("Judge")

    judge = sw.FunctionalTermination(judge_async if is_async else lambda batch: not ask("Judge"))
    with pytest.raises(sw.Interrupted, match="Token usage"):
        async with sw.stop_when(sw.TokenUsageTermination(500) | judge) as handle:
            while True:
                await ask_async()
    assert ["Judge" in request for request in server.served] == [False, True] * 3  # each paid reply is judged
    assert handle.usage.total_tokens == 600


def test_a_conditions_error_keeps_the_reply_refuses_the_next_call_and_leaves_the_block(ask, server):
    with pytest.raises(ZeroDivisionError), sw.stop_when(sw.FunctionalTermination(lambda batch: 1 / 0)):
        assert ask() == "Fine."
        assert until_stopped(ask).last_stop is None
    assert server.calls == 1


def test_a_custom_alarm_cuts_a_blocked_call(ask, server):
    class Watchdog(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            self.check_again(0.01)
            return "It hangs" if server.hanging.is_set() else None

    with pytest.raises(sw.Interrupted, match="It hangs"), sw.stop_when(Watchdog()):
        ask("Hang")


async def test_a_gentle_press_lets_the_call_in_flight_finish(server):
    server.drip = 0.01
    async with connected("chat", "async stream", server) as sdk, sw.stop_when(sw.MaxMessageTermination(9)) as handle:
        assert (await sdk.ask("Hi", lambda chunks: handle.stop(after_turn=True))).text == "Fine."
        with pytest.raises(sw.Interrupted, match="External"):
            await sdk.ask("Hi")


async def test_the_callers_own_cancellation_passes_and_the_call_is_estimated(ask_async, server):
    async def request():
        async with handle:
            await ask_async("Hang")

    handle = sw.stop_when(sw.TimeoutTermination(60))
    task = asyncio.ensure_future(request())
    await eventually(server.hanging.is_set)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert handle.last_stop is None and handle.usage.calls == 1 and handle.usage.estimated


@pytest.mark.parametrize("ending", ["finished", "fired", "refused", "cut"])
async def test_a_job_that_outlives_the_block_goes_on_unless_the_block_refused_or_cut_calls(ask_async, ending):
    async def job():
        await over.wait()
        await ask_async()

    over = asyncio.Event()
    async with sw.stop_when(sw.MaxMessageTermination(9 if ending in ("finished", "cut") else 1)) as handle:
        task = asyncio.ensure_future(job())
        await ask_async()
        if ending == "cut":
            handle.stop()
            await eventually(lambda: handle.last_stop)
        elif ending == "refused":
            with suppress(sw.Interrupted):
                await ask_async()
    over.set()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    assert isinstance(outcome, sw.Interrupted) == (ending in ("refused", "cut")) and handle.usage.calls == 1


async def test_a_stream_that_outlives_the_block_is_charged_an_estimate_and_later_the_rest(server):
    budget = sw.Budget(10**6)
    async with connected("chat", "async stream", server) as sdk:
        async with sw.stop_when(sw.BudgetTermination(budget)) as handle:
            stream = await sdk.send(sdk.opened("Hi"))
        assert handle.usage.estimated and (await budget.status()).tokens == handle.usage.total_tokens > 0
        assert sdk.read([chunk async for chunk in stream]).text == "Fine."
    assert (handle.usage.total_tokens, handle.usage.estimated, (await budget.status()).tokens) == (100, False, 100)


def test_a_generator_that_leaves_its_context_says_so_and_leaves_no_block_behind(ask):
    def steps():
        with sw.stop_when(sw.MaxMessageTermination(9)):
            ask()
            yield

    moving = steps()
    with pytest.warns(sw.StopwhenWarning, match=r"another context.*@stop_when\(policy\)"):
        for _ in range(2):
            contextvars.copy_context().run(next, moving, None)
    first, second = steps(), steps()
    with pytest.warns(sw.StopwhenWarning, match="another context"):
        for generator in (first, second, first, second):
            next(generator, None)
    assert current.get() is None


def test_a_dropped_stream_is_charged_when_it_is_collected(server):
    sdk = Chat(server, "sync stream")
    with sdk.client, sw.stop_when(sw.TokenUsageTermination(5)):
        next(sdk.send(sdk.opened("Hi")))
        gc.collect()
        with pytest.raises(sw.Interrupted, match="Token"):
            sdk.ask_sync("Hi")


def test_an_sdks_retries_cost_only_what_was_served(ask, server):
    server.script = [lambda request: 500 if len(server.requests) < 3 else "Fine."]
    with sw.stop_when(sw.MaxMessageTermination(1)) as handle:
        ask()
    assert (len(server.requests), handle.usage.calls, handle.usage.total_tokens) == (3, 1, 100)


def test_a_forced_tool_is_a_typed_answer_and_other_unanswered_calls_are_judged_at_the_end(server):
    import openai

    server.script = [call("review", verdict="APPROVE")]
    tools = [{"type": "function", "function": {"name": "review"}}]
    options = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    with openai.OpenAI(base_url=server.url, api_key="none") as client:
        with sw.stop_when(sw.KeywordTermination("APPROVE")) as handle:
            client.chat.completions.create(**options, tool_choice="required")
            assert handle.last_stop is not None
        with sw.stop_when(sw.TextMentionTermination("APPROVE")) as handle:
            client.chat.completions.create(**options)
            assert handle.last_stop is None
        assert handle.last_stop is not None


def test_the_same_reply_to_different_prompts_is_no_loop_and_to_the_same_prompt_is(ask, server):
    server.script = ["The sentiment of this review is positive."]
    with sw.stop_when(sw.LoopTermination()):
        for number in range(12):
            ask(f"Classify review {number}")
        assert "Loop" in str(until_stopped(ask))


async def test_a_loop_of_the_users_own_and_the_wire_count_a_call_once(ask_async, server):
    budget = sw.Budget(10**6)
    async with sw.stop_when(sw.BudgetTermination(budget) | sw.MaxMessageTermination(3)) as handle:
        async with sw.Run(sw.BudgetTermination(budget), "Go") as run:
            while await run.may_continue():
                await run.add_response((await run.call(ask_async)).text, usage=RequestUsage(60, 40))
    assert run.last_stop is handle.last_stop and handle.usage.calls == server.calls == 3
    assert (await budget.status()).tokens == 300


async def test_a_run_around_a_block_counts_its_calls_and_ends_them(ask_async, server):
    async with sw.Run(sw.TokenUsageTermination(300)) as run, sw.stop_when(sw.MaxMessageTermination(9)) as handle:
        while True:
            await ask_async()
    assert handle.last_stop is run.last_stop is not None and server.calls == 3


def test_a_block_keeps_no_call_and_is_freed(ask):
    with sw.stop_when(sw.TokenUsageTermination(600) | sw.LoopTermination()) as handle:
        for number in range(3):
            ask(f"Question {number}")
        gc.collect()
        assert not [
            found
            for found in gc.get_objects()
            if type(found).__name__ == "OpenAIChat" and "Question 1" in str(found.request)
        ]
    freed, handle = weakref.ref(handle), None
    gc.collect()
    assert freed() is None
