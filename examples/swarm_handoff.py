"""A Swarm hands off to the user, stops, and resumes with the answer. The model is scripted."""

import asyncio
import logging

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import Swarm
from autogen_core.models import CreateResult, ModelInfo
from autogen_ext.models.replay import ReplayChatCompletionClient

from stopwhen import HandoffTermination, TextMentionTermination
from stopwhen.messages import FunctionCall, HandoffMessage, RequestUsage

ASK_THE_USER = CreateResult(
    content=[FunctionCall(id="1", name="transfer_to_user", arguments="{}")],
    finish_reason="function_calls",
    usage=RequestUsage(20, 5),
    cached=False,
)
WITH_TOOLS = ModelInfo(
    vision=False, function_calling=True, json_output=False, structured_output=False, family="unknown"
)


async def main() -> None:
    model = ReplayChatCompletionClient(["Which flight?", ASK_THE_USER, "Refunded. DONE"], model_info=WITH_TOOLS)
    agent = AssistantAgent("refunds", model, handoffs=["user"])
    team = Swarm([agent], termination_condition=HandoffTermination("user") | TextMentionTermination("DONE"))

    result = await team.run(task="I need a refund.")
    print(result.stop_reason)

    # A plain string fails here: the last handoff points at "user", who is no participant. Hand the turn back.
    result = await team.run(task=HandoffMessage(source="user", target="refunds", content="Flight 507811."))
    print(result.stop_reason)


if __name__ == "__main__":
    logging.getLogger("autogen_core.events").setLevel(logging.ERROR)  # the scripted client's notes on token counts
    asyncio.run(main())
