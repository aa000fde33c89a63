"""Evaluate a tree of conditions: every unfinished leaf sees every batch exactly once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

import anyio

from .._compat import Message, inside_a_team
from .._ledger._account import BudgetStatus
from .._ledger._ledger import Ledger, written
from .._warn import warn
from . import _reset
from ._fold import fold
from ._nodes import Action, Leaf, Node, Quorum, Then, WrapUp
from ._notifying import notify
from ._progress import Progress
from ._record import ALREADY_TERMINATED, Firing, StopRecord, Verdict, resolved

#: How the caller waits for users' asynchronous code: it may cut it, or run it in another thread.
Wait = Callable[[Coroutine[Any, Any, None]], Awaitable[None]]
_Waiting = list[tuple[Leaf, Awaitable[StopRecord | None]]]


def _directly(work: Coroutine[Any, Any, None]) -> Awaitable[None]:
    return work


class Plan:
    def __init__(self, nodes: list[Node]) -> None:
        #: Children before parents.
        self.nodes = nodes
        self.root = nodes[-1]
        self.leaves = [node for node in nodes if isinstance(node, Leaf)]
        self.actions = [node for node in nodes if isinstance(node, Action)]
        self.wrap_ups = [node for node in nodes if isinstance(node, WrapUp)]
        #: Whether it has something to tell a model, which takes a run.
        self.steers = bool(self.wrap_ups) or any(action.text is not None for action in self.actions)
        self._has_warned = False
        self._resettable = [node for node in nodes if not node.children or node.resetter]
        self._paying = [leaf for leaf in self.leaves if leaf.share is not None]
        self.shares = [leaf.share for leaf in self.leaves if leaf.share is not None]
        self._ledger = Ledger(self.shares) if self.shares else None
        #: The leaves that see the next batch. It changes only when one fires, which keeps a quiet check cheap.
        self.active: list[Leaf] = []
        self.started = False
        self._ready = False

    def is_terminated(self) -> bool:
        if not self.started:
            self._scan()
        return self.root.record is not None

    def progress(self) -> Progress:
        self.is_terminated()
        return fold(self.root, lambda node: node.children, _progress_of)

    def decisive(self, *, so_far: bool = False) -> list[Leaf]:
        """The leaves that would stop the run alone. `so_far` adds the second part of a `then` that has begun."""
        found = {self.root}
        for node in reversed(self.nodes):
            if node in found and isinstance(node, Quorum) and node.needed == 1:
                found.update(node.children)
            elif so_far and node in found and isinstance(node, Then) and node.children[0].record is not None:
                found.add(node.children[1])
        return [leaf for leaf in self.leaves if leaf in found]

    def wrap_up_over(self, leaf: Leaf) -> WrapUp | None:
        """The one that stands between the leaf and the root, unless another way leads there too."""
        over: dict[Node, WrapUp | None] = {self.root: None}
        for node in reversed(self.nodes):
            if node in over and not isinstance(node, Action):
                own = over[node] or (node if isinstance(node, WrapUp) else None)
                over.update((child, own and over.get(child, own)) for child in node.children)
        return over.get(leaf)

    def step_alone(self, messages: Sequence[Message]) -> Verdict:
        """A step outside any run, of a policy that has actions."""
        if self.steers and not self._has_warned and inside_a_team():
            self._has_warned = True
            warn(
                "wrap_up() and nudge() cannot reach the model in a plain team, so a wrap_up() is a plain stop and a "
                "nudge() does nothing. Use supervise(team)."
            )
        return self._notify_after(self.step(messages))

    async def _notify_after(self, verdict: Verdict) -> StopRecord | None:
        record = await resolved(verdict)
        for pending in notify(self.actions):
            await pending
        return record

    def stop_before_start(self) -> StopRecord:
        """The record for a root that was terminated before its first batch, as with a limit of 0."""
        reason = "The policy was terminated before the run began"
        spent = [Firing(leaf.condition, reason) for leaf in self.leaves if leaf.record is not None]
        return StopRecord(reason, "stopwhen", tuple(spent))

    def step(self, messages: Sequence[Message], wait: Wait = _directly) -> Verdict:
        if not self._ready:
            if any(node.state.resets for node in self._resettable):
                return self._step_after_resets(messages, wait)
            self.start()
        answers = None
        if self._ledger is not None:  # first, so that a condition's error cannot cost a charge
            self._ledger.enter_batch(messages)
            answers = self.unread_receipts(self.active) or None
        for leaf in self.active:
            try:
                verdict = leaf.judge(messages)
            except BaseException:
                self.abandon(answers or [])
                raise
            if verdict is not None:
                if answers is None:
                    answers = []
                answers.append((leaf, verdict))
        return self.root.record if answers is None else self.conclude(answers, wait)

    async def _step_after_resets(self, messages: Sequence[Message], wait: Wait) -> StopRecord | None:
        await self.finish_resets(wait)
        return await resolved(self.step(messages, wait))

    async def finish_resets(self, wait: Wait = _directly) -> None:
        if pending := [reset for node in self._resettable for reset in node.state.resets]:
            await wait(_reset.finish(pending))

    def resetting(self) -> list[Leaf]:
        """The leaves that a reset has yet to reach."""
        found: set[Node] = set()
        for node in reversed(self.nodes):
            if node in found or (node.state.resets and (node.resetter or not node.children)):
                found.update((node, *node.children))
        return [leaf for leaf in self.leaves if leaf in found]

    def unread_receipts(self, but: Sequence[Leaf] = ()) -> list[tuple[Leaf, Verdict]]:
        """A remote account is written to when its receipt is awaited, also if no condition asks it any more."""
        payers = ((leaf, leaf.share.payer) for leaf in self._paying if leaf.share is not None and leaf not in but)
        receipts = [(leaf, payer.read()) for leaf, payer in payers if payer.receipt is not None]
        return [(leaf, written(receipt)) for leaf, receipt in receipts if not isinstance(receipt, BudgetStatus)]

    def start(self) -> None:
        if not self.started:
            self._scan()
        self.started = self._ready = True

    def conclude(self, answers: Sequence[tuple[Leaf, Verdict]], wait: Wait = _directly) -> Verdict:
        """Take in what some leaves said about one batch. Those that must wait are awaited concurrently."""
        waiting: _Waiting = []
        for leaf, verdict in answers:
            if isinstance(verdict, StopRecord):
                leaf.fire(verdict)
            elif verdict is not None:
                waiting.append((leaf, verdict))
        if waiting:
            return self._conclude_later(waiting, wait)
        self._settle()
        return self.root.record

    def abandon(self, answers: Sequence[tuple[Leaf, Verdict]]) -> None:
        """A leaf raised: keep the firings so far, and drop the checks that have not begun."""
        for _, verdict in answers:
            if not isinstance(verdict, StopRecord):
                getattr(verdict, "close", lambda: None)()
        self.conclude([(leaf, verdict) for leaf, verdict in answers if isinstance(verdict, StopRecord)])

    async def _conclude_later(self, waiting: _Waiting, wait: Wait) -> StopRecord | None:
        try:
            await wait(_hear(*waiting[0]) if len(waiting) == 1 else _hear_all(waiting))
        finally:
            if any(leaf.record is not None for leaf in self.active) or not self._ready:
                self._settle()
        return self.root.record

    def reset(self, nodes: Iterable[Node] | None = None) -> list[_reset.Reset]:
        """Forget the run. `nodes` are those that are left to reset, if the caller has seen to the others."""
        self.started = self._ready = False
        for node in self.nodes:
            node.clear()
        resets, errors = [], []
        for node in self.nodes if nodes is None else nodes:
            try:
                resets.append(node.reset())
            except Exception as error:  # one faulty child must not leave the others fired
                errors.append(error)
        if errors:
            raise errors[0]
        return resets

    def _scan(self) -> None:
        """Before the first batch, take note of leaves that are terminated already, such as a limit of 0."""
        for node in self.nodes:
            node.forget()
        self.note_terminated(self.leaves)

    def note_terminated(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if leaf.is_terminated():
                leaf.record = ALREADY_TERMINATED
        self._settle()

    def _settle(self) -> None:
        for node in self.nodes:
            if node.children and node.is_open:
                node.settle()
                if node.record is not None and node is not self.root:
                    node.publish()
        reachable: set[Node] = {self.root}
        for node in reversed(self.nodes):
            if node in reachable and node.is_open:
                reachable.update(node.waiting_on())
        self.active = [leaf for leaf in self.leaves if leaf in reachable and leaf.record is None]
        for leaf in self._paying:
            assert leaf.share is not None
            is_asked = leaf in self.active
            leaf.was_active |= is_asked
            # An account pays to the end, also after its branch has fired. A subclass says itself what it pays for.
            leaf.share.active = leaf.was_active and (leaf.has_stock_rule or not is_asked)
        if any(node.state.resets for node in self._resettable if node in reachable):
            self._ready = False


async def _hear(leaf: Leaf, pending: Awaitable[StopRecord | None]) -> None:
    record = await pending
    if record is not None:
        leaf.fire(record)


async def _hear_all(waiting: _Waiting) -> None:
    errors: list[BaseException] = []

    async def hear_among_others(leaf: Leaf, pending: Awaitable[StopRecord | None]) -> None:
        try:
            await _hear(leaf, pending)
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:  # callers expect the child's own error, not a group
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for leaf, pending in waiting:
            group.start_soon(hear_among_others, leaf, pending)
    if errors:
        raise errors[0]


def _progress_of(node: Node, children: list[Progress]) -> Progress:
    return node.progress(children)
