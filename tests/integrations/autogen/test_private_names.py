import ast
import inspect
import re

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import BaseGroupChat
from autogen_ext.models.openai import BaseOpenAIChatCompletionClient, OpenAIChatCompletionClient

import stopwhen as sw
from stopwhen.integrations.autogen import _internals
from support.scripted import agent, build_team
from support.server import Server


def test_each_private_attribute_that_is_used_is_checked_for():
    nodes = ast.walk(ast.parse(inspect.getsource(_internals)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"}
    private = {name for name in used if re.match("_[a-z]", name)}
    assert private and private <= set(" ".join(_internals.PRIVATE_NAMES.values()).split())


def test_a_version_that_lacks_one_gives_a_clear_error(monkeypatch):
    team = build_team("round_robin", [agent("a")], None)
    monkeypatch.delattr(BaseGroupChat, "_init")
    _internals._require_private_names.cache_clear()
    with pytest.raises(RuntimeError, match=r"autogen-agentchat \S+ has no BaseGroupChat._init, .* pip install"):
        sw.supervise(team)


async def test_so_does_a_client_that_lacks_one(monkeypatch):
    with Server.strict("hello") as server:
        client = OpenAIChatCompletionClient(model="gpt-4o", base_url=server.url, api_key="none")
        monkeypatch.delattr(BaseOpenAIChatCompletionClient, "__init__")
        _internals._extension_of.cache_clear()
        team = build_team("round_robin", [AssistantAgent("a", client, model_client_stream=True)], None)
        with pytest.raises(RuntimeError, match=r"autogen-ext \S+ has no BaseOpenAIChatCompletionClient._create_args"):
            await sw.supervise(team).run(task="go")
        await client.close()
