"""`wrap_up`, `nudge` and `notify` in every framework, on its real clients, with its own policy or under a block's."""

import asyncio
import itertools
import json

import pytest

import stopwhen as sw
from support import eventually
from support.drivers import ASIDE, agent_on
from support.server import BindingClaude, Reply, Server, call, essay, until_told
from support.tables import cases, chats, cutting, owners, ways

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated by its provider")
LAST, NOTE, WORK = "Answer now.", "Try another way.", call("work")


def tools(count):
    return sw.MaxToolCallTermination(count)


def carrying(server, text):
    return [request.number for request in server.served if text in request]


def model(step=WORK, answer="The answer"):
    """Bedrock cannot forbid tools, so there the instruction must do."""
    return lambda request: answer if request.api == "bedrock" and LAST in request else until_told(step, answer)(request)


@ways
async def test_the_last_call_gives_the_runs_ordinary_answer(name, api, mode):
    if (name, api) == ("langgraph", "bedrock"):
        pytest.skip("An edge is steered in HTTP, and this API cannot forbid tools")
    async with agent_on(server := Server.metered(model()), name, api, mode, (cap := tools(2)).wrap_up(LAST)) as agent:
        outcome = await agent.run("Work.")
        assert (outcome.texts[-1], agent.tool_runs, server.calls, outcome.unanswered) == ("The answer", 2, 3, set())
        assert carrying(server, LAST) == [2] and LAST not in "".join(outcome.texts)
        assert agent.handle.last_stop.wrapped_up and cap in agent.handle.last_stop
        assert server.served[2].is_streamed == server.served[0].is_streamed
        await agent.run("Go on.")
        assert (agent.tool_runs, carrying(server, LAST)) == (4, [2, 5])


@chats
@pytest.mark.parametrize(("owner", "patches"), [("block", "1"), ("block", "0"), ("run", "0")])
async def test_a_block_wraps_up_the_run_inside_and_a_driver_needs_no_patching(
    name, api, mode, owner, patches, monkeypatch
):
    if (name, patches) == ("langgraph", "0"):
        pytest.skip("An edge is steered in HTTP")
    monkeypatch.setenv("STOPWHEN_PATCH", patches)
    policy = sw.TokenUsageTermination(1).wrap_up(LAST)
    async with agent_on(server := Server.metered(model()), name, api, mode, policy, owner) as agent:
        outcome = await agent.run("Work.")
    assert (outcome.texts[-1], agent.tool_runs, carrying(server, LAST)) == ("The answer", 1, [1])
    assert agent.handle.last_stop.wrapped_up


@chats
@owners
@pytest.mark.parametrize("place", ["subagent", "tool"])
async def test_the_outer_agent_answers_when_the_limit_is_reached_inside_its_tool(name, api, mode, owner, place):
    def script(request):
        if ASIDE in request and "Work." not in request:
            return essay(500)
        (tool,) = request.body.get("tools") or [{"function": {"parameters": {}}}]
        return model(call("work", **dict.fromkeys(tool["function"]["parameters"].get("properties", ()), "Go")))(request)

    policy = sw.TokenUsageTermination(max_completion_token=400).wrap_up(LAST)
    async with agent_on(server := Server.metered(script), name, api, mode, policy, owner, place=place) as agent:
        outcome = await agent.run("Work.")
    assert (outcome.texts[-1], carrying(server, LAST), server.calls) == ("The answer", [2], 3)
    assert agent.handle.last_stop.wrapped_up and not outcome.unanswered


@chats
@owners
async def test_a_run_that_has_just_answered_makes_no_extra_call(name, api, mode, owner):
    policy = sw.TokenUsageTermination(1).wrap_up()
    async with agent_on(server := Server.metered("Done"), name, api, mode, policy, owner) as agent:
        assert (await agent.run("Work.")).texts[-1] == "Done"
    assert server.calls == 1 and agent.handle.last_stop.wrapped_up is False


@chats
async def test_a_run_on_a_spent_budget_makes_no_call(name, api, mode):
    policy = sw.BudgetTermination(sw.Budget(0)).wrap_up()
    async with agent_on(server := Server.metered("Done"), name, api, mode, policy) as agent:
        await agent.run("Work.")
    assert not server.requests and agent.handle.last_stop.wrapped_up is False


@chats
@pytest.mark.parametrize("script", [[WORK, 500], [WORK]], ids=["an error", "a tool call"])
async def test_a_last_call_without_an_answer_leaves_an_ordinary_stop(name, api, mode, script):
    async with agent_on(server := Server.metered(*script), name, api, mode, tools(1).wrap_up() | tools(9)) as agent:
        outcome = await agent.run("Work.")
    assert (len(server.requests), agent.tool_runs, outcome.unanswered) == (2, 1, set())
    assert "worked" in outcome.texts and agent.handle.last_stop.wrapped_up is False


@chats
@owners
async def test_under_a_hard_cap_the_answer_fits(name, api, mode, owner):
    policy, answer = sw.TokenUsageTermination(3000, hard=True).wrap_up(LAST), essay(300)
    async with agent_on(server := Server.metered(model(answer=answer)), name, api, mode, policy, owner) as agent:
        assert (await agent.run("Work.")).texts[-1] == answer
    assert 1500 < server.tokens <= 3000 and agent.handle.last_stop.wrapped_up


