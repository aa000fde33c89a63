"""Count each model call once, though it is seen twice: at the client, and again on a message."""

from __future__ import annotations

from ..._compat import Message, RequestUsage
from ..._ledger._usage import cleaned
from ..._run._responses import usage_event


class Unreported:
    """The calls of one turn that were counted at the client, and that no message has reported yet."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, RequestUsage, str | None]] = []

    def add(self, source: str, usage: RequestUsage, model: str | None) -> None:
        self._calls.append((source, usage, model))

    def not_yet_counted(self, usage: RequestUsage) -> RequestUsage | None:
        """Take a message's usage, and give the part of it that came from clients that we could not find."""
        for index, (_, counted, _) in enumerate(self._calls):
            if counted is usage:
                del self._calls[index]
                return None
        if not self._calls:
            return cleaned(usage)
        # The agent copied or added up the usage of its calls.
        usage = cleaned(usage)
        prompt, completion = usage.prompt_tokens, usage.completion_tokens
        calls, self._calls = self._calls, []
        for source, reported, model in calls:
            counted = cleaned(reported)
            left = RequestUsage(max(0, counted.prompt_tokens - prompt), max(0, counted.completion_tokens - completion))
            prompt, completion = max(0, prompt - counted.prompt_tokens), max(0, completion - counted.completion_tokens)
            if left.prompt_tokens or left.completion_tokens:
                self.add(source, left, model)
        return RequestUsage(prompt, completion) if prompt or completion else None

    def as_events(self) -> list[Message]:
        return [usage_event(*call) for call in self._calls]
