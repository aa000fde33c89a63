"""What happens when a condition is awaited, read or reset from outside: by a plain AutoGen team, or by hand.

`supervise`, `stop_when` and the integrations do not come this way. They claim the policy and step its plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .. import _validate
from .._compat import BaseMessage, Message, StopMessage
from . import _plain_teams, _reset, _styles
from ._claim import already_in_run, forget_last_stops
from ._record import StopRecord, as_message
from ._reporting import as_a_part, report_direct_stop

_USE_A_PREDICATE = (
    "In another library's termination slot, pass stopwhen.as_predicate(policy). Elsewhere, use stopwhen.messages."
)
_USE_A_TEXT_MESSAGE = "Use stopwhen.messages.TextMessage(source=..., content=...)."


async def call(condition: Any, messages: Sequence[Message], from_override: bool = False) -> StopMessage | None:
    """Take the messages since the last call, and give a StopMessage if the run should stop.

    This is `TerminationCondition.__call__`: it asks the rule, and if that gives a reason, latches and logs the stop.
    """
    if "__call__" in condition._stopwhen_methods and not from_override:  # a subclass's `super().__call__()`
        return await _styles.call_inherited(condition, messages)
    state, team = condition._stopwhen, None
    if state.team_runs or not state.is_checked or type(messages) is not list:
        messages = _as_batch(messages)
        if (team := _plain_teams.run_of_this_team(condition)) is not None:
            condition, messages = team.policy, team.billed(messages)
        _prepare(condition)
        state = condition._stopwhen
    if state.resets:
        await _reset.finish(state.resets)
    if state.has_fired and _styles.is_terminated(condition):
        raise _styles.already_fired()
    try:
        answer = condition._stopwhen_rule(messages)
    except (AttributeError, TypeError):
        require_messages(messages)  # a later list is checked only now, to keep a check fast
        raise
    if answer is None and team is None:
        return None
    record = _styles.as_verdict(condition, answer)
    if record is not None and not isinstance(record, StopRecord):
        with as_a_part():
            record = await record
    if record is not None:
        _styles.latch(condition, record)
        report_direct_stop(record)
    if team is not None:
        record = team.conclude(record)
    return None if record is None else as_message(record)


def _as_batch(messages: Sequence[Message]) -> Sequence[Message]:
    """Check the messages, and give them in a form that several conditions can read."""
    batch = list(messages) if isinstance(messages, Iterator) else messages
    require_messages(batch)
    return batch


def _prepare(condition: Any) -> None:
    """Begin the condition's run if this is its first check. Raises if another run is using it."""
    state = condition._stopwhen
    if state.in_run:
        if state.claim.asks(condition):
            raise already_in_run(condition)
    elif not state.is_checked:
        if _styles.has_stock_rule(condition) and _styles.is_terminated(condition):  # as with a limit of 0
            raise _styles.already_fired()
        state.is_checked = True
        if state.claim is None:
            forget_last_stops(condition)
        _plain_teams.warn_of_missing_features(condition)


async def call_for_reason(condition: Any, messages: Sequence[Message]) -> str | None:
    """Call the condition, and give the text of its StopMessage. This is `check`, as used from outside."""
    stop = await condition(messages)
    return None if stop is None else str(stop.content)


def is_terminated(condition: Any) -> bool:
    """Read `terminated` of the condition, or in a plain team of the object that judges that team's run."""
    team = _plain_teams.run_of_this_team(condition)
    return _styles.is_terminated(condition if team is None else team.policy)


def reset(condition: Any) -> _reset.Reset:
    """Reset the condition, or in a plain team the object that judges that team's run."""
    return _plain_teams.reset_for_this_team(condition) or _styles.reset_condition(condition)


def require_messages(messages: Any) -> None:
    """Raise TypeError, with the fix, unless `messages` is a list of messages."""
    if isinstance(messages, BaseMessage | str | dict) or not isinstance(messages, Iterable):
        fix = _USE_A_PREDICATE if _is_foreign_message(messages) else "Put it in [...]."
        raise TypeError(f"messages must be a list of messages, got {_validate.shown(messages)}. {fix}")
    for index, message in enumerate(messages):
        if not hasattr(message, "source"):
            fix = _USE_A_PREDICATE if _is_foreign_message(message) else _USE_A_TEXT_MESSAGE
            raise TypeError(f"messages[{index}] must be a message, got {_validate.shown(message)}. {fix}")


def _is_foreign_message(message: object) -> bool:
    """Say whether an object looks like another library's message."""
    return isinstance(message, dict) or (not isinstance(message, BaseMessage) and hasattr(message, "role"))
