"""The one message vocabulary: AutoGen's classes when it is installed, equivalents otherwise."""

from typing import Literal, TypeAlias

from ._compat import (
    BaseAgentEvent,
    BaseChatMessage,
    BaseMessage,
    CodeExecutionEvent,
    CodeGenerationEvent,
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
    text_without_to_text,
)

__all__ = [
    "Message",
    "text_of",
    "BaseMessage",
    "BaseChatMessage",
    "BaseAgentEvent",
    "TextMessage",
    "MultiModalMessage",
    "StructuredMessage",
    "StopMessage",
    "HandoffMessage",
    "ToolCallSummaryMessage",
    "ToolCallRequestEvent",
    "ToolCallExecutionEvent",
    "ThoughtEvent",
    "CodeGenerationEvent",
    "CodeExecutionEvent",
    "MemoryQueryEvent",
    "ModelClientStreamingChunkEvent",
    "SelectorEvent",
    "SelectSpeakerEvent",
    "UserInputRequestedEvent",
    "ModelUsageEvent",
    "FunctionCall",
    "FunctionExecutionResult",
    "RequestUsage",
]

Message: TypeAlias = BaseAgentEvent | BaseChatMessage


class ModelUsageEvent(BaseAgentEvent):
    """The tokens of one model call, in `models_usage`. `metadata["model"]` names the model where it is known."""

    content: Literal[""] = ""
    type: Literal["ModelUsageEvent"] = "ModelUsageEvent"

    def to_text(self) -> str:
        return ""


def text_of(message: Message) -> str:
    """`message.to_text()`, also on the AutoGen versions that lack it."""
    if type(message) is TextMessage:
        return message.content
    return message.to_text() if hasattr(message, "to_text") else text_without_to_text(message)
