"""Users' conditions that hang, raise, block or ask for checks do no harm to the run."""

import asyncio
import sqlite3
import threading
import time

import anyio
import pytest

import stopwhen as sw
from stopwhen.messages import ToolCallRequestEvent
from stopwhen.testing import replay
from support import eventually, needs, say, tool_use


class Stored(sw.TerminationCondition):
    """Its store answers `healthy` resets, and then hangs or raises."""

    def __init__(self, healthy, error=None, on_hang=lambda: None):
        left = iter(range(healthy))
        self.answers, self.error = lambda: next(left), error
        self.on_hang = lambda: on_hang()  # a copy of the condition would copy a method's owner

    def check(self, messages):
        return None

    async def reset(self):
        await asyncio.sleep(0)
        try:
            self.answers()
        except StopIteration:
            if self.error:
                raise self.error from None
            self.on_hang()
            await asyncio.Event().wait()


async def chat(policy):
    async with sw.Run(policy, "go") as run:
        while await run.may_continue():
            await run.add_response("hi")
    return run.last_stop.reason


@pytest.mark.parametrize("healthy", [0, 1], ids=["before", "after"])
@pytest.mark.parametrize("by", ["deadline", "button", "handle", "cancel"])
async def test_a_reset_that_hangs_outlasts_nothing(by, healthy, clock, recwarn):
    button, handle, deadline = sw.ExternalTermination(), sw.RunHandle(), sw.TimeoutTermination(0.01)
    hanging = asyncio.Event()
    policy = Stored(healthy, on_hang=hanging.set) | sw.MaxMessageTermination(2) | button | deadline
    with handle:
        run = asyncio.ensure_future(chat(policy))
    await hanging.wait()
    if by == "deadline":
        clock.now += 1
        deadline.check_again()  # its own alarm may have rung already, while the clock stood still
    {"deadline": int, "button": button.set, "handle": handle.stop, "cancel": run.cancel}[by]()
    await asyncio.wait([run])
    if by == "cancel":
        assert run.cancelled()
    else:
        assert run.result().startswith("Maximum" if healthy else ("Timeout", "External"))
        assert "reset() of Stored did not return" in str(recwarn.pop(sw.StopwhenWarning).message)


async def test_a_reset_that_hangs_between_firings_is_cut(held_clock):
    class Once(Stored):
        def check(self, messages):
            return "fired"

    with pytest.warns(sw.StopwhenWarning, match="did not return"):
        assert (await chat(Once(1, on_hang=held_clock.skip_an_hour).times(2) | sw.TimeoutTermination(0.05))).startswith(
            "Timeout"
        )


async def test_a_reset_that_raises_after_the_run_costs_a_warning_and_the_others_still_reset():
    other = Stored(3)
    with pytest.warns(sw.StopwhenWarning, match=r"raised OSError\('down'\).*result is kept"):
        assert (await chat(Stored(1, OSError("down")) | other | sw.MaxMessageTermination(2))).startswith("Maximum")
    assert other.answers() == 2


async def test_a_reset_that_raises_before_the_run_is_its_error():
    with pytest.raises(OSError, match="down"), pytest.warns(sw.StopwhenWarning):
        await chat(Stored(0, OSError("down")) | sw.MaxMessageTermination(2))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
async def test_ctrl_c_stays_ctrl_c(error):
    async def leave(messages):
        raise error

    with pytest.raises(error):
        await chat(sw.FunctionalTermination(leave) | sw.FunctionalTermination(lambda messages: asyncio.sleep(0)))
    with pytest.raises(error):
        replay(sw.FunctionalTermination(leave), [say()])
    assert replay(sw.FunctionalTermination(lambda messages: asyncio.sleep(0, True)), [say()]).stopped


class ToolLimit(sw.TerminationCondition):
    """Fires when the second tool has had its time, which only the second request for a check can find."""

    mid_turn = True

    def __init__(self, delays):
        self.delays, self.due = delays, []

    def check(self, messages):
        for _ in (message for message in messages if isinstance(message, ToolCallRequestEvent)):
            delay = self.delays[len(self.due)]
            self.due.append(time.monotonic() + delay)
            self.check_again(after=delay)
        return "too slow" if len(self.due) == 2 and time.monotonic() >= self.due[1] else None


@pytest.mark.parametrize("delays", [(0.02, 0.02), (0.01, 0.05), (3600, 0.0004)])
async def test_no_request_for_a_check_is_dropped_or_early(delays):
    async with sw.Run(ToolLimit(delays)) as run:
        await run.add_messages(tool_use())
        await asyncio.sleep(0.005)
        await run.add_messages(tool_use())
        await run.call(asyncio.Event().wait)
    assert run.last_stop.reason == "too slow"


