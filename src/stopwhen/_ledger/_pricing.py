"""Turn a message's usage into dollars, exactly."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

from .. import _validate
from .._compat import Message, RequestUsage
from .._warn import warn
from ._listed import MILLION, Listed, edition, fees_in, has_genai_prices, listed_price, spellings
from ._usage import Bill, bill_of, billed, cleaned

_Price = Callable[[RequestUsage], Decimal]
_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")
_MAX_MODELS = 256
_NO_BILL = Bill()
_OWN_PRICE = "prices={{{model!r}: (input, output)}}, in USD per million tokens"
_NO_FEE = (
    "No price is known for the {fee} of the model {model}, so limits in dollars leave that fee out. "
    "Limit the calls as well, or add the fee to a budget with its charge(usd=...)."
)


def exact(amount: float | Decimal) -> Decimal:
    """Convert an amount to a Decimal, so that 0.1 is the tenth that was meant, and not the nearest binary fraction."""
    return amount if isinstance(amount, Decimal) else Decimal(repr(float(amount)))


def dollars(amount: float | Decimal) -> str:
    """Write an amount with two to six decimals, as in $1.50 or $0.000125."""
    whole, _, cents = f"{exact(amount):.6f}".partition(".")
    return f"${whole}.{cents.rstrip('0'):0<2}"


class Pricing:
    """Prices calls by a condition's arguments `model`, `models` and `prices`, and by genai-prices."""

    def __init__(
        self, model: str | None, models: Mapping[str, str] | None, prices: Mapping[str, Sequence[float]] | None
    ) -> None:
        self.model = None if model is None else _validate.text("model", model)
        self.models = _validate.optional_mapping("models", models, _validate.text, "{'writer': 'gpt-4o'}")
        self.prices = _validate.optional_mapping("prices", prices, _checked_price, "{'my-model': (2.5, 10)}")
        own = {name.lower(): price for name, price in (self.prices or {}).items()}
        # A call reports "gpt-4o" where the user may have written "openai:gpt-4o".
        self._own = {_bare(name): price for name, price in own.items()} | own
        self._found: dict[tuple[object, ...], _Price | None] = {}
        self._warnings: set[str] = set()
        if not self._own:
            _require_genai_prices()
        for name in [self.model, *(self.models or {}).values()]:
            if name is not None and self._find_price(None, name, _NO_BILL) is None:
                raise self._unknown(name)

    def cost(self, message: Message, *, is_strict: bool = False) -> Decimal:
        """Give a message's cost: by the user's own prices, or else as the provider reports it, or else as listed.

        Raises ValueError without a price. Unless it `is_strict`, a missing price of an embedding or a fee only warns.
        """
        usage = message.models_usage and cleaned(message.models_usage)
        if usage is None or not (usage.prompt_tokens or usage.completion_tokens):
            return Decimal(0)
        return self._cost(message.source, getattr(message, "metadata", {}).get("model"), usage, is_strict)

    def _cost(self, source: str, model: str | None, usage: RequestUsage, is_strict: bool) -> Decimal:
        bill = bill_of(usage) or _NO_BILL
        if (price := self.price_of(source, model, bill, is_strict=is_strict)) is None:
            return exact(bill.usd or 0)
        for fee in fees_in(bill.units):
            if not (is_strict or (isinstance(price, Listed) and price.has_price_for(fee))):
                self._warn_once(_NO_FEE.format(fee=fee.replace("_", " "), model=_validate.shown(model)))
        if not bill.steps:
            return price(usage)
        prompt = usage.prompt_tokens - sum(step.prompt_tokens for _, step in bill.steps)
        completion = usage.completion_tokens - sum(step.completion_tokens for _, step in bill.steps)
        rest = price(billed(prompt, completion, bill))
        return sum((self._cost(source, name, step, is_strict) for name, step in bill.steps), rest)

    def price_of(self, source: str, model: str | None, bill: Bill, *, is_strict: bool = False) -> _Price | None:
        """Find the price of a call, or give None if its bill needs none. Raises ValueError if there is no price."""
        configured = (self.models or {}).get(source, self.model)
        key = model, configured, bill.requested, bill.named, bill.url, bill.provider, edition()
        if key not in self._found and len(self._found) >= _MAX_MODELS:
            self._found = {}
        price = self._found[key] = self._found.get(key) or self._find_price(model, configured, bill)
        if bill.usd is not None and (price is None or isinstance(price, Listed)):
            return None
        if price:
            return price
        if model and bill.has_no_reply and not is_strict:  # lists lack many such models, which cost little
            self._warn_once(f"{self._unknown(model)} Until then its calls count as free.")
            return None
        if model:
            raise self._unknown(model)
        raise ValueError(
            f"Cannot price the tokens of '{source}', because its message names no model. "
            f"Pass model=..., or models={{{source!r}: ...}}."
        )

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _MAX_MODELS:
            self._warnings.add(text)
            warn(text)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_found": {}}

    def _find_price(self, reported: str | None, configured: str | None, bill: Bill) -> _Price | None:
        """Find a price for the call's own model, or else for the configured one. The user's prices come first."""
        names, provider = [name for name in (reported, bill.named) if name], bill.provider
        asked = [name for name in (*names, bill.requested) if name]
        if configured and _bare(configured) != configured.lower() and _bare(configured) in map(str.lower, asked):
            provider = None  # the user has named it
            names = [configured if name.lower() == _bare(configured) else name for name in names]
        for name in asked:
            if price := self._own_price(name):
                return price
        for name in names:
            if price := listed_price(name, bill.url, provider):
                return price
        return (self._own_price(configured) or listed_price(configured, bill.url, provider)) if configured else None

    def _own_price(self, model: str) -> _Price | None:
        for _, name in spellings(model):
            if own := self._own.get(name) or self._own.get(_DATE_SUFFIX.sub("", name)):
                return functools.partial(_at_rates, [exact(rate) for rate in (*own, own[0], own[0])[:4]])
        return None

    def _unknown(self, model: str) -> ValueError:
        update = "Check the name, get newer prices with `pip install -U genai-prices` or its UpdatePrices"
        hint = update if has_genai_prices() else "Install stopwhen's `cost` extra"
        return ValueError(
            f"No price is known for the model {_validate.shown(model)}. {hint}, "
            f"or pass {_OWN_PRICE.format(model=model[:100])}."
        )


