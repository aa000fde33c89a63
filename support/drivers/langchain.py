import asyncio
import inspect
import uuid
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.utils.runnable import RunnableCallable

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped

from . import MODEL_NAME, TOKENS, Driver, Outcome, Request


def unanswered(messages):
    calls = {call["id"] for message in messages if isinstance(message, AIMessage) for call in message.tool_calls}
    return calls - {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}


class Scripted(BaseChatModel):
    script: Any
    #: The arguments of each tool's calls, by name.
    arguments: dict = {}  # noqa: RUF012

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _request(self, messages):
        task = next(message.content for message in reversed(messages) if isinstance(message, HumanMessage))
        return Request(task, [message.content for message in messages], unanswered(messages))

    def _result(self, reply):
        message = AIMessage(
            reply.text,
            tool_calls=[{"id": c.id, "name": c.name, "args": self.arguments.get(c.name, {})} for c in reply.calls],
            usage_metadata={"input_tokens": TOKENS[0], "output_tokens": TOKENS[1], "total_tokens": sum(TOKENS)},
            response_metadata={"model_name": MODEL_NAME},
        )
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return self._result(self.script.reply_blocking(self._request(messages)))

    async def _agenerate(self, messages, stop=None, run_manager=None, **options):
        return self._result(await self.script.reply(self._request(messages)))


def as_tool(function):
    async def call():
        try:
            result = function()
            return await result if inspect.isawaitable(result) else result
        except OSError as error:
            raise ToolException(f"Error: {error}") from error

    return StructuredTool.from_function(
        lambda: asyncio.run(call()), call, function.__name__, function.__doc__, handle_tool_error=True
    )


async def run_graph(graph, given, mode, config=None):
    """The final state."""
    if mode == "plain":
        return await graph.ainvoke(given, config)
    if mode == "sync":
        return await asyncio.to_thread(graph.invoke, given, config)
    options = {"stream_mode": ["messages", "values"]}
    if mode == "stream":
        parts = [part async for part in graph.astream(given, config, **options)]
    else:
        parts = await asyncio.to_thread(lambda: list(graph.stream(given, config, **options)))
    return [part for kind, part in parts if kind == "values"][-1]


class LangChain(Driver):
    cuts_model_in = cuts_tool_in = ("plain", "stream")
    checkpointer = None

    def __init__(self, policy, model, tools=()):
        super().__init__(policy, model, tools)
        self.graph = self.build(Scripted(script=model), [as_tool(tool) for tool in tools])

    def build(self, model, tools):
        middleware = [] if self.policy is None else [TerminationMiddleware(self.policy)]
        saver = self.checkpointer and self.checkpointer()
        return create_agent(model, tools, middleware=middleware, name="assistant", checkpointer=saver)

    async def run(self, task, mode, after=None):
        thread, history = after.state if after else (str(uuid.uuid4()), [])
        # The suite has one synchronous mode, so the drivers share `invoke` and `stream` between them.
        mode = "sync_stream" if mode == "sync" and self.checkpointer else mode
        given = {"messages": [*([] if self.checkpointer else history), {"role": "user", "content": task}]}
        messages = (await run_graph(self.graph, given, mode, {"configurable": {"thread_id": thread}}))["messages"]
        return Outcome([message.content for message in messages], unanswered(messages), (thread, messages))


class LangChainThread(LangChain):
    checkpointer = InMemorySaver


class LangGraph(LangChain):
    cuts_model_in = cuts_tool_in = ()

    def build(self, model, tools):
        def ask(state):
            return {"messages": [model.invoke(state["messages"])]}

        async def ask_async(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        builder = StateGraph(MessagesState)
        builder.add_node("model", RunnableCallable(ask, ask_async, trace=False))
        builder.add_node("tools", ToolNode(tools))
        if self.policy is None:
            builder.add_edge(START, "model").add_edge("tools", "model")
            builder.add_conditional_edges("model", tools_condition)
        else:
            for node in (START, "tools"):
                builder.add_conditional_edges(node, unless_stopped(self.policy, "model"), ["model", END])
            builder.add_conditional_edges("model", unless_stopped(self.policy, tools_condition), ["tools", END])
        return builder.compile(self.checkpointer and self.checkpointer())


class LangGraphThread(LangGraph):
    checkpointer = InMemorySaver


DRIVERS = [LangChain, LangChainThread, LangGraph, LangGraphThread]
