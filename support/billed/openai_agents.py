import agents

from stopwhen.integrations.openai_agents import TerminationRunner
from support.drivers import Outcome
from support.drivers.openai_agents import cut_texts_of, texts_of, unanswered_in

from . import ASIDE, Agent

SETTINGS = agents.ModelSettings(include_usage=True)


class OpenAIAgents(Agent):
    def build(self):
        kind = agents.OpenAIChatCompletionsModel if self.api == "chat" else agents.OpenAIResponsesModel
        options = {"model": kind(self.model, self.sdk), "model_settings": SETTINGS}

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


AGENTS = {"openai_agents": OpenAIAgents}
