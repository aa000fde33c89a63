"""Evaluate a tree of conditions: every unfinished leaf sees every batch exactly once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Sequence
from typing import Any

import anyio

from .._compat import Message
from . import _reset
from ._fold import fold
from ._nodes import Leaf, Node, Quorum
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
        # Accounts are asked first, so that another condition's error cannot cost them a charge.
        self._asking_order = sorted(self.leaves, key=lambda leaf: not leaf.keeps_counting)
        accounts: dict[Hashable, list[Leaf]] = {}
        for leaf in self.leaves:
            if leaf.keeps_counting:
                peers = accounts.setdefault(leaf.account, [])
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

    def decisive(self) -> list[Leaf]:
        """The leaves that would stop the run alone."""
        found = {self.root}
        for node in reversed(self.nodes):
            if node in found and isinstance(node, Quorum) and node.needed == 1:
                found.update(node.children)
        return [leaf for leaf in self.leaves if leaf in found]

    def stop_before_start(self) -> StopRecord:
        """The record for a root that was terminated before its first batch, as with a limit of 0."""
        reason = "The policy was terminated before the run began"
        spent = [Firing(leaf.condition, reason) for leaf in self.leaves if leaf.record is not None]
        return StopRecord(reason, "stopwhen", tuple(spent))

    def step(self, messages: Sequence[Message], wait: Wait = _directly) -> Verdict:
        if not self._ready:
            if any(leaf.state.resets for leaf in self.leaves):
                return self._step_after_resets(messages, wait)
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
        return self.root.record if answers is None else self.conclude(answers, wait)

    async def _step_after_resets(self, messages: Sequence[Message], wait: Wait) -> StopRecord | None:
        await self.finish_resets(wait)
        return await resolved(self.step(messages, wait))

    async def finish_resets(self, wait: Wait = _directly) -> None:
        if pending := [reset for leaf in self.leaves for reset in leaf.state.resets]:
            await wait(_reset.finish(pending))

    def start(self) -> None:
        if not self._started:
            self._scan()
        self._started = self._ready = True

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

    def reset(self, leaves: Iterable[Leaf] | None = None) -> list[_reset.Reset]:
        """Forget the run. `leaves` are those that are left to reset, if the caller has seen to the others."""
        self._started = self._ready = False
        for node in self.nodes:
            node.clear()
        resets, errors = [], []
        for leaf in self.leaves if leaves is None else leaves:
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
        self.note_terminated(self.leaves)

    def note_terminated(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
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
