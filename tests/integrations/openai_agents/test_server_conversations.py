"""A conversation that the provider keeps goes on after a stop."""

import pytest

import stopwhen as sw
from support import NOTHING_MAY_SKIP
from support.server import Reply, Server, call

if not NOTHING_MAY_SKIP:
    pytest.importorskip("agents")

import agents
import openai

from stopwhen.integrations.openai_agents import TerminationRunner, _server
from support.drivers.openai_agents import run_in

pytestmark = pytest.mark.parametrize("mode", ["plain", "stream"])


@pytest.fixture
async def served():
    """Give an agent and its provider, which asks for two tools and refuses to go on until each has a result."""
    _server._unsent.clear()
    with Server.strict(Reply(call("ping"), call("ping")), "Done") as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as client:
            tool = agents.function_tool(lambda: "pong", name_override="ping")
            yield agents.Agent("a", model=agents.OpenAIResponsesModel("gpt-4o", client), tools=[tool]), server


def runner(messages):
    return TerminationRunner(sw.MaxMessageTermination(messages))


@pytest.mark.parametrize("by", ["previous_response_id", "conversation_id"])
@pytest.mark.parametrize("how", ["same process", "another process", "the app sends the results"])
async def test_the_next_message_is_accepted(mode, served, by, how):
    agent, server = served
    options = {"conversation_id": "conv_1"} if by == "conversation_id" else {}
    first = await run_in(mode, runner(2), agent, "Go.", **options)
    if how == "another process":
        _server._unsent.clear()
    results = first.to_input_list()[-2:] if how == "the app sends the results" else []
    options = options or {"previous_response_id": first.last_response_id}
    second = await run_in(mode, runner(9), agent, [*results, {"role": "user", "content": "And now?"}], **options)
    sent = {item["call_id"]: item["output"] for item in server.accepted[1]["input"] if "output" in item}
    assert second.final_output == "Done" and list(sent) == ["call_0_0", "call_0_1"]
    assert all("was not kept" in text if how == "another process" else text == "pong" for text in sent.values())


async def test_a_stop_before_the_first_call_keeps_the_conversations_place(mode, served):
    result = await run_in(mode, runner(1), served[0], "Go.", previous_response_id="resp_earlier")
    assert result.last_response_id == "resp_earlier" and served[1].requests == []
