"""Work out a call's usage: from the provider's count, or else the framework's, or else an estimate."""

from __future__ import annotations

from typing import Any

from .._compat import Message, RequestUsage
from .._ledger._estimate import tokens_in_request, tokens_in_text
from .._ledger._usage import Bill, bill_of, cleaned, detailed
from .apis import Reading

_NO_BILL = Bill()


def usage_of(reading: Reading, url: str, report: Message | None = None, *, is_whole: bool = False) -> RequestUsage:
    """Give a call's usage. The framework's `report` may know the provider behind an address that we do not."""
    told = None if report is None else report.models_usage
    try:
        (prompt, completion), units, usd = reading.tokens(), reading.units(), reading.reported_cost()
    except (AttributeError, TypeError):  # usage of a shape that no provider documents
        prompt, completion, units, usd = None, None, {}, None
    if steps := [(step.model, usage_of(step, url)) for step in reading.further_steps()]:
        prompt = (prompt or 0) + sum(usage.prompt_tokens for _, usage in steps)
        completion = (completion or 0) + sum(usage.completion_tokens for _, usage in steps)
    is_counted = bool(prompt) and completion is not None and reading.is_finished
    if not is_counted and told is not None and is_whole and cleaned(told).prompt_tokens:
        if cleaned(told).completion_tokens:
            return cleaned(told)
        prompt = cleaned(told).prompt_tokens
    framework, requested = (told and bill_of(told)) or _NO_BILL, reading.request.get("model")
    details: dict[str, Any] = {
        "units": units,
        "context": {"service_tier": reading.tier, "speed": reading.usage.get("speed") if prompt else None},
        "url": None if framework.is_provider_chosen else url,
        "provider": framework.provider,
        "requested": requested if isinstance(requested, str) else None,
        "named": getattr(report, "metadata", {}).get("model"),
        "raw": reading.usage if prompt else None,
        "api": reading.name,
        "has_no_reply": not reading.is_reply,
        "usd": usd,
        "steps": steps,
    }
    if is_counted:
        return detailed(prompt, completion, **details)
    tools = (part for tool in reading.tools.values() for part in (tool.name, tool.arguments))
    seen = sum(tokens_in_text(str(part)) for part in (reading.text, reading.thought, reading.unshown, *tools))
    return detailed(prompt or tokens_in_request(reading.request), max(completion or 0, seen), estimated=True, **details)
