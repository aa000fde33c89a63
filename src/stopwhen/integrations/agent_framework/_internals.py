"""All that the integration needs from Agent Framework beyond its public interface.

The orchestrations have no public hook for a round, nor for an end without a canned reply. A single agent works without
their package, so it is imported late.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeGuard

from agent_framework import BaseAgent, Executor, FunctionTool, Message, WorkflowExecutor

from .._extras import require_private_names

CORE, ORCHESTRATIONS = ("agent-framework-core", "1.26.*"), ("agent-framework-orchestrations", "1.4.*")


class _Probe(BaseAgent):
    def run(self) -> None:
        """`as_tool` only asks that there is one."""


PRIVATE_NAMES: dict[tuple[str, str], dict[Any, str]] = {
    CORE: {_Probe(name="probe").as_tool(): "_wrapped_agent", "agent_framework._sessions": "_current_run_identity"},
    ORCHESTRATIONS: {
        "agent_framework:AgentExecutor": "_agent",
        "agent_framework_orchestrations:AgentBasedGroupChatOrchestrator": "_agent",
        "agent_framework_orchestrations:BaseGroupChatOrchestrator": (
            "_handle_messages _handle_response _append_messages _broadcast_messages_to_participants"
        ),
        "agent_framework_orchestrations:HandoffAgentExecutor": "_autonomous_mode_turns",
        "agent_framework_orchestrations._handoff": "get_handoff_tool_name",
        "agent_framework_orchestrations._orchestration_request_info": "AgentApprovalExecutor",
    },
}


def check(package: tuple[str, str]) -> None:
    require_private_names(*package, PRIVATE_NAMES[package])


def agent_behind(tool: FunctionTool) -> Any:
    """None unless the tool is from `as_tool()`."""
    return vars(tool).get("_wrapped_agent")


def is_inside_an_agent() -> bool:
    """For agent middleware, which is outside its own agent's run."""
    from agent_framework._sessions import _current_run_identity  # after `check`

    return _current_run_identity() is not None


def is_from_a_provider(message: Message) -> bool:
    """The one private name outside the table: a key in a dict, which no check can find."""
    return "_attribution" in message.additional_properties


def agent_of(executor: Any) -> Any:
    return executor._agent


def set_agent(executor: Any, agent: object) -> None:
    executor._agent = agent


def wrap_rounds(orchestrator: Any, on_input: Callable[..., Any], on_reply: Callable[..., Any]) -> None:
    """Each gets the orchestrator's own handler as its first argument."""
    orchestrator._handle_messages = functools.partial(on_input, orchestrator._handle_messages)
    orchestrator._handle_response = functools.partial(on_reply, orchestrator._handle_response)


def remember(orchestrator: Any, messages: list[Message]) -> None:
    orchestrator._append_messages(messages)


async def broadcast(orchestrator: Any, messages: list[Message], context: object, participants: list[str]) -> None:
    await orchestrator._broadcast_messages_to_participants(messages, context, participants)


def use_up_autonomous_turns(executor: Any) -> None:
    executor._autonomous_mode_turns = sys.maxsize


def handoff_tool_name(target: str) -> str:
    from agent_framework_orchestrations._handoff import get_handoff_tool_name

    return get_handoff_tool_name(target)


def waits_for_approval(executor: Executor) -> TypeGuard[WorkflowExecutor]:
    from agent_framework_orchestrations._orchestration_request_info import AgentApprovalExecutor

    return isinstance(executor, AgentApprovalExecutor)
