import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent, SocietyOfMindAgent, UserProxyAgent
from autogen_agentchat.messages import StructuredMessage
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat, Swarm
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.code_executor import CodeExecutor, CodeResult
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import SystemMessage, UserMessage
from autogen_core.tools import StaticWorkbench
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel

import stopwhen as sw
from stopwhen._run._responses import INTERRUPTED
from stopwhen.messages import HandoffMessage, ToolCallExecutionEvent, ToolCallSummaryMessage
from support.agents import Custom, HangsOnce, Veto, diamond, run_until, speakers, tokens, total
from support.notes import notes_in
from support.scripted import HANG, TEAM_TYPES, Call, Scripted, agent, build_team, unanswered_calls
from support.server import Server, call, until_told

LAST, NOTE, WORK = "Answer now.", "Try another way.", Call("work")
kinds = pytest.mark.parametrize("kind", TEAM_TYPES)
streams = pytest.mark.parametrize("streams", [False, True])
#: An agent's own loop, the default turn that ends in a summary, and reflection.
styles = pytest.mark.parametrize("style", [{"max_tool_iterations": 9}, {}, {"reflect_on_tool_use": True}], ids=str)


async def work() -> str:
    return "worked"


def told(messages):
    """Give the notes at the end of a request."""
    return notes_in(messages[-1].content) if isinstance(messages[-1], UserMessage) else []


class Worker(Scripted):
    """Takes `step` until it is told to answer."""

    def __init__(self, step=WORK, answer="The answer"):
        super().__init__(lambda messages: answer if LAST in told(messages) else step)

    async def create(self, messages, **options):
        self.options = options
        return await super().create(messages, **options)

    def carrying(self, text):
        return [number for number, sent in enumerate(self.requests) if text in told(sent)]


def worker(name="a", model=None, **options):
    return AssistantAgent(name, model or Worker(), **{"tools": [work], **options})


def tools(count):
    return sw.MaxToolCallTermination(count).wrap_up(LAST)


def team_of(policy, *members, **options):
    return sw.supervise(RoundRobinGroupChat(list(members), termination_condition=policy, **options))


def answer_of(team, result):
    assert team.last_stop.wrapped_up and result.stop_reason == team.last_stop.reason
    return result.messages[-1].source, result.messages[-1].content


async def heard_by(member):
    return [message.content for message in await member.model_context.get_messages()]


@kinds
@styles
@streams
async def test_the_agent_that_was_working_answers(kind, style, streams):
    members = [worker("a", model := Worker(), model_client_stream=streams, **style), agent("b", "Hello")]
    team = sw.supervise(build_team(kind, members, tools(1)))
    *items, result = [item async for item in team.run_stream(task="go")]
    assert answer_of(team, result) == ("a", "The answer") and "b" not in speakers(result)
    assert (model.started, model.carrying(LAST), model.options["tool_choice"]) == (2, [1], "none")
    assert [item for item in items if "Chunk" not in item.type] == result.messages
    assert ("Chunk" in items[-2].type) is streams and tokens(result) == 200
    assert LAST not in str(await team.save_state())


@kinds
@pytest.mark.parametrize("owner", ["run", "block"])
async def test_a_per_turn_condition_that_fires_on_a_summary_gets_an_answer(kind, owner):
    policy = sw.TextMentionTermination("worked").wrap_up(LAST)
    team = sw.supervise(
        build_team(kind, [worker(), agent("b")], policy if owner == "run" else sw.ExternalTermination())
    )
    with sw.RunHandle() if owner == "run" else sw.stop_when(policy):
        assert answer_of(team, await team.run(task="go")) == ("a", "The answer")


async def test_max_turns_is_not_in_the_way_and_the_next_run_goes_on_with_the_answer():
    team = team_of(sw.MaxMessageTermination(2).wrap_up(LAST), worker(), other := agent("b", "Hi"), max_turns=1)
    result = await team.run(task="go")
    assert answer_of(team, result) == ("a", "The answer") and isinstance(result.messages[-2], ToolCallSummaryMessage)
    await team.load_state(await team.save_state())
    assert speakers(await team.run()) == ["b"] and await heard_by(other) == ["go", "worked", "The answer", "Hi"]


@kinds
async def test_a_turn_that_ended_in_a_reply_needs_no_call(kind):
    members = [worker("a", model := Worker("Done")), agent("b")]
    team = sw.supervise(build_team(kind, members, sw.TextMentionTermination("Done").wrap_up(LAST)))
    result = await team.run(task="go")
    assert (model.started, speakers(result)[-1], team.last_stop.wrapped_up) == (1, "a", False)
    assert "Done" in result.stop_reason


