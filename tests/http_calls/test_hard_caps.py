"""`hard=True` over plain SDK code. The server bills by what it is sent, and its bill is the truth."""

import asyncio
import contextlib
import contextvars
import re
import threading

import pytest

import stopwhen as sw
from support import eventually, needs
from support.sdks import EVERY_WAY, REQUIRED, connected
from support.server import Rejection, Server, call, essay, limit_of, setting
from support.shared_budgets import SharesAHardBudget

pytestmark = needs(*REQUIRED, "genai_prices")
UNSIGNED = [way for way in EVERY_WAY if way[0] != "anthropic on bedrock"]
PRICES = {"gpt-4o": (2, 10)}


def tokens(limit, **options):
    return sw.TokenUsageTermination(limit, hard=True, **options)


@contextlib.asynccontextmanager
async def capped(policy, server, name="chat", mode="async", **options):
    with server, contextlib.suppress(sw.Interrupted):
        async with connected(name, mode, server, **options) as sdk, sw.stop_when(policy) as sdk.handle:
            server.handle = sdk.handle
            yield sdk


async def chat(sdk, text="Hello", model="gpt-4o", **options):
    return await sdk.client.chat.completions.create(model=model, messages=[sdk.user(text)], **options)


@pytest.mark.parametrize(("name", "mode"), UNSIGNED)
async def test_a_long_reply_is_cut_short_and_kept(name, mode):
    server = Server.metered(essay(5000))
    async with capped(tokens(900), server, name, mode) as sdk:
        answer = await sdk.ask("Write.")
        await sdk.ask("More.")
    assert essay(5000).startswith(answer.text) and len(answer.text) == 4 * server.output_tokens
    assert server.calls == 1 and (200 if name == "anthropic" else 800) < server.tokens <= 900
    assert server.handle.last_stop.reason.endswith("The last reply was cut short to fit.")
    assert server.handle.usage.total_tokens == server.tokens


@pytest.mark.parametrize(("name", "mode"), EVERY_WAY)
@pytest.mark.parametrize("prompt", [essay(3000), "x" * 12000, "字" * 3000], ids=["words", "one word", "Chinese"])
async def test_a_prompt_that_does_not_fit_is_not_sent(name, mode, prompt):
    server = Server.metered("Fine")
    async with capped(tokens(2500), server, name, mode) as sdk:
        with pytest.raises(sw.Interrupted, match="would not fit, so it was not sent") as refusal:
            await sdk.ask(str(prompt))
    assert not server.requests and not refusal.value.started


@pytest.mark.parametrize(("name", "mode"), EVERY_WAY)
async def test_room_to_spare_changes_no_request(name, mode):
    bodies = []
    for hard in (False, True):
        server = Server.metered(call("search", query="a"), "Done")
        policy = sw.TokenUsageTermination(200_000, hard=hard) | sw.CostTermination(5, hard=hard)
        async with capped(policy, server, name, mode) as sdk:
            assert (await sdk.work("Go")).text == "Done"
        bodies.append([request.raw for request in server.requests])
    assert bodies[0] == bodies[1]


@pytest.mark.parametrize("name", ["chat", "responses", "anthropic", "gemini", "bedrock"])
@pytest.mark.parametrize("size", [1.5, 4, 7], ids="{} characters a token".format)
async def test_a_growing_conversation_stays_under_the_cap_and_uses_most_of_it(name, size):
    server = Server.metered(call("search", query="more"), size=size)
    async with capped(tokens(60_000), server, name, "sync") as sdk:
        await sdk.work("Go", lambda arguments: str(essay(40)) + str(server.calls), most=200)
    assert 54_000 < server.tokens <= 60_000


async def test_the_estimate_learns_a_dense_tokenizer_before_a_large_prompt():
    server = Server.metered("Fine", size=1.5)
    async with capped(tokens(6000), server) as sdk:
        await chat(sdk, "The quick brown fox jumps over it. " * 20)
        await chat(sdk, "A lazy dog sleeps under the tree. " * 280)
    assert server.calls == 1


async def test_a_history_that_the_provider_keeps_is_counted_if_its_response_was_seen():
    server = Server.metered(essay(1000))
    async with capped(tokens(2000), server, "responses") as sdk:
        first = await sdk.client.responses.create(model="gpt-4o", input="Write.")
        await sdk.client.responses.create(model="gpt-4o", input="More.", previous_response_id=first.id)
    assert server.calls == 1


