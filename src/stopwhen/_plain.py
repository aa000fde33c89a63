"""Values as a log, a terminal or JSON can take them."""

import dataclasses
import math
from abc import ABCMeta
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import SchemaSerializer, core_schema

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


class _Unprocessed(type(BaseModel)):  # type: ignore[misc]
    """Leaves a class's annotations and defaults to `dataclass`."""

    def __new__(cls, *definition: Any) -> Any:
        return ABCMeta.__new__(cls, *definition)


if TYPE_CHECKING:
    _ModelInName = object
else:

    class _ModelInName(BaseModel, metaclass=_Unprocessed):
        """FastAPI takes a dataclass apart, down to the clients and keys in a condition. Only a model is asked."""

        __copy__ = __deepcopy__ = __iter__ = None
        __str__ = object.__str__

        def __getstate__(self):
            return vars(self)

        def __setstate__(self, state):
            vars(self).update(state)

        def __repr_args__(self):
            return self.to_dict().items()


_AS_DICT = core_schema.plain_serializer_function_ser_schema(
    lambda value: value.to_dict() if isinstance(value, Served) else value
)


class Served(_ModelInName):
    """A dataclass that pydantic, and so FastAPI, gives as its `to_dict()`."""

    __pydantic_serializer__ = SchemaSerializer(core_schema.any_schema(serialization=_AS_DICT))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> core_schema.CoreSchema:
        # Some releases of FastAPI have made a dict of it by then.
        return core_schema.is_instance_schema((cls, dict), cls_repr=cls.__name__, serialization=_AS_DICT)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: object) -> dict[str, Any]:
        return {"type": "object", "title": cls.__name__}

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError
