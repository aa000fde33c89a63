"""Everything that we use of LangGraph's private parts.

No public hook runs when a graph fails, is cancelled or is interrupted, and the only public way to leave an agent's loop
costs one or two graph nodes in every step.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from importlib.metadata import version
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._runnable import coerce_to_runnable
from langgraph.constants import START
from langgraph.types import Command

_GO_TO = "branch:to:"
_SEND = "__pregel_tasks"
_USED = (
    "stack",
    "input",
    "config",
    "stop",
    "channels",
    "nodes",
    "tasks",
    "tick",
    "after_tick",
    "checkpoint_pending_writes",
)


def as_router(function: Any) -> Runnable[Any, Any]:
    """Gives a routing function `config` and `runtime` if it asks, as `add_conditional_edges` does."""
    return coerce_to_runnable(function, name=None, trace=True)


class Invocation:
    """The call of `invoke`, `stream` or the like that `config` belongs to. A subgraph has its own."""

    def __init__(self, config: RunnableConfig | None) -> None:
        self._config: Mapping[str, Any] = config or {}
        self._conf = self._config.get("configurable", {})
        if "__pregel_task_id" not in self._conf:
            raise RuntimeError("A policy can be asked only while a graph runs. Use the graph's `invoke` or `stream`.")
        try:
            self._loop = self._conf["__pregel_call"].keywords["schedule_task"].__self__
        except (KeyError, AttributeError) as error:
            raise _unsupported() from error

    @property
    def attached(self) -> dict[Hashable, Any]:
        """A place for what lives as long as the invocation, and is neither state nor checkpointed."""
        if "_stopwhen" not in vars(self._loop) and not all(hasattr(self._loop, name) for name in _USED):
            raise _unsupported()
        attached: dict[Hashable, Any] = vars(self._loop).setdefault("_stopwhen", {})
        return attached

    @property
    def exit_stack(self) -> ExitStack | AsyncExitStack:
        """It unwinds however the invocation ends."""
        stack: ExitStack | AsyncExitStack = self._loop.stack
        return stack

    @property
    def is_resumed(self) -> bool:
        return self._loop.input is None or isinstance(self._loop.input, Command) or self._is_resumed_by_parent

    @property
    def answers_interrupt(self) -> bool:
        given = self._loop.input
        return given.resume is not None if isinstance(given, Command) else self._is_resumed_by_parent

    @property
    def _is_resumed_by_parent(self) -> bool:
        """A resumed subgraph is given its input again, so only its checkpoint tells."""
        config = self._loop.config
        began_at_checkpoint = self._loop.stop > config["recursion_limit"]
        namespace = config["configurable"].get("checkpoint_ns", "")
        # A namespace with a task's id in it serves one call. Another keeps a conversation over many.
        resumes = ":" in namespace.rpartition("|")[2] or config["configurable"].get("__pregel_resuming")
        return bool(namespace and began_at_checkpoint and resumes)

    @property
    def task_id(self) -> str:
        return str(self._conf["__pregel_task_id"])

    @property
    def task_was_paused(self) -> bool:
        """Whether this task ran before, and called `interrupt()`."""
        return any(write[:2] == (self.task_id, "__interrupt__") for write in self._loop.checkpoint_pending_writes)

    @property
    def at_start(self) -> bool:
        return bool(self._config.get("metadata", {}).get("langgraph_node") == START)

    def given(self, key: str) -> list[Any]:
        """The messages in the input, as the caller wrote them."""
        given = self._loop.input.update if isinstance(self._loop.input, Command) else self._loop.input
        messages = given.get(key) if isinstance(given, Mapping) else getattr(given, key, None)
        return messages if isinstance(messages, list) else [] if messages is None else [messages]

    def committed(self, key: str) -> Sequence[Any]:
        """The messages in the state, without those of the step in progress."""
        channel = self._loop.channels.get(key)
        return channel.get() if channel is not None and channel.is_available() else ()

    def write(self, key: str, value: object) -> None:
        self._conf["__pregel_send"]([(key, value)])

    def finish_stream_if(self, will_raise: Callable[[], bool]) -> None:
        """Add an empty step before an error: a stream gets a step's values in the next, or after a clean exit."""
        loop, tick = self._loop, self._loop.tick

        def tick_or_flush() -> bool:
            if tick():
                return True
            if loop.tasks or not will_raise():
                return False
            loop.tick = loop.after_tick = lambda: False
            return True

        loop.tick = tick_or_flush
        for name in ("tick", "after_tick"):
            loop.stack.callback(vars(loop).pop, name, None)

    def leave_agent_when(self, stopped: Callable[[], bool], at_once: Callable[[], bool]) -> None:
        """Turn each way back to the model into `jump_to: "end"` once `stopped()`, and every way if `at_once()`."""
        loop, after_tick = self._loop, self._loop.after_tick

        def reroute_then_tick() -> None:
            if stopped():
                _reroute(loop, at_once())
            after_tick()

        loop.after_tick = reroute_then_tick
        # The loop holds the whole history, which should not have to wait for the cycle collector.
        loop.stack.callback(vars(loop).pop, "after_tick", None)


def _reroute(loop: Any, at_once: bool) -> None:
    def is_barred(channel: str) -> bool:
        if at_once:
            return channel == _SEND or channel.startswith(_GO_TO)
        return channel == f"{_GO_TO}model" or (channel.startswith(_GO_TO) and channel.endswith(".before_model"))

    # These hooks run in reverse order.
    exits = [name for name in loop.nodes if name.endswith(".after_agent")][-1:]
    for task in loop.tasks.values():
        kept = [write for write in task.writes if not is_barred(write[0])]
        if len(kept) < len(task.writes):
            if not task.name.endswith(".after_agent"):
                kept += [(f"{_GO_TO}{name}", None) for name in exits]
            task.writes.clear()
            task.writes.extend(kept)


def _unsupported() -> RuntimeError:
    return RuntimeError(
        f"stopwhen cannot follow a run in LangGraph {version('langgraph')}, so the policy cannot be enforced. "
        "Upgrade stopwhen, or run: pip install 'langgraph==1.3.*'"
    )