@pytest.mark.parametrize("argument", ["max_prompt_token", "max_completion_token"])
async def test_input_and_output_have_caps_of_their_own(argument):
    server, policy = Server.metered(essay(70)), sw.TokenUsageTermination(**{argument: 500}, hard=True)
    async with capped(policy, server) as sdk:
        for _ in range(99):
            await chat(sdk)
    assert 400 < (server.input_tokens if "prompt" in argument else server.output_tokens) <= 500
    assert server.handle.last_stop[policy].details["argument"] == argument


@pytest.mark.parametrize("shared", [False, True])
async def test_dollars(shared):
    server = Server.metered(essay(300))
    policy = sw.CostTermination(0.01, prices=PRICES, hard=True)
    policy = sw.BudgetTermination(sw.Budget(max_usd=0.01), prices=PRICES, hard=True) if shared else policy
    async with capped(policy, server) as sdk:
        for _ in range(9):
            await chat(sdk)
    assert 9800 < 2 * server.input_tokens + 10 * server.output_tokens <= 10_000
    assert re.search(r"\$0\.00\d+.*\. The last reply was cut short", server.handle.last_stop.reason)


async def test_input_that_may_be_written_to_a_cache_is_reserved_at_that_rate():
    limits = []
    for mark in ({}, {"cache_control": {"type": "ephemeral"}}, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}):
        server = Server.metered("Fine")
        async with capped(sw.CostTermination(0.04, hard=True), server, "anthropic") as sdk:
            messages = [sdk.user([{"type": "text", "text": str(essay(1000)), **mark}])]
            await sdk.client.messages.create(model=sdk.model, messages=messages, max_tokens=4000)
        limits.append(limit_of(server.served[0]))
    assert limits[0] > limits[1] + 50 > limits[2] + 200


async def test_a_deployment_without_a_price_warns_and_is_priced_by_its_first_answer():
    server = Server.metered(essay(100), edit=lambda sent: {**sent, "model": "gpt-4o"})
    with pytest.warns(sw.StopwhenWarning, match="knows no price for 'prod'"):
        async with capped(sw.CostTermination(0.0025, hard=True), server) as sdk:
            for _ in range(9):
                await chat(sdk, model="prod")
    assert 0.0023 < server.handle.usage.usd <= 0.0025


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
async def test_the_users_limit_is_lowered_under_its_own_key_and_never_raised(key):
    server = Server.metered(essay(5000))
    async with capped(tokens(500), server) as sdk:
        assert (await chat(sdk, **{key: 300})).choices[0].finish_reason == "length"
        assert sdk.handle.last_stop is None
        await chat(sdk, **{key: 300})
    first, second = (request.body for request in server.served)
    assert first[key] == 300 > second[key] and first.keys() == second.keys() and server.tokens <= 500


async def test_several_choices_share_what_is_left():
    server = Server.metered(essay(5000))
    async with capped(tokens(1000), server) as sdk:
        await chat(sdk, n=4)
    assert 900 < server.tokens <= 1000


async def test_a_call_is_not_sent_with_less_than_the_apis_minimum():
    server = Server.metered("Fine")
    async with capped(sw.TokenUsageTermination(max_completion_token=15, hard=True), server, "responses") as sdk:
        await sdk.ask("Hello")
    assert not server.requests


@pytest.mark.parametrize(
    ("cap", "sent"), [(9000, (8000, 4000)), (5000, (5000, 4000)), (3000, (3000, 1500)), (1024, None)]
)
async def test_claudes_thinking_budget_stays_valid(cap, sent):
    server = Server.metered("Fine")
    async with capped(sw.TokenUsageTermination(max_completion_token=cap, hard=True), server, "anthropic") as sdk:
        options = {"max_tokens": 8000, "thinking": {"type": "enabled", "budget_tokens": 4000}}
        await sdk.client.messages.create(model=sdk.model, messages=[sdk.user("Hi")], **options)
    assert [(limit_of(one), setting(one.body, "budget_tokens")) for one in server.requests] == [sent] * bool(sent)


