"""An approval step. The clerk would pay for ever, and any worker may take the next approval."""

import json
import os

from agents import Agent, RunConfig, RunState, function_tool
from agents.testing import ScriptedModel, function_call
from fastapi import APIRouter, HTTPException

from stopwhen import MaxToolCallTermination, RunHandle, TimeoutTermination
from stopwhen.integrations.openai_agents import TerminationRunner

runner = TerminationRunner(MaxToolCallTermination(3) | TimeoutTermination(60))


@function_tool(needs_approval=True)
async def pay() -> str:
    """Pay the invoice."""
    return "Paid."


def clerk():
    return Agent("clerk", model=ScriptedModel([[function_call("pay", {}, call_id=os.urandom(8).hex())]]), tools=[pay])


def routes(client):
    router = APIRouter(prefix="/customers/{customer}/payments")

    async def go_on(customer, agent, given):
        with RunHandle() as handle:
            result = await runner.run(agent, given, run_config=RunConfig(tracing_disabled=True))
        if result.interruptions:  # the policy's counts are in the SDK's own state
            await client.set(f"payments:{customer}", json.dumps(result.to_state().to_json()), ex=86400)
        reason = handle.last_stop and handle.last_stop.reason
        return {"waits_for_approval": bool(result.interruptions), "stop_reason": reason, "worker": os.getpid()}

    @router.post("")
    async def start(customer: str):
        return await go_on(customer, clerk(), "Pay the invoice.")

    @router.post("/approve")
    async def approve(customer: str):
        saved = await client.getdel(f"payments:{customer}")  # so that a double click pays once
        if saved is None:
            raise HTTPException(404, "No payment is waiting for an approval.")
        state = await RunState.from_json(agent := clerk(), json.loads(saved))
        for request in state.get_interruptions():
            state.approve(request)
        return await go_on(customer, agent, state)

    return router
