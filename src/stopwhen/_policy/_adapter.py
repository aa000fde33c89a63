"""The only code that knows the styles in which a condition can be written.

It fits the methods of a user's subclass onto the one mechanism when the class is defined, and gives a plan the right
kind of leaf. Each wrapper acts only as the outermost call. Reached through `super()`, it is the method as written.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._compat import AnyCondition, BaseTerminatedException, Message, StopMessage, autogen_name, inside_a_team
from .._ledger._ledger import Share
from .._warn import warn
from . import _reset
from ._chunks import Listener, listen_with_check_chunk
from ._fold import fold
from ._hooks import CompositeHooks, Hooks, children_of
from ._nodes import Leaf
from ._progress import Progress
from ._record import StopRecord, Verdict, record_of, resolved
from ._reporting import as_a_part, report_direct_stop
from ._state import Latch, originals_of, with_copies


class TerminatedException(BaseTerminatedException, RuntimeError):
    """A condition that has fired was called again before `reset()`."""


def already_fired() -> TerminatedException:
    return TerminatedException("Termination condition has already been reached")


def adapt(cls: type[Hooks], base: type[Hooks]) -> None:
    """Wrap the overrides that `cls` defines or takes from a mixin, and note which it has."""
    overridden = set()
    for name, wrap in _WRAPPERS.items():
        owner = next(parent for parent in cls.__mro__ if name in vars(parent))
        if owner is base:
            continue
        overridden.add(name)
        if owner is cls or not issubclass(owner, base):
            setattr(cls, name, wrap(vars(owner)[name], cls))
    cls._stopwhen_overrides = frozenset(overridden)
    judge = _stopwhen_judge if "check" in overridden else cls._stopwhen_rule
    cls._stopwhen_judge = judge  # type: ignore[method-assign]
    # A `check` may use its own `terminated` as the signal to fire, so there only our latch counts.
    has_fired = _is_latched if "check" in overridden else _is_terminated if overridden else cls._stopwhen_reached
    cls._stopwhen_has_fired = has_fired  # type: ignore[method-assign]
    if callable(check_chunk := getattr(cls, "check_chunk", None)):
        if inspect.iscoroutinefunction(check_chunk):
            raise TypeError(f"{cls.__name__}.check_chunk is async, which would hold up the stream. Use a plain def.")
        cls._stopwhen_judge = _warning_of_no_chunks(judge)  # type: ignore[method-assign, assignment]
        cls._stopwhen_listens, cls._stopwhen_listen = True, listen_with_check_chunk  # type: ignore[method-assign, assignment]


def _warning_of_no_chunks(judge: Callable[..., Verdict]) -> Callable[[Hooks, Sequence[Message]], Verdict]:
    def _stopwhen_judge(self: Hooks, messages: Sequence[Message]) -> Verdict:
        if not self._stopwhen.in_run and "_stopwhen_has_warned" not in vars(self) and inside_a_team():
            vars(self)["_stopwhen_has_warned"] = True
            warn(f"{type(self).__name__}.check_chunk gets no chunks in a plain team. Use supervise(team).")
        return judge(self, messages)

    return _stopwhen_judge


def has_rule(cls: type[Hooks]) -> bool:
    is_written = cls._stopwhen_listens or bool(cls._stopwhen_overrides & {"check", "__call__"})
    return is_written or cls._stopwhen_rule is not Hooks._stopwhen_rule


def is_opaque(composite: CompositeHooks) -> bool:
    """Whether it must be asked as a whole, because its own code has a say."""
    return bool(composite._stopwhen_overrides - {"reset"})


def _is_latched(self: Hooks) -> bool:
    return self._stopwhen.latch is not Latch.OPEN


def _is_terminated(self: Any) -> bool:
    return bool(self.terminated)


def latch(condition: Hooks, record: StopRecord) -> None:
    state = condition._stopwhen
    state.last_stop = state.inherited_stop = record
    if "check" in condition._stopwhen_overrides:
        state.latch = Latch.HELD
    else:
        condition._terminated = True


async def reason_from_call(condition: Any, messages: Sequence[Message]) -> str | None:
    stop = await condition(messages)
    return None if stop is None else str(stop.content)


async def reason_from_rule(condition: Hooks, messages: Sequence[Message]) -> str | None:
    if condition._stopwhen_ledger is not None:
        condition._stopwhen_ledger.enter_batch(messages)
    record = condition._stopwhen.inherited_stop = await resolved(condition._stopwhen_rule(messages))
    return None if record is None else record.reason


def _wrap_call(method: Callable[..., Any], cls: type) -> Callable[..., Any]:
    @functools.wraps(method)
    async def call(self: Any, messages: Sequence[Message], *args: Any, **kwargs: Any) -> Any:
        state = self._stopwhen
        if state.depth:
            return await _awaited(method(self, messages, *args, **kwargs))
        await _reset.finish(state.resets)
        if state.latch is not Latch.OPEN and self.terminated:
            raise already_fired()
        previous, state.inherited_stop = state.last_stop, None
        state.depth += 1
        try:
            with as_a_part():
                stop = await _awaited(method(self, messages, *args, **kwargs))
        finally:
            # The override has the last word, whatever the inherited rule said.
            state.depth -= 1
            state.last_stop, state.latch = previous, Latch.OPEN
        if stop is None:
            return None
        if not isinstance(stop, StopMessage):
            raise TypeError(
                f"{type(self).__name__}.__call__ returned {stop!r:.100}. Return a StopMessage or None, "
                "or write `check`, which returns a reason."
            )
        state.last_stop = record_of(self, stop.content, stop.source, state.inherited_stop)
        state.latch = Latch.OWN if self.terminated else Latch.HELD
        if not state.in_run:
            report_direct_stop(state.last_stop)
        return stop

    return call


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _wrap_check(method: Any, cls: type) -> Callable[..., Any]:
    @functools.wraps(method)
    def check(self: Hooks, messages: Sequence[Message], *args: Any, **kwargs: Any) -> Any:
        if self._stopwhen.depth:
            return method.__get__(self, type(self))(messages, *args, **kwargs)
        return reason_from_call(self, messages)

    return check


def _stopwhen_judge(self: Any, messages: Sequence[Message]) -> Verdict:
    """The verdict of a subclass's `check`."""
    state = self._stopwhen
    state.inherited_stop = None
    state.depth += 1
    try:
        result = self.check(messages)
    finally:
        state.depth -= 1
    if result is None:
        return None
    return _judge_later(self, result) if inspect.isawaitable(result) else _record(self, result)


