"""The only code that touches the private attributes of AutoGen's teams, agents and clients (AutoGen 0.7)."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, Protocol, cast

from autogen_agentchat.agents import (
    AssistantAgent,
    BaseChatAgent,
    CodeExecutorAgent,
    MessageFilterAgent,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from autogen_agentchat.base import ChatAgent, Response, TaskResult, Team, TerminationCondition
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat, SelectorGroupChat
from autogen_core import (
    EVENT_LOGGER_NAME,
    AgentId,
    CancellationToken,
    DefaultTopicId,
    MessageContext,
    trace_invoke_agent_span,
)
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient, LLMMessage

from ..._compat import BaseChatMessage, Message, StopMessage
from .._extras import Feature
from ._drafts import without_cut_code

_TESTED = "0.7.5"

try:
    from autogen_agentchat.teams._group_chat._chat_agent_container import ChatAgentContainer
    from autogen_agentchat.teams._group_chat._events import (
        GroupChatAgentResponse,
        GroupChatRequestPublish,
        GroupChatStart,
        GroupChatTeamResponse,
        SerializableException,
    )
    from autogen_agentchat.teams._group_chat._graph._digraph_group_chat import GraphFlowManager
    from autogen_agentchat.teams._group_chat._magentic_one._magentic_one_orchestrator import MagenticOneOrchestrator
    from autogen_agentchat.teams._group_chat._round_robin_group_chat import RoundRobinGroupChatManager
    from autogen_agentchat.teams._group_chat._selector_group_chat import SelectorGroupChatManager
    from autogen_agentchat.teams._group_chat._swarm_group_chat import SwarmGroupChatManager
    from autogen_agentchat.tools._task_runner_tool import TaskRunnerTool
except ImportError as error:
    raise ImportError(
        f"This AutoGen lacks a part that stopwhen needs ({error}). "
        f"Upgrade stopwhen, or run: pip install 'autogen-agentchat=={_TESTED}'"
    ) from error

__all__ = ["TaskRunnerTool"]

#: These end the event loop at once.
EXITS = (KeyboardInterrupt, SystemExit)

_MANAGERS = (
    RoundRobinGroupChatManager,
    SelectorGroupChatManager,
    SwarmGroupChatManager,
    MagenticOneOrchestrator,
    GraphFlowManager,
)

PRIVATE_NAMES: dict[type | str, str] = {
    BaseGroupChat: """_base_group_chat_manager_class _embedded_runtime _group_chat_manager_name
        _group_chat_manager_topic_type _init _initialized _is_running _participant_topic_types _participants _runtime
        _team_id _termination_condition""",
    SelectorGroupChat: "_candidate_func _model_client _selector_func",
    MagenticOneGroupChat: "_model_client",
    ChatAgentContainer: "_agent _fifo_lock _log_message _message_buffer _message_factory _parent_topic_type",
    RoundRobinGroupChatManager: """_active_speakers _current_turn _next_speaker_index _output_message_queue
        _participant_names _termination_condition""",
    SelectorGroupChatManager: "_previous_speaker",
    GraphFlowManager: "_ready",
    AssistantAgent: "_handoffs _model_client",
    CodeExecutorAgent: "_approval_func _approval_func_is_async",
    UserProxyAgent: "_get_input",
    MessageFilterAgent: "_wrapped_agent",
    SocietyOfMindAgent: "_team",
    TaskRunnerTool: "_task_runner",
    ChatCompletionContext: "_messages",
    # Of autogen_ext, which may not be installed. Each is checked when it is met.
    "BaseAnthropicChatCompletionClient": "_create_args",
    "BaseOpenAIChatCompletionClient": "_create_args",
    "McpWorkbench": "_actor",
}


@functools.cache
def _require_private_names() -> None:
    names = {owner: words for owner, words in PRIVATE_NAMES.items() if isinstance(owner, type)}
    Feature("autogen-agentchat", _TESTED, "to supervise a team", names).require()


@functools.lru_cache(maxsize=256)
def _extension_of(kind: type) -> str | None:
    """Name the class of autogen_ext in the table that `kind` extends, and raise if that lacks its private names."""
    for base in kind.__mro__:
        if base.__name__ in PRIVATE_NAMES and base.__module__.startswith("autogen_ext."):
            Feature("autogen-ext", _TESTED, "to supervise its users", {base: PRIVATE_NAMES[base.__name__]}).require()
            return base.__name__
    return None


def require_supervisable(team: Any) -> None:
    """Raise unless `team` is one of AutoGen's five kinds, with a stock manager and a runtime of its own."""
    _require_private_names()
    if BaseGroupChat not in type(team).__mro__ or not issubclass(team._base_group_chat_manager_class, _MANAGERS):
        raise TypeError(
            f"team must be a RoundRobinGroupChat, SelectorGroupChat, Swarm, MagenticOneGroupChat or GraphFlow, got "
            f"{team!r}. To supervise one agent, wrap it: RoundRobinGroupChat([agent], termination_condition=...)."
        )
    if not team._embedded_runtime:
        raise ValueError(
            f"Team '{team.name}' was given runtime={team._runtime!r}, and a run on a runtime that others own cannot "
            "be ended cleanly. Leave out `runtime=`."
        )


