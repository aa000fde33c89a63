"""Wrap the SDK's public methods for guardrails and compaction, which call models outside any turn."""

from __future__ import annotations

import asyncio
from typing import Any

import agents
from agents import InputGuardrail, OutputGuardrail

from ..._run._interrupt import Interrupted
from ..._run._state import Role
from ._internals import Step, nearest_watcher, wrap_once
from ._tools import Stopped


def watch_checks(session: agents.Session | None) -> None:
    """Wrap the guardrails' `run`, and the session's `run_compaction` if it has one."""
    wrap_once(InputGuardrail, "run", _input_guardrail)
    wrap_once(OutputGuardrail, "run", _output_guardrail)
    if agents.is_openai_responses_compaction_aware_session(session) and hasattr(type(session), "run_compaction"):
        wrap_once(type(session), "run_compaction", _compaction)


def _input_guardrail(check: Step) -> Step:
    """Wrap an input guardrail, to end the run if a stop refuses or cuts it.

    The first turn, which runs beside the guardrail, is then kept only if a tool has started.
    """

    async def watched(guardrail: InputGuardrail[Any], *arguments: Any, **given: Any) -> Any:
        hooks = nearest_watcher()
        if hooks is None or not hooks.is_guarded_by(guardrail):
            return await check(guardrail, *arguments, **given)
        await hooks.has_started.wait()
        try:
            with hooks.run.work(Role.HOOK, cuttable=True):
                return await check(guardrail, *arguments, **given)
        except Interrupted:
            if not hooks.run.is_ending:
                raise
        hooks.has_unchecked_input = True
        hooks.run.cut()
        if hooks.has_started_tool and not hooks.has_output:
            passed = agents.GuardrailFunctionOutput(None, tripwire_triggered=False)
            return agents.InputGuardrailResult(guardrail, passed)
        hooks.drops_first_turn = True
        # A stream would raise any error of its guardrails to its reader.
        raise Stopped if hooks.stream is None else asyncio.CancelledError

    return watched


def _output_guardrail(check: Step) -> Step:
    """Wrap an output guardrail, which only a hard cap refuses and nothing cuts. A refusal withholds the reply."""

    async def watched(guardrail: OutputGuardrail[Any], context: Any, agent: Any, agent_output: Any) -> Any:
        if (hooks := nearest_watcher()) is None or hooks.run.state.is_closed:
            return await check(guardrail, context=context, agent=agent, agent_output=agent_output)
        try:
            with hooks.run.work(Role.CHECK):
                return await check(guardrail, context=context, agent=agent, agent_output=agent_output)
        except Interrupted:
            if not (hooks.run.is_ending and hooks.has_output):  # or it is an inner agent's
                raise
        hooks.has_unchecked_output = True
        # Only a tripwire keeps the SDK from storing the reply.
        tripped = agents.GuardrailFunctionOutput(None, tripwire_triggered=True)
        return agents.OutputGuardrailResult(guardrail, None, agent, tripped)

    return watched


def _compaction(compact: Step) -> Step:
    """Wrap a session's compaction, so that a stop can skip or cut it.

    The turn has been stored by then, the SDK undoes a cut compaction, and a later run makes up for it.
    """

    async def watched(*arguments: Any, **given: Any) -> None:
        if (hooks := nearest_watcher()) is None or hooks.run.state.is_closed:
            await compact(*arguments, **given)
            return
        try:
            with hooks.run.work(cuttable=True):
                await compact(*arguments, **given)
        except Interrupted:
            if not hooks.run.is_ending:
                raise

    return watched
