"""Put the questions of `confirmed_by` to whoever answers them. A question is a node whose condition has fired."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from .._policy._node import Node
from .._policy._plan import Plan


class Confirmer:
    """Asks a run's questions one at a time, so that parallel branches wait for the same answer."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock = plan, asyncio.Lock()

    async def ask(self, question: Node) -> None:
        """Get the answer, if the question is still open. Idle limits leave out the wait, which may be for a person."""
        async with self._lock:
            if question not in self._plan.open_questions():
                return
            idle_limits = [leaf.condition for leaf in self._plan.active if leaf.traits.watches_activity]
            for limit in idle_limits:
                limit.note_activity(1)
            try:
                await self._plan.confirm(question)
            finally:
                for limit in idle_limits:
                    limit.note_activity(-1)


def is_about(question: Node, is_meant: Callable[[Node], bool]) -> bool:
    """Say whether a leaf of the kind that `is_meant` has fired inside the question."""
    if not question.children:
        return question.record is not None and is_meant(question)
    return any(is_about(child, is_meant) for child in question.children)


def is_about_spend(question: Node) -> bool:
    return is_about(question, lambda leaf: leaf.traits.limits_spend)