def policy_of(team: BaseGroupChat) -> TerminationCondition | None:
    return team._termination_condition


def participants_of(team: BaseGroupChat) -> Sequence[ChatAgent | Team]:
    return team._participants


def is_pressed(button: object) -> bool:
    """Say whether a button has a press that no run has taken, by the flag that AutoGen's own has too."""
    return bool(getattr(button, "_setted", False))


def handoff_targets(agent: object) -> list[str]:
    return [handoff.target for handoff in agent._handoffs.values()] if isinstance(agent, AssistantAgent) else []


def manager_parts(team: BaseGroupChat) -> list[object]:
    """List the objects through which the manager may make model calls."""
    return [getattr(team, name, None) for name in ("_model_client", "_selector_func", "_candidate_func")]


def team_id(team: Any) -> str:
    return str(team._team_id)


def manager_name(team: BaseGroupChat) -> str:
    return team._group_chat_manager_name


def is_running(team: BaseGroupChat) -> bool:
    return team._is_running


def restarts_on_every_task(team: object) -> bool:
    return getattr(team, "_base_group_chat_manager_class", None) is MagenticOneOrchestrator


def inner_team_of(agent: object) -> Team | None:
    return agent._team if isinstance(agent, SocietyOfMindAgent) else None


def is_stock(agent: object) -> bool:
    """Say whether the agent starts its tools only through workbenches, tools and executors, as AutoGen's own do."""
    return type(agent) in (AssistantAgent, CodeExecutorAgent)


def runs_code(agent: object) -> bool:
    return isinstance(agent, CodeExecutorAgent)


def is_for_a_reply(agent: object, options: dict[str, Any]) -> bool:
    """Say whether a call with these options is for the agent's reply, not for its context, its memory or a retry."""
    if isinstance(agent, AssistantAgent):
        return "json_output" in options and ("tools" in options or "tool_choice" in options)
    return not (isinstance(agent, CodeExecutorAgent) and options.get("json_output"))


def asks_a_person_in(agent: object) -> tuple[str, bool] | None:
    """Give the name of the function in which the agent waits for a person, and whether that is awaited."""
    if isinstance(agent, CodeExecutorAgent) and agent._approval_func is not None:
        return "_approval_func", agent._approval_func_is_async
    return ("_get_input", True) if isinstance(agent, UserProxyAgent) else None


def speaks_with_claude(agent: object) -> bool:
    return (
        _extension_of(_sender(getattr(agent, "_model_client", None)).__class__) == "BaseAnthropicChatCompletionClient"
    )


def thinks_with_claude(agent: object) -> bool:
    thinking = _create_args(getattr(agent, "_model_client", None)).get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") != "disabled"


async def mcp_session_of(workbench: Any) -> object | None:
    """Give an `McpWorkbench`'s session, or None for another workbench. This starts it, as its next call would."""
    if _extension_of(workbench.__class__) != "McpWorkbench":
        return None
    if workbench._actor is None:
        await workbench.start()
    return cast(object, workbench._actor)


def runner_name(tool: TaskRunnerTool) -> str:
    return tool._task_runner.name


async def stored_messages(context: ChatCompletionContext) -> Sequence[LLMMessage]:
    """Give all the messages that a context holds.

    `get_messages()` may trim them, so it serves only for a context with storage of its own.
    """
    return getattr(context, "_messages", None) or await context.get_messages()


def unwrapped(agent: Any) -> Any:
    """Give the agent inside any `MessageFilterAgent`s."""
    while isinstance(agent, MessageFilterAgent):
        agent = agent._wrapped_agent
    return agent


