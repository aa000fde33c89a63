"""Results that are not text, typed verdicts and tools that raise, each in its framework's own form."""

import base64
import itertools

import pytest
from pydantic import BaseModel

import stopwhen as sw
from support import needs, needs_autogen_07
from support.drivers import Call, Model, installed

DRIVERS = {driver.__name__: driver for driver in installed()}


def encoded(data):
    return base64.b64encode(data).decode()


def in_langchain(data):
    from langchain_core.messages.content import create_image_block, create_text_block

    return [create_text_block("Here."), create_image_block(base64=encoded(data), mime_type="image/png")]


def in_pydantic_ai(data):
    from pydantic_ai import BinaryContent

    return ["Here.", BinaryContent(data, media_type="image/png")]


def beside_pydantic_ais_result(data):
    from pydantic_ai import ToolReturn

    return ToolReturn("Here.", content=in_pydantic_ai(data))


def in_openai_agents(data):
    from agents import ToolOutputImage, ToolOutputText

    return [ToolOutputText(text="Here."), ToolOutputImage(image_url=f"data:image/png;base64,{encoded(data)}")]


def in_agent_framework(data):
    from agent_framework import Content

    return [Content.from_text("Here."), Content.from_data(data, "image/png")]


def driver(name):
    return DRIVERS.get(name) or pytest.skip(f"needs {name}")


async def stop_of(name, policy, model, *tools):
    with sw.RunHandle() as handle:
        await driver(name)(policy, model, tools).run("go", "plain")
    return handle.last_stop


@pytest.mark.parametrize("changes", [True, False])
@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("LangChain", in_langchain),
        ("LangGraph", in_langchain),
        ("PydanticAI", in_pydantic_ai),
        ("PydanticAI", beside_pydantic_ais_result),
        ("OpenAIAgents", in_openai_agents),
        ("AgentFramework", in_agent_framework),
    ],
)
async def test_an_image_is_part_of_a_result(name, image, changes):
    frames, loop = itertools.count(), sw.LoopTermination()

    def screenshot():
        """Look."""
        return image(bytes([next(frames) * changes]))

    stop = await stop_of(name, loop | sw.MaxToolCallTermination(6), Model(Call("screenshot")), screenshot)
    assert (loop in stop) != changes


@needs_autogen_07
@pytest.mark.parametrize("changes", [True, False])
async def test_a_loop_inside_one_supervised_turn(changes):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_core import Image
    from autogen_core.tools import FunctionTool, ImageResultContent, StaticWorkbench, ToolResult
    from PIL.Image import new

    from support import scripted

    def screenshot() -> None:
        pass

    class Browser(StaticWorkbench):
        async def call_tool(self, name, *arguments, **options):
            shot = Image(new("RGB", (4, 4), (client.started * changes, 0, 0)))
            return ToolResult(name=name, result=[ImageResultContent(content=shot)])

    client = scripted.Scripted(scripted.Call("screenshot"))
    agent = AssistantAgent(
        "a", client, workbench=Browser([FunctionTool(screenshot, "", "screenshot")]), max_tool_iterations=9
    )
    team = sw.supervise(scripted.build_team("round_robin", [agent], sw.LoopTermination(), max_turns=1))
    await team.run(task="go")
    assert (client.started, bool(team.last_stop)) == ((9, False) if changes else (4, True))


class Review(BaseModel):
    reason: str
    verdict: str


REVIEW = {"reason": "It copes when the list is empty", "verdict": "APPROVE"}


@needs("pydantic_ai")
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("accepted", [False, True])
async def test_pydantic_ais_output_tool_gives_a_verdict_once_it_is_accepted(streamed, accepted):
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.models.test import TestModel

    from stopwhen.integrations.pydantic_ai import TerminationCapability

    approved = sw.KeywordTermination("APPROVE")
    capability = TerminationCapability(approved | sw.MaxMessageTermination(2), stopped_output=lambda stop: None)
    agent = Agent(TestModel(custom_output_args=REVIEW), output_type=Review, capabilities=[capability])

    @agent.output_validator
    def validate(review):
        if not accepted and not streamed:
            raise ModelRetry("Read it again.")
        return review

    with sw.RunHandle() as handle:
        if streamed:
            async with agent.run_stream("Review it.") as result:
                await result.get_output()
        else:
            await agent.run("Review it.")
    assert (approved in handle.last_stop) == (accepted or streamed)


@needs("langchain")
@pytest.mark.parametrize("tool", ["Review", "note"])
async def test_langchains_output_tool_gives_a_verdict_and_another_tool_does_not(tool):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy

    from stopwhen.integrations.langchain import TerminationMiddleware
    from support.drivers.langchain import Scripted

    def note(reason: str, verdict: str) -> str:
        """Take a note."""
        return verdict

    approved = sw.KeywordTermination("APPROVE")
    middleware = TerminationMiddleware(approved | sw.MaxMessageTermination(2))
    model = Scripted(script=Model(Call(tool)), arguments={tool: REVIEW})
    with sw.RunHandle() as handle:
        create_agent(model, [note], response_format=ToolStrategy(Review), middleware=[middleware]).invoke(
            {"messages": "Review it."}
        )
    assert (approved in handle.last_stop) == (tool == "Review")


@pytest.mark.parametrize("name", ["SupervisedAutoGen", "LangChain", "PydanticAI", "OpenAIAgents", "AgentFramework"])
async def test_what_happens_when_a_tool_raises(name):
    def broken() -> str:
        """Raise what no driver handles."""
        raise KeyError("boom")

    run = stop_of(name, sw.ToolErrorTermination(2), Model(Call("broken")), broken)
    if name in ("LangChain", "PydanticAI"):
        with pytest.raises(KeyError, match="boom"):
            await run
    else:
        assert (await run).reason.startswith("2 consecutive tool errors")
