"""Replay past runs against a policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .._compat import AnyCondition, Message
from .._ledger._pricing import Pricing
from .._ledger._totals import Totals, Usage
from .._policy._record import StopRecord
from .._run._bridge import inline
from .._validate import condition as checked
from .._validate import flag
from .._warn import warn
from ._files import Found, runs_in
from ._rehearsal import Rehearsal, calls_after, calls_before
from ._transcript import read


@dataclass(frozen=True)
class Replay:
    """Where a policy would have stopped a run. `index` is that of the last message kept, or None if it never stops."""

    stop: StopRecord | None
    index: int | None
    messages_saved: int
    tokens_saved: int
    #: None if a call that was saved has no known price.
    usd_saved: float | None = None
    #: How many messages the whole run has.
    messages: int = 0

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    @property
    def reason(self) -> str | None:
        return None if self.stop is None else self.stop.reason

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "stop": self.stop and self.stop.to_dict(), "stopped": self.stopped, "reason": self.reason}


def replay(policy: AnyCondition, messages: object, *, mid_turn: bool = True) -> Replay:
    """Run a copy of `policy` over one past run: a result, a list of messages, or their JSON (parsed, text or a file).

    Without `mid_turn`, it is asked only between replies, as in a plain AutoGen team.
    """
    with contextlib.closing(runs_in(messages)) as runs:  # type: ignore[type-var]
        first, second = next(runs), next(runs, None)
    if second is not None and not isinstance(first.run, Exception):
        raise ValueError(
            f"The {second.place} is a further whole run, and replay takes one. Use replay_all for several."
        )
    return replay_one(checked("policy", policy), first, mid_turn=flag("mid_turn", mid_turn))


def replay_all(policy: AnyCondition, runs: object, *, mid_turn: bool = True) -> Iterator[Replay]:
    """`replay` for each run of a list or a file. JSON Lines are read one run at a time."""
    checked("policy", policy)
    return (replay_one(policy, found, mid_turn=flag("mid_turn", mid_turn)) for found in runs_in(runs))


def replay_one(policy: AnyCondition, found: Found, *, mid_turn: bool, pricing: Pricing | None = None) -> Replay:
    if isinstance(found.run, Exception):
        raise found.run
    try:
        transcript = read(found.run)
    except (TypeError, ValueError) as error:
        raise (ValueError(f"{found.place}: {error}") if found.place else error) from None
    rehearsal = Rehearsal(policy, transcript)
    inline(rehearsal.play(mid_turn=mid_turn))
    messages, length = transcript.messages, transcript.length
    calls = [call for message in messages for call in (*calls_before(message), *calls_after(message))]
    if rehearsal.limits_spend and not calls and any(message.source != "user" for message in messages):
        warn("A run has no token usage on its messages, so limits on tokens, cost and budgets cannot stop it.")
    if rehearsal.last_stop is None:
        return Replay(None, None, 0, 0, 0.0, length)
    index = transcript.places[rehearsal.kept] if rehearsal.kept >= 0 else -1
    whole, made = (_total(part, pricing or rehearsal.pricing) for part in (calls, rehearsal.calls))
    tokens = whole.total_tokens - made.total_tokens
    usd = 0.0 if not tokens else None if whole.usd is None or made.usd is None else round(whole.usd - made.usd, 12)
    return Replay(rehearsal.last_stop, index, length - index - 1, tokens, usd, length)


def _total(calls: Sequence[Message], pricing: Pricing | None) -> Usage:
    return Totals(pricing).read(calls)
