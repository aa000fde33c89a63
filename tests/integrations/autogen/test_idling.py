import asyncio

import pytest
from autogen_agentchat.agents import (
    ApprovalResponse,
    AssistantAgent,
    CodeExecutorAgent,
    SocietyOfMindAgent,
    UserProxyAgent,
)
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import TeamTool
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor

import stopwhen as sw
from support.scripted import HANG, Call, Scripted, agent

IDLE = "Nothing happened for 30 seconds"


@pytest.fixture
def clock(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("stopwhen.conditions._idle.monotonic", lambda: clock[0])
    return clock


@pytest.mark.filterwarnings("ignore:Using LocalCommandLineCodeExecutor")
@pytest.mark.parametrize("place", ["team", "inner team", "society", "team tool"])
@pytest.mark.parametrize("wait", ["input", "def input", "approval", "def approval"])
async def test_a_wait_for_a_person_is_no_idling_but_a_hang_after_it_is(wait, place, clock, tmp_path):
    def answer(*asked):
        clock[0] += 1000
        return "yes" if "input" in wait else ApprovalResponse(approved=False, reason="no")

    async def answer_later(*asked):
        reply = answer()
        policy.check_again()
        for _ in range(10):
            await asyncio.sleep(0)
        return reply

    policy, ask, hung = sw.IdleTermination(30), answer if "def" in wait else answer_later, Scripted(HANG)
    if "input" in wait:
        member = UserProxyAgent("person", input_func=ask)
    else:
        member = CodeExecutorAgent("person", LocalCommandLineCodeExecutor(work_dir=tmp_path), approval_func=ask)
    task, inner = "```sh\ntrue\n```", RoundRobinGroupChat([member], name="inner", max_turns=1)
    member = {
        "team": member,
        "inner team": inner,
        "society": SocietyOfMindAgent("mind", inner, Scripted()),
        "team tool": agent("boss", Call("ask", {"task": task}), tools=[TeamTool(inner, "ask", "Asks.")]),
    }[place]
    team = sw.supervise(RoundRobinGroupChat([member, AssistantAgent("hung", hung)], termination_condition=policy))
    running = asyncio.ensure_future(team.run(task=task))
    await hung.hanging.wait()
    assert clock == [1000] and team.last_stop is None
    clock[0] += 31
    policy.check_again()
    assert (await running).stop_reason == IDLE


async def test_a_slow_stream_and_slow_parallel_tools_go_on(clock):
    class Slow(Scripted):
        async def create_stream(self, messages, **options):
            for piece in "abc":
                clock[0] += 20
                yield piece
            yield await self.create(messages)

    async def work() -> str:
        async with one_at_a_time:
            for _ in range(10):
                await asyncio.sleep(0)
            clock[0] += 20
            return "worked"

    one_at_a_time = asyncio.Lock()
    member = AssistantAgent("a", Slow([Call("work")] * 3), tools=[work], model_client_stream=True)
    team = sw.supervise(RoundRobinGroupChat([member], termination_condition=sw.IdleTermination(30), max_turns=1))
    await team.run(task="go")
    assert clock == [120] and team.last_stop is None
