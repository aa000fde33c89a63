"""`parse_policy` reads what `repr` writes, and runs nothing else."""

import re
from datetime import timedelta, timezone
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stopwhen as sw
from support import needs

texts = st.text(min_size=1, max_size=8).filter(str.strip)
limits = st.integers(0, 10**12) | st.floats(0, allow_nan=False) | st.decimals(0, 100, places=3)
counts, flags, names = st.integers(2, 99), st.booleans(), st.none() | st.lists(texts, min_size=1, max_size=2)
prices = st.dictionaries(texts, st.tuples(st.integers(0, 9), st.floats(0, 9)), min_size=1, max_size=2)
budgets = st.builds(sw.Budget, st.integers(0, 99), period=st.sampled_from([None, "day", timedelta(hours=1)]))
leaves = st.one_of(
    st.builds(sw.MaxMessageTermination, limits, flags),
    st.builds(sw.TextMentionTermination, texts, names),
    st.builds(sw.TokenUsageTermination, limits, st.none() | limits, hard=flags),
    st.builds(sw.CostTermination, limits, prices=prices, hard=flags),
    st.builds(sw.BudgetTermination, budgets, hard=flags),
    *(st.builds(kind, limits) for kind in (sw.TimeoutTermination, sw.IdleTermination)),
    *(st.builds(kind, texts) for kind in (sw.HandoffTermination, sw.SourceMatchTermination, sw.TextMessageTermination)),
    *map(st.builds, (sw.ExternalTermination, sw.StopMessageTermination)),
    st.builds(sw.FunctionCallTermination, texts, successful_only=flags),
    st.builds(
        sw.KeywordTermination, st.sampled_from(["APPROVE", "it's done", "通过"]), sources=names, ignore_case=flags
    ),
    st.builds(sw.RegexTermination, texts.map(re.escape), names, flags=st.sampled_from([0, re.I, re.I | re.M])),
    st.builds(sw.LoopTermination, counts, ignore_tools=names),
    st.builds(sw.MaxToolCallTermination, counts, names, hard=flags),
    st.builds(sw.ToolErrorTermination, counts, error_pattern=st.none() | texts.map(re.escape)),
)
policies = st.recursive(
    leaves,
    lambda inner: st.one_of(
        *(st.builds(join, inner, inner) for join in (sw.OrTerminationCondition, sw.AndTerminationCondition)),
        st.builds(sw.TerminationCondition.then, inner, inner),
        st.builds(sw.TerminationCondition.times, inner, counts),
        st.builds(sw.TerminationCondition.only_from, inner, texts, texts),
        st.builds(sw.TerminationCondition.wrap_up, inner, st.none() | texts, grace=limits),
        st.builds(lambda a, b, text: a.nudge(text) | b, leaves, inner, texts),
        st.builds(lambda n, b, text: sw.LoopTermination(n).nudge(text, repeat=True) | b, counts, inner, texts),
        st.builds(lambda a, b: sw.QuorumTermination(2, [a.fresh(), b.fresh()]), inner, inner),
    ),
    max_leaves=6,
)


@given(policies)
def test_the_round_trip(policy):
    parsed = sw.parse_policy(repr(policy))
    assert repr(parsed) == repr(policy) and str(parsed.progress()) == str(policy.progress())
    if "Budget" not in repr(policy):
        assert parsed.dump_component() == policy.dump_component()


@pytest.mark.parametrize(
    "policy",
    [
        sw.BudgetTermination(sw.Budget(5, period="day", timezone=timezone(timedelta(hours=-2)))),
        sw.CostTermination(Decimal("0.1"), prices={"m": (1, 2)}),
        sw.OrTerminationCondition(*(sw.MaxMessageTermination(number) for number in range(300))),
    ],
    ids=["zone", "decimal", "a long chain"],
)
def test_rarer_forms(policy):
    assert repr(sw.parse_policy(repr(policy))) == repr(policy)


def test_text_as_a_settings_file_holds_it():
    text = "\ufeff  RegexTermination('\\d+')  # any number\r\n    | TimeoutTermination(float('inf'))\n\n"
    assert repr(sw.parse_policy(text)) == r"RegexTermination('\\d+') | TimeoutTermination(inf)"


def test_literals_that_only_look_like_mistakes():
    text = r"""RegexTermination(r'\bé\b') | RegexTermination('\\b\x08') | TokenUsageTermination(50_000,0,0.05)"""
    expected = sw.RegexTermination(r"\bé\b") | sw.RegexTermination("\\b\b") | sw.TokenUsageTermination(50_000, 0, 0.05)
    assert sw.parse_policy(text).dump_component() == expected.dump_component()


def test_a_field_of_a_settings_class():
    class Settings(pydantic.BaseModel, validate_default=True):
        policy: Annotated[
            sw.TerminationCondition, pydantic.PlainValidator(sw.parse_policy), pydantic.PlainSerializer(repr)
        ] = sw.MaxMessageTermination(3)

    given = sw.MaxMessageTermination(4)
    assert Settings(policy=given).policy is given
    assert Settings().model_dump_json() == '{"policy":"MaxMessageTermination(3)"}'
    assert repr(Settings.model_validate_json(Settings(policy=given).model_dump_json()).policy) == repr(given)
    for wrong in (3, None, sw.MaxMessageTermination):
        with pytest.raises(pydantic.ValidationError, match="must be a string or a condition"):
            Settings(policy=wrong)
        with pytest.raises(TypeError):
            sw.parse_policy(wrong)


