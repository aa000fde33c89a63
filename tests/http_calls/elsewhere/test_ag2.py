"""`as_predicate` in AG2's group chat, and its log in `replay`."""

import pytest
from autogen import ConversableAgent, GroupChat, GroupChatManager, LLMConfig, register_function

import stopwhen as sw
from stopwhen.testing import replay
from support.chats import STOPS, assert_stops_each_chat, run_recipe
from support.server import Server, call

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def search() -> str:
    return "Nothing."


def members(server, **options):
    config = LLMConfig({"model": "gpt-4o", "base_url": server.url, "api_key": "unused"})
    return [
        ConversableAgent(name, llm_config=config, human_input_mode="NEVER", **options) for name in ("writer", "critic")
    ]


def group(server, is_termination_msg, *, has_tool=False):
    writer, critic = members(server)
    if has_tool:
        register_function(search, caller=writer, executor=critic, description="Search.")
    chat = GroupChat([writer, critic], messages=[], max_round=12, speaker_selection_method="round_robin")
    return critic, GroupChatManager(chat, is_termination_msg=is_termination_msg, silent=True)


async def blocking_chat(server, predicate):
    writer, critic = members(server)
    run_recipe("ag2", writer=writer, critic=critic, should_stop=predicate)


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


@pytest.mark.parametrize("max_turns", [None, 9])
@pytest.mark.parametrize("limit", [4, 5])
def test_a_chat_of_two_stops(max_turns, limit):
    with Server("More.") as server:
        writer, critic = members(server, is_termination_msg=sw.as_predicate(sw.MaxMessageTermination(limit)))
        critic.initiate_chat(writer, message="Write.", max_turns=max_turns, silent=True)
    assert server.calls == limit - 1
