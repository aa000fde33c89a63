"""A block counts what the provider bills: its own figure, every step and every fee, and nothing that was not sent."""

import asyncio
import contextlib
import dataclasses

import pytest

import stopwhen as sw
from support import eventually, needs
from support.sdks import connected
from support.server import Reply, Server, essay

pytestmark = needs("httpx", "openai", "genai_prices")
HELLO = [{"role": "user", "content": "Hello."}]
CHAT, GEMINI = "/v1/chat/completions", "/v1/models/gemini-3-flash-preview:generateContent"
CONTENTS = [{"parts": [{"text": "Hello."}]}]


def post(server, path, **body):
    import httpx

    return httpx.post(server.root + path, json=body, verify=False)


def usage_of(path, changes, policy=None, **request):
    """Give the usage of one call whose response has those changes."""
    with Server("Fine.", edit=lambda body: {**body, **changes}) as server:
        with sw.stop_when(policy or sw.CostTermination(100)) as handle:
            post(server, path, **request)
    return handle.usage


def chat(model, policy=None, **usage):
    counts = {"prompt_tokens": 100_000, "completion_tokens": 100, **usage}
    return usage_of(CHAT, {"usage": counts}, policy, model=model, messages=HELLO)


def listed(model, **counts):
    import genai_prices

    return float(genai_prices.calc_price(genai_prices.Usage(**counts), model).total_price)


@pytest.mark.parametrize("model", ["openai/gpt-4o-mini", "newlab/first-model"])
@pytest.mark.parametrize(
    ("usage", "usd"),
    [
        ({"cost": 0.5, "is_byok": False}, 0.5),
        ({"cost": 0, "is_byok": False}, 0),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}, 0.75),
        ({"cost": {"total_cost": 0.5}}, 0.5),
        ({"cost_in_usd_ticks": 5 * 10**9}, 0.5),
    ],
)
def test_a_reported_cost_wins_over_the_list(model, usage, usd):
    assert chat(model, **usage).usd == usd


def test_the_users_own_price_wins_over_both():
    assert chat("mine", sw.CostTermination(9, prices={"mine": (1, 0)}), cost=0.5).usd == 0.1


def test_cached_and_reasoning_tokens_are_given_and_a_gateways_cache_has_claudes_rates():
    details = {"prompt_tokens_details": {"cached_tokens": 60_000, "cache_write_tokens": 30_000}}
    usage = chat("claude-sonnet-4-5", **details, completion_tokens_details={"reasoning_tokens": 80})
    assert (usage.cached_tokens, usage.reasoning_tokens) == (60_000, 80)
    counts = {"cache_read_tokens": 60_000, "cache_write_tokens": 30_000}
    assert usage.usd == pytest.approx(listed("claude-sonnet-4-5", input_tokens=100_000, output_tokens=100, **counts))


@pytest.mark.parametrize(
    ("other", "own"), [("advisor_message", "message"), ("compaction", "message"), ("message", "fallback_message")]
)
def test_each_of_claudes_steps_has_its_own_models_price(other, own):
    first, second = {"input_tokens": 3000, "output_tokens": 1500}, {"input_tokens": 2000, "output_tokens": 100}
    steps = [{"type": other, "model": "claude-opus-4-6", **first}, {"type": own, **second}]
    request = {"model": "claude-haiku-4-5", "max_tokens": 99, "messages": HELLO}
    usage = usage_of("/v1/messages", {"usage": {**second, "iterations": steps}}, **request)
    assert (usage.calls, usage.input_tokens, usage.output_tokens) == (1, 5000, 1600)
    assert usage.usd == pytest.approx(listed("claude-opus-4-6", **first) + listed("claude-haiku-4-5", **second))


