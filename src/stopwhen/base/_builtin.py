"""What built-ins share. Each declares its parameters once, in `__init__`, and keeps `x` in `self._x`."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import typing
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, create_model

from .._compat import Component
from ._condition import TerminationCondition, Verdict
from ._record import Firing, StopRecord

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..messages import Message

_Self = TypeVar("_Self", bound="BuiltIn")

#: The classes that `load_component` may build unasked, by provider.
PROVIDERS: dict[str, type[BuiltIn]] = {}


def parse_number(value: Any) -> Any:
    """A config may hold "10" for 10, as in AutoGen. The constructor rejects what is no number."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value) if value.strip().isdigit() else float(value)
    return value


_Number = Annotated[Any, BeforeValidator(parse_number)]
_CONFIG_TYPES: dict[Any, Any] = {
    int: _Number,
    float: _Number,
    int | None: _Number,
    float | None: _Number,
    float | Decimal: _Number,
    bool: bool,
}


class BuiltIn(TerminationCondition, Component[Any]):
    component_config_schema: ClassVar[type[BaseModel]] = BaseModel  # type: ignore[misc]

    #: The built-in that this class is or extends.
    _builtin: ClassVar[type[BuiltIn]]
    _parameters: ClassVar[dict[str, inspect.Parameter]]
    #: Parameters kept under another name than `_<parameter>`. None marks an alias, which is not kept.
    _stored_as: ClassVar[Mapping[str, str | None]] = {}
    #: Whether the rule may return something to await.
    _may_wait = False
    #: Whether `_keep_count` must get the messages that come after the rule is no longer asked.
    _keeps_counting: ClassVar[bool] = False
    #: Attributes that `_copy_from` has dealt with, which `fresh()` leaves alone in a subclass too.
    _kept_in_copies: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, *, module: str | None = None, **kwargs: Any) -> None:
        """`module` is the public home of a built-in. It is part of the stored config format."""
        super().__init_subclass__(**kwargs)
        if module is None:
            if "component_provider_override" not in vars(cls):
                cls.component_provider_override = None  # or a subclass would reload as its parent
            return
        cls._builtin = cls
        cls.component_provider_override = f"{module}.{cls.__name__}"
        PROVIDERS[cls.component_provider_override] = cls
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        cls._parameters = {
            parameter.name: parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and cls._stored_as.get(parameter.name, "") is not None
        }
        hints = typing.get_type_hints(cls.__init__) if cls._parameters else {}
        fields: dict[str, Any] = {
            name: (
                _CONFIG_TYPES.get(hints[name], Any),
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for name, parameter in cls._parameters.items()
        }
        settings = ConfigDict(extra="forbid", defer_build=True, protected_namespaces=())
        cls.component_config_schema = create_model(f"{cls.__name__}Config", __config__=settings, **fields)

    if TYPE_CHECKING:

        async def check(self, messages: Sequence[Message]) -> str | None: ...

    def _stop(self, reason: str, *, limit: Any = None, observed: Any = None, **details: Any) -> StopRecord:
        return StopRecord(reason, self._builtin.__name__, (Firing(self, reason, limit, observed, details),))

    def _keep_count(self, messages: Sequence[Message]) -> Verdict:
        """Take note of messages without judging them."""
        return None

    def _account(self) -> Hashable:
        """What `_keep_count` charges."""
        return id(self)

    def _begin_run(self, *, is_copy: bool) -> None:
        """A run starts. `is_copy` if the run made this copy for itself."""

    async def _end_run(self, *, is_copy: bool) -> None:
        """The run has ended, and the reset comes next."""

    def _rehearse(self) -> None:
        """Cut this copy off from anything outside it, such as a shared budget, for a replay."""

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, self._stored_as.get(name) or f"_{name}") for name in self._parameters}

    def _takes_builtin_arguments(self) -> bool:
        return type(self).__init__ is self._builtin.__init__

    def __repr__(self) -> str:
        if not self._takes_builtin_arguments():
            return super().__repr__()
        shown = []
        for index, (name, value) in enumerate(self._arguments().items()):
            parameter = self._parameters[name]
            if parameter.default is not parameter.empty and value == parameter.default:
                continue
            text = getattr(value, "__name__", None) or repr(value)
            positional = index == 0 and (parameter.default is parameter.empty or name in self._stored_as)
            shown.append(text if positional else f"{name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _copy_from(self: _Self, original: _Self) -> None:
        """Finish a `fresh()` copy, which starts with the very attributes of `original`."""
        for name, value in vars(original).items():
            if isinstance(value, list | dict | set):
                self.__dict__[name] = copy.copy(value)

    def _to_config(self) -> BaseModel:
        self._require_own_config(BuiltIn)
        return self._builtin.component_config_schema.model_construct(**self._json_arguments())

    def _require_own_config(self, inherited_from: type[BuiltIn]) -> None:
        """A subclass with its own `__init__` could not be rebuilt from the built-in's arguments."""
        if not self._takes_builtin_arguments() and type(self)._to_config is inherited_from._to_config:
            raise NotImplementedError

    def _json_arguments(self) -> dict[str, Any]:
        return {name: as_json(value) for name, value in self._arguments().items()}

    @classmethod
    def _from_config(cls: type[_Self], config: Any) -> _Self:
        return cls(**dict(config))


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