@pytest.mark.parametrize(("budget", "sent"), [(8000, 1500), (1000, 1000), (0, 0), (-1, -1)])
async def test_geminis_thinking_budget_leaves_room_for_an_answer(budget, sent):
    server = Server.metered("Fine")
    async with capped(sw.TokenUsageTermination(max_completion_token=3000, hard=True), server, "gemini") as sdk:
        config = {"thinking_config": {"thinking_budget": budget}}
        await sdk.client.aio.models.generate_content(model=sdk.model, contents="Hi", config=config)
    assert [(limit_of(one), setting(one.body, "thinkingBudget", "thinking_budget")) for one in server.served] == [
        (3000, sent)
    ]


@pytest.mark.parametrize(("name", "mode"), [way for way in UNSIGNED if way[0] != "anthropic"])
async def test_a_limit_above_the_models_maximum_costs_one_rejected_request(name, mode):
    server = Server.metered("Fine", maximum=2048)
    async with capped(tokens(9000), server, name, mode) as sdk:
        assert [(await sdk.ask("Hello")).text for _ in range(3)] == ["Fine"] * 3
    assert (len(server.requests), server.calls, server.handle.usage.estimated) == (4, 3, False)


async def test_a_server_that_rejects_one_key_gets_the_other():
    def old(request):
        return Rejection("Unrecognized argument: max_completion_tokens") if "max_completion" in request else essay(300)

    server = Server.metered(old)
    async with capped(tokens(500), server, mode="async stream") as sdk:
        await sdk.ask("Hello")
        await sdk.ask("Hello")
    assert len(server.requests) == 3 and 400 < server.tokens <= 500


async def test_a_server_that_takes_no_limit_still_answers_with_a_warning():
    server = Server.metered(lambda request: Rejection("max_tokens: extra input") if "max_" in request else "Fine")
    with pytest.warns(sw.StopwhenWarning, match="cannot lower the output limit of this server's calls"):
        async with capped(tokens(500), server) as sdk:
            assert [(await sdk.ask("Hello")).text for _ in range(2)] == ["Fine"] * 2
    assert len(server.requests) == 4


async def test_the_users_own_bad_request_keeps_its_error_and_teaches_nothing():
    import openai

    server = Server.metered(lambda request: Rejection("No such tool") if "Bad" in request else essay(900))
    async with capped(tokens(500), server) as sdk:
        with pytest.raises(openai.BadRequestError, match="No such tool"):
            await sdk.ask("Bad")
        await sdk.ask("Good")
    assert 400 < server.tokens <= 500


async def test_a_signed_request_is_sent_as_it_is_with_a_warning():
    server = Server.metered("Fine")
    with pytest.warns(sw.StopwhenWarning, match="a signed request"):
        async with capped(tokens(900), server, "anthropic on bedrock") as sdk:
            await sdk.ask("Hello")
    assert [limit_of(request) for request in server.served] == [1000]


async def test_botocore_signs_the_request_that_is_sent():
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    server = Server.metered("Fine")
    async with capped(tokens(900), server, "bedrock", "sync") as sdk:
        await sdk.ask("Hello")
    (sent,) = server.served
    names, signature = re.search(r"SignedHeaders=(\S+), Signature=(\w+)", sent.headers["authorization"]).groups()
    request = AWSRequest("POST", server.root + sent.path, {n: sent.headers[n] for n in names.split(";")}, sent.raw)
    request.context["timestamp"] = sent.headers["x-amz-date"]
    auth = SigV4Auth(Credentials("none", "sk-secret"), "bedrock", "us-east-1")
    assert auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request) == signature
    assert limit_of(sent) < 900


async def test_a_cap_under_and_limits_no_call_and_one_after_then_does_once_it_has_begun():
    for policy, limited in (
        (tokens(500) & sw.MaxMessageTermination(9), 0),
        (sw.MaxMessageTermination(1).then(tokens(500)), 1),
    ):
        server = Server.metered(essay(900))
        async with capped(policy, server) as sdk:
            await chat(sdk)
            await chat(sdk)
        assert [bool(limit_of(request)) for request in server.served] == [False, limited]


async def test_nested_blocks_take_the_tightest_cap_and_reserve_one_budget_once():
    server, budget = Server.metered(essay(5000)), sw.BudgetTermination(sw.Budget(1000), hard=True)
    async with capped(budget | tokens(3000), server) as sdk, sw.stop_when(budget | tokens(2000)):
        await chat(sdk)
    assert 900 < server.tokens <= 1000


