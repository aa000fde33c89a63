"""`as_predicate` in AG2's group chat, and its log in `replay`."""

import pytest
from autogen import ConversableAgent, GroupChat, GroupChatManager, LLMConfig, register_function

import stopwhen as sw
from stopwhen.testing import replay
from support.chats import STOPS, assert_stops_each_chat
from support.server import Server, call

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def search() -> str:
    return "Nothing."


def group(server, is_termination_msg, *, has_tool=False):
    config = LLMConfig({"model": "gpt-4o", "base_url": server.url, "api_key": "unused"})
    writer, critic = (
        ConversableAgent(name, llm_config=config, human_input_mode="NEVER") for name in ("writer", "critic")
    )
    if has_tool:
        register_function(search, caller=writer, executor=critic, description="Search.")
    chat = GroupChat([writer, critic], messages=[], max_round=12, speaker_selection_method="round_robin")
    return critic, GroupChatManager(chat, is_termination_msg=is_termination_msg, silent=True)


async def blocking_chat(server, predicate):
    critic, manager = group(server, predicate)
    critic.initiate_chat(manager, message="Write.", silent=True)


async def async_chat(server, predicate):
    critic, manager = group(server, predicate)
    await critic.a_initiate_chat(manager, message="Write.", silent=True)


@STOPS
@pytest.mark.parametrize("chat", [blocking_chat, async_chat])
async def test_a_group_chat_stops(chat, policy, replies, calls, reason):
    await assert_stops_each_chat(chat, policy, replies, calls, reason)


def test_tools_count_and_the_log_replays_to_the_same_stop():
    policy = sw.MaxToolCallTermination(2)
    with Server(call("search")) as server:
        critic, manager = group(server, sw.as_predicate(policy), has_tool=True)
        critic.initiate_chat(manager, message="Write.", silent=True)
    log = manager.groupchat.messages
    assert (server.calls, len(log), replay(policy, log).index) == (2, 5, 4)


def test_a_condition_that_is_passed_directly_is_refused():
    with Server("More.") as server, pytest.raises(TypeError, match="as_predicate"):
        critic, manager = group(server, sw.MaxMessageTermination(4))
        critic.initiate_chat(manager, message="Write.", silent=True)