def _checked_price(argument: str, price: Sequence[float]) -> tuple[float, ...]:
    if isinstance(price, str) or not isinstance(price, Sequence) or not 2 <= len(price) <= 4:
        raise TypeError(
            f"{argument} must be (input, output) in USD per million tokens, got {_validate.shown(price)}. "
            "The rates of cache reads and cache writes may follow."
        )
    if any(_validate.limit(argument, part) == float("inf") for part in price):
        raise ValueError(f"{argument} must be finite, got {_validate.shown(price)}. Pass USD per million tokens.")
    return tuple(price)


def _at_rates(rates: Sequence[Decimal], usage: RequestUsage) -> Decimal:
    per_input, per_output, per_read, per_write = rates
    units, prompt = (bill_of(usage) or _NO_BILL).units, usage.prompt_tokens
    read = min(prompt, units.get("cache_read_tokens", 0))
    written = min(prompt - read, units.get("cache_write_tokens", 0))
    cost = (prompt - read - written) * per_input + usage.completion_tokens * per_output
    return (cost + read * per_read + written * per_write if read or written else cost) / MILLION


@functools.lru_cache(maxsize=1024)
def _bare(model: str) -> str:
    """Give a model's name without its provider. The colon in "llama3:8b" starts a tag, not a name."""
    return re.sub(r"^[a-z_-]+[:/](?=[a-z])(?!latest$)", "", model.lower())


def _require_genai_prices() -> None:
    if not has_genai_prices():
        raise ImportError(
            "Model prices come from genai-prices, which is not installed. Install stopwhen's `cost` extra "
            f"(or `pip install genai-prices`), or pass {_OWN_PRICE.format(model='my-model')}."
        )
