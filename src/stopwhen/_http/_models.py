"""Remember what the calls so far have shown of a model at an address."""

from __future__ import annotations

import functools
import re

from .._compat import RequestUsage
from .._ledger._forecast import Forecast
from .apis._reading import identity_of

#: The most output of a family. genai-prices does not list it.
_MAXIMUMS = {
    r"gpt-4o(?!-64k)": 16_384,
    r"gpt-4\.1": 32_768,
    r"gemini-[23]": 65_536,
    r"nova-(?:micro|lite|pro)-v1": 10_000,
}
_ASSUMED_MAXIMUM = 131_072
_REMEMBERED_RESPONSES = 1024


class Model:
    def __init__(self, name: str) -> None:
        self.forecast = Forecast(identity_of)
        known = (most for family, most in _MAXIMUMS.items() if re.search(rf"(?:^|[/.:]){family}", name.lower()))
        self.maximum = next(known, _ASSUMED_MAXIMUM)
        #: Whether it has answered as a model does. Until then, a request that is in doubt is never refused.
        self.has_answered = False
        #: The model's name in its responses, since a deployment's name has no price.
        self.reported_name: str | None = None
        #: Whether its server rejects a stream that asks for usage, and how often in a row it has failed on our edits.
        self.rejects_usage = False
        self.failures = 0
        #: Its latest call's usage, by which to tell beforehand that the next one would have no price.
        self.latest_usage: RequestUsage | None = None
        #: The keys for an output limit that its server has rejected.
        self.rejected_keys: set[tuple[str, ...]] = set()
        #: The tokens of each conversation that the provider keeps, by the id of its latest response.
        self.histories: dict[str, int] = {}

    def remember(self, response_id: str, tokens: int) -> None:
        self.histories[response_id] = tokens
        for oldest in list(self.histories)[:-_REMEMBERED_RESPONSES]:
            self.histories.pop(oldest, None)


def model_at(url: str, name: object) -> Model:
    """Give the one record of a model, whether it is asked for a stream or not."""
    return _model_at(url.replace(":streamG", ":g").removesuffix("-stream"), str(name))


@functools.lru_cache(maxsize=256)
def _model_at(url: str, name: str) -> Model:
    return Model(name)
