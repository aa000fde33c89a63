"""Count the provider's bill for a plain AutoGen team whose policy limits money.

A team's messages leave out the selector's calls, the usage of streamed replies and the model's name. So the team works
in a run whose policy never fires, and what that run's meter counts goes to the team's condition with each batch.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from .._compat import Message, current_agent_id
from .._ledger._calls import call_behind
from .._ledger._ledger import BilledBatch, Ledger
from .._policy._handles import entered
from .._policy._plan import Plan
from .._run._bridge import inline
from .._run._live_run import LiveRun
from .._run._state import Kind
from ..conditions import StopMessageTermination

_HTTP_CLIENTS = ("autogen_ext.models.openai", "autogen_ext.models.anthropic")


class TeamMeter:
    """Counts the calls of the task that creates the meter, and of the tasks which that one starts."""

    def __init__(self, plan: Plan, team_id: str) -> None:
        self._plan, self.team_id = plan, team_id
        self.run = LiveRun(StopMessageTermination(), Kind.REPORTED)  # which is shown no such message
        with entered.holding(()):  # a handle stops the team between replies
            inline(self.run.start())
        self.run.watch_http(needs_usage=True)
        self.run.meter.keep_log()
        self.run.meter.priced = [leaf for leaf in plan.leaves if leaf.traits.limits_spend]
        self.run.meter.find_speaker = _running_agent
        self.run.work().__enter__()
        self._deliveries: _Deliveries | None = None
        plan.start()

    def follow(self, runtime: Any) -> None:
        """Also count the calls of the team's agents, which the runtime runs in tasks of its own."""
        self._deliveries = vars(runtime).setdefault("_process_publish", _Deliveries(runtime))
        self._deliveries.meters.append(self)

    def billed(self, messages: Sequence[Message], *, is_task: bool) -> BilledBatch:
        """Give the batch with its bill. Usage on the task is an earlier run's, or an outer team's."""
        meter = self.run.meter
        for message in () if is_task else messages:
            if (usage := message.models_usage) is not None:
                carrier = message if call_behind(message) else usage  # a team around this one may have seen the client
                call = meter.call_behind(carrier, usage, made_inside=False)
                call.is_free = not call.counted_by and self._has_cache_before_http(message.source)
                meter.report(message, call)
        meter.collect()
        meter.pending_usage.clear()
        return BilledBatch(messages, meter.take_log() or [])

    def _has_cache_before_http(self, name: str) -> bool:
        """Say whether a reply of that agent which HTTP has not shown can only have come from its cache."""
        members = () if self._deliveries is None else list(self._deliveries.runtime._instantiated_agents.items())
        agents = (getattr(member, "_agent", None) for key, member in members if key.key == self.team_id)
        client = next((getattr(one, "_model_client", None) for one in agents if getattr(one, "name", "") == name), None)
        behind = type(client.client).__module__ if type(client).__name__ == "ChatCompletionCache" and client else ""
        return self.run.watches_http and behind.startswith(_HTTP_CLIENTS)

    def close(self) -> list[asyncio.Future[Any]]:
        """Charge the budgets for the calls since the last check. Gives the writes that are on their way."""
        if self._deliveries is not None:
            self._deliveries.remove(self)
        self.run.meter.count_unfinished(was_cut=False)
        rest = self.run.meter.take_log() or []
        self.run.release()
        with contextlib.suppress(ValueError):  # a call without a price; its tokens are charged, and the run is over
            Ledger(self._plan.shares).enter_batch(rest)
        return [asyncio.ensure_future(write) for _, write in self._plan.unread_receipts()]  # type: ignore[arg-type]


class _Deliveries:
    """Stands in for one runtime's `_process_publish`, and delivers each team's messages inside its meters' runs."""

    def __init__(self, runtime: Any) -> None:
        self.runtime, self.meters = runtime, list[TeamMeter]()

    async def __call__(self, envelope: Any) -> None:
        with contextlib.ExitStack() as spans:
            for meter in self.meters:
                if meter.team_id == envelope.topic_id.source:
                    spans.enter_context(meter.run.work())
            await type(self.runtime)._process_publish(self.runtime, envelope)

    def remove(self, meter: TeamMeter) -> None:
        self.meters.remove(meter)
        if not self.meters:
            del self.runtime._process_publish


def _running_agent() -> str | None:
    agent = current_agent_id()
    return None if agent is None else str(agent.type).removesuffix(f"_{agent.key}")
