"""Evaluate a tree of conditions: every unfinished leaf sees every batch exactly once."""

from __future__ import annotations

from collections.abc import Awaitable, Hashable, Sequence
from typing import cast

import anyio

from ..messages import Message
from . import _reset
from ._builtin import BuiltIn
from ._condition import Verdict, resolved
from ._fold import fold
from ._nodes import Leaf, Node
from ._progress import Progress
from ._record import ALREADY_TERMINATED, Firing, StopRecord

_Waiting = list[tuple[Leaf, Awaitable[StopRecord | None]]]


class Plan:
    def __init__(self, nodes: list[Node]) -> None:
        #: Children before parents.
        self.nodes = nodes
        self.root = nodes[-1]
        self.leaves = [node for node in nodes if isinstance(node, Leaf)]
        # Accounts are asked first, so that another condition's error cannot cost them a charge.
        self._asking_order = sorted(self.leaves, key=lambda leaf: not leaf.keeps_counting)
        accounts: dict[Hashable, list[Leaf]] = {}
        for leaf in self.leaves:
            if leaf.keeps_counting:
                peers = accounts.setdefault(cast("BuiltIn", leaf.condition)._account(), [])
                leaf.peers = list(peers)
                peers.append(leaf)
        #: The leaves that see the next batch. It changes only when one fires, which keeps a quiet check cheap.
        self.active: list[Leaf] = []
        self._started = False
        self._ready = False

    def is_terminated(self) -> bool:
        if not self._started:
            self._scan()
        return self.root.record is not None

    def progress(self) -> Progress:
        self.is_terminated()
        return fold(self.root, lambda node: node.children, _progress_of)

    def stop_before_start(self) -> StopRecord:
        """The record for a root that was terminated before its first batch, as with a limit of 0."""
        reason = "The policy was terminated before the run began"
        spent = [Firing(leaf.condition, reason) for leaf in self.leaves if leaf.record is not None]
        return StopRecord(reason, "stopwhen", tuple(spent))

    def step(self, messages: Sequence[Message]) -> Verdict:
        if not self._ready:
            if any(leaf.state.resets for leaf in self.leaves):
                return self._step_after_resets(messages)
            self.start()
        answers = None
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
        return self.root.record if answers is None else self.conclude(answers)

    async def _step_after_resets(self, messages: Sequence[Message]) -> StopRecord | None:
        await self.finish_resets()
        return await resolved(self.step(messages))

    async def finish_resets(self) -> None:
        for leaf in self.leaves:
            await _reset.finish(leaf.state.resets)

    def start(self) -> None:
        if not self._started:
            self._scan()
        self._started = self._ready = True

    def conclude(self, answers: Sequence[tuple[Leaf, Verdict]]) -> Verdict:
        """Take in what some leaves said about one batch. Those that must wait are awaited concurrently."""
        waiting: _Waiting = []
        for leaf, verdict in answers:
            if isinstance(verdict, StopRecord):
                leaf.fire(verdict)
            elif verdict is not None:
                waiting.append((leaf, verdict))
        if waiting:
            return self._conclude_later(waiting)
        self._settle()
        return self.root.record

    def abandon(self, answers: Sequence[tuple[Leaf, Verdict]]) -> None:
        """A leaf raised: keep the firings so far, and drop the checks that have not begun."""
        for _, verdict in answers:
            if not isinstance(verdict, StopRecord):
                getattr(verdict, "close", lambda: None)()
        self.conclude([(leaf, verdict) for leaf, verdict in answers if isinstance(verdict, StopRecord)])

    async def _conclude_later(self, waiting: _Waiting) -> StopRecord | None:
        errors: list[BaseException] = []

        async def hear(leaf: Leaf, pending: Awaitable[StopRecord | None]) -> None:
            record = await pending
            if record is not None:
                leaf.fire(record)

        async def hear_among_others(leaf: Leaf, pending: Awaitable[StopRecord | None]) -> None:
            try:
                await hear(leaf, pending)
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # callers expect the child's own error, not a group
                errors.append(error)
                group.cancel_scope.cancel()

        try:
            if len(waiting) == 1:
                await hear(*waiting[0])
            else:
                async with anyio.create_task_group() as group:
                    for leaf, pending in waiting:
                        group.start_soon(hear_among_others, leaf, pending)
        finally:
            if any(leaf.record is not None for leaf in self.active) or not self._ready:
                self._settle()
        if errors:
            raise errors[0]
        return self.root.record

    def reset(self) -> list[_reset.Reset]:
        self._started = self._ready = False
        for node in self.nodes:
            node.clear()
        resets, errors = [], []
        for leaf in self.leaves:
            try:
                resets.append(leaf.reset())
            except Exception as error:  # one faulty child must not leave the others fired
                errors.append(error)
        if errors:
            raise errors[0]
        return resets

    def _scan(self) -> None:
        """Before the first batch, take note of leaves that are terminated already, such as a limit of 0."""
        for node in self.nodes:
            node.forget()
        for leaf in self.leaves:
            if leaf.is_terminated():
                leaf.record = ALREADY_TERMINATED
        self._settle()

    def _settle(self) -> None:
        for node in self.nodes:
            if node.record is None and node.children:
                node.settle()
                if node.record is not None and node is not self.root:
                    node.publish()
        reachable: set[Node] = {self.root}
        for node in reversed(self.nodes):
            if node in reachable and node.record is None:
                reachable.update(node.waiting_on())
        self.active = []
        for leaf in self._asking_order:
            is_asked = leaf in reachable and leaf.record is None
            leaf.was_active |= is_asked
            leaf.retired = leaf.keeps_counting and leaf.was_active and not is_asked
            if is_asked or leaf.retired:
                self.active.append(leaf)
        if any(leaf.state.resets for leaf in self.active):
            self._ready = False


def _progress_of(node: Node, children: list[Progress]) -> Progress:
    return node.progress(children)