async def _judge_later(self: Hooks, pending: Any) -> StopRecord | None:
    self._stopwhen.depth += 1
    try:
        return _record(self, await pending)
    finally:
        self._stopwhen.depth -= 1


def _record(self: Any, result: object) -> StopRecord | None:
    if not result:
        return None
    inherited = self._stopwhen.inherited_stop
    if isinstance(result, str):
        return record_of(self, result, type(self).__name__, inherited)
    if isinstance(result, StopMessage):
        return record_of(self, result.content, result.source, inherited)
    raise TypeError(
        f"{type(self).__name__}.check returned {result!r:.100}. Return the reason as a str, or None to go on."
    )


def _wrap_reset(method: Callable[..., Any], cls: type) -> Callable[..., Any]:
    is_async = inspect.iscoroutinefunction(method)

    @functools.wraps(method)
    def reset(self: Hooks) -> _reset.Reset:
        state = self._stopwhen
        state.latch = Latch.OPEN
        earlier = len(state.resets)
        may_wait = is_async and _reset_may_wait(self)
        _reset.start(functools.partial(_reset_as_written, cls, self), state.resets, may_wait=may_wait)
        # Also waits for what an un-awaited `super().reset()` left to do.
        return _reset.all_of(state.resets[earlier:])

    vars(reset)["_stopwhen_written"] = method
    return reset


def _reset_as_written(cls: type, condition: Hooks) -> Any:
    """By class, so that a pending reset can be pickled."""
    return vars(cls)["reset"]._stopwhen_written(condition)


def _reset_may_wait(condition: object) -> bool:
    def may_wait(part: object, children: list[bool]) -> bool:
        return any(children) or any(map(_reset.awaits_more_than_super, _async_resets(type(part))))

    return fold(condition, children_of, may_wait)


def _async_resets(kind: type) -> Iterator[Any]:
    """The code of each `async def reset` that `super()` could reach."""
    for parent in kind.__mro__:
        method = vars(parent).get("reset")
        method = getattr(method, "_stopwhen_written", method)
        if inspect.iscoroutinefunction(method) and inspect.isfunction(method):
            yield method.__code__


def _wrap_terminated(attribute: Any, cls: type) -> Any:
    if inspect.isfunction(attribute):
        raise TypeError(f"{attribute.__qualname__} is a method, which is always truthy. Decorate it with @property.")
    if not isinstance(attribute, property) or attribute.fget is None:
        return attribute
    own = attribute.fget

    @functools.wraps(own)
    def terminated(self: Hooks) -> bool:
        # AutoGen's And trusts `terminated`, so it must stay true after a firing even if the subclass forgets.
        state = self._stopwhen
        return not state.resets and (state.latch is Latch.HELD or bool(own(self)))

    return attribute.getter(terminated)


_WRAPPERS: dict[str, Callable[[Any, type], Any]] = {
    "__call__": _wrap_call,
    "check": _wrap_check,
    "reset": _wrap_reset,
    "terminated": _wrap_terminated,
}