def test_geminis_searches_are_priced_where_they_show_only_as_parts():
    parts = [{"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["rain", "snow"]}}}, {"text": "No."}]
    usage = usage_of(GEMINI, {"candidates": [{"content": {"parts": parts}}]}, contents=CONTENTS)
    counts = {"input_tokens": 60, "output_tokens": 40, "web_searches": 2}
    assert usage.usd == pytest.approx(listed("gemini-3-flash-preview", **counts))


def test_enums_as_numbers_are_read_as_their_names():
    def usd(modality, traffic):
        counts = {"promptTokenCount": 900, "promptTokensDetails": [{"modality": modality, "tokenCount": 900}]}
        return usage_of(GEMINI, {"usageMetadata": {**counts, "trafficType": traffic}}, contents=CONTENTS).usd

    assert usd(4, 1) == usd("AUDIO", "ON_DEMAND") > usd(1, 1)


def test_a_fee_without_a_price_warns():
    with pytest.warns(sw.StopwhenWarning, match="No price is known for the generated images"):
        usage_of(
            "/v1/responses", {"output": [{"type": "image_generation_call", "id": "a"}]}, model="gpt-4o", input="Go"
        )


def test_reasoning_before_a_streams_error_is_charged():
    def edit(event):
        said = {"choices": [{"delta": {"reasoning": "Let me think. " * 50}}]}
        return {"error": {"message": "No."}} if event.get("usage") else said

    with Server("Fine.", edit=edit) as server, sw.stop_when(sw.TokenUsageTermination(10**6)) as handle:
        post(server, CHAT, model="m", messages=HELLO, stream=True)
    assert handle.usage.output_tokens > 150 and handle.usage.estimated


@pytest.mark.parametrize("hard", [False, True])
async def test_calls_that_are_cancelled_while_they_wait_for_a_connection_are_free(hard):
    import httpx

    with Server(Reply("Never", hang_after=0)) as server:
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=2), verify=False) as client:
            async with sw.stop_when(sw.TokenUsageTermination(10**6, hard=hard)) as handle:
                body = {"model": "m", "messages": HELLO, "max_tokens": 1000}
                tasks = [asyncio.ensure_future(client.post(server.root + CHAT, json=body)) for _ in range(20)]
                await eventually(lambda: server.calls == 2)
                for task in reversed(tasks):
                    task.cancel()
                await asyncio.wait(tasks)
    assert (handle.usage.calls, handle.usage.output_tokens) == (2, 2000 * hard)


def test_a_background_response_is_charged_what_it_reserved():
    with Server("", edit=lambda body: {**body, "status": "queued", "usage": None, "output": []}) as server:
        with pytest.raises(sw.Interrupted), sw.stop_when(sw.TokenUsageTermination(20_000, hard=True)):
            for _ in range(9):
                post(server, "/v1/responses", model="m", input="Go", background=True, max_output_tokens=8000)
    assert 19_000 < sum(request.body["max_output_tokens"] for request in server.served) < 20_000


async def test_a_model_without_a_price_is_paid_for_once_until_the_list_has_it():
    from genai_prices import Usage, calc_price, data_snapshot, types

    async def ask():
        async with sw.stop_when(sw.BudgetTermination(sw.Budget(max_usd=1))) as handle:
            await sdk.client.chat.completions.create(model="gpt-novel", messages=HELLO)
        return handle.usage.usd

    entry = types.ModelInfo(
        "gpt-novel", types.ClauseEquals("gpt-novel"), prices=calc_price(Usage(), "gpt-4o").model_price
    )
    providers = [
        dataclasses.replace(one, models=[*one.models, entry]) for one in data_snapshot.get_snapshot().providers
    ]
    with Server("Fine.") as server, contextlib.ExitStack() as undo:
        async with connected("chat", "async", server) as sdk:
            for _ in range(3):
                with pytest.raises(ValueError, match=r"No price is known.*UpdatePrices.*prices="):
                    await ask()
            assert server.calls == 1
            undo.callback(data_snapshot.set_custom_snapshot, None)
            data_snapshot.set_custom_snapshot(data_snapshot.DataSnapshot(providers, from_auto_update=True))
            assert await ask() == pytest.approx(listed("gpt-4o", input_tokens=60, output_tokens=40))


@pytest.mark.parametrize("model", ["openai/gpt-4o", "newlab/first-model"])
@pytest.mark.filterwarnings("ignore:.* knows no price for")
def test_a_hard_cap_reserves_at_the_rate_that_the_provider_has_charged(model):
    def with_cost(body):
        if usage := body.get("usage"):
            usage["cost"] = usage["prompt_tokens"] * 1e-5 + usage["completion_tokens"] * 4e-5
        return body

    with Server.metered(essay(2000), edit=with_cost) as server, contextlib.suppress(sw.Interrupted):
        with sw.stop_when(sw.CostTermination(0.2, hard=True)) as handle:
            while True:
                post(server, CHAT, model=model, messages=HELLO)
    assert 0.16 < handle.usage.usd <= 0.2
