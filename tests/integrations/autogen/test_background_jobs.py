"""Work that a tool starts as a task of its own."""

import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import CancellationToken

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


GENTLE_STOPS = {
    "tool cap": lambda: sw.MaxToolCallTermination(1, "start"),
    "function": lambda: sw.FunctionCallTermination("start"),
    "tokens": lambda: sw.TokenUsageTermination(100),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("stop", GENTLE_STOPS)
@pytest.mark.parametrize("nested", [False, True])
async def test_a_job_outlives_a_turn_that_a_gentle_stop_ends(job, stop, nested):
    calling, release, jobs = asyncio.Event(), asyncio.Event(), []

    async def held(messages):
        calling.set()
        await release.wait()
        return "ok"

    model = Scripted(held)
    work = job(model)

    async def start() -> str:
        jobs.append(asyncio.create_task(work()))
        await calling.wait()
        return "started"

    async def ping() -> str:
        return "pong"

    boss = Scripted(Call("start"), Call("ping"))
    boss.tokens = (30, 20) if stop == "tokens" else boss.tokens  # the second reply spends the limit
    member = AssistantAgent("a", boss, tools=[start, ping], max_tool_iterations=9)
    member = RoundRobinGroupChat([member], name="inner") if nested else member
    team = sw.supervise(RoundRobinGroupChat([member], termination_condition=GENTLE_STOPS[stop]()))
    await team.run(task="go")
    release.set()
    await jobs[0]
    assert team.last_stop is not None and (boss.started, model.finished) == (2 if stop == "tokens" else 1, 5)


@pytest.mark.parametrize("job", [plain_team, supervised_team])
async def test_a_team_that_is_started_after_a_spend_stop_ends_gracefully(job):
    model, jobs = Scripted(), []
    work = job(model)

    async def start() -> str:
        jobs.append(asyncio.create_task(work()))
        await asyncio.wait(jobs)
        return "finished"

    members = [agent("a", Call("start"), tools=[start])]
    result = await sw.supervise(RoundRobinGroupChat(members, termination_condition=sw.TokenUsageTermination(100))).run(
        task="go"
    )
    assert ([message.content for message in jobs[0].result().messages], model.started) == (["work"], 0)
    assert jobs[0].result().stop_reason == result.stop_reason and result.messages[-1].content == "finished"


@pytest.mark.parametrize("wrap", [sw.supervise, lambda team: team], ids=["supervised", "plain"])
@pytest.mark.parametrize("awaited", [False, True])
async def test_a_team_that_fires_a_tool_cap_ends_only_if_its_tool_waits_for_it(wrap, awaited):
    async def ping() -> str:
        return "pong"

    model, jobs = Scripted(Call("ping")), []
    worker = AssistantAgent("job", model, tools=[ping])
    inner = wrap(RoundRobinGroupChat([worker], max_turns=5))

    async def start() -> str:
        jobs.append(asyncio.create_task(inner.run(task="work")))
        await (jobs[0] if awaited else asyncio.Event().wait())

    members = [agent("a", Call("start"), tools=[start])]
    await sw.supervise(RoundRobinGroupChat(members, termination_condition=sw.MaxToolCallTermination(2, "ping"))).run(
        task="go"
    )
    assert model.started == 2
    await asyncio.wait(jobs)
    assert (jobs[0].cancelled(), model.started) == (awaited, 2 if awaited else 5)


async def test_a_job_that_was_given_the_tools_token_outlives_a_gentle_stop():
    hang, release, jobs = asyncio.Event(), asyncio.Event(), []

    async def held(messages):
        hang.set()
        await release.wait()
        return "ok"

    inner = sw.supervise(job_team(model := Scripted(held)))

    async def start(cancellation_token: CancellationToken) -> str:
        jobs.append(asyncio.create_task(inner.run(task="work", cancellation_token=cancellation_token)))
        await hang.wait()
        return "started"

    members = [agent("a", Call("start"), tools=[start], max_tool_iterations=9)]
    await sw.supervise(RoundRobinGroupChat(members, termination_condition=sw.MaxToolCallTermination(1))).run(task="go")
    release.set()
    await jobs[0]
    assert model.finished == 5


async def test_a_plain_call_of_a_job_is_refused_if_a_spent_run_waits_for_it(monkeypatch):
    monkeypatch.setattr("stopwhen.integrations.autogen._scope._SECONDS_FOR_A_SPENT_RUN_TO_END", 0.01)
    model, collecting, jobs = Scripted(), asyncio.Event(), []

    async def work():
        await collecting.wait()
        await model.create([])

    async def start() -> str:
        jobs.append(asyncio.create_task(work()))
        return "started"

    async def collect() -> str:
        collecting.set()
        await asyncio.wait(jobs)
        return "collected"

    members = [agent("a", Call("start"), Call("collect"), tools=[start, collect])]
    team = sw.supervise(RoundRobinGroupChat(members, termination_condition=sw.TokenUsageTermination(200)))
    assert (await team.run(task="go")).messages[-1].content == "collected"
    assert jobs[0].cancelled() and model.started == 0