async def test_polling_does_not_multiply_with_the_messages():
    polls = []

    class Polling(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            polls.append(time.monotonic())
            self.check_again(after=0.03)

    async with sw.Run(Polling()) as run:
        for _ in range(20):
            await run.add_response("hi")
            await asyncio.sleep(0.0015)
        await asyncio.sleep(0.1)
        known = len(polls)
        await eventually(lambda: len(polls) >= known + 8)
    assert polls[-1] - polls[-5] >= 4 * 0.03, "one chain is left, and no timer is ever early"


async def test_check_again_on_the_original_reaches_the_copy_that_runs():
    flag = threading.Event()

    class Flagged(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            return "flagged" if flag.is_set() else None

    condition = Flagged()
    async with sw.Run(condition | sw.MaxMessageTermination(9)) as run:
        flag.set()
        await asyncio.to_thread(condition.check_again)
        await run.call(asyncio.Event().wait)
    assert condition in run.last_stop


async def test_a_handle_may_be_entered_twice():
    handle = sw.RunHandle()
    with handle:
        with handle:
            assert (await chat(sw.MaxMessageTermination(2))) == handle.last_stop.reason
        handle.stop()
        assert await chat(sw.MaxMessageTermination(9)) == "External termination requested"


@needs("autogen_agentchat")
async def test_autogens_button_stops_every_run_in_progress_or_else_the_next():
    from autogen_agentchat.conditions import ExternalTermination

    button = ExternalTermination()
    policy = sw.MaxMessageTermination(9) | button
    async with sw.Run(policy, "go") as first, sw.Run(policy, "go") as second:
        button.set()
        await first.add_response("hi")
        await second.add_response("hi")
    assert button in first.last_stop and button in second.last_stop
    assert (await chat(policy)).startswith("Maximum")
    button.set()
    assert await chat(policy) == "External termination requested"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_reset_with_a_timeout_may_be_awaited_in_another_task(backend):
    log = []

    class Store:
        async def reset(self):
            log.append("began")
            with anyio.fail_after(30):
                await anyio.sleep(0.001)
            log.append("ended")

    class Parent(sw.MaxMessageTermination):
        async def reset(self):
            await Store().reset()

    class Child(Parent):
        async def reset(self):
            with anyio.fail_after(30):
                await super().reset()
            log.append("child")

    async def wait_for(pending):
        await pending

    async def main(pending):
        async with anyio.create_task_group() as group:
            group.start_soon(wait_for, pending or Child(1).reset())

    anyio.run(main, None, backend=backend)
    anyio.run(main, Child(1).reset(), backend=backend)
    assert log == ["began", "ended", "child"] * 2


def test_a_replay_keeps_one_loop_for_a_conditions_client():
    loops = set()

    async def judge(messages):
        loops.add(asyncio.get_running_loop())

    for _ in range(3):
        replay(sw.FunctionalTermination(judge), [say()])
    (loop,) = loops
    assert not loop.is_closed()


@pytest.fixture
def invoke():
    from langchain.agents import create_agent
    from langchain_core.language_models import FakeListChatModel

    from stopwhen.integrations.langchain import TerminationMiddleware

    def run(policy):
        agent = create_agent(FakeListChatModel(responses=["hi"]), middleware=[TerminationMiddleware(policy)])
        with sw.RunHandle() as handle:
            agent.invoke({"messages": "go"})
        return handle.last_stop

    return run


@needs("langchain")
class TestInASynchronousRun:
    def test_plain_code_runs_in_the_callers_thread_beside_async_code(self, invoke):
        database = sqlite3.connect(":memory:")

        class Audited(sw.TerminationCondition):
            def check(self, messages):
                return "audited" if database.execute("select 1").fetchone() else None

            def reset(self):
                asyncio.run(asyncio.sleep(0, database.execute("select 1")))

        plain = sw.FunctionalTermination(lambda messages: database.execute("select 0").fetchone()[0])
        waits = sw.FunctionalTermination(lambda messages: asyncio.sleep(0.001))
        assert invoke(plain | waits | Audited().times(2) | Stored(2)).reason == "audited (2 times)"
        database.close()

    def test_a_condition_may_make_a_synchronous_run_of_its_own(self, invoke):
        async def inner(messages):
            await asyncio.sleep(0)
            return True

        async def outer(messages):
            return invoke(sw.FunctionalTermination(inner))

        assert invoke(sw.FunctionalTermination(outer))

    def test_a_deadline_ends_a_check_that_hangs(self, invoke):
        hangs = sw.FunctionalTermination(lambda messages: asyncio.Event().wait())
        assert invoke(hangs | sw.TimeoutTermination(0.02)).reason.startswith("Timeout")

    @pytest.mark.parametrize("healthy", [0, 1])
    def test_a_deadline_ends_a_reset_that_hangs(self, invoke, healthy, held_clock):
        stored = Stored(healthy, on_hang=held_clock.skip_an_hour)
        with pytest.warns(sw.StopwhenWarning, match="did not return"):
            assert invoke(stored | sw.MaxMessageTermination(1) | sw.TimeoutTermination(0.02))


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    "place", [lambda own: own, lambda own: own | sw.MaxMessageTermination(9)], ids=["root", "inside"]
)
async def test_a_composite_that_overrides_only_reset_keeps_its_deadline(place, waits):
    log = []

    class Logged(sw.TerminationCondition):
        def check(self, messages):
            return None

        def reset(self):
            log.append("child")

    class Quick(sw.OrTerminationCondition):
        async def reset(self):
            await super().reset()
            log.append("own")

    class Slow(Quick):
        async def reset(self):
            await asyncio.sleep(0)
            await super().reset()

    own = (Slow if waits else Quick)(Logged(), sw.TimeoutTermination(0.01))
    async with sw.Run(place(own)) as run:
        await run.call(asyncio.Event().wait)
    assert own in run.last_stop and log == ["child", "own"] * 2, "once for the run's copy, and once after the run"
