"""Stand-ins for AutoGen's condition and component base classes."""

from abc import ABC
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

if TYPE_CHECKING:
    from ._standalone_messages import BaseAgentEvent, BaseChatMessage, StopMessage

_Config = TypeVar("_Config", bound=BaseModel)


class ComponentModel(BaseModel):
    provider: str
    component_type: str | None = None
    version: int | None = None
    component_version: int | None = None
    description: str | None = None
    label: str | None = None
    config: dict[str, Any]


class Component(Generic[_Config]):
    """Marks a class that has `component_config_schema`, `_to_config` and `_from_config`."""


class TerminatedException(BaseException):
    pass


class TerminationCondition(ABC):  # noqa: B024 - subclasses may still declare abstract methods
    component_type: ClassVar[str] = "termination"
    component_version: ClassVar[int] = 1
    component_provider_override: ClassVar[str | None] = None
    component_description: ClassVar[str | None] = None
    component_label: ClassVar[str | None] = None

    def _to_config(self) -> BaseModel:
        raise NotImplementedError

    if TYPE_CHECKING:  # what can be asked of an `AnyCondition`. Our subclass defines it all

        @property
        def terminated(self) -> bool: ...
        async def __call__(self, messages: Sequence[BaseAgentEvent | BaseChatMessage]) -> StopMessage | None: ...
        def reset(self) -> Any: ...
        def __or__(self, other: "TerminationCondition") -> "TerminationCondition": ...
        def __and__(self, other: "TerminationCondition") -> "TerminationCondition": ...
        def dump_component(self) -> ComponentModel: ...
