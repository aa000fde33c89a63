"""A policy for Pydantic AI: `Agent(..., capabilities=[TerminationCapability(policy)])`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..._compat import AnyCondition
from ..._policy._record import StopRecord
from ..._run._coverage import needs_of, warn_of_idle_conditions, warn_of_late_limits
from ..._validate import condition as checked
from ...conditions import HandoffTermination
from .._extras import requires

with requires("pydantic-ai", "'pydantic-ai-slim>=2.79,<3'"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering

    from . import _internals as internals
    from ._hooks import Hooks
    from ._output import Stopped

__all__ = ["TerminationCapability", "Stopped"]


class TerminationCapability(AbstractCapability[Any]):
    """Ends each run of a Pydantic AI agent gracefully when the run's own copy of `policy` fires.

    Pass it in `capabilities=[...]`, to the agent or to one run. Read why a run stopped from a `RunHandle`, and go on
    with `message_history=result.all_messages()`. Pydantic AI's own `UsageLimits` and `retries` still raise, so set them
    above the policy's limits.

    A run that is stopped before it has an output gives `stopped_output(record)`, which is not validated. Without that
    function it gives `Stopped` if `output_type` allows text or the run is in another agent's tool, and None if
    `output_type` allows None. Otherwise it raises `Interrupted`, with the history in `messages`.
    """

    def __init__(self, policy: AnyCondition, *, stopped_output: Callable[[StopRecord], object] | None = None) -> None:
        self._policy = checked("policy", policy)
        needs = needs_of(policy)
        if needs.cuts:
            internals.CUTS.require()
        if needs.limits_spend:
            internals.SPEND.require()
        warn_of_late_limits(policy)
        warn_of_idle_conditions(policy, "Pydantic AI", HandoffTermination)
        if stopped_output is not None and (not callable(stopped_output) or inspect.iscoroutinefunction(stopped_output)):
            raise TypeError(
                f"stopped_output must be a plain function, got {stopped_output!r:.100}. "
                "Pass one that takes the stop record, such as `lambda stop: None`."
            )
        self._stopped_output = stopped_output

    def __repr__(self) -> str:
        return f"TerminationCapability({self._policy!r})"

    @classmethod
    def get_serialization_name(cls) -> None:
        """Give no name, because a policy is not part of an agent spec."""
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """Take the place next to the model, so that a response which another capability rejects is still counted."""
        return CapabilityOrdering(position="innermost")

    def durable_unsupported_reason(self, spec: object) -> str:
        """Say why durable execution, as with Temporal, DBOS or Prefect, is not supported."""
        return "a policy's clocks, buttons and counts would not be the same on replay"

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        """Give the hooks for one run, so that runs share no state."""
        return _RunHooks(self._policy, stopped_output=self._stopped_output)


class _RunHooks(Hooks, TerminationCapability):
    """Takes the capability's place in one run, with the same type and the same position among the others."""
