from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, cast

from autogen_agentchat.base import TaskResult, Team, TerminationCondition
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import CancellationToken, Component, ComponentModel
from pydantic import BaseModel

from ..._compat import BaseChatMessage, Message, RequestUsage
from ..._policy._record import StopRecord
from . import _internals
from ._discovery import discover
from ._team_run import TeamRun, active_runs

_Task = str | BaseChatMessage | Sequence[BaseChatMessage] | None


class _Config(BaseModel):
    team: ComponentModel


class SupervisedTeam(Team, Component[_Config]):
    """An AutoGen team whose policy holds in the middle of a turn."""

    component_config_schema = _Config
    component_provider_override = "stopwhen.supervision.SupervisedTeam"
    component_label = "SupervisedTeam"
    component_description = __doc__

    def __init__(self, team: Team) -> None:
        _require_supervisable(team, set())
        self._team = cast(BaseGroupChat, team)
        self._latest: TeamRun | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        # For `isinstance`, which is how `load_component` decides whether TeamTool or the team's class may have it.
        return type(self._team) if "_team" in vars(self) else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {**vars(self), "_latest": None}  # a run holds tasks

    @property
    def name(self) -> str:
        return self._team.name

    @property
    def description(self) -> str:
        return self._team.description

    @property
    def policy(self) -> TerminationCondition | None:
        """The team's `termination_condition`."""
        return _internals.policy_of(self._team)

    @property
    def last_stop(self) -> StopRecord | None:
        """Why the policy stopped the latest run. None if something else ended it."""
        return self._latest.policy.last_stop if self._latest else None

    @property
    def last_usage(self) -> RequestUsage:
        """All the tokens of the latest run, however it ended, including those that no message reports."""
        return self._latest.policy.meter.usage if self._latest else RequestUsage(0, 0)

    async def run(
        self,
        *,
        task: _Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        run = await self._start(task, cancellation_token, output_task_messages)
        return await run.result()

    async def run_stream(
        self,
        *,
        task: _Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[Message | TaskResult, None]:
        run = await self._start(task, cancellation_token, output_task_messages)
        async with aclosing(run.stream()) as items:
            async for item in items:
                yield item

    async def _start(self, task: _Task, token: CancellationToken | None, output_task_messages: bool) -> TeamRun:
        await self._let_abandoned_run_end()
        options = {"task": task, "cancellation_token": token, "output_task_messages": output_task_messages}
        self._latest = TeamRun(self._team, self._team.run_stream, options, supervised=True)
        return self._latest

    async def _let_abandoned_run_end(self) -> None:
        run = active_runs.get(id(self._team))
        if run is None:
            return
        for _ in range(4):  # after a `break`, Python closes the stream a few loop steps later
            await asyncio.sleep(0)
        if run.abandoned:
            await asyncio.wait([run.task])

    async def _require_idle(self, action: str) -> None:
        await self._let_abandoned_run_end()
        if id(self._team) in active_runs:
            raise RuntimeError(f"The team is running. It must be stopped before it can be {action}.")

    async def reset(self) -> None:
        await self._require_idle("reset")
        await self._team.reset()

    async def pause(self) -> None:
        await self._team.pause()

    async def resume(self) -> None:
        await self._team.resume()

    async def save_state(self) -> Mapping[str, Any]:
        await self._let_abandoned_run_end()
        return await self._team.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self._require_idle("loaded")
        await self._team.load_state(state)

    def _to_config(self) -> _Config:
        return _Config(team=self._team.dump_component())

    @classmethod
    def _from_config(cls, config: _Config) -> SupervisedTeam:
        return cls(Team.load_component(config.team))


def _require_supervisable(team: Any, checked: set[int]) -> None:
    if id(team) not in checked:
        checked.add(id(team))
        _internals.require_supervisable(team)
        for inner in discover(_internals.participants_of(team)).teams:
            _require_supervisable(inner, checked)


def names_in(team: Any) -> set[str]:
    """Give the names that a team's messages may come from or hand off to, in its inner teams too."""
    names, teams = {"user"}, [team]
    for known in teams:
        reach = discover(_internals.participants_of(known))
        names |= {_internals.manager_name(known), *(agent.name for agent in reach.agents)}
        inner_teams = [*reach.teams, *(supervised._team for supervised in reach.supervised_teams)]
        names.update(inner.name for inner in inner_teams)
        names.update(target for agent in reach.agents for target in _internals.handoff_targets(agent))
        teams += [inner for inner in inner_teams if inner not in teams]
    return names
