"""Who pays for a call. Conditions only read what has been spent."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from .._compat import Message, RequestUsage, inside_a_team
from .._context import Variable, new_variable
from ._account import Account, BudgetStatus, Unavailable
from ._calls import Call, call_behind, serials
from ._pricing import Pricing
from ._usage import cleaned, is_estimated

#: That of the innermost `stop_when` block.
enclosing: Variable[Ledger | None] = new_variable("stopwhen_ledger", default=None)
_REMEMBERED_CALLS = 256


def _tokens(message: Message) -> int:
    usage = message.models_usage and cleaned(message.models_usage)
    return 0 if usage is None else usage.prompt_tokens + usage.completion_tokens


async def written(receipt: Awaitable[BudgetStatus]) -> None:
    with contextlib.suppress(Unavailable):  # the account keeps the charge, and says so
        await receipt


class Payer:
    """An account, and the prices at which one condition charges it."""

    def __init__(self, account: Account, pricing: Pricing | None) -> None:
        self.account, self.pricing = account, pricing
        #: The account's answer to the latest charge, until someone reads it.
        self.receipt: BudgetStatus | Awaitable[BudgetStatus] | None = None

    def priced(self) -> Pricing:
        """A limit in dollars may have been added later."""
        self.pricing = self.pricing or Pricing(None, None, None)
        return self.pricing

    def pay(self, messages: Sequence[Message]) -> None:
        tokens, usd = sum(map(_tokens, messages)), Decimal(0)
        try:
            if self.pricing is not None or self.account._limits()[1] is not None:
                for message in messages:
                    usd += self._cost(self.priced(), message)
        finally:  # tokens that cannot be priced were spent all the same
            self.receipt = self.account._charge(tokens, usd)

    def pay_difference(self, charged: Message, final: Message) -> BudgetStatus | Awaitable[BudgetStatus]:
        usd = Decimal(0)
        if self.pricing is not None:
            with contextlib.suppress(ValueError):  # its run has ended, so nobody is left to tell
                usd = max(usd, self.pricing.cost(final) - self.pricing.cost(charged))
        return self.account._charge(max(0, _tokens(final) - _tokens(charged)), usd)

    def _cost(self, pricing: Pricing, message: Message) -> Decimal:
        try:
            return pricing.cost(message)
        except ValueError:
            if self.account._limits()[1] is None:  # nothing depends on the price
                return Decimal(0)
            raise

    def read(self) -> BudgetStatus | Awaitable[BudgetStatus]:
        """A remote account writes and reads in one round trip."""
        receipt, self.receipt = self.receipt, None
        return self.account._charge(0, Decimal(0)) if receipt is None else receipt


@dataclass(eq=False)
class Share:
    """A payer's place in a policy: whose calls it pays for, and whether it has begun to."""

    payer: Payer
    sources: frozenset[str] | None = None
    active: bool = True


class Ledger:
    """The calls of one run, or those in the messages that a policy is given directly."""

    def __init__(self, shares: Sequence[Share], *, of_a_run: bool = False) -> None:
        self.shares = shares
        self.is_running = of_a_run
        self.serial = next(serials)
        self.usage = RequestUsage(0, 0)
        #: The latest calls that the wire has counted outside any driver's model call. A message may tell of them again.
        self.metered: deque[Call] = deque(maxlen=_REMEMBERED_CALLS)

    def metered_call(self, usage: RequestUsage | None, asker: Ledger, since: int) -> Call | None:
        """Only the figures can tell. Frameworks differ on cached input and on reasoning, so one of the two will do."""
        best, best_score, told = None, 0, cleaned(usage or RequestUsage(0, 0))
        for call in reversed(list(self.metered)):
            if call.serial > since and asker not in call.reported_to and (seen := call.usage) is not None:
                score = 2 * (seen.prompt_tokens == told.prompt_tokens)
                score += 2 * (seen.completion_tokens == told.completion_tokens)
                if score == 4:
                    return call
                score += is_estimated(seen) or not (told.prompt_tokens or told.completion_tokens)
                if score > best_score:
                    best, best_score = call, score
        return best

    def enter(self, message: Message, call: Call) -> None:
        """Count the usage on `message`, and charge each account that has not paid for the call."""
        assert message.models_usage is not None
        usage = cleaned(message.models_usage)
        call.counted_by.add(self)
        self.usage.prompt_tokens += usage.prompt_tokens
        self.usage.completion_tokens += usage.completion_tokens
        if self.shares:
            self._charge([(message, call)])

    def enter_batch(self, messages: Iterable[Message]) -> None:
        """Outside any run or team, every message is a new call. Inside, another policy may have seen it first."""
        in_team, calls = None, []
        for message in messages:
            if message.models_usage is not None:
                in_team = inside_a_team() if in_team is None else in_team
                reported = call_behind(message)
                call = reported or call_behind(message.models_usage)  # metered at its client
                in_run = call is not None and any(ledger.is_running for ledger in call.counted_by)
                if call is None or self in call.counted_by or not (in_run or (in_team and reported)):
                    block = enclosing.get()
                    call = (block and block.is_running and block.metered_call(message.models_usage, self, -1)) or Call()
                    call.reported_to.add(self)
                    if in_team:
                        call.attach(message)
                call.counted_by.add(self)
                calls.append((message, call))
        if calls:
            self._charge(calls)

    def charge_difference(self, charged: Message, final: Message, paid: set[Hashable]) -> list[Awaitable[BudgetStatus]]:
        """What an estimate left out. Gives the writes that have yet to be awaited."""
        writes = []
        for share in self.shares:
            account = share.payer.account._identity()
            if share.active and account not in paid and (share.sources is None or final.source in share.sources):
                paid.add(account)
                writes.append(share.payer.pay_difference(charged, final))
        return [write for write in writes if not isinstance(write, BudgetStatus)]

    def _charge(self, calls: Sequence[tuple[Message, Call]]) -> None:
        errors = []
        for share in self.shares:
            account, owed = share.payer.account._identity(), []
            for message, call in calls if share.active else ():
                if account not in call.paid and (share.sources is None or message.source in share.sources):
                    call.paid.add(account)
                    owed.append(message)
            try:
                if owed:
                    share.payer.pay(owed)
            except Exception as error:  # one account's unknown price must not spare the others
                errors.append(error)
        if errors:
            raise errors[0]
