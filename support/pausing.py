"""Each framework's own way to pause for an approval, one leg at a time.

`await leg(policy, model, pay, mode, saved, task)` builds the agent anew, as another process would. It approves what
`saved` is waiting for, or starts `task`, and gives what the framework would store, or None if the run has ended.
"""

import asyncio
import functools
import json
from importlib.util import find_spec

from support import NOTHING_MAY_SKIP
from support.drivers import Request


async def openai_agents(policy, model, pay, mode, saved, task):
    import agents

    from stopwhen.integrations.openai_agents import TerminationRunner
    from support.drivers.openai_agents import ScriptedModel, run_in

    agent = agents.Agent(
        "assistant", model=ScriptedModel(model), tools=[agents.function_tool(pay, needs_approval=True)]
    )
    given = task
    if saved is not None:
        given = await agents.RunState.from_string(agent, saved)
        for item in given.get_interruptions():
            given.approve(item)
        if task:
            given.add_input(task)
    result = await run_in(mode, TerminationRunner(policy), agent, given)
    return result.to_state().to_string() if result.interruptions else None


async def pydantic_ai(policy, model, pay, mode, saved, task):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelMessagesTypeAdapter, Tool
    from pydantic_ai.messages import TextPart, ToolCallPart

    from stopwhen.integrations.pydantic_ai import TerminationCapability
    from support.drivers.pydantic_ai import Scripted, run_in, texts_of, unanswered

    async def script(messages):
        reply = await model.reply(Request("", texts_of(messages), unanswered(messages)))
        for part in [
            *[TextPart(reply.text)] * bool(reply.text),
            *(ToolCallPart(c.name, {}, c.id) for c in reply.calls),
        ]:
            yield part

    options = {"output_type": [str, DeferredToolRequests], "capabilities": [TerminationCapability(policy)]}
    agent, given = Agent(Scripted(script), tools=[Tool(pay, requires_approval=True)], **options), {}
    if saved is not None:
        history = ModelMessagesTypeAdapter.validate_json(saved)
        approvals = DeferredToolResults(approvals=dict.fromkeys(unanswered(history), True))
        given = {"message_history": history, "deferred_tool_results": approvals}
    output, messages = await run_in(mode, agent, task, **given)
    return ModelMessagesTypeAdapter.dump_json(messages) if isinstance(output, DeferredToolRequests) else None


async def agent_framework(policy, model, pay, mode, saved, task):
    from agent_framework import Agent, AgentSession, Content, Message, tool

    from stopwhen.integrations.agent_framework import TerminationMiddleware
    from support.drivers.agent_framework import Client, finish

    tools = [tool(pay, approval_mode="always_require")]
    agent = Agent(Client(model), tools=tools, middleware=[TerminationMiddleware(policy)])
    session, messages = agent.create_session(), []
    if saved is not None:
        stored = json.loads(saved)
        session, requests = AgentSession.from_dict(stored["session"]), map(Content.from_dict, stored["requests"])
        # Built from their parts, as a user interface does.
        answers = [Content.from_function_approval_response(True, one.id, one.function_call) for one in requests]
        messages = [Message("user", answers)]
    response = await finish(agent, mode, [*messages, *[Message("user", [task])] * bool(task)], session=session)
    requests = [request.to_dict() for request in response.user_input_requests]
    return json.dumps({"session": session.to_dict(), "requests": requests}) if requests else None


async def agent_framework_workflow(policy, model, pay, mode, saved, task):
    from agent_framework import Agent, InMemoryCheckpointStorage, tool
    from agent_framework_orchestrations import GroupChatBuilder

    from stopwhen.integrations.agent_framework import with_termination
    from support.drivers.agent_framework import Client, finish

    storage, requests = saved or (InMemoryCheckpointStorage(), [])
    agent = Agent(Client(model), name="assistant", tools=[tool(pay, approval_mode="always_require")])
    builder = GroupChatBuilder(
        participants=[agent], selection_func=lambda state: "assistant", max_rounds=1, checkpoint_storage=storage
    )
    workflow = with_termination(builder.build(), policy)
    if saved is None:
        result = await finish(workflow, mode, task)
    else:
        checkpoint = list(storage._checkpoints.values())[-1]
        events = checkpoint.pending_request_info_events.values()
        responses = {event.request_id: event.data.to_function_approval_response(True) for event in events}
        result = await finish(workflow, mode, responses=responses, checkpoint_id=checkpoint.checkpoint_id)
    answered = {request.request_id for request in requests}
    requests = [event for event in result.get_request_info_events() if event.request_id not in answered]
    return (storage, requests) if requests else None


async def langchain(policy, model, pay, mode, saved, task, *, way="middleware", durability="async"):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_core.messages import HumanMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import END, START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from langgraph.types import Command, interrupt

    from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
    from support.drivers.langchain import Scripted, as_tool

    @functools.wraps(pay)
    def asking():
        interrupt("May I?")
        return pay()

    saver, client = saved or InMemorySaver(), Scripted(script=model)
    if way in ("middleware", "tool"):
        review = [HumanInTheLoopMiddleware({"pay": True})] if way == "middleware" else []
        tools = [as_tool(pay) if review else asking]
        graph = create_agent(client, tools, middleware=[TerminationMiddleware(policy), *review], checkpointer=saver)
    else:
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([pay if way == "static" else asking]))
        builder.add_node("model", lambda state: {"messages": [client.invoke(state["messages"])]})
        for node in (START, "tools"):
            builder.add_conditional_edges(node, unless_stopped(policy, "model"), ["model", END])
        builder.add_conditional_edges("model", unless_stopped(policy, tools_condition), ["tools", END])
        graph = builder.compile(saver, interrupt_before=["tools"] if way == "static" else None)
    config = {"configurable": {"thread_id": "1"}}
    given = {"messages": [HumanMessage(task)]} if task else None
    if not task and way != "static":
        given = Command(resume={"decisions": [{"type": "approve"}]})
    if mode == "sync":
        await asyncio.to_thread(graph.invoke, given, config, durability=durability)
    elif mode == "plain":
        await graph.ainvoke(given, config, durability=durability)
    else:
        async for _ in graph.astream(given, config, durability=durability):
            pass
    return saver if graph.get_state(config).next else None


_ALL, _ASYNC = ("plain", "stream", "sync"), ("plain", "stream")
_WAYS = {
    "openai_agents": ("agents", openai_agents, _ALL),
    "pydantic_ai": ("pydantic_ai", pydantic_ai, _ALL),
    "agent_framework": ("agent_framework", agent_framework, _ASYNC),
    "agent_framework-workflow": ("agent_framework", agent_framework_workflow, _ASYNC),
    "langchain-middleware": ("langchain", langchain, _ALL),
    "langchain-saved_at_exit": ("langchain", functools.partial(langchain, durability="exit"), ("plain", "sync")),
    **{
        f"langchain-{way}": ("langchain", functools.partial(langchain, way=way), _ALL)
        for way in ("tool", "edge", "static")
    },
}
LEGS = {
    f"{name}-{mode}": functools.partial(leg, mode=mode)
    for name, (module, leg, modes) in _WAYS.items()
    for mode in modes
    if NOTHING_MAY_SKIP or find_spec(module)
}
