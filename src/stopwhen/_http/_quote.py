"""Price a call before it is sent, at the most that it can cost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from decimal import Decimal

from .._ledger._pricing import Pricing
from .._ledger._usage import bill_of, billed, detailed
from .._run._responses import usage_event
from ._models import Model
from .apis import Reading

#: How many times the price of its input we take the output of a model with no listed price to cost.
_MOST_OUTPUT_TO_INPUT = 8


@dataclass
class Quote:
    """Prices one request for any amount of output."""

    pricing: Pricing
    reading: Reading
    model: Model
    url: str
    source: str
    input_tokens: int

    def most_cost(self, output: int) -> Decimal:
        """Price the call as listed, or like its model's latest call if the provider charged more for that.

        Raises ValueError if there is neither a listed price nor such a charge.
        """
        latest = self.model.latest_usage
        if latest is None or (bill := bill_of(latest)) is None or bill.usd is None:
            return self._listed_cost(output)
        name, tokens_in, tokens_out = self.model.reported_name, latest.prompt_tokens, latest.completion_tokens
        charged = self.pricing.cost(usage_event("", latest, name))
        try:
            unbilled = billed(tokens_in, tokens_out, replace(bill, usd=None))
            listed = self.pricing.cost(usage_event("", unbilled, name))
            return self._listed_cost(output) * (charged / listed if charged > listed > 0 else 1)
        except ValueError:  # one bill does not tell the two rates apart, so each is taken at its highest
            per_input = charged / max(1, tokens_in + tokens_out)
            per_output = charged * _MOST_OUTPUT_TO_INPUT / max(1, tokens_in + _MOST_OUTPUT_TO_INPUT * tokens_out)
            return per_input * self.input_tokens + per_output * output

    def _listed_cost(self, output: int) -> Decimal:
        """Price the call at the highest listed rate that its request allows."""
        kinds = {"text", *self.reading.output_kinds()} & {"text", "audio", "image"}
        return max(self._cost_as(kind, output) for kind in kinds)

    def _cost_as(self, kind: str, output: int) -> Decimal:
        reading = self.reading
        units = dict.fromkeys(reading.costliest_input_units(), self.input_tokens)
        if kind != "text":
            units[f"output_{kind}_tokens"] = output
        usage = detailed(
            self.input_tokens,
            output,
            units=units,
            context=reading.price_context(),
            url=self.url,
            requested=reading.model,
            has_no_reply=not reading.is_reply,
        )
        return self.pricing.cost(usage_event(self.source, usage, self.model.reported_name or reading.model))