async def test_parallel_calls_share_one_runs_cap():
    server, has_company = Server.metered(essay(300)), threading.Event()
    server.think = lambda: has_company.set() if server.most_at_once > 1 else has_company.wait(30)
    async with capped(tokens(3000), server) as sdk:
        await asyncio.gather(*(chat(sdk, max_tokens=400) for _ in range(30)), return_exceptions=True)
    assert 2800 < server.tokens <= 3000 and server.most_at_once > 1


@pytest.mark.slow_rows
@pytest.mark.parametrize("mode", ["async", "sync", "async stream"])
async def test_fifty_runs_use_most_of_a_shared_budget_and_no_more(mode):
    budget = sw.Budget(60_000)

    async def run(sdk):
        with contextlib.suppress(sw.Interrupted):
            async with sw.stop_when(sw.BudgetTermination(budget, hard=True)):
                while True:
                    await sdk.ask("Write.")

    with Server.metered(essay(400)) as server:
        async with connected("chat", mode, server) as sdk:
            await asyncio.gather(*(run(sdk) for _ in range(50)))
    assert 59_000 < server.tokens == (await budget.status()).tokens <= 60_000


async def test_runs_stay_concurrent_with_room_to_spare():
    budget, arrived = sw.Budget(21 * 16384), []

    async def run(sdk):
        async with sw.stop_when(sw.BudgetTermination(budget, hard=True)):
            await sdk.ask("Hello", lambda chunks: arrived.append(1) or True)

    with Server.metered("Fine") as server:
        barrier = threading.Barrier(20)
        server.think = lambda: barrier.wait(60)
        async with connected("chat", "async stream", server) as sdk:
            await asyncio.gather(*(run(sdk) for _ in range(20)))
    assert len(arrived) == 20


async def test_a_deadline_ends_the_wait_for_another_runs_reservation():
    policy = sw.BudgetTermination(sw.Budget(1000), hard=True)

    def wait_in_a_thread(sdk):
        with pytest.raises(sw.Interrupted, match="Timeout"), sw.stop_when(policy | sw.TimeoutTermination(0.05)):
            sdk.ask_sync("Hello")

    with Server.metered("Fine") as server:
        async with connected("chat", "sync stream", server) as sdk:
            with sw.stop_when(policy):
                stream, context = sdk.send([sdk.user("Hello")]), contextvars.Context()
                await asyncio.to_thread(context.run, wait_in_a_thread, sdk)
                list(stream)
    assert server.calls == 1


async def test_a_call_does_not_wait_for_a_stream_that_its_own_caller_holds():
    server = Server.metered("Fine")
    async with capped(tokens(20_000), server, mode="sync stream") as sdk:
        for _ in sdk.send([sdk.user("Outer")]):
            assert server.calls > 1 or sdk.ask_sync("Inner").text == "Fine"
    assert server.calls == 2 and server.handle.last_stop is None


@pytest.mark.parametrize("ending", ["error", "closed", "dropped"])
async def test_a_call_that_ends_early_gives_its_room_back(ending):
    policy = sw.BudgetTermination(sw.Budget(2000), hard=True)
    with Server.metered(lambda request: 500 if "error" in request else "Fine") as server:
        async with connected("chat", "sync stream", server, max_retries=0) as sdk:
            with contextlib.suppress(Exception), sw.stop_when(policy):
                stream = sdk.send([sdk.user(ending)])
                stream.close() if ending == "closed" else stream.response.close()
            with sw.stop_when(policy):
                assert sdk.ask_sync("Hello").text == "Fine"


async def test_raising_the_cap_lets_a_resumed_run_go_on_under_it():
    server = Server.metered(essay(5000))
    async with capped(tokens(500), server) as sdk:
        await chat(sdk)
        saved = sdk.handle.save_state()
    again = Server.metered(essay(5000))
    with again:
        async with connected("chat", "async", again) as sdk:
            with pytest.raises(sw.Interrupted), sw.stop_when(tokens(500), resume=saved):
                await chat(sdk)
            with sw.stop_when(tokens(900), resume=saved):
                await chat(sdk)
    assert 800 < server.tokens + again.tokens <= 900


async def test_without_an_integration_a_broken_reply_warns():
    server = Server.metered(call("search", query=str(essay(900))))
    with pytest.warns(sw.StopwhenWarning, match="your framework may raise"):
        async with capped(tokens(500), server) as sdk:
            await chat(sdk)


