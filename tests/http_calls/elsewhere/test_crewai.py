"""`stop_when` over CrewAI, with its own OpenAI client and with litellm, and over litellm alone."""

import functools
import json
import os
import tempfile
import warnings

import pytest

from support.server import call

from .. import delegation
from ..delegation import BOSS, TASK, WORKER, search

STORAGE = tempfile.TemporaryDirectory()
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_STORAGE_DIR=STORAGE.name,
    CREWAI_TESTING="true",  # or it asks on the terminal whether to share traces
    CREWAI_TRACING_ENABLED="false",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OTEL_SDK_DISABLED="true",
)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import litellm
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

# They cause these, with or without a block.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::ResourceWarning", "ignore:Item .* is using the `ReadOnly` qualifier"
)

TEAMS = []
team = functools.partial(delegation.team, TEAMS)
DELEGATE = [call("delegate_work_to_coworker", task="Look.", context="None.", coworker="worker")]
# CrewAI breaks a loop itself by adding advice to the third repeat's result, which then looks new to the default of 3.
crew_team = functools.partial(team, orders=DELEGATE, repeats=2)
litellm.telemetry = False


def crew_of(server, mode):
    options = {"is_litellm": "litellm" in mode, "stream": "stream" in mode}
    model = LLM(model="openai/gpt-4o", base_url=server.url, api_key="unused", **options)
    assert (type(model) is LLM) == options["is_litellm"]
    boss = Agent(role="boss", goal="News.", backstory=BOSS, llm=model, allow_delegation=True)
    worker = Agent(role="worker", goal="Facts.", backstory=WORKER, llm=model, tools=[tool(search)])
    return Crew(agents=[boss, worker], tasks=[Task(description=TASK, expected_output="The news.", agent=boss)])


@crew_team(modes=["native", "native_stream", "litellm", "litellm_stream"])
def kickoff(server, mode):
    crew = crew_of(server, mode)
    yield lambda: crew.kickoff().raw


@crew_team(modes=["native", "litellm", "native_in_a_thread"])
async def akickoff(server, mode):
    async def run():
        return (await (crew.kickoff_async() if "thread" in mode else crew.akickoff())).raw

    crew = crew_of(server, mode)
    yield run


def litellm_options(server, provider):
    aws = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused", "aws_region_name": "us-east-1"}
    schema = {"description": "A tool.", "parameters": {"type": "object", "properties": {}}}
    return {
        "openai": {"model": "openai/gpt-4o", "api_base": server.url, "api_key": "unused"},
        "anthropic": {"model": "anthropic/claude-sonnet-4-5", "api_base": server.root, "api_key": "unused"},
        "gemini": {"model": "gemini/gemini-2.5-flash", "api_base": server.root, "api_key": "unused"},
        "bedrock": {"model": "bedrock/converse/amazon.nova-pro-v1:0", "api_base": server.root, **aws},
    }[provider] | {
        "num_retries": 1,
        "tools": [{"type": "function", "function": {"name": name, **schema}} for name in ("worker", "search")],
    }


def conversation(prompt, task):
    """An agent's loop. It yields each request's messages, and is sent the response."""
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": task}]
    while (reply := (yield messages).choices[0].message).tool_calls:
        (asked,) = reply.tool_calls
        arguments = json.loads(asked.function.arguments)
        result = search(**arguments) if prompt == WORKER else (yield from conversation(WORKER, **arguments))
        messages += [reply.model_dump(), {"role": "tool", "tool_call_id": asked.id, "content": result}]
    return reply.content


PROVIDERS = ["openai", "anthropic", "gemini", "bedrock"]


@team(modes=PROVIDERS)
def completion(server, provider):
    def run():
        boss, response = conversation(BOSS, TASK), None
        try:
            while True:
                response = litellm.completion(messages=boss.send(response), **litellm_options(server, provider))
        except StopIteration as end:
            return end.value

    yield run


@team(modes=PROVIDERS)
async def streamed_acompletion(server, provider):
    async def run():
        boss, response = conversation(BOSS, TASK), None
        try:
            while True:
                options = litellm_options(server, provider)
                stream = await litellm.acompletion(messages=boss.send(response), stream=True, **options)
                response = litellm.stream_chunk_builder([chunk async for chunk in stream])
        except StopIteration as end:
            return end.value

    yield run


@pytest.mark.parametrize("team", TEAMS)
class TestCrewAI(delegation.Contract):
    pass
