"""A subclass may use any private name but the documented ones."""

import re
from pathlib import Path

import pytest

import stopwhen as sw
from stopwhen.testing import replay
from support import first_stop, say, tool_use
from support.custom import PlainCheck

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
DOCUMENTED = set(re.findall(r"`(_[a-z_]+)`", PAGE))
PRICED = {"model": "m", "prices": {"m": (10**6, 10**6)}}
BATCH = [*tool_use(error=True), say("stop", tokens=(60, 40))]
BUDGET = sw.Budget(200)
KINDS = {
    PlainCheck: {},
    sw.MaxMessageTermination: {"max_messages": 2},
    sw.TextMentionTermination: {"text": "stop"},
    sw.TokenUsageTermination: {"max_total_token": 200},
    sw.CostTermination: {"max_usd": 200, **PRICED},
    sw.BudgetTermination: {"budget": BUDGET, **PRICED},
    sw.TimeoutTermination: {"timeout_seconds": 0},
    sw.KeywordTermination: {"keywords": "stop"},
    sw.RegexTermination: {"pattern": "st.p"},
    sw.LoopTermination: {},
    sw.SourceMatchTermination: {"sources": "agent"},
    sw.TextMessageTermination: {},
    sw.FunctionCallTermination: {"function_name": "search"},
    sw.MaxToolCallTermination: {"max_calls": 2},
    sw.ToolErrorTermination: {"max_consecutive": 2},
    sw.FunctionalTermination: {"func": len},
    sw.QuorumTermination: {"needed": 1, "conditions": [sw.MaxMessageTermination(2)]},
    sw.ExternalTermination: {},
    sw.StopMessageTermination: {},
    sw.HandoffTermination: {"target": "user"},
}
EVERYDAY = """_judge _rule _clear _gauge _reached _latch _has_fired _already_fired _overridden _stop _state _check
_reset _arguments _parameters _builtin _account _charge _verdict _results _calls _pricing _compiled _node
_build _original"""


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
async def test_the_only_private_names_are_arguments_and_the_documented_ones(kind):
    condition = kind(**KINDS[kind]).fresh()
    await condition(BATCH)
    arguments = {f"_{name}" for name in kind.__init__.__code__.co_varnames} if kind is not PlainCheck else set()
    private = {name for name in dir(condition) if re.match(r"_(?!_|stopwhen|abc_|is_protocol|[A-Z]\w+__)", name)}
    assert private - arguments - DOCUMENTED == set()


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
async def test_a_subclass_keeps_its_own_helpers(kind):
    mine = type("Mine", (kind,), dict.fromkeys(EVERYDAY.split(), lambda self: "mine"))
    ours, theirs = kind(**KINDS[kind]).fresh(), mine(**KINDS[kind]).fresh()
    stops = []
    for condition in (ours, theirs):
        await BUDGET.clear()
        stops.append(await first_stop(condition, *[BATCH] * 6))
    assert stops[0] == stops[1]
    assert {getattr(theirs, name)() for name in EVERYDAY.split()} == {"mine"}
    if kind is not sw.TimeoutTermination:
        assert replay(theirs, BATCH * 6).index == replay(ours, BATCH * 6).index