async def test_a_reply_answers_for_the_summary_before_it():
    team = team_of(sw.MaxMessageTermination(3).wrap_up(LAST), worker(), agent("b"))
    assert speakers(await team.run(task="go")) == ["user", "a", "b"] and not team.last_stop.wrapped_up


@pytest.mark.parametrize(("kind", "limit"), [("selector", 100), ("selector", 300), ("magentic", 500)])
async def test_a_limit_that_the_manager_reaches(kind, limit):
    team = sw.supervise(build_team(kind, [worker(), agent("b")], sw.TokenUsageTermination(limit).wrap_up(LAST)))
    assert answer_of(team, await team.run(task="go")) == ("a", "The answer")
    assert total(team.last_usage) == limit + 100


class Forecast(BaseModel):
    rain: bool


@streams
@pytest.mark.parametrize("style", [{}, {"max_tool_iterations": 9}, {"reflect_on_tool_use": False}], ids=str)
@pytest.mark.parametrize("answer", ['{"rain": true}', "Not JSON"])
async def test_typed_output(streams, style, answer):
    member = worker(
        "a", model := Worker(answer=answer), output_content_type=Forecast, model_client_stream=streams, **style
    )
    team = team_of(tools(1), member, custom_message_types=[StructuredMessage[Forecast]])
    result = await team.run(task="go")
    assert (model.started, team.last_stop.wrapped_up) == (2, answer != "Not JSON")
    assert (Forecast(rain=True) == getattr(result.messages[-1], "content", None)) is team.last_stop.wrapped_up


@styles
@streams
@pytest.mark.parametrize("answer", [WORK, RuntimeError("down")], ids=["a tool call", "an error"])
async def test_a_last_call_that_fails_leaves_an_ordinary_stop(style, streams, answer):
    member = worker("a", model := Worker(answer=answer), model_client_stream=streams, **style)
    result = await (team := team_of(tools(1), member)).run(task="go")
    assert (model.started, team.last_stop.wrapped_up, result.stop_reason) == (2, False, team.last_stop.reason)
    assert str(await heard_by(member)).count("worked") == 1
    assert not unanswered_calls(await member.model_context.get_messages())


@styles
@pytest.mark.parametrize("wrap", [lambda team: team, sw.supervise], ids=["plain", "supervised"])
@pytest.mark.parametrize("fires_on", ["tools", "tokens"])
async def test_the_agent_of_an_inner_team_answers(style, wrap, fires_on):
    inner = RoundRobinGroupChat([agent("first"), worker("a", model := Worker(), **style)], name="inner")
    middle = RoundRobinGroupChat([wrap(inner)], name="middle")
    policy = tools(1) if fires_on == "tools" else sw.TokenUsageTermination(200).wrap_up(LAST)
    team = team_of(policy, middle, agent("b"))
    result = await team.run(task="go")
    assert answer_of(team, result) == ("a", "The answer") and model.started == 2
    assert tokens(result) == total(team.last_usage) == 300


@pytest.mark.parametrize(("step", "calls"), [(WORK, 2), ("Done", 1)])
async def test_an_inner_team_that_has_ended_by_itself(step, calls):
    inner = RoundRobinGroupChat([worker("a", model := Worker(step))], name="inner", max_turns=1)
    team = team_of(sw.MaxMessageTermination(2).wrap_up(LAST), inner, other := agent("b"), max_turns=1)
    last = (await team.run(task="go")).messages[-1].content
    assert (model.started, team.last_stop.wrapped_up) == (calls, calls == 2)
    await team.run()
    assert (await heard_by(other))[-2] == last


@styles
async def test_two_policies_on_one_agent_make_one_last_call(style):
    inner = team_of(tools(1), worker("a", model := Worker(), **style), name="inner")
    result = await team_of(tools(1), inner).run(task="go")
    assert (result.messages[-1].content, model.started) == ("The answer", 2)


async def test_the_agent_that_hands_off_answers_and_the_handoff_stands():
    members = [worker("a", Worker(Call("transfer_to_b")), handoffs=["b"]), agent("b")]
    team = sw.supervise(Swarm(members, termination_condition=tools(1), max_turns=1))
    result = await team.run(task="go")
    assert answer_of(team, result) == ("a", "The answer") and isinstance(result.messages[-2], HandoffMessage)
    assert speakers(await team.run()) == ["b"]


