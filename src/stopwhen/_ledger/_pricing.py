"""From a message's usage to dollars, exactly."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

from .. import _validate
from .._compat import Message, RequestUsage
from .._warn import warn
from ._listed import MILLION, has_genai_prices, listed_price, spellings
from ._usage import Bill, bill_of, cleaned

_Price = Callable[[RequestUsage], Decimal]
_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")
_MAX_MODELS = 256
_NO_BILL = Bill()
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
        self._found: dict[tuple[str | None, ...], _Price | None] = {}
        if not self._own:
            _require_genai_prices()
        for name in [self.model, *(self.models or {}).values()]:
            if name is not None and self._find_price(None, name, _NO_BILL) is None:
                raise self._unknown(name)

    def cost(self, message: Message, *, is_strict: bool = False) -> Decimal:
        """Give a message's cost. Raises ValueError without a price, unless it is for a call that gives no reply."""
        usage = message.models_usage and cleaned(message.models_usage)
        if usage is None or not (usage.prompt_tokens or usage.completion_tokens):
            return Decimal(0)
        reported, bill = getattr(message, "metadata", {}).get("model"), bill_of(usage) or _NO_BILL
        configured = (self.models or {}).get(message.source, self.model)
        key = reported, configured, bill.requested, bill.named, bill.url, bill.provider
        if key not in self._found and len(self._found) >= _MAX_MODELS:
            self._found = {}
        price = self._found[key] = self._found.get(key) or self._find_price(reported, configured, bill)
        if price:
            return price(usage)
        if reported and bill.has_no_reply and not is_strict:  # lists lack many such models, which cost little
            warn(f"{self._unknown(reported)} Until then its calls count as free.")
            self._found[key] = lambda usage: Decimal(0)
            return Decimal(0)
        if reported:
            raise self._unknown(reported)
        raise ValueError(
            f"Cannot price the tokens of '{message.source}', because its message names no model. "
            f"Pass model=..., or models={{{message.source!r}: ...}}."
        )

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_found": {}}

    def _find_price(self, reported: str | None, configured: str | None, bill: Bill) -> _Price | None:
        names, provider = [name for name in (reported, bill.named) if name], bill.provider
        asked = [name for name in (*names, bill.requested) if name]
        if configured and _bare(configured) != configured.lower() and _bare(configured) in map(str.lower, asked):
            provider = None  # the user has named it
            names = [configured if name.lower() == _bare(configured) else name for name in names]
        for own, others in ((asked, names), ([configured] if configured else [],) * 2):
            listed = (listed_price(name, bill.url, provider) for name in others)
            if price := next(filter(None, itertools.chain(map(self._own_price, own), listed)), None):
                return price
        return None

    def _own_price(self, model: str) -> _Price | None:
        for _, name in spellings(model):
            if own := self._own.get(name) or self._own.get(_DATE_SUFFIX.sub("", name)):
                return functools.partial(_at_rates, [exact(rate) for rate in (*own, own[0], own[0])[:4]])
        return None

    def _unknown(self, model: str) -> ValueError:
        hint = "Check the name" if has_genai_prices() else "Install stopwhen's `cost` extra"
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
    """Without its provider. The colon in "llama3:8b" starts a tag, not a name."""
    return re.sub(r"^[a-z_-]+[:/](?=[a-z])(?!latest$)", "", model.lower())


def _require_genai_prices() -> None:
    if not has_genai_prices():
        raise ImportError(
            "Model prices come from genai-prices, which is not installed. Install stopwhen's `cost` extra "
            f"(or `pip install genai-prices`), or pass {_OWN_PRICE.format(model='my-model')}."
        )
