"""What a run must know of a condition besides its rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._ledger._ledger import Payer
from .._ledger._pricing import Pricing


@dataclass(frozen=True)
class Traits:
    """A condition's `traits` tell a run how to treat it. The defaults are those of an ordinary rule."""

    #: It is a deadline or a button: once it has fired, nothing starts and what is in flight is cancelled.
    cuts: bool = False
    #: It limits spend: it also counts the calls of runs inside its own, and stops those.
    limits_spend: bool = False
    #: It is a hard cap, which acts before the call that would pass it.
    is_hard: bool = False
    #: It talks to a server, through a client that belongs to one event loop.
    is_remote: bool = False
    #: Only a message can fire it, so it is given no empty batch in the middle of a turn.
    needs_messages: bool = False
    #: Its rule calls a function that the user gave it.
    calls_users_code: bool = False
    #: What it watches is not the run's, so a resumed run asks it anew.
    is_asked_anew: bool = False
    #: It would fire again straight after a reset.
    outlasts_reset: bool = False
    #: A run calls its `start_run()` first, and awaits its `end_run()` last.
    follows_runs: bool = False
    #: A run calls its `note_activity(waits)` for each sign of life that no message tells of.
    watches_activity: bool = False
    #: The prices at which it counts dollars.
    pricing: Pricing | None = None
    #: The shared account that it spends from.
    payer: Payer | None = None
    #: False for a nudge or a notification, and for what is made of those alone.
    can_stop: bool = True
    #: A nudge's text for the model.
    note: str | None = None
    #: A notification's function.
    callback: Callable[[Any], object] | None = None
    #: The seconds that a wrap-up's last call may take.
    grace: float | None = None
    #: How many of the latest messages a `confirmed_by` shows to its function.
    confirms_with: int | None = None


_ORDINARY = Traits()


def traits_of(condition: object) -> Traits:
    """Give the traits of any condition. AutoGen's have none, and a user's may mean something else by that name."""
    traits = getattr(condition, "traits", None)
    return traits if isinstance(traits, Traits) else _ORDINARY