def own_context(agent: Any) -> ChatCompletionContext | None:
    """Give the context in which an agent keeps the messages that it is sent, as soon as it is sent them."""
    agent = unwrapped(agent)
    if isinstance(agent, SocietyOfMindAgent):
        return None
    return next((value for value in vars(agent).values() if isinstance(value, ChatCompletionContext)), None)


def may_store_slowly(agent: Any) -> bool:
    """Say whether an agent is an `AssistantAgent` whose context stores messages in its own way, as in a database."""
    context = own_context(agent) if isinstance(unwrapped(agent), AssistantAgent) else None
    return context is not None and type(context).add_message is not ChatCompletionContext.add_message


def _sender(client: Any) -> Any:
    """Give the client that sends the requests of `client`, which may be a cache."""
    while not hasattr(client, "_create_args") and isinstance(getattr(client, "client", None), ChatCompletionClient):
        client = client.client  # ChatCompletionCache
    return client


def _create_args(client: Any) -> dict[str, Any]:
    client = _sender(client)
    _extension_of(client.__class__)  # raises if a known client has lost the attribute
    return getattr(client, "_create_args", None) or {}  # other clients need not have them


def model_name(client: object, options: dict[str, Any]) -> str | None:
    name = (options.get("extra_create_args") or {}).get("model") or _create_args(client).get("model")
    return name if isinstance(name, str) else None


def as_team_error(error: BaseException) -> BaseException:
    """Give the error that a plain team would raise to its caller."""
    if isinstance(error, EXITS):
        return error
    wrapped = RuntimeError(str(SerializableException.from_exception(cast(Exception, error))))
    wrapped.__cause__ = error
    return wrapped


class Seat:
    """A seat is a participant's place in a running team: its inbox, and its routes to the output and the others."""

    def __init__(self, container: Any, containers: Sequence[Any], manager: Any) -> None:
        self._container, self._containers, self._manager = container, containers, manager
        output: asyncio.Queue[Any] = manager._output_message_queue
        # The runtime's route to the output costs more than all of supervision, and only adds lines to its event log.
        self._shortcut = None if logging.getLogger(EVENT_LOGGER_NAME).isEnabledFor(logging.INFO) else output
        self.participant: ChatAgent | Team = container._agent
        #: Whether the agent has no stream of its own, and so has done all its work before its first event.
        self.replies_at_once = getattr(type(self.participant), "on_messages_stream", None) is (
            BaseChatAgent.on_messages_stream
        )

    def stream(self, token: CancellationToken) -> AsyncGenerator[Message | Response | TaskResult, None]:
        inbox = self.inbox()
        if isinstance(self.participant, Team):
            return self.participant.run_stream(task=inbox or None, cancellation_token=token, output_task_messages=False)
        return self.participant.on_messages_stream(inbox, token)

    def span(self) -> Any:
        return trace_invoke_agent_span(
            agent_name=self.participant.name,
            agent_description=self.participant.description,
            agent_id=str(self._container.id),
        )

    def can_show(self, message: Message) -> bool:
        return bool(self._container._message_factory.is_registered(type(message)))

    async def show(self, message: Message) -> None:
        if self._shortcut is not None and self.can_show(message):
            self._shortcut.put_nowait(message)
        else:
            await self._container._log_message(message)

    def inbox(self) -> list[BaseChatMessage]:
        return list(self._container._message_buffer)

    async def pass_on(self, messages: Sequence[Message]) -> None:
        """Give the others what the participant has said outside a reply. Its next reply will not repeat that."""
        said = [without_cut_code(message) for message in messages if isinstance(message, BaseChatMessage)]
        for container in self._containers:
            if container is not self._container:
                container._message_buffer.extend(said)
        # A graph would take it for the end of the node's work, and start the nodes after it.
        is_graph = isinstance(self._manager, GraphFlowManager)
        keeper: Any = super(GraphFlowManager, self._manager) if is_graph else self._manager
        await keeper.update_message_thread(said)

    def clear_inbox(self, count: int | None = None) -> None:
        del self._container._message_buffer[:count]

    async def hand_in(self, reply: Response | TaskResult) -> None:
        """Publish the participant's reply, on which the manager moves on."""
        self.clear_inbox()
        name = self.participant.name
        if isinstance(reply, Response):
            reply = Response(chat_message=without_cut_code(reply.chat_message), inner_messages=reply.inner_messages)
        event = (
            GroupChatAgentResponse(response=reply, name=name)
            if isinstance(reply, Response)
            else GroupChatTeamResponse(result=reply, name=name)
        )
        await self._container.publish_message(event, topic_id=DefaultTopicId(type=self._container._parent_topic_type))


