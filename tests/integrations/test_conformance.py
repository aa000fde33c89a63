"""The promises that every integration keeps, on the real frameworks."""

import asyncio
import re
import time
from pathlib import Path

import pytest

import stopwhen as sw
from stopwhen.messages import BaseChatMessage, ToolCallExecutionEvent, ToolCallRequestEvent, text_of
from support import AUTOGEN, AUTOGEN_07, eventually
from support.drivers import MODEL_NAME, Call, Model, Reply, installed

CASES = [
    pytest.param((driver, mode), id=f"{driver.__name__}-{mode}") for driver in installed() for mode in driver.modes
]
PRESSED = "External termination requested"
PRICES = {MODEL_NAME: (1000, 1000)}  # $0.10 a call


def ping() -> str:
    """Answer at once."""
    return "pong"


def fail() -> str:
    """Raise."""
    raise OSError("down")


class Agent:
    def __init__(self, case, policy, *steps, tools=()):
        kind, self.mode = case
        self.model = Model(*steps)
        self.driver = kind(policy, self.model, [ping, fail, *tools])

    async def run(self, task="go", after=None, handle=None):
        """Gives the outcome and the run's own stop record."""
        with handle or sw.RunHandle() as entered:
            outcome = await self.driver.run(task, self.mode, after)
        assert not outcome.unanswered
        return outcome, entered.last_stop

    @property
    def calls(self):
        return len(self.model.requests)


@pytest.fixture(params=CASES)
def case(request):
    return request.param


class SecondPong(sw.TerminationCondition):
    def __init__(self):
        self.pongs = []

    async def check(self, messages):
        await asyncio.sleep(0)
        self.pongs += [message for message in messages if isinstance(message, ToolCallExecutionEvent)]
        return "second pong" if len(self.pongs) == 2 else None

    def reset(self):
        self.pongs.clear()


#: A row of the support table: the condition, the model's script, and the calls that it allows.
CONDITIONS = {
    "MaxMessageTermination": (lambda: sw.MaxMessageTermination(4), [Call("ping")], 3),
    "TextMentionTermination": (lambda: sw.TextMentionTermination("OK"), [Call("ping"), Reply("OK", [Call("ping")])], 2),
    "KeywordTermination": (lambda: sw.KeywordTermination("APPROVE"), [Call("ping"), "Fine. APPROVE"], 2),
    "ConsensusTermination": (lambda: sw.ConsensusTermination("OK", "assistant"), [Call("ping"), "Fine. OK"], 2),
    "RegexTermination": (lambda: sw.RegexTermination(r"p.ng"), [Call("ping")], 1),
    "TextMessageTermination": (lambda: sw.TextMessageTermination("assistant"), [Call("ping"), "end"], 2),
    "SourceMatchTermination": (lambda: sw.SourceMatchTermination("assistant"), [Call("ping")], 1),
    "TokenUsageTermination": (lambda: sw.TokenUsageTermination(200), [Call("ping")], 2),
    "CostTermination": (lambda: sw.CostTermination(0.30, MODEL_NAME, prices=PRICES), [Call("ping")], 3),
    "FunctionCallTermination": (
        lambda: sw.FunctionCallTermination("ping", successful_only=True),
        [Call("fail"), Call("ping")],
        2,
    ),
    "MaxToolCallTermination": (lambda: sw.MaxToolCallTermination(4), [Reply(calls=[Call("ping"), Call("ping")])], 2),
    "ToolErrorTermination": (lambda: sw.ToolErrorTermination(2), [Call("fail"), Call("ping"), Call("fail")], 4),
    "LoopTermination": (sw.LoopTermination, [Call("ping")], 4),
    "TimeoutTermination": (lambda: sw.TimeoutTermination(0), [Call("ping")], 0),
    "FunctionalTermination": (lambda: sw.FunctionalTermination(lambda batch: len(batch) > 1), [Call("ping")], 1),
    "QuorumTermination": (
        lambda: sw.QuorumTermination(
            2, [sw.MaxMessageTermination(2).only_from("assistant"), sw.MaxToolCallTermination(1).times(3)]
        ),
        [Call("ping")],
        3,
    ),
    "BudgetTermination": (lambda: sw.BudgetTermination(sw.Budget(200)), [Call("ping")], 2),
    "custom": (SecondPong, [Call("ping")], 2),
}


