"""Live progress bars from `policy.progress()`. The model is scripted."""

import asyncio
import sys

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.replay import ReplayChatCompletionClient

from stopwhen import MaxMessageTermination, TimeoutTermination, TokenUsageTermination, supervise


class SlowModel(ReplayChatCompletionClient):
    async def create(self, *arguments, **options):
        await asyncio.sleep(0.15)
        return await super().create(*arguments, **options)


def draw(progress, redraw):
    if redraw and sys.stdout.isatty():
        print(f"\x1b[{len(progress.children)}A", end="")
    for child in progress.children:
        print(f"{child.unit:>9} |{'#' * round(30 * child.fraction):<30}| {child.used:.0f}/{child.limit}")


async def main():
    policy = MaxMessageTermination(8) | TokenUsageTermination(600) | TimeoutTermination(30)
    writer = AssistantAgent("writer", SlowModel(["One more line of the story."] * 9))
    team = supervise(RoundRobinGroupChat([writer], termination_condition=policy))
    run = asyncio.ensure_future(team.run(task="Tell a story."))
    redraw = False
    while not run.done():
        draw(policy.progress(), redraw)
        redraw = True
        await asyncio.wait([run], timeout=0.1)
    print(run.result().stop_reason)


if __name__ == "__main__":
    asyncio.run(main())
