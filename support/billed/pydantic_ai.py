import pydantic_ai
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

from stopwhen.integrations.pydantic_ai import TerminationCapability
from support.drivers import Outcome
from support.drivers.pydantic_ai import run_in, texts_of, unanswered

from . import ASIDE, Agent


class PydanticAI(Agent):
    def chat_model(self):
        if self.api == "anthropic":
            from pydantic_ai.models.anthropic import AnthropicModel
            from pydantic_ai.providers.anthropic import AnthropicProvider

            provider = AnthropicProvider(anthropic_client=self.sdk)
            return AnthropicModel(self.model, provider=provider, settings={"max_tokens": 1000})
        if self.api == "gemini":
            from pydantic_ai.models.google import GoogleModel
            from pydantic_ai.providers.google import GoogleProvider

            return GoogleModel(self.model, provider=GoogleProvider(client=self.sdk))
        if self.api == "bedrock":
            from pydantic_ai.models.bedrock import BedrockConverseModel
            from pydantic_ai.providers.bedrock import BedrockProvider

            return BedrockConverseModel(self.model, provider=BedrockProvider(bedrock_client=self.sdk))
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        kind = OpenAIChatModel if self.api == "chat" else OpenAIResponsesModel
        return kind(self.model, provider=OpenAIProvider(openai_client=self.sdk))

    def build(self):
        model, ask = self.chat_model(), self.ask

        class Watching(AbstractCapability):
            has_wrap_run_event_stream = False

            async def wrap_run_event_stream(_, ctx, *, stream):
                async for event in stream:
                    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                        self.pieces.append(event.part.content)
                    elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                        self.pieces.append(event.delta.content_delta)
                    yield event

        class Checking(AbstractCapability):
            async def after_model_request(self, ctx, *, request_context, response):
                await ask("after_model_request")
                return response

        async def work() -> str:
            return [await pydantic_ai.Agent(model).run(ASIDE) for _ in range(2)] and "worked"

        async def summarise(messages):
            await ask("history processor")
            return messages

        async def instructions():
            await ask("instructions")
            return "Be brief."

        async def check_arguments(ctx, **arguments):
            await ask("args_validator")

        tool = pydantic_ai.Tool(work if self.place == "subagent" else self.tool(), args_validator=check_arguments)
        capabilities = [ProcessHistory(summarise), Watching(), Checking(), TerminationCapability(self.policy)]
        self.agent = pydantic_ai.Agent(
            model, tools=[tool], instructions=instructions, capabilities=capabilities, retries=9
        )
        self.messages, self.pieces = None, []

        @self.agent.output_validator
        async def validate(output):
            await ask("output validator")
            return output

    def seen(self):
        return "".join(self.pieces)

    async def cut_texts(self):
        stored = ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(self.messages))
        return [message.text for message in stored if (message.metadata or {}).get("stopwhen_cut") == "true"]

    def stream_sync(self, task):
        with self.agent.run_stream_sync(task, message_history=self.messages) as result:
            return result.get_output(), result.all_messages()

    async def kept(self):
        return texts_of(self.captured)

    async def run(self, task):
        with pydantic_ai.capture_run_messages() as self.captured:
            return await self._run(task)

    async def _run(self, task):
        if self.mode == "sync":
            result = await self.in_thread(lambda: self.agent.run_sync(task, message_history=self.messages))
            output, self.messages = result.output, result.all_messages()
        elif self.blocks:
            output, self.messages = await self.in_thread(lambda: self.stream_sync(task))
        else:
            output, self.messages = await run_in(self.mode, self.agent, task, message_history=self.messages)
        return Outcome(texts_of(self.messages), unanswered(self.messages), output)


AGENTS = {"pydantic_ai": PydanticAI}
