"""End runs at random points, in every way. STOPWHEN_STRESS_ENDINGS sets how many endings there are."""

import asyncio
import os
import random

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken

import stopwhen as sw
from support.agents import diamond, speakers, total
from support.scripted import TEAM_TYPES, Call, Scripted, build_team, manager_script, unanswered_calls

ENDINGS = int(os.environ.get("STOPWHEN_STRESS_ENDINGS", "420"))
KINDS = [*TEAM_TYPES, "diamond"]
WAYS = ["button", "deadline", "budget", "error", "token", "task", "close"]


class World:
    def __init__(self, kind, rng):
        self.kind, self.rng = kind, rng
        self.models, self.agents, self.fail = [], [], False
        self.button, self.timeout = sw.ExternalTermination(), sw.TimeoutTermination(600)
        self.budget, self.limit = sw.TokenUsageTermination(10**9), sw.MaxMessageTermination(6)
        self.policy = self.button | self.timeout | self.budget | self.limit
        members = [self.member("a", rng.choice([0, 1])), *(self.member(name, rng.choice([0, 1, 2])) for name in "bcd")]
        if kind == "diamond":
            self.team = sw.supervise(diamond(*members, self.policy))
        else:
            manager = self.model(manager_script(kind, "abcd"))
            self.team = sw.supervise(build_team(kind, members, self.policy, manager=manager))

    async def dawdle(self):
        for _ in range(self.rng.randrange(6)):
            await asyncio.sleep(0)

    def model(self, say):
        async def step(messages):
            await self.dawdle()
            if self.fail:
                raise OSError("boom")
            return say(messages)

        self.models.append(Scripted(step))
        return self.models[-1]

    def assistant(self, name, tools, calls):
        model = self.model(lambda messages: self.rng.choice(["text", *calls]))
        stream = self.rng.random() < 0.5
        self.agents.append(AssistantAgent(name, model, tools=tools, max_tool_iterations=3, model_client_stream=stream))
        return self.agents[-1]

    def member(self, name, shape):
        async def work() -> str:
            await self.dawdle()
            return "worked"

        calls = [Call("work"), [Call("work"), Call("work")]]
        if shape == 0:
            return self.assistant(name, [work], calls)
        helper = self.assistant(f"{name}_helper", [work], calls)
        if shape == 1:
            return self.assistant(name, [AgentTool(helper)], [Call(helper.name, {"task": "help"})])
        inner = build_team("round_robin", [helper], None, max_turns=2)
        return SocietyOfMindAgent(name, inner, self.model(lambda messages: "summary"))

    def calls(self):
        return sum(model.started for model in self.models)

    async def end(self, way):
        token, streamed, calls_before = CancellationToken(), [], self.calls()
        finished_before = sum(model.finished for model in self.models)
        cap = self.rng.randrange(1, 9)
        self.budget._max_total_token = 100 * cap if way == "budget" else 10**9
        self.timeout._timeout_seconds = self.rng.uniform(0, 0.01) if way == "deadline" else 600
        leave_after = self.rng.randrange(1, 12) if way == "close" else None

        async def consume():
            stream = self.team.run_stream(task="go", cancellation_token=token)
            async for item in stream:
                streamed.append(item)
                if len(streamed) == leave_after:
                    await stream.aclose()

        run = asyncio.ensure_future(consume())
        for _ in range(1 + self.rng.randrange(150)):
            await asyncio.sleep(0)
        if not run.done():
            actions = {"button": self.button.set, "token": token.cancel, "task": run.cancel}
            actions.get(way, lambda: setattr(self, "fail", way == "error"))()
        (error,) = await asyncio.gather(run, return_exceptions=True)
        self.fail = False
        self.button.clear()

        expected = {"token": asyncio.CancelledError, "task": asyncio.CancelledError, "error": (RuntimeError, OSError)}
        assert error is None or isinstance(error, expected.get(way, ())), error
        assert way != "error" or error is None or "boom" in str(error)
        assert total(self.team.last_usage) == 100 * (sum(model.finished for model in self.models) - finished_before)
        if streamed and isinstance(streamed[-1], TaskResult):
            kept = [item for item in streamed[:-1] if item.type != "ModelClientStreamingChunkEvent"]
            assert list(streamed[-1].messages) == kept and len({id(item) for item in kept}) == len(kept)
            assert streamed[-1].stop_reason != "The group chat is stopped."
        if way == "budget":
            assert self.calls() - calls_before <= cap + (self.kind == "diamond")

    async def check_promises(self):
        calls = self.calls()
        for _ in range(20):
            await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert self.calls() == calls
        assert not self.policy.terminated and self.limit._message_count == self.budget._total_token_count == 0
        for member in self.agents:
            assert not unanswered_calls(await member.model_context.get_messages())

    async def check_next_run(self):
        self.budget._max_total_token, self.timeout._timeout_seconds = 10**9, 600
        if self.kind == "diamond":
            self.limit._max_messages = 10**9
            result = await self.team.run(task="again")
            assert (result.stop_reason, speakers(result)[-1]) == ("Digraph execution is complete", "d")
        else:
            await self.team.run(task="again")
            assert self.limit in self.team.last_stop


@pytest.mark.timeout(120 + ENDINGS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", WAYS)
async def test_every_ending_keeps_the_promises(kind, way):
    for seed in range(-(-ENDINGS // (2 * len(KINDS) * len(WAYS)))):
        world = World(kind, random.Random(f"{kind} {way} {seed}"))
        for _ in range(2):
            await world.end(way)
            await world.check_promises()
        await world.check_next_run()
