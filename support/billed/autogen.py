import warnings

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import ModelInfo
from autogen_ext.models.cache import ChatCompletionCache

import stopwhen as sw
from support.drivers import Outcome
from support.drivers.autogen import usage_options
from support.scripted import unanswered_calls
from support.sdks import _NO_CERTIFICATES

from . import ASIDE, Agent

INFO = ModelInfo(vision=False, function_calling=True, json_output=False, family="unknown", structured_output=False)


class AutoGen(Agent):
    def client(self):
        options = {"model": self.model, "api_key": "none", "model_info": INFO, "max_retries": self._retries}
        if self.api == "anthropic":
            from autogen_ext.models.anthropic import AnthropicChatCompletionClient

            client = AnthropicChatCompletionClient(base_url=self.server.root, **options)
        else:
            from autogen_ext.models.openai import OpenAIChatCompletionClient
            from openai import DefaultAsyncHttpxClient

            warnings.filterwarnings("ignore", "Resolved model mismatch")  # OpenAI would answer with a dated name
            http = DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)
            client = OpenAIChatCompletionClient(
                base_url=self.server.url, http_client=http, **options, **usage_options(self.streams)
            )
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
        self.team, self.texts, self.items = sw.supervise(team), [], []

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


AGENTS = {"autogen": AutoGen}
