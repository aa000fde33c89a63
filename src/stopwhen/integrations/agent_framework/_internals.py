"""All that the integration needs from Agent Framework beyond its public interface.

The orchestrations have no public hook for a round, nor for an end without a canned reply. A single agent works without
their package, so it is imported late.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeGuard

from agent_framework import Executor, FunctionTool, Message, WorkflowExecutor

from ..._run._span import current
from .._extras import Feature

_Feature = functools.partial(Feature, "agent-framework-orchestrations", "1.4.*")
_PACKAGE = "agent_framework_orchestrations"

GROUP_CHATS = _Feature(
    "for a group chat",
    {
        "agent_framework:AgentExecutor": "_agent",
        f"{_PACKAGE}:AgentBasedGroupChatOrchestrator": "_agent",
        f"{_PACKAGE}:BaseGroupChatOrchestrator": (
            "_handle_messages _handle_response _append_messages _broadcast_messages_to_participants"
        ),
        f"{_PACKAGE}._orchestration_request_info": "AgentApprovalExecutor",
    },
)
HANDOFFS = _Feature(
    "for a handoff workflow",
    {
        "agent_framework:AgentExecutor": "_agent",
        f"{_PACKAGE}:HandoffAgentExecutor": "_autonomous_mode_turns",
        f"{_PACKAGE}._handoff": "get_handoff_tool_name",
    },
)
PARENTS = Feature(
    "agent-framework-core",
    "1.26.*",
    "to tell a parent without a policy of a stop",
    {"agent_framework._sessions": "_current_run_identity"},
)


def agent_behind(tool: FunctionTool) -> Any:
    """Give the agent of an `as_tool()`, or None. HTTP counts the calls of one that this misses."""
    return vars(tool).get("_wrapped_agent")


def is_inside_an_agent() -> bool:
    """Say whether another agent's run is around the running agent middleware, which is outside its own agent's."""
    if not PARENTS:
        return (span := current.get()) is not None and span.is_tool
    from agent_framework._sessions import _current_run_identity

    return _current_run_identity() is not None


def is_from_a_provider(message: Message) -> bool:
    """Say whether a context provider has added the message."""
    return "_attribution" in message.additional_properties


def agent_of(executor: Any) -> Any:
    return executor._agent


def set_agent(executor: Any, agent: object) -> None:
    executor._agent = agent


def wrap_rounds(orchestrator: Any, on_input: Callable[..., Any], on_reply: Callable[..., Any]) -> None:
    """Wrap the orchestrator's handlers of an input and of a reply. Each wrapper's first argument is the handler."""
    orchestrator._handle_messages = functools.partial(on_input, orchestrator._handle_messages)
    orchestrator._handle_response = functools.partial(on_reply, orchestrator._handle_response)


def remember(orchestrator: Any, messages: list[Message]) -> None:
    """Add messages to the orchestrator's conversation, as its own handlers do."""
    orchestrator._append_messages(messages)


async def broadcast(orchestrator: Any, messages: list[Message], context: object, participants: list[str]) -> None:
    await orchestrator._broadcast_messages_to_participants(messages, context, participants)


def use_up_autonomous_turns(executor: Any) -> None:
    """Make an autonomous handoff agent ask the user next."""
    executor._autonomous_mode_turns = sys.maxsize


def handoff_tool_name(target: str) -> str:
    from agent_framework_orchestrations._handoff import get_handoff_tool_name

    return get_handoff_tool_name(target)


def waits_for_approval(executor: Executor) -> TypeGuard[WorkflowExecutor]:
    """Say whether the executor wraps a participant whose replies wait for the user's approval."""
    if not isinstance(executor, WorkflowExecutor):
        return False
    from agent_framework_orchestrations._orchestration_request_info import AgentApprovalExecutor

    return isinstance(executor, AgentApprovalExecutor)