def leaf_for(condition: AnyCondition, sources: frozenset[str] | None = None) -> Leaf:
    if isinstance(condition, Hooks):
        return (_Called if "__call__" in condition._stopwhen_overrides else _Own)(condition, sources)
    return (_AutoGensButton if is_autogens_button(condition) else _Foreign)(condition, sources)


def is_autogens_button(condition: object) -> bool:
    return any(autogen_name(kind) == "ExternalTermination" for kind in type(condition).__mro__)


def own_progress(condition: Any) -> Progress:
    return Progress(condition, repr(condition), bool(condition.terminated), *condition._stopwhen_gauge())


class _Own(Leaf):
    """A built-in, or a subclass with a `check`. Its rule is called without a coroutine."""

    condition: Any

    def __init__(self, condition: Any, sources: frozenset[str] | None) -> None:
        if condition._stopwhen_builtin is not None and not isinstance(condition, CompositeHooks):
            self.has_stock_rule = not condition._stopwhen_overrides & {"check", "__call__"}
            self.has_custom_reset = "reset" in condition._stopwhen_overrides
        self.cuts, self.is_remote = condition._stopwhen_cuts, condition._stopwhen_is_remote
        self.fires_unprompted = condition._stopwhen_fires_unprompted
        self.meters, self.pricing = condition._stopwhen_meters, condition._stopwhen_pricing
        self.runs_users_code = not self.has_stock_rule or condition._stopwhen_calls_users_code
        self.is_hard, self.listens = condition._stopwhen_hard, condition._stopwhen_listens
        if condition._stopwhen_ledger is not None:
            self.share = Share(condition._stopwhen_ledger.shares[0].payer, sources, active=False)
        super().__init__(condition, sources)

    def rule(self) -> Callable[[Sequence[Message]], Verdict]:
        return self.condition._stopwhen_judge  # type: ignore[no-any-return]

    def judge_offline(self, messages: Sequence[Message]) -> Verdict:
        return self.condition._stopwhen_rule_offline(self.admitted(messages))  # type: ignore[no-any-return]

    def fire(self, record: StopRecord) -> None:
        self.record = record
        latch(self.condition, record)

    def is_terminated(self) -> bool:
        return not self.state.resets and self.condition._stopwhen_has_fired()

    def reset_condition(self) -> _reset.Reset:
        return _reset.all_of([self.condition.reset()])

    def progress(self, children: list[Progress]) -> Progress:
        report = self.condition.progress  # a subclass may use this name for something of its own
        own = report() if callable(report) else own_progress(self.condition)
        if not isinstance(own, Progress):
            own = Progress(self.condition, type(self.condition).__name__, False)
        return dataclasses.replace(own, fired=self.record is not None)

    def listen(self, source: str) -> Listener:
        return self.condition._stopwhen_listen(source)  # type: ignore[no-any-return]

    def stir(self, waits: int) -> None:
        self.condition._stopwhen_stir(waits)

    def begin_run(self, *, is_copy: bool) -> None:
        self.condition._stopwhen_begin(is_copy=is_copy)

    async def end_run(self, *, is_copy: bool) -> None:
        await self.condition._stopwhen_end(is_copy=is_copy)


class _Called(_Own):
    """A subclass with a `__call__`, which latches by itself."""

    def rule(self) -> Callable[[Sequence[Message]], Verdict]:
        return self._call

    async def _call(self, messages: Sequence[Message]) -> StopRecord | None:
        return None if await self.condition(messages) is None else self.state.last_stop

    def fire(self, record: StopRecord) -> None:
        self.record = record


class _Foreign(Leaf):
    """A condition on AutoGen's base class."""

    def rule(self) -> Callable[[Sequence[Message]], Verdict]:
        return self._call

    async def _call(self, messages: Sequence[Message]) -> StopRecord | None:
        stop = await self.condition(messages)
        return None if stop is None else record_of(self.condition, stop.content, stop.source)

    def is_terminated(self) -> bool:
        return not self.state.resets and self.condition.terminated

    def reset_condition(self) -> _reset.Reset:
        return _reset.start(self.condition.reset, self.state.resets, may_wait=_reset_may_wait(self.condition))

    def progress(self, children: list[Progress]) -> Progress:
        return Progress(self.condition, type(self.condition).__name__, self.record is not None)


class _AutoGensButton(_Foreign):
    """It tells nobody of a press, so its copies look for one. The first to see it passes it on, and uses it up."""

    async def _call(self, messages: Sequence[Message]) -> StopRecord | None:
        for original in originals_of(self.condition):
            if vars(original).get("_setted"):
                for button in with_copies(original):
                    button._setted = button is not original or original._stopwhen.in_run
        return await super()._call(messages)
