"""A wrap-up on spend, on a real client."""

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP
from support.drivers import ASIDE, agent_on
from support.server import Server, call, essay, until_told

if not NOTHING_MAY_SKIP:
    for module in ("agent_framework_orchestrations", "agent_framework_openai"):
        pytest.importorskip(module)

from stopwhen.integrations.agent_framework import TerminationMiddleware

NAME = "agent_framework"
pytestmark = pytest.mark.parametrize("mode", ["plain", "stream"])


@pytest.mark.parametrize("place", ["before_run", "after_run", "chat middleware", "agent middleware"])
async def test_the_model_calls_around_the_last_answer_are_not_refused(mode, place):
    server = Server.metered(lambda request: "Fine" if ASIDE in request else until_told(call("work"), "end")(request))
    async with agent_on(server, NAME, "chat", mode, sw.TokenUsageTermination(1).wrap_up(), place=place) as agent:
        outcome = await agent.run("Work.")
    assert outcome.texts[-1] == "end" and agent.handle.last_stop.wrapped_up


@pytest.mark.parametrize("is_first", [True, False])
async def test_a_hard_cap_wraps_up_beside_another_policy(mode, is_first):
    cap, answer = sw.TokenUsageTermination(5000, hard=True).wrap_up(), essay(300)
    first, second = (cap, sw.MaxMessageTermination(900))[:: 1 if is_first else -1]
    async with agent_on(server := Server.metered(until_told(call("work"), answer)), NAME, "chat", mode, first) as agent:
        agent.agent.middleware.append(TerminationMiddleware(second))
        output = (await agent.run("Work.")).texts[-1]
    assert output == answer and cap.last_stop.wrapped_up and server.tokens <= 5000
