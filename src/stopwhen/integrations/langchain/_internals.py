"""All that the integration needs from LangGraph and LangChain beyond their public interfaces.

No public hook runs when a graph fails, is cancelled or is interrupted, and the only public way to leave an agent's loop
costs one or two graph nodes in every step. So an `Invocation` reaches LangGraph's own loop through a task's config.
That loop calls `tick` to plan a step's tasks, and `after_tick` to commit their writes. A task names the next node by a
write too, so rewriting its writes between the two reroutes the graph.
"""

from __future__ import annotations

import dataclasses
import functools
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from typing import Any, Protocol

from langchain.agents import factory
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants
from langgraph.constants import END, TAG_HIDDEN
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from .._extras import Feature

_LOOP = "langgraph.pregel._loop:AsyncPregelLoop"
_Feature = functools.partial(Feature, "langgraph", "1.3.*")

RUNS = _Feature(
    "to follow a run",
    {
        _constants: "CONFIG_KEY_CALL CONFIG_KEY_RESUMING",
        _LOOP: "after_tick channels config input nodes stack step stop tasks tick",
    },
)
PAUSES = _Feature(
    "to go on after an interrupt",
    {_constants: "INTERRUPT", _LOOP: "_initial_checkpoint_config checkpoint_pending_writes checkpointer put_writes"},
)
EDGES = _Feature(
    "for the edges of your own graph",
    {
        _constants: "CONFIG_KEY_SEND TASKS",
        "langgraph._internal._runnable": "coerce_to_runnable",
        ToolNode: "_messages_key",
    },
)
TYPED_ANSWERS = Feature(
    "langchain", "1.7.*", "to wrap up an agent with a `response_format`", {factory: "_supports_provider_strategy"}
)
#: A task's write: a channel and a value.
Write = tuple[str, Any]
_OUR_CHANNEL = "__stopwhen__"
#: A write to this channel, followed by a node's name, runs that node in the next step.
_GO_TO = "branch:to:"
_UNSUPPORTED = (
    "stopwhen cannot follow this run in LangGraph, so the policy cannot be enforced. "
    "Upgrade stopwhen, or run: pip install 'langgraph==1.3.*'"
)


def as_router(function: Any) -> Runnable[Any, Any]:
    """Wrap a routing function so that it gets `config` and `runtime` if it asks, as in `add_conditional_edges`."""
    from langgraph._internal._runnable import coerce_to_runnable

    return coerce_to_runnable(function, name=None, trace=True)


def kind_of_model(model: BaseChatModel) -> str:
    """Give a model's kind, such as "anthropic-chat". A bound or configurable model passes the question on."""
    return str(getattr(model, "_llm_type", ""))


def prefers_provider_strategy(model: BaseChatModel, tools: list[Any]) -> bool:
    """Say whether LangChain would ask the provider for typed output, and not give the model an output tool."""
    TYPED_ANSWERS.require()
    return factory._supports_provider_strategy(model, tools=tools)


def is_innermost(handler: object) -> bool:
    """Say whether no other `wrap_model_call` is inside the one that has this handler."""
    return str(getattr(handler, "__name__", "")).startswith("_execute_model")


def _is_tool_node(loop: Any, name: str | None) -> bool:
    return loop is not None and isinstance(getattr(loop.nodes.get(name), "bound", None), ToolNode)


def _loop_of(config: Mapping[str, Any]) -> Any:
    """Give LangGraph's loop that runs the task with this config, or None. A node's `timeout` hides the loop."""
    try:
        return config["configurable"][_constants.CONFIG_KEY_CALL].keywords["schedule_task"].__self__
    except (KeyError, AttributeError):
        return None


def _attached_from(config: Mapping[str, Any]) -> Iterator[Any]:
    while (loop := _loop_of(config)) is not None:
        yield from list(vars(loop).get("_stopwhen", {}).values())
        config = loop.config


def attached_here() -> Iterator[Any]:
    """Yield what is attached to the invocations in whose nodes the running code is, innermost first."""
    return _attached_from(var_child_runnable_config.get() or {})


def is_state_update(config: RunnableConfig) -> bool:
    """Say whether an edge is being asked by `update_state`, when no graph runs."""
    given = config.get("configurable", {})
    return _constants.CONFIG_KEY_SEND in given and _constants.CONFIG_KEY_CALL not in given


