from collections.abc import Sequence

from .. import _validate
from ..base import StopRecord
from ..messages import Message
from ._metered import Metered


class TokenUsageTermination(Metered, module=__package__):
    """Stop when the tokens that messages report reach a limit."""

    _total_token_count = 0
    _prompt_token_count = 0
    _completion_token_count = 0

    def __init__(
        self,
        max_total_token: int | None = None,
        max_prompt_token: int | None = None,
        max_completion_token: int | None = None,
    ) -> None:
        if max_total_token is None and max_prompt_token is None and max_completion_token is None:
            raise ValueError(
                "At least one of max_total_token, max_prompt_token, or max_completion_token must be provided"
            )
        self._max_total_token = _validate.optional_limit("max_total_token", max_total_token)
        self._max_prompt_token = _validate.optional_limit("max_prompt_token", max_prompt_token)
        self._max_completion_token = _validate.optional_limit("max_completion_token", max_completion_token)

    def _rule(self, messages: Sequence[Message]) -> StopRecord | None:
        for message in messages:
            usage = message.models_usage
            if usage is not None:
                total = usage.prompt_tokens + usage.completion_tokens
                if not total:
                    self._warn_of_no_usage(message)
                self._prompt_token_count += usage.prompt_tokens
                self._completion_token_count += usage.completion_tokens
                self._total_token_count += total
        reached = self._limit_reached()
        if reached is None:
            return None
        reason = (
            f"Token usage limit reached, total token count: {self._total_token_count}, "
            f"prompt token count: {self._prompt_token_count}, completion token count: {self._completion_token_count}."
        )
        return self._stop(reason, limit=reached[1], observed=reached[2], argument=reached[0])

    def _limit_reached(self) -> tuple[str, int, int] | None:
        if self._max_total_token is not None and self._total_token_count >= self._max_total_token:
            return "max_total_token", self._max_total_token, self._total_token_count
        if self._max_prompt_token is not None and self._prompt_token_count >= self._max_prompt_token:
            return "max_prompt_token", self._max_prompt_token, self._prompt_token_count
        if self._max_completion_token is not None and self._completion_token_count >= self._max_completion_token:
            return "max_completion_token", self._max_completion_token, self._completion_token_count
        return None

    def _reached(self) -> bool:
        return self._limit_reached() is not None

    def _clear(self) -> None:
        self._total_token_count = self._prompt_token_count = self._completion_token_count = 0
