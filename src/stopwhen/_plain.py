"""Convert any value to a form that a log, a terminal, JSON or a pickle can take."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from ._validate import shown

_DEEPEST = 8
_COLLECTIONS = (list, tuple, set, frozenset)


def one_line(text: str, most: int = 2000) -> str:
    """Shorten `text`, and spell out line breaks, escape sequences and other characters that do not print."""
    text = text if len(text) <= most else f"{text[: most - 3]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(value: object, depth: int = 0) -> Any:
    """Give `value` as JSON data. Infinity is None, as for no limit, and any other object is described."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, date):
        return value.isoformat()
    if _is_our_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS) and depth < _DEEPEST:
        return [plain(item, depth + 1) for item in value]
    return shown(value)


def texts_in(value: object, depth: int = 0) -> Iterator[str]:
    """Yield the free text that `plain` would give for `value`: strings, keys and the descriptions of objects."""
    if isinstance(value, Mapping) and depth < _DEEPEST:
        value = [*value, *value.values()]
    if isinstance(value, _COLLECTIONS) and depth < _DEEPEST:
        for item in value:
            yield from texts_in(item, depth + 1)
    elif not (isinstance(value, Real | Decimal | date | None) or _is_our_dataclass(value)):
        yield value if isinstance(value, str) else shown(value)


def picklable(value: object, depth: int = 0) -> Any:
    """Give `value` with a description in place of each part that is not plain data."""
    if type(value) in (type(None), bool, int, float, str, bytes, Decimal) or isinstance(value, date):
        return value
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {picklable(key, _DEEPEST): picklable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, _COLLECTIONS) and depth < _DEEPEST:
        kind = next(kind for kind in _COLLECTIONS if isinstance(value, kind))
        return kind(picklable(item, depth + 1) for item in value)
    return value if _is_our_dataclass(value) else plain(value, depth)


def _is_our_dataclass(value: object) -> bool:
    """Whether the value is one of the ledger's, such as a `BudgetStatus`, which hold only figures."""
    return dataclasses.is_dataclass(value) and type(value).__module__.startswith("stopwhen._ledger.")
