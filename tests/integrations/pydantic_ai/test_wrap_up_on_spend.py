"""A wrap-up on spend, on a real client."""

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP
from support.drivers import ASIDE, agent_on
from support.server import Server, call, essay, until_told

if not NOTHING_MAY_SKIP:
    for module in ("pydantic_ai", "openai"):
        pytest.importorskip(module)

from stopwhen.integrations.pydantic_ai import TerminationCapability
from support.drivers.pydantic_ai import run_in

NAME = "pydantic_ai"
pytestmark = pytest.mark.parametrize("mode", ["plain", "stream"])


@pytest.mark.parametrize("place", ["instructions", "history processor", "after_model_request", "output validator"])
async def test_the_model_calls_around_the_last_answer_are_not_refused(mode, place):
    server = Server.metered(lambda request: "Fine" if ASIDE in request else until_told(call("work"), "end")(request))
    async with agent_on(server, NAME, "chat", mode, sw.TokenUsageTermination(1).wrap_up(), place=place) as agent:
        outcome = await agent.run("Work.")
    assert outcome.state == "end" and agent.handle.last_stop.wrapped_up


@pytest.mark.parametrize("is_first", [True, False])
async def test_a_hard_cap_wraps_up_beside_another_policy(mode, is_first):
    cap, answer = sw.TokenUsageTermination(5000, hard=True).wrap_up(), essay(300)
    first, second = (cap, sw.MaxMessageTermination(900))[:: 1 if is_first else -1]
    async with agent_on(server := Server.metered(until_told(call("work"), answer)), NAME, "chat", mode, first) as agent:
        output, _ = await run_in(mode, agent.agent, "Work.", capabilities=[TerminationCapability(second)])
    assert output == answer and cap.last_stop.wrapped_up and server.tokens <= 5000