@needs("autogen_agentchat")
def test_a_condition_of_autogens_becomes_one_of_ours():
    from autogen_agentchat.conditions import MaxMessageTermination

    policy = sw.parse_policy(theirs := MaxMessageTermination(3))
    assert isinstance(policy, sw.TerminationCondition) and list(policy._conditions) == [theirs]


class Mine(sw.TerminationCondition):
    def __init__(self, most):
        self.most = most

    def check(self, messages):
        return None


def test_allow():
    policy, daily = Mine(3).notify(print) | Mine(4), sw.Budget(5)
    assert repr(sw.parse_policy(repr(policy), allow=[Mine, print])) == repr(policy)
    assert sw.parse_policy("BudgetTermination(daily)", allow={"daily": daily})._budget is daily
    with pytest.raises(ValueError, match="unknown condition 'print'"):
        sw.parse_policy("print('Run')", allow=[print])
    with pytest.raises(TypeError, match=r"Write allow=\[MyCondition\]"):
        sw.parse_policy("Mine(1)", allow=Mine)


def test_redis_needs_a_client():
    redis = pytest.importorskip("redis.asyncio")
    from stopwhen.integrations.redis import loading_with

    text = "BudgetTermination(RedisBudget(..., 'a', max_total_token=5)) | RedisExternalTermination(..., 'b')"
    with loading_with(redis.Redis(unix_socket_path="unused")):
        assert repr(sw.parse_policy(text)) == text
    with pytest.raises(ValueError, match=r"column 19.*loading_with"):
        sw.parse_policy(text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (" \n", "is empty"),
        ("x" * 10**7, "has 10000000 characters"),
        ("(" * 4000 + ")" * 4000, "column .*: too many nested|too deeply"),
        ("LoopTermination()" + ".times(2)" * 900, "nests"),
        ("-" * 9000 + "1", "nests|literal"),
        ("LoopTermination() | TimoutTermination(5)", "column 21: .*Did you mean 'TimeoutTermination'"),
        ("LoopTermination()\n | Timeout(5)", "line 2, column 4: .*Did you mean 'TimeoutTermination'"),
        ("HandoffTermination('é').wrapup()", "column 25: .*Did you mean 'wrap_up'"),
        ("LoopTermination(repeat=3)", "Did you mean 'repeats'"),
        ("LoopTermination(1)", "column 1: repeats must be 2 or more"),
        ("LoopTermination", r"Write LoopTermination\(...\)"),
        ("KeywordTermination(APPROVE)", "column 20: unknown name 'APPROVE'. Put text in quotes"),
        ("LoopTermination() |", "column 20: it ends before it is complete"),
        ("LoopTermination(", "column"),
        ("LoopTermination() or LoopTermination()", "not with `or`"),
        ("LoopTermination(), LoopTermination()", "must be one condition"),
        ("LoopTermination()] + [1", "must be one condition"),
        ("LoopTermination() | 5", "column 21: a condition must stand here"),
        ("TokenUsageTermination(50,000)", "column 26: a number may not begin with 0.*50_000"),
        ("TokenUsageTermination(50,050)", "column 2.: a number may not begin with 0.*50_000"),
        ("HandoffTermination('é') |\nCostTermination(1,000.50)", "line 2, column 19: a number may not begin"),
        (r'RegexTermination("\bDONE\b")', r'column 18: .* backspace .* r"\\bDONE\\b"'),
        ('RegexTermination(r"\bDONE\b")', "column 18: .* backspace"),
        ("LoopTermination()  # a\n  TimeoutTermination(5)", r"line 2, column 3: .*Join conditions with `\|`"),
        ("(LoopTermination() LoopTermination()).times(2)", r"column 20: .*Join conditions with `\|`"),
        ("QuorumTermination(1, [LoopTermination() LoopTermination()])", "forgot a comma"),
        ("# nothing", "must be one condition"),
        ("Loop\0", "column"),
        ("HandoffTermination('\ud800')", "column"),
        ("__import__('os').getcwd()", "unknown method 'getcwd'"),
        ("LoopTermination().fresh()", "unknown method 'fresh'"),
        ("LoopTermination().__class__", "only conditions"),
        ("FunctionalTermination(lambda messages: True)", "only conditions"),
        ("MaxMessageTermination(9**9**9)", "only conditions"),
        ("HandoffTermination(f'{1}')", "only conditions"),
        ("LoopTermination(**{'repeats': 3})", "name each argument"),
        ("MaxMessageTermination(Decimal('x'))", "column 23"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_text(text, problem):
    with pytest.raises(ValueError, match=problem) as error:
        sw.parse_policy(text)
    assert len(str(error.value)) < 400


def test_an_or_of_one_parses_as_it_is_shown():
    shown = repr(sw.conditions.OrTermination([sw.MaxMessageTermination(2)]))
    assert repr(sw.parse_policy(shown)) == shown
