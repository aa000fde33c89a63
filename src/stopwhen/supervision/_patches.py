"""Wrap one method of one object for as long as some run needs it. Classes are never touched."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_MISSING = object()
_lock = threading.Lock()


@dataclass
class _Patch:
    owner: object
    shadowed: object
    users: int = 0


_patches: dict[tuple[int, str], _Patch] = {}


class Patches:
    """Runs that share an object share one wrapper, which asks a context variable whose call it is."""

    def __init__(self) -> None:
        self._keys: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any, Any], Any]) -> None:
        key = (id(owner), name)
        if key in self._keys or not hasattr(owner, name):
            return
        with _lock:
            if key not in _patches:
                _patches[key] = _Patch(owner, vars(owner).get(name, _MISSING))
                vars(owner)[name] = wrapper(owner, getattr(owner, name))
            _patches[key].users += 1
        self._keys.add(key)

    def remove(self) -> None:
        with _lock:
            for key in self._keys:
                patch = _patches[key]
                patch.users -= 1
                if patch.users:
                    continue
                del _patches[key]
                if patch.shadowed is _MISSING:
                    vars(patch.owner).pop(key[1], None)
                else:
                    vars(patch.owner)[key[1]] = patch.shadowed
        self._keys.clear()
