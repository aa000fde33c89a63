"""Another thread, such as a UI's, stops a team after the turn in progress. The model is scripted."""

import asyncio
import threading

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.replay import ReplayChatCompletionClient

from stopwhen import ExternalTermination, MaxMessageTermination


async def main() -> None:
    button = ExternalTermination()
    counter = AssistantAgent("counter", ReplayChatCompletionClient([str(number) for number in range(1, 1000)]))
    team = RoundRobinGroupChat([counter], termination_condition=button | MaxMessageTermination(1000))
    async for item in team.run_stream(task="Count."):
        if isinstance(item, TaskResult):
            print(item.stop_reason)
        else:
            print(f"{item.source}: {item.to_text()}")
            if item.to_text() == "3":
                threading.Thread(target=button.set).start()


if __name__ == "__main__":
    asyncio.run(main())
