"""When a budget starts anew. Times are milliseconds since the Unix epoch."""

from __future__ import annotations

import bisect
import zoneinfo
from datetime import date, datetime, timedelta, timezone, tzinfo
from typing import Literal

from .._validate import did_you_mean, shown

Period = timedelta | Literal["day", "month"]

_MILLISECOND, _LONGEST = timedelta(milliseconds=1), timedelta(days=36500)
_EPOCH = date(1970, 1, 1)
_DAY, _QUARTER_HOUR = 86400, 900
_EXAMPLE = "For example: period='day', period='month' or period=timedelta(hours=1)."


class Fixed:
    """A period that starts at each multiple of its length."""

    def __init__(self, length: timedelta) -> None:
        self.length, self.ms = length, length // _MILLISECOND

    def end(self, now: int) -> int:
        return (now // self.ms + 1) * self.ms

    def arguments(self) -> dict[str, object]:
        return {"period": self.length}


class Calendar:
    """A period that starts at the first moment of each local day or month."""

    def __init__(self, unit: str, zone: tzinfo) -> None:
        self.unit, self.zone = unit, zone
        #: A name for the zone that every process reads alike, if it has one.
        self.zone_name = _name_of(zone)
        self._latest = (0, 0, 0, 0)

    def end(self, now: int) -> int:
        return self.starts_around(now)[2]

    def starts_around(self, now: int) -> tuple[int, int, int, int]:
        """Give four starts: of the period before the one that holds `now`, of that one, and of the next two."""
        known = self._latest
        if not known[1] <= now < known[2]:
            today = self._date_at(now // 1000)
            # A set, because a zone that crosses the date line skips a whole day.
            starts = sorted({self._start_of(self._first_day(today, shift)) for shift in range(-2, 4)})
            index = bisect.bisect_right(starts, now)
            known = self._latest = (starts[index - 2], starts[index - 1], starts[index], starts[index + 1])
        return known

    def arguments(self) -> dict[str, object]:
        if self.zone is timezone.utc:
            return {"period": self.unit}
        is_iana = self.zone_name is not None and not isinstance(self.zone, timezone)
        return {"period": self.unit, "timezone": self.zone_name if is_iana else self.zone}

    def _first_day(self, today: date, shift: int) -> date:
        if self.unit == "day":
            return today + timedelta(shift)
        year, month = divmod(today.year * 12 + today.month - 1 + shift, 12)
        return date(year, month + 1, 1)

    def _start_of(self, day: date) -> int:
        """Find the first moment of a local day. That takes a search, since midnight may be skipped or come twice."""
        utc_midnight = (day - _EPOCH).days * _DAY
        quarters = range(utc_midnight - _DAY, utc_midnight + 2 * _DAY, _QUARTER_HOUR)
        inside = next(second for second in quarters if self._date_at(second) >= day)
        seconds = range(inside - _QUARTER_HOUR, inside + 1)
        return seconds[bisect.bisect_left(seconds, day, key=self._date_at)] * 1000

    def _date_at(self, second: int) -> date:
        return datetime.fromtimestamp(second, self.zone).date()


def checked_period(period: Period | None, zone: str | tzinfo | None) -> Fixed | Calendar | None:
    if isinstance(period, str):
        if period not in ("day", "month"):
            raise ValueError(f"period must be 'day', 'month' or a timedelta, got {shown(period)}. {_EXAMPLE}")
        return Calendar("day" if period == "day" else "month", _checked_zone(zone))
    if period is not None and not isinstance(period, timedelta):
        raise TypeError(f"period must be 'day', 'month' or a timedelta, got {shown(period)}. {_EXAMPLE}")
    if zone is not None:
        raise ValueError(
            f"timezone={shown(zone)} has no effect with period={period!r}. "
            "Pass period='day' or period='month', or leave timezone out."
        )
    if period is not None and not _MILLISECOND <= period <= _LONGEST:
        raise ValueError(f"period must be from 1 ms to 100 years, got {period!r}. Pass None for no period.")
    return None if period is None else Fixed(period)


def _checked_zone(zone: str | tzinfo | None) -> tzinfo:
    if zone is None or (zone if isinstance(zone, str) else _name_of(zone)) in ("UTC", "Etc/UTC"):
        return timezone.utc  # which needs no time zone database
    if isinstance(zone, str):
        return _zone_named(zone)
    if not isinstance(zone, tzinfo):
        raise TypeError(
            f"timezone must be an IANA name or a tzinfo, got {shown(zone)}. For example: timezone='Europe/Berlin'."
        )
    try:
        datetime.fromtimestamp(_DAY, zone)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"timezone {shown(zone)} cannot convert from UTC. Pass an IANA name, such as 'Europe/Berlin'."
        ) from error
    return timezone(zone.utcoffset(None)) if isinstance(zone, timezone) else zone


def _zone_named(name: str) -> tzinfo:
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        known = zoneinfo.available_timezones()
    fix = did_you_mean(name, known) or " Pass an IANA name, such as 'Europe/Berlin', or a tzinfo."
    if not known:
        fix = " This machine has no time zone database: run `pip install tzdata`."
    raise ValueError(f"timezone {shown(name)} is not a known time zone.{fix}")


def _name_of(zone: object) -> str | None:
    if isinstance(zone, timezone):
        return timezone(zone.utcoffset(None)).tzname(None)  # such as UTC+05:30
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's, or pytz's
    return name if isinstance(zone, tzinfo) and isinstance(name, str) else None


def stored_zone(name: str) -> str | tzinfo:
    """Turn a stored `zone_name` back into a `timezone` argument."""
    if isinstance(name, str) and name.startswith(("UTC+", "UTC-")):
        return datetime.strptime(name, "UTC%z").tzinfo or name
    return name
