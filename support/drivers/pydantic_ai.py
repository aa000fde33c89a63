import contextlib
import functools
import inspect
from importlib.util import find_spec

from pydantic_ai import Agent, Tool, ToolFailed, capture_run_messages
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory
from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.usage import RequestUsage, UsageLimits

from stopwhen.integrations.pydantic_ai import TerminationCapability

from . import ASIDE, EMPTY, MODEL_NAME, TOKENS, Driver, OnServer, Outcome, Request, in_thread_with_loop
from ._over_http import sdk_for

MODES = ("plain", "stream", "events", "handler", "iter", "iter_stream", "sync")


def parts_of(messages, kind=object):
    return [part for message in messages for part in message.parts if isinstance(part, kind)]


def texts_of(messages):
    return [str(part.content) for part in parts_of(messages, TextPart | UserPromptPart | ToolReturnPart)]


def unanswered(messages):
    calls, results = ({p.tool_call_id for p in parts_of(messages, kind)} for kind in (ToolCallPart, ToolReturnPart))
    return calls - results


def usage():
    return RequestUsage(input_tokens=TOKENS[0], output_tokens=TOKENS[1])


class Stream(StreamedResponse):
    model_name = MODEL_NAME
    provider_name = provider_url = timestamp = None

    def __init__(self, parameters, parts):
        super().__init__(parameters)
        self.parts, self.timestamp = parts, ModelResponse([]).timestamp

    async def _get_event_iterator(self):
        index = 0
        async for part in self.parts:
            yield self._parts_manager.handle_part(vendor_part_id=(index := index + 1), part=part)
        self._usage = usage()

    async def close_stream(self):
        pass


class Scripted(Model):
    """`script(messages)` is an async generator of a response's parts."""

    model_name, system = MODEL_NAME, "scripted"

    def __init__(self, script):
        super().__init__()
        self.script = script

    async def request(self, messages, model_settings, model_request_parameters):
        return ModelResponse([part async for part in self.script(messages)], usage=usage(), model_name=MODEL_NAME)

    @contextlib.asynccontextmanager
    async def request_stream(self, messages, model_settings, model_request_parameters, run_context=None):
        _, parameters = self.prepare_request(model_settings, model_request_parameters)
        async with contextlib.aclosing(self.script(messages)) as parts:
            yield Stream(parameters, parts)


def real_model(api, name, sdk):
    if api == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(anthropic_client=sdk)
        return AnthropicModel(name, provider=provider, settings={"max_tokens": 1000})
    if api == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(name, provider=GoogleProvider(client=sdk))
    if api == "bedrock":
        from pydantic_ai.models.bedrock import BedrockConverseModel
        from pydantic_ai.providers.bedrock import BedrockProvider

        return BedrockConverseModel(name, provider=BedrockProvider(bedrock_client=sdk))
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind(name, provider=OpenAIProvider(openai_client=sdk))


async def drain(ctx, events):
    async for _ in events:
        pass


async def run_in(mode, agent, task, **options):
    """Run through one entry point. Gives the output and all the messages."""
    if mode == "stream":
        async with agent.run_stream(task, **options) as result:
            output = await result.get_output()
        return output, result.all_messages()
    if mode == "events":
        async with agent.run_stream_events(task, **options) as events:
            result = [event async for event in events][-1].result
    elif mode.startswith("iter"):
        async with agent.iter(task, **options) as run:
            async for node in run:
                if mode == "iter_stream" and hasattr(node, "stream"):
                    async with node.stream(run.ctx) as events:
                        await drain(None, events)
            result = run.result
    elif mode == "sync":
        result = await in_thread_with_loop(lambda: agent.run_sync(task, **options))
    else:
        result = await agent.run(task, event_stream_handler=drain if mode == "handler" else None, **options)
    return result.output, result.all_messages()


def reporting_errors(tool):
    if inspect.iscoroutinefunction(tool):
        return tool

    @functools.wraps(tool)
    def call():
        try:
            return tool()
        except OSError as error:
            raise ToolFailed(str(error)) from error

    return call


class EmptyHooks(AbstractCapability):
    async def wrap_run(self, ctx, *, handler):
        return await handler()

    async def wrap_model_request(self, ctx, *, request_context, handler):
        return await handler(request_context)

    async def after_model_request(self, ctx, *, request_context, response):
        return response

    async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
        return await handler(args)

    async def on_node_run_error(self, ctx, *, node, error):
        raise error

    async def after_node_run(self, ctx, *, node, result):
        return result


class OneAgent(Driver):
    def __init__(self, policy, model, tools=()):
        super().__init__(policy, model, tools)
        self.agent = Agent(
            self.make_model(),
            name="assistant",
            tools=[reporting_errors(tool) for tool in tools],
            capabilities=[] if policy is None else [EmptyHooks() if policy is EMPTY else TerminationCapability(policy)],
        )

    async def run(self, task, mode, after=None):
        limits = UsageLimits(request_limit=None)
        _, messages = await run_in(mode, self.agent, task, message_history=after and after.state, usage_limits=limits)
        return Outcome(texts_of(messages), unanswered(messages), messages)


class PydanticAI(OneAgent):
    modes = cuts_model_in = cuts_tool_in = MODES

    def make_model(self):
        return Scripted(self.script)

    async def with_history(self, count):
        pairs = [(ModelRequest.user_text_prompt("earlier"), ModelResponse([TextPart("ok")])) for _ in range(count // 2)]
        return Outcome([], set(), [message for pair in pairs for message in pair])

    async def script(self, messages):
        task = parts_of(messages, UserPromptPart)[-1].content
        reply = await self.model.reply(Request(task, texts_of(messages), unanswered(messages)))
        if reply.text:
            yield TextPart(reply.text)
        for call in reply.calls:
            yield ToolCallPart(call.name, {}, call.id)


class PydanticAIOnOpenAI(OneAgent):
    modes = cuts_model_in = cuts_tool_in = ("plain", "stream")

    def make_model(self):
        return real_model("chat", MODEL_NAME, sdk_for(self.model))


class PydanticAIOnServer(OnServer):
    def build(self):
        model, ask = real_model(self.api, self.model, self.sdk), self.ask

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
            return [await Agent(model).run(ASIDE) for _ in range(2)] and "worked"

        async def summarise(messages):
            await ask("history processor")
            return messages

        async def instructions():
            await ask("instructions")
            return "Be brief."

        async def check_arguments(ctx, **arguments):
            await ask("args_validator")

        tool = Tool(work if self.place == "subagent" else self.tool(), args_validator=check_arguments)
        capabilities = [ProcessHistory(summarise), Watching(), Checking(), TerminationCapability(self.policy)]
        self.agent = Agent(model, tools=[tool], instructions=instructions, capabilities=capabilities, retries=9)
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
        with capture_run_messages() as self.captured:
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


ON_SERVER = {"pydantic_ai": PydanticAIOnServer}
DRIVERS = [PydanticAI, *([PydanticAIOnOpenAI] if find_spec("openai") else [])]
