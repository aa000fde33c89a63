"""Values as a log, a terminal or JSON can take them."""

import dataclasses
import math
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from pydantic_core import core_schema

from ._validate import shown

_DEEPEST = 8


def one_line(text: str, most: int = 2000) -> str:
    """Line breaks, escape sequences and other characters that do not print are spelt out."""
    text = text if len(text) <= most else f"{text[: most - 3]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(value: object, depth: int = 0) -> Any:
    """JSON data. Infinity is None, as for no limit, and any other object is described."""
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
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("stopwhen."):
        value = vars(value)
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < _DEEPEST:
        return [plain(item, depth + 1) for item in value]
    return shown(value)


class Served:
    """Lets pydantic, and so a FastAPI route that names the class, give it as its `to_dict()`."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> core_schema.CoreSchema:
        as_dict = core_schema.plain_serializer_function_ser_schema(
            lambda value: value.to_dict() if isinstance(value, Served) else value
        )
        return core_schema.no_info_plain_validator_function(cls._stopwhen_checked, serialization=as_dict)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: object) -> dict[str, Any]:
        return {"type": "object", "title": cls.__name__}

    @classmethod
    def _stopwhen_checked(cls, value: object) -> object:
        if not isinstance(value, cls | dict):  # a dict is what some releases of FastAPI have made of it by then
            raise ValueError(f"must be a {cls.__name__}")
        return value

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError
