import asyncio
import contextlib
import threading

import pytest
from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.models import UserMessage

import stopwhen as sw
from stopwhen.messages import ModelUsageEvent, ToolCallExecutionEvent, ToolCallRequestEvent
from support.agents import Custom, HangsOnce, run_until, speakers, tokens
from support.scripted import HANG, TEAM_TYPES, Call, Scripted, agent, build_team, manager_script

PRESSED = "External termination requested"


def supervised(agents, policy, kind="round_robin", **options):
    return sw.supervise(build_team(kind, agents, policy, **options))


@pytest.mark.parametrize("kind", TEAM_TYPES)
@pytest.mark.parametrize("where", ["model", "stream", "tool", "custom"])
async def test_the_button_cuts_a_turn_and_the_team_goes_on(kind, where):
    hang, button, done = HangsOnce(), sw.ExternalTermination(), sw.TextMentionTermination("done")
    stuck = {
        "model": lambda: agent("stuck", hang.wait),
        "stream": lambda: agent("stuck", hang.wait, model_client_stream=True),
        "tool": lambda: agent("stuck", Call("slow"), tools=[hang.tool()]),
        "custom": lambda: Custom("stuck", hang.wait),
    }[where]()
    policy = button | done
    team = supervised([stuck, agent("other")], policy, kind)
    result = await run_until(team, hang.hanging, button.set)
    assert result.stop_reason == PRESSED and hang.cancelled
    assert result.messages[0].content == "go" and "stuck" not in speakers(result)
    assert button in policy.last_stop and team.last_stop is policy.last_stop
    assert tokens(result) == (100 if where == "tool" else 0)

    result = await team.run(task="again")
    assert result.stop_reason == "Text 'done' mentioned" and speakers(result)[-1] == "stuck"


async def test_the_deadline_counts_from_the_start_of_each_run():
    timeout = sw.TimeoutTermination(0.02)
    team = supervised([agent("stuck", HANG)], timeout)
    for task in ("go", None):
        assert (await team.run(task=task)).stop_reason == "Timeout of 0.02 seconds reached"
        assert team.last_stop[timeout].observed >= 0.02


@pytest.mark.parametrize("kind", ["selector", "magentic"])
@pytest.mark.parametrize("calls_before", [0, 1, 3])
async def test_the_managers_model_call_is_cut(kind, calls_before):
    script = manager_script(kind, ["a", "b"])
    manager, button = Scripted(*[script] * calls_before, HANG, script), sw.ExternalTermination()
    team = supervised([agent("a"), agent("b")], button | sw.MaxMessageTermination(6), kind, manager=manager)
    result = await run_until(team, manager.hanging, button.set)
    assert result.stop_reason == PRESSED and result.messages[0].content == "go"
    assert (await team.run(task="again")).stop_reason.startswith("Maximum number of messages 6")


async def test_a_selector_function_is_cut():
    hang, button = HangsOnce(), sw.ExternalTermination()
    plain = SelectorGroupChat(
        [agent("a"), agent("b")], Scripted(), selector_func=hang.wait, termination_condition=button
    )
    assert (await run_until(sw.supervise(plain), hang.hanging, button.set)).stop_reason == PRESSED


@pytest.mark.parametrize("where", ["input", "tool"])
async def test_the_run_does_not_wait_for_a_thread(where):
    release, button = threading.Event(), sw.ExternalTermination()

    def blocking(prompt: str = "") -> str:
        button.set()
        release.wait()
        return "late"

    stuck = (
        UserProxyAgent("a", input_func=blocking) if where == "input" else agent("a", Call("blocking"), tools=[blocking])
    )
    try:
        result = await supervised([stuck], button).run(task="go")
    finally:
        release.set()
    assert result.stop_reason == PRESSED and speakers(result) == ["user"]


@pytest.mark.parametrize("wrap", ["participant", "supervised", "society", "team_tool", "agent_tool"])
async def test_a_hung_tool_deep_inside_is_cut(wrap):
    hang, button = HangsOnce(), sw.ExternalTermination()
    worker = agent("worker", Call("slow"), tools=[hang.tool()])
    inner = RoundRobinGroupChat([agent("first"), worker], termination_condition=sw.SourceMatchTermination("worker"))
    outer = {
        "participant": lambda: inner,
        "supervised": lambda: sw.supervise(inner),
        "society": lambda: SocietyOfMindAgent("outer", inner, Scripted("done")),
        "team_tool": lambda: agent("outer", Call("team", {"task": "x"}), tools=[TeamTool(inner, "team", "")]),
        "agent_tool": lambda: agent("outer", Call("worker", {"task": "x"}), tools=[AgentTool(worker)]),
    }[wrap]()
    team = supervised([outer], button | sw.TextMentionTermination("done"))
    result = await run_until(team, hang.hanging, button.set)
    assert result.stop_reason == PRESSED and hang.cancelled
    assert [m.source for m in result.messages if isinstance(m, ToolCallRequestEvent)].count("worker") == 1
    assert tokens(result) == team.last_usage.prompt_tokens + team.last_usage.completion_tokens
    assert (await team.run()).stop_reason == "Text 'done' mentioned"


async def test_a_finished_tool_keeps_its_result_when_its_sibling_is_cut():
    hang, button = HangsOnce(), sw.ExternalTermination()

    async def pay() -> str:
        return "paid"

    model = Scripted([Call("pay"), Call("slow")], "done")
    team = supervised(
        [AssistantAgent("a", model, tools=[pay, hang.tool()])], button | sw.TextMentionTermination("done")
    )
    result = await run_until(team, hang.hanging, button.set)
    assert isinstance(result.messages[-1], ToolCallExecutionEvent)
    assert [item.content for item in result.messages[-1].content] == ["paid"]
    await team.run()
    paid, slow = model.requests[-1][-1].content
    assert (paid.content, paid.is_error, slow.is_error) == ("paid", False, True)
    assert sum(message.content == "go" for message in model.requests[-1]) == 1


async def test_tokens_that_no_message_carries_are_reported():
    model, button = Scripted("a", "b", HANG), sw.ExternalTermination()

    async def think(messages):
        while True:
            await model.create([UserMessage(content="?", source="user")])

    result = await run_until(supervised([Custom("a", think)], button), model.hanging, button.set)
    assert [type(message) for message in result.messages[1:]] == [ModelUsageEvent] * 2 and tokens(result) == 200


async def test_timeout_and_approved_still_waits_for_the_approval():
    async def slowly(messages):
        await asyncio.sleep(0.02)
        return "APPROVE"

    team = supervised([agent("a", slowly)], sw.TextMentionTermination("APPROVE") & sw.TimeoutTermination(0.001))
    result = await team.run(task="go")
    assert result.stop_reason == "Timeout of 0.001 seconds reached, Text 'APPROVE' mentioned"
    assert result.messages[-1].content == "APPROVE"


async def test_the_button_can_mean_after_this_turn():
    button = sw.ExternalTermination()

    async def press() -> str:
        button.set(after_turn=True)
        await asyncio.sleep(0.005)
        return "pressed"

    worker = agent("a", Call("press"), Call("press"), "finished", tools=[press], max_tool_iterations=5)
    result = await supervised([worker, agent("b")], button).run(task="go")
    assert (result.stop_reason, result.messages[-1].content) == (PRESSED, "finished")


@pytest.mark.parametrize("kind", TEAM_TYPES)
async def test_a_button_pressed_before_the_run_keeps_the_task_and_spends_nothing(kind):
    button, model = sw.ExternalTermination(), Scripted()
    button.set()
    team = supervised([AssistantAgent("a", model), agent("b")], button, kind, manager=model)
    result = await team.run(task="go")
    assert (result.stop_reason, speakers(result), model.started) == (PRESSED, ["user"], 0)


async def test_a_deadline_cuts_what_a_spent_budget_lets_finish():
    hang, button = HangsOnce(), sw.ExternalTermination()
    team = supervised([agent("a", Call("slow"), tools=[hang.tool()])], sw.TokenUsageTermination(100) | button)
    assert (await run_until(team, hang.hanging, button.set)).stop_reason.startswith("Token usage limit reached")


@pytest.mark.parametrize("on", ["go", "reply"])
async def test_a_slow_condition_is_cut_too(on):
    hang, button = HangsOnce(), sw.ExternalTermination()

    async def judge(messages):
        return messages[-1].content == on and await hang.wait()

    team = supervised([agent("a", "reply")], sw.FunctionalTermination(judge) | button)
    result = await run_until(team, hang.hanging, button.set)
    assert (result.stop_reason, result.messages[-1].content) == (PRESSED, on)


async def test_a_custom_condition_can_stop_a_tool_before_it_runs():
    class NoDeleting(sw.TerminationCondition):
        mid_turn = True

        def check(self, messages):
            return "refused" if any(isinstance(message, ToolCallRequestEvent) for message in messages) else None

    deleted = []

    async def delete() -> str:
        deleted.append(True)
        return ""

    result = await supervised([agent("a", Call("delete"), tools=[delete])], NoDeleting()).run(task="go")
    assert (result.stop_reason, deleted) == ("refused", [])


async def test_a_custom_condition_can_poll():
    model = Scripted(HANG)

    class Polling(sw.TerminationCondition):
        mid_turn = True

        async def check(self, messages):
            self.check_again(after=0.001)
            return "seen" if model.hanging.is_set() else None

    assert (await supervised([AssistantAgent("a", model)], Polling()).run(task="go")).stop_reason == "seen"


async def test_an_agent_that_swallows_every_cancel_is_left_behind_and_cannot_spend():
    button, model, release, ended = sw.ExternalTermination(), Scripted(), asyncio.Event(), asyncio.Event()

    async def stubborn(messages):
        button.set()
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await release.wait()
        try:
            return (await model.create([])).content
        finally:
            ended.set()

    with pytest.warns(sw.StopwhenWarning, match="'a' keeps catching CancelledError"):
        assert (await supervised([Custom("a", stubborn)], button).run(task="go")).stop_reason == PRESSED
    release.set()
    await ended.wait()
    await asyncio.sleep(0.01)
    assert model.started == 0
