"""What is known of a model at an address, for hard caps."""

from __future__ import annotations

import functools
import re

from .._ledger._forecast import Forecast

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
        self.forecast = Forecast()
        known = (most for family, most in _MAXIMUMS.items() if re.search(rf"(?:^|[/.:]){family}", name.lower()))
        self.maximum = next(known, _ASSUMED_MAXIMUM)
        #: As its responses give it, since a deployment's name has no price.
        self.reported_name: str | None = None
        #: The keys for an output limit that its server has rejected.
        self.rejected_keys: set[tuple[str, ...]] = set()
        #: The tokens of each conversation that the provider keeps, by the id of its latest response.
        self.histories: dict[str, int] = {}

    def remember(self, response_id: str, tokens: int) -> None:
        self.histories[response_id] = tokens
        for oldest in list(self.histories)[:-_REMEMBERED_RESPONSES]:
            self.histories.pop(oldest, None)


@functools.lru_cache(maxsize=256)
def model_at(url: str, name: str) -> Model:
    return Model(name)
