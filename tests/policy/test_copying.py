"""Policies and stop records can be copied and pickled, in a run and after it."""

import asyncio
import copy
import gc
import pickle
import threading
import weakref

import pytest

import stopwhen as sw
from support import first_stop, say
from support.custom import STYLES, AutoGenForm


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize("style", STYLES)
async def test_a_copy_taken_in_a_run_belongs_to_no_run(style, clone):
    button = sw.ExternalTermination()
    async with sw.Run(style() | button | sw.TimeoutTermination(60) | sw.MaxMessageTermination(3), "go") as run:
        twin = clone(run.progress().condition)
        clone(button).set()
        assert await run.may_continue()
        button.set()
    assert await first_stop(twin, "a", "b") == (1, "Maximum number of messages 3 reached, current message count: 3")


class Remote(AutoGenForm):
    async def reset(self):
        await asyncio.sleep(0)
        self._terminated = False


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
async def test_a_copy_finishes_a_reset_that_was_pending(clone):
    condition = Remote()
    await condition([say("stop")])
    pending = condition.reset()
    twin = clone(condition)
    await pending
    assert await first_stop(twin, "go", "stop") == (1, "saw stop")


async def test_a_record_pickles_whatever_its_conditions_hold():
    class Local(sw.TerminationCondition):
        def check(self, messages):
            return "local"

    lock = sw.FunctionalTermination(lambda messages: threading.Lock())
    causes = [lock, Local(), sw.BudgetTermination(sw.Budget(0)), sw.RegexTermination("(?P<x>h)")]
    quorum, idle = sw.QuorumTermination(4, causes), sw.ExternalTermination()
    async with sw.Run(quorum | idle, "hi") as run:
        pass
    record = through_pickle(through_pickle(run.last_stop))
    assert (record.reason, record.source) == (run.last_stop.reason, run.last_stop.source)
    assert all(cause in record for cause in [*causes, quorum]) and idle not in record
    assert "lock" in record[lock].observed and repr(record[lock].condition) == "FunctionalTermination(...)"
    assert record[causes[2]].details["status"].is_spent and record[causes[3]].details["named"]["x"] == "h"


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
async def test_a_copied_policy_finds_itself_in_its_record(clone):
    policy = sw.MaxMessageTermination(1).times(1)
    await policy([say()])
    twin = clone(policy)
    assert twin in twin.last_stop and twin._conditions[0] in twin.last_stop
    assert twin not in policy.last_stop


async def test_a_chain_of_copies_keeps_no_dead_link_alive():
    first = button = sw.ExternalTermination()
    links = []
    for _ in range(100):
        button = button.fresh()
        links.append(weakref.ref(button))
    gc.collect()
    assert sum(link() is not None for link in links) == 1
    first.set()
    assert await button([])


@pytest.mark.parametrize("observed", [{("a", "b"): 1}, sw.FunctionalTermination(lambda _: None).progress()])
async def test_a_record_pickles_whatever_was_observed(observed):
    condition = sw.FunctionalTermination(lambda _: observed)
    await condition([say("Hi")])
    assert condition in pickle.loads(pickle.dumps(condition.last_stop))
