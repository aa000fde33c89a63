"""The conditional edge for a graph of the user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import END

from ..._compat import AnyCondition
from ..._run._coverage import warn_of_idle_conditions
from ..._run._driven import DrivenRun
from ..._run._responses import NOT_RUN
from ..._run._span import finders
from ..._validate import condition as checked
from ...conditions import HandoffTermination
from ._edge_run import EdgeRun, not_run
from ._internals import EDGES, RUNS, Invocation, as_router, attached_here, is_state_update, value_at, write
from ._messages import latest_results, open_calls


def unless_stopped(
    policy: AnyCondition,
    then: str | Callable[..., Any] | Runnable[Any, Any],
    *,
    on_stop: str = END,
    messages_key: str = "messages",
) -> Runnable[Any, Any]:
    """Give a path for `add_conditional_edges`: to `on_stop` once `policy` has fired, or else to `then`.

    `then` is a node's name or a routing function, such as `tools_condition`. The state has its messages at
    `messages_key`, with a reducer that appends. A graph's edges that have the same policy object share one run.

    Put it on every edge into a model node, `START` included, because the run and its clocks start at the first such
    edge. Before a tool node it lets open calls through, or answers them as not run after a deadline, a button or a
    veto. Ask for approvals in a node before the edge: a graph that resumes at the tool node passes no edge.
    """
    checked("policy", policy)
    if not ((isinstance(then, str) and then) or callable(then) or isinstance(then, Runnable)):
        raise TypeError(f"then must be a node's name or a routing function, got {then!r}. Pass one, such as 'model'.")
    if not isinstance(on_stop, str) or not on_stop:
        raise TypeError(f"on_stop must be a node's name, got {on_stop!r}. Leave it out to end the graph.")
    if not isinstance(messages_key, str) or not messages_key:
        raise TypeError(f"messages_key must be a key of the state, got {messages_key!r}. Pass one, such as 'messages'.")
    RUNS.require()
    EDGES.require()
    warn_of_idle_conditions(policy, "a graph of your own", HandoffTermination)
    if _edge_runs not in finders:
        finders.append(_edge_runs)
    return _Edge(policy, then if isinstance(then, str) else as_router(then), on_stop, messages_key)


class _Edge(Runnable[Any, Any]):
    name = "unless_stopped"

    def __init__(self, policy: AnyCondition, then: str | Runnable[Any, Any], on_stop: str, key: str) -> None:
        self._policy, self._then, self._on_stop, self._key = policy, then, on_stop, key

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if is_state_update(config or {}):
            return self._on_stop if self._ends_update(input, config or {}) else self._route(input, config)
        invocation, edges = self._find_run(config or {}, blocking=True)
        if not edges.run.wait(edges.may_pass(invocation, input)):
            return self._on_stop
        return edges.run.wait(edges.within_caps(invocation, input, self, self._route(input, config), self._on_stop))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if is_state_update(config or {}):
            return self._on_stop if self._ends_update(input, config or {}) else await self._aroute(input, config)
        invocation, edges = self._find_run(config or {}, blocking=False)
        if not await edges.may_pass(invocation, input):
            return self._on_stop
        return await edges.within_caps(invocation, input, self, await self._aroute(input, config), self._on_stop)

    def _route(self, state: Any, config: RunnableConfig | None) -> Any:
        return self._then if isinstance(self._then, str) else self._then.invoke(state, config)

    async def _aroute(self, state: Any, config: RunnableConfig | None) -> Any:
        return self._then if isinstance(self._then, str) else await self._then.ainvoke(state, config)

    def _ends_update(self, state: Any, config: RunnableConfig) -> bool:
        """Say whether an `update_state` ends the graph, and if so answer the open calls as not run.

        It does if a hard cap has refused some of a response's calls, because the update drops the route with the
        others.
        """
        if not isinstance(messages := value_at(state, self._key), list):
            return False
        is_capped = any(result.content == NOT_RUN for result in latest_results(messages))
        if answers := not_run(open_calls(messages)) if is_capped else []:
            write(config, self._key, answers)
        return bool(answers)

    def _find_run(self, config: RunnableConfig, *, blocking: bool) -> tuple[Invocation, EdgeRun]:
        invocation = Invocation(config)
        edges = EdgeRun.of(invocation, (id(self._policy), self._key), self._policy, self._key, blocking=blocking)
        edges.on_stop = self._on_stop
        return invocation, edges


def _edge_runs() -> Iterator[DrivenRun]:
    """Yield the runs of the graphs whose nodes the running code is in. An edge has no hook around a node."""
    return (found.run for found in attached_here() if isinstance(found, EdgeRun))
