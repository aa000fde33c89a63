import agent_framework as af
from agent_framework_orchestrations import GroupChatBuilder

from stopwhen.integrations.agent_framework import TerminationMiddleware, with_termination
from support.drivers import Outcome
from support.drivers.agent_framework import cut_texts_of, output_messages, texts_of, unanswered_in

from . import ASIDE, Agent


class AgentFramework(Agent):
    def client(self):
        if self.api == "anthropic":
            from agent_framework_anthropic import AnthropicClient

            return AnthropicClient(model=self.model, anthropic_client=self.sdk)
        if self.api == "gemini":
            from agent_framework_gemini import GeminiChatClient

            return GeminiChatClient(model=self.model, client=self.sdk)
        if self.api == "bedrock":
            from agent_framework_bedrock import BedrockChatClient

            return BedrockChatClient(model=self.model, client=self.sdk, region="us-east-1")
        from agent_framework_openai import OpenAIChatClient, OpenAIChatCompletionClient

        kind = OpenAIChatCompletionClient if self.api == "chat" else OpenAIChatClient
        return kind(self.model, async_client=self.sdk)

    def build(self):
        client, tool, ask = self.client(), self.tool(), self.ask

        class Memory(af.ContextProvider):
            async def before_run(self, **arguments):
                await ask("before_run")

            async def after_run(self, **arguments):
                await ask("after_run")

        async def around(_, context, call_next):
            await ask(self.place)
            await call_next()
            await ask(self.place)

        async def select(state):
            await ask("selection_func")
            return "assistant"

        if self.place == "subagent":
            tool = af.Agent(client, name="work", instructions=ASIDE).as_tool()
        kind = {"chat middleware": af.ChatMiddleware, "agent middleware": af.AgentMiddleware}.get(self.place)
        middleware = [TerminationMiddleware(self.policy)] * (self.place != "selection_func")
        middleware += [type("Asking", (kind,), {"process": around})()] if kind else []
        options = {"middleware": middleware, "context_providers": [af.InMemoryHistoryProvider(), Memory("memory")]}
        if self.api == "bedrock":
            options["default_options"] = {"max_tokens": 4096}  # its default would cut a reply before a cap does
        self.agent = af.Agent(client, name="assistant", tools=[tool], **options)
        self.options, self.messages, self._seen = {"session": self.agent.create_session()}, [], []
        if self.place == "selection_func":
            options = {"termination_condition": lambda said: said[-1].text == "Done", "output_from": "all"}
            workflow = GroupChatBuilder(participants=[self.agent], selection_func=select, **options).build()
            self.agent, self.options = with_termination(workflow, self.policy), {}

    async def kept(self):
        return texts_of(self.options["session"].state["in_memory"]["messages"])

    async def cut_texts(self):
        stored = af.AgentSession.from_dict(self.options["session"].to_dict()).state["in_memory"]["messages"]
        assert cut_texts_of(stored) == cut_texts_of(self.messages)
        return cut_texts_of(stored)

    def seen(self):
        return "".join(self._seen)

    async def run(self, task):
        if self.streams:
            stream = self.agent.run(task, stream=True, **self.options)
            async for update in stream:
                self._seen.append(update.text if self.options else "")
            result = await stream.get_final_response()
        else:
            result = await self.agent.run(task, **self.options)
        self.messages += [af.Message("user", [task]), *(result.messages if self.options else output_messages(result))]
        stored = self.options["session"].state.get("in_memory", {}).get("messages", []) if self.options else []
        assert not self.options or [*filter(None, texts_of(stored))] == [*filter(None, texts_of(self.messages))]
        return Outcome(
            list(filter(None, texts_of(self.messages))), unanswered_in(stored) | unanswered_in(self.messages)
        )


AGENTS = {"agent_framework": AgentFramework}
