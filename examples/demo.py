"""A writer and a critic work on a haiku in a real AutoGen team, and stopwhen stops them."""

import argparse
import asyncio
import logging
import os

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import CreateResult, ModelInfo
from autogen_ext.models.replay import ReplayChatCompletionClient

from stopwhen import (
    MaxMessageTermination,
    TextMentionTermination,
    TextMessageTermination,
    TimeoutTermination,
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
    from autogen_ext.models.openai import OpenAIChatCompletionClient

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
    asyncio.run(main(arguments))
