import contextlib
import functools
import inspect
from importlib.util import find_spec

from pydantic_ai import Agent, ToolFailed
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.usage import RequestUsage, UsageLimits

from stopwhen.integrations.pydantic_ai import TerminationCapability

from . import EMPTY, MODEL_NAME, TOKENS, Driver, Outcome, Request, in_thread_with_loop
from ._over_http import url_of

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
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        http = DefaultAsyncHttpxClient(verify=False)  # loading certificates is slow
        client = AsyncOpenAI(base_url=url_of(self.model), api_key="none", max_retries=0, http_client=http)
        return OpenAIChatModel(MODEL_NAME, provider=OpenAIProvider(openai_client=client))


DRIVERS = [PydanticAI, *([PydanticAIOnOpenAI] if find_spec("openai") else [])]
