"""Runs inside runs: the outer counts the inner's calls, and an account pays for a call once."""

import asyncio

import pytest

import stopwhen as sw
from stopwhen._run._driven import DrivenRun
from stopwhen._run._state import Role
from stopwhen.messages import ModelUsageEvent, RequestUsage
from support import say

CALL = RequestUsage(60, 40)


async def work(policy, calls=9):
    async with sw.Run(policy) as run:
        made = 0
        while made < calls and await run.may_continue():
            made += 1
            await run.add_response("hi", usage=CALL, model="m")
    return made, run.last_stop


def work_blocking(policy):
    run, made = DrivenRun(policy, blocking=True), 0
    run.wait(run.start())
    while made < 9 and run.wait(run.may_continue()):
        made += 1
        run.wait(run.add_response("hi", usage=CALL, model="m", call=None))
    run.wait(run.close())
    return made, run.last_stop


async def blocking_in_this_thread(policy):
    return work_blocking(policy)


WAYS = {
    "awaited": work,
    "task": lambda policy: asyncio.ensure_future(work(policy)),
    "thread": lambda policy: asyncio.to_thread(work_blocking, policy),
    "thread with a loop": lambda policy: asyncio.to_thread(lambda: asyncio.run(work(policy))),
    "blocking the loop": blocking_in_this_thread,
}
LIMITS = {
    "tokens": lambda: sw.TokenUsageTermination(300),
    "cost": lambda: sw.CostTermination(0.3, "m", prices={"m": (1000, 1000)}),
    "budget": lambda: sw.BudgetTermination(sw.Budget(300)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("limit", LIMITS)
async def test_an_outer_limit_counts_inner_calls_and_ends_them(limit, way):
    cap = LIMITS[limit]()
    with sw.RunHandle() as handle:
        async with sw.Run(cap | sw.MaxMessageTermination(2)) as outer:
            await outer.add_response("hi", usage=CALL, model="m")
            made, stop = await WAYS[way](sw.TokenUsageTermination(10**6))
            assert made == 2 and cap in stop and not await outer.may_continue()
            assert (await WAYS[way](sw.ExternalTermination()))[0] == 0
    assert handle.last_stop is outer.last_stop is stop


async def test_an_inner_limit_counts_only_its_own_calls():
    async with sw.Run(sw.TokenUsageTermination(1000)) as outer:
        await outer.add_response("hi", usage=CALL)
        results = await asyncio.gather(*(work(sw.TokenUsageTermination(200)) for _ in range(3)))
        assert [made for made, _ in results] == [2, 2, 2] and outer.progress().used == 700


async def test_an_account_is_charged_once_at_any_depth():
    shared, own = sw.Budget(10**6), sw.Budget(10**6)

    class Wrapper(sw.TerminationCondition):
        def __init__(self):
            self.inner = sw.BudgetTermination(shared)

        async def check(self, messages):
            return await self.inner.check(messages)

    async with sw.Run(sw.BudgetTermination(shared)) as outer, sw.Run(sw.BudgetTermination(shared) | Wrapper()):
        await work(sw.BudgetTermination(own) | sw.BudgetTermination(shared) | Wrapper(), calls=3)
        await outer.add_response("hi", usage=CALL)
    assert ((await shared.status()).tokens, (await own.status()).tokens) == (400, 300)


async def test_messages_that_an_inner_run_has_counted_are_not_counted_again():
    budget, reply = sw.Budget(10**6), say(tokens=(60, 40))
    async with sw.Run(sw.BudgetTermination(budget) | sw.TokenUsageTermination(10**6)) as outer:
        async with sw.Run(sw.ExternalTermination()) as inner:
            await inner.add_messages([reply])
        await outer.add_messages([reply])
        assert outer.progress().children[1].used == 100
        await outer.add_messages([reply])  # its own report of another call
    assert (await budget.status()).tokens == 200


async def test_outside_a_run_each_direct_call_charges():
    budget, reply = sw.Budget(10**6), say(tokens=(60, 40))
    for _ in range(2):
        async with sw.Run(sw.BudgetTermination(budget)) as run:
            await run.add_messages([reply])
    for policy in (sw.BudgetTermination(budget), sw.BudgetTermination(budget) | sw.ExternalTermination()):
        await policy([reply])
        await policy.check([reply])
    assert (await budget.status()).tokens == 600


async def test_a_subclass_says_what_it_pays_for():
    class ExceptTheCritic(sw.BudgetTermination):
        async def check(self, messages):
            return await super().check([message for message in messages if message.source != "critic"])

    budget = sw.Budget(10**6)
    policy = ExceptTheCritic(budget) | sw.ExternalTermination()
    await policy([say(tokens=(60, 40)), say(source="critic", tokens=(1, 1))])
    async with sw.Run(policy) as run:
        await run.add_response("hi", usage=CALL)
        await run.add_response("hi", usage=CALL, source="critic")
    assert (await budget.status()).tokens == 200


async def test_usage_on_the_task_is_an_earlier_runs():
    budget = sw.Budget(10**6)
    async with sw.Run(sw.BudgetTermination(budget) | sw.TokenUsageTermination(1), say(tokens=(60, 40))) as run:
        assert await run.may_continue()
    assert (await budget.status()).tokens == 0


async def test_other_stops_and_a_spend_limit_under_an_and_leave_inner_runs_alone():
    async with sw.Run(sw.MaxMessageTermination(1), "go") as outer:
        assert outer.stopped and (await work(sw.ExternalTermination()))[0] == 9
    async with sw.Run(sw.TokenUsageTermination(100) & sw.ExternalTermination()):
        assert (await work(sw.ExternalTermination()))[0] == 9


async def test_a_job_that_outlives_its_run_goes_on_and_leaves_the_handle_alone():
    released = asyncio.Event()

    async def job():
        await released.wait()
        return await work(sw.MaxMessageTermination(5))

    with sw.RunHandle() as handle:
        async with sw.Run(sw.TokenUsageTermination(100)) as outer:
            task = asyncio.ensure_future(job())
            await outer.add_response("hi", usage=CALL)
    released.set()
    assert (await task)[0] == 5 and handle.last_stop is outer.last_stop


async def test_a_handle_entered_inside_a_run_gets_the_inner_runs_record():
    async with sw.Run(sw.ExternalTermination()):
        with sw.RunHandle() as handle:
            _, stop = await work(sw.MaxMessageTermination(1))
    assert handle.last_stop is stop


async def test_a_judge_that_makes_a_run_of_its_own_is_counted_and_does_not_wait_for_itself():
    seen = []

    class Judge(sw.TerminationCondition):
        mid_turn = True

        async def check(self, messages):
            seen.extend(type(message) for message in messages)
            if any(message.source == "writer" for message in messages):
                await work(sw.ExternalTermination(), calls=1)

    async with sw.Run(Judge() | sw.TokenUsageTermination(10**6)) as run:
        await run.add_response("hi", usage=CALL, source="writer")
        await work(sw.ExternalTermination(), calls=1)
        assert run.progress().children[1].used == 300 and seen.count(ModelUsageEvent) == 3


async def test_an_outer_limit_that_cannot_price_an_inner_call_ends_both():
    with pytest.raises(ValueError, match="price"):
        async with sw.Run(sw.CostTermination(1, prices={"other": (1, 1)})):
            with pytest.raises(ValueError, match="price"):
                await work(sw.ExternalTermination())


async def test_two_drivers_that_see_one_call_share_it_also_over_a_retry():
    budget = sw.Budget(10**6)
    first, second = (DrivenRun(sw.BudgetTermination(budget) | sw.TokenUsageTermination(10**6)) for _ in range(2))
    await first.start()
    with first.model_call(Role.OWN) as outer:
        await second.start()
        with pytest.raises(OSError), second.model_call(Role.OWN):
            raise OSError
        with second.model_call(Role.OWN) as inner:
            await second.add_response("hi", usage=CALL, call=inner.call)
    await first.add_response("hi", usage=CALL, call=outer.call)
    assert [run.progress().children[1].used for run in (first, second)] == [100, 100]
    assert (await budget.status()).tokens == 100
    await second.close()
    await first.close()
