"""A supervised team beside a plain one: deadlines, a token cap, overhead per turn, and 200 runs at once."""

import asyncio
import statistics
import time

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

import stopwhen as sw
from support.agents import Custom
from support.scripted import Call, Scripted, agent

SIDES = {"plain": lambda team: team, "supervised": sw.supervise}


def team_of(wrap, agents, policy):
    return wrap(RoundRobinGroupChat(agents, termination_condition=policy))


def p95(values):
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


async def lateness(wrap, deadline, tool_seconds):
    async def slow() -> str:
        await asyncio.sleep(tool_seconds)
        return "late"

    team = team_of(wrap, [agent("a", Call("slow"), tools=[slow])], sw.TimeoutTermination(deadline))
    start = time.perf_counter()
    await team.run(task="go")
    return (time.perf_counter() - start - deadline) * 1000


async def deadlines():
    for side, runs in (("plain", 5), ("supervised", 100)):
        late = [await lateness(SIDES[side], 0.05, 1) for _ in range(runs)]
        print(f"50 ms deadline, 1 s tool, {side}: returns {p95(late):.1f} ms late at p95 ({runs} runs)")


async def token_cap():
    async def ping() -> str:
        return "pong"

    for side, wrap in SIDES.items():
        model = Scripted(Call("ping"))
        worker = AssistantAgent("a", model, tools=[ping], max_tool_iterations=25)
        await team_of(wrap, [worker], sw.TokenUsageTermination(200)).run(task="go")
        print(f"200-token cap, tool loop, {side}: {model.started * 100} tokens spent")


async def overhead(label, make_agent, turns=50):
    async def seconds_per_turn(wrap):
        policy = sw.MaxMessageTermination(turns + 1) | sw.TimeoutTermination(600) | sw.TokenUsageTermination(10**9)
        team = team_of(wrap, [make_agent("a"), make_agent("b")], policy)
        start = time.perf_counter()
        await team.run(task="go")
        return (time.perf_counter() - start) / turns

    rounds = [[await seconds_per_turn(wrap) for wrap in SIDES.values()] for _ in range(41)]
    plain = statistics.median(pair[0] for pair in rounds)
    ratio = statistics.median(pair[1] / pair[0] for pair in rounds)
    print(f"per turn, {label}: plain {plain * 1e6:.0f} µs, supervised {ratio - 1:+.1%}")


async def instant(messages):
    return "ok"


async def concurrent():
    for side, wrap in SIDES.items():
        start = time.perf_counter()
        late = await asyncio.gather(*(lateness(wrap, 1, 3) for _ in range(200)))
        print(
            f"200 runs at once, 1 s deadline, 3 s tool, {side}: all back in {time.perf_counter() - start:.2f} s, "
            f"{p95(late):.0f} ms late at p95"
        )


async def main():
    await deadlines()
    await token_cap()
    await overhead("AssistantAgent with an instant model", agent)
    await overhead("instant custom agent", lambda name: Custom(name, instant))
    await concurrent()


if __name__ == "__main__":
    asyncio.run(main())