@pytest.mark.parametrize("name", CONDITIONS)
async def test_each_condition_stops_gracefully(case, name):
    make, steps, calls = CONDITIONS[name]
    condition = make()
    agent = Agent(case, condition | sw.MaxMessageTermination(9), *steps)
    outcome, stop = await agent.run()
    assert agent.calls == calls and condition in stop
    assert calls == 0 or any("pong" in text for text in outcome.texts)


def test_the_support_table_lists_every_condition():
    table = (Path(__file__).parents[2] / "docs" / "integrations.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(\w+Termination)`", "".join(re.findall(r"^\|.*", table, re.MULTILINE))))
    assert listed >= {name for name in sw.__all__ if name.endswith("Termination")}
    tested_elsewhere = {
        "ExternalTermination",
        "HandoffTermination",
        "IdleTermination",
        "StopMessageTermination",
        "RedisExternalTermination",
    }
    assert listed <= CONDITIONS.keys() | tested_elsewhere


@pytest.mark.parametrize("mid_turn", [False, True])
async def test_the_policy_sees_each_message_once_and_no_earlier_history(case, mid_turn):
    seen = []
    spy = sw.FunctionalTermination(seen.extend)
    spy.mid_turn = mid_turn
    agent = Agent(case, spy, *[Reply(calls=[Call("ping"), Call("fail")]), "end"] * 2)
    outcome = None
    for task in ("first", "second"):
        seen.clear()
        outcome, stop = await agent.run(task, after=outcome)
        assert stop is None and "end" in outcome.texts
        chat = [message for message in seen if isinstance(message, BaseChatMessage)]
        assert [message.source for message in chat] == ["user", "assistant", "assistant"]
        assert (text_of(chat[0]), text_of(chat[-1])) == (task, "end")
        (request,) = [message for message in seen if isinstance(message, ToolCallRequestEvent)]
        (execution,) = [message for message in seen if isinstance(message, ToolCallExecutionEvent)]
        names = {call.id: call.name for call in request.content}
        results = {names[result.call_id]: result for result in execution.content}
        assert results["ping"].content == "pong"
        spent = [message for message in seen if message.models_usage]
        assert [(m.models_usage.prompt_tokens, m.models_usage.completion_tokens) for m in spent] == [(60, 40)] * 2
        if AUTOGEN_07 or not AUTOGEN:
            assert results["fail"].is_error and not results["ping"].is_error
            assert not mid_turn or {message.metadata["model"] for message in spent} == {MODEL_NAME}
    assert "first" in agent.model.requests[-1].texts


async def test_the_conversation_goes_on_after_a_stop(case):
    agent = Agent(case, sw.MaxMessageTermination(3), Call("ping"))
    first, _ = await agent.run("first")
    _, stop = await agent.run("second", after=first)
    assert agent.calls == 4 and stop.reason.endswith("current message count: 3")
    assert sum("pong" in text for text in agent.model.requests[2].texts) >= 2


async def test_a_stop_on_the_input_makes_no_model_call(case):
    agent = Agent(case, sw.TextMentionTermination("halt"), "end")
    first, stop = await agent.run("halt")
    assert agent.calls == 0 and stop
    assert (await agent.run("go", after=first))[1] is None and agent.calls == 1
    assert "halt" in agent.model.requests[0].texts


async def test_one_agent_serves_concurrent_runs(case):
    async def step(request):
        await asyncio.sleep(0.001)
        return "end" if request.task == "short" else Call("ping")

    agent = Agent(case, sw.MaxMessageTermination(4), step)
    runs = await asyncio.gather(*(agent.run(task) for task in ["long", "short", "long", "long"]))
    assert [bool(stop) for _, stop in runs] == [True, False, True, True]
    assert agent.calls == 3 * 3 + 1


async def test_an_error_leaks_nothing(case):
    agent = Agent(case, sw.MaxMessageTermination(4), Call("ping"), KeyError("boom"), Call("ping"))
    with pytest.raises(Exception, match="boom"):
        await agent.run()
    await agent.run()
    assert agent.calls == 2 + 3