@chats
@owners
async def test_a_button_gives_up_a_call_that_hangs_for_the_last_one(name, api, mode, owner):
    if name in ("langchain", "langgraph") and owner == "run" and "sync" in mode.split():
        pytest.skip("A blocking run has no alarms, so it stops between calls")
    button, server = sw.ExternalTermination(), Server.metered(model(Reply("Never", hang_after=0)))
    server.think = lambda: server.calls > 1 or server.hanging.set() or server.client_left.wait(20)
    async with agent_on(server, name, api, mode, button.wrap_up(LAST), owner) as agent:
        running = asyncio.ensure_future(agent.run("Work."))
        await eventually(server.hanging.is_set)
        button.set()
        assert (await running).texts[-1] == "The answer"
        server.client_left.set()
    assert carrying(server, LAST) == [1] and agent.handle.last_stop.wrapped_up


@cutting
@owners
async def test_a_button_cuts_a_tool_that_hangs_and_the_agent_answers(name, api, mode, owner):
    button = sw.ExternalTermination()
    async with agent_on(Server.metered(model()), name, api, mode, button.wrap_up(LAST), owner) as agent:
        agent.ask_in_tool = asyncio.Event().wait
        running = asyncio.ensure_future(agent.run("Work."))
        await eventually(lambda: agent.tool_runs)
        button.set()
        outcome = await running
    assert outcome.texts[-1] == "The answer" and "may or may not have taken effect" in outcome.texts[-2]
    assert agent.handle.last_stop.wrapped_up and not outcome.unanswered


@cutting
async def test_the_last_call_is_cut_when_its_grace_is_over(name, api, mode):
    button, server = sw.ExternalTermination(), Server.metered(WORK, Reply("Never", hang_after=0))
    async with agent_on(server, name, api, mode, button.wrap_up(grace=0.2)) as agent:

        async def press():
            button.set()

        agent.ask_in_tool = press
        assert not (await agent.run("Work.")).unanswered
    assert button in agent.handle.last_stop and not agent.handle.last_stop.wrapped_up


@ways
async def test_a_nudge_is_carried_from_the_next_call_on_and_notify_is_called_once(name, api, mode):
    heard = []
    policy = tools(1).nudge(NOTE) | tools(2).notify(heard.append) | tools(9)
    async with agent_on(server := Server.metered(WORK, WORK, WORK, "Done"), name, api, mode, policy) as agent:
        outcome = await agent.run("Work.")
    assert (outcome.texts[-1], agent.tool_runs, agent.handle.last_stop) == ("Done", 3, None)
    is_kept_by_the_service = "previous_response_id" in server.served[-1].body
    assert carrying(server, NOTE) == ([1] if is_kept_by_the_service else [1, 2, 3]) and NOTE not in "".join(
        outcome.texts
    )
    assert [stop.firings[0].observed for stop in heard] == [2]


@chats
@owners
async def test_a_nudge_does_not_hide_a_loop(name, api, mode, owner):
    policy = sw.LoopTermination().nudge(NOTE) | sw.LoopTermination(6)
    async with agent_on(server := Server.metered(WORK), name, api, mode, policy, owner) as agent:
        await agent.run("Work.")
    assert (carrying(server, NOTE), server.calls) == ([4, 5, 6], 7)


def start_of(request):
    """Give what a provider's cache goes by: the instructions and the tools, and then each message."""
    # LangChain puts this in for the signatures that the scripted model leaves out, since the user's last message.
    body = json.loads(json.dumps(request.body).replace(', "thoughtSignature": "skip_thought_signature_validator"', ""))
    settings = [body.get(key) for key in ("system", "instructions", "systemInstruction", "tools")]
    return [
        *settings,
        body.get("toolConfig", {}).get("tools"),
        *(body.get("messages") or body.get("input") or body["contents"]),
    ]


@ways
async def test_each_request_begins_with_all_of_the_one_before(name, api, mode):
    if (name, api) == ("langgraph", "bedrock"):
        pytest.skip("An edge is steered in HTTP, and this API cannot forbid tools")
    policy = tools(1).nudge(NOTE) | tools(3).wrap_up(LAST)
    async with agent_on(server := Server.metered(model()), name, api, mode, policy) as agent:
        outcome = await agent.run("Work.")
    if "previous_response_id" in server.served[-1].body:
        pytest.skip("The service keeps the history")
    assert (carrying(server, NOTE), carrying(server, LAST)) == ([1, 2, 3], [3]) and NOTE not in str(outcome.texts)
    for earlier, later in itertools.pairwise(map(start_of, server.served)):
        assert later[: len(earlier)] == earlier


@pytest.mark.parametrize(("name", "api", "mode"), cases(apis=["anthropic"]))
@owners
async def test_claudes_thinking_stays_valid_in_the_run_and_in_the_next(name, api, mode, owner):
    policy, server = tools(1).nudge(NOTE) | tools(3).wrap_up(LAST), Server.metered(BindingClaude(WORK))
    async with agent_on(server, name, api, mode, policy, owner) as agent:
        assert (await agent.run("Work.")).texts[-1] == "The answer" and len(server.requests) == server.calls == 4
        if owner == "run":
            assert (await agent.run("Go on.")).texts[-1] == "The answer" and server.calls == 8
