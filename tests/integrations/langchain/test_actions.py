"""`wrap_up` and `nudge` in an agent, and what a stopped subagent tells its parent. The models are in this process."""

import pytest

import stopwhen as sw
from stopwhen._run._responses import NOT_RUN
from support import NOTHING_MAY_SKIP, needs

if not NOTHING_MAY_SKIP:
    pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from stopwhen.integrations.langchain import TerminationMiddleware
from support.builders.langchain import GO, LAST, NOTE, PING, Answer, calls, kinds, ping
from support.custom import veto
from support.drivers import Call, Model, Reply
from support.drivers.langchain import LangGraph, Scripted, unanswered
from support.notes import notes_in

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
HOOKS = mw.after_model, mw.after_agent


class Recording(Scripted):
    #: For each call with tools: their names, and the tool choice.
    offers: list

    def bind_tools(self, tools, tool_choice=None, **options):
        self.offers.append(([getattr(one, "name", one) for one in tools], tool_choice))
        return self

    def carrying(self, text):
        return [number for number, request in enumerate(self.script.requests) if text in str(request.texts)]


class Second(TerminationMiddleware):
    pass


def agent(policy, *steps, tools=(ping,), after=(), value=7, profile=None, **options):
    model = Recording(script=Model(*steps), offers=[], arguments={"Answer": {"value": value}}, profile=profile)
    middleware = [*([TerminationMiddleware(policy)] if policy is not None else []), *after]
    return create_agent(model, list(tools), middleware=middleware, **options), model


@pytest.mark.parametrize(
    ("wanted", "is_native", "answer", "offer"),
    [
        (ToolStrategy(Answer), False, Call("Answer"), (["Answer"], "any")),
        (Answer, False, Call("Answer"), (["Answer"], "any")),
        (ProviderStrategy(Answer), True, '{"value": 7}', (["ping"], "none")),
        (Answer, True, '{"value": 7}', (["ping"], "none")),
    ],
)
async def test_the_answer_is_typed(run, wanted, is_native, answer, offer):
    options = {"response_format": wanted, "profile": {"structured_output": is_native}}
    graph, model = agent(calls(1).wrap_up(LAST), PING, answer, tools=[ping, {"type": "web_search"}], **options)
    state, stop = await run(graph)
    assert state["structured_response"] == Answer(value=7) and stop.wrapped_up
    assert model.offers[-1] == offer and model.carrying(LAST) == [1]


@pytest.mark.parametrize(
    ("wanted", "answer"),
    [
        (ToolStrategy(Answer), Call("Answer")),
        (ToolStrategy(Answer, handle_errors=False), Call("Answer")),
        (ToolStrategy(Answer), "Seven"),
        (ProviderStrategy(Answer), "Seven"),
        (ProviderStrategy(Answer), PING),
    ],
)
async def test_invalid_output_leaves_an_ordinary_stop(run, wanted, answer):
    graph, model = agent(calls(1).wrap_up(), PING, answer, response_format=wanted, value="seven")
    state, stop = await run(graph)
    assert state["structured_response"] is None and not stop.wrapped_up
    assert len(model.script.requests) == 2 and not unanswered(state["messages"])


async def test_a_typed_answer_that_reaches_the_limit_needs_no_last_call(run):
    graph, model = agent(sw.TokenUsageTermination(1).wrap_up(), Call("Answer"), response_format=ToolStrategy(Answer))
    state, stop = await run(graph)
    assert state["structured_response"] and not stop.wrapped_up and len(model.offers) == 1


@pytest.mark.usefixtures("refused_retry")
@pytest.mark.parametrize("on_failure", ["continue", "error"])
async def test_retrying_middleware_does_not_repeat_the_last_call(run, on_failure):
    retry = mw.ModelRetryMiddleware(initial_delay=0, on_failure=on_failure)
    graph, model = agent(calls(1).wrap_up(), PING, OSError("down"), "Late", after=[retry])
    state, stop = await run(graph)
    assert kinds(state)[-1] == "tool" and not stop.wrapped_up and len(model.script.requests) == 2


async def test_the_instruction_comes_last_and_leaves_a_prompt_that_later_middleware_sets(run):
    after = [mw.dynamic_prompt(lambda request: "New.")]
    graph, model = agent(calls(1).wrap_up(LAST), PING, "Done", after=after, system_prompt="Old.")
    await run(graph)
    prompt, *_, note = model.script.requests[-1].texts
    assert (prompt, notes_in(note), model.offers[-1]) == ("New.", [LAST], (["ping"], "none"))


async def test_the_answer_passes_the_hooks_and_is_checkpointed_without_the_instruction(run):
    seen = []
    after = [hook(lambda state, _: seen.append(state["messages"][-1].text), name=hook.__name__) for hook in HOOKS]
    policy = calls(1).nudge(NOTE) | calls(2).wrap_up(LAST)
    graph, _ = agent(policy, PING, PING, "Done", after=after, checkpointer=InMemorySaver())
    await run(graph)
    kept = graph.get_state({"configurable": {"thread_id": "1"}}).values["messages"]
    assert seen[-2:] == ["Done", "Done"] and [one.text for one in kept] == ["go", "", "pong", "", "pong", "Done"]


async def test_what_was_due_at_an_approval_is_carried_out_after_it_once(run):
    heard, saver = [], InMemorySaver()

    def process(*steps):
        spent = [sw.TokenUsageTermination(limit) for limit in (1, 1, 150)]
        policy = spent[0].nudge(NOTE) | spent[1].notify(heard.append) | spent[2].wrap_up(LAST)
        return agent(policy, *steps, after=[mw.HumanInTheLoopMiddleware({"ping": True})], checkpointer=saver)

    await run(process(PING)[0])
    graph, model = process(PING)
    await run(graph, APPROVE)
    assert (model.carrying(NOTE), model.carrying(LAST)) == ([0], [])
    graph, model = process("Done")
    state, stop = await run(graph, APPROVE)
    assert (model.carrying(NOTE), model.carrying(LAST), len(heard)) == ([], [0], 1)
    assert [one.text for one in state["messages"][-2:]] == ["pong", "Done"] and stop.wrapped_up