async def test_a_conditions_error_reaches_the_caller(case):
    def faulty(messages):
        if any(isinstance(message, ToolCallExecutionEvent) for message in messages):
            raise KeyError("boom")

    agent = Agent(case, sw.FunctionalTermination(faulty) | sw.MaxMessageTermination(9), Call("ping"))
    with pytest.raises(Exception, match="boom"):
        await agent.run()
    assert agent.calls == 1


async def test_a_cancel_leaks_nothing(case):
    if case[1] == "sync":
        pytest.skip("a synchronous call cannot be cancelled")
    hanging = asyncio.Event()

    async def hang(request):
        hanging.set()
        await asyncio.Event().wait()

    agent = Agent(case, sw.MaxMessageTermination(4) | sw.TimeoutTermination(60), Call("ping"), hang, Call("ping"))
    run = asyncio.ensure_future(agent.run())
    await hanging.wait()
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    await agent.run()
    assert agent.calls == 2 + 3


async def test_a_handle_stops_one_request_and_not_the_others(case):
    handle = sw.RunHandle()

    def step(request):
        if request.task == "mine":
            assert handle.progress().limit == 4
            handle.stop(after_turn=True)
        return Call("ping")

    agent = Agent(case, sw.MaxMessageTermination(4), step)
    (outcome, mine), (_, other) = await asyncio.gather(agent.run("mine", handle=handle), agent.run("other"))
    assert mine.reason == PRESSED and other.reason.startswith("Maximum") and agent.calls == 1 + 3
    assert any("pong" in text for text in outcome.texts)
    assert (await agent.run("late", handle=handle))[1].reason == PRESSED and agent.calls == 4


async def test_a_button_in_the_policy_is_honoured_once(case):
    if not case[0].copies_policy:
        pytest.skip("the caller makes the copies")
    button = sw.ExternalTermination()
    agent = Agent(case, button, "end")
    button.set()
    assert button in (await agent.run())[1] and button in button.last_stop
    assert (await agent.run())[1] is None and agent.calls == 1


@pytest.mark.parametrize("where", ["model", "tool"])
@pytest.mark.parametrize("by", ["handle", "button", "deadline"])
async def test_a_call_in_flight(case, where, by, held_clock):
    """It is cut where the support table says so. Elsewhere the run stops as soon as the call returns."""
    kind, mode = case
    is_cut = mode in (kind.cuts_model_in if where == "model" else kind.cuts_tool_in)
    handle, button = sw.RunHandle(), sw.ExternalTermination()

    async def slow() -> str:
        """Ask for the stop, then hang."""
        {"handle": handle.stop, "button": button.set, "deadline": held_clock.skip_an_hour}[by]()
        await asyncio.sleep(3600 if is_cut else 0)
        return "late"

    async def slow_model(request):
        await slow()
        return Call("ping")

    second = slow_model if where == "model" else Reply(calls=[Call("slow")])
    agent = Agent(case, button | sw.TimeoutTermination(0.01), Call("ping"), second, "end", tools=[slow])
    outcome, stop = await agent.run(handle=handle)
    assert stop.reason == ("Timeout of 0.01 seconds reached" if by == "deadline" else PRESSED)
    assert agent.calls == 2 and any("pong" in text for text in outcome.texts)
    outcome, stop = await agent.run("again", after=outcome)
    assert stop is None and "end" in outcome.texts


async def test_a_mid_turn_condition_can_stop_a_tool_before_it_runs(case):
    deleted = []

    def delete() -> str:
        """Do harm."""
        deleted.append(True)
        return "deleted"

    veto = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallRequestEvent) for m in batch))
    veto.mid_turn = True
    agent = Agent(case, veto, Call("delete"), tools=[delete])
    assert (await agent.run())[1] and deleted == [] and agent.calls == 1


def refund_into(ledger):
    def refund() -> str:
        """Pay."""
        ledger.append(True)
        return "refunded"

    return refund


