"""Hypothesis strategies: recipes for condition trees, and conversations."""

import functools
import operator

from hypothesis import strategies as st

from stopwhen import QuorumTermination
from stopwhen.messages import HandoffMessage, MultiModalMessage, StopMessage
from support import say, tool_use

NAMES = st.sampled_from(["user", "writer", "critic", "critic_2"])
WORDS = st.sampled_from(["APPROVE", "DONE", "完成"])
SOURCES = st.lists(NAMES, min_size=1, max_size=2)
TOKENS = st.none() | st.integers(0, 400)

LEAVES = {
    "MaxMessageTermination": st.tuples(st.integers(0, 8), st.booleans()),
    "TextMentionTermination": st.tuples(WORDS, st.none() | SOURCES),
    "TokenUsageTermination": st.tuples(TOKENS, TOKENS, TOKENS).filter(lambda limits: limits != (None,) * 3),
    "TimeoutTermination": st.tuples(st.sampled_from([0, 1e9, float("inf")])),
    "HandoffTermination": st.tuples(NAMES),
    "SourceMatchTermination": st.tuples(SOURCES),
    "ExternalTermination": st.just(()),
    "StopMessageTermination": st.just(()),
    "TextMessageTermination": st.tuples(st.none() | NAMES),
    "FunctionCallTermination": st.tuples(st.sampled_from(["search", "submit"])),
    "KeywordTermination": st.tuples(st.lists(WORDS, min_size=1, max_size=2)),
    "RegexTermination": st.tuples(st.sampled_from(["^more", "D.NE"]), st.none() | SOURCES),
    "LoopTermination": st.tuples(st.integers(2, 3)),
    "MaxToolCallTermination": st.tuples(st.integers(1, 3), st.none() | st.just("search")),
    "ToolErrorTermination": st.tuples(st.integers(1, 2)),
}
OPERATORS = {
    "|": lambda parts: functools.reduce(operator.or_, parts),
    "&": lambda parts: functools.reduce(operator.and_, parts),
}
COMBINATORS = OPERATORS | {
    "then": lambda parts: parts[0].then(parts[1]),
    "times": lambda parts: parts[0].times(len(parts)),
    "only_from": lambda parts: parts[0].only_from("critic", "writer"),
    "quorum": lambda parts: QuorumTermination(2, [part.times(1) for part in parts]),
}


def recipes(names, joins=OPERATORS):
    leaves = st.one_of(*(st.tuples(st.just(name), LEAVES[name]) for name in names))
    heads = st.sampled_from(list(joins))
    return st.recursive(leaves, lambda inner: st.tuples(heads, st.lists(inner, min_size=2, max_size=3)), max_leaves=8)


def build(recipe, make_leaf):
    head, rest = recipe
    return (
        COMBINATORS[head]([build(part, make_leaf) for part in rest]) if head in COMBINATORS else make_leaf(head, rest)
    )


def from_module(module):
    return lambda name, arguments: getattr(module, name)(*arguments)


_TEXTS = st.lists(WORDS | st.just("more"), max_size=2).map(" ".join)
_PARTS = st.one_of(
    st.builds(say, _TEXTS, NAMES, st.none() | st.tuples(st.integers(1, 90), st.integers(0, 90))).map(lambda m: [m]),
    st.tuples(_TEXTS, NAMES).map(lambda t: [StopMessage(content=t[0], source=t[1])]),
    st.tuples(_TEXTS, NAMES, NAMES).map(lambda t: [HandoffMessage(content=t[0], source=t[1], target=t[2])]),
    st.tuples(_TEXTS, NAMES).map(lambda t: [MultiModalMessage(content=["see", t[0]], source=t[1])]),
    st.builds(tool_use, st.sampled_from(["search", "submit"]), source=NAMES, error=st.booleans()),
)
conversations = st.lists(st.lists(_PARTS, max_size=3).map(lambda parts: [m for p in parts for m in p]), max_size=8)


async def outcome(condition, conversation):
    """Drive a condition as a team does: (batch index, reason, source), "already" or None."""
    if condition.terminated:
        return "already"
    for index, batch in enumerate(conversation):
        stop = await condition(batch)
        assert condition.terminated == (stop is not None)
        if stop is not None:
            return index, stop.content, stop.source
    return None
