"""Each integration inside a `stop_when` block, with a scripted model and with its real client."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen.messages import BaseChatMessage, ModelUsageEvent, ToolCallExecutionEvent, ToolCallRequestEvent
from support import needs
from support.drivers import Call, Model, Reply, installed
from support.sdks import Chat
from support.server import Server

CASES = [pytest.param((kind, mode), id=f"{kind.__name__}-{mode}") for kind in installed() for mode in kind.modes]
pytestmark = pytest.mark.parametrize("case", CASES)


def ping() -> str:
    """Answer at once."""
    return "pong"


def runner(case, *steps, tools=(), policy=None):
    """Gives the model, and a function that runs it and gives the outcome."""
    (kind, mode), model = case, Model(*steps)
    driver = kind(policy or sw.MaxMessageTermination(30), model, [ping, *tools])

    async def run(after=None):
        outcome = await driver.run("go", mode, after)
        assert not outcome.unanswered
        return outcome

    return model, run


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (lambda: sw.MaxMessageTermination(3), 3),
        (lambda: sw.TokenUsageTermination(300), 3),
        (lambda: sw.MaxToolCallTermination(3), 3),
        (sw.LoopTermination, 4),
    ],
    ids=["messages", "tokens", "tools", "loop"],
)
async def test_it_ends_gracefully_and_can_go_on(case, make, calls):
    (model, run), policy = runner(case, *[Call("ping")] * calls, "end"), make()
    with sw.stop_when(policy) as handle:
        outcome = await run()
    assert len(model.requests) == handle.usage.calls == calls and policy in handle.last_stop
    assert handle.usage.total_tokens == 100 * calls and sum("pong" in text for text in outcome.texts) >= calls
    assert "end" in (await run(outcome)).texts


@pytest.mark.parametrize("patch", ["1", "0"])
@pytest.mark.parametrize("mid_turn", [False, True])
async def test_the_block_gets_each_message_once_and_an_account_pays_once(case, mid_turn, patch, monkeypatch):
    monkeypatch.setenv("STOPWHEN_PATCH", patch)
    seen, budget = [], sw.Budget(10**6)
    spy = sw.FunctionalTermination(seen.extend)
    spy.mid_turn = mid_turn
    _, run = runner(case, Call("ping"), "end", policy=sw.BudgetTermination(budget) | sw.MaxMessageTermination(9))
    async with sw.stop_when(spy | sw.BudgetTermination(budget)) as handle:
        await run()
    assert [message.source for message in seen if isinstance(message, BaseChatMessage)] == ["assistant"] * 2
    counts = [sum(isinstance(m, kind) for m in seen) for kind in (ToolCallRequestEvent, ToolCallExecutionEvent)]
    assert counts == [1, 1] and sum(isinstance(message, ModelUsageEvent) for message in seen) == 2 * mid_turn
    assert sum(bool(message.models_usage) for message in seen) == 2
    assert (await budget.status()).tokens == handle.usage.total_tokens == 200 and handle.last_stop is None


@pytest.mark.parametrize("what", ["model", "tool"])
async def test_the_blocks_button_cuts_it_gracefully(case, what):
    kind, mode = case
    if mode not in getattr(kind, f"cuts_{what}_in"):
        pytest.skip("it stops between calls")

    async def hang() -> str:
        """Never answer."""
        handle.stop()
        await asyncio.Event().wait()

    model, run = runner(case, Call("ping"), Call("hang") if what == "tool" else lambda request: hang(), tools=[hang])
    async with sw.stop_when(sw.MaxMessageTermination(9)) as handle:
        outcome = await run()
    assert len(model.requests) == 2 and "External" in handle.last_stop.reason
    assert any("pong" in text for text in outcome.texts)


async def test_a_veto_of_the_block_keeps_its_tools_from_running(case):
    ran = []

    def pay() -> str:
        """Must not run."""
        ran.append(True)
        return "paid"

    veto = sw.FunctionalTermination(lambda batch: any(isinstance(m, ToolCallRequestEvent) for m in batch))
    veto.mid_turn = True
    model, run = runner(case, Reply(calls=[Call("pay")]), tools=[pay])
    with sw.stop_when(veto) as handle:
        await run()
    assert (ran, len(model.requests)) == ([], 1) and veto in handle.last_stop


async def test_its_own_stop_is_not_the_blocks(case):
    model, run = runner(case, Call("ping"), policy=sw.MaxToolCallTermination(2))
    with sw.stop_when(sw.MaxMessageTermination(9)) as handle:
        await run()
    assert len(model.requests) == handle.usage.calls == 2 and handle.last_stop is None


async def test_parallel_runs_are_not_each_others_loop(case):
    def step(request):
        return "end" if any("pong" in text for text in request.texts) else Call("ping")

    with sw.stop_when(sw.LoopTermination()) as handle:
        await asyncio.gather(*(runner(case, step)[1]() for _ in range(5)))
    assert handle.last_stop is None and handle.usage.calls == 10


@needs("openai")
async def test_a_worker_without_an_integration_is_refused_and_the_boss_ends_gracefully(case):
    if "LangGraph" in case[0].__name__ or case[0].__name__ == "OwnLoop":
        pytest.skip("the user's own code runs the tools")

    def delegate() -> str:
        """Ask a worker, again and again."""
        while True:
            worker.ask_sync("Work.")

    with Server("Working.") as server, (worker := Chat(server)).client:
        model, run = runner(case, Call("ping"), Call("delegate"), tools=[delegate])
        with sw.stop_when(sw.TokenUsageTermination(500)) as handle:
            outcome = await run()
    assert (len(model.requests), server.calls, handle.usage.total_tokens) == (2, 3, 500)
    assert any("pong" in text for text in outcome.texts)
