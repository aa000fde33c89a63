"""What the middleware for agents, model calls and tools has in common."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from agent_framework import Agent, AgentContext, AgentMiddleware, ChatMiddlewareLayer

from ..._run._span import Span

Next = Callable[[], Awaitable[None]]
_Item = TypeVar("_Item")


class Transient:
    """Middleware of one run, whose copies do nothing.

    Agents and clients cache their last middleware, and a copy of one must not take the run along.
    """

    def __reduce__(self) -> tuple[type[_Idle], tuple[()]]:
        return _Idle, ()


class _Idle(AgentMiddleware):
    async def process(self, context: AgentContext, call_next: Next) -> None:
        await call_next()


def is_watchable(agent: object) -> bool:
    """Say whether the agent runs chat middleware, without which a policy cannot see its model calls."""
    return isinstance(agent, Agent) and isinstance(agent.client, ChatMiddlewareLayer)


def check_watchable(agent: object) -> None:
    if not is_watchable(agent):
        culprit = agent.client if isinstance(agent, Agent) else agent
        raise TypeError(
            f"The policy cannot see the model calls of agent {getattr(agent, 'name', None)!r}, because "
            f"{type(culprit).__name__} runs no chat middleware. Use an Agent whose client has ChatMiddlewareLayer."
        )


async def read(stream: AsyncIterator[_Item], span: Span) -> _Item | None:
    """Give a stream's next item, or None at its end. The span holds only this read, and not the reader's own code."""
    with span:
        return await anext(stream, None)


async def stream_of(updates: Iterable[Any] = ()) -> AsyncIterator[Any]:
    for update in updates:
        yield update
