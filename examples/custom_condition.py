"""A condition of your own: write `check`, and `reset` if it keeps state. The model is scripted."""

import asyncio
from collections.abc import Sequence

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.replay import ReplayChatCompletionClient

from stopwhen import MaxMessageTermination, TerminationCondition
from stopwhen.messages import Message, text_of


class WordBudget(TerminationCondition):
    def __init__(self, words: int) -> None:
        self.words = words
        self.written = 0

    def check(self, messages: Sequence[Message]) -> str | None:
        self.written += sum(len(text_of(message).split()) for message in messages)
        return f"{self.written} words written" if self.written >= self.words else None

    def reset(self) -> None:
        self.written = 0


async def main() -> None:
    budget = WordBudget(12)
    policy = budget | MaxMessageTermination(10)
    writer = AssistantAgent("writer", ReplayChatCompletionClient(["Five more words right here."] * 9))
    result = await RoundRobinGroupChat([writer], termination_condition=policy).run(task="Tell a story.")
    print(result.stop_reason)
    print("Stopped by the budget:", policy.last_stop is not None and budget in policy.last_stop)


if __name__ == "__main__":
    asyncio.run(main())
