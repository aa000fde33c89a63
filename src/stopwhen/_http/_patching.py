"""Put our hooks into HTTP libraries: now for those that are imported, and on import for the others."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._run._span import follows_threads
from .._run._threads import follow_into_pools, follow_into_thread_pool, follow_into_threads, may_patch
from .._warn import warn
from . import _aiohttp, _botocore, _httpx, _urllib3

_SEAMS: dict[str, Callable[[Any], None]] = {
    "httpx": _httpx.patch,
    "httpx2": _httpx.patch,
    "httpcore": _httpx.patch_sockets,
    "httpcore2": _httpx.patch_sockets,
    "aiohttp": _aiohttp.patch,
    "urllib3.connectionpool": _urllib3.patch,
    "botocore.httpsession": _botocore.patch_sending,
    "botocore.endpoint": _botocore.patch_signing,
    "multiprocessing.pool": lambda module: follow_into_thread_pool(module.ThreadPool, follows_threads),
}
_lock = threading.RLock()
_patched: dict[str, ModuleType] = {}


def install() -> bool:
    """Put the hooks in, and say whether the user allows that."""
    if not may_patch():
        return False
    with _lock:
        if _ON_IMPORT not in sys.meta_path:
            sys.meta_path.insert(0, _ON_IMPORT)
            follow_into_pools(follows_threads)
            follow_into_threads(follows_threads)
    for name in _SEAMS:
        if name not in _patched and sys.modules.get(name) is not None:
            __import__(name)  # waits for another thread that is importing it
            _patch(name, sys.modules[name])
    return True


def _patch(name: str, module: ModuleType) -> None:
    with _lock:
        if _patched.get(name) is module:
            return
        _patched[name] = module
        try:
            _SEAMS[name](module)
        except (AttributeError, ImportError) as error:
            warn(
                f"This version of {name} lacks a part that stopwhen needs ({error}), so model calls through it may be "
                "neither counted nor cut. Upgrade stopwhen."
            )


class _OnImport:
    """Patches a library when the user imports it. Importing the libraries here would cost a third of a second each."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _SEAMS:
            return None
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module.__name__, module)


_ON_IMPORT = _OnImport()
