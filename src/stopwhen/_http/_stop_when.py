"""`stop_when`: one policy over every model call of a block of code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, TypeVar, cast

from .. import _validate
from .._compat import AnyCondition
from .._ledger._ledger import enclosing
from .._ledger._totals import Totals, Usage
from .._policy._compile import compile_tree
from .._policy._handles import entered
from .._policy._progress import Progress
from .._policy._saved import Saved
from .._policy._saving import require_shape
from .._run._block import Block
from .._run._bridge import Loop, inline, running_loop
from .._run._coverage import warn_of_late_limits
from .._run._handle import RunHandle
from .._run._refusal import is_from_a_library, refusal_behind
from .._warn import warn
from ._conversations import Conversations
from ._decorating import in_fresh_blocks
from ._watchers import blocks

_Function = TypeVar("_Function", bound=Callable[..., Any])


def stop_when(policy: AnyCondition, *, resume: Mapping[str, Any] | None = None) -> BlockHandle:
    """Put every model call in a `with` or `async with` block under one fresh copy of `policy`.

        with stop_when(TokenUsageTermination(10_000) | TimeoutTermination(60)) as handle:
            agent.run(task)
        print(handle.last_stop, handle.usage)

    Calls are seen in HTTP, whatever framework makes them. Once the policy has fired, no further call is sent, except a
    wrap-up's, and a deadline or a button also cuts the calls in flight. An integration or a supervised team in the
    block then ends gracefully. Any other code gets `Interrupted` from its model call.

    As a decorator, `@stop_when(policy)` gives each call of a function or a generator a block of its own. `resume` takes
    what an earlier block's `save_state()` gave, and the block goes on from there.
    """
    if inspect.isfunction(policy):
        raise TypeError(
            f"policy must be a condition, got {policy!r}. To decorate it, write @stop_when(policy). "
            "To stop by it, wrap it in FunctionalTermination(...)."
        )
    _validate.condition("policy", policy)
    warn_of_late_limits(policy)
    return BlockHandle(policy, resume=resume)


class BlockHandle(RunHandle):
    """The handle of one `stop_when` block: a `RunHandle` with the block's `usage` and `save_state()`.

    `last_stop` and `progress()` are the block's own. All of them stay readable after the block.
    """

    def __init__(self, policy: AnyCondition, *, resume: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._policy, self._saved = policy, None if resume is None else Saved.from_json(resume)
        if self._saved is not None:
            require_shape(compile_tree(policy), self._saved.nodes)
        self._resume = resume
        self._block: Block | None = None
        self._expects_calls = True

    @property
    def usage(self) -> Usage:
        """The calls, tokens and dollars that the block has spent so far."""
        return Totals(None).read(()) if self._block is None else self._block.usage()

    def progress(self) -> Progress | None:
        """Give the progress of the block's policy, or None before the block."""
        return None if self._block is None else self._block.progress()

    def save_state(self) -> dict[str, Any]:
        """Give the policy's state and the usage as JSON data, for `stop_when(policy, resume=...)`."""
        if self._block is None:
            raise RuntimeError("There is no state before the block. Call save_state() inside it or after it.")
        saved = self._block.save()
        self._conversations.save(saved)
        return saved.as_json()

    def __call__(self, function: _Function) -> _Function:
        """Decorate a function, a coroutine, a generator or an async generator, with a fresh block for each call."""
        return cast(_Function, in_fresh_blocks(function, lambda: BlockHandle(self._policy, resume=self._resume)))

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
        if self._block is not None:
            raise RuntimeError("What stop_when(policy) gives is for one block. Call it again for the next.")
        block = self._block = self._runs.block = Block(self._policy, loop, self._runs)
        self._conversations = Conversations(block)
        self._leave_ended_blocks()
        super().__enter__()
        try:
            if self._saved is not None:
                self._conversations.resume(self._saved)
            await block.start(self._saved, loop)
        except BaseException:
            super().__exit__()
            await block.close(loop, failed=True)
            raise
        self._span = block.run.work().__enter__()
        if block.run.watches_http:
            blocks.set((*blocks.get(), self._conversations))
            enclosing.set(block.run.meter.ledger)

    def _leave_ended_blocks(self) -> None:
        """Drop the blocks that the context has inherited and that have ended. None of them binds a new block."""
        if ended := [handle for handle in entered.get() if handle.block and handle.block.run.state.is_closed]:
            entered.set(tuple(handle for handle in entered.get() if handle not in ended))
            blocks.set(tuple(turns for turns in blocks.get() if not turns.block.run.state.is_closed))

    def _leave_context(self) -> bool:
        """Take the block out of the context, and say whether that is the one in which it began."""
        is_in_its_context = self._runs in entered.get() and blocks.get()[-1:] in ((), (self._conversations,))
        if self._runs in entered.get():
            self._span.leave()
            blocks.set(outer := tuple(turns for turns in blocks.get() if turns is not self._conversations))
            enclosing.set(outer[-1].block.run.meter.ledger if outer else None)
        super().__exit__()
        return is_in_its_context

    async def _close(self, loop: Loop, error: BaseException | None, traceback: TracebackType | None) -> None:
        """End the block, and raise its refusal in place of an error that only wraps or follows from the refusal."""
        assert self._block is not None
        block, run, is_in_its_context = self._block, self._block.run, self._leave_context()
        refusal = error and refusal_behind(error, run.refusal, traceback)
        # A last call has failed, or a framework has failed on what a run that the stop ended has returned.
        is_consequence = refusal is None and (
            (run.state.last_call is None and run.has_refused(error))
            or (run.has_ended_inner_run and error is not None and is_from_a_library(error, traceback))
        )
        if is_consequence:
            refusal = run.refuse(started=True)
        failed = True
        try:
            run.meter.collect()
            if isinstance(error, Exception | None):  # the state is whole after the user's error too
                await self._conversations.end_all(loop)
            failed = error is not None and refusal is None
        finally:
            await block.close(loop, failed=failed)
        if self._expects_calls and isinstance(error, Exception | None):
            self._warn_of_what_it_missed(is_in_its_context=is_in_its_context or error is not None)
        if refusal is not None and refusal is not error:
            raise refusal from (error if is_consequence else None)

    def _warn_of_what_it_missed(self, *, is_in_its_context: bool) -> None:
        assert self._block is not None
        run = self._block.run
        if not is_in_its_context:
            warn(
                "The stop_when block ended in another context than it began in, as in a generator that takes turns "
                "with others or moves between threads. So it may have missed calls, or counted others'. Decorate the "
                "generator with @stop_when(policy) instead.",
                stacklevel=5,
            )
        elif not run.has_seen_work:
            cause = (
                "It cannot see calls after its end, from an older thread, or over gRPC, WebSockets or `urllib`"
                if run.watches_http
                else "With STOPWHEN_PATCH=0 it sees only what integrations report"
            )
            warn(
                f"The stop_when block saw no model call, so its policy limited nothing. {cause}. "
                "If there were calls, add your framework's integration, or see 'What escapes' in docs/stop-when.md.",
                stacklevel=5,
            )
        else:
            self._block.warn_of_names()
