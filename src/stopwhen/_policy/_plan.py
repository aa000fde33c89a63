"""Evaluate a tree of conditions, so that every unfinished leaf sees every batch exactly once.

A plan is the tree laid flat. `step` asks the leaves in one loop, and only when one has fired does `_settle` let each
composite apply its rule, from the leaves up. So an instance in two branches counts once, and no chain is too deep.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

import anyio

from .._compat import AnyCondition, Message, ModelUsageEvent, SelectSpeakerEvent
from .._ledger._account import BudgetStatus
from .._ledger._ledger import Ledger, written
from . import _reset, _styles
from ._compile import compile_tree
from ._node import Node
from ._notifying import notify
from ._progress import Progress
from ._record import ALREADY_TERMINATED, Firing, StopRecord, Verdict, resolved
from ._tree import Branch, fold

#: How the caller waits for users' asynchronous code: it may cut it, or run it in another thread.
Wait = Callable[[Coroutine[Any, Any, None]], Awaitable[None]]
Answers = list[tuple[Node, Verdict]]


def _directly(work: Coroutine[Any, Any, None]) -> Awaitable[None]:
    return work


class Plan:
    """The nodes of one policy, with the record of which have fired since the last reset."""

    def __init__(self, nodes: list[Node]) -> None:
        #: Children come before their parents.
        self.nodes = nodes
        self.root = nodes[-1]
        self.leaves = [node for node in nodes if node.rule is None]
        self.actions = [node for node in nodes if node.traits.note or node.traits.callback]
        self.wrap_ups = [node for node in nodes if node.traits.grace is not None]
        #: Whether the policy has something to tell a model, which takes a run.
        self.steers = bool(self.wrap_ups) or any(action.traits.note for action in self.actions)
        self.confirmations = [node for node in nodes if node.traits.confirms_with is not None]
        self._latest = deque[Message](maxlen=max((one.traits.confirms_with or 0 for one in nodes), default=0))
        self.shares = [leaf.share for leaf in self.leaves if leaf.share is not None]
        self._ledger = Ledger(self.shares) if self.shares else None
        self._resettable = [node for node in nodes if node.rule is None or node.is_reset_by_plan]
        #: The leaves that see the next batch. It changes only when one fires, which keeps a quiet check cheap.
        self.active: list[Node] = []
        self._has_started = False
        #: False until the start, and while a leaf has a reset to finish.
        self._is_ready = False

    def step(self, messages: Sequence[Message]) -> Verdict:
        """Show a batch to the leaves, and give the root's record if that has fired."""
        if not self._is_ready:
            if any(node.state.resets for node in self._resettable):
                return self._step_after_resets(messages)
            self.start()
        answers: Answers = []
        if self._ledger is not None:  # first, so that a condition's error cannot cost a charge
            self._ledger.enter_batch(messages)
            answers += self.unread_receipts(but=self.active)
        try:
            for leaf in self.active:
                if (answer := leaf.ask(messages)) is not None:
                    answers.append((leaf, _styles.as_verdict(leaf.condition, answer)))
        except BaseException:
            self.abandon(answers)
            raise
        verdict = self.conclude(answers) if answers else self.root.record
        return self._act_after(verdict, messages) if self.actions or self.confirmations else verdict

    async def _step_after_resets(self, messages: Sequence[Message]) -> StopRecord | None:
        await self.finish_resets()
        return await resolved(self.step(messages))

    async def _act_after(self, verdict: Verdict, messages: Sequence[Message]) -> StopRecord | None:
        """Await the verdict, then put the questions of `confirmed_by` and call the callbacks of `notify`."""
        await resolved(verdict)
        self.remember(messages)
        while questions := self.open_questions():
            await self.confirm(questions[0])
            self._settle()
        for callback in notify(self.actions):
            await callback
        return self.root.record

    def remember(self, messages: Sequence[Message]) -> None:
        """Keep the latest of what was said and done, for a `confirmed_by`."""
        if self.confirmations:
            self._latest += (one for one in messages if not isinstance(one, ModelUsageEvent | SelectSpeakerEvent))

    def open_questions(self) -> list[Node]:
        """List each `confirmed_by` whose condition has fired, unless its answer would change nothing."""
        fired = [node for node in self.confirmations if node.record is None and node.children[0].record is not None]
        if not fired:
            return []
        awaited = self._reachable(lambda node: node.children if node.record is None else ())
        return [node for node in fired if node in awaited]

    async def confirm(self, node: Node) -> None:
        await node.condition.confirm(node, self._latest)

    def conclude(self, answers: Answers, wait: Wait = _directly) -> Verdict:
        """Take in what some leaves said about one batch. Those that must wait are awaited concurrently."""
        waiting = []
        for leaf, verdict in answers:
            if isinstance(verdict, StopRecord):
                leaf.fire(verdict)
            elif verdict is not None:
                waiting.append((leaf, verdict))
        if waiting:
            return self._conclude_later(waiting, wait)
        self._settle()
        return self.root.record

    async def _conclude_later(self, waiting: list[tuple[Node, Any]], wait: Wait) -> StopRecord | None:
        try:
            await wait(_await_leaf(*waiting[0]) if len(waiting) == 1 else _await_leaves(waiting))
        finally:
            if any(leaf.record is not None for leaf in self.active) or not self._is_ready:
                self._settle()
        return self.root.record

    def abandon(self, answers: Answers) -> None:
        """Keep the firings so far after a leaf has raised, and drop the checks that have not begun."""
        for _, verdict in answers:
            if close := getattr(verdict, "close", None):
                close()
        self.conclude([(leaf, verdict) for leaf, verdict in answers if isinstance(verdict, StopRecord)])

    def _settle(self) -> None:
        """Let each composite apply its rule, and then work out which leaves see the next batch."""
        for node in self.nodes:
            if node.rule is not None and node.is_open:
                node.rule.settle(node)
                if node.record is not None and node.record.firings and node is not self.root:
                    node.publish(node.record)
        reachable = self._reachable(lambda node: node.rule.waiting_on(node) if node.rule and node.is_open else ())
        self.active = [leaf for leaf in self.leaves if leaf in reachable and leaf.record is None]
        for leaf in self.leaves:
            if leaf.share is not None:
                is_asked = leaf in self.active
                leaf.was_active |= is_asked
                # An account pays to the end, also after its branch has fired. A subclass says what it pays for.
                leaf.share.active = leaf.was_active and (leaf.has_stock_rule or not is_asked)
        if any(node.state.resets for node in self._resettable if node in reachable):
            self._is_ready = False

    def _reachable(self, children_of: Callable[[Node], Sequence[Node]]) -> set[Node]:
        """Find the nodes that can be reached from the root, going by `children_of`."""
        found = {self.root}
        for node in reversed(self.nodes):
            if node in found:
                found.update(children_of(node))
        return found

    def start(self) -> None:
        self._look_before_start()
        self._has_started = self._is_ready = True

    def _look_before_start(self) -> None:
        """Read the leaves anew until the first batch, since they may be used or reset on their own before then."""
        if not self._has_started:
            for node in self.nodes:
                node.forget()
            self.note_terminated(self.leaves)

    def note_terminated(self, leaves: Iterable[Node]) -> None:
        """Take note of the leaves that are terminated before their first batch, such as a limit of 0."""
        for leaf in leaves:
            if _styles.is_finished(leaf.condition):
                leaf.record = ALREADY_TERMINATED
        self._settle()

    def is_terminated(self) -> bool:
        self._look_before_start()
        return self.root.record is not None

    def reset(self, nodes: Iterable[Node] | None = None) -> list[_reset.Reset]:
        """Forget the run, and reset the leaves. `nodes` are those to reset, if the caller has seen to the others."""
        self._has_started = self._is_ready = False
        self._latest.clear()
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

    async def finish_resets(self, wait: Wait = _directly) -> None:
        if pending := [reset for node in self._resettable for reset in node.state.resets]:
            await wait(_reset.finish(pending))

    # What a run asks of its plan besides a step.

    def progress(self) -> Progress:
        self._look_before_start()
        return fold(self.root, lambda node: node.children, Node.progress)

    def resetting(self) -> list[Node]:
        """List the leaves that a pending reset has yet to reach."""
        found: set[Node] = set()
        for node in reversed(self.nodes):
            if node in found or (node.state.resets and node in self._resettable):
                found.update((node, *node.children))
        return [leaf for leaf in self.leaves if leaf in found]

    def decisive(self, *, so_far: bool = False) -> list[Node]:
        """List the leaves that would stop the run alone. `so_far` adds the second part of a `then` that has begun."""
        found = self._reachable(lambda node: node.rule.deciding(node, so_far=so_far) if node.rule else ())
        return [leaf for leaf in self.leaves if leaf in found]

    def wrap_up_over(self, leaf: Node) -> Node | None:
        """Give the wrap-up that stands between the leaf and the root, unless another way leads there too."""
        over: dict[Node, Node | None] = {self.root: None}
        for node in reversed(self.nodes):
            if node in over and node not in self.actions:
                own = over[node] or (node if node in self.wrap_ups else None)
                for child in node.children:
                    over[child] = None if own is None else over.get(child, own)
        return over.get(leaf)

    def stop_before_start(self) -> StopRecord:
        """Make the record for a root that was terminated before its first batch, as with a limit of 0."""
        reason = "The policy was terminated before the run began"
        spent = [Firing(condition=leaf.condition, reason=reason) for leaf in self.leaves if leaf.record is not None]
        return StopRecord(reason=reason, source="stopwhen", firings=tuple(spent))

    def unread_receipts(self, but: Sequence[Node] = ()) -> Answers:
        """List the charges to remote accounts, except those of the leaves in `but`, which await their own.

        A charge is written only when it is awaited.
        """
        payers = ((leaf, leaf.share.payer) for leaf in self.leaves if leaf.share is not None and leaf not in but)
        receipts = [(leaf, payer.read()) for leaf, payer in payers if payer.receipt is not None]
        return [(leaf, written(receipt)) for leaf, receipt in receipts if not isinstance(receipt, BudgetStatus)]


def own_plan(composite: Any) -> Plan:
    """Give the plan of a composite. It is made on first use, so that a long chain is not compiled at each link."""
    state = composite._stopwhen
    plan: Plan | None = state.plan
    if plan is None:
        plan = state.plan = Plan(compile_tree(composite, open_root=True))
    return plan


def plan_of(policy: AnyCondition) -> Plan:
    """Give the plan by which a run evaluates any policy."""
    if isinstance(policy, Branch) and not _styles.overrides_of(policy):
        return own_plan(policy)
    return Plan(compile_tree(policy))


async def _await_leaf(leaf: Node, pending: Awaitable[StopRecord | None]) -> None:
    record = await pending
    if record is not None:
        leaf.fire(record)


async def _await_leaves(waiting: list[tuple[Node, Any]]) -> None:
    errors: list[BaseException] = []

    async def await_among_others(leaf: Node, pending: Awaitable[StopRecord | None]) -> None:
        try:
            await _await_leaf(leaf, pending)
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:  # callers expect the child's own error, not a group
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for leaf, pending in waiting:
            group.start_soon(await_among_others, leaf, pending)
    if errors:
        raise errors[0]
