import os
import subprocess
import sys
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stopwhen as sw
from stopwhen._ledger._periods import Calendar


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("period", "zone", "start", "end"),
    [
        pytest.param("day", None, "2030-05-01 00:00", "2030-05-02 00:00", id="UTC"),
        pytest.param("day", "Europe/Berlin", "2024-03-30 23:00", "2024-03-31 22:00", id="23 hours"),
        pytest.param("day", "Europe/Berlin", "2024-10-26 22:00", "2024-10-27 23:00", id="25 hours"),
        pytest.param("day", "Australia/Lord_Howe", "2024-10-05 13:30", "2024-10-06 13:00", id="23.5 hours"),
        pytest.param("day", "America/Santiago", "2024-09-08 04:00", "2024-09-09 03:00", id="no midnight"),
        pytest.param("day", "America/Santiago", "2024-04-06 03:00", "2024-04-07 04:00", id="last hour twice"),
        pytest.param("day", "America/Havana", "2024-11-03 04:00", "2024-11-04 05:00", id="midnight twice"),
        pytest.param("day", "America/St_Johns", "2010-11-07 02:30", "2010-11-08 03:30", id="back into yesterday"),
        pytest.param("day", "Pacific/Apia", "2011-12-29 10:00", "2011-12-30 10:00", id="no tomorrow"),
        pytest.param("day", "Pacific/Apia", "2011-12-30 10:00", "2011-12-31 10:00", id="no yesterday"),
        pytest.param("month", None, "2024-02-01 00:00", "2024-03-01 00:00", id="leap year"),
        pytest.param("month", "Pacific/Kiritimati", "2024-11-30 10:00", "2024-12-31 10:00", id="new year"),
        pytest.param("month", "America/Asuncion", "2023-10-01 04:00", "2023-11-01 03:00", id="month, no midnight"),
    ],
)
async def test_a_period_lasts_from_its_first_moment_to_its_last(monkeypatch, period, zone, start, end):
    start, end, budget = utc(start), utc(end), sw.Budget(100, period=period, timezone=zone)
    moment, half_hour = timedelta(milliseconds=2), timedelta(minutes=30)

    async def charge_at(when, budget=budget):
        monkeypatch.setattr("stopwhen._ledger._account.time", when.timestamp)
        status = await budget.charge(tokens=1)
        return status.tokens, status.resets_at

    assert await charge_at(start - moment) == (1, start)
    # The last of them sets the clock back.
    for tokens, when in enumerate([start, start + half_hour, end - half_hour, end - moment, start - moment], 1):
        assert await charge_at(when) == (tokens, end)
    assert (await charge_at(end))[0] == 1
    assert await charge_at(start + half_hour, sw.Budget(1, period=period, timezone=zone)) == (1, end)


@settings(deadline=None)
@given(
    st.sampled_from(sorted(available_timezones())), st.sampled_from(["day", "month"]), st.integers(10**12, 4 * 10**12)
)
def test_periods_follow_each_other_in_every_zone(name, unit, now):
    starts = Calendar(unit, ZoneInfo(name)).starts_around(now)
    assert starts[0] < starts[1] <= now < starts[2] < starts[3]
    assert Calendar(unit, ZoneInfo(name)).starts_around(starts[2])[:3] == starts[1:]
    last, first = (datetime.fromtimestamp(starts[2] // 1000 + shift, ZoneInfo(name)).date() for shift in (-1, 0))
    assert last < first and (unit == "day" or first.day == 1)


def test_a_machine_without_time_zones_is_told_what_to_install():
    program = (
        "import sys; sys.modules['tzdata'] = None\n"
        "import stopwhen; stopwhen.Budget(1, period='day'); print('UTC works')\n"
        "stopwhen.Budget(1, period='day', timezone='Europe/Berlin')"
    )
    environment = {**os.environ, "PYTHONTZPATH": ""}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout == "UTC works\n" and done.stderr.endswith("run `pip install tzdata`.\n")


async def test_any_tzinfo_will_do():
    class Office(tzinfo):
        def utcoffset(self, when):
            return timedelta(hours=1, minutes=7)

        def dst(self, when):
            return timedelta(0)

    resets_at = (await sw.Budget(1, period="day", timezone=Office()).status()).resets_at
    assert (resets_at.hour, resets_at.minute) == (22, 53)


def test_repr():
    assert repr(sw.Budget(5, period="day")) == "Budget(max_total_token=5, period='day')"
    assert repr(sw.Budget(5, period="month", timezone=ZoneInfo("Asia/Tokyo"))).endswith(
        "'month', timezone='Asia/Tokyo')"
    )
