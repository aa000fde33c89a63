"""A call's tokens: the provider's count, or else the framework's, or else an estimate."""

from __future__ import annotations

from .._compat import RequestUsage
from .._ledger._estimate import tokens_in_request, tokens_in_text
from .._ledger._usage import Bill, billed, cleaned
from .apis import Reading


def usage_of(reading: Reading, url: str, told: RequestUsage | None = None, told_is_whole: bool = False) -> RequestUsage:
    try:
        prompt, completion = reading.tokens()
    except (AttributeError, TypeError):  # usage of a shape that no provider documents
        prompt = completion = None
    if prompt and completion is not None and reading.is_finished:
        return billed(prompt, completion, Bill())
    if told is not None and told_is_whole and (told := cleaned(told)).prompt_tokens:
        return billed(told.prompt_tokens, told.completion_tokens, None)
    parts = (reading.text, reading.thought, reading.unshown, *(tool.arguments for tool in reading.tools.values()))
    seen = sum(tokens_in_text(str(part)) for part in parts) + sum(
        tokens_in_text(t.name) for t in reading.tools.values()
    )
    return billed(prompt or tokens_in_request(reading.request), max(completion or 0, seen), Bill(estimated=True))