def write(config: RunnableConfig, key: str, value: object) -> None:
    """Write a value to the state, as part of the running task or update."""
    config["configurable"][_constants.CONFIG_KEY_SEND]([(key, value)])


class _Around:
    """Stands in for what a task runs, and runs that inside a block."""

    def __init__(self, proc: Any, around: Callable[[RunnableConfig], AbstractContextManager[RunnableConfig]]) -> None:
        self._proc, self._around = proc, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proc, name)

    def invoke(self, input: Any, config: RunnableConfig) -> Any:
        with self._around(config) as config:
            return self._proc.invoke(input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig) -> Any:
        with self._around(config) as config:
            return await self._proc.ainvoke(input, config)

    async def astream(self, input: Any, config: RunnableConfig) -> AsyncIterator[None]:
        """Run the stream to its end, without passing on its items, which LangGraph drops."""
        with self._around(config) as config:
            async for _ in self._proc.astream(input, config):
                pass
        yield


class _OnRefusal(Protocol):
    """What `Invocation.around_tasks` asks of a run."""

    def watch(self, config: RunnableConfig) -> tuple[RunnableConfig, Callable[[], Sequence[object]]]:
        """Give a task's config, and a way to get the messages that a refusal leaves of its reply."""

    def is_refusal(self, error: Exception) -> bool: ...

    def mend(
        self, invocation: Invocation, node: str, written: Sequence[Write], kept: Sequence[Any]
    ) -> tuple[list[Write], str | Send | None]:
        """Give the writes to add and the node to go to, from the step's writes and its replies that were cut."""