class Driver(Protocol):
    """A driver takes the turns and makes the decisions of a team that is in a `Harness`."""

    @property
    def is_ending(self) -> bool: ...

    async def take_turn(self, seat: Seat) -> None: ...

    async def verdict(self, batch: Sequence[Message], *, is_task: bool) -> StopMessage | None: ...

    async def manage(self, work: Callable[[], Awaitable[Any]]) -> Any: ...

    def fail(self, error: BaseException) -> None: ...


class Harness:
    """A harness routes a team's turns and checks through a driver for one run, as the manager's condition."""

    def __init__(self, team: BaseGroupChat, driver: Driver, *, terminated: bool) -> None:
        self.terminated = terminated
        self._team, self._driver = team, driver
        self._manager: Any = None
        self._overrides: list[tuple[Any, str]] = []
        self._handling_task = False
        self._speaker_before: str | None = None

    async def __call__(self, batch: Sequence[Message]) -> StopMessage | None:
        return await self._driver.verdict(batch, is_task=self._handling_task)

    async def reset(self) -> None:
        """Do nothing: the driver resets the real condition, however the run ends."""

    async def attach(self) -> None:
        team = self._team
        if not team._initialized:
            await team._init(team._runtime)
        containers = [await self._instance(topic) for topic in team._participant_topic_types]
        self._manager = await self._instance(team._group_chat_manager_topic_type)
        for container in containers:
            self._attach_container(container, Seat(container, containers, self._manager))
        self._manager._termination_condition = self
        self._attach_manager(self._manager)

    async def _instance(self, topic: str) -> Any:
        return await self._team._runtime.try_get_underlying_agent_instance(AgentId(topic, self._team._team_id))

    def _override(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        setattr(owner, name, replacement)
        self._overrides.append((owner, name))

    def _attach_container(self, container: Any, seat: Seat) -> None:
        handle = container.on_message_impl

        async def take_turn() -> None:
            await container._fifo_lock.acquire()
            try:
                await self._driver.take_turn(seat)
            finally:
                container._fifo_lock.release()

        def on_message(message: Any, ctx: MessageContext) -> Any:
            return take_turn() if type(message) is GroupChatRequestPublish else handle(message, ctx)

        self._override(container, "on_message_impl", on_message)

    def _attach_manager(self, manager: Any) -> None:
        handle, select = manager.on_message_impl, manager.select_speaker

        async def guarded(message: Any, ctx: MessageContext) -> None:
            # An error that escaped would shut the runtime down with messages still in it.
            is_start = self._handling_task = type(message) is GroupChatStart
            try:
                await handle(message, ctx)
            except asyncio.CancelledError:
                if not self._driver.is_ending:
                    raise
            except BaseException as error:
                self._driver.fail(error if is_start else as_team_error(error))
                if isinstance(error, EXITS) and not is_start:  # at the start, AutoGen hands them to the caller
                    raise

        def on_message(message: Any, ctx: MessageContext) -> Any:
            moves_on = type(message) in (GroupChatStart, GroupChatAgentResponse, GroupChatTeamResponse)
            return guarded(message, ctx) if moves_on else handle(message, ctx)

        async def select_speaker(thread: Sequence[Message]) -> Any:
            self._speaker_before = manager._previous_speaker
            return await self._driver.manage(lambda: select(thread))

        self._override(manager, "on_message_impl", on_message)
        if isinstance(manager, SelectorGroupChatManager):
            self._override(manager, "select_speaker", select_speaker)

    def detach(self) -> None:
        """Undo `attach`, and give each unfinished turn back to its speaker.

        AutoGen would go on waiting for that speaker, and end every later run after one reply. A selector or an
        orchestrator chooses anew.
        """
        for owner, name in self._overrides:
            delattr(owner, name)
        manager = self._manager
        if manager is None:
            return
        manager._termination_condition = self._team._termination_condition
        unfinished, manager._active_speakers = manager._active_speakers, []
        manager._current_turn = 0
        if not unfinished:
            return
        if isinstance(manager, GraphFlowManager):
            manager._ready.extendleft(name for name in reversed(unfinished) if name not in manager._ready)
        elif isinstance(manager, RoundRobinGroupChatManager):
            manager._next_speaker_index = manager._participant_names.index(unfinished[0])
        elif isinstance(manager, SelectorGroupChatManager):
            manager._previous_speaker = self._speaker_before
