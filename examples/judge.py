"""Let a model judge, at every second message, whether a team has done its task.

    python examples/judge.py --model gpt-4o-mini    # with OPENAI_API_KEY set, or with --base-url for a local server

Without `--model`, a scripted server stands in for the judge. The writer is always scripted.
"""

import argparse
import asyncio
import contextlib
import os

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.replay import ReplayChatCompletionClient
from openai import AsyncOpenAI
from scripted_server import ScriptedServer

from stopwhen import MaxMessageTermination, StopRecord, TerminationCondition
from stopwhen.messages import Message, text_of

TASK = "Name the capital of Australia."
REPLIES = ["Let me think.", "I will look it up.", "The capital of Australia is Canberra.", "That is all.", "Goodbye."]


def judged_by(client: AsyncOpenAI, model: str) -> TerminationCondition:
    async def ask_a_model(stop: StopRecord, messages: list[Message]) -> str | None:
        talk = "\n".join(f"{message.source}: {text_of(message)}" for message in messages)
        question = f"{talk}\n\nHas the writer done what the user asked? Answer yes or no."
        reply = await client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": question}], max_tokens=5, temperature=0
        )
        answer = (reply.choices[0].message.content or "").strip()
        print(f"judge, after {len(messages)} messages: {answer!r}")
        return "The judge says that the task is done" if answer.lower().startswith("yes") else None

    return MaxMessageTermination(2).confirmed_by(ask_a_model)


async def main(model: str, base_url: str | None) -> None:
    async with AsyncOpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "unused")) as client:
        writer = AssistantAgent("writer", ReplayChatCompletionClient(REPLIES))
        policy = judged_by(client, model) | MaxMessageTermination(1 + len(REPLIES))
        result = await RoundRobinGroupChat([writer], termination_condition=policy).run(task=TASK)
    print("STOPPED:", result.stop_reason)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--base-url")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if options.model is None:
            server = ScriptedServer(lambda request: "Yes" if "Canberra" in str(request) else "No")
            options.model, options.base_url = "scripted", stack.enter_context(server).url
        asyncio.run(main(options.model, options.base_url))
