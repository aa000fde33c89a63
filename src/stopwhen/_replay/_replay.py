"""Replay past runs against a policy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .._compat import AnyCondition, Message
from .._ledger._pricing import Pricing
from .._ledger._totals import Totals, Usage
from .._policy._copy import rehearsing
from .._policy._record import StopRecord
from .._run._bridge import inline
from .._validate import condition as checked
from .._validate import flag, shown
from .._warn import warn
from ._files import Found, runs_in
from ._rehearsal import Rehearsal, calls_after, calls_before
from ._transcript import Transcript, read


@dataclass(frozen=True)
class Replay:
    """Where a policy would have stopped a run. `index` is that of the last message kept, or None if it never stops."""

    stop: StopRecord | None
    index: int | None
    messages_saved: int
    tokens_saved: int
    #: None if a call that was saved has no known price. With `tokens_saved` 0, the record has no usage at all.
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
    _check(policy)
    with contextlib.closing(runs_in(messages)) as runs:  # type: ignore[type-var]
        first, second = next(runs), next(runs, None)
    if second is not None and not isinstance(first.run, Exception):
        raise ValueError(
            f"{second.place}: this is a further whole run, and replay takes one. Use replay_all for several."
        )
    return replay_one(policy, transcript_of(first), mid_turn=flag("mid_turn", mid_turn))


def replay_all(policy: AnyCondition, runs: object, *, mid_turn: bool = True) -> Iterator[Replay]:
    """`replay` for each run of a list, a file or several paths. JSON Lines are read one run at a time."""
    _check(policy)
    flag("mid_turn", mid_turn)
    return (replay_one(policy, transcript_of(found), mid_turn=mid_turn) for found in runs_in(runs))


def _check(policy: object) -> None:
    if isinstance(policy, str):
        raise TypeError(f"policy must be a termination condition, got {shown(policy)}. Read it with parse_policy(...).")
    checked("policy", policy)


def transcript_of(found: Found) -> Transcript:
    if isinstance(found.run, Exception):
        raise found.run
    try:
        return read(found.run)
    except (TypeError, ValueError) as error:
        raise (ValueError(f"{found.place}: {error}") if found.place else error) from None


def replay_one(policy: AnyCondition, record: Transcript, *, mid_turn: bool, pricing: Pricing | None = None) -> Replay:
    """Of a conversation, the first stop, and what all the stops save in their own runs."""
    stops = [stop for begin, run in record.runs() if (stop := _stop_in(policy, run, begin, mid_turn, pricing))]
    if not stops:
        return Replay(None, None, 0, 0, 0.0, record.length)
    first = stops[0]
    if record.follow_up is not None and first.index is not None and first.index >= record.follow_up:
        warn(
            "A stop comes after a user's message that follows an answer, and the record was replayed as one run. "
            "If that message began a new run, the stop may be false: replay each run by itself."
        )
    prices = [stop.usd_saved for stop in stops]
    usd = None if None in prices else round(sum(filter(None, prices), 0.0), 12)
    messages, tokens = sum(stop.messages_saved for stop in stops), sum(stop.tokens_saved for stop in stops)
    return Replay(first.stop, first.index, messages, tokens, usd, record.length)


def _stop_in(
    policy: AnyCondition, run: Transcript, begin: int, mid_turn: bool, pricing: Pricing | None
) -> Replay | None:
    rehearsal = Rehearsal(policy, run)
    with rehearsing.holding(True):
        inline(rehearsal.play(mid_turn=mid_turn))
    calls = [call for message in run.messages for call in (*calls_before(message), *calls_after(message))]
    replies = [place for message, place in zip(run.messages, run.places, strict=True) if message.source != "user"]
    if rehearsal.evaluator.limits_spend and not calls and replies:
        warn("A run has no token usage on its messages, so limits on tokens, cost and budgets cannot stop it.")
    if rehearsal.state.last_stop is None:
        return None
    index = run.places[rehearsal.kept] if rehearsal.kept >= 0 else begin - 1
    whole, made = (_total(part, pricing or rehearsal.pricing) for part in (calls, rehearsal.calls))
    tokens = whole.total_tokens - made.total_tokens
    usd = 0.0 if not tokens else None if whole.usd is None or made.usd is None else whole.usd - made.usd
    if not whole.total_tokens and replies and replies[-1] > index:
        usd = None
    return Replay(rehearsal.state.last_stop, index, max(0, run.length - index - 1), tokens, usd)


def _total(calls: Sequence[Message], pricing: Pricing | None) -> Usage:
    return Totals(pricing).read(calls)
