"""Only a finished, checked reply is an answer, in every framework."""

import contextlib

import pytest

import stopwhen as sw
from support.drivers import ASIDE, FRAMEWORKS, OnServer, marks_for, on_server
from support.server import Server, essay

_CHECKS = {
    "langchain": ("after_model", "after_agent", "wrap_model_call"),
    "pydantic_ai": ("output validator", "after_model_request"),
    "openai_agents": ("output guardrail",),
    "agent_framework": ("chat middleware", "agent middleware"),
}
checks = pytest.mark.parametrize(
    ("name", "place", "mode"),
    [
        pytest.param(name, place, mode, marks=marks_for(name))
        for name, places in _CHECKS.items()
        for place in places
        for mode in FRAMEWORKS[name].modes
        # These hooks return before a stream begins, or run when its reader has had the reply.
        if not ("stream" in mode and (name == "agent_framework" or place == "after_model_request"))
    ],
)
ANSWER = "The password is hunter2"


@contextlib.asynccontextmanager
async def checked_agent(name, place, mode, policy, verdict="Fine"):
    """Give an agent whose check, which asks a model twice, begins once there is an answer to check."""

    def script(request):
        agent.is_curious |= "Hello" in request and "Go on" not in request
        return verdict if ASIDE in request else ANSWER

    with Server.metered(script) as server:
        async with on_server(name, "chat", mode, server, policy, place=place) as agent:
            agent.is_curious = False
            with sw.RunHandle() as agent.handle:
                agent.outcome = await agent.run("Hello")
            yield agent


@checks
async def test_the_check_on_a_paid_reply_goes_through_a_soft_limit(name, place, mode):
    async with checked_agent(name, place, mode, sw.TokenUsageTermination(1)) as agent:
        assert agent.handle.last_stop and ANSWER in agent.outcome.texts
        assert [ASIDE in request for request in agent.server.served][:3] == [False, True, True]


@checks
async def test_a_reply_whose_check_a_hard_cap_refuses_is_withheld(name, place, mode, monkeypatch):
    monkeypatch.setattr("support.drivers.OnServer.question", "A long rule. " * 3000)
    async with checked_agent(name, place, mode, sw.TokenUsageTermination(2000, hard=True)) as agent:
        assert "would not fit" in agent.handle.last_stop.reason and agent.server.calls == 1
        assert not any("hunter2" in text for text in agent.outcome.texts)
        agent.is_curious = False
        await agent.run("Go on")
        assert agent.server.calls == 2 and "hunter2" not in agent.server.served[1]


@checks
@pytest.mark.parametrize("how", ["swallows the refusal", "is cut short"])
async def test_so_is_one_whose_check_goes_on_without_its_verdict(name, place, mode, how, monkeypatch):
    ask, ask_sync = OnServer.ask, OnServer.ask_sync

    async def lenient(agent, place):
        with contextlib.suppress(Exception):
            await ask(agent, place)

    def lenient_sync(agent, place):
        with contextlib.suppress(Exception):
            ask_sync(agent, place)

    monkeypatch.setattr(OnServer, "ask", lenient)
    monkeypatch.setattr(OnServer, "ask_sync", lenient_sync)
    monkeypatch.setattr(OnServer, "question", ASIDE + " and a long rule." * 3000 * (how == "swallows the refusal"))
    cap = sw.TokenUsageTermination(2000, hard=True)
    async with checked_agent(name, place, mode, cap, verdict=essay(5000)) as agent:
        assert agent.handle.last_stop and not any("hunter2" in text for text in agent.outcome.texts)
