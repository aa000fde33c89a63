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

ATTRIBUTES = """
    _active_speakers _actor _agent _base_group_chat_manager_class _candidate_func _create_args _current_turn
    _embedded_runtime _fifo_lock _group_chat_manager_name _group_chat_manager_topic_type _init _initialized _is_running
    _log_message _message_buffer _message_factory _messages _model_client _next_speaker_index _output_message_queue
    _parent_topic_type _participant_names _participant_topic_types _participants _previous_speaker _ready _runtime
    _selector_func _task_runner _team _team_id _termination_condition _wrapped_agent
    _approval_func _approval_func_is_async _get_input _handoffs
"""
CLASSES = """
    ChatAgentContainer GraphFlowManager GroupChatAgentResponse GroupChatRequestPublish GroupChatStart
    GroupChatTeamResponse MagenticOneOrchestrator RoundRobinGroupChatManager SelectorGroupChatManager
    SerializableException SwarmGroupChatManager TaskRunnerTool
"""


def test_these_are_all_the_private_names():
    assert set(" ".join(_internals.PRIVATE_NAMES.values()).split()) == set(ATTRIBUTES.split())
    nodes = list(ast.walk(ast.parse(inspect.getsource(_internals))))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"}
    assert {name for name in used if re.match("_[a-z]", name)} <= set(ATTRIBUTES.split())
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and "._" in node.module]
    assert {name.name for node in imports for name in node.names} == set(CLASSES.split())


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
