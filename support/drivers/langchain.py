import asyncio
import functools
import inspect
import uuid
from importlib.util import find_spec
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.utils.runnable import RunnableCallable

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support import NOTHING_MAY_SKIP
from support.sdks import _NO_CERTIFICATES

from . import ASIDE, EMPTY, MODEL_NAME, TOKENS, Driver, OnServer, Outcome, Request
from ._over_http import sdk_for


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


def chat_openai(api, sync_sdk, sdk, **options):
    from langchain_openai import ChatOpenAI

    clients = {"root_client": sync_sdk, "client": sync_sdk.chat.completions}
    clients |= {"root_async_client": sdk, "async_client": sdk.chat.completions}
    options |= {"base_url": str(sdk.base_url).rstrip("/"), "use_responses_api": api == "responses"}
    return ChatOpenAI(stream_usage=True, **clients, **options)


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
        sdks = sdk_for(self.model, "sync"), sdk_for(self.model)
        return chat_openai("chat", *sdks, model=MODEL_NAME, api_key="none", max_retries=0)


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


class LangChainOnServer(OnServer):
    messages = streamed = ()

    async def forget(self):
        self.messages = ()

    async def kept(self):
        return [message.text for message in self.messages]

    async def cut_texts(self):
        return [str(one.text) for one in self.messages if one.response_metadata.get("stopwhen_cut") == "true"]

    def seen(self):
        return "".join(self.streamed)

    def chat_model(self):
        options = {"model": self.model, "cache": InMemoryCache() if self._caches else None}
        if self.api == "bedrock":
            from langchain_aws import ChatBedrockConverse

            clients = {"client": self.sync_sdk, "bedrock_client": self.sync_sdk, "region_name": "us-east-1"}
            return ChatBedrockConverse(disable_streaming=False, **clients, **options)
        options |= {"api_key": "none", "base_url": self.server.root, "max_retries": self._retries}
        if self.api == "gemini":
            from langchain_google_genai import ChatGoogleGenerativeAI

            arguments = {"verify": _NO_CERTIFICATES, "ssl": _NO_CERTIFICATES}
            model = ChatGoogleGenerativeAI(vertexai=False, client_args=arguments, **options)
            self.at_end(model.client.aio.aclose)
            self._ending.callback(model.client.close)
            return model
        if self.api == "anthropic":
            from langchain_anthropic import ChatAnthropic

            return ChatAnthropic(client=self.sync_sdk, async_client=self.sdk, max_tokens=1000, **options)
        return chat_openai(self.api, self.sync_sdk, self.sdk, **options)

    def tools(self):
        if self.place != "subagent":
            return [self.tool()]
        inner, task = create_agent(self.chat_model()), {"messages": ASIDE}

        def work():
            return [inner.invoke(task) for _ in range(2)] and "worked"

        async def work_async():
            return [await inner.ainvoke(task) for _ in range(2)] and "worked"

        return [StructuredTool.from_function(work, work_async, "work", "Does the work.")]

    def middleware(self):
        def hook(_, state, runtime):
            self.ask_sync(self.place)

        async def hook_async(_, state, runtime):
            await self.ask(self.place)

        def wrap(_, request, handler):
            self.ask_sync(self.place)
            response = handler(request)
            self.ask_sync(self.place)
            return response

        async def wrap_async(_, request, handler):
            await self.ask(self.place)
            response = await handler(request)
            await self.ask(self.place)
            return response

        if not hasattr(AgentMiddleware, self.place or ""):
            return []
        hooks = (wrap, wrap_async) if self.place.startswith("wrap") else (hook, hook_async)
        return [type("Asking", (AgentMiddleware,), {self.place: hooks[0], f"a{self.place}": hooks[1]})()]

    def build(self, *middleware):
        middleware = [TerminationMiddleware(self.policy), *middleware, *self.middleware()]
        self.graph = create_agent(self.chat_model(), self.tools(), middleware=middleware)

    def note(self, mode, item):
        self.messages = item["messages"] if mode == "values" else self.messages
        if mode == "messages" and isinstance(item[0], AIMessage):
            self.streamed.append(str(item[0].text))

    async def run(self, task):
        self.streamed = []
        state, modes = {"messages": [*self.messages, HumanMessage(task)]}, ["values", *["messages"] * self.streams]
        if self.blocks:
            await self.in_thread(lambda: [self.note(*item) for item in self.graph.stream(state, stream_mode=modes)])
        else:
            async for item in self.graph.astream(state, stream_mode=modes):
                self.note(*item)
        return Outcome([str(message.text) for message in self.messages if message.text], unanswered(self.messages))


class LangGraphOnServer(LangChainOnServer):
    def build(self):
        tools = self.tools()
        model = self.chat_model().bind_tools(tools)

        def ask(state):
            self.ask_sync("node")
            return {"messages": [model.invoke(state["messages"])]}

        async def ask_async(state):
            await self.ask("node")
            return {"messages": [await model.ainvoke(state["messages"])]}

        def route(state):
            self.ask_sync("router")
            return tools_condition(state)

        builder = StateGraph(MessagesState)
        builder.add_node("model", RunnableLambda(ask, ask_async)).add_node("tools", ToolNode(tools))
        for node in (START, "tools"):
            builder.add_conditional_edges(node, unless_stopped(self.policy, "model"), ["model", END])
        builder.add_conditional_edges("model", unless_stopped(self.policy, route), ["tools", END])
        self.graph = builder.compile()


ON_SERVER = {"langchain": LangChainOnServer, "langgraph": LangGraphOnServer}
DRIVERS = [LangChain, LangChainThread, LangGraph, LangGraphThread]
if NOTHING_MAY_SKIP or find_spec("langchain_openai"):
    DRIVERS.append(LangChainOpenAI)
