import asyncio
import functools
import inspect
import ssl
import uuid
from importlib.util import find_spec
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.utils.runnable import RunnableCallable

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped

from .. import NOTHING_MAY_SKIP
from . import EMPTY, MODEL_NAME, TOKENS, Driver, Outcome, Request
from ._over_http import url_of


def unanswered(messages):
    calls = {call["id"] for message in messages if isinstance(message, AIMessage) for call in message.tool_calls}
    return calls - {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}


def before_stand_in(messages):
    """Give the messages without the one that ends a stopped agent's run in place of an answer."""
    return messages[:-1] if "stopwhen_stopped" in messages[-1].response_metadata else messages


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


class EmptyMiddleware(AgentMiddleware):
    async def awrap_model_call(self, request, handler):
        return await handler(request)

    async def awrap_tool_call(self, request, handler):
        return await handler(request)


def empty_edge(_, then):
    async def route(state):
        return then if isinstance(then, str) else await then_async.ainvoke(state)

    then_async = None if isinstance(then, str) else RunnableCallable(then, functools.partial(asyncio.to_thread, then))
    return RunnableCallable(None, route, trace=False)


class LangChain(Driver):
    cuts_model_in = cuts_tool_in = ("plain", "stream")
    checkpointer = None

    def __init__(self, policy, model, tools=()):
        super().__init__(policy, model, tools)
        self.graph = self.build(self.client(), [as_tool(tool) for tool in tools])

    def client(self):
        return Scripted(script=self.model)

    async def with_history(self, count):
        history = [(AIMessage if n % 2 else HumanMessage)(f"text {n}", id=str(n)) for n in range(count)]
        thread = str(uuid.uuid4())
        if self.checkpointer:
            await self.graph.aupdate_state({"configurable": {"thread_id": thread}}, {"messages": history}, START)
        return Outcome([], set(), (thread, history))

    def build(self, model, tools):
        middleware = []
        if self.policy is not None:
            middleware = [EmptyMiddleware() if self.policy is EMPTY else TerminationMiddleware(self.policy)]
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


class LangChainOpenAI(LangChain):
    modes = ("plain", "stream")

    def client(self):
        from langchain_openai import ChatOpenAI
        from openai import DefaultAsyncHttpxClient, DefaultHttpxClient

        # Loading certificates would take longer than the test.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        clients = {
            "http_client": DefaultHttpxClient(verify=context),
            "http_async_client": DefaultAsyncHttpxClient(verify=context),
        }
        options = {"api_key": "none", "max_retries": 0, "stream_usage": True}
        return ChatOpenAI(model=MODEL_NAME, base_url=url_of(self.model), **clients, **options)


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
            edge = empty_edge if self.policy is EMPTY else unless_stopped
            for node in (START, "tools"):
                builder.add_conditional_edges(node, edge(self.policy, "model"), ["model", END])
            builder.add_conditional_edges("model", edge(self.policy, tools_condition), ["tools", END])
        return builder.compile(self.checkpointer and self.checkpointer())


class LangGraphThread(LangGraph):
    checkpointer = InMemorySaver


DRIVERS = [LangChain, LangChainThread, LangGraph, LangGraphThread]
if NOTHING_MAY_SKIP or find_spec("langchain_openai"):
    DRIVERS.append(LangChainOpenAI)
