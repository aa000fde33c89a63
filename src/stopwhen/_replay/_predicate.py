"""A policy as a plain function of another library's messages, for that library's own slot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .. import _validate
from .._compat import AnyCondition, Message, autogen_name
from .._policy._composite import OrTerminationCondition
from .._policy._condition import TerminationCondition
from .._policy._plan import plan_of
from .._policy._record import StopRecord
from .._policy._styles import builtin_of
from .._policy._traits import traits_of
from .._policy._tree import conditions_in
from .._run._bridge import on_shared_loop
from . import _reading
from ._autogen import batches
from ._bookmark import Bookmark, is_from_user
from ._turns import Turns

_NOT_IN_A_HISTORY = {
    "TokenUsageTermination": "no usage",
    "HandoffTermination": "no handoffs",
    "StopMessageTermination": "no StopMessage",
}
_HIDE_TOOL_CALLS = {
    "agent_framework": "stopwhen.integrations.agent_framework.with_termination",
    "semantic_kernel": "`with stop_when(...)` around the chat",
}
_ON_TOOLS = {"MaxToolCallTermination", "FunctionCallTermination", "ToolErrorTermination"}


def as_predicate(policy: AnyCondition) -> Predicate:
    """Make a function that takes a chat's whole history, or its one new message, and says whether to stop.

    Raises ValueError for a condition that needs more than messages, such as a limit on spend.
    """
    return Predicate(policy)


class Predicate:
    """A predicate judges each message once. It resets after it fires, and when a history shows a new chat."""

    def __init__(self, policy: AnyCondition) -> None:
        for condition in conditions_in(_validate.condition("policy", policy)):
            if lack := _what_a_history_lacks(condition):
                raise ValueError(
                    f"as_predicate cannot serve {condition!r:.200}, because a chat's own slot shows {lack}. "
                    "Put that condition in `with stop_when(...)` around the chat, or use the framework's integration."
                )
        self._policy = policy if isinstance(policy, TerminationCondition) else OrTerminationCondition(policy)
        self._on_tools = [condition for condition in conditions_in(policy) if _name_of(condition) in _ON_TOOLS]
        #: The record of the latest chat's stop, or None if the policy has not stopped that.
        self.last_stop: StopRecord | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the chat so far. One message cannot show that a new chat has begun, as a history does."""
        self._bookmark, self._latest_message = Bookmark(), None
        self._begin_run()

    def _begin_run(self) -> None:
        self._copy, self._turns, self._has_fired = self._policy.fresh(), Turns(), False

    def __call__(self, said: Any) -> bool:
        is_history = not isinstance(said, Mapping) and hasattr(said, "__len__") and not isinstance(said, str)
        records = self._new_in(said) if is_history else [] if self._is_repeat(said) else [said]
        self._latest_message = None if is_history else said
        if self._has_fired:
            if not records:  # some libraries ask twice
                return True
            self._begin_run()
            # What came between the stop and the next task, such as a closing line, belongs to neither run.
            records = records[next((index for index, one in enumerate(records) if is_from_user(one)), 0) :]
        for record in records:
            self._refuse_unseen_tools(record)
            _reading.add(record, self._turns, "A message")
        self.last_stop = on_shared_loop(self._judge(self._turns.take_finished()))
        self._has_fired = self.last_stop is not None
        return self._has_fired

    def _is_repeat(self, message: Any) -> bool:
        """Say whether that message has just been judged. After a stop, AG2 asks again with its sender's copy."""
        latest = self._latest_message
        if self._has_fired and isinstance(message, Mapping) and isinstance(latest, Mapping):
            return all(message.get(key) == latest.get(key) for key in ("name", "content"))
        return message is latest

    def _new_in(self, history: Sequence[object]) -> list[object]:
        if (records := self._bookmark.advance(history)) is None:
            self.reset()
            records = self._bookmark.advance(history)
        return records or []

    def _refuse_unseen_tools(self, record: object) -> None:
        """Raise ValueError if a condition waits for tool calls, which some libraries keep out of a chat's history."""
        if self._on_tools and (library := type(record).__module__.partition(".")[0]) in _HIDE_TOOL_CALLS:
            raise ValueError(
                f"as_predicate cannot serve {self._on_tools[0]!r:.200} here, because the chats of {library} show no "
                f"tool calls. Put that condition in {_HIDE_TOOL_CALLS[library]}."
            )

    async def _judge(self, messages: list[Message]) -> StopRecord | None:
        if self._copy.terminated:  # as with a limit of 0
            plan = plan_of(self._copy)
            plan.start()
            return plan.stop_before_start()
        for batch in batches(messages) or [[]]:  # a deadline or a button needs no message
            if await self._copy([messages[index] for index in batch]):
                return self._copy.last_stop
        return None

    def __repr__(self) -> str:
        return f"as_predicate({self._policy!r})"


def _what_a_history_lacks(condition: AnyCondition) -> str | None:
    traits = traits_of(condition)
    if traits.limits_spend:
        return "no usage"
    if traits.watches_activity:
        return "nothing between two messages"
    if traits.note is not None or traits.grace is not None:
        return "no model call to add a note to"
    return _NOT_IN_A_HISTORY.get(_name_of(condition))


def _name_of(condition: AnyCondition) -> str:
    """Give the name of the built-in, ours or AutoGen's, that the condition is."""
    builtin = builtin_of(condition)
    return str(builtin.__name__) if builtin else autogen_name(type(condition)) or ""
