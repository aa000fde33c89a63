"""Stand-ins for the message classes that every supported AutoGen has: same names, fields and JSON."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field

_Self = TypeVar("_Self", bound="BaseMessage")


@dataclass
class RequestUsage:
    prompt_tokens: int
    completion_tokens: int


@dataclass
class FunctionCall:
    id: str
    arguments: str
    name: str


class FunctionExecutionResult(BaseModel):
    content: str
    name: str
    call_id: str
    is_error: bool | None = None


class BaseMessage(BaseModel, ABC):
    @abstractmethod
    def to_text(self) -> str: ...

    def dump(self) -> Mapping[str, Any]:
        return self.model_dump(mode="json")

    @classmethod
    def load(cls: type[_Self], data: Mapping[str, Any]) -> _Self:
        return cls.model_validate(data)


class _Envelope(BaseMessage):
    id: str = Field(default_factory=lambda: str(uuid.uuid4()))
    source: str
    models_usage: RequestUsage | None = None
    metadata: dict[str, str] = {}
    created_at: datetime = Field(default_factory=lambda: datetime.now(timezone.utc))

    def to_text(self) -> str:
        return str(getattr(self, "content", ""))


class BaseChatMessage(_Envelope):
    def to_model_text(self) -> str:
        return self.to_text()


class BaseAgentEvent(_Envelope):
    pass


class TextMessage(BaseChatMessage):
    content: str
    type: Literal["TextMessage"] = "TextMessage"


class MultiModalMessage(BaseChatMessage):
    content: list[Any]
    type: Literal["MultiModalMessage"] = "MultiModalMessage"

    def to_text(self) -> str:
        return "\n".join(part if isinstance(part, str) else "<image>" for part in self.content)


class StopMessage(BaseChatMessage):
    content: str
    type: Literal["StopMessage"] = "StopMessage"


class HandoffMessage(BaseChatMessage):
    content: str
    target: str
    context: list[Any] = Field(default_factory=list)
    type: Literal["HandoffMessage"] = "HandoffMessage"


class ToolCallSummaryMessage(BaseChatMessage):
    content: str
    type: Literal["ToolCallSummaryMessage"] = "ToolCallSummaryMessage"
    tool_calls: list[FunctionCall]
    results: list[FunctionExecutionResult]


class ToolCallRequestEvent(BaseAgentEvent):
    content: list[FunctionCall]
    type: Literal["ToolCallRequestEvent"] = "ToolCallRequestEvent"


class ToolCallExecutionEvent(BaseAgentEvent):
    content: list[FunctionExecutionResult]
    type: Literal["ToolCallExecutionEvent"] = "ToolCallExecutionEvent"


class UserInputRequestedEvent(BaseAgentEvent):
    request_id: str
    content: Literal[""] = ""
    type: Literal["UserInputRequestedEvent"] = "UserInputRequestedEvent"


class MemoryQueryEvent(BaseAgentEvent):
    content: list[Any]
    type: Literal["MemoryQueryEvent"] = "MemoryQueryEvent"


class ModelClientStreamingChunkEvent(BaseAgentEvent):
    content: str
    full_message_id: str | None = None
    type: Literal["ModelClientStreamingChunkEvent"] = "ModelClientStreamingChunkEvent"