@styles
@pytest.mark.parametrize("other_step", [WORK, "Done"])
async def test_branches_make_one_last_call_after_all_their_tools(style, other_step):
    models = [Worker(), Worker(other_step)]
    left, right = (worker(name, model, **style) for name, model in zip(("left", "right"), models, strict=True))
    policy = sw.TokenUsageTermination(300).wrap_up(LAST)
    team = sw.supervise(diamond(agent("first"), left, right, agent("last"), policy))
    result = await team.run(task="go")
    assert answer_of(team, result)[1] == "The answer" and "last" not in speakers(result)
    assert sum(len(model.carrying(LAST)) for model in models) == 1 and total(team.last_usage) == 400


async def test_a_graph_goes_on_from_where_it_stopped_and_its_end_is_not_in_the_way():
    team = sw.supervise(diamond(agent("first"), worker("left"), agent("right"), worker("last"), tools(1)))
    assert answer_of(team, await team.run(task="go")) == ("left", "The answer")
    assert speakers(result := await team.run()) == ["last", "last"] and answer_of(team, result)


async def test_words_outside_a_reply_do_not_start_the_nodes_after_it():
    slow, button = HangsOnce(), sw.ExternalTermination()
    first, second = worker("a", Scripted(Call("slow"), "The answer", "Done"), tools=[slow.tool()]), agent("b")
    graph = DiGraphBuilder().add_node(first).add_node(second).add_edge(first, second).build()
    team = sw.supervise(GraphFlow([first, second], graph, termination_condition=button.wrap_up()))
    assert answer_of(team, await run_until(team, slow.hanging, button.set)) == ("a", "The answer")
    assert speakers(await team.run()) == ["a", "b"] and "Done" in await heard_by(second)


async def test_an_agent_with_no_model_client_gives_an_ordinary_stop():
    async def summarise(messages):
        return ToolCallSummaryMessage(source="a", content="worked", tool_calls=[], results=[])

    team = team_of(sw.MaxMessageTermination(2).wrap_up(), Custom("a", summarise))
    assert speakers(await team.run(task="go")) == ["user", "a"] and not team.last_stop.wrapped_up


async def test_a_button_ends_a_wait_for_a_person():
    person, button = HangsOnce(), sw.ExternalTermination()
    team = team_of(button.wrap_up(), UserProxyAgent("person", input_func=person.wait))
    result = await run_until(team, person.hanging, button.set)
    assert person.cancelled and not team.last_stop.wrapped_up and result.stop_reason == team.last_stop.reason


@pytest.mark.parametrize(
    ("kind", "place"), [*((kind, "team") for kind in TEAM_TYPES), ("selector", "inner team"), ("graph", "society")]
)
async def test_a_button_cuts_a_tool_for_the_last_call(kind, place):
    slow, button = HangsOnce(), sw.ExternalTermination()
    member = worker("a", Worker(Call("slow")), tools=[slow.tool()])
    if place == "inner team":
        member = RoundRobinGroupChat([member], name="inner")
    elif place == "society":
        member = SocietyOfMindAgent("society", RoundRobinGroupChat([member]), Worker())
    team = sw.supervise(build_team(kind, [member, agent("b")], button.wrap_up(LAST)))
    result = await run_until(team, slow.hanging, button.set)
    assert answer_of(team, result) == ("society" if place == "society" else "a", "The answer") and slow.cancelled


@pytest.mark.parametrize(("step", "wrapped_up"), [(WORK, True), ("The answer", False)])
async def test_a_model_in_this_process_goes_on_after_a_button(step, wrapped_up):
    async def press(messages):
        button.set()
        for _ in range(10):
            await asyncio.sleep(0)
        return step

    model, button = Scripted(press, "The answer"), sw.ExternalTermination()
    result = await (team := team_of(button.wrap_up(), worker("a", model))).run(task="go")
    assert (result.messages[-1].content, team.last_stop.wrapped_up) == ("The answer", wrapped_up)
    assert model.started == model.finished and "worked" not in str(result.messages)


async def test_a_custom_agent_answers_in_its_own_loop():
    async def loop(messages):
        while (reply := (await model.create(messages=[messages[0].to_model_message()])).content) == "Thinking":
            pass
        return reply

    model = Worker("Thinking")
    team = team_of(sw.TokenUsageTermination(200).wrap_up(LAST), Custom("a", loop))
    assert answer_of(team, await team.run(task="go")) == ("a", "The answer") and model.started == 3


