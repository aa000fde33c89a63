"""Usage as LangChain and Pydantic AI report it. It is plain data here, so that a live run and a dump read alike."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._compat import RequestUsage
from ._listed import searches
from ._usage import detailed

_Json = Mapping[str, Any]


def langchains_usage(counts: _Json | None, about: _Json, blocks: Iterable[_Json]) -> RequestUsage | None:
    """Read a usage from a LangChain message's `usage_metadata`, `response_metadata` and content blocks."""
    if not counts:
        return None
    # With a service tier, OpenAI's keys start with its name.
    given = {re.sub("^(priority|flex)_", "", key): n for key, n in (counts.get("input_token_details") or {}).items()}
    written = [given.get(f"ephemeral_{life}_input_tokens") or 0 for life in ("5m", "1h")]
    units = {
        "cache_read_tokens": given.get("cache_read"),
        "cache_write_tokens": given.get("cache_creation") or sum(written),
        "cache_write_1h_tokens": written[1],
        "input_audio_tokens": given.get("audio"),
        "output_audio_tokens": (counts.get("output_token_details") or {}).get("audio"),
        "output_reasoning_tokens": (counts.get("output_token_details") or {}).get("reasoning"),
        **_searches_in(about, blocks),
    }
    totals = (counts.get(key) for key in ("input_tokens", "output_tokens", "total_tokens"))
    context = {"service_tier": about.get("service_tier")}
    return detailed(*totals, units=units, context=context, provider=about.get("model_provider"))


def _searches_in(about: _Json, blocks: Iterable[_Json]) -> Mapping[str, int]:
    if count := ((about.get("usage") or {}).get("server_tool_use") or {}).get("web_search_requests"):
        return {"web_searches": count}
    if queries := (about.get("grounding_metadata") or {}).get("web_search_queries"):
        return {"web_searches": len(set(queries))}
    return searches(
        (one["name"], one.get("args", {}).get("type")) for one in blocks if one["type"] == "server_tool_call"
    )


def pydantic_ais_usage(usage: _Json, response: _Json) -> RequestUsage:
    """Read a usage from the fields of a Pydantic AI response and of its usage, which has genai-prices' own names."""
    units = {unit: count for unit, count in usage.items() if isinstance(count, int | float)}
    units["web_searches"] = units.get("web_searches") or (usage.get("details") or {}).get("web_search_requests", 0)
    chosen = response.get("pricing_provider")
    return detailed(
        units.pop("input_tokens", 0),
        units.pop("output_tokens", 0),
        units=units,
        context=response.get("provider_details") or {},
        url=None if chosen else response.get("provider_url"),
        provider=chosen or response.get("provider_name"),
        is_provider_chosen=bool(chosen),
    )
