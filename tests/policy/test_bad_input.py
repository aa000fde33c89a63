"""What users really pass gets a short error that names the cause and its fix."""

import io
import json
from pathlib import Path

import pytest

import stopwhen as sw
from stopwhen.testing import replay
from support import say

load = sw.TerminationCondition.load_component
LIMIT = sw.MaxMessageTermination(1)
RUN = json.dumps({"messages": [{"type": "TextMessage", "source": "a", "content": "hi"}]})
HUGE = "x" * 10**6
TEAM = {
    "provider": "autogen_agentchat.teams.RoundRobinGroupChat",
    "component_type": "team",
    "config": {"api_key": "sk-secret", "participants": [], "termination_condition": {}},
}


def config(name, **arguments):
    return {"provider": f"stopwhen.conditions.{name}", "config": arguments}


CASES = {
    "a team's config": (lambda: load(TEAM), r"config of a team.*\['termination_condition'\]"),
    "a team's config as text": (lambda: load(json.dumps(TEAM)), "json.loads"),
    "an agent's config": (lambda: load({"provider": "a.B", "component_type": "agent", "config": {}}), "'agent'"),
    "a config as the policy": (lambda: sw.Run(TEAM), "got a config.*load_component"),
    "a list as the policy": (lambda: sw.Run([LIMIT, LIMIT]), r"Join conditions with `\|`"),
    "an open config file": (lambda: load(io.StringIO("{}")), r"json\.load\."),
    "a config's path": (lambda: load(Path("policy.json")), r"json\.load\."),
    "a misspelt class": (lambda: load(config("MaxMesageTermination")), "Did you mean 'MaxMessageTermination'"),
    "a class without its module": (
        lambda: load({"provider": "TimeoutTermination", "config": {}}),
        "Did you mean 'stopwhen.conditions.TimeoutTermination'",
    ),
    "no allow list": (lambda: load(config("ExternalTermination"), allow=None), "allow must be a list"),
    "a huge provider": (lambda: load(config(HUGE)), "Unknown provider"),
    "a huge key": (lambda: load(config("ExternalTermination", **{HUGE: 1})), "no config key"),
    "a huge value": (lambda: load(config("MaxMessageTermination", max_messages=HUGE)), "must be a number"),
    "a huge list": (lambda: sw.HandoffTermination([HUGE] * 1000), "target must be a string"),
    "a huge model": (lambda: sw.CostTermination(1, HUGE, prices={"m": (1, 1)}), "No price is known"),
    "400 digits": (lambda: sw.MaxMessageTermination(10**400), r"too large.*float\('inf'\)"),
    "5000 digits": (lambda: sw.TimeoutTermination(-(10**5000)), "timeout_seconds is too large"),
    "a huge count": (lambda: sw.MaxToolCallTermination(10**400), "max_calls is too large"),
    "a huge repeat": (lambda: sw.RegexTermination("a{99999999999}"), "pattern .* is not valid"),
    "a deep pattern": (lambda: sw.RegexTermination("(" * 5000), "nests too deeply"),
    "two runs": (lambda: replay(LIMIT, f"{RUN}\n{RUN}"), "whole run, and replay takes one"),
    "deep JSON": (lambda: replay(LIMIT, "[" * 100_000), "too deeply"),
    "a provider's messages": (lambda: replay(LIMIT, [{"role": "user"}]), r"messages\[0\] .* lacks 'content'"),
    "a misspelt type": (lambda: replay(LIMIT, [{"type": "TextMesage"}]), "Did you mean 'TextMessage'"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_short_and_names_the_cause(name):
    work, text = CASES[name]
    with pytest.raises((ValueError, TypeError), match=text) as caught:
        work()
    assert len(str(caught.value)) < 500 and "sk-secret" not in str(caught.value)


@pytest.mark.parametrize("file", [io.StringIO(RUN), io.BytesIO(RUN.encode("utf-8-sig"))], ids=["text", "binary"])
def test_replay_reads_an_open_file(file):
    assert replay(LIMIT, file).index == 0


@pytest.mark.parametrize("batch", ["text", say(), None, ["text"], [{"role": "user"}]], ids=range(5))
async def test_a_batch_that_is_no_list_of_messages(batch):
    with pytest.raises(TypeError, match=r"messages(\[0\])? must be"):
        await (sw.MaxMessageTermination(9) | sw.TextMentionTermination("x"))(batch)
    async with sw.Run(LIMIT) as run:
        with pytest.raises(TypeError, match=r"messages(\[0\])? must be"):
            await run.add_messages(batch)


@pytest.mark.parametrize(("reported", "counted"), [(None, 0), (-500, 0), (59.5, 60), (float("nan"), 0), ("60", 60)])
async def test_odd_usage_is_counted_in_whole_tokens_and_refunds_nothing(reported, counted):
    budget, prices = sw.Budget(10**6, 10**6), {"model": "m", "prices": {"m": (10**6, 10**6)}}
    policy = sw.TokenUsageTermination(10**6) | sw.CostTermination(10**6, **prices)
    policy |= sw.BudgetTermination(budget, **prices)
    assert await policy([say(tokens=(reported, 40))]) is None
    assert [child.used for child in policy.progress().children] == [counted + 40] * 3
    assert type((await budget.status()).tokens) is int


async def test_a_batch_may_be_an_iterator_and_must_hold_messages():
    assert await (sw.MaxMessageTermination(9) | sw.TextMentionTermination("x"))(iter([say("x")]))
    for batch in ("hello", ["hello"], [{"role": "user", "content": "hi"}]):
        with pytest.raises(TypeError, match="must be a"):
            await sw.MaxMessageTermination(1)(batch)