class Invocation:
    """The call of `invoke`, `stream` or the like that `config` belongs to. A subgraph has its own."""

    def __init__(self, config: RunnableConfig) -> None:
        self._config, self._loop, metadata = config, _loop_of(config), config.get("metadata", {})
        #: The node that is running, and a name for this one task of it.
        self.node, self.task = metadata.get("langgraph_node"), metadata.get("langgraph_checkpoint_ns", "")
        if self.node is None:
            raise RuntimeError("A policy can be asked only while a graph runs. Use the graph's `invoke` or `stream`.")
        if self._loop is None:
            raise RuntimeError(_UNSUPPORTED)
        #: A place for what lives as long as the invocation, and is neither state nor checkpointed.
        self.attached: dict[Hashable, Any] = vars(self._loop).setdefault("_stopwhen", {})
        #: A stack that unwinds however the invocation ends. A synchronous invocation's is an `ExitStack`.
        self.exit_stack: AsyncExitStack = self._loop.stack

    def attached_further_out(self) -> Iterator[Any]:
        """Yield what is attached to the invocations in whose nodes this one runs."""
        return _attached_from(self._loop.config)

    @property
    def step(self) -> int:
        return int(self._config["metadata"]["langgraph_step"])

    def waiting_tool(self) -> Callable[[], bool] | None:
        """Give a way to ask whether the tool that made this invocation is still running, or None if no tool did."""
        parent, about = _loop_of(self._loop.config), self._loop.config.get("metadata", {})
        if not _is_tool_node(parent, about.get("langgraph_node")):
            return None
        task_id = about.get("langgraph_checkpoint_ns", "").rpartition(":")[2]
        return lambda: task_id in parent.tasks and not parent.tasks[task_id].writes

    @property
    def is_resumed(self) -> bool:
        """Whether the invocation goes on from a checkpoint or a `Command`, and not from a new input."""
        return self._loop.input is None or isinstance(self._loop.input, Command) or self._is_resumed_by_parent

    @property
    def goes_on_where_it_was(self) -> bool:
        """Whether the invocation takes up an unfinished run, as after an interrupt or a crash."""
        return self._loop.input is None or self.answers_interrupt

    @property
    def answers_interrupt(self) -> bool:
        given = self._loop.input
        return given.resume is not None if isinstance(given, Command) else self._is_resumed_by_parent

    @property
    def _is_resumed_by_parent(self) -> bool:
        """Whether this is a resumed subgraph. That is given its input again, so only its checkpoint tells."""
        config = self._loop.config
        began_at_checkpoint = self._loop.stop > config["recursion_limit"]
        namespace = config["configurable"].get("checkpoint_ns", "")
        # A namespace with a task's id in it serves one call. Another keeps a conversation over many.
        resumes = ":" in namespace.rpartition("|")[2] or config["configurable"].get(_constants.CONFIG_KEY_RESUMING)
        return bool(namespace and began_at_checkpoint and resumes)

    @property
    def is_interrupted(self) -> bool:
        return bool(PAUSES) and any(write[1] == _constants.INTERRUPT for write in self._loop.checkpoint_pending_writes)

    def was_paused(self, task_id: str) -> bool:
        """Say whether that task ran before, and called `interrupt()`."""
        writes = self._loop.checkpoint_pending_writes if PAUSES else ()
        return any(write[:2] == (task_id, _constants.INTERRUPT) for write in writes)

    def given(self, key: str) -> list[Any]:
        """Give the messages in the input, as the caller wrote them."""
        given = self._loop.input.update if isinstance(self._loop.input, Command) else self._loop.input
        messages = value_at(given, key)
        return messages if isinstance(messages, list) else [] if messages is None else [messages]

    def committed(self, key: str) -> Sequence[Any]:
        """Give the messages in the state, without those of the step in progress."""
        channel = self._loop.channels.get(key)
        return channel.get() if channel is not None and channel.is_available() else ()

    def keep_with_checkpoint(self, value: object) -> None:
        """Store a value with the checkpoint, as a pending write of a task that no graph has, so it is never applied."""
        PAUSES.require()
        if self._loop.checkpointer is not None:
            self._loop.put_writes(str(uuid.uuid4()), [(_OUR_CHANNEL, value)])

    async def kept_since_input(self, *, blocking: bool) -> AsyncGenerator[list[Any]]:
        """Yield what was kept with each checkpoint, from the one that this invocation resumed back to the input."""
        PAUSES.require()
        saver = self._loop.checkpointer
        config = saver and self._loop._initial_checkpoint_config
        while config and (saved := saver.get_tuple(config) if blocking else await saver.aget_tuple(config)):
            yield [value for _, channel, value in saved.pending_writes or () if channel == _OUR_CHANNEL]
            config = None if saved.metadata.get("source") == "input" else saved.parent_config

    def write(self, key: str, value: object) -> None:
        write(self._config, key, value)

    def finish_stream_if(self, will_raise: Callable[[], bool]) -> None:
        """Add an empty step before an error: a stream gets a step's values only in the next, or after a clean exit."""
        loop, tick = self._loop, self._loop.tick

        def tick_or_flush() -> bool:
            if tick():
                return True
            if loop.tasks or not will_raise():
                return False
            self._replace("tick", lambda: False)
            self._replace("after_tick", lambda: None)
            return True

        self._replace("tick", tick_or_flush)

    def before_each_commit(self, hook: Callable[[], None]) -> None:
        """Call `hook` when an agent's step has run, in the thread of the graph's caller."""
        if f"{_GO_TO}model" not in self._loop.channels:
            raise RuntimeError(_UNSUPPORTED)
        after_tick = self._loop.after_tick

        def hook_then_commit() -> None:
            hook()
            after_tick()

        self._replace("after_tick", hook_then_commit)

    def around_tasks(self, span: Callable[[str], AbstractContextManager[object]], on_refusal: _OnRefusal) -> None:
        """Run each node of the later steps in `span(node)`. A refusal ends a node, and follows none of its edges."""
        loop, tick, after_tick = self._loop, self._loop.tick, self._loop.after_tick
        refused: list[Any] = []
        kept: list[object] = []

        @contextmanager
        def around(task: Any, config: RunnableConfig) -> Iterator[RunnableConfig]:
            config, what_is_left = on_refusal.watch(config)
            try:
                with span(task.name):
                    yield config
            except Exception as error:
                if not on_refusal.is_refusal(error):
                    raise
                refused.append(task)
                if not task.writes:  # or the node has ended, and the call was its router's
                    kept.extend(what_is_left())

        def tick_and_wrap() -> bool:
            goes_on: bool = tick()
            for key, task in loop.tasks.items() if goes_on else ():
                loop.tasks[key] = dataclasses.replace(task, proc=_Around(task.proc, functools.partial(around, task)))
            return goes_on

        def mend_then_commit() -> None:
            if refused:
                task, written = refused[0], [write for one in loop.tasks.values() for write in one.writes]
                writes, target = on_refusal.mend(self, task.name, written, kept)
                way_out: list[Write] = [] if target in (None, END) else [(f"{_GO_TO}{target}", None)]
                way_out = [(_constants.TASKS, target)] if isinstance(target, Send) else way_out
                self._rewrite(task, [*loop.tasks[task.id].writes, *writes, *way_out])
                refused.clear()
                kept.clear()
            after_tick()

        self._replace("tick", tick_and_wrap)
        self._replace("after_tick", mend_then_commit)

    def tool_node_behind(self, path: object, route: object, key: str) -> str | None:
        """Name the `ToolNode` for the messages at `key` that the running edge leads to if `path` gives `route`."""
        if isinstance(route, list | tuple) and len(route) == 1:
            (route,) = route
        for writer in self._loop.nodes[self.node].writers if isinstance(route, Hashable) else ():
            branch = getattr(getattr(writer, "func", None), "__self__", None)
            if branch is not None and getattr(branch, "path", None) is path and not isinstance(route, Send):
                name: Any = branch.ends.get(route) if branch.ends else route
                return name if self.is_tool_node(name, key) else None
        return None

    def is_tool_node(self, name: str, key: str) -> bool:
        return _is_tool_node(self._loop, name) and self._loop.nodes[name].bound._messages_key == key

    def allow_one_more_step(self) -> None:
        """Keep a step that we add from using up `recursion_limit`."""
        self._loop.stop = max(self._loop.stop, self._loop.step + 2)

    def hide_node(self) -> None:
        """Leave the running node out of the stream of updates."""
        for task in self._loop.tasks.values():
            if task.name == self.node:
                task.config["tags"] = [*(task.config.get("tags") or ()), TAG_HIDDEN]

    @property
    def agents_exit(self) -> str | None:
        """The node of the agent's first `after_agent` hook, or None. Those hooks run in reverse order."""
        hooks = [name for name in self._loop.channels if name.startswith(_GO_TO) and name.endswith(".after_agent")]
        return hooks[-1].removeprefix(_GO_TO) if hooks else None

    def towards_model(self, node: str | None = None) -> str:
        """Name an agent's next node on the way from `node` to its model, so that no hook before that is left out."""
        nodes = [name.removeprefix(_GO_TO) for name in self._loop.channels if name.startswith(_GO_TO)]
        once, each_time = ([name for name in nodes if name.endswith(end)] for end in (".before_agent", ".before_model"))
        way = [*once, *each_time, "model"]
        return way[way.index(node) + 1 if node in way[:-1] else len(once)]

    def _replace(self, name: str, method: Callable[[], object]) -> None:
        """Replace a method of the loop until the invocation ends."""
        setattr(self._loop, name, method)
        # The loop holds the whole history, which should not have to wait for the cycle collector.
        self.exit_stack.callback(vars(self._loop).pop, name, None)

    def divert_agent(self, target: str | None, *, at_once: bool) -> None:
        """Turn this step's ways back to the model, or `at_once` all its ways, into one to `target`, or the end."""

        def is_barred(channel: str, value: object) -> bool:
            if not channel.startswith(_GO_TO):
                return at_once and isinstance(value, Send)
            return at_once or channel == f"{_GO_TO}model" or channel.endswith(".before_model")

        for task in list(self._loop.tasks.values()):
            kept = [write for write in task.writes if not is_barred(*write)]
            if len(kept) < len(task.writes):
                if target and not task.name.endswith(".after_agent"):
                    kept.append((f"{_GO_TO}{target}", None))
                self._rewrite(task, kept)

    def go_to(self, target: str) -> None:
        """Make `target` the only node that follows this step."""
        for task in list(self._loop.tasks.values()):
            kept = [write for write in task.writes if not write[0].startswith(_GO_TO)]
            self._rewrite(task, [*kept, (f"{_GO_TO}{target}", None)])

    def _rewrite(self, task: Any, writes: Sequence[Write]) -> None:
        """Give a task new writes. A checkpointer's thread may be reading the old ones, so those stay as they are."""
        self._loop.tasks[task.id] = dataclasses.replace(self._loop.tasks[task.id], writes=deque(writes))


def value_at(state: object, key: str) -> Any:
    """Give a field of a state, which may be a mapping or an object, or None."""
    return state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
