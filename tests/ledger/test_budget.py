import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

import stopwhen as sw
from support import first_stop
from support.budget_contract import CALL, BudgetContract


class TestInOneProcess(BudgetContract):
    @pytest.fixture
    def make(self):
        return sw.Budget


async def test_threads_lose_no_charge():
    budget = sw.Budget(10**9)
    policy = sw.BudgetTermination(budget)
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda twin: asyncio.run(first_stop(twin, *[CALL] * 500)), [copy.deepcopy(policy) for _ in range(8)]
            )
        )
    assert (await budget.status()).tokens == 8 * 500 * 100


async def test_a_day_ends_at_midnight_utc(monkeypatch):
    midnight = datetime(2030, 5, 2, tzinfo=timezone.utc)
    budget = sw.Budget(100, period=timedelta(days=1))
    for seconds, tokens in ((-5, 10), (-1, 20), (0, 10), (-1, 20)):
        monkeypatch.setattr("stopwhen._ledger._account.time", lambda seconds=seconds: midnight.timestamp() + seconds)
        assert (await budget.charge(tokens=10)).tokens == tokens
    assert (await budget.status()).resets_at == midnight + timedelta(days=1)


def test_a_live_account_cannot_be_dumped():
    with pytest.raises(NotImplementedError, match=r"Cannot dump Budget\(max_total_token=5\)"):
        sw.BudgetTermination(sw.Budget(5)).dump_component()
    with pytest.raises(TypeError, match="budget must be a Budget"):
        sw.BudgetTermination(5)
