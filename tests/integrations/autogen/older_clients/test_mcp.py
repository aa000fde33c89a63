import asyncio
import pathlib
import sys

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.tools.mcp import McpWorkbench, StdioServerParams, create_mcp_server_session, mcp_server_tools

import stopwhen as sw
from support import eventually
from support.scripted import Call, Scripted

PRESSED = "External termination requested"


def parameters(folder):
    script = pathlib.Path(__file__).with_name("mcp_server.py")
    return StdioServerParams(command=sys.executable, args=[str(script), str(folder)], read_timeout_seconds=100)


def team_of(policy, *steps, **tools):
    worker = AssistantAgent("a", Scripted(*steps), max_tool_iterations=5, **tools)
    return worker, sw.supervise(RoundRobinGroupChat([worker], termination_condition=policy))


async def cut_when(marker, team, button):
    run = asyncio.ensure_future(team.run(task="go"))
    await eventually(lambda: marker.exists() or run.done())
    button.set()
    return await run


async def assert_works(**tools):
    _, team = team_of(sw.MaxToolCallTermination(1), Call("quick"), **tools)
    result = (await team.run(task="go")).messages[-1].content[0]
    assert "done" in result.content and not result.is_error


async def test_a_stop_after_and_during_a_workbenchs_tool(tmp_path):
    (tmp_path / "open").touch()
    async with McpWorkbench(parameters(tmp_path)) as workbench:
        await assert_works(workbench=workbench)
        button = sw.ExternalTermination()
        worker, team = team_of(button, Call("slow"), workbench=workbench)
        assert (await cut_when(tmp_path / "hanging", team, button)).stop_reason == PRESSED
        assert "may or may not" in (await worker.model_context.get_messages())[-1].content[0].content
        await assert_works(workbench=workbench)


async def test_a_cut_while_the_server_starts_leaves_the_workbench_usable(tmp_path):
    workbench, button = McpWorkbench(parameters(tmp_path)), sw.ExternalTermination()
    _, team = team_of(button, Call("quick"), workbench=workbench)
    try:
        assert (await cut_when(tmp_path / "starting", team, button)).stop_reason == PRESSED
    finally:
        (tmp_path / "open").touch()
    await assert_works(workbench=workbench)
    await workbench.stop()


async def test_a_cut_at_any_step_leaves_the_workbench_usable(tmp_path):
    (tmp_path / "open").touch()
    async with McpWorkbench(parameters(tmp_path)) as workbench:
        await workbench.list_tools()
        for steps in range(30):
            button = sw.ExternalTermination()
            _, team = team_of(button, Call("quick"), workbench=workbench)
            run = asyncio.ensure_future(team.run(task="go"))
            for _ in range(steps):
                await asyncio.sleep(0)
            button.set()
            assert (await run).stop_reason == PRESSED
        await assert_works(workbench=workbench)


async def test_a_cut_during_an_adapted_tool(tmp_path):
    (tmp_path / "open").touch()
    async with create_mcp_server_session(parameters(tmp_path)) as session:
        await session.initialize()
        tools, button = await mcp_server_tools(parameters(tmp_path), session), sw.ExternalTermination()
        _, team = team_of(button, Call("slow"), tools=tools)
        assert (await cut_when(tmp_path / "hanging", team, button)).stop_reason == PRESSED
        await assert_works(tools=tools)
