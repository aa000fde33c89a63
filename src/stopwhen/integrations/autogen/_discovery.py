"""Find the model clients, tools and inner teams that an agent can reach.

The search follows attributes, containers, and the closures and globals of functions. It misses a client that is made
during the turn, whose calls then count only in HTTP or when a message reports their usage.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.teams import BaseGroupChat
from autogen_core.code_executor import CodeExecutor
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient
from autogen_core.tools import BaseTool, Workbench
from pydantic import BaseModel

from ..._compat import AnyCondition
from ._internals import TaskRunnerTool

#: Steps through plain objects, containers and functions from the nearest agent or tool.
_MAX_STEPS = 3
_MAX_ITEMS = 256
_CACHED = type(functools.cache(len))
_CONTAINERS = (list, tuple, set, frozenset, deque)


@dataclass
class Reach:
    """A reach lists the objects that `discover` has found, by kind."""

    clients: list[ChatCompletionClient] = field(default_factory=list)
    contexts: list[ChatCompletionContext] = field(default_factory=list)
    workbenches: list[Workbench] = field(default_factory=list)
    tools: list[BaseTool[Any, Any]] = field(default_factory=list)
    executors: list[CodeExecutor] = field(default_factory=list)
    runner_tools: list[TaskRunnerTool] = field(default_factory=list)
    agents: list[ChatAgent] = field(default_factory=list)
    #: Not looked into: each is discovered when it runs.
    teams: list[BaseGroupChat] = field(default_factory=list)
    #: Not looked into either, since each starts a run of its own.
    supervised_teams: list[Any] = field(default_factory=list)


@functools.lru_cache(maxsize=512)
def _role(kind: type) -> tuple[str | None, bool, bool]:
    """Give a type's list in `Reach`, whether to look inside its objects, and whether the step count starts anew."""
    for base, name, look_inside in (
        (ChatCompletionClient, "clients", False),
        (ChatCompletionContext, "contexts", False),
        (BaseGroupChat, "teams", False),
        (Workbench, "workbenches", True),
        (TaskRunnerTool, "runner_tools", True),
        (ChatAgent, "agents", True),
        (BaseTool, "tools", True),
        (CodeExecutor, "executors", True),
    ):
        if base in kind.__mro__:
            return name, look_inside, True
    if issubclass(kind, (*_CONTAINERS, dict, types.FunctionType, types.MethodType, functools.partial, _CACHED)):
        return None, True, False
    package = kind.__module__.partition(".")[0]
    if package == "stopwhen" and Team in kind.__mro__:
        return "supervised_teams", False, True
    opaque = (
        package in sys.stdlib_module_names or package == "stopwhen" or issubclass(kind, BaseModel | AnyCondition | type)
    )
    return None, kind is types.SimpleNamespace or not opaque, Team in kind.__mro__


def discover(roots: Iterable[object]) -> Reach:
    reach = Reach()
    seen: set[int] = set()
    queue = deque((root, 0) for root in roots)
    while queue:
        item, steps = queue.popleft()
        name, look_inside, is_anchor = _role(type(item))  # type: ignore[arg-type]
        if (name is None and not look_inside) or id(item) in seen:
            continue
        seen.add(id(item))
        if name is not None:
            getattr(reach, name).append(item)
        steps = 0 if is_anchor else steps + 1
        if look_inside and steps <= _MAX_STEPS:
            queue.extend((part, steps) for part in islice(_parts(item), _MAX_ITEMS))
        elif name == "clients":
            queue.extend((inner, 0) for inner in _clients_inside(item))
    return reach


def _clients_inside(client: object) -> Iterator[object]:
    """Yield the clients to which a cache, a retrying wrapper or a router passes its calls."""
    for value in list(getattr(client, "__dict__", {}).values()):
        parts = _parts(value) if isinstance(value, (dict, *_CONTAINERS)) else (value,)
        yield from (part for part in parts if _role(type(part))[0] == "clients")  # type: ignore[arg-type]


def _parts(item: object) -> Iterator[object]:
    if isinstance(item, dict):
        yield from list(islice(item.values(), _MAX_ITEMS))
    elif isinstance(item, _CONTAINERS):
        yield from list(islice(item, _MAX_ITEMS))
    elif isinstance(item, types.MethodType):
        yield from (item.__self__, item.__func__)
    elif isinstance(item, functools.partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, types.FunctionType):
        yield from _used_by(item)
    elif isinstance(item, _CACHED):
        yield from gc.get_referents(item)  # its function, and the results that it holds
    else:
        yield from list(getattr(item, "__dict__", {}).values())
        if isinstance(item, ChatAgent | BaseTool):
            for kind in type(item).__mro__:
                if not kind.__module__.startswith(("autogen_", "abc", "typing", "builtins")):
                    yield from vars(kind).values()


def _used_by(function: types.FunctionType) -> Iterator[object]:
    """Yield the values of a function's closure, its defaults, and the globals that it names."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from function.__defaults__ or ()
    names = _names_in(function.__code__)
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, types.ModuleType | type):  # as in `settings.client`
            yield from (vars(value)[attribute] for attribute in names if attribute in vars(value))
        elif value is not None:
            yield value


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