@needs("langchain_openai", "langchain_google_genai", "langchain_aws")
def test_no_family_has_more_output_than_we_reserve_for_it():
    from importlib import import_module

    from stopwhen._http._models import _ASSUMED_MAXIMUM, Model

    listed = {
        name: profile.get("max_output_tokens") or 0
        for package in ("openai", "google_genai", "aws")
        for name, profile in import_module(f"langchain_{package}.data._profiles")._PROFILES.items()
        if Model(name).maximum < _ASSUMED_MAXIMUM
    }
    assert len(listed) > 10 and [name for name, most in listed.items() if most > Model(name).maximum] == []


@pytest.mark.parametrize(("limit", "cap"), [(1000, 3000), (None, 19_000)])
async def test_a_call_that_is_left_is_charged_all_that_the_provider_may_write(limit, cap):
    server, has_left = Server.metered(essay(limit or 16384)), threading.Event()
    server.think = lambda: has_left.wait(60)
    async with capped(sw.BudgetTermination(sw.Budget(cap), hard=True), server) as sdk:
        left = asyncio.ensure_future(chat(sdk, max_tokens=limit))
        await eventually(lambda: server.calls)
        left.cancel()
        await asyncio.wait([left])
        has_left.set()
        for _ in range(9):
            await chat(sdk, max_tokens=1000)
    assert cap - 200 < server.tokens <= cap


async def test_a_call_that_blocks_the_loop_does_not_wait_for_another_run_on_it():
    policy = sw.BudgetTermination(sw.Budget(3000), hard=True)

    async def other_run(sdk):
        async with sw.stop_when(policy):
            await chat(sdk, max_tokens=2000)

    with Server.metered("Fine", seconds=0.1) as server:
        async with connected("chat", "async", server) as sdk, connected("chat", "sync", server) as blocking:
            other = asyncio.ensure_future(other_run(sdk))
            await eventually(lambda: server.calls)
            with sw.stop_when(policy):
                assert blocking.ask_sync("Hello").text == "Fine"
            await other


async def test_a_limit_that_the_provider_finds_too_low_ends_the_run():
    server = Server.metered(
        Rejection("max_tokens or model output limit was reached. Try again with higher max_tokens.")
    )
    async with capped(tokens(120), server) as sdk:
        await chat(sdk)
    assert len(server.requests) == 1 and "within what was left" in server.handle.last_stop.reason


async def test_a_rejection_that_gives_no_cause_never_takes_the_limit_away():
    server = Server.metered(lambda request: Rejection("Invalid.") if limit_of(request) > 5000 else essay(16000))
    async with capped(tokens(15_000), server) as sdk:
        await chat(sdk)
    assert [limit_of(request) for request in server.served] == [4096]


class TestInOneProcess(SharesAHardBudget):
    @pytest.fixture
    def budget(self):
        return sw.Budget


@pytest.mark.parametrize(
    ("model", "options", "usd_per_output"),
    [("gpt-audio", {"modalities": ["text", "audio"]}, 64e-6), ("gpt-5", {"service_tier": "priority"}, 20e-6)],
)
async def test_it_reserves_at_the_rate_that_the_request_shows(model, options, usd_per_output):
    async with capped(sw.CostTermination(0.05, hard=True), server := Server.metered("Fine")) as sdk:
        await chat(sdk, model=model, **options)
    assert 0.045 < limit_of(server.served[0]) * usd_per_output < 0.05


async def test_it_warns_of_a_providers_own_tool_only_where_that_could_pass_it():
    async with capped(tokens(10**9), Server.metered("Fine")) as sdk:
        await chat(sdk, web_search_options={})
    with pytest.warns(sw.StopwhenWarning, match="cannot bound what a provider does by itself"):
        async with capped(tokens(50_000), Server.metered("Fine")) as sdk:
            await chat(sdk, web_search_options={})


@pytest.mark.parametrize(
    "part",
    [{"signature": "aB3/" * 10_000}, {"document_url": "data:application/pdf;base64," + "aB3/" * 50_000}],
    ids=["signature", "file"],
)
async def test_opaque_data_is_not_taken_for_text(part):
    async with capped(tokens(12_000), server := Server.metered("Fine", size=1000)) as sdk:
        await chat(sdk, [part])
    assert server.calls == 1
