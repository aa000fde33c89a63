"""Decide who pays for a call, so that each account is charged once for it."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from .._compat import Message, RequestUsage, inside_a_team
from .._context import Variable, new_variable
from ._account import Account, BudgetStatus, Unavailable
from ._calls import Call, UnclaimedCalls, call_behind, live_ledgers, serials
from ._pricing import Pricing
from ._usage import cleaned

#: The ledger of the innermost `stop_when` block.
enclosing: Variable[Ledger | None] = new_variable("stopwhen_ledger", default=None)


def _tokens(message: Message) -> int:
    usage = message.models_usage and cleaned(message.models_usage)
    return 0 if usage is None else usage.prompt_tokens + usage.completion_tokens


async def written(receipt: Awaitable[BudgetStatus]) -> None:
    """Await a charge to a remote account, which writes it."""
    with contextlib.suppress(Unavailable):  # the account keeps the charge, and says so
        await receipt


class BilledBatch(list[Message]):
    """A plain team's batch, with the usage events of the calls that its provider has billed since the last one."""

    def __init__(self, messages: Iterable[Message], bill: Sequence[Message] = ()) -> None:
        super().__init__(messages)
        self.bill = bill


def charged_in(messages: Sequence[Message]) -> Sequence[Message]:
    """Give the messages whose usage a limit on money counts."""
    return messages.bill if isinstance(messages, BilledBatch) else messages


class Payer:
    """An account, and the prices at which one condition charges it."""

    def __init__(self, account: Account, pricing: Pricing | None) -> None:
        self.account, self.pricing = account, pricing
        #: The account's answer to the latest charge, until someone reads it.
        self.receipt: BudgetStatus | Awaitable[BudgetStatus] | None = None

    def priced(self) -> Pricing:
        """Give the prices, which are the listed ones if a limit in dollars has been added later."""
        self.pricing = self.pricing or Pricing(None, None, None)
        return self.pricing

    def pay(self, messages: Sequence[Message]) -> None:
        """Charge the account for the calls on these messages, and keep its answer in `receipt`."""
        tokens, usd = sum(map(_tokens, messages)), Decimal(0)
        try:
            if self.pricing is not None or self.account._limits()[1] is not None:
                for message in messages:
                    usd += self._cost(message)
        finally:  # tokens that cannot be priced were spent all the same
            self.receipt = self.account._charge(tokens, usd)

    def pay_difference(self, charged: Message, final: Message) -> BudgetStatus | Awaitable[BudgetStatus]:
        """Charge what a call's `final` usage has over the estimate that was `charged`."""
        usd = Decimal(0)
        if self.pricing is not None:
            with contextlib.suppress(ValueError):  # its run has ended, so nobody is left to tell
                usd = max(usd, self.pricing.cost(final) - self.pricing.cost(charged))
        return self.account._charge(max(0, _tokens(final) - _tokens(charged)), usd)

    def _cost(self, message: Message) -> Decimal:
        try:
            return self.priced().cost(message)
        except ValueError:
            if self.account._limits()[1] is None:  # nothing depends on the price
                return Decimal(0)
            raise

    def read(self) -> BudgetStatus | Awaitable[BudgetStatus]:
        """Give the account's status after the latest charge. A remote account writes and reads in one round trip."""
        receipt, self.receipt = self.receipt, None
        return self.account._charge(0, Decimal(0)) if receipt is None else receipt


@dataclass(eq=False)
class Share:
    """A payer's place in a policy: whose calls it pays for, and whether it has begun to."""

    payer: Payer
    sources: frozenset[str] | None = None
    active: bool = True

    def takes_on(self, message: Message, paid: set[Hashable]) -> bool:
        """Say whether the share must pay for a call, and if so add its account to those that have `paid` for it."""
        account = self.payer.account._identity()
        if not self.active or account in paid or (self.sources is not None and message.source not in self.sources):
            return False
        paid.add(account)
        return True


class Ledger:
    """The calls of one run, or those in the messages that a policy is given directly."""

    def __init__(self, shares: Sequence[Share], *, of_a_run: bool = False) -> None:
        self.shares = shares
        self.is_running = of_a_run
        self.serial = next(serials)
        self.usage = RequestUsage(0, 0)
        self.unclaimed = UnclaimedCalls()
        if of_a_run:
            live_ledgers[self.serial] = self

    def close(self) -> None:
        self.is_running = False
        live_ledgers.pop(self.serial, None)

    def enter(self, message: Message, call: Call) -> None:
        """Count the usage on `message`, and charge each account that has not paid for the call."""
        assert message.models_usage is not None
        usage = cleaned(message.models_usage)
        call.counted_by.add(self.serial)
        self.usage.prompt_tokens += usage.prompt_tokens
        self.usage.completion_tokens += usage.completion_tokens
        self._charge([(message, call)])

    def enter_batch(self, messages: Sequence[Message]) -> None:
        """Charge the calls in a batch that a policy is given directly, as by a plain team."""
        billed = (message for message in charged_in(messages) if message.models_usage is not None)
        if calls := [(message, self._call_of(message)) for message in billed]:
            self._charge(calls)

    def _call_of(self, message: Message) -> Call:
        """Find the call whose usage a message carries.

        Outside any run or team, every message is a new call. Inside, another policy may have seen it first.
        """
        reported, in_team = call_behind(message), inside_a_team()
        call = reported or call_behind(message.models_usage)  # counted at its client, or in HTTP
        if call is None or self.serial in call.counted_by or not (call.is_in_a_live_run or (in_team and reported)):
            block = enclosing.get()
            seen = block.unclaimed.match(message.models_usage, self.serial, -1) if block and block.is_running else None
            call = seen or Call()
            call.reported_to.add(self.serial)
            if in_team:
                call.attach(message)
        call.counted_by.add(self.serial)
        return call

    def charge_difference(self, charged: Message, final: Message, paid: set[Hashable]) -> list[Awaitable[BudgetStatus]]:
        """Charge what an estimate left out, and give the writes that have yet to be awaited."""
        writes = [share.payer.pay_difference(charged, final) for share in self.shares if share.takes_on(final, paid)]
        return [write for write in writes if not isinstance(write, BudgetStatus)]

    def _charge(self, calls: Sequence[tuple[Message, Call]]) -> None:
        errors = []
        for share in self.shares:
            try:
                if owed := [message for message, call in calls if share.takes_on(message, call.paid)]:
                    share.payer.pay(owed)
            except Exception as error:  # one account's unknown price must not spare the others
                errors.append(error)
        if errors:
            raise errors[0]
