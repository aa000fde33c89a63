import os
import warnings

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core import FunctionCall
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import CreateResult, ModelInfo, RequestUsage, UserMessage
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.openai import OpenAIChatCompletionClient
from openai import DefaultAsyncHttpxClient

from stopwhen import supervise
from stopwhen.messages import ToolCallSummaryMessage
from support.scripted import Scripted, agent, unanswered_calls
from support.sdks import _NO_CERTIFICATES

from . import ASIDE, MODEL_NAME, TOKENS, Driver, OnServer, Outcome, Request
from ._over_http import url_of

INFO = ModelInfo(vision=False, function_calling=True, json_output=False, family="unknown", structured_output=False)


def texts_of(messages):
    parts = [part for m in messages for part in ([m] if isinstance(m.content, str) else m.content)]
    return [part.content for part in parts if hasattr(part, "content")]


class Client(Scripted):
    def __init__(self, model):
        super().__init__(model=MODEL_NAME)
        self.model = model

    async def create(self, messages, **options):
        task = [message.content for message in messages if isinstance(message, UserMessage)][-1]
        reply = await self.model.reply(Request(task, texts_of(messages), unanswered_calls(messages)))
        calls = [FunctionCall(call.id, "{}", call.name) for call in reply.calls]
        thought = reply.text if calls and reply.text else None
        usage = RequestUsage(*TOKENS)
        return CreateResult(
            finish_reason="stop", content=calls or reply.text, thought=thought, usage=usage, cached=False
        )


class SupervisedAutoGen(Driver):
    modes = ("plain", "stream")
    copies_policy = False

    def client(self):
        return Client(self.model)

    def build(self, stream):
        worker = AssistantAgent("assistant", self.client(), tools=list(self.tools), model_client_stream=stream)
        never_reached = agent("exit")
        builder = DiGraphBuilder().add_node(worker).add_node(never_reached).set_entry_point(worker)
        builder.add_edge(worker, worker, condition=lambda message: isinstance(message, ToolCallSummaryMessage))
        builder.add_edge(worker, never_reached, condition=lambda message: False)
        team = GraphFlow([worker, never_reached], builder.build(), termination_condition=self.policy.fresh())
        return worker, supervise(team)

    async def run(self, task, mode, after=None):
        self.streams = mode == "stream"
        worker, team = state = after.state if after else self.build(self.streams)
        result = (
            await team.run(task=task) if mode == "plain" else [item async for item in team.run_stream(task=task)][-1]
        )
        return Outcome(texts_of(result.messages), unanswered_calls(await worker.model_context.get_messages()), state)


def openai_client(url, streams, **options):
    warnings.filterwarnings("ignore", "Resolved model mismatch")  # OpenAI would answer with a dated name
    if streams and os.environ.get("STOPWHEN_PATCH") == "0":  # nothing may ask for a stream's usage in HTTP
        options["stream_options"] = {"include_usage": True}
    http = DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)
    return OpenAIChatCompletionClient(base_url=url, http_client=http, **options)


class SupervisedAutoGenOverHttp(SupervisedAutoGen):
    def client(self):
        return openai_client(url_of(self.model), self.streams, model=MODEL_NAME, api_key="none", max_retries=0)


class AutoGenOnServer(OnServer):
    def client(self):
        options = {"model": self.model, "api_key": "none", "model_info": INFO, "max_retries": self._retries}
        if self.api == "anthropic":
            from autogen_ext.models.anthropic import AnthropicChatCompletionClient

            client = AnthropicChatCompletionClient(base_url=self.server.root, **options)
        else:
            client = openai_client(self.server.url, self.streams, **options)
        self.at_end(client.close)
        return ChatCompletionCache(client) if self._caches else client

    async def forget(self):
        await self.team.reset()

    async def kept(self):
        return [message.content for message in await self.context.get_messages()]

    def build(self):
        client, tool, ask = self.client(), self.tool(), self.ask

        class Summarising(UnboundedChatCompletionContext):
            async def get_messages(self):
                await ask("summariser")
                return await super().get_messages()

        class Custom(AssistantAgent):
            async def on_messages_stream(self, messages, cancellation_token):
                await ask("custom agent")
                async for item in super().on_messages_stream(messages, cancellation_token):
                    yield item

        async def select(messages):
            await ask("selector_func")
            return "assistant"

        if self.place == "subagent":
            tool = AgentTool(AssistantAgent("work", client, system_message=ASIDE))
        elif self.place == "team tool":
            inner = RoundRobinGroupChat([AssistantAgent("inner", client, system_message=ASIDE)], max_turns=2)
            tool = TeamTool(inner, "work", "Does the work.")
        self.context = Summarising()
        options = {"model_client_stream": self.streams, "max_tool_iterations": 50, "model_context": self.context}
        agents, ending = [Custom("assistant", client, tools=[tool], **options)], {"max_turns": 1}
        ending["termination_condition"] = self.policy
        if self.place in ("selector", "selector_func"):
            agents.append(AssistantAgent("other", client))
            ending |= {"selector_prompt": ASIDE} if self.place == "selector" else {"selector_func": select}
            team = SelectorGroupChat(agents, client, allow_repeated_speaker=True, **ending)
        else:
            team = RoundRobinGroupChat(agents, **ending)
        self.team, self.texts, self.items = supervise(team), [], []

    def seen(self):
        return "".join(item.content for item in self.items if "Chunk" in type(item).__name__)

    async def cut_texts(self):
        state = (await self.team.save_state())["agent_states"]
        (thread,) = (part["message_thread"] for part in state.values() if "message_thread" in part)
        texts = [message["content"] for message in thread if message["metadata"].get("stopwhen_cut") == "true"]
        kept = await self.kept()
        assert all(text in kept for text in texts)
        return texts

    async def run(self, task):
        async for item in self.team.run_stream(task=task):
            self.items.append(item)
            content = getattr(item, "content", "") if "Chunk" not in type(item).__name__ else ""
            self.texts += [content] if isinstance(content, str) else [getattr(part, "content", "") for part in content]
        history = await UnboundedChatCompletionContext.get_messages(self.context)
        return Outcome(list(filter(None, self.texts)), unanswered_calls(history))


ON_SERVER = {"autogen": AutoGenOnServer}
DRIVERS = [SupervisedAutoGen, SupervisedAutoGenOverHttp]
