"""Agents and tools of the OpenAI Agents SDK, on scripted models."""

import asyncio
from types import SimpleNamespace

import agents
from agents import Agent, function_tool, testing
from openai.types import responses

import stopwhen as sw
from stopwhen.integrations.openai_agents import TerminationRunner
from stopwhen.messages import ToolCallExecutionEvent
from support import let_others_run
from support.drivers import Model
from support.drivers.openai_agents import ScriptedModel, run_in, unanswered_in


@function_tool
async def ping() -> str:
    return "pong"


def agent_of(*steps, name="assistant", model="gpt-4o", tools=(), **fields):
    return Agent(name=name, model=ScriptedModel(Model(*steps), model), tools=[ping, *tools], **fields)


def calls(agent):
    return len(agent.model.script.requests)


def hanging(handle):
    """A step or tool that presses the button and never returns."""

    async def hang(request=None) -> str:
        await let_others_run()  # parallel calls finish first
        handle.stop()
        await asyncio.Event().wait()

    return hang


async def run(mode, policy, agent, input="go", handle=None, **options):
    with handle or sw.RunHandle() as entered:
        result = await run_in(mode, TerminationRunner(policy), agent, input, **options)
    assert result.interruptions or not unanswered_in(result.to_input_list())
    return result, entered.last_stop


class Spy:
    def __init__(self):
        self.seen = []
        self.condition = sw.FunctionalTermination(self.seen.extend)

    def of(self, kind):
        return [message for message in self.seen if isinstance(message, kind)]

    @property
    def results(self):
        return {r.name: (r.content, r.is_error) for event in self.of(ToolCallExecutionEvent) for r in event.content}

    @property
    def spent(self):
        return [(m.source, m.metadata.get("model")) for m in self.seen if m.models_usage]


def built_in(name, work, call_id="1", **options):
    """A tool of some kind, and a call of it."""
    fields = {"id": f"item_{call_id}", "call_id": call_id, "status": "completed"}
    if name == "function":

        async def function() -> str:
            return await work()

        return function_tool(function, **options), testing.function_call(name, {}, call_id=call_id)
    if name == "shell":
        call = responses.ResponseFunctionShellToolCall(type="shell_call", action={"commands": ["ls"]}, **fields)
        return agents.ShellTool(executor=work, **options), call
    if name == "apply_patch":
        operation = {"type": "delete_file", "path": "a.txt"}
        call = responses.ResponseApplyPatchToolCall(type="apply_patch_call", operation=operation, **fields)
        return agents.ApplyPatchTool(editor=SimpleNamespace(delete_file=work), **options), call
    call = responses.ResponseCustomToolCall(type="custom_tool_call", call_id=call_id, name=name, input="x")
    return agents.CustomTool(name=name, description="", on_invoke_tool=work, **options), call


def computer(on_type):
    class Screen(agents.AsyncComputer):
        async def screenshot(self):
            return "AAAA"

        async def type(self, text):
            on_type(text)

        click = double_click = scroll = wait = move = keypress = drag = None

    return agents.ComputerTool(Screen())


def typing(key):
    fields = {"id": key, "call_id": key, "status": "completed", "pending_safety_checks": []}
    return responses.ResponseComputerToolCall(type="computer_call", action={"type": "type", "text": key}, **fields)