@pytest.mark.parametrize("by", ["handle", "button", "deadline", "veto", "spend and veto"])
async def test_no_tool_starts_after_an_urgent_stop_and_the_model_is_told_so(case, by, clock):
    handle, button, refunds = sw.RunHandle(), sw.ExternalTermination(), []
    veto = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallRequestEvent) for m in batch))
    veto.mid_turn = True

    def ask_as_the_stop_comes(request):
        clock.now += 100 * (by == "deadline")
        {"handle": handle.stop, "button": button.set}.get(by, int)()
        return Call("refund")

    vetoes = {"veto": veto, "spend and veto": sw.TokenUsageTermination(100) | veto}
    policy = vetoes.get(by, button | sw.TimeoutTermination(60))
    agent = Agent(case, policy, ask_as_the_stop_comes, "end", tools=[refund_into(refunds)])
    outcome, stop = await agent.run(handle=handle)
    assert stop and refunds == []
    await agent.run("again", after=outcome)
    told = " ".join(agent.model.requests[-1].texts)
    assert "may or may not" not in told and (by not in vetoes or "not run" in told)


@pytest.mark.parametrize("limit", [sw.TokenUsageTermination(100), sw.MaxMessageTermination(2)], ids=repr)
async def test_the_last_responses_tools_run_after_a_spend_or_count_stop(case, limit):
    refunds = []
    agent = Agent(case, limit, Reply(calls=[Call("refund"), Call("refund")]), tools=[refund_into(refunds)])
    assert (await agent.run())[1] and agent.calls == 1 and len(refunds) == 2


async def test_a_reset_that_fails_after_the_run_loses_nothing(case):
    class Stored(sw.TerminationCondition):
        used = False

        def check(self, messages):
            self.used = True

        async def reset(self):
            await asyncio.sleep(0)
            if self.used:
                raise OSError("down")

    with pytest.warns(sw.StopwhenWarning, match="reset"):
        outcome, _ = await Agent(case, Stored() | sw.MaxMessageTermination(9), "end").run()
    assert "end" in outcome.texts


async def test_a_button_that_a_tool_presses_stops_that_run_alone(case):
    button = sw.ExternalTermination()

    def give_up() -> str:
        """Press the button."""
        button.set()
        return "pressed"

    async def step(request):
        await asyncio.sleep(0.001)
        return Call("give_up" if request.task == "mine" else "ping")

    agent = Agent(case, button | sw.MaxMessageTermination(6), step, tools=[give_up])
    (_, other), (_, mine) = await asyncio.gather(agent.run("other"), agent.run("mine"))
    assert mine.reason == PRESSED and other.reason.startswith("Maximum")
    assert (await agent.run("next"))[1].reason.startswith("Maximum")


async def test_a_late_press_spares_the_next_message(case, monkeypatch):
    if not case[0].copies_policy:
        pytest.skip("an AutoGen team keeps AutoGen's meaning")
    button = sw.ExternalTermination()
    with monkeypatch.context() as earlier:
        earlier.setattr("stopwhen.conditions._external.monotonic", lambda: time.monotonic() - 2.1)
        button.set()
    assert (await Agent(case, button, "end").run())[1] is None


async def test_last_stop_is_that_of_the_callers_latest_run(case):
    if not case[0].copies_policy:
        pytest.skip("the caller makes the copies")
    policy = sw.TextMentionTermination("APPROVE")
    agent = Agent(case, policy, "APPROVE", "No.")
    await agent.run()
    assert policy in policy.last_stop
    await agent.run()
    assert policy.last_stop is None


async def test_last_stop_is_never_another_callers(case):
    if not case[0].copies_policy:
        pytest.skip("the caller makes the copies")
    policy = sw.RegexTermination(r"secret of \w+")
    agent = Agent(case, policy, lambda request: f"secret of {request.task}")
    finished = []

    async def customer(name):
        await agent.run(name)
        finished.append(name)
        await eventually(lambda: len(finished) == 2)
        try:
            return policy.last_stop[policy].observed
        except RuntimeError as error:
            return "RunHandle" in str(error) and f"secret of {name}"

    assert await asyncio.gather(customer("ann"), customer("bob")) == ["secret of ann", "secret of bob"]
