import asyncio
import contextlib

import agents
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseUsage,
)

from stopwhen.integrations.openai_agents import TerminationRunner

from . import ASIDE, EMPTY, MODEL_NAME, TOKENS, Driver, OnServer, Outcome, Request, in_thread_with_loop
from ._over_http import sdk_for

MODELS = {"responses": agents.OpenAIResponsesModel, "chat": agents.OpenAIChatCompletionsModel}
SETTINGS = agents.ModelSettings(include_usage=True)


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
        async with sdk_for(self.model) as sdk:
            config = agents.RunConfig(MODELS["chat"](MODEL_NAME, sdk), model_settings=SETTINGS)
            return await super().run(task, mode, after, run_config=config)


class OpenAIAgentsOnServer(OnServer):
    def build(self):
        options = {"model": MODELS[self.api](self.model, self.sdk), "model_settings": SETTINGS}

        async def instructions(context, agent):
            await self.ask("instructions")
            return "Be brief."

        async def summarise(data):
            await self.ask("input filter")
            return data.model_data

        async def guard(context, agent, text):
            await self.ask(self.place)
            return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

        async def guard_tool(data):
            await self.ask("tool guardrail")
            return agents.ToolGuardrailFunctionOutput.allow()

        tool = agents.function_tool(self.tool(), tool_input_guardrails=[agents.ToolInputGuardrail(guard_tool)])
        if self.place == "subagent":
            tool = agents.Agent("inner", instructions=ASIDE, **options).as_tool("work", "Does the work.")
        elif self.place == "output guardrail":
            options["output_guardrails"] = [agents.OutputGuardrail(guard)]
        elif self.place in ("input guardrail", "parallel guardrail"):
            options["input_guardrails"] = [agents.InputGuardrail(guard, run_in_parallel="parallel" in self.place)]
        self.agent = agents.Agent("assistant", instructions=instructions, tools=[tool], **options)
        self.session, self._seen = agents.SQLiteSession("chat"), []
        self._ending.callback(self.session.close)
        self.options = {"run_config": agents.RunConfig(call_model_input_filter=summarise), "session": self.session}

    async def kept(self):
        return texts_of(await self.session.get_items())

    async def cut_texts(self):
        stored = cut_texts_of(await self.session.get_items())
        assert stored == cut_texts_of(self.result.to_input_list())
        return stored

    def seen(self):
        return "".join(self._seen)

    async def run(self, task):
        runner = TerminationRunner(self.policy)
        if self.blocks:
            result = await self.in_thread(lambda: runner.run_sync(self.agent, task, **self.options))
        elif self.streams:
            result = self.result = runner.run_streamed(self.agent, task, **self.options)
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    self._seen.append(event.data.delta)
        else:
            result = await runner.run(self.agent, task, **self.options)
        self.result, items = result, result.to_input_list()
        unanswered = unanswered_in(items) | unanswered_in(await self.session.get_items())
        if "guardrail" in (self.place or "") and result.final_output and self.place != "tool guardrail":
            assert result.input_guardrail_results or result.output_guardrail_results, "an output got past its guardrail"
        return Outcome(list(filter(None, texts_of(items))), unanswered)


ON_SERVER = {"openai_agents": OpenAIAgentsOnServer}
DRIVERS = [OpenAIAgents, OpenAIAgentsOverHttp]
