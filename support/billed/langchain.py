from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from stopwhen.integrations.langchain import TerminationMiddleware, unless_stopped
from support.drivers import Outcome
from support.sdks import _NO_CERTIFICATES

from . import ASIDE, Agent


class LangChain(Agent):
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
        from langchain_openai import ChatOpenAI

        clients = {"root_client": self.sync_sdk, "client": self.sync_sdk.chat.completions}
        clients |= {"root_async_client": self.sdk, "async_client": self.sdk.chat.completions}
        options |= {"base_url": self.server.url, "use_responses_api": self.api == "responses", "stream_usage": True}
        return ChatOpenAI(**clients, **options)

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
        messages = self.messages
        calls = {call["id"] for message in messages for call in getattr(message, "tool_calls", ())}
        answers = {getattr(message, "tool_call_id", None) for message in messages}
        return Outcome([str(message.text) for message in messages if message.text], calls - answers)


class LangGraph(LangChain):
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


AGENTS = {"langchain": LangChain, "langgraph": LangGraph}
