"""Which tools start once a run is stopping, and what is recorded of the others."""

import asyncio
import threading

import pytest
from autogen_agentchat.agents import ApprovalResponse, AssistantAgent, CodeExecutorAgent
from autogen_agentchat.base import Response
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeExecutor, CodeResult
from autogen_core.models import FunctionExecutionResultMessage
from autogen_core.tools import BaseStreamTool
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from pydantic import BaseModel

import stopwhen as sw
from stopwhen.messages import TextMessage
from support import eventually, tool_use
from support.agents import Custom, HangsOnce, Veto, diamond, run_until
from support.scripted import Call, Scripted, agent

NOT_RUN, CUT = "was not run", "may or may not have taken effect"
STOPS = ["button", "button from a thread", "handle", "handle from a thread", "deadline", "check_again"]


class Flag(sw.TerminationCondition):
    mid_turn, raised = True, False

    def check(self, messages):
        return "flagged" if self.raised else None


class Bench:
    """`stop()` blocks the event loop, so the run has had no chance to hear of it."""

    def __init__(self, how=None, clock=None):
        self.how, self.clock, self.refunds = how, clock, 0
        self.button, self.handle, self.flag = sw.ExternalTermination(), sw.RunHandle(), Flag()
        self.policy = self.flag if how == "check_again" else self.button
        if how == "deadline":
            self.policy |= sw.TimeoutTermination(0.01)

    async def refund(self) -> str:
        self.refunds += 1
        return "refunded"

    def stop(self):
        press = self.handle.stop if self.how.startswith("handle") else self.button.set
        if self.how == "deadline":
            self.clock.skip_an_hour()
        elif self.how == "check_again":
            self.flag.raised = True
            self.flag.check_again()
        elif self.how.endswith("thread"):
            thread = threading.Thread(target=press)
            thread.start()
            thread.join()
        else:
            press()

    async def run(self, member, policy=None, task="go"):
        team = sw.supervise(RoundRobinGroupChat([member], termination_condition=policy or self.policy))
        with self.handle:
            return await team.run(task=task)


async def results_in(worker):
    messages = await worker.model_context.get_messages()
    return [item.content for m in messages if isinstance(m, FunctionExecutionResultMessage) for item in m.content]


