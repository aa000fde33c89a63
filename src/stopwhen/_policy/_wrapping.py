"""Wrap a subclass's `__call__`, `check`, `reset` and `terminated` when the class is defined.

So every style of condition gets the latch, `last_stop` and a reset that needs no `await`, without calling `super()`.
Used from outside, a wrapper goes to `_calling.py`, as the base class does. Reached through `super()`, it is the method
as it was written.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .._compat import Message
from . import _calling, _reset, _styles
from ._chunks import has_users_chunk_rule, with_whole_replies
from ._record import StopRecord, Verdict, record_of, resolved
from ._tree import is_ours


def wrap_methods(kind: Any, base: type) -> None:
    """Wrap the methods that `kind` defines or takes from a mixin, and note which it has and who wrote them."""
    methods, overrides = {}, set()
    for name, wrap in _WRAPPERS.items():
        owner = next(parent for parent in kind.__mro__ if name in vars(parent))
        if owner is base:
            continue
        if owner is kind or not issubclass(owner, base):
            # A `dataclass(slots=True)` defines its class a second time, with the wrappers of the first.
            methods[name] = vars(owner).get("_stopwhen_methods", vars(owner)).get(name, vars(owner)[name])
            setattr(kind, name, wrap(methods[name], kind))
        else:
            methods[name] = owner._stopwhen_methods[name]
        if not is_ours(owner):
            overrides.add(name)
    kind._stopwhen_methods, kind._stopwhen_overrides = methods, frozenset(overrides)
    rule = _styles.choose_rule(kind)
    kind._stopwhen_rule = with_whole_replies(rule) if has_users_chunk_rule(kind) else rule


def _wrap_call(method: Callable[..., Any], kind: type) -> Callable[..., Any]:
    @functools.wraps(method)
    async def call(self: Any, messages: Sequence[Message], *args: Any, **kwargs: Any) -> Any:
        if self._stopwhen_methods["__call__"] is method:
            return await _calling.call(self, messages, from_override=True)
        stop = method(self, messages, *args, **kwargs)
        return await stop if inspect.isawaitable(stop) else stop

    return call


def _wrap_check(method: Any, kind: type) -> Callable[..., Any]:
    """Wrap `check`: from outside it is a whole call, and during a call it is the method as written."""

    @functools.wraps(method)
    def check(self: Any, messages: Sequence[Message], *args: Any, **kwargs: Any) -> Any:
        if self._stopwhen_methods["check"] is method and not self._stopwhen.depth:
            return _calling.call_for_reason(self, messages)
        answer = method.__get__(self, type(self))(messages, *args, **kwargs)
        return inherited_answer(self, answer) if is_ours(kind) else answer

    return check


def inherited_answer(condition: Any, answer: object) -> Any:
    """Give a built-in's answer to the subclass that extends it: as it is to a plain `check`, else as an awaitable."""
    if isinstance(answer, str):
        answer = record_of(condition, answer, _styles.builtin_of(condition).__name__)
    verdict = _styles.as_verdict(condition, answer)
    caller = condition._stopwhen_methods["check"] if "check" in condition._stopwhen_overrides else None
    if caller is None or inspect.iscoroutinefunction(caller) or inspect.isawaitable(verdict):
        return _inherit_later(condition, verdict)
    return _inherit(condition, verdict)


async def _inherit_later(condition: Any, verdict: Verdict) -> str | None:
    return _inherit(condition, await resolved(verdict))


def _inherit(condition: Any, record: StopRecord | None) -> str | None:
    condition._stopwhen.inherited = record
    return None if record is None else record.reason


def _wrap_reset(method: Callable[..., Any], kind: type) -> Callable[..., Any]:
    @functools.wraps(method)
    def reset(self: Any) -> _reset.Reset:
        if self._stopwhen_methods["reset"] is method:
            return _calling.reset(self)
        return _styles.reset_as_written(self, kind)

    return reset


def _wrap_terminated(attribute: Any, kind: type) -> Any:
    if inspect.isfunction(attribute):
        raise TypeError(f"{attribute.__qualname__} is a method, which is always truthy. Decorate it with @property.")
    if not isinstance(attribute, property) or attribute.fget is None:
        return attribute
    getter = attribute.fget

    @functools.wraps(getter)
    def terminated(self: Any) -> Any:
        return _calling.is_terminated(self) if self._stopwhen_methods["terminated"] is attribute else getter(self)

    wrapped = attribute.getter(terminated)
    return wrapped.setter(set_terminated) if is_ours(kind) else wrapped


def set_terminated(condition: Any, value: bool) -> None:
    """Let a subclass assign `self.terminated`, which is a property of the base class."""
    condition._terminated = value


_WRAPPERS: dict[str, Callable[[Any, type], Any]] = {
    "__call__": _wrap_call,
    "check": _wrap_check,
    "reset": _wrap_reset,
    "terminated": _wrap_terminated,
}
