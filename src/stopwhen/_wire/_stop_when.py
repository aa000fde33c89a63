"""`stop_when`: one policy over every model call of a block of code."""

from __future__ import annotations

from collections.abc import Mapping
from types import TracebackType
from typing import Any

from .. import _validate
from .._compat import AnyCondition
from .._ledger._ledger import enclosing
from .._ledger._totals import Totals, Usage
from .._policy._compile import compile_tree
from .._policy._progress import Progress
from .._policy._saved import Saved
from .._policy._saving import require_shape
from .._run._block import BlockRun
from .._run._bridge import Loop, inline, running_loop
from .._run._coverage import warn_of_late_limits
from .._run._handle import RunHandle, entered
from .._run._lanes import Lanes
from .._run._life_cycle import LifeCycle
from .._run._refusal import refusal as refusal_for
from .._run._refusal import refusal_behind
from .._warn import warn
from ._conversations import Conversations
from ._patching import install
from ._watchers import blocks


def stop_when(policy: AnyCondition, *, resume: Mapping[str, Any] | None = None) -> BlockHandle:
    """For `with` or `async with`: a fresh copy of `policy` sees, refuses and cuts the block's model calls.

    It goes on from `resume`, which is what an earlier block's `save_state()` gave.
    """
    _validate.condition("policy", policy)
    warn_of_late_limits(policy)
    return BlockHandle(policy, resume=resume)


class BlockHandle(RunHandle):
    """What `stop_when` gives. All of it stays readable after the block."""

    def __init__(self, policy: AnyCondition, *, resume: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._policy, self._saved = policy, None if resume is None else Saved.from_json(resume)
        if self._saved is not None:
            require_shape(compile_tree(policy), self._saved.nodes)
        self._run: BlockRun | None = None

    @property
    def usage(self) -> Usage:
        """Of the block's calls so far."""
        return Totals(None).read(()) if self._run is None else self._run.totals

    def progress(self) -> Progress | None:
        """That of the block's policy. None before the block."""
        return None if self._run is None else self._run.progress()

    def save_state(self) -> dict[str, Any]:
        """The policy's state and the usage as JSON data, for `stop_when(policy, resume=...)`."""
        if self._run is None:
            raise RuntimeError("There is no state before the block. Call save_state() inside it or after it.")
        saved = self._run.save()
        self._conversations.save(saved)
        return saved.as_json()

    def __enter__(self) -> BlockHandle:
        inline(self._open(None))
        return self

    async def __aenter__(self) -> BlockHandle:
        await self._open(running_loop())
        return self

    def __exit__(self, *error: object) -> None:
        inline(self._close(None, *error[1:]))  # type: ignore[arg-type]

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._close(running_loop(), error, traceback)

    async def _open(self, loop: Loop) -> None:
        if self._run is not None:
            raise RuntimeError("What stop_when(policy) gives is for one block. Call it again for the next.")
        run = self._run = BlockRun(self._policy, loop, self._wake_runs)
        run.is_metered = install()
        super().__enter__()
        self._conversations = Conversations(run)
        try:
            await run.take(run.start(), loop)
            if self._saved is not None:
                self._conversations.resume(self._saved)
                await run.take(run.resume(self._saved), loop)
        except BaseException:
            super().__exit__()
            await run.take(run.close(failed=True), loop)
            raise
        self._audience = run
        self._span = run.work(cuttable=False).__enter__()
        if run.is_metered:
            blocks.set((*blocks.get(), self._conversations))
            enclosing.set(run._ledger)

    async def _close(self, loop: Loop, error: BaseException | None, traceback: TracebackType | None) -> None:
        run = self._run
        assert run is not None
        is_in_its_context = self in entered.get() and blocks.get()[-1:] in ((), (self._conversations,))
        if self in entered.get():
            self._span.leave()
            blocks.set(tuple(block for block in blocks.get() if block is not self._conversations))
            enclosing.set(blocks.get()[-1].run._ledger if blocks.get() else None)
        super().__exit__()
        refusal = error and refusal_behind(error, run.refusal, traceback)
        has_failed_last_call = refusal is None and run.last_call is not None and run.last_call.call is None
        if has_failed_last_call and run.has_refused(error):
            refusal = refusal_for(run.last_stop, started=True)
        failed = True
        try:
            run.collect()
            if isinstance(error, Exception | None):  # the state is whole after the user's error too
                await self._conversations.end_all(loop)
            failed = error is not None and refusal is None
        finally:
            await run.take(run.close(failed=failed), loop)
        if refusal is not None and refusal is not error:
            raise refusal from (error if has_failed_last_call else None)
        if error is None and not is_in_its_context:
            warn(
                "The stop_when block ended in another context than it began in, as in a generator that takes turns "
                "with others or moves between threads. So it may have missed calls, or counted others'. Put the "
                "block around the code that reads the generator, or in an async generator that one task reads.",
                stacklevel=4,
            )
        elif error is None and run.limits_spend and not (run.stopped or run.has_calls):
            _warn_of_no_calls(run)

    def _bear_on(self, run: Lanes, *, within_turn: bool) -> None:
        super()._bear_on(run, within_turn=within_turn)
        block = self._run
        if block is None or block is run or (block.closed and not block.bars_leftovers):
            return
        if within_turn:
            block.is_cut()  # its alarm may not have rung yet
        if block.error is not None:
            run._fail(block.error)
        elif block.last_stop is not None:
            run._stop_with(block.last_stop)
            if block.was_cut:
                run.cut()
        elif block.is_hurried and isinstance(run, LifeCycle) and block in run.answers_for():
            run.hurry()


def _warn_of_no_calls(run: BlockRun) -> None:
    cause = (
        "Calls from a bare thread, or over gRPC, WebSockets or another HTTP library, are not seen"
        if run.is_metered
        else "With STOPWHEN_PATCH=0 it sees only what integrations report"
    )
    warn(
        f"The stop_when block saw no model call, so its spend limit counted nothing. {cause}. "
        "If there were calls, add your framework's integration, or see 'What escapes' in docs/stop-when.md.",
        stacklevel=5,
    )
