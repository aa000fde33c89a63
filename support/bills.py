"""Replies with every detail that bears on a price, and what genai-prices makes of their raw bodies."""

import copy
from types import SimpleNamespace
from typing import NamedTuple

import stopwhen as sw
from support.drivers import on_server
from support.server import Reply, Server, call, search

_AUDIO = [{"modality": "AUDIO", "tokenCount": 200}]
_CACHED = [{"modality": "TEXT", "tokenCount": 600}, {"modality": "AUDIO", "tokenCount": 0}]
_HOMES = {"chat": ("openai", "chat"), "responses": ("openai", "responses"), "anthropic": ("anthropic", "default")}
_HOMES |= {"gemini": ("google", "default"), "bedrock": ("aws", "default")}


class Bill(NamedTuple):
    api: str
    model: str
    #: What each detail adds to a body with 1000 tokens of input and 400 of output.
    details: dict
    #: Of one call, with all the details.
    tokens: tuple = (1000, 400)


def _usage(**fields):
    return {"usage": fields}


BILLS = {
    "chat": Bill("chat", "gpt-5", {
        "cache": _usage(prompt_tokens_details={"cached_tokens": 600}),
        "reasoning": _usage(completion_tokens_details={"reasoning_tokens": 300}),
        "tier": {"service_tier": "priority"},
    }),
    "chat audio": Bill("chat", "gpt-audio", {
        "audio": _usage(prompt_tokens_details={"audio_tokens": 200}, completion_tokens_details={"audio_tokens": 100}),
    }),
    "responses": Bill("responses", "gpt-5", {
        "cache": _usage(input_tokens_details={"cached_tokens": 600}),
        "reasoning": _usage(output_tokens_details={"reasoning_tokens": 300}),
        "tier": {"service_tier": "flex"},
        "search": {},
    }),
    "anthropic": Bill("anthropic", "claude-sonnet-4-6", {
        "cache": _usage(cache_read_input_tokens=600, cache_creation_input_tokens=300),
        "1h cache": _usage(cache_creation={"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200}),
        "search": _usage(server_tool_use={"web_search_requests": 1, "web_fetch_requests": 0}),
    }, (1900, 400)),
    "gemini": Bill("gemini", "gemini-2.5-flash-lite", {
        "cache": {"usageMetadata": {"cachedContentTokenCount": 600, "cacheTokensDetails": _CACHED}},
        "reasoning": {"usageMetadata": {"thoughtsTokenCount": 300, "totalTokenCount": 1700}},
        "audio": {"usageMetadata": {"promptTokensDetails": _AUDIO}},
        "search": {},
    }, (1000, 700)),
    "bedrock": Bill("bedrock", "us.anthropic.claude-sonnet-4-6", {
        "cache": _usage(cacheReadInputTokens=600, cacheWriteInputTokens=300, totalTokens=2300),
        "1h cache": _usage(cacheDetails=[{"ttl": "1h", "inputTokens": 200}, {"ttl": "5m", "inputTokens": 100}]),
    }, (1900, 400)),
}  # fmt: skip


def _merged(into, more):
    both = {key: _merged(into[key], more[key]) for key in more if isinstance(into.get(key), dict)}
    return {**into, **more, **both}


def _with_details(bill, sent, without=()):
    sent = copy.deepcopy(sent)
    body = next((sent[key] for key in ("response", "message", "metadata") if key in sent), sent)
    if bill.api == "gemini":
        if "finishReason" not in body["candidates"][0]:
            return sent
        body["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["news"]}
    for name, more in bill.details.items():
        has_usage = body.get("usage") or body.get("usageMetadata")
        if name not in without and (has_usage or (name == "tier" and "model" in body)):
            body.update(_merged(body, more))
    return sent


def _figures(bill, body, without):
    """A search that is not in the usage, and the tier, are for genai-prices' caller to pass."""
    import genai_prices

    provider, flavor = _HOMES[bill.api]
    units = vars(genai_prices.extract_usage(body, provider_id=provider, api_flavor=flavor).usage)
    units |= {"web_searches": 1} if "search" in bill.details.keys() - without else {}
    context = {"service_tier": body["service_tier"]} if "service_tier" in body else None
    price = genai_prices.calc_price(SimpleNamespace(**units), bill.model, provider_id=provider, price_context=context)
    return units["input_tokens"], units["output_tokens"], price.total_price


class Listener(sw.TerminationCondition):
    """Its copies share `heard`."""

    mid_turn = True

    def __init__(self):
        self.heard = heard = []
        self.hear = lambda messages: heard.extend(message for message in messages if message.models_usage)

    def check(self, messages):
        self.hear(messages)


async def charged_and_due(name, bill, mode, without=()):
    """(input, output, dollars) of a run of two calls: as it was charged, and as it is due `without` those details."""
    searches = [search()] * (bill.api in ("responses", "anthropic"))
    script = [Reply(*searches, block, usage=(1000, 400)) for block in (call("work"), "Done")]
    budget, listener, plain = sw.Budget(max_usd=100), Listener(), []

    def edit(sent):
        plain.append(sent)
        return _with_details(bill, sent)

    with Server(*script, edit=edit) as server:
        policy = sw.BudgetTermination(budget) | listener
        async with on_server(name, bill.api, mode, server, policy, model=bill.model) as agent:
            assert (await agent.run("Hello")).texts[-1] == "Done"
    assert server.calls == 2 and (server.served[0].is_streamed or not agent.streams)
    assert [type(event).__name__ for event in listener.heard] == ["ModelUsageEvent"] * 2
    assert _figures(bill, server.bodies[0], ())[:2] == bill.tokens
    status, usages = await budget.status(), [event.models_usage for event in listener.heard]
    charged = sum(usage.prompt_tokens for usage in usages), sum(usage.completion_tokens for usage in usages)
    assert status.tokens == sum(charged)
    body = _with_details(bill, plain[0], without) if without else server.bodies[0]
    return (*charged, status.usd), tuple(2 * figure for figure in _figures(bill, body, without))
