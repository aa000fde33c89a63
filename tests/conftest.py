import asyncio
import gc
import os
import random
import warnings
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

from stopwhen._http import _models
from support import AUTOGEN, AUTOGEN_07, NOTHING_MAY_SKIP

os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if os.environ.get("STOPWHEN_UVLOOP"):
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

collect_ignore = [] if AUTOGEN else ["compat/teams"]
collect_ignore += [] if AUTOGEN_07 or NOTHING_MAY_SKIP else ["integrations/autogen"]


#: Of a table of frameworks, modes and APIs, a plain run takes this many rows. STOPWHEN_ALL=1, as in CI, takes them all.
SAMPLE = 4


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_rows: each row of this table takes seconds, so a plain run takes one")


def set_the_heap_aside():
    """With every framework imported, a full collection takes a second. Later ones skip what is alive now."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
        set_the_heap_aside()


def pytest_collection_modifyitems(config, items):
    if os.environ.get("STOPWHEN_ALL") or config.option.keyword or config.args_source is config.ArgsSource.ARGS:
        return
    tables = defaultdict(list)
    for item in items:
        if item.nodeid.startswith(("tests/integrations", "tests/http_calls")) or item.get_closest_marker("slow_rows"):
            tables[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for name, rows in tables.items():
        runnable = [row for row in rows if not any(mark.args[0] for mark in row.iter_markers("skipif"))]
        kept = 1 if rows[0].get_closest_marker("slow_rows") else SAMPLE
        left_out.update(random.Random(name).sample(runnable, max(0, len(runnable) - kept)))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Tests import much of what they need only when they run."""
    yield
    set_the_heap_aside()


@pytest.fixture(autouse=True)
def unknown_servers():
    """What a server rejects is remembered by its address, and a test's server may get an earlier one's port."""
    _models._model_at.cache_clear()


@pytest.fixture
def refused_retry():
    """LangChain then drops the other handlers' coroutines. They are collected here, or they would fail a later test."""
    warnings.filterwarnings("ignore", "coroutine 'ahandle_event' was never awaited")  # pytest restores the filters
    yield
    gc.collect()


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now

    def skip_an_hour(self):
        self.now += 3600


@pytest.fixture
def clock(monkeypatch):
    """Replaces the clock of TimeoutTermination. Move it with `clock.now += seconds`."""
    fake = Clock()
    monkeypatch.setattr("stopwhen.conditions._time.monotonic", fake)
    return fake


@pytest.fixture
def held_clock(clock, monkeypatch):
    """A run's timers wait for this clock too. So a short deadline passes, by its own timer, only once it is moved."""
    monkeypatch.setattr("stopwhen._run._alarms.monotonic", clock)
    return clock
