"""In a plain AutoGen team, limits on money count the provider's bill."""

import asyncio
import contextlib
import subprocess
import sys

import pytest

import stopwhen as sw
from support import AUTOGEN_07, needs, needs_autogen_07
from support.server import Reply, Server

if AUTOGEN_07:
    from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
    from autogen_agentchat.conditions import MaxMessageTermination as TheirLimit
    from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    from support.scripted import agent

pytestmark = [needs_autogen_07, needs("autogen_ext", "openai"), pytest.mark.filterwarnings("ignore:Resolved model")]
PRICES = {"gpt-4o": (1000, 1000)}  # $0.10 a call
LIMITS = {
    "cost": lambda usd: sw.CostTermination(usd, prices=PRICES),
    "budget": lambda usd: sw.BudgetTermination(sw.Budget(max_usd=usd), prices=PRICES),
    "in ours": lambda usd: sw.MaxMessageTermination(99) | sw.CostTermination(usd, prices=PRICES),
    "in AutoGen's": lambda usd: TheirLimit(99) | sw.CostTermination(usd, prices=PRICES),
}


@pytest.fixture
def server():
    with Server("a") as running:  # a selector takes that for a name
        yield running


@pytest.fixture
async def client(server):
    opened = OpenAIChatCompletionClient(model="gpt-4o", base_url=server.url, api_key="none", max_retries=0)
    yield opened
    await opened.close()


def pair(client, **options):
    return [AssistantAgent(name, client, **options) for name in "ab"]


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("streams", [False, True])
async def test_the_selectors_calls_and_streamed_replies_count_by_their_own_model(server, client, limit, streams):
    members, policy = pair(client, model_client_stream=streams), LIMITS[limit](0.55)
    team = SelectorGroupChat(members, client, termination_condition=policy, allow_repeated_speaker=True, max_turns=20)
    result = await team.run(task="go")
    assert server.calls == 6 and "$0.60" in result.stop_reason


async def test_an_inner_teams_hidden_calls_count_for_the_outer_team(server, client):
    mind = SocietyOfMindAgent("mind", RoundRobinGroupChat(pair(client), max_turns=2), client)
    result = await RoundRobinGroupChat([mind], termination_condition=LIMITS["cost"](0.25), max_turns=9).run(task="go")
    assert server.calls == 3 and "$0.30" in result.stop_reason


@pytest.mark.parametrize("wrap", [sw.supervise, lambda team: team], ids=["supervised", "plain"])
async def test_an_inner_teams_limit_counts_only_its_own_calls(client, wrap):
    cap = LIMITS["cost"](0.15)
    inner = RoundRobinGroupChat([AssistantAgent("x", client)], termination_condition=cap, name="inner")
    outer = RoundRobinGroupChat([*pair(client), inner], termination_condition=LIMITS["cost"](9), max_turns=3)
    assert [message.source for message in (await wrap(outer).run(task="go")).messages] == ["user", "a", "b", "x", "x"]


async def test_concurrent_teams_each_count_their_own_calls_and_a_shared_budget_all(server, client):
    budget = sw.Budget(10**6)
    policy = LIMITS["cost"](0.25) | sw.BudgetTermination(budget)
    async with sw.stop_when(sw.BudgetTermination(budget)):
        teams = [RoundRobinGroupChat(pair(client), termination_condition=policy) for _ in range(3)]
        results = await asyncio.gather(*(team.run(task="go") for team in teams))
    assert [len(result.messages) for result in results] == [4] * 3
    assert (await budget.status()).tokens == server.tokens == 900


async def test_only_from_takes_the_calls_of_that_agent(server, client):
    policy = LIMITS["cost"](0.15).only_from("b")
    await RoundRobinGroupChat(pair(client, model_client_stream=True), termination_condition=policy).run(task="go")
    assert server.calls == 4


async def test_a_model_that_is_not_behind_http_counts_by_its_messages():
    policy = sw.CostTermination(0.25, "gpt-4o", prices=PRICES)
    assert len((await RoundRobinGroupChat([agent("a")], termination_condition=policy).run(task="go")).messages) == 4


async def test_the_calls_before_an_error_are_charged(server, client):
    server.script, budget = (Reply("a"), 500), sw.Budget(10**6)
    team = SelectorGroupChat(
        pair(client), client, termination_condition=sw.BudgetTermination(budget), allow_repeated_speaker=True
    )
    with contextlib.suppress(RuntimeError):
        await team.run(task="go")
    assert (await budget.status()).tokens == server.tokens == 100


def test_the_conditions_that_autogen_has_too_load_no_meter():
    program = """
import asyncio, sys
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.teams import RoundRobinGroupChat
import stopwhen.conditions as c
policy = c.MaxMessageTermination(2) | c.TokenUsageTermination(9) | c.TimeoutTermination(9) | c.ExternalTermination()
asyncio.run(RoundRobinGroupChat([UserProxyAgent("a", input_func=str)], termination_condition=policy).run(task="go"))
sys.exit("stopwhen._http" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


async def test_a_reply_from_autogens_cache_is_free(server, client):
    from autogen_ext.models.cache import ChatCompletionCache

    cache, budget = ChatCompletionCache(client), sw.Budget(10**6)
    policy = sw.BudgetTermination(budget) | LIMITS["cost"](9)
    for _ in range(3):
        await RoundRobinGroupChat([AssistantAgent("a", cache)], termination_condition=policy, max_turns=1).run(
            task="go"
        )
    assert (await budget.status()).tokens == server.tokens == 100
