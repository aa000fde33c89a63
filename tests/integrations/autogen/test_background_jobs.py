"""Work that a tool starts as a task of its own."""

import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

import stopwhen as sw
from stopwhen.messages import ModelUsageEvent
from support import needs
from support.agents import HangsOnce, run_until, total
from support.scripted import Call, Scripted, agent


def job_team(model):
    return RoundRobinGroupChat([AssistantAgent("job", model)], termination_condition=sw.TokenUsageTermination(500))


def plain_team(model):
    team = job_team(model)
    return lambda: team.run(task="work")


def unseen_team(model):
    return lambda: job_team(model).run(task="work")


def supervised_team(model):
    return lambda: sw.supervise(job_team(model)).run(task="work")


def bare_calls(model):
    async def work():
        for _ in range(5):
            await model.create([])

    return work


def bare_streams(model):
    async def work():
        for _ in range(5):
            async for _ in model.create_stream([]):
                pass

    return work


def own_loop(model):
    async def work():
        async with sw.Run(sw.TokenUsageTermination(500)) as run:
            while await run.may_continue():
                await run.add_response("ok", usage=(await run.call(model.create, [])).usage)

    return work


def pydantic_ai(model):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from stopwhen.integrations.pydantic_ai import TerminationCapability

    async def respond(messages, info):
        return ModelResponse(parts=[ToolCallPart("ask", {})])

    async def ask() -> str:
        return (await model.create([])).content

    worker = Agent(
        FunctionModel(respond), tools=[ask], capabilities=[TerminationCapability(sw.MaxToolCallTermination(5))]
    )
    return lambda ask=ask: worker.run("work")


JOBS = [plain_team, unseen_team, supervised_team, bare_calls, bare_streams, own_loop]


def starter(work, ready, jobs):
    async def start() -> str:
        if not jobs:
            jobs.append(asyncio.ensure_future(work()))
            await ready.wait()
        return "started"

    return agent("a", Call("start"), tools=[start])


@pytest.mark.parametrize("job", [*JOBS, pytest.param(pydantic_ai, marks=needs("pydantic_ai"))])
@pytest.mark.parametrize("ending", ["policy", "max_turns"])
@pytest.mark.parametrize("goes_on", ["after the run", "at the stop"])
async def test_a_job_outlives_a_run_that_was_not_cut(job, ending, goes_on):
    calling, release, jobs = asyncio.Event(), asyncio.Event(), []

    async def held(messages):
        calling.set()
        await release.wait()
        return "ok"

    def at_the_stop(messages):
        if goes_on == "at the stop" and messages[-1].source == "a":
            release.set()

    model, cap = Scripted(held), sw.TokenUsageTermination(10_000)
    policy = cap | sw.FunctionalTermination(at_the_stop) | sw.MaxMessageTermination(2 if ending == "policy" else 9)
    members = [starter(job(model), calling, jobs)]
    team = sw.supervise(RoundRobinGroupChat(members, termination_condition=policy, max_turns=1))
    await team.run(task="go")
    spent = total(team.last_usage)
    release.set()
    await jobs[0]
    assert model.finished == 5
    assert (cap.progress().used, policy.terminated, total(team.last_usage)) == (0, False, spent)


@pytest.mark.parametrize("job", [plain_team, supervised_team, bare_calls, bare_streams, own_loop])
async def test_a_cut_ends_the_job_of_an_earlier_turn(job):
    in_job, in_turn, button, jobs = HangsOnce(), HangsOnce(), sw.ExternalTermination(), []
    model = Scripted(in_job.wait)
    members = [starter(job(model), in_job.hanging, jobs), agent("b", in_turn.wait)]
    await run_until(
        sw.supervise(RoundRobinGroupChat(members, termination_condition=button)), in_turn.hanging, button.set
    )
    with pytest.raises(asyncio.CancelledError):
        await jobs[0]
    assert (model.started, model.finished) == (1, 0)


async def test_a_check_that_a_job_is_in_cannot_fire_the_finished_runs_policy():
    checking, release, jobs, model = asyncio.Event(), asyncio.Event(), [], Scripted(tokens=(1, 1))

    class Slow(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            if any(isinstance(item, ModelUsageEvent) and total(item.models_usage) == 2 for item in messages):
                return self.slowly()

        async def slowly(self):
            checking.set()
            await release.wait()
            return "late"

    last_check = asyncio.Event()

    async def work():
        await last_check.wait()
        await bare_calls(model)()

    async def let_the_job_in(messages):
        if messages[-1].source == "a":
            last_check.set()
            await checking.wait()

    ready, policy = asyncio.Event(), Slow() | sw.FunctionalTermination(let_the_job_in)
    ready.set()
    await sw.supervise(
        RoundRobinGroupChat([starter(work, ready, jobs)], termination_condition=policy, max_turns=1)
    ).run(task="go")
    release.set()
    await jobs[0]
    assert model.finished == 5 and not policy.terminated
