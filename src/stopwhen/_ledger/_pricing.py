"""From a message's usage to dollars, exactly."""

import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from importlib.util import find_spec

from .. import _validate
from .._compat import Message
from ._usage import cleaned

_Price = Callable[[int, int], Decimal]
_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")
_MAX_MODELS = 256
_LONGEST_NAME = 256
_MILLION = Decimal(1_000_000)
_OWN_PRICE = "prices={{{model!r}: (input, output)}}, in USD per million tokens"


def exact(amount: float | Decimal) -> Decimal:
    """0.1 as the tenth that was meant, not the nearest binary fraction."""
    return amount if isinstance(amount, Decimal) else Decimal(repr(float(amount)))


def dollars(amount: float | Decimal) -> str:
    whole, _, cents = f"{exact(amount):.6f}".partition(".")
    return f"${whole}.{cents.rstrip('0'):0<2}"


class Pricing:
    def __init__(
        self, model: str | None, models: Mapping[str, str] | None, prices: Mapping[str, Sequence[float]] | None
    ) -> None:
        self.model = None if model is None else _validate.text("model", model)
        self.models = _validate.optional_mapping("models", models, _validate.text, "{'writer': 'gpt-4o'}")
        self.prices = _validate.optional_mapping("prices", prices, _checked_price, "{'my-model': (2.5, 10)}")
        own = {name.lower(): price for name, price in (self.prices or {}).items()}
        # A call reports "gpt-4o" where the user may have written "openai:gpt-4o".
        self._own = {_bare(name): price for name, price in own.items()} | own
        self._found: dict[str, _Price | None] = {}
        if not self._own:
            _require_genai_prices()
        for name in [self.model, *(self.models or {}).values()]:
            if name is not None and self._price_of(name) is None:
                raise self._unknown(name)

    def cost(self, message: Message) -> Decimal:
        usage = message.models_usage and cleaned(message.models_usage)
        if usage is None or not (usage.prompt_tokens or usage.completion_tokens):
            return Decimal(0)
        reported = getattr(message, "metadata", {}).get("model")
        configured = (self.models or {}).get(message.source, self.model)
        if reported and configured and _bare(configured) == reported.lower():
            reported = configured  # it also names the provider
        price = (reported and self._price_of(reported)) or (configured and self._price_of(configured))
        if price:
            return price(usage.prompt_tokens, usage.completion_tokens)
        if reported:
            raise self._unknown(reported)
        raise ValueError(
            f"Cannot price the tokens of '{message.source}', because its message names no model. "
            f"Pass model=..., or models={{{message.source!r}: ...}}."
        )

    def _price_of(self, model: str) -> _Price | None:
        try:
            return self._found[model]
        except KeyError:
            if len(self._found) >= _MAX_MODELS:
                self._found.clear()
            price = self._found[model] = self._find_price(model)
            return price

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_found": {}}

    def _find_price(self, model: str) -> _Price | None:
        for _, name in _spellings(model):
            own = self._own.get(name) or self._own.get(_DATE_SUFFIX.sub("", name))
            if own is not None:
                return functools.partial(_at_rates, exact(own[0]), exact(own[1]))
        return _listed_price(model)

    def _unknown(self, model: str) -> ValueError:
        hint = "Check the name" if _has_genai_prices() else "Install stopwhen's `cost` extra"
        return ValueError(
            f"No price is known for the model {_validate.shown(model)}. {hint}, "
            f"or pass {_OWN_PRICE.format(model=model[:100])}."
        )


def _checked_price(argument: str, price: Sequence[float]) -> tuple[float, float]:
    if isinstance(price, str) or not isinstance(price, Sequence) or len(price) != 2:
        raise TypeError(f"{argument} must be (input, output) in USD per million tokens, got {_validate.shown(price)}.")
    if any(_validate.limit(argument, part) == float("inf") for part in price):
        raise ValueError(f"{argument} must be finite, got {_validate.shown(price)}. Pass USD per million tokens.")
    return price[0], price[1]


def _at_rates(per_input: Decimal, per_output: Decimal, prompt: int, completion: int) -> Decimal:
    return (prompt * per_input + completion * per_output) / _MILLION


@functools.lru_cache(maxsize=1024)
def _bare(model: str) -> str:
    """Without its provider. The colon in "llama3:8b" starts a tag, not a name."""
    return re.sub(r"^[a-z_-]+[:/](?=[a-z])(?!latest$)", "", model.lower())


def _spellings(model: str) -> Iterator[tuple[str | None, str]]:
    """(provider, name) for "gpt-4o", "openai:gpt-4o", "openai/gpt-4o" and "openrouter/openai/gpt-4o"."""
    model = model.strip().lower()[:_LONGEST_NAME]
    yield None, model
    for separator in re.finditer("[:/]", model):
        yield model[: separator.start()], model[separator.end() :]


@functools.lru_cache(maxsize=1024)
def _listed_price(model: str) -> _Price | None:
    if not _has_genai_prices():
        return None
    import genai_prices

    def cost(provider: str | None, name: str, prompt: int, completion: int) -> Decimal:
        rates = flat_rates(provider, name, int(time.time() // 60))
        return looked_up(provider, name, prompt, completion) if rates is None else _at_rates(*rates, prompt, completion)

    def looked_up(provider: str | None, name: str, prompt: int, completion: int) -> Decimal:
        usage = genai_prices.Usage(input_tokens=prompt, output_tokens=completion)
        return genai_prices.calc_price(usage, name, provider_id=provider).total_price

    @functools.lru_cache(maxsize=1)
    def flat_rates(provider: str | None, name: str, minute: int) -> tuple[Decimal, Decimal] | None:
        """A lookup costs more than a Redis round trip. Without tiers or fees, one a minute follows price changes."""
        rates = looked_up(provider, name, 1, 0) * _MILLION, looked_up(provider, name, 0, 1) * _MILLION
        huge = 10**8
        return rates if looked_up(provider, name, huge, huge) == _at_rates(*rates, huge, huge) else None

    whole, *split = _spellings(model)
    # A named provider comes first, since one model costs different amounts at different hosts.
    for provider, name in [*split, whole, *((None, name) for _, name in split)]:
        try:
            if cost(provider, name, 1000, 1000) > 0:  # an entry without prices is no known price
                return functools.partial(cost, provider, name)
        except LookupError:
            continue
    return None


def _has_genai_prices() -> bool:
    return find_spec("genai_prices") is not None


def _require_genai_prices() -> None:
    if not _has_genai_prices():
        raise ImportError(
            "Model prices come from genai-prices, which is not installed. Install stopwhen's `cost` extra "
            f"(or `pip install genai-prices`), or pass {_OWN_PRICE.format(model='my-model')}."
        )