async def test_a_handoff_that_a_hard_cap_refuses_leaves_the_answer_to_its_agent():
    member = worker("a", Worker([WORK, Call("transfer_to_b")]), handoffs=["b"])
    policy = sw.MaxToolCallTermination(1, hard=True).wrap_up(LAST)
    team = sw.supervise(Swarm([member, agent("b")], termination_condition=policy))
    assert answer_of(team, await team.run(task="go")) == ("a", "The answer")


@pytest.mark.parametrize("shape", ["turns", "inner team", "branches", "selector"])
@pytest.mark.parametrize("limit", [4000, 4300, 4600])
@pytest.mark.filterwarnings("ignore:Resolved model mismatch", "ignore:.*did not see a call in HTTP")
async def test_the_answer_fits_under_a_hard_cap(shape, limit):
    def script(request):
        return "a" if "select the next role" in request else step(request)

    step, policy = until_told(call("work")), sw.TokenUsageTermination(limit, hard=True).wrap_up(LAST)
    with Server.metered(script) as server:
        model = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=server.url, api_key="unused")
        members = [worker(name, model, max_tool_iterations=50 if shape == "branches" else 1) for name in "ab"]
        if shape == "branches":
            team = sw.supervise(diamond(agent("first"), *members, agent("last"), policy))
        elif shape == "selector":
            team = sw.supervise(build_team(shape, members, policy, model))
        else:
            team = team_of(policy, *(members if shape == "turns" else [RoundRobinGroupChat(members)]))
        result = await team.run(task="go")
        await model.close()
    assert answer_of(team, result)[1] == "The answer" and server.tokens <= limit
    assert sum(LAST in request for request in server.served) == 1


async def test_a_button_cuts_a_selector():
    manager, button = Scripted("a", HANG), sw.ExternalTermination()
    team = sw.supervise(build_team("selector", [worker(), agent("b")], button.wrap_up(LAST), manager))
    assert answer_of(team, await run_until(team, manager.hanging, button.set)) == ("a", "The answer")


@styles
async def test_a_plain_stop_cuts_the_last_call(style):
    model, button = Worker(answer=HANG), sw.ExternalTermination()
    team = team_of(tools(1) | button, worker("a", model, **style))
    result = await run_until(team, model.hanging, button.set)
    assert not team.last_stop.wrapped_up and result.stop_reason == team.last_stop.reason


async def test_a_cancel_ends_the_extra_turn():
    team = team_of(tools(1), worker("a", model := Worker(answer=HANG)))
    running = asyncio.ensure_future(team.run(task="go"))
    await model.hanging.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running


async def test_a_vetoed_tool_does_not_run_and_the_agent_answers():
    result = await (team := team_of(Veto().wrap_up(LAST), worker())).run(task="go")
    assert answer_of(team, result) == ("a", "The answer") and "not run" in result.messages[-2].content[0].content


class Executor(CodeExecutor):
    runs = 0

    async def execute_code_blocks(self, code_blocks, cancellation_token):
        self.runs += 1
        return CodeResult(1, "failed")

    async def start(self):
        pass

    stop = restart = start


@pytest.mark.filterwarnings("ignore:No approval function")
@pytest.mark.parametrize("answer", ["The answer", "```python\npass\n```"])
@pytest.mark.parametrize("retries", [0, 1])
async def test_a_code_executor_answers_and_runs_no_more_code(answer, retries):
    class Structured(Worker):
        model_info = {**Worker().model_info, "structured_output": True}  # noqa: RUF012

    model = Structured("```python\npass\n```", answer)
    coder = CodeExecutorAgent("a", executor := Executor(), model_client=model, max_retries_on_error=retries)
    await (team := team_of(sw.TokenUsageTermination(1).wrap_up(LAST), coder)).run(task="go")
    assert (executor.runs, model.started) == (1, 2) and (team.last_stop.wrapped_up or answer != "The answer")


@pytest.mark.parametrize("place", ["agent", "team"])
async def test_an_agent_in_a_tool_stops_and_the_one_around_it_answers(place):
    helper = worker("helper", inner := Worker(), max_tool_iterations=9)
    tool = AgentTool(helper) if place == "agent" else TeamTool(RoundRobinGroupChat([helper]), "helper", "Helps.")
    team = team_of(tools(2), worker("a", Worker(Call("helper", {"task": "go"})), tools=[tool]))
    result = await team.run(task="go")
    assert answer_of(team, result) == ("a", "The answer") and (inner.started, inner.carrying(LAST)) == (2, [])
    *_, told = (
        message.content[0].content for message in result.messages if isinstance(message, ToolCallExecutionEvent)
    )
    assert told == INTERRUPTED if place == "agent" else "stopped" in told


