import asyncio
import contextlib
import ssl

import agents
import openai
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseUsage,
)

from stopwhen.integrations.openai_agents import TerminationRunner

from . import EMPTY, MODEL_NAME, TOKENS, Driver, Outcome, Request, in_thread_with_loop
from ._over_http import url_of


def texts_of(items):
    contents = [item.get("content") or item.get("output") or "" for item in items]
    return [text if isinstance(text, str) else "".join(part.get("text", "") for part in text) for text in contents]


def cut_texts_of(items):
    return texts_of([item for item in items if item.get("provider_data", {}).get("stopwhen_cut") == "true"])


def unanswered_in(items):
    calls = {item["call_id"] for item in items if item.get("type", "").endswith("_call") and "call_id" in item}
    return calls - {item["call_id"] for item in items if item.get("type", "").endswith("_call_output")}


class ScriptedModel(agents.Model):
    def __init__(self, script, name=MODEL_NAME):
        self.script, self.model = script, name

    async def output(self, items):
        task = next(item["content"] for item in reversed(items) if item.get("role") == "user")
        reply = await self.script.reply(Request(task, texts_of(items), unanswered_in(items)))
        output = [
            ResponseFunctionToolCall(type="function_call", call_id=call.id, name=call.name, arguments="{}")
            for call in reply.calls
        ]
        if reply.text:
            content = [ResponseOutputText(type="output_text", text=reply.text, annotations=[])]
            message = ResponseOutputMessage(
                id="__fake_id__", type="message", role="assistant", status="completed", content=content
            )
            output.insert(0, message)
        return output

    async def get_response(self, system_instructions, input, *args, **kwargs):
        usage = agents.Usage(requests=1, input_tokens=TOKENS[0], output_tokens=TOKENS[1], total_tokens=sum(TOKENS))
        return agents.ModelResponse(await self.output(input), usage, None)

    async def stream_response(self, system_instructions, input, *args, **kwargs):
        blank = agents.Usage()
        usage = ResponseUsage(
            input_tokens=TOKENS[0],
            output_tokens=TOKENS[1],
            total_tokens=sum(TOKENS),
            input_tokens_details=blank.input_tokens_details,
            output_tokens_details=blank.output_tokens_details,
        )
        response = Response.model_construct(id="response", output=await self.output(input), usage=usage)
        yield ResponseCompletedEvent.model_construct(type="response.completed", response=response, sequence_number=0)


async def run_in(mode, runner, agent, input, **options):
    if mode == "plain":
        return await runner.run(agent, input, **options)
    if mode == "stream":
        result = runner.run_streamed(agent, input, **options)
        async for _ in result.stream_events():
            pass
        return result

    def on_a_new_loop():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            asyncio.set_event_loop(loop)
            try:
                return runner.run_sync(agent, input, **options)
            finally:
                asyncio.set_event_loop(None)

    if runner is agents.Runner:  # it shuts down its loop's async generators, which uvloop cannot undo
        return await asyncio.to_thread(on_a_new_loop)
    return await in_thread_with_loop(lambda: runner.run_sync(agent, input, **options))


class OpenAIAgents(Driver):
    def __init__(self, policy, model, tools=()):
        super().__init__(policy, model, tools)
        self.runner = agents.Runner if policy is None or policy is EMPTY else TerminationRunner(policy)
        tools = [agents.function_tool(tool) for tool in tools]
        self.agent = agents.Agent(name="assistant", model=ScriptedModel(model), tools=tools)

    async def run(self, task, mode, after=None, **options):
        input = [*after.state, {"role": "user", "content": task}] if after else task
        hooks = agents.RunHooks() if self.policy is EMPTY else None
        items = (
            await run_in(mode, self.runner, self.agent, input, max_turns=None, hooks=hooks, **options)
        ).to_input_list()
        return Outcome(texts_of(items), unanswered_in(items), items)

    async def with_history(self, count):
        items = [{"role": ("user", "assistant")[n % 2], "content": f"message {n}"} for n in range(count)]
        return Outcome(texts_of(items), set(), items)


class OpenAIAgentsOverHttp(OpenAIAgents):
    modes = cuts_model_in = cuts_tool_in = ("plain", "stream")

    async def run(self, task, mode, after=None):
        http = openai.DefaultAsyncHttpxClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))  # loads no certificates
        async with openai.AsyncOpenAI(
            base_url=url_of(self.model), api_key="none", max_retries=0, http_client=http
        ) as client:
            model = agents.OpenAIChatCompletionsModel(MODEL_NAME, client)
            config = agents.RunConfig(model, model_settings=agents.ModelSettings(include_usage=True))
            return await super().run(task, mode, after, run_config=config)


DRIVERS = [OpenAIAgents, OpenAIAgentsOverHttp]
