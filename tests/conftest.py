import asyncio
import os

import pytest
from hypothesis import HealthCheck, settings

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


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """Replaces the clock of TimeoutTermination. Move it with `clock.now += seconds`."""
    fake = Clock()
    monkeypatch.setattr("stopwhen.conditions._time.monotonic", fake)
    return fake
