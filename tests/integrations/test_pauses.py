"""A framework's pause for an approval is the same run, also where nothing but its saved state is passed on."""

import pytest

import stopwhen as sw
from support.drivers import MODEL_NAME, Call, Model, Reply
from support.pausing import LEGS

pytestmark = pytest.mark.parametrize("way", LEGS)


class Clerk:
    def __init__(self, way, *steps):
        self.leg, self.model, self.paid, self.saved = LEGS[way], Model(*steps or [Call("pay")]), 0, None

    def pay(self):
        self.paid += 1
        return "paid"

    async def go(self, policy, task=None):
        def pay() -> str:
            """Pay the invoice."""
            return self.pay()

        with sw.RunHandle() as handle:
            self.saved = await self.leg(policy, self.model, pay, saved=self.saved, task=task)
        return handle.last_stop

    async def approve_all(self, make):
        stop = await self.go(make(), "Pay.")
        while self.saved is not None and self.paid < 12:
            stop = await self.go(make())
        return stop


class Payments(sw.TerminationCondition):
    def __init__(self):
        self.seen = 0

    def check(self, messages):
        self.seen += sum(type(message).__name__ == "ToolCallExecutionEvent" for message in messages)
        return "three payments" if self.seen >= 3 else None

    def reset(self):
        self.seen = 0


class Collector(sw.TerminationCondition):
    def __init__(self):
        self.seen = []

    def check(self, messages):
        self.seen += messages


class SavedPayments(Payments):
    def save_state(self):
        return {"seen": self.seen}

    def load_state(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (lambda: sw.MaxToolCallTermination(3), 3),
        (lambda: sw.MaxMessageTermination(4), 3),
        (lambda: sw.TokenUsageTermination(300), 3),
        (lambda: sw.CostTermination(0.3, MODEL_NAME, prices={MODEL_NAME: (1000, 1000)}), 3),
        (lambda: sw.TextMentionTermination("First") & sw.MaxToolCallTermination(1).times(3), 3),
        (sw.LoopTermination, 4),
        (SavedPayments, 3),
        (Payments, 3),
    ],
    ids=["tools", "messages", "tokens", "cost", "and", "loop", "custom", "custom without the pair"],
)
async def test_it_stops_where_an_unbroken_run_does(way, make, calls):
    clerk = Clerk(way, Reply("First of all.", [Call("pay")]), Call("pay"))
    assert await clerk.approve_all(make) is not None
    assert (len(clerk.model.requests), clerk.paid) == (calls, calls)


async def test_an_account_is_not_charged_again(way):
    clerk, budget = Clerk(way), sw.Budget(300)
    await clerk.approve_all(lambda: sw.BudgetTermination(budget))
    assert (await budget.status()).tokens == 100 * len(clerk.model.requests) == 300


async def test_the_wait_for_a_person_does_not_count_and_the_time_before_it_does(way, clock):
    def slow(request):
        clock.now += 40
        return Call("pay")

    clerk = Clerk(way, slow)
    stops = [await clerk.go(sw.TimeoutTermination(100), "Pay.")]
    while clerk.saved is not None and not stops[-1]:
        clock.now += 1000
        stops.append(await clerk.go(sw.TimeoutTermination(100)))
    assert len(clerk.model.requests) == 3 and clerk.paid == 2 and "Timeout" in stops[-1].reason


async def test_a_limit_may_be_raised_during_the_pause(way):
    clerk = Clerk(way)
    await clerk.go(sw.MaxToolCallTermination(2), "Pay.")
    while clerk.saved is not None:
        await clerk.go(sw.MaxToolCallTermination(2 if clerk.paid < 1 else 4))
    assert clerk.paid == 4


async def test_a_new_message_from_the_user_is_a_new_run(way):
    if not way.startswith(("openai", "pydantic", "agent_framework-plain", "agent_framework-stream")):
        pytest.skip("it takes no message beside an approval")
    clerk, policy = Clerk(way), sw.TokenUsageTermination(300)
    await clerk.go(policy, "Pay.")
    await clerk.go(policy)
    await clerk.go(policy, "And the others too.")
    while clerk.saved is not None:
        await clerk.go(policy)
    assert len(clerk.model.requests) == 2 + 3


async def test_what_cannot_go_on_says_so(way):
    clerk = Clerk(way)
    with pytest.warns(sw.StopwhenWarning, match="Collector keeps state .*save_state") as caught:
        await clerk.go(Collector() | sw.MaxMessageTermination(9), "Pay.")
    assert sum(warning.category is sw.StopwhenWarning for warning in caught) == 1
    with pytest.warns(sw.StopwhenWarning, match="limits start again.*another shape"):
        await clerk.go(sw.MaxMessageTermination(9))
    assert clerk.paid == 1


async def test_under_blocks_that_resume_each_other(way):
    clerk, saved = Clerk(way), None
    while clerk.paid < 12 and (saved is None or clerk.saved is not None):
        with sw.stop_when(sw.LoopTermination() | sw.MaxToolCallTermination(9), resume=saved) as handle:
            await clerk.go(sw.MaxMessageTermination(99), None if saved else "Pay.")
        saved = handle.save_state()
    assert clerk.paid == handle.usage.calls == 4 and "Loop" in handle.last_stop.reason


@pytest.mark.parametrize(
    "make",
    [lambda: sw.MaxToolCallTermination(3), lambda: sw.MaxMessageTermination(4), lambda: sw.TokenUsageTermination(300)],
)
async def test_without_the_saved_state_the_history_is_counted_again(way, make, monkeypatch):
    monkeypatch.setattr("stopwhen._run._pauses.Pauses.save", lambda *arguments: None)
    clerk = Clerk(way)
    if way.startswith("agent_framework"):  # the history is in its session, which the policy is not given
        await clerk.go(make(), "Pay.")
        with pytest.warns(sw.StopwhenWarning, match="without its saved state, so its limits start again"):
            await clerk.go(make())
    else:
        assert await clerk.approve_all(make) is not None
        assert (len(clerk.model.requests), clerk.paid) == (3, 3)
