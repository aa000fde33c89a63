"""A supervised team beside a plain one: deadlines, a token cap, overhead per turn, and many runs at once."""

import asyncio
import gc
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


async def on_one_deadline(runs, seconds):
    """A timeout's clock starts with its run, so each run is given what is left until the common instant."""
    deadline, cut, back, in_tool = time.perf_counter() + seconds, [], [], asyncio.Event()

    async def slow() -> str:
        in_tool.set()
        try:
            await asyncio.sleep(600)
        finally:
            cut.append((time.perf_counter() - deadline) * 1000)

    async def run(worker):
        await team_of(sw.supervise, [worker], sw.TimeoutTermination(deadline - time.perf_counter())).run(task="go")
        back.append((time.perf_counter() - deadline) * 1000)

    tasks = []
    gc.disable()  # a pause between a run's creation and its start would move its deadline
    for _ in range(runs):
        in_tool.clear()
        tasks.append(asyncio.ensure_future(run(agent("a", Call("slow"), tools=[slow]))))
        await asyncio.wait_for(in_tool.wait(), deadline - time.perf_counter())  # or they take too long to start
    gc.collect()  # or the garbage of starting them is charged to the cut
    gc.enable()
    await asyncio.gather(*tasks)
    assert len(cut) == runs
    print(
        f"{runs} supervised runs on one deadline: calls cut {p95(cut):.0f} ms late at p95 (at most {max(cut):.0f}), "
        f"runs return {p95(back):.0f} ms late at p95"
    )


async def main():
    await deadlines()
    await token_cap()
    await overhead("AssistantAgent with an instant model", agent)
    await overhead("instant custom agent", lambda name: Custom(name, instant))
    await on_one_deadline(200, 6)
    await on_one_deadline(1000, 30)


if __name__ == "__main__":
    asyncio.run(main())
