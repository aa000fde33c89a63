"""The team that `supervise` returns."""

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
    """An AutoGen team whose policy holds in the middle of a turn. `supervise(team)` makes one.

    Use it as you used the team. After any ending the policy is reset, each open tool call has a result, and the team
    can run again. `policy`, `last_stop` and `last_usage` are its additions.

    Its config loads wherever the team's does, and stays supervised. To that end it passes `isinstance` for the class of
    the team inside it, though it has none of the methods that your own subclass adds.
    """

    component_config_schema = _Config
    component_provider_override = "stopwhen.supervision.SupervisedTeam"
    component_label = "SupervisedTeam"
    component_description = "An AutoGen team whose policy holds in the middle of a turn."

    def __init__(self, team: Team) -> None:
        _require_supervisable(team, set())
        self._team = cast(BaseGroupChat, team)
        self._latest: TeamRun | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        # `load_component` asks `isinstance` whether a TeamTool or the team's own class may load this config.
        return type(self._team) if "_team" in vars(self) else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {**vars(self), "_latest": None}  # a run holds tasks

    @property
    def name(self) -> str:
        """The team's name."""
        return self._team.name

    @property
    def description(self) -> str:
        """The team's description."""
        return self._team.description

    @property
    def policy(self) -> TerminationCondition | None:
        """The team's `termination_condition`."""
        return _internals.policy_of(self._team)

    @property
    def last_stop(self) -> StopRecord | None:
        """The record of the policy's stop of the latest run, or None if something else ended that run."""
        return self._latest.engine.last_stop if self._latest else None

    @property
    def last_usage(self) -> RequestUsage:
        """All the tokens of the latest run, however it ended, including those that no message reports."""
        return self._latest.engine.meter.usage if self._latest else RequestUsage(0, 0)

    async def run(
        self,
        *,
        task: _Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> TaskResult:
        """Run the team, and give its result. After a stop, that has every message so far and the policy's reason.

        An agent's or a condition's error is raised as a `RuntimeError`, with the original as its `__cause__`. Raises
        `ValueError` if the team is already running.
        """
        run = await self._start(task, cancellation_token, output_task_messages)
        return await run.result()

    async def run_stream(
        self,
        *,
        task: _Task = None,
        cancellation_token: CancellationToken | None = None,
        output_task_messages: bool = True,
    ) -> AsyncGenerator[Message | TaskResult, None]:
        """Run the team as `run` does, and yield each message and then the result. Closing the stream cuts the run."""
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
        """Reset the team and its participants. Raises `RuntimeError` if the team is running."""
        await self._require_idle("reset")
        await self._team.reset()

    async def pause(self) -> None:
        """Call each participant's `on_pause`, as the team does."""
        await self._team.pause()

    async def resume(self) -> None:
        """Call each participant's `on_resume`, as the team does."""
        await self._team.resume()

    async def save_state(self) -> Mapping[str, Any]:
        """Give the team's state, in AutoGen's own format."""
        await self._let_abandoned_run_end()
        return await self._team.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        """Load a state that this team or a plain one has saved. Raises `RuntimeError` if the team is running."""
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
