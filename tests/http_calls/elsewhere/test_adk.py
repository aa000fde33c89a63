"""`stop_when` over Google's ADK, which calls Gemini."""

import functools
import os

os.environ.update(OTEL_SDK_DISABLED="true", GOOGLE_GENAI_USE_ENTERPRISE="false")

import pytest
from google import genai
from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.models import Gemini
from google.adk.runners import InMemoryRunner
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from support.server import call

from .. import delegation
from ..delegation import BOSS, REPORT, TASK, WORKER, search

pytestmark = pytest.mark.filterwarnings("ignore:The `plugins` argument is deprecated")  # ADK's AgentTool passes it

TEAMS = []
team = functools.partial(delegation.team, TEAMS)
AS_TOOL = [call("worker", request="Look.")]
QUESTION = {"user_id": "user", "session_id": "one", "new_message": types.UserContent(TASK)}


def gemini(server, **options):
    return genai.Client(api_key="unused", http_options=types.HttpOptions(base_url=server.root, **options))


def runner_of(client, *, transfers=False):
    model = Gemini(model="gemini-2.5-flash", client=client)
    worker = LlmAgent(name="worker", model=model, instruction=WORKER, tools=[search])
    staff = {"sub_agents": [worker]} if transfers else {"tools": [AgentTool(worker)]}
    runner = InMemoryRunner(LlmAgent(name="boss", model=model, instruction=BOSS, **staff))
    runner.auto_create_session = True
    return runner


def last_text(events):
    return events[-1].content.parts[0].text


@team(orders=AS_TOOL)
def run(server):
    # The runner ends its own event loop, after which nobody can close a connection that was kept.
    with gemini(server, headers={"Connection": "close"}) as client:
        runner = runner_of(client)
        yield lambda: last_text(list(runner.run(**QUESTION)))


@team(orders=AS_TOOL, modes=["whole", "stream"])
@team(orders=[call("transfer_to_agent", agent_name="worker")], modes=["transfer"], answer=REPORT)
async def run_async(server, mode):
    async def run():
        config = RunConfig(streaming_mode=StreamingMode.SSE if mode == "stream" else StreamingMode.NONE)
        return last_text([event async for event in runner.run_async(**QUESTION, run_config=config)])

    with gemini(server) as client:
        async with client.aio, runner_of(client, transfers=mode == "transfer") as runner:
            yield run


@pytest.mark.parametrize("team", TEAMS)
class TestADK(delegation.Contract):
    pass
