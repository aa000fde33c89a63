"""AutoGen's classes where it has them, and stand-ins otherwise. Type checkers read `_classes.pyi` instead."""

# ruff: noqa: F401

from ._detect import HAS_AUTOGEN
from ._later_messages import (
    CodeExecutionEvent,
    CodeGenerationEvent,
    SelectorEvent,
    SelectSpeakerEvent,
    StructuredMessage,
    ThoughtEvent,
)

if HAS_AUTOGEN:
    from autogen_agentchat.base import TerminatedException, TerminationCondition
    from autogen_agentchat.messages import (
        BaseAgentEvent,
        BaseChatMessage,
        BaseMessage,
        HandoffMessage,
        MemoryQueryEvent,
        ModelClientStreamingChunkEvent,
        MultiModalMessage,
        StopMessage,
        TextMessage,
        ToolCallExecutionEvent,
        ToolCallRequestEvent,
        ToolCallSummaryMessage,
        UserInputRequestedEvent,
    )
    from autogen_core import Component, ComponentModel, FunctionCall
    from autogen_core.models import FunctionExecutionResult, RequestUsage
else:
    from ._standalone_base import Component, ComponentModel, TerminatedException, TerminationCondition
    from ._standalone_messages import (
        BaseAgentEvent,
        BaseChatMessage,
        BaseMessage,
        FunctionCall,
        FunctionExecutionResult,
        HandoffMessage,
        MemoryQueryEvent,
        ModelClientStreamingChunkEvent,
        MultiModalMessage,
        RequestUsage,
        StopMessage,
        TextMessage,
        ToolCallExecutionEvent,
        ToolCallRequestEvent,
        ToolCallSummaryMessage,
        UserInputRequestedEvent,
    )
