"""The only code that asks whether AutoGen is installed, or which version."""

from importlib import import_module
from typing import Any, Literal, TypeAlias

from ._classes import (
    BaseAgentEvent,
    BaseChatMessage,
    BaseMessage,
    CodeExecutionEvent,
    CodeGenerationEvent,
    Component,
    ComponentModel,
    FunctionCall,
    FunctionExecutionResult,
    HandoffMessage,
    MemoryQueryEvent,
    ModelClientStreamingChunkEvent,
    MultiModalMessage,
    RequestUsage,
    SelectorEvent,
    SelectSpeakerEvent,
    StopMessage,
    StructuredMessage,
    TextMessage,
    ThoughtEvent,
    ToolCallExecutionEvent,
    ToolCallRequestEvent,
    ToolCallSummaryMessage,
    UserInputRequestedEvent,
)
from ._classes import TerminatedException as BaseTerminatedException
from ._classes import TerminationCondition as AnyCondition
from ._detect import AUTOGEN_VERSION, CAN_SUPERVISE, HAS_AUTOGEN

__all__ = [
    "AUTOGEN_VERSION",
    "CAN_SUPERVISE",
    "AnyCondition",
    "BaseAgentEvent",
    "BaseChatMessage",
    "BaseMessage",
    "BaseTerminatedException",
    "CodeExecutionEvent",
    "CodeGenerationEvent",
    "Component",
    "ComponentModel",
    "FunctionCall",
    "FunctionExecutionResult",
    "HandoffMessage",
    "MemoryQueryEvent",
    "ModelClientStreamingChunkEvent",
    "Message",
    "ModelUsageEvent",
    "MultiModalMessage",
    "RequestUsage",
    "SelectSpeakerEvent",
    "SelectorEvent",
    "StopMessage",
    "StructuredMessage",
    "TextMessage",
    "ThoughtEvent",
    "ToolCallExecutionEvent",
    "ToolCallRequestEvent",
    "ToolCallSummaryMessage",
    "UserInputRequestedEvent",
]

Message: TypeAlias = BaseAgentEvent | BaseChatMessage

_autogen_core = import_module("autogen_core") if HAS_AUTOGEN else None


class ModelUsageEvent(BaseAgentEvent):
    """Reports the tokens of one model call, in `models_usage`. A `mid_turn` condition gets one for each call of a run.

    `metadata["model"]` names the model where it is known, and `metadata["estimated"]` is set on an estimate.
    """

    content: Literal[""] = ""
    type: Literal["ModelUsageEvent"] = "ModelUsageEvent"

    def to_text(self) -> str:
        return ""


def text_of(message: Message) -> str:
    """Give the text of a message, as `message.to_text()` does. This also works on AutoGen 0.4.5, which lacks that."""
    if type(message) is TextMessage:
        return message.content
    return message.to_text() if hasattr(message, "to_text") else _text_without_to_text(message)


def autogen_name(kind: type) -> str | None:
    """Give the name of a class that is AutoGen's own. For any other, a user's subclass included, give None."""
    return kind.__name__ if kind.__module__.startswith("autogen_agentchat.") else None


def current_agent_id() -> Any:
    """Give the id of the AutoGen agent or manager that is running, whose `key` names its team. None outside any."""
    try:
        return _autogen_core and _autogen_core.MessageHandlerContext.agent_id()
    except RuntimeError:
        return None


def inside_a_team() -> bool:
    """Say whether the running code was called by an AutoGen team's manager or agent."""
    return current_agent_id() is not None


def load_with_autogen(model: ComponentModel) -> AnyCondition | None:
    """Load a config by AutoGen's rules, which import the module that it names. Gives None without AutoGen."""
    return AnyCondition.load_component(model) if HAS_AUTOGEN else None


def _text_without_to_text(message: Any) -> str:
    """Give what `to_text()` does in AutoGen 0.7, for the versions that lack it."""
    if isinstance(message, MultiModalMessage):
        return "\n".join(part if isinstance(part, str) else "<image>" for part in message.content)
    return str(message.content)


def tool_name(result: FunctionExecutionResult) -> str | None:
    """Give the name of the tool behind a result, or None on AutoGen 0.4.5, where only the request has it."""
    return getattr(result, "name", None)


def tool_failed(result: FunctionExecutionResult) -> bool:
    """Say whether a tool call has failed. AutoGen 0.4.5 has no `is_error`, and marks a failure only in the text."""
    return bool(result.is_error) if hasattr(result, "is_error") else result.content.startswith("Error: ")
