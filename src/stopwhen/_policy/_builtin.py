"""What built-ins share. Each declares its parameters once, in `__init__`, and keeps `x` in `self._x`.

What it has seen of a run is one value, `_stopwhen_state`. The annotation of that name gives its class.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import typing
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, create_model

from .._compat import Component
from ._condition import TerminationCondition
from ._config import PROVIDERS
from ._record import Firing, StopRecord

if TYPE_CHECKING:
    from .._compat import Message

_Self = TypeVar("_Self", bound="BuiltIn")


def parse_number(value: Any) -> Any:
    """A config may hold "10" for 10, as in AutoGen. The constructor rejects what is no number."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value) if value.strip().isdecimal() else float(value)
    return value


def _parse_prices(prices: Any) -> Any:
    if not isinstance(prices, Mapping):
        return prices
    return {key: [*map(parse_number, rates)] if isinstance(rates, list) else rates for key, rates in prices.items()}


_Number = Annotated[Any, BeforeValidator(parse_number)]
_CONFIG_TYPES: dict[Any, Any] = {
    int: _Number,
    float: _Number,
    int | None: _Number,
    float | None: _Number,
    float | Decimal: _Number,
    bool: bool,
    Mapping[str, Sequence[float]] | None: Annotated[Any, BeforeValidator(_parse_prices)],
}


class BuiltIn(TerminationCondition, Component[Any]):
    component_config_schema: ClassVar[type[BaseModel]] = BaseModel  # type: ignore[misc]

    _stopwhen_parameters: ClassVar[dict[str, inspect.Parameter]]
    #: Parameters kept under another name than `_<parameter>`. None marks an alias, which is not kept.
    _stopwhen_stored_as: ClassVar[Mapping[str, str | None]] = {}

    def __init_subclass__(cls, *, module: str | None = None, **kwargs: Any) -> None:
        """`module` is the public home of a built-in. It is part of the stored config format."""
        super().__init_subclass__(**kwargs)
        if "_stopwhen_state" in inspect.get_annotations(cls):
            cls._stopwhen_new_state = inspect.get_annotations(cls, eval_str=True)["_stopwhen_state"]
        if module is None:
            if "component_provider_override" not in vars(cls):
                cls.component_provider_override = None  # or a subclass would reload as its parent
            return
        cls._stopwhen_builtin = cls
        cls.component_provider_override = f"{module}.{cls.__name__}"
        PROVIDERS[cls.component_provider_override] = cls
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        cls._stopwhen_parameters = {
            parameter.name: parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and cls._stopwhen_stored_as.get(parameter.name, "") is not None
        }
        hints = typing.get_type_hints(cls.__init__) if cls._stopwhen_parameters else {}
        fields: dict[str, Any] = {
            name: (
                _CONFIG_TYPES.get(hints[name], Any),
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for name, parameter in cls._stopwhen_parameters.items()
        }
        settings = ConfigDict(extra="forbid", defer_build=True, protected_namespaces=())
        cls.component_config_schema = create_model(f"{cls.__name__}Config", __config__=settings, **fields)

    if TYPE_CHECKING:

        async def check(self, messages: Sequence[Message]) -> str | None: ...

    def _stopwhen_arguments(self) -> dict[str, Any]:
        return {
            name: getattr(self, self._stopwhen_stored_as.get(name) or f"_{name}") for name in self._stopwhen_parameters
        }

    def __repr__(self) -> str:
        if not _takes_builtin_arguments(self):
            return super().__repr__()
        return f"{type(self).__name__}({self._stopwhen_shown()})"

    def _stopwhen_shown(self) -> str:
        shown = []
        for index, (name, value) in enumerate(self._stopwhen_arguments().items()):
            parameter = self._stopwhen_parameters[name]
            if parameter.default is not parameter.empty and value == parameter.default:
                continue
            text = getattr(value, "__name__", None) or repr(value)
            positional = index == 0 and (parameter.default is parameter.empty or name in self._stopwhen_stored_as)
            shown.append(text if positional else f"{name}={text}")
        return ", ".join(shown)

    def _stopwhen_copied(self, original: Any) -> None:
        for name, value in vars(original).items():
            if isinstance(value, list | dict | set) and name not in self._stopwhen_shared:
                self.__dict__[name] = copy.copy(value)

    def _to_config(self) -> BaseModel:
        require_own_config(self, BuiltIn)
        schema: type[BaseModel] = self._stopwhen_builtin.component_config_schema
        return schema.model_construct(**self._stopwhen_json_arguments())

    def _stopwhen_json_arguments(self) -> dict[str, Any]:
        return {name: as_json(value) for name, value in self._stopwhen_arguments().items()}

    @classmethod
    def _from_config(cls: type[_Self], config: Any) -> _Self:
        return cls(**dict(config))


def fired(condition: BuiltIn, reason: str, *, limit: Any = None, observed: Any = None, **details: Any) -> StopRecord:
    return StopRecord(
        reason, condition._stopwhen_builtin.__name__, (Firing(condition, reason, limit, observed, details),)
    )


def in_state(field: str) -> Any:
    """AutoGen's private name for a field of the state, which subclasses read and assign."""
    return property(
        lambda self: getattr(self._stopwhen_state, field),
        lambda self, value: setattr(self._stopwhen_state, field, value),
    )


def require_own_config(condition: BuiltIn, inherited_from: type[BuiltIn]) -> None:
    """A subclass with its own `__init__` could not be rebuilt from the built-in's arguments."""
    if not _takes_builtin_arguments(condition) and type(condition)._to_config is inherited_from._to_config:
        raise NotImplementedError


def _takes_builtin_arguments(condition: BuiltIn) -> bool:
    return type(condition).__init__ is condition._stopwhen_builtin.__init__


def as_json(value: Any) -> Any:
    if isinstance(value, bool | str) or value is None:
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | Decimal):
        return "inf" if math.isinf(value) else float(value)  # JSON has no infinity
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, Iterable) else value
