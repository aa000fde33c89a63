"""`stop_when` over Strands, which calls Bedrock through boto3 in a thread."""

import functools
import os
from contextlib import closing

os.environ.update(OTEL_SDK_DISABLED="true", AWS_EC2_METADATA_DISABLED="true")

import boto3
import pytest
from strands import Agent, tool
from strands.models import BedrockModel

from support.server import call

from .. import delegation
from ..delegation import BOSS, TASK, WORKER, search

TEAMS = []
team = functools.partial(delegation.team, TEAMS)


@functools.cache
def session():
    return boto3.Session(aws_access_key_id="unused", aws_secret_access_key="unused", region_name="us-east-1")


def bedrock(server, **options):
    return BedrockModel(boto_session=session(), endpoint_url=server.root, model_id="amazon.nova-pro-v1:0", **options)


def agent(model, prompt, *tools):
    return Agent(model, system_prompt=prompt, tools=list(tools), callback_handler=None)


@team(modes=["stream", "whole"])
def plain_tool(server, mode):
    @tool
    def worker(task: str) -> str:
        """Asks the worker."""
        return str(agent(model, WORKER, tool(search))(task))

    model = bedrock(server, streaming=mode == "stream")
    with closing(model.client):
        boss = agent(model, BOSS, worker)
        yield lambda: str(boss(TASK)).strip()


@team(orders=[call("worker", input="Look.")])
async def agent_as_tool(server):
    async def run():
        return str(await boss.invoke_async(TASK)).strip()

    model = bedrock(server)
    with closing(model.client):
        boss = agent(model, BOSS, agent(model, WORKER, tool(search)).as_tool(name="worker", description="Searches."))
        yield run


@pytest.mark.parametrize("team", TEAMS)
class TestStrands(delegation.Contract):
    pass