async def test_a_vetoed_call_is_not_left_for_approval_and_the_last_call_passes_the_hooks_before_it(run):
    seen = []
    before = mw.before_model(lambda state, _: seen.append(state["messages"][-1].text), name="Redact")
    after = [mw.HumanInTheLoopMiddleware({"ping": True}), before]
    graph, _ = agent(veto().wrap_up(), PING, "Done", after=after, checkpointer=InMemorySaver())
    state, stop = await run(graph)
    assert [one.text for one in state["messages"][-2:]] == [NOT_RUN, "Done"] and stop.wrapped_up
    assert seen == ["go", NOT_RUN]


async def test_a_tool_call_in_the_last_reply_is_not_left_for_approval(run):
    review = mw.HumanInTheLoopMiddleware({"ping": True})
    graph, _ = agent(sw.MaxMessageTermination(1).wrap_up(), PING, after=[review], checkpointer=InMemorySaver())
    state, stop = await run(graph)
    assert state["messages"][-2].text == NOT_RUN and "__interrupt__" not in state and not stop.wrapped_up


async def test_a_hard_tool_cap_leaves_room_for_the_answer(run):
    graph, _ = agent(sw.MaxToolCallTermination(1, hard=True).wrap_up(), Reply(calls=[PING, PING]), "Done")
    state, stop = await run(graph)
    assert [one.text for one in state["messages"][-3:]] == ["pong", NOT_RUN, "Done"] and stop.wrapped_up


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("limit", [lambda: calls(1), lambda: sw.TokenUsageTermination(1)])
async def test_two_policies_on_one_agent(run, is_swapped, limit):
    policies = [limit().wrap_up(LAST), calls(1).nudge(NOTE) | calls(9)][:: -1 if is_swapped else 1]
    graph, model = agent(policies[0], PING, "Done", after=[Second(policies[1])])
    state, _ = await run(graph)
    assert state["messages"][-1].text == "Done" and model.offers[-1] == (["ping"], "none")
    assert sorted(notes_in("".join(model.script.requests[-1].texts))) == [LAST, NOTE]


async def test_after_a_handoff_the_next_agent_answers_for_a_block(run):
    @tool
    def transfer() -> Command:
        """Hand over."""
        return Command(goto="second", graph=Command.PARENT)

    first, _ = agent(calls(9), Call("transfer"), tools=[transfer])
    second, model = agent(calls(9), "Done")
    team = StateGraph(MessagesState).add_node("first", first).add_node("second", second).add_edge(START, "first")
    state, stop = await run(team.compile(), handle=sw.stop_when(sw.TokenUsageTermination(1).wrap_up(LAST)))
    assert state["messages"][-1].text == "Done" and model.carrying(LAST) == [0] and stop.wrapped_up


async def told_to_parent(run, inner, policy=None):
    @tool
    def delegate() -> str:
        """Ask the subagent."""
        return inner.invoke(GO)["messages"][-1].text

    state, stop = await run(agent(policy, Call("delegate"), "Done", tools=[delegate])[0])
    assert (policy is None or stop is None) and kinds(state) == ["human", "ai", "tool", "ai"]
    return state["messages"][2].text


@pytest.mark.parametrize("has_policy", [False, True])
@pytest.mark.parametrize("kind", ["agent", "graph", "vetoed", "failed", "two policies"])
async def test_a_stopped_subagent_says_why(run, kind, has_policy):
    build = {
        "agent": lambda: agent(calls(1), PING)[0],
        "graph": lambda: LangGraph(calls(1), Model(PING), [ping]).graph,
        "vetoed": lambda: agent(veto(), PING)[0],
        "failed": lambda: agent(calls(1).wrap_up(), PING, OSError("down"))[0],
        "two policies": lambda: agent(calls(9), PING, after=[Second(calls(1))])[0],
    }[kind]
    _, stop = await run(build())
    told = await told_to_parent(run, build(), calls(9) if has_policy else None)
    assert told.startswith("The agent was stopped before it finished: ") and (stop is None or str(stop) in told)


async def test_a_subagents_notice_is_marked(run):
    @tool
    def delegate() -> str:
        """Ask the subagent."""
        return agent(calls(1), PING)[0].invoke(GO)["messages"][-1].response_metadata["stopwhen_stopped"]

    state, _ = await run(agent(None, Call("delegate"), "Done", tools=[delegate])[0])
    assert state["messages"][2].text == "true"


@pytest.mark.parametrize("policy", [lambda: calls(1).wrap_up(), lambda: sw.KeywordTermination("FOUND")])
async def test_a_subagents_answer_is_left_alone(run, policy):
    assert await told_to_parent(run, agent(policy(), PING, "FOUND")[0]) == "FOUND"


@needs("deepagents")
async def test_a_deep_agents_task_says_why_its_subagent_was_stopped(run):
    from deepagents import create_deep_agent

    worker = {"name": "worker", "description": "Works.", "system_prompt": "Work.", "tools": [ping]}
    worker |= {"model": Scripted(script=Model(PING)), "middleware": [TerminationMiddleware(calls(1))]}
    arguments = {"task": {"description": "Work.", "subagent_type": "worker"}}
    boss = Scripted(script=Model(Call("task"), "Done"), arguments=arguments)
    state, _ = await run(create_deep_agent(boss, subagents=[worker]))
    assert state["messages"][2].text.startswith("The agent was stopped before it finished: ")
