"""Wrap one method of one object for as long as some run needs it.

The hook sits on the class, since whatever is in an object's `__dict__` would end up in its copies and pickles.
"""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

#: Called as `wrapper(owner, original, *args, **kwargs)`.
Wrapper = Callable[..., Any]

_MISSING: Any = object()
_lock = threading.RLock()  # reentrant for the garbage collector


class _ClassHook:
    """A class's hook is a descriptor that gives wrapped objects their wrapper, and all others the original method."""

    def __init__(self, kind: type[Any], name: str) -> None:
        self.kind, self.name = kind, name
        self.shadowed = vars(kind).get(name, _MISSING)
        self.wrappers: dict[int, Wrapper] = {}

    def _original(self, owner: object, kind: type | None) -> Any:
        if self.shadowed is _MISSING:
            return getattr(super(self.kind, kind if owner is None else owner), self.name)
        bind = getattr(type(self.shadowed), "__get__", None)
        return self.shadowed if bind is None else bind(self.shadowed, owner, kind)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        original = self._original(owner, kind)
        if id(owner) not in self.wrappers:
            return original

        def call(bound: object, /, *args: Any, **kwargs: Any) -> Any:  # a deep copy binds it to another object
            method, wrapper = self._original(bound, kind), self.wrappers.get(id(bound))
            return method(*args, **kwargs) if wrapper is None else wrapper(bound, method, *args, **kwargs)

        call.__name__ = self.name  # by which a bound method is pickled
        return types.MethodType(call, owner)

    def release(self, owner: object) -> None:
        del self.wrappers[id(owner)]
        if not self.wrappers and vars(self.kind).get(self.name) is self:
            if self.shadowed is _MISSING:
                delattr(self.kind, self.name)
            else:
                setattr(self.kind, self.name, self.shadowed)


class _OwnHook:
    """An object's own hook wraps a function in its `__dict__`, and is copied and pickled as that function."""

    def __init__(self, owner: object, name: str, wrapper: Wrapper) -> None:
        self.name, self.shadowed = name, vars(owner)[name]
        self._call = functools.partial(wrapper, owner, self.shadowed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.shadowed]),)

    def release(self, owner: object) -> None:
        self._call = self.shadowed  # a shallow copy may hold this hook
        if vars(owner).get(self.name) is self:
            vars(owner)[self.name] = self.shadowed


def _hook(owner: object, name: str, wrapper: Wrapper) -> _ClassHook | _OwnHook:
    if name in getattr(owner, "__dict__", ()):
        own = vars(owner)[name] = _OwnHook(owner, name, wrapper)
        return own
    hook = vars(type(owner)).get(name)
    if not isinstance(hook, _ClassHook):
        hook = _ClassHook(type(owner), name)
        setattr(type(owner), name, hook)
    hook.wrappers[id(owner)] = wrapper
    return hook


@dataclass
class _Patch:
    hook: _ClassHook | _OwnHook
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}


class Patches:
    """Patches are the wrappers that one run needs.

    Runs that share an object share one wrapper, which asks a context variable whose call it is.
    """

    def __init__(self) -> None:
        self._owners: dict[tuple[int, str], object] = {}

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        key = (id(owner), name)
        if key in self._owners or not hasattr(owner, name):
            return
        with _lock:
            if key not in _patches:
                _patches[key] = _Patch(_hook(owner, name, wrapper))
            _patches[key].users += 1
        self._owners[key] = owner

    def remove(self) -> None:
        with _lock:
            for key, owner in self._owners.items():
                patch = _patches[key]
                patch.users -= 1
                if not patch.users:
                    del _patches[key]
                    patch.hook.release(owner)
        self._owners.clear()

    #: A run whose event loop was closed under it never ends, and is only collected.
    __del__ = remove
