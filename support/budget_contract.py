"""What every kind of budget does. A test class inherits these, and gives the fixture `make`."""

from datetime import datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

import stopwhen as sw
from stopwhen.messages import RequestUsage
from stopwhen.testing import replay
from support import first_stop, say

CALL = say(tokens=(60, 40))
DIME_A_CALL = {"model": "m", "prices": {"m": (1000, 1000)}}


class BudgetContract:
    async def test_it_outlives_resets_and_copies(self, make):
        budget = make(max_total_token=300)
        condition = sw.BudgetTermination(budget)
        assert await condition([CALL]) is None
        await condition.reset()
        assert await condition.fresh()([CALL]) is None
        status = await budget.status()
        assert (status.tokens, status.tokens_left, status.usd_left, status.is_spent) == (200, 100, None, False)
        assert (await condition.check([CALL])).endswith("spent: 300 of 300 tokens")
        assert (condition.last_stop[condition].observed, condition.progress().used) == (300, 300)

    async def test_money_is_exact(self, make):
        budget = make(max_usd=1)
        index, reason = await first_stop(sw.BudgetTermination(budget, **DIME_A_CALL), *[CALL] * 11)
        assert index == 9 and reason.endswith("spent: $1.00 of $1.00")
        await budget.charge(usd=1_000_000)
        assert (await budget.charge(usd=Decimal("1e-12"))).usd == Decimal("1000001.000000000001")

    async def test_raising_the_limit_keeps_the_total_and_clearing_keeps_the_limit(self, make):
        budget = make(max_total_token=100, max_usd=5)
        condition = sw.BudgetTermination(budget, **DIME_A_CALL)
        assert await condition([CALL])
        await budget.set_limits(max_total_token=250)
        assert await condition.fresh()([]) is None
        assert (await budget.status()).tokens_left == 150
        await budget.clear()
        status = await budget.status()
        assert (status.tokens, status.usd, status.max_total_token, status.max_usd) == (0, 0, 250, 5)

    async def test_it_is_charged_after_it_or_its_branch_has_fired(self, make):
        for build in (
            lambda spent: spent & sw.TextMentionTermination("end"),
            lambda spent: (spent | sw.MaxMessageTermination(1)).then(sw.TextMentionTermination("end")),
        ):
            budget = make(max_total_token=200)
            await budget.clear()
            await first_stop(build(sw.BudgetTermination(budget)), CALL, CALL, CALL, say("end", tokens=(60, 40)))
            assert (await budget.status()).tokens == 400

    async def test_a_call_in_flight_at_a_stop_is_charged(self, make):
        budget = make(max_total_token=1000)
        with sw.RunHandle() as handle:
            async with sw.Run(sw.BudgetTermination(budget) | sw.MaxMessageTermination(1), "go") as run:
                handle.stop()
                await run.add_response("late", usage=RequestUsage(60, 40))
        assert (await budget.status()).tokens == 100

    async def test_a_run_on_a_spent_budget_makes_no_call(self, make):
        budget = make(max_total_token=10)
        await budget.charge(tokens=10)
        async with sw.Run(sw.BudgetTermination(budget)) as run:
            assert not await run.may_continue()

    async def test_a_replay_spends_nothing(self, make):
        budget = make(max_total_token=200)

        class Wrapper(sw.TerminationCondition):
            def __init__(self):
                self.inner = sw.BudgetTermination(budget)

            async def check(self, messages):
                return await self.inner.check(messages)

        assert replay(Wrapper(), [CALL] * 5).index == 1
        await budget.set_limits(max_total_token=300)
        assert replay(sw.BudgetTermination(budget), [CALL] * 5).index == 2
        assert (await budget.status()).tokens == 0

    async def test_one_policy_charges_an_account_once(self, make):
        budget, text = make(max_total_token=10**6), sw.TextMentionTermination("hello")
        spent, twin = sw.BudgetTermination(budget), sw.BudgetTermination(budget)
        for policy in (
            (text | spent).then(sw.MaxMessageTermination(9) | spent),
            spent | (text | spent).times(9),
            spent.only_from("other") | spent.only_from("agent") | twin,
        ):
            await budget.clear()
            assert await first_stop(policy.fresh(), *[CALL] * 4) is None
            assert (await budget.status()).tokens == 400

    async def test_an_error_costs_no_charge(self, make):
        budget = make(max_total_token=10**6, max_usd=10)
        for policy in (
            sw.FunctionalTermination(lambda batch: 1 / 0) | sw.BudgetTermination(budget, "m", prices={"m": (1, 1)}),
            sw.BudgetTermination(budget, prices={"another": (1, 1)}),
        ):
            with pytest.raises((ZeroDivisionError, ValueError)):
                async with sw.Run(policy) as run:
                    await run.add_response("hi", usage=RequestUsage(60, 40))
        assert (await budget.status()).tokens == 200

    async def test_without_a_limit_in_dollars_a_model_needs_no_price(self, make):
        budget = make(max_total_token=10**6)
        async with sw.Run(sw.BudgetTermination(budget, prices={"another": (1, 1)})) as run:
            await run.add_response("hi", usage=RequestUsage(60, 40), model="unknown")
        assert (await budget.status()).tokens == 100

    @pytest.mark.parametrize("period", ["day", "month"])
    @pytest.mark.parametrize("zone", [None, "Asia/Kathmandu", ZoneInfo("America/Lima"), timezone(timedelta(hours=-11))])
    async def test_a_calendar_period_ends_at_a_local_midnight(self, make, period, zone):
        before = datetime.now(timezone.utc)
        status = await make(max_total_token=10, period=period, timezone=zone).charge(tokens=3)
        local = status.resets_at.astimezone(ZoneInfo(zone) if isinstance(zone, str) else zone or timezone.utc)
        assert (status.tokens, local.hour, local.minute, local.second) == (3, 0, 0, 0)
        assert before < local <= datetime.now(timezone.utc) + timedelta(1 if period == "day" else 31)
        assert period == "day" or local.day == 1

    async def test_bad_periods(self, make):
        for period, zone, text in (
            ("week", None, "period must be 'day', 'month' or a timedelta, got 'week'"),
            (None, "UTC", "timezone='UTC' has no effect with period=None. Pass period='day'"),
            (timedelta(1), "Asia/Tokyo", "timezone='Asia/Tokyo' has no effect"),
            ("day", "Europe/Berlim", "timezone 'Europe/Berlim' .* Did you mean 'Europe/Berlin'"),
            *(("day", name, "timezone .* is not a known time zone") for name in ("", "Europe", "../x", "a\0", "+2")),
            ("day", 2, "timezone must be an IANA name or a tzinfo, got 2"),
            ("day", tzinfo(), "timezone .* cannot convert from UTC"),
        ):
            with pytest.raises((TypeError, ValueError), match=text):
                make(max_usd=1, period=period, timezone=zone)

    async def test_bad_input(self, make):
        for arguments, text in (
            ({}, "at least one"),
            ({"max_usd": -1}, "max_usd"),
            ({"max_usd": 1, "period": 60}, "timedelta"),
        ):
            with pytest.raises((TypeError, ValueError), match=text):
                make(**arguments)
        with pytest.raises(ValueError, match="tokens must be 0 or more"):
            await make(max_usd=1).charge(tokens=-1)