async def test_a_society_of_mind_answers_for_its_team():
    inner = RoundRobinGroupChat([worker("a", model := Worker())])
    team = team_of(tools(2), SocietyOfMindAgent("society", inner, Worker()))
    assert answer_of(team, await team.run(task="go")) == ("society", "The answer") and model.started == 2


@pytest.mark.parametrize("only_last", [False, True])
@pytest.mark.parametrize("style", [{}, {"max_tool_iterations": 9}], ids=str)
@pytest.mark.parametrize("place", ["alone", "workbench", "supervised team"])
@pytest.mark.parametrize("wraps_up", [False, True])
async def test_a_team_in_a_tool_says_that_it_was_stopped_or_answers(only_last, style, place, wraps_up):
    inner = team_of(tools(1) if wraps_up else sw.MaxToolCallTermination(1), worker("helper", **style))
    tool = TeamTool(inner, "helper", "Helps.", return_value_as_last_message=only_last)
    options = {"workbench": StaticWorkbench([tool])} if place == "workbench" else {"tools": [tool]}
    boss = agent("boss", Call("helper", {"task": "go"}), **options)
    result = await (team_of(None, boss, max_turns=1) if place == "supervised team" else boss).run(task="go")
    told = result.messages[-1].content
    assert told.endswith("The answer" if wraps_up else f"stopped before it finished: {inner.last_stop.reason}")
    assert "stopped" not in str((await inner.run(task="go")).messages)


@pytest.mark.parametrize(("system", "remembers"), [("Be brief.", False), (None, False), (None, True)])
async def test_a_note_leaves_the_system_messages_as_they_are(system, remembers):
    await (memory := ListMemory()).add(MemoryContent(content="It rained.", mime_type="text/plain"))
    options = {"system_message": system, "memory": [memory] if remembers else None, "max_tool_iterations": 9}
    policy = sw.MaxToolCallTermination(1).nudge(NOTE) | tools(2)
    await team_of(policy, worker("a", model := Worker(), **options)).run(task="go")
    before, noted, last = ([one for one in sent if isinstance(one, SystemMessage)] for sent in model.requests)
    assert before == noted == last and list(map(told, model.requests)) == [[], [NOTE], [LAST]]


@pytest.mark.parametrize("kind", ["round_robin", "selector", "graph", "magentic"])
async def test_a_note_goes_to_the_next_agent_and_not_to_the_manager(kind):
    other = worker("b", model := Worker("Done"))
    other = other if kind in ("graph", "magentic") else RoundRobinGroupChat([other], name="inner", max_turns=1)
    policy = sw.MaxToolCallTermination(1).nudge(NOTE) | sw.TextMentionTermination("Done")
    await sw.supervise(build_team(kind, [worker(), other], policy)).run(task="go")
    assert model.carrying(NOTE) == [0]


async def test_a_contexts_own_call_is_not_the_last_call():
    class Summarising(UnboundedChatCompletionContext):
        async def get_messages(self):
            await model.create([UserMessage(content="Summarise.", source="user")])
            return await super().get_messages()

    team = team_of(tools(1), worker("a", model := Worker(), model_context=Summarising()))
    assert answer_of(team, await team.run(task="go")) == ("a", "The answer") and model.carrying(LAST) == [3]


async def test_in_a_plain_team_notify_works():
    heard = []
    policy = sw.MaxMessageTermination(2).notify(heard.append) | sw.MaxMessageTermination(4)
    result = await RoundRobinGroupChat([agent("a")], termination_condition=policy).run(task="go")
    assert len(result.messages) == 4 and [stop.firings[0].observed for stop in heard] == [2]


@pytest.mark.parametrize(("action", "calls"), [("wrap_up", 1), ("nudge", 3)])
async def test_in_a_plain_team_the_others_warn(action, calls):
    policy = getattr(sw.MaxMessageTermination(2), action)(LAST) | sw.MaxMessageTermination(4)
    with pytest.warns(sw.StopwhenWarning, match=r"supervise\(team\)") as caught:
        await RoundRobinGroupChat([worker("a", model := Worker())], termination_condition=policy).run(task="go")
    ours = [warning for warning in caught if warning.category is sw.StopwhenWarning]
    assert (len(ours), model.started, model.carrying(LAST)) == (1, calls, [])
