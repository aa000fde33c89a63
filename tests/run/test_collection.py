"""The garbage collector runs finalizers at any moment, and in any context.

Each case has a process of its own, since it leaves wreckage or, if it fails, crashes.
"""

import asyncio
import contextvars
import decimal
import gc
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stopwhen as sw
from support.drivers import Call, Model, installed


def in_a_process(function, **environment):
    code = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})[{function.__name__!r}]()))"
    command, root = [sys.executable, "-X", "faulthandler", "-c", code], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def collect_at_every_allocation_in_turn():
    """Gives the number of places that were tried."""
    label, finalized = contextvars.ContextVar("label", default=None), []

    class Stream:
        """Like litellm's: it is in a cycle, and its finalizer sets a variable."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            label.set({"set by": "a finalizer"})
            finalized.append(True)

    def block(allocations):
        decimal.getcontext()  # this sets the standard library's own variable, which has no guard
        gc.collect()
        Stream()
        gc.set_threshold(gc.get_count()[0] + allocations)
        with sw.RunHandle(), sw.stop_when(policy), ThreadPoolExecutor(1) as pool:
            pool.submit(label.get).result()
            assert label.get() in (None, {"set by": "a finalizer"})
        assert label.get() in (None, {"set by": "a finalizer"})
        return len(finalized)

    policy = sw.MaxMessageTermination(3)
    with sw.stop_when(policy):
        gc.freeze()  # for quick collections
    for allocations in itertools.count(1):
        if contextvars.Context().run(block, allocations) < allocations:  # the block makes no more than that
            return allocations


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the collector no longer runs inside an allocation")
def test_a_finalizer_that_sets_a_context_variable_does_not_crash_the_setting_of_ours():
    # Freed memory is overwritten, so that using it is a crash and not luck.
    assert in_a_process(collect_at_every_allocation_in_turn, PYTHONMALLOC="debug") > 50


def abandon(kind, mode, place):
    """Close the event loop under a run that is waiting in that place."""
    loop = asyncio.new_event_loop()
    arrived = loop.create_future()

    async def hang() -> str:
        """Never answer."""
        arrived.set_result(None)
        return await loop.create_future()

    class Custom(sw.TerminationCondition):
        async def check(self, messages):
            if place == "condition":
                await hang()

    async def run():
        model = Model(lambda request: hang() if place == "model" else Call("hang"))
        async with sw.stop_when(sw.MaxMessageTermination(9)):
            await kind(Custom() | sw.TimeoutTermination(999), model, [hang]).run("go", mode)

    task = loop.create_task(run())
    loop.run_until_complete(arrived)
    assert not task.done()
    loop.close()


def abandon_a_generator():
    """A synchronous block, which a cycle keeps until the next collection."""

    def steps(cycle):
        with sw.RunHandle(), sw.stop_when(sw.MaxMessageTermination(9)):
            yield

    cycle = []
    cycle.append(steps(cycle))
    next(cycle[0])


def collect_abandoned_runs_inside_another():
    """Gives the names of our variables that this changed for the other.

    Not every run is freed: anyio holds the tasks in its scopes.
    """

    def changed():
        with sw.stop_when(sw.MaxMessageTermination(3)):
            before = contextvars.copy_context()
            gc.collect()
            return [key.name for key, value in contextvars.copy_context().items() if before.get(key, key) is not value]

    gc.disable()
    contextvars.Context().run(abandon_a_generator)
    for kind, place in itertools.product(installed(), ["model", "tool", "condition"]):
        for mode in {"plain", "stream"} & set(kind.modes):
            contextvars.Context().run(abandon, kind, mode, place)
    return [name for name in contextvars.Context().run(changed) if name.startswith("stopwhen")]


def test_collecting_an_abandoned_run_does_nothing_to_the_run_that_is_going_on():
    assert in_a_process(collect_abandoned_runs_inside_another) == []