@pytest.mark.parametrize("how", STOPS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("spent", [False, True])
async def test_no_tool_starts_after_a_stop_during_the_model_call(how, stream, spent, held_clock):
    bench = Bench(how, held_clock)
    model = Scripted(lambda messages: bench.stop() or Call("refund"))
    worker = AssistantAgent("a", model, tools=[bench.refund], model_client_stream=stream)
    await bench.run(worker, bench.policy | sw.TokenUsageTermination(100 if spent else 1000))
    assert bench.refunds == 0
    assert [NOT_RUN in result for result in await results_in(worker)] == [True] * model.finished


@pytest.mark.parametrize("how", STOPS)
@pytest.mark.parametrize("stream", [False, True])
async def test_no_tool_starts_that_a_custom_agent_calls_itself(how, stream, held_clock):
    bench = Bench(how, held_clock)

    class Arguments(BaseModel):
        pass

    class Refund(BaseStreamTool):
        async def run(self, args, cancellation_token):
            return await bench.refund()

        async def run_stream(self, args, cancellation_token):
            yield await bench.refund()

    tool = Refund(Arguments, str, "refund", "")

    async def reply(messages):
        bench.stop()
        if stream:
            return [item async for item in tool.run_json_stream({}, CancellationToken())][-1]
        return await tool.run_json({}, CancellationToken())

    await bench.run(Custom("a", reply))
    assert bench.refunds == 0


@pytest.mark.parametrize("how", ["button", "handle"])
async def test_no_tool_starts_after_its_sibling_stopped_the_run(how, held_clock):
    bench = Bench(how, held_clock)

    async def halt() -> str:
        bench.stop()
        return "halted"

    worker = agent("a", [Call("halt"), Call("refund")], tools=[halt, bench.refund])
    await bench.run(worker, bench.button)
    assert bench.refunds == 0 and NOT_RUN in (await results_in(worker))[1]


async def test_no_tool_starts_after_a_cancel():
    bench, token = Bench(), CancellationToken()
    worker = agent("a", lambda messages: token.cancel() or Call("refund"), tools=[bench.refund])
    with pytest.raises(asyncio.CancelledError):
        await sw.supervise(RoundRobinGroupChat([worker])).run(task="go", cancellation_token=token)
    assert bench.refunds == 0


class Counting(CodeExecutor):
    runs = 0

    async def execute_code_blocks(self, code_blocks, cancellation_token):
        self.runs += 1
        return CodeResult(0, "ran")

    async def start(self):
        pass

    stop = restart = start


@pytest.mark.parametrize("how", STOPS)
@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_code_that_was_approved_meanwhile_does_not_run(how, has_model, is_async, held_clock):
    bench, executor, code, asked = Bench(how, held_clock), Counting(), "```python\nprint(1)\n```", []

    def approve(request):
        asked.append(request)
        bench.stop()
        return ApprovalResponse(approved=True, reason="fine")

    async def approve_async(request):
        return approve(request)

    model = Scripted(code) if has_model else None
    coder = CodeExecutorAgent("a", executor, model_client=model, approval_func=approve_async if is_async else approve)
    await bench.run(coder, task=code)
    assert executor.runs == 0
    if has_model and asked:
        assert NOT_RUN in (await coder.model_context.get_messages())[-1].content


@pytest.mark.filterwarnings("ignore:Using LocalCommandLineCodeExecutor")
async def test_running_code_is_cut(tmp_path):
    button, marker = sw.ExternalTermination(), tmp_path / "began"
    code = "```python\nimport time\nopen('began', 'w').close()\ntime.sleep(600)\n```"
    coder = CodeExecutorAgent(
        "a",
        LocalCommandLineCodeExecutor(timeout=600, work_dir=tmp_path),
        approval_func=lambda request: ApprovalResponse(approved=True, reason=""),
    )
    run = asyncio.ensure_future(Bench().run(coder, button, code))
    await eventually(marker.exists)
    button.set()
    assert (await run).stop_reason == "External termination requested"


@pytest.mark.parametrize("place", ["turn", "agent tool", "inner team", "custom agent"])
async def test_a_vetoed_tool_is_recorded_as_not_run(place):
    bench = Bench()
    worker = agent("worker", Call("refund"), tools=[bench.refund])
    inner = RoundRobinGroupChat([worker], max_turns=1)

    async def delegate(messages):
        return (await inner.run(task="go")).messages[-1].to_text()

    outer = {
        "turn": lambda: worker,
        "agent tool": lambda: agent("boss", Call("worker", {"task": "x"}), tools=[AgentTool(worker)]),
        "inner team": lambda: inner,
        "custom agent": lambda: Custom("boss", delegate),
    }[place]()
    policy = Veto()
    policy.check = lambda messages: Veto.check(policy, [item for item in messages if item.source == "worker"])
    assert (await bench.run(outer, policy)).stop_reason == "vetoed"
    assert bench.refunds == 0 and [NOT_RUN in result for result in await results_in(worker)] == [True]


async def test_a_veto_in_one_branch_starts_no_tool_in_another():
    bench, vetoed, other_is_calling = Bench(), asyncio.Event(), asyncio.Event()

    async def first(messages):
        await other_is_calling.wait()
        vetoed.set()
        return Call("refund")

    async def second(messages):
        other_is_calling.set()
        await vetoed.wait()
        return Call("refund")

    branches = [agent(name, step, tools=[bench.refund]) for name, step in (("b", first), ("c", second))]
    result = await sw.supervise(diamond(agent("a"), *branches, agent("d"), Veto())).run(task="go")
    assert (result.stop_reason, bench.refunds) == ("vetoed", 0)


async def test_a_cut_tool_is_recorded_as_cut():
    hang, button = HangsOnce(), sw.ExternalTermination()
    worker = agent("a", Call("slow"), tools=[hang.tool()])
    await run_until(sw.supervise(RoundRobinGroupChat([worker], termination_condition=button)), hang.hanging, button.set)
    assert [CUT in result for result in await results_in(worker)] == [True]


async def test_a_tool_that_may_have_started_unseen_is_not_called_not_run():
    hang, button = HangsOnce(), sw.ExternalTermination()

    class OwnTools(AssistantAgent):
        _execute_tool_call = staticmethod(lambda **arguments: hang.wait())

    worker = OwnTools("a", Scripted(Call("slow")))
    await run_until(sw.supervise(RoundRobinGroupChat([worker], termination_condition=button)), hang.hanging, button.set)
    assert [CUT in result for result in await results_in(worker)] == [True]
    for task in asyncio.all_tasks() - {asyncio.current_task()}:  # the subclass's own
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize(
    "limit", [lambda: sw.TokenUsageTermination(100), lambda: sw.MaxToolCallTermination(1, hard=False)]
)
async def test_the_last_responses_tools_run_after_a_spend_or_count_stop(limit):
    bench = Bench()
    worker = agent("a", [Call("refund"), Call("refund")], tools=[bench.refund], max_tool_iterations=5)
    await bench.run(worker, limit() | bench.policy)
    assert await results_in(worker) == ["refunded", "refunded"]


async def test_they_also_run_when_only_a_message_reports_the_spending():
    bench = Bench()

    class OwnClient(Custom):
        async def on_messages_stream(self, messages, cancellation_token):
            request, result = tool_use("refund", source="a")
            yield request.model_copy(update={"models_usage": sw.messages.RequestUsage(60, 40)})
            await bench.refund()
            yield result
            await bench.refund()
            yield Response(chat_message=TextMessage(content="done", source="a"))

    await bench.run(OwnClient("a", None), sw.TokenUsageTermination(100) | bench.policy)
    assert bench.refunds == 1
