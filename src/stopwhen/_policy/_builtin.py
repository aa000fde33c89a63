"""The base class of the built-in conditions. It derives a `repr` and a config from their `__init__`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import typing
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, create_model

from .._compat import Component, ComponentModel
from ._condition import TerminationCondition
from ._config import PROVIDERS
from ._tree import Branch

_Self = TypeVar("_Self", bound="BuiltIn")


class _DerivedSchema:
    """Builds a class's config schema when it is first asked for, which keeps the import quick."""

    def __get__(self, condition: object, kind: type[BuiltIn]) -> type[BaseModel]:
        return BaseModel if kind._stopwhen_builtin is None else _schema_of(kind._stopwhen_builtin)


class BuiltIn(TerminationCondition, Component[Any]):
    """A built-in keeps each argument `x` in `self._x`, and its state in attributes that `reset` assigns anew.

    Users subclass it with private names of their own, so state that AutoGen has no name for is in `self.__x`.
    """

    component_config_schema: ClassVar[type[BaseModel]] = _DerivedSchema()  # type: ignore[misc, assignment]
    #: The parameters of `__init__` that are no part of the config, such as an alias or a client.
    not_in_config: ClassVar[tuple[str, ...]] = ()
    _stopwhen_builtin: ClassVar[Any] = None

    def __init_subclass__(cls, *, module: str | None = None, **kwargs: Any) -> None:
        """Register a built-in under its public `module`, which is part of the stored config format."""
        super().__init_subclass__(**kwargs)
        if module is not None:
            cls._stopwhen_builtin, cls.component_provider_override = cls, f"{module}.{cls.__name__}"
            PROVIDERS[cls.component_provider_override] = cls
        elif "component_provider_override" not in vars(cls):
            cls.component_provider_override = None  # or a subclass would reload as its parent

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            if cls._stopwhen_builtin is None:
                raise TypeError(f'{cls.__name__} must name its public module: (BuiltIn, module="stopwhen.conditions").')
            self = super().__new__(cls, *args, **kwargs)
            # A subclass's own `__init__` need not call ours, so its state gets its first values from the reset.
            reset = None if issubclass(cls, Branch) else cls._stopwhen_builtin._stopwhen_methods.get("reset")
            if reset is not None and not takes_builtin_arguments(self):
                reset(self)
            return self

    def config_arguments(self) -> dict[str, Any]:
        """Give the arguments that the `repr` and the config show."""
        return {name: getattr(self, f"_{name}") for name in parameters_of(self._stopwhen_builtin)}

    def __repr__(self) -> str:
        if not takes_builtin_arguments(self):
            return super().__repr__()
        return f"{type(self).__name__}({shown_arguments(self)})"

    def _to_config(self) -> BaseModel:
        return config_of(self, BuiltIn)

    @classmethod
    def _from_config(cls: type[_Self], config: Any) -> _Self:
        return cls(**dict(config))


def takes_builtin_arguments(condition: BuiltIn) -> bool:
    """Whether the condition has its built-in's `__init__`, and so can be rebuilt from the same arguments."""
    return type(condition).__init__ is condition._stopwhen_builtin.__init__


@functools.cache
def parameters_of(kind: type[BuiltIn]) -> dict[str, inspect.Parameter]:
    """Give the named parameters of a built-in that its config holds."""
    return {
        parameter.name: parameter
        for parameter in list(inspect.signature(kind.__init__).parameters.values())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and parameter.name not in kind.not_in_config
    }


def shown_arguments(condition: BuiltIn) -> str:
    """Write the arguments that differ from their defaults. The first needs no name if it is required, or is a text."""
    parameters, shown = parameters_of(condition._stopwhen_builtin), []
    for index, (name, value) in enumerate(condition.config_arguments().items()):
        is_required = parameters[name].default is inspect.Parameter.empty
        if is_required or value != parameters[name].default:
            text = getattr(value, "__name__", None) or repr(value)
            shown.append(text if index == 0 and (is_required or name == "text") else f"{name}={text}")
    return ", ".join(shown)


def config_of(condition: BuiltIn, asked_by: type[BuiltIn], **others: Any) -> BaseModel:
    """Give a built-in's config, for the `_to_config` of the class `asked_by`, which adds or replaces `others`.

    Raises NotImplementedError for a subclass with its own `__init__` and no `_to_config`, which could not be rebuilt.
    """
    if not takes_builtin_arguments(condition) and type(condition)._to_config is asked_by._to_config:
        raise NotImplementedError
    arguments = {name: as_json(value) for name, value in condition.config_arguments().items()}
    return _schema_of(condition._stopwhen_builtin).model_construct(**arguments | others)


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


def parse_number(value: Any) -> Any:
    """Read "10" as 10, which a config may hold as in AutoGen. The constructor rejects what is no number."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value) if value.strip().isdecimal() else float(value)
    return value


def _parse_prices(prices: Any) -> Any:
    if not isinstance(prices, Mapping):
        return prices
    return {key: [*map(parse_number, rates)] if isinstance(rates, list) else rates for key, rates in prices.items()}


_Number = Annotated[Any, BeforeValidator(parse_number)]
#: How a config's value is read, by its parameter's annotation. Any other is left to the constructor.
_CONFIG_TYPES: dict[Any, Any] = {
    int: _Number,
    float: _Number,
    int | None: _Number,
    float | None: _Number,
    float | Decimal: _Number,
    bool: bool,
    Mapping[str, Sequence[float]] | None: Annotated[Any, BeforeValidator(_parse_prices)],
}


@functools.cache
def _schema_of(kind: type[BuiltIn]) -> type[BaseModel]:
    hints = typing.get_type_hints(kind.__init__) if parameters_of(kind) else {}
    fields: dict[str, Any] = {
        name: (_CONFIG_TYPES.get(hints[name], Any), ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in parameters_of(kind).items()
    }
    if issubclass(kind, Branch):
        fields["conditions"] = (list[ComponentModel], ...)
    settings = ConfigDict(extra="forbid", protected_namespaces=())
    return create_model(f"{kind.__name__}Config", __config__=settings, **fields)
