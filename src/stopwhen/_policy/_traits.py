"""What a run must know of a condition besides its rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._ledger._ledger import Payer
from .._ledger._pricing import Pricing


@dataclass(frozen=True)
class Traits:
    """A condition's `traits` tell a run how to treat it. The defaults are those of an ordinary rule.

    What a flag says of the condition:

    - `cuts`: it is a deadline or a button. Once it has fired, nothing starts and what is in flight is cancelled.
    - `limits_spend`: it also counts the calls of runs inside its own, and stops those.
    - `is_hard`: it is a hard cap, which acts before the call that would pass it.
    - `is_remote`: it talks to a server, through a client that belongs to one event loop.
    - `needs_messages`: only a message can fire it, so it is given no empty batch in the middle of a turn.
    - `calls_users_code`: its rule calls a function that the user gave it.
    - `is_asked_anew`: what it watches is not the run's, so a resumed run asks it anew.
    - `outlasts_reset`: it would fire again straight after a reset.
    - `follows_runs`: a run calls its `start_run()` first, and awaits its `end_run()` last.
    - `watches_activity`: a run calls its `note_activity(waits)` for each sign of life that no message tells of.

    The rest are set by the library's own limits on money, actions and composites:

    - `pricing`: the prices at which it counts dollars.
    - `payer`: the shared account that it spends from.
    - `can_stop`: false for a nudge or a notification, and for what is made of those alone.
    - `note`: a nudge's text for the model.
    - `callback`: a notification's function.
    - `grace`: the seconds that a wrap-up's last call may take.
    - `confirms_with`: how many of the latest messages a `confirmed_by` shows to its function.
    """

    cuts: bool = False
    limits_spend: bool = False
    is_hard: bool = False
    is_remote: bool = False
    needs_messages: bool = False
    calls_users_code: bool = False
    is_asked_anew: bool = False
    outlasts_reset: bool = False
    follows_runs: bool = False
    watches_activity: bool = False

    pricing: Pricing | None = None
    payer: Payer | None = None
    can_stop: bool = True
    note: str | None = None
    callback: Callable[[Any], object] | None = None
    grace: float | None = None
    confirms_with: int | None = None


_ORDINARY = Traits()


def traits_of(condition: object) -> Traits:
    """Give the traits of any condition. AutoGen's have none, and a user's may mean something else by that name."""
    traits = getattr(condition, "traits", None)
    return traits if isinstance(traits, Traits) else _ORDINARY
