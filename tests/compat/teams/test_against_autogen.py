import asyncio
import inspect
import itertools

import autogen_agentchat.base
import autogen_agentchat.messages
import pytest
from autogen_agentchat import conditions as theirs
from hypothesis import given
from hypothesis import strategies as st

import stopwhen
from stopwhen import conditions as ours
from stopwhen._compat import _standalone_messages
from support import first_stop, needs_autogen_07, say, tool_use
from support.custom import STYLES
from support.trees import LEAVES, build, conversations, from_module, outcome, recipes

SHARED = tuple(name for name in LEAVES if hasattr(theirs, name))


def has_and_chain(recipe, inside_and=False):
    head, rest = recipe
    if head not in "|&":
        return False
    return (head == "&" and (inside_and or len(rest) > 2)) or any(has_and_chain(part, head == "&") for part in rest)


def comparable(result, recipe):
    """A chain of `&` orders its reasons by firing, where AutoGen orders them by bracket."""
    if isinstance(result, tuple) and has_and_chain(recipe):
        return result[0], sorted(result[1].split(", ")), sorted(result[2].split(", "))
    return result


def as_installed(recipe):
    """Drop the arguments that the installed AutoGen does not have yet."""
    head, rest = recipe
    if head in "|&":
        return head, [as_installed(part) for part in rest]
    return head, rest[: len(inspect.signature(getattr(theirs, head)).parameters)]


def our_leaf(name, arguments):
    counts_events = name == "MaxMessageTermination" and len(arguments) == 1  # as AutoGen 0.4.5 always does
    return getattr(ours, name)(*arguments, *[True] * counts_events)


@given(recipes(SHARED).map(as_installed), conversations, st.lists(st.booleans(), min_size=1))
def test_random_trees_agree_with_autogen(recipe, conversation, picks):
    sides = itertools.cycle(picks)
    mixed = build(recipe, lambda *leaf: (our_leaf if next(sides) else from_module(theirs))(*leaf))
    expected = comparable(asyncio.run(outcome(build(recipe, from_module(theirs)), conversation)), recipe)
    for tree in (build(recipe, our_leaf), mixed):
        for _ in range(2):
            assert comparable(asyncio.run(outcome(tree, conversation)), recipe) == expected
            asyncio.run(tree.reset())


@pytest.mark.parametrize("name", theirs.__all__)
def test_arguments_have_autogens_names_order_and_defaults(name):
    expected = list(inspect.signature(getattr(theirs, name).__init__).parameters.values())
    actual = list(inspect.signature(getattr(ours, name).__init__).parameters.values())
    assert [p.name for p in actual[: len(expected)]] == [p.name for p in expected]
    assert all(a.default == e.default for a, e in zip(actual, expected, strict=False) if e.default is not e.empty)


def test_our_error_is_caught_as_autogens():
    assert issubclass(stopwhen.TerminatedException, autogen_agentchat.base.TerminatedException)


@pytest.mark.parametrize("style", STYLES)
async def test_autogens_composites_drive_every_style(style):
    policy = theirs.TextMentionTermination("end") & style()
    assert type(policy) is autogen_agentchat.base.AndTerminationCondition
    for _ in range(2):
        assert await first_stop(policy, "stop", "go", "end") == (2, "saw stop, Text 'end' mentioned")
        await policy.reset()


async def test_autogens_conditions_in_our_tree():
    shared, text = theirs.MaxMessageTermination(3), theirs.TextMentionTermination("x", sources=["a"])
    policy = ours.ExternalTermination() | (shared & text) | (shared & theirs.TokenUsageTermination(5))
    loaded = stopwhen.TerminationCondition.load_component(policy.dump_component())
    for tree in (policy.fresh(), loaded, policy):
        assert (await first_stop(tree, say("x", "b"), say("x", "b"), say("x", "b"), say("x", "a")))[0] == 3
    assert text in policy.last_stop and "message count: 3" in policy.last_stop.reason
    policy.reset()
    assert not shared.terminated


@needs_autogen_07
def test_stand_in_messages_have_autogens_json_and_text():
    real = autogen_agentchat.messages
    request, execution = tool_use()
    for message in (
        say(tokens=(1, 2), metadata={"a": "b"}),
        request,
        execution,
        real.ToolCallSummaryMessage(content="x", source="a", tool_calls=request.content, results=execution.content),
        real.HandoffMessage(content="x", source="a", target="b"),
        real.StopMessage(content="x", source="a"),
        real.MultiModalMessage(content=["x", "y"], source="a"),
        real.UserInputRequestedEvent(request_id="1", source="a"),
        real.ModelClientStreamingChunkEvent(content="x", source="a"),
    ):
        stand_in = getattr(_standalone_messages, message.type).load(message.dump())
        assert (stand_in.dump(), stand_in.to_text()) == (message.dump(), message.to_text())
