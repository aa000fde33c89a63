"""A writer and a critic work on a haiku in a real AutoGen team, and stopwhen stops them."""

import argparse
import asyncio
import contextlib
import logging
import os

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core.models import CreateResult, ModelInfo
from autogen_ext.models.openai import OpenAIChatCompletionClient
from autogen_ext.models.replay import ReplayChatCompletionClient
from scripted_server import ScriptedServer, ToolCall

from stopwhen import (
    Interrupted,
    MaxMessageTermination,
    MaxToolCallTermination,
    TextMentionTermination,
    TextMessageTermination,
    TimeoutTermination,
    stop_when,
    supervise,
)
from stopwhen.messages import FunctionCall, RequestUsage, text_of

TASK = "Write a haiku about the weather in Paris."
DRAFTS = [
    "Rain falls on Paris / the people open umbrellas / it is very wet",
    "Grey rain on the Seine / umbrellas bloom on the bridge / the bells shake them dry",
    "Thank you. I will keep it as it is.",
]
REVIEWS = ["The last line tells. Make it show.", "That sings. APPROVE", "Agreed."]
MODEL_INFO = ModelInfo(
    vision=False, function_calling=False, json_output=False, structured_output=False, family="unknown"
)


def model_client(options, script):
    if options.model is None:
        return ReplayChatCompletionClient(script)
    return OpenAIChatCompletionClient(
        model=options.model,
        base_url=options.base_url,
        api_key=os.environ.get("OPENAI_API_KEY", "none"),
        model_info=MODEL_INFO,
    )


async def show(title, team, task=TASK):
    print(f"\n== {title}")
    result = await team.run(task=task)
    for message in result.messages:
        print(f"  {message.source}: {text_of(message)}")
    print(f"  STOPPED: {result.stop_reason}")


async def look_up_weather() -> str:
    """A tool that hangs."""
    await asyncio.sleep(3600)
    return "Rain."


async def hung_tool():
    call = FunctionCall(id="1", name="look_up_weather", arguments="{}")
    ask = CreateResult(content=[call], finish_reason="function_calls", usage=RequestUsage(20, 5), cached=False)
    model = ReplayChatCompletionClient(
        [ask, "No forecast came, so: " + DRAFTS[1]], {**MODEL_INFO, "function_calling": True}
    )
    writer = AssistantAgent("writer", model, tools=[look_up_weather])
    policy = TimeoutTermination(1) | TextMessageTermination("writer")
    team = supervise(RoundRobinGroupChat([writer], termination_condition=policy))
    await show(f"A tool hangs under supervise(), always scripted: {policy!r}", team)
    await show("The same team goes on", team, task=None)


def search(query: str) -> str:
    """Search the web."""
    return "Nothing new."


def keep_busy(request):
    """The boss asks each worker in turn, and a worker searches, for as long as they are allowed to."""
    tools = [tool["function"]["name"] for tool in request["tools"]]
    if tools == ["search"]:
        return ToolCall("search", query="weather in Paris")
    asked = sum(message["role"] == "tool" for message in request["messages"])
    return ToolCall(tools[asked % len(tools)], task="Find out more.")


@contextlib.asynccontextmanager
async def boss_and_workers(server):
    """A plain AutoGen team. Each agent has a limit of its own, and the limits multiply."""
    model = OpenAIChatCompletionClient(
        model="gpt-4o-2024-08-06", base_url=server.url, api_key="unused", parallel_tool_calls=False
    )
    workers = [AssistantAgent(name, model, tools=[search], max_tool_iterations=5) for name in ("forecaster", "scout")]
    boss = AssistantAgent("boss", model, tools=[AgentTool(worker) for worker in workers], max_tool_iterations=5)
    try:
        yield RoundRobinGroupChat([boss], max_turns=1)
    finally:
        await model.close()


async def one_cap_over_all():
    print("\n== A boss and two workers, each allowed 5 model calls a task. AutoGen's OpenAI client, a scripted server")
    with ScriptedServer(keep_busy) as server:
        async with boss_and_workers(server) as team:
            await team.run(task=TASK)
    print(f"  the server billed: {server.calls} calls, {server.tokens} tokens")

    cap = MaxMessageTermination(5)
    print(f"\n== The same under stop_when({cap!r})")
    with ScriptedServer(keep_busy) as server:
        try:
            async with boss_and_workers(server) as team, stop_when(cap) as handle:
                await team.run(task=TASK)
        except Interrupted as stop:
            print(f"  STOPPED: {stop.last_stop.reason}")
    print(f"  the server billed: {server.calls} calls, {server.tokens} tokens")
    print(f"  handle.usage:      {handle.usage.calls} calls, {handle.usage.total_tokens} tokens")


def research(request):
    may_search = request.get("tools") and request.get("tool_choice") != "none"
    return ToolCall("search", query="weather in Paris") if may_search else "No forecast was found, so: " + DRAFTS[1]


async def answer_at_the_limit():
    cap = MaxToolCallTermination(2)
    for title, policy in (("ends on a tool's result", cap), ("gets one last call to answer", cap.wrap_up())):
        with ScriptedServer(research) as server:
            model = OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=server.url, api_key="unused")
            writer = AssistantAgent("writer", model, tools=[search], max_tool_iterations=50)
            team = supervise(RoundRobinGroupChat([writer], termination_condition=policy))
            await show(f"An agent that would search for ever {title}, always scripted: {policy!r}", team)
            await model.close()


def is_not_a_refusal(record):
    """A plain team logs the traceback of every error, also of a model call that was refused."""
    return not (record.exc_info and isinstance(record.exc_info[1], Interrupted))


async def main(options):
    clients = []

    def haiku_team(policy):
        clients.extend([model_client(options, DRAFTS), model_client(options, REVIEWS)])
        writer = AssistantAgent("writer", clients[-2], system_message="Write or revise the haiku. Be brief.")
        critic = AssistantAgent("critic", clients[-1], system_message="Give one brief note, or say APPROVE.")
        # max_turns bounds the bill if a real critic never approves.
        return RoundRobinGroupChat([writer, critic], termination_condition=policy, max_turns=12)

    print(f"Model: {options.model or 'SCRIPTED (fixed replies). For a real one, pass --model.'}")
    limit = MaxMessageTermination(3)
    team = haiku_team(limit)
    await show(repr(limit), team)
    await show("The same team, resumed", team, task=None)

    either = MaxMessageTermination(10) | TextMentionTermination("APPROVE")
    await show(repr(either), haiku_team(either))

    both = MaxMessageTermination(7) & TextMentionTermination("APPROVE")
    await show(repr(both), haiku_team(both))

    await hung_tool()
    await answer_at_the_limit()
    await one_cap_over_all()

    for client in clients:
        await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model of an OpenAI-style API; the key is read from OPENAI_API_KEY")
    parser.add_argument("--base-url", help="the address of that API, if it is not OpenAI's")
    arguments = parser.parse_args()
    if arguments.base_url and not arguments.model:
        parser.error("--base-url needs --model")
    if arguments.model and not arguments.base_url and "OPENAI_API_KEY" not in os.environ:
        parser.error("--model needs OPENAI_API_KEY in the environment, or --base-url")
    logging.getLogger("autogen_core.events").setLevel(logging.ERROR)  # the scripted client's notes on token counts
    logging.getLogger("autogen_core").addFilter(is_not_a_refusal)
    asyncio.run(main(arguments))
